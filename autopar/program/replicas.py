"""The replicas of a decentralized program: traces the step for each one's rows, and runs their plans together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from autopar.errors import PlanError, SpecError
from autopar.layout.mesh import DATA_AXIS, axis_size
from autopar.program.compiled import Compiled
from autopar.program.compiler import Compiler
from autopar.rank.update.scaling import Scaling
from autopar.runtime.executors import Executor
from autopar.runtime.replicas.runner import ReplicaRunner, ReplicaStep, Rows, deal_rows
from autopar.runtime.runner import Outcome, Runner
from autopar.trace.batch import Batch


class Replicas:
    runner_class = ReplicaRunner

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self.steps = 0
        """It decides which steps have an exchange, and with whom."""
        self._traces: list[Compiled] = []
        self._dealt: list[Rows] = []
        self._derived: list[Sequence[Tensor]] = []
        self._latest: tuple[Sequence[Runner], ReplicaStep] | None = None

    @property
    def count(self) -> int:
        self._compiler.options.strategy.check_mesh(self._compiler.mesh)
        return axis_size(self._compiler.mesh, DATA_AXIS)

    def trace(self, batch: Batch, trace: Callable[[Batch], Compiled]) -> list[Compiled]:
        """The step of each replica. Those with equally many rows share one, unless its Python reads them."""
        mesh, by_size = self._compiler.mesh, dict[tuple[int | None, ...], Compiled]()
        dealt, traces, derived = deal_rows(batch.values, self.count), [], []
        for replica, rows in enumerate(dealt):
            size, part = tuple(None if each is None else len(each) for each in rows), None
            if size not in by_size or by_size[size].traced.prologue:
                by_size[size] = trace(part := batch.for_replica(replica, rows))
                if self._compiler.mesh != mesh:  # A mark inside the loss has only now said what the mesh is.
                    return self.trace(batch, trace)
                _check_writes(by_size[size], rows)
            traces.append(by_size[size])
            derived.append(part.derived if part and by_size[size].traced.derived else ())
        self._traces, self._dealt, self._derived = traces, dealt, derived
        return self._traces

    def run(
        self, runners: Sequence[Runner], executor: Executor, batch: Sequence[Any], key: int, scaling: Scaling
    ) -> Outcome:
        """Take the step that `trace` has returned last."""
        if self._latest is None or self._latest[0] != runners:
            self._latest = runners, ReplicaStep(runners, executor, self._traces[0].traced.tensors)
        results = self._latest[1](batch, self._dealt, self._derived, self.steps, key, scaling)
        self.steps += 1
        return Outcome(results, {})


def twins(traces: Sequence[Compiled]) -> list[int]:
    """For each replica: which of the different sizes of one trace with symbols it has."""
    if len(traces) == 1:
        return [0]
    seen: dict[Compiled, dict[Compiled, int]] = defaultdict(dict)
    return [(known := seen[each.general or each]).setdefault(each, len(known)) for each in traces]


def check_replica(replica: int | None, replicas: Replicas | None) -> None:
    count = replicas.count if replicas else 0
    if replica is not None and (isinstance(replica, bool) or replica not in range(count)):
        fix = f"a replica from 0 to {count - 1}" if count else "Strategy(sync=ap.Decentralized()), or no replica"
        raise SpecError(f"there is no replica {replica!r}", fix=fix)


def _check_writes(compiled: Compiled, rows: Rows) -> None:
    own = {described for described, each in zip(compiled.traced.batch, rows) if each is not None}
    for described in (each for each in compiled.traced.written if each not in own):
        raise PlanError(
            f'the step changes "{described.name}", which the replicas share, and each would change it differently',
            fix="make it a buffer of the model, so that each replica has its own, or return the value",
        )
