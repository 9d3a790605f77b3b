"""Traces the gradients of a loss."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from autopar import torch_private
from autopar.errors import TraceError
from autopar.ir.nodes import shape_of
from autopar.ir.records import LOSS_SCALE, Input, Origin, attach, find, input_of, origin_of, type_of
from autopar.ir.traits import is_view
from autopar.ir.types import tensor_type
from autopar.rules.precision import widened
from autopar.trace.params import is_claimed
from autopar.trace.parts import add_gradients
from autopar.trace.tracer import Tracer


class Backward:
    def __init__(
        self, tracer: Tracer, trained: list[fx.Node], batch: Mapping[fx.Node, Tensor], precision: torch.dtype | None
    ) -> None:
        self._tracer, self._trained, self._batch, self._precision = tracer, trained, batch, precision
        self._scale: fx.Node | None = None
        self._totals: dict[fx.Node, Tensor] = {}
        self.incoming: dict[int, fx.Node] = {}

    def add(self, loss: Tensor, share: float) -> None:
        """Differentiate `loss * share`, and add that to the gradients so far."""
        tracer = self._tracer
        if not loss.requires_grad:
            if self._wanted():
                raise TraceError(
                    "the loss does not depend on any trained parameter",
                    fix="look for detach() or no_grad() on the way, and pass the model that the loss uses as params",
                )
            return
        if self._precision == torch.float16:
            self._scale = self._scale or tracer.placeholder(tensor_type((), torch.float32), LOSS_SCALE)
            loss = loss * tracer.stand_ins[self._scale]
        self._differentiate([loss if share == 1 else loss * share], None)

    def add_incoming(self, results: Mapping[int, Tensor], share: float) -> None:
        """The same for results by their positions, each with a gradient that is a further input."""
        tracer, starts = self._tracer, {index: each for index, each in results.items() if each.requires_grad}
        for index, result in starts.items():
            if index not in self.incoming:
                value, described = tracer.read(result), Input(f"result_{index}_grad", "incoming")
                with torch_private.no_modes():
                    self.incoming[index] = tracer.placeholder(type_of(value), described, shape=shape_of(value))
        if starts:
            scaled = [each if share == 1 else each * share for each in starts.values()]
            self._differentiate(scaled, [tracer.stand_ins[self.incoming[index]] for index in starts])

    def _wanted(self) -> dict[fx.Node, Tensor]:
        stand_ins = self._tracer.stand_ins
        return {node: stand_ins[node] for node in self._trained if stand_ins[node].requires_grad}

    def _differentiate(self, starts: list[Tensor], gradients: list[Tensor] | None) -> None:
        tracer, wanted = self._tracer, self._wanted()
        # In the ordinary loop, the user's autograd takes an input's gradient on to the weights that it was made from.
        inputs = [] if self.incoming else [*tracer.real.values(), *self._batch.values()]
        bypasses = _bypasses(starts, {id(tracer.real[node]): node for node in wanted}, tracer, inputs)
        _refuse_accumulation_hooks(wanted, tracer)
        wanted |= {node: tracer.stand_ins[node] for node in self._outside()}
        if not wanted:
            return
        tracer.is_backward = True
        ends: list[Any] = [*wanted.values(), *bypasses.values()]
        # A bypass may have saved a released parameter. The tracer still swaps it, below autograd.
        with torch_private.no_subclass_function() if bypasses else contextlib.nullcontext():
            terms = torch.autograd.grad(starts, ends, gradients, allow_unused=True)
        add_gradients(self._totals, [*wanted, *bypasses], tracer.swap(terms))
        tracer.is_backward = False

    def _outside(self) -> list[fx.Node]:
        """The inputs that wait for a gradient and are no program's: of the batch, or tensors that the loss reads."""
        tracer = self._tracer
        borrowed = {node: t for node, t in tracer.real.items() if not find(node, Input) and not is_claimed(t)}
        with torch_private.no_torch_function():
            waiting = [node for node, tensor in {**self._batch, **borrowed}.items() if tensor.requires_grad]
            if any(not tensor.is_leaf and torch_private.gradient_hooks(tensor) for tensor in borrowed.values()):
                raise TraceError(
                    "the loss reads a tensor that was computed outside it, and that has a hook",
                    fix="pass it as an argument, or compute it inside the loss",
                )
        return [node for node in waiting if tracer.stand_ins[node].requires_grad]

    def outside_gradients(self, dealt: Collection[fx.Node]) -> dict[fx.Node, fx.Node]:
        """As results, which are joined if the batch runs in parts: rows for the `dealt`, and terms for others."""
        tracer, found = self._tracer, {}
        for node, grad in self._totals.items():
            if node not in self._trained:
                count = len(tracer.graph.fx.nodes)
                if self._scale:  # A step that overflows is skipped.
                    grad = torch.where(grad.isfinite().all(), grad / tracer.stand_ins[self._scale], 0)
                found[node] = tracer.read(grad if node in dealt else grad[None])
                for added in list(tracer.graph.fx.nodes)[count:]:
                    attach(added, replace(origin_of(tracer.read(self._totals[node])), phase="backward"))
        return found

    def refuse_repeated_hooks(self, reentrant: Mapping[int, int]) -> None:
        """On one device a hook gets the gradient from each reentrant checkpoint apart, and here it gets their sum."""
        for node in self._totals if reentrant else ():
            if torch_private.gradient_hooks(self._tracer.stand_ins[node]):
                readers = list(_forward_readers(node))
                regions = {each.region if each.region in reentrant else 0 for each in readers}
                if sum(reentrant.get(region, 1) for region in regions) > 1:
                    raise TraceError(
                        f'"{input_of(node).name}" has a hook, and is used in a reentrant checkpoint and elsewhere',
                        at=readers[-1].source,
                        why="torch would call the hook for each of those parts of the gradient",
                        fix="checkpoint(..., use_reentrant=False), where the hook gets the whole gradient",
                    )

    def gradients(self) -> dict[fx.Node, fx.Node]:
        """Of each parameter that the loss depends on."""
        # Completion reduces a gradient at the widest of the casts that end it.
        ended = {n: widened(grad).to(grad.dtype) if self._precision else grad for n, grad in self._totals.items()}
        return {node: self._tracer.read(ended[node]) for node in self._trained if node in ended}


