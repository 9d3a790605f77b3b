"""Brings the ranks to one plan for a call, or to an error that says how they differ."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from autopar.errors import PlanError
from autopar.passes.driver import CompiledStep
from autopar.program.compiled import Compiled
from autopar.program.own_batch import calling_apart
from autopar.rank.checksums import describe_settings
from autopar.runtime.control.fingerprint import CallRecord, record_call
from autopar.runtime.data.parts import Joined, Part
from autopar.runtime.state.sharded_state import Phase, sharded_state
from autopar.trace.batch import Batch

if TYPE_CHECKING:
    from autopar.program.engine import Engine

Prepared = tuple[list[Compiled], list[CompiledStep]]
"""A call's trace and plan, for each replica or once for all."""


def _digest(plans: Sequence[CompiledStep]) -> str:
    return "+".join(dict.fromkeys(plan.digest for plan in plans))


def _can_trace_again(compiled: Compiled) -> bool:
    """Not if it has drawn from Python's generator, for one."""
    return not (compiled.traced.guards.always or compiled.traced.changes.are_spent)


def _check_parts(compiled: Compiled, batch: Batch) -> None:
    traced = compiled.traced
    for described, value in zip(traced.batch, batch.values) if traced.receivers else ():
        if isinstance(value, Joined) and described in traced.receivers:
            problem = f'"{described.name}" requires grad, but is only this rank\'s part of the batch'
            raise PlanError(problem, fix="detach() it, or compute it inside the loss")
    for described, tensor in traced.tensors.items() if compiled.borrowed else ():
        if type(tensor) is Part:
            problem = f'the step reads "{described.name}", of which each rank has its own rows, from outside the batch'
            raise PlanError(problem, fix="pass it as an argument")


class PlanAgreement:
    def __init__(self) -> None:
        self._has_stepped = False

    @contextlib.contextmanager
    def calling(self, engine: Engine, method: str, batch: Batch, prepare: Callable[[], Prepared]) -> Iterator[Prepared]:
        """Python that only some ranks run, as for a log, may fix a symbol or make them compile at other calls than the
        rest. If their plans then differ, all go on with plain sizes. The call's record tells, so this adds no message.
        """
        traces, plans = prepare()
        executor = engine.connected()
        has_peers = len(executor.comms) < executor.mesh.size
        settings = [describe_settings(engine.optimizer)] if has_peers and method == "step" and engine.optimizer else []
        if engine.compiler.options.own_batch and engine.data_position()[1] > 1:
            traced = traces[0].traced
            is_held = all(sharded_state(each.tensor).phase is Phase.SHARDED for each in traced.states)
            is_alone = is_held and engine.has_started and method != "step"
            shared = plans[0].data_digests[False] or (None if is_alone else "")
            own = functools.partial(record_call, method, traced.batch, batch.tensors, _digest(plans), (), False)
            with calling_apart(executor, method, shared, settings, own):
                yield traces, plans
            return
        if engine.data_position()[1] > 1:
            _check_parts(traces[0], batch)
        has_symbols = any(each.traced.graph.sizes for each in traces)
        is_tentative = has_peers and has_symbols and all(map(_can_trace_again, traces))
        record = self._record(method, traces[0], batch, plans, settings, is_tentative) if has_peers else method
        with executor.call(record):
            if is_tentative and executor.must_amend():
                for compiled in dict.fromkeys(traces):
                    engine.compiler.keep_to_plain_sizes(compiled)
                traces, plans = prepare()
                executor.amend(_digest(plans))
            yield traces, plans

    def _record(
        self,
        method: str,
        compiled: Compiled,
        batch: Batch,
        plans: Sequence[CompiledStep],
        settings: list[str],
        is_tentative: bool,
    ) -> CallRecord:
        if compiled.borrowed:
            others = hash(tuple(each.fingerprint() for each in compiled.borrowed)) % 2**32
            settings = [*settings, f"other tensors #{others:08x}"]
        # This must not follow from what is compiled, as one rank may compile alone.
        trains = method in ("step", "forward")
        is_steady, self._has_stepped = trains and self._has_stepped, trains or self._has_stepped
        names = compiled.traced.batch
        return record_call(method, names, batch.tensors, _digest(plans), settings, is_steady, is_tentative)
