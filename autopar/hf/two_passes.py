"""A trainer's own loss on a plan that cannot pause after forward, as a pipeline's cannot.

The first pass is forward alone. Once autograd brings the gradients of its results, the second is a whole step whose
loss is the sum of each result times its gradient. That loss gives the weights the same gradients.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import PlanError
from autopar.program.program import Program
from autopar.program.wrap import WrappedCall
from autopar.runtime.state.sharded_state import sharded_state
from autopar.torch_private import stand_ins
from autopar.trace.batch import signature_of
from autopar.trace.marks import runs_plainly
from autopar.tree import Tree

_ROUNDING = 0.02
"""The passes have different plans, whose products in bf16 may round differently."""
_FIX = "ZeRO or tensor parallelism, with gradient_accumulation_steps"
_NEED = "with a pipeline, microbatches or cuda_graphs, a trainer's own loss needs each forward twice"


class InTwoPasses(WrappedCall):
    """Takes the place of a wrapped model's call. `around` is what the trainer's loss has around that call."""

    def __init__(self, model: nn.Module, program: Program, around: Callable[[], Any]) -> None:
        super().__init__(model, program)
        self._around, self._weighted = around, functools.partial(_weighted, stand_ins.plain_call(model))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        engine = self.program._engine
        if not torch.is_grad_enabled() or runs_plainly() or engine.gathering.is_open:
            return super().__call__(*args, **kwargs)
        draws = engine.scalars()["draws"]
        with torch.no_grad():
            tree = Tree(self.program(*args, **kwargs))
            firsts = [each.detach() for each in tree.tensors]
        again = functools.partial(self._second_pass, args, kwargs, draws, firsts)
        return tree.rebuild(list(_Linked.apply(torch.zeros((), requires_grad=True), again, firsts)))

    def _second_pass(
        self, args: Any, kwargs: Any, draws: int, firsts: Sequence[Tensor], gradients: dict[int, Tensor]
    ) -> None:
        writes = self._writes()
        with self._around(), self._repeating(draws), torch.enable_grad():
            loss, seconds = self.program(*args, **kwargs, gradients_of_results=gradients)
            if changed := [name for name, count in self._writes().items() if count != writes[name]]:
                raise PlanError(f'{_NEED}, but forward changes "{changed[0]}"', fix=_FIX)
            if any((each - firsts[at]).norm() > _ROUNDING * each.norm() for at, each in seconds.items()):
                raise PlanError(f"{_NEED}, but the second has other results", fix=_FIX)
            if loss.requires_grad:
                loss.backward()

    def _writes(self) -> dict[str, int]:
        return {each.name: sharded_state(each.tensor).writes for each in self.program._engine.compiler.params.states()}

    @contextlib.contextmanager
    def _repeating(self, draws: int) -> Iterator[None]:
        engine = self.program._engine
        actual, now = (engine.loss, engine.signature), engine.scalars()
        engine.loss, engine.signature = self._weighted, signature_of(self._weighted)
        engine.set_draws(now["seed"], draws)
        try:
            yield
        finally:
            engine.loss, engine.signature = actual
            engine.set_draws(now["seed"], now["draws"])


def _weighted(
    call: Callable[..., Any], /, *args: Any, gradients_of_results: dict[int, Tensor], **kwargs: Any
) -> tuple[Tensor, dict[int, Tensor]]:
    results = Tree(call(*args, **kwargs)).tensors
    terms = [(results[at] * gradient).sum() for at, gradient in gradients_of_results.items()]
    return sum(terms[1:], terms[0]), {at: results[at].detach() for at in gradients_of_results}


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, again: Any, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.again = again
        ctx.set_materialize_grads(False)
        return tuple(each.clone() for each in results)  # The trainer scales the loss in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        if given := {at: each.contiguous() for at, each in enumerate(gradients) if each is not None}:
            ctx.again(given)
        return None, None, None