class _Computed(torch.autograd.Function):
    """The same memory, but no leaf."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return stand_in.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def with_history_like(stand_in: Tensor, given: Tensor) -> Tensor:
    """An input that the user's autograd has computed may be changed in place, as by `nn.ReLU(inplace=True)`."""
    with torch_private.no_torch_function():
        if given.grad_fn is None:
            return stand_in
    made = _Computed.apply(stand_in)
    vars(made).update({name: each for name, each in vars(stand_in).items() if name not in vars(made)})
    return made


def _forward_readers(value: fx.Node) -> Iterator[Origin]:
    for user in value.users:
        if is_view(user):
            yield from _forward_readers(user)
        elif origin_of(user).phase == "forward":
            yield origin_of(user)


def _bypasses(
    starts: list[Tensor], trained: dict[int, fx.Node], tracer: Tracer, inputs: Iterable[Tensor]
) -> dict[fx.Node, GradientEdge]:
    """Where a parameter itself, and not its stand-in, gets a part of its gradient. Refuses what cannot be traced.

    From torch 2.14 `f = MyFunction.apply` is C code, so once it is bound nothing can swap its arguments.
    """
    with torch_private.no_torch_function():
        inside = [start.grad_fn for start in starts]
        outside = [tensor.grad_fn for tensor in inputs]
    found: dict[fx.Node, GradientEdge] = {}
    for roots in (outside, inside):
        for step, earlier in _edges(roots):
            if not (node := trained.get(id(getattr(earlier, "variable", None)))):
                continue
            name = input_of(node).name
            if roots is outside or not isinstance(step, BackwardCFunction):
                raise TraceError(
                    f'the loss uses a tensor that was made from "{name}" outside the traced code',
                    fix="compute it inside the loss, in plain Python or by MyFunction.apply, or detach() it",
                )
            if tracer.took_gradient or torch_private.gradient_hooks(tracer.stand_ins[node]):
                raise TraceError(
                    f'"{name}" is passed to a Function\'s apply that was bound before the trace',
                    why="a hook, or a gradient that the loss takes itself, would miss that use",
                    fix="call MyFunction.apply(...) in the loss",
                )
            found[node] = GradientEdge(earlier, 0)
    return found


def _edges(roots: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Each autograd node that these lead to, with each node that it passes a gradient to."""
    waiting, seen = list(roots), {None}
    while waiting:
        if (step := waiting.pop()) not in seen:
            seen.add(step)
            for earlier, _ in step.next_functions:
                waiting.append(earlier)
                yield step, earlier


def _refuse_accumulation_hooks(trained: Iterable[fx.Node], tracer: Tracer) -> None:
    for node in trained:
        if torch_private.has_accumulation_hooks(tracer.real[node]):
            name = input_of(node).name
            raise TraceError(f'"{name}" has a post-accumulate-grad hook', fix="register_hook, which is traced")
