"""`Strategy(cuda_graphs=True)`: records a step whose sizes have recurred, and from then on replays it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.errors import AutoparError, PlanError
from autopar.ir.graph import ShardedGraph
from autopar.ir.rank_program import RankProgram
from autopar.ir.records import input_of, origin_of
from autopar.ir.waits import reads_device, way_around
from autopar.layout.sizes import Values
from autopar.rank.update.kinds import OwnHook
from autopar.runtime.executors import Executor
from autopar.runtime.graphs import cuda
from autopar.runtime.graphs.recording import Inputs, Recording, Run
from autopar.runtime.optimizer.ranks import RankOptimizer

__all__ = ["replayers_for"]

MOST_RECORDINGS = 16
"""Of one program. Each keeps a copy of its batch."""
_MOST_AWAITED = 64
"""So many sets of sizes that have no recording are remembered, in case they recur."""
_RUN, _RECORD, _REPLAY = range(3)
_WITHOUT = "Strategy(cuda_graphs=False)"

_recordings: weakref.WeakKeyDictionary[Executor, weakref.WeakSet[Recording]] = weakref.WeakKeyDictionary()
"""Each program has an executor of its own."""


def replayers_for(
    graph: ShardedGraph, programs: Sequence[RankProgram], executor: Executor, trains: bool
) -> Replayers | None:
    """None if the plan runs uncaptured: it was not asked for, or it does not train and cannot be captured."""
    if not graph.strategy.cuda_graphs:
        return None
    if not cuda.can_record(executor.device):
        problem = f"cuda_graphs=True needs a CUDA device, but this program runs on {executor.device}"
        raise PlanError(problem, fix=f'device="cuda", or {_WITHOUT}')
    if not executor.comms[0].transport.can_be_captured:
        raise PlanError(
            "cuda_graphs=True cannot record messages that pass through the host",
            fix=f'backend="nccl" with a GPU for each rank, or {_WITHOUT}',
        )
    nodes = (node for program in programs for node in _nodes(program))
    waits = ([reason, origin_of(node).source, way_around(node)] for node in nodes if (reason := reads_device(node)))
    for reason, source, fix in filter(None, executor.every_rank(next(waits, None))):
        if not trains:
            return None
        problem = f"cuda_graphs=True cannot record this step, since {reason}"
        raise PlanError(problem, at=source or None, fix=f"{fix}, or {_WITHOUT}")
    return Replayers([input_of(node).role for node in graph.placeholders], executor)


def _nodes(program: RankProgram) -> Iterator[fx.Node]:
    yield from program.graph.nodes
    for piece in program.pieces.values():
        yield from _nodes(piece)


class Replayers:
    """One for each set of sizes that a plan has been called with."""

    def __init__(self, roles: Sequence[str], executor: Executor) -> None:
        self._roles, self._executor = roles, executor
        self._by_sizes: dict[Values, Replayer] = {}

    def at(self, values: Values) -> Replayer:
        if values not in self._by_sizes:
            awaited = [sizes for sizes, each in self._by_sizes.items() if not each.has_recording]
            if len(awaited) >= _MOST_AWAITED:
                del self._by_sizes[awaited[0]]
            self._by_sizes[values] = Replayer(self._roles, self._executor)
        return self._by_sizes[values]


class Replayer:
    """A graph reads fixed addresses. State is read where it is; the batch and the numbers are copied there."""

    def __init__(self, roles: Sequence[str], executor: Executor) -> None:
        self._executor = executor
        self._copied = {index for index, role in enumerate(roles) if role in ("batch", "number", "incoming")}
        self._borrowed: dict[int, list[int] | None] = {
            index: None for index, role in enumerate(roles) if role == "borrowed"
        }
        self._settings: object = None
        self._settings_vary = False
        self._terms: object = None
        """All that a recording depends on, as the latest call had it."""
        self._recording: Recording | None = None
        self._fixed: list[Tensor] = []

    @property
    def has_recording(self) -> bool:
        return self._recording is not None

    def __call__(self, run: Run, inputs: Inputs, optimizers: Sequence[Any]) -> Any:
        self._copy_what_moves(inputs)
        update = self._update_terms(optimizers)
        places = [[self._terms_of(index, value) for index, value in enumerate(each)] for each in inputs]
        terms = places, list(optimizers), update  # A state that is loaded brings new optimizers.
        known = _recordings.setdefault(self._executor, weakref.WeakSet())
        has_room = len(known) < MOST_RECORDINGS
        wish = _RUN if terms != self._terms else _REPLAY if self._recording else _RECORD if has_room else _RUN
        self._terms = terms
        # NCCL needs all ranks to capture a collective, or none. The peers are then known to be in this call too.
        action = min(self._executor.every_rank(wish))
        if action == _REPLAY:
            for fixed, value in zip(self._fixed, self._to_copy(inputs)):
                fixed.copy_(value)
        else:
            self._forget(known)
            # Also where nothing is recorded, so that Inductor and cuDNN have met these very strides by then.
            inputs = [[v.clone() if index in self._copied else v for index, v in enumerate(each)] for each in inputs]
            if action == _RUN:
                return run(inputs, optimizers)
            self._recording = self._recorded(known, run, inputs, optimizers, update is not None)
            known.add(self._recording)
            self._fixed = self._to_copy(inputs)
        assert self._recording is not None
        return self._recording.replay()

    def _to_copy(self, inputs: Inputs) -> list[Tensor]:
        return [each[index] for each in inputs for index in sorted(self._copied)]

    def _terms_of(self, index: int, value: Tensor) -> Hashable:
        return None if index in self._copied else value.data_ptr(), value.stride()

    def _copy_what_moves(self, inputs: Inputs) -> None:
        """A borrowed tensor, such as a teacher's weight, is read in place until it has turned up at another address."""
        for index, before in self._borrowed.items():
            self._borrowed[index] = now = [each[index].data_ptr() for each in inputs]
            if before not in (None, now):
                self._copied.add(index)

    def _update_terms(self, optimizers: Sequence[RankOptimizer | None]) -> object:
        """None if the update runs from Python. So it does once a setting other than the rate has changed."""
        ranks = [each for each in optimizers if each is not None]
        if not ranks or self._settings_vary or not all(rank.can_be_recorded for rank in ranks):
            return None
        if torch_private.has_global_step_hooks(but=OwnHook):
            return None
        groups = ranks[0].inner.param_groups
        settings = [
            {key: v for key, v in group.items() if key not in ("params", "lr", "initial_lr")} for group in groups
        ]
        has_tensor = any(isinstance(v, Tensor) for each in settings for v in _items(each))
        if has_tensor or self._settings not in (None, settings):
            self._settings_vary = True
            return None
        self._settings = copy.deepcopy(settings) if self._settings is None else self._settings
        members = [[list(map(id, group["params"])) for group in rank.inner.param_groups] for rank in ranks]
        states = (value for rank in ranks for state in rank.inner.state.values() for value in state.values())
        return members, [value.data_ptr() for value in states if isinstance(value, Tensor)]

    def _forget(self, known: weakref.WeakSet[Recording]) -> None:
        if self._recording is not None:
            known.discard(self._recording)
            self._recording.free()
        self._recording, self._fixed = None, []

    def _recorded(
        self, known: Iterable[Recording], run: Run, inputs: Inputs, optimizers: Sequence[Any], with_update: bool
    ) -> Recording:
        recording, sharing = Recording(self._executor), next((graph for each in known for graph in each.graphs), None)
        try:
            recording.record(run, inputs, optimizers, with_update, sharing)
        except (AutoparError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise PlanError(
                "cuda_graphs=True cannot record this step",
                why=f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}",
                fix=f"custom ops that neither read from the device nor copy to it, or {_WITHOUT}",
            ) from error
        return recording


def _items(settings: dict[str, Any]) -> Iterator[Any]:
    for value in settings.values():
        yield from value if isinstance(value, tuple | list) else [value]
