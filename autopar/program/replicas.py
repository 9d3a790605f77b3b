"""The replicas of a decentralized program: traces the step for each one's rows, and runs their plans together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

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
        self._latest: tuple[Sequence[Runner], ReplicaStep] | None = None

    @property
    def count(self) -> int:
        self._compiler.options.strategy.check_mesh(self._compiler.mesh)
        return axis_size(self._compiler.mesh, DATA_AXIS)

    def trace(self, batch: Batch, trace: Callable[[Batch], Compiled]) -> list[Compiled]:
        """The step of each replica. Those with equally many rows share one."""
        mesh, traces = self._compiler.mesh, dict[tuple[int | None, ...], Compiled]()
        dealt = deal_rows(batch.values, self.count)
        sizes = [tuple(None if each is None else len(each) for each in rows) for rows in dealt]
        for size, rows in dict(zip(sizes, dealt)).items():
            traces[size] = trace(batch.for_replica(rows))
            if self._compiler.mesh != mesh:  # A mark inside the loss has only now said what the mesh is.
                return self.trace(batch, trace)
            _check_writes(traces[size], rows)
        self._traces, self._dealt = [traces[size] for size in sizes], dealt
        return self._traces

    def run(
        self, runners: Sequence[Runner], executor: Executor, batch: Sequence[Any], key: int, scaling: Scaling
    ) -> Outcome:
        """Take the step that `trace` has returned last."""
        if self._latest is None or self._latest[0] != runners:
            self._latest = runners, ReplicaStep(runners, executor, self._traces[0].traced.tensors)
        results = self._latest[1](batch, self._dealt, self.steps, key, scaling)
        self.steps += 1
        return Outcome(results, {})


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
