"""Runs the user's function for real, on copies of its tensors and with autopar's random draws."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.records import KEY, DrawnUnsorted, Input, find
from autopar.ir.traits import op_traits
from autopar.rank import kernels
from autopar.trace import source
from autopar.trace.batch import Batch
from autopar.trace.draws import Draws
from autopar.trace.ending import loss_in
from autopar.trace.functions import intercepting, replace_tensors
from autopar.trace.grouped import routed_form
from autopar.trace.marks import plainly
from autopar.trace.parts import add_gradients, independent_parts, run_in_parts
from autopar.trace.python import Watcher, take_back
from autopar.trace.traced import Traced
from autopar.tree import Tree


@dataclass
class StepValues:
    """All that a step gives, as whole tensors."""

    results: list[Tensor]
    gradients: dict[str, Tensor]
    inputs: dict[Input, Tensor]
    """What the inputs hold afterwards."""


class _Drawing(torch_private.TorchDispatchMode):
    def __init__(self, key: Tensor, swap: Callable[[Any], Any], plan: ShardedGraph) -> None:
        super().__init__()
        draws = plan.calls(own.random_bits.default)
        self._unsorted = {node.args[1]: record for node in draws if (record := find(node, DrawnUnsorted))}
        self._orders: dict[tuple[str, int], Tensor] = {}
        """By its line and length: the latest sort's."""
        self._first_key, self._swap = key, swap
        self.restart(0)

    def restart(self, microbatch: int) -> None:
        self._key = self._first_key + microbatch
        self._draws = Draws(lambda: self._key, identify=lambda tensor: object(), reordered=self._reordered)
        self._rewrites = self._draws.rewrites()

    def _reordered(self, number: int, indices: list[Tensor]) -> list[Tensor]:
        if record := self._unsorted.get(number):
            indices[record.dim] = self._orders[record.sort, len(indices[record.dim])]
        return indices

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._swap((args, kwargs or {}))
        if kwargs.get("device") is not None:
            kwargs["device"] = self._key.device
        if routed := routed_form(func):  # Torch's kernel takes no float64, in which `verify` measures rounding.
            return routed(*args, **kwargs)
        if self._unsorted and func.overloadpacket is torch.ops.aten.sort:
            values, order = func(*args, **kwargs)
            self._orders[source.here()[0], order.numel()] = order
            return values, order
        if not op_traits(func).random:
            return func(*args, **kwargs)
        if func in self._rewrites:
            drawn = self._rewrites[func](*args, **kwargs)
            return args[0].copy_(drawn) if torch_private.schema(func).is_mutable else drawn
        flat = torch_private.flat_arguments(func, args, kwargs)
        made = kernels.seeded(func, self._key, self._draws.next_number(), *flat)
        return made[0] if len(made) == 1 else tuple(made)


class _Undo(Exception):
    """Leaving a `Watcher` by an error makes it take back what the step did to the user's objects."""


def run_eagerly(
    function: Callable[..., Any], traced: Traced, plan: ShardedGraph, batch: Batch, values: Mapping[Input, Tensor]
) -> StepValues:
    """Forward and backward in plain PyTorch, from these whole values. The user's objects are left as they were."""
    originals = traced.tensors | dict(zip(traced.batch, batch.tensors))
    copies = {name: values[name].clone().requires_grad_(tensor.requires_grad) for name, tensor in originals.items()}
    for name, tensor in zip(traced.batch, batch.tensors):
        vars(copies[name]).update(vars(tensor))
    by_id = {id(tensor): copies[name] for name, tensor in traced.tensors.items()}
    for name, tensor in traced.tensors.items():
        with torch_private.no_torch_function():
            for hook in torch_private.gradient_hooks(tensor):
                copies[name].register_hook(hook)
    trained = {name: copies[Input(name, "state")] for name in traced.trained}

    def swap(item: Any) -> Any:
        return replace_tensors(item, lambda tensor: by_id.get(id(tensor), tensor))

    watcher = Watcher(function, traced.roots, is_traced=lambda tensor: True)
    drawing, parts = _Drawing(values[KEY], swap, plan), independent_parts(traced.options.strategy, batch)
    gradients: dict[str, Tensor] = {}

    def run(index: int, tensors: list[Tensor], share: float) -> Any:
        drawing.restart(index)
        with traced.options.autocast():
            returned = batch.call(function, tensors)
        result = Tree(returned)
        kept = result.rebuild([swap(tensor).detach().clone() for tensor in result.tensors])
        if wanted := {name: tensor for name, tensor in trained.items() if tensor.requires_grad}:
            terms = torch.autograd.grad(loss_in(returned, function) * share, [*wanted.values()], allow_unused=True)
            add_gradients(gradients, list(wanted), terms)
        return kept

    with contextlib.suppress(_Undo), plainly(), drawing, intercepting(swap), torch.enable_grad(), watcher:
        results = Tree(run_in_parts(batch, [copies[name] for name in traced.batch], parts, run)).tensors
        raise _Undo
    take_back(watcher)
    names = {id(tensor): name for name, tensor in traced.tensors.items()}
    assigned = {names[id(write.old)]: swap(write.new) for write in watcher.tensor_writes if id(write.old) in names}
    return StepValues(results, gradients, {name: tensor.detach() for name, tensor in (copies | assigned).items()})
