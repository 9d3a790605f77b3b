"""A wrapped module's weights are plain tensors until it is called. Its parts may be used and trained before that."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.runtime.state.sharded_state import sharded_state
from autopar.trace.source import warn

if TYPE_CHECKING:
    from autopar.program.engine import Engine

_OWNERS = WeakIdKeyDictionary()
"""For each weight: a weak reference to its engine, and its name."""


def keep_alike(engine: Engine) -> None:
    """As DDP does, start all ranks from the first one's values. Gradients of the user's own autograd are averaged."""
    states, executor = engine.compiler.params.states(), engine.connected()
    plain = [each for each in states if not sharded_state(each.tensor).is_taken]
    if not engine.awaits_startup:
        with executor.call("ap.wrap"), torch.no_grad():
            # Some ranks may have built the model on meta, and have no values to compare or to take.
            if not any(executor.every_rank(any(each.tensor.is_meta for each in plain))):
                for state in plain:
                    first = executor.from_rank(state.tensor.detach(), 0).to(state.tensor.device)
                    if executor.process_rank and not torch.equal(first, state.tensor):
                        state.tensor.copy_(first)
    for state in plain:
        weight, is_trained = state.tensor, state.tensor.requires_grad
        if isinstance(weight, torch.nn.Parameter) and not (weight.is_meta or weight.is_inference()):
            if weight not in _OWNERS and (weight.is_floating_point() or weight.is_complex()):
                weight.requires_grad_().register_post_accumulate_grad_hook(_average)  # It may be unfrozen later.
                weight.requires_grad_(is_trained)
            _OWNERS[weight] = weakref.ref(engine), state.name


@torch_private.own_accumulation_hook
def _average(weight: Tensor) -> None:
    """What earlier backwards have added is alike already, and stays as it is."""
    reference, name = _OWNERS[weight]
    if (engine := reference()) is None or sharded_state(weight).is_taken or engine.data_position()[1] == 1:
        return
    if type(gradient := weight.grad) is Tensor:
        executor, dense = engine.connected(), gradient.to_dense()
        with executor.call(f'averaging the gradient of "{name}" from outside the module'), torch.no_grad():
            mean = executor.merged([dense], (None,) * len(executor.mesh.names))[1][0].to(weight.device)
            weight.grad = mean.to_sparse(gradient.sparse_dim()) if gradient.is_sparse else gradient.copy_(mean)


def warn_if_never_called(engine: Engine) -> None:
    """After an optimizer's step."""
    weights = (state.tensor for state in engine.compiler.params.states())
    if any(not sharded_state(each).is_taken and each.is_leaf and each.grad is not None for each in weights):
        warn(
            "this wrapped module is trained but never called, so its parts run eagerly, and no weight is cut",
            fix="call the module itself; or wrap the parts that its methods call, as in ap.wrap(agent.actor)",
        )
