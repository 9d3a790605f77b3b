"""One run of a step, recorded: a graph, or several with an update from Python between them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from autopar.rank.transports.base import Work
from autopar.runtime.allocator import no_garbage_collection
from autopar.runtime.control.shutdown import before_shutdown
from autopar.runtime.executors import Executor
from autopar.runtime.graphs import cuda
from autopar.runtime.measuring.intercept import intercepted
from autopar.runtime.optimizer.ranks import RankOptimizer, WholeOptimizer
from autopar.runtime.optimizer.several import RankOptimizers
from autopar.torch_private.memory import unowned
from autopar.tree import Tree

Inputs = Sequence[Sequence[Tensor]]
"""For each rank of this process."""
Run = Callable[[Inputs, Sequence[Any]], Any]
"""Runs those ranks on their inputs, with their optimizers."""
_Updates = Mapping[str, tuple[Tensor, Tensor]]


class Recording:
    """Recording runs nothing. A program's recordings share their memory, so none keeps a value between two calls."""

    def __init__(self, executor: Executor) -> None:
        self.graphs: list[cuda.Graph] = []
        self._executor = executor
        self._actions: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self._open: cuda.Graph | None = None
        self._in_flight: list[_AwaitedOnce] = []
        before_shutdown(self.free)

    def record(
        self, run: Run, inputs: Inputs, optimizers: Sequence[Any], with_update: bool, sharing: cuda.Graph | None
    ) -> None:
        device = self._executor.device
        stand_ins = [each and self._stand_in(each, with_update) for each in optimizers]
        with cuda.recording_on(device, sharing), no_garbage_collection(), self._tracking():
            self._open = cuda.begin(sharing)
            try:
                returned = Tree(run(inputs, stand_ins))
                values = [value.resolve_conj().resolve_neg() for value in returned.tensors]
            except BaseException:
                with contextlib.suppress(RuntimeError):  # It would only repeat that the capture has failed.
                    self._end()
                self.free()
                raise
            self._end()
        self._returned = Tree(returned.rebuild(list(map(unowned, values))))
        for optimizer in optimizers[:1] if with_update else ():
            if (norm := optimizer.scaling.grad_norm) is not None:
                self._actions.append((functools.partial(_set_norm, optimizer), (norm,)))
        self._actions = [(action, _without_memory(args)) for action, args in self._actions]

    def replay(self) -> Any:
        """A copy of what `run` returned."""
        for action, args in self._actions:
            action(*args)
        return self._returned.rebuild([value.clone() for value in self._returned.tensors])

    def free(self) -> None:
        self._actions = []
        while self.graphs:
            self.graphs.pop().reset()

    def _end(self) -> None:
        """A graph cannot end while one of its collectives is in flight."""
        graph, self._open = self._open, None
        if graph is not None:
            try:
                while self._in_flight:
                    self._in_flight.pop(0).wait()
            finally:
                cuda.end(graph)
            self.graphs.append(graph)
            self._actions.append((graph.replay, ()))

    def _tracking(self) -> contextlib.AbstractContextManager[None]:
        def track(comm: object, kind: str, group: object, start: Callable[[], Work]) -> Work:
            self._in_flight.append(_AwaitedOnce(start()))
            return self._in_flight[-1]

        has_peers = len(self._executor.comms) < self._executor.mesh.size
        return intercepted(self._executor.comms, track) if has_peers else contextlib.nullcontext()

    def _stand_in(self, optimizer: RankOptimizer, with_update: bool) -> SimpleNamespace:
        if not with_update:
            return SimpleNamespace(step=functools.partial(self._update_between, optimizer))
        # Made before the capture, or the graph would use their memory for other values first.
        rates = [
            torch.zeros((), dtype=torch.float32, device=self._executor.device) for _ in optimizer.inner.param_groups
        ]
        self._actions.append((functools.partial(_set_rates, optimizer, rates), ()))
        return SimpleNamespace(step=functools.partial(_update_inside, optimizer, rates))

    def _update_between(self, optimizer: RankOptimizer, updates: _Updates, squared_norm: Tensor | None) -> None:
        self._end()
        self._actions.append((functools.partial(_update, optimizer), (dict(updates), squared_norm)))
        self._open = cuda.begin(self.graphs[0])


def _set_rates(optimizer: RankOptimizer, rates: Sequence[Tensor]) -> None:
    for rate, group in zip(rates, optimizer.inner.param_groups):
        rate.fill_(group["lr"].reshape(()) if isinstance(group["lr"], Tensor) else group["lr"])


def _set_norm(optimizer: RankOptimizer, norm: Tensor) -> None:
    optimizer.scaling.grad_norm = norm.clone()


def _update_inside(
    optimizer: RankOptimizer, rates: Sequence[Tensor], updates: _Updates, squared_norm: Tensor | None
) -> None:
    groups = optimizer.inner.param_groups
    fixed = [{**group, "lr": rate, "fused": True, "capturable": True} for group, rate in zip(groups, rates)]
    optimizer.inner.param_groups = fixed
    try:
        optimizer.step(updates, squared_norm)
    finally:
        optimizer.inner.param_groups = groups


def _update(optimizer: RankOptimizer, updates: _Updates, squared_norm: Tensor | None) -> None:
    # It may keep a gradient, which the next replay would overwrite.
    if isinstance(optimizer, WholeOptimizer | RankOptimizers):
        updates = {name: (param, grad.clone()) for name, (param, grad) in updates.items()}
    optimizer.step(updates, squared_norm)


def _without_memory(args: tuple[Any, ...]) -> tuple[Any, ...]:
    tree = Tree(args)
    return tree.rebuild(list(map(unowned, tree.tensors)))


class _AwaitedOnce:
    def __init__(self, work: Work) -> None:
        self._work: Work | None = work

    def wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            work.wait()
