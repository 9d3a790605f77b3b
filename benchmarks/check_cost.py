"""Times the checks that keep ranks in step, inside real training steps, where the caches are cold."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import autopar as ap
from autopar.program import engine
from autopar.runtime.control.peers import Peers, join
from benchmarks.workloads import SIZES, new_batches, new_model
from examples.gpt import next_token_loss

STEPS = 30
CHECKS = [(engine.Engine, "calling"), (Peers, "enter"), (Peers, "confirm"), (engine, "join_parts")]


class Stopwatch:
    """Counts this thread's processor time, which other jobs on the machine distort less than the clock's."""

    def __init__(self) -> None:
        self.seconds, self._running = 0.0, False

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any) -> Any:
            if self._running:
                return function(*args)
            self._running, start = True, time.thread_time()
            result = function(*args)
            self.seconds += time.thread_time() - start
            self._running = False
            return result

        return wrapped


def measure() -> list[str]:
    stopwatch, lines = Stopwatch(), []
    for owner, name in CHECKS:
        setattr(owner, name, stopwatch.timed(getattr(owner, name)))
    model, (x, y) = new_model(SIZES[0]), new_batches(SIZES[0])[0]
    optimizer = torch.optim.AdamW(model.parameters())
    program = ap.parallelize(lambda x, y: next_token_loss(model, x, y), None, model, optimizer=optimizer)
    part = ap.local([tensor.chunk(program.data_size)[program.data_rank] for tensor in (x, y)])
    for place in ("one host", "as between hosts"):
        for name, batch in (("a global batch", (x, y)), ("ap.local", part)):
            steps, checks = [], []
            for _ in range(STEPS):
                stopwatch.seconds, start = 0.0, time.thread_time()
                program.step(*batch)
                steps.append(time.thread_time() - start)
                checks.append(stopwatch.seconds)
            # The rank that comes last waits for nobody, and only its checks lengthen the step.
            by_rank = join(60).exchange_objects([steps, checks], range(ap.world_size()))
            step, check = (statistics.median(map(min, *seconds)) for seconds in zip(*by_rank))
            lines.append(f"{place:18}{name:16}{check * 1e6:5.0f} µs of {step * 1e3:5.1f} ms {check / step:7.2%}")
        join(60).call_table = None
    return lines


if __name__ == "__main__":
    print("\n".join(ap.launch(measure, 2)[0]))
