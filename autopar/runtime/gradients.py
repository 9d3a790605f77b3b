"""Where a program meets the user's own autograd: gradients for tensors outside `params`, and results that pass none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from autopar import torch_private
from autopar.errors import PlanError


def deliver(tensors: Sequence[Tensor], gradients: Sequence[Tensor], hooked: Sequence[bool], replicas: int) -> None:
    """Do what `backward` would. A gradient with one more dim has a term for each part of the batch.

    The step has already run the hooks of the tensors that are `hooked`.
    """
    ends, seeds = [], []
    with torch.inference_mode(False):
        for tensor, terms, has_hooks in zip(tensors, gradients, hooked):
            grad = ((terms.sum(0) if terms.ndim > tensor.ndim else terms) / replicas).to(tensor.device)
            if has_hooks:
                tensor.grad = grad if tensor.grad is None else tensor.grad + grad
            else:
                ends.append(tensor)
                seeds.append(grad)
        torch.autograd.backward(ends, seeds)


class Awaited(Tensor):
    """What a hook stores in backward. It is put in its place together with what forward stores, and filled later."""

    @staticmethod
    def make() -> Tensor:
        made = torch.empty(0, device="cpu")
        made.__class__ = Awaited
        return made

    @staticmethod
    def fill(awaited: Tensor, value: Tensor) -> None:
        awaited.__class__ = Tensor
        awaited.data = value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise PlanError(
            "a hook stores this tensor in backward, which has not reached it since the latest forward",
            fix="read it after backward; to keep it for longer, take it from there before the next forward",
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a tensor that backward has yet to store>"


class _NoWayBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, method: str, results: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.method = method
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise PlanError(
            f"backward has reached a result of {ctx.method}, which cannot pass a gradient on to its input",
            fix="compute the whole loss in step or value_and_grad, which do; or detach() the input or the result",
        )


def without_way_back(method: str, results: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Plain results would cut these inputs off from their gradients in silence."""
    with torch_private.no_torch_function():
        waiting = [tensor for tensor in inputs if tensor.requires_grad]
        if not (waiting and results and torch.is_grad_enabled()):
            return results
        return list(_NoWayBack.apply(method, results, *waiting))
