"""Keeps the gradients that the ordinary loop's backward leaves, and reduces and steps them when it is time."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, optim

from autopar import torch_private
from autopar.ir.records import Input
from autopar.layout import Layout, Partial
from autopar.layout.mesh import batch_axes
from autopar.passes.autograd.tails import TailEnd, TailWeight, tail_graph
from autopar.passes.emit import emit
from autopar.program.plain_weights import warn_if_never_called
from autopar.rank.checksums import describe_settings, hash_of
from autopar.rank.update.kinds import parameters_of
from autopar.runtime.control.fingerprint import CallRecord
from autopar.runtime.paused import PausingRunner
from autopar.runtime.state.gradient import Gradient, add_to, gradient_in, gradient_of
from autopar.runtime.state.owned import IN_LOOP
from autopar.runtime.state.sharded_state import Sharded

if TYPE_CHECKING:
    from autopar.program.engine import Engine

_MOST_TAILS = 16


class Tails:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._weights: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        """Those that have ever had a gradient, by name."""
        self._runners: dict[Hashable, tuple[PausingRunner, str]] = {}
        self._known: weakref.WeakSet[PausingRunner] = weakref.WeakSet()
        self._backwards = 0
        """Since the gradients were last reduced or stepped."""
        self._accumulated = False
        self._overflows: bool | None = None
        """None until the present gradients have been clipped."""

    @property
    def is_used(self) -> bool:
        """Whether backward has ever left a gradient."""
        return bool(self._weights)

    def has_any_of(self, ids: Collection[int]) -> bool:
        return any(id(state.tensor) in ids for state in self.engine.compiler.params.states())

    @property
    def defers(self) -> bool:
        """Whether the next backward is probably one of several. It is only a guess about cost."""
        return self._accumulated or self._backwards > 0

    def add(self, runner: PausingRunner, values: Sequence[Sharded], only: Collection[int] | None) -> None:
        """To all weights, or to those with these ids."""
        with torch_private.no_torch_function():  # As in autograd, a weight that was frozen since forward gets none.
            wanted = [weight.requires_grad for _, weight, *_ in runner.gradient_places]
        if only is not None:
            wanted = [id(weight) in only for _, weight, *_ in runner.gradient_places]
        places, reduce = list(itertools.compress(runner.gradient_places, wanted)), self._reduce
        gradients = [gradient_in(weight, name, place, stored, reduce) for name, weight, place, stored, _ in places]
        if runner not in self._known:
            self._known.add(runner)
            self._weights.update({name: weight for name, weight, *_ in runner.gradient_places})
            for _, weight, place, *_ in runner.gradient_places:
                IN_LOOP[weight].gradient_place = place
        add_to(gradients, list(itertools.compress(values, wanted)), [is_term for *_, is_term in places])
        self._backwards, self._overflows = self._backwards + 1, None

    def clip(self, optimizer: optim.Optimizer) -> bool:
        """Applies `clip_norm`, and returns whether fp16 has overflowed.

        That is done once after a backward, for the weights of all optimizers together.
        """
        engine, scaling = self.engine, self.engine.scaling
        if not (scaling.needs_norm and self.is_used):
            return False
        if optimizer not in engine.attached.all():
            engine.adopt(optimizer)
            self._overflows = self._overflows or None
        if self._overflows is None:
            params = {id(param): param for each in engine.attached.all() for param in parameters_of(each)}
            if held := self._held(list(params.values())):
                self._overflows = engine.call("optimizer.step", lambda: self._clip(held))
        return bool(self._overflows)

    def step(self, optimizer: optim.Optimizer, params: Sequence[Tensor]) -> None:
        """The update of an elementwise optimizer, for those of its `params` that have a gradient from this program."""
        if held := self._held(params):
            self.engine.adopt(optimizer)
            self.engine.call("optimizer.step", lambda: self._step(optimizer, held))

    def after_update(self, optimizer: optim.Optimizer) -> None:
        self.engine.calls.end_update()
        if self.is_used:
            self._note_use()
            self.engine.adopt(optimizer)
        elif self.engine.compiler.options.own_batch and not self.engine.compiler.compiles:
            warn_if_never_called(self.engine)

    def _held(self, params: Sequence[Tensor]) -> list[tuple[Tensor, Gradient]]:
        reduce, held = self._reduce, [(each, gradient) for each in params if (gradient := gradient_of(each))]
        if made_by_user := [(weight, gradient) for weight, gradient in held if gradient.reduce is None]:
            own = {id(state.tensor) for state in self.engine.compiler.params.states()}
            for weight, gradient in made_by_user:
                gradient.reduce = reduce if id(weight) in own else None
        return [(weight, gradient) for weight, gradient in held if gradient.reduce == reduce]

    def _clip(self, held: Sequence[tuple[Tensor, Gradient]]) -> bool:
        shards, scaling = [gradient.value().shards for _, gradient in held], self.engine.scaling
        runner, digest = self._runner(held, "measure")
        self.engine.calls.guard.hold(changes=False)
        with self.engine.connected().call(CallRecord("measuring the gradients", plan=digest)):
            (squared_norm,), _ = runner.run_tail(shards)
        overflow = scaling.apply([shard for each in shards for shard in each], squared_norm, is_undone=True)
        scaling.after_step()
        return overflow is not None and bool(overflow)

    def _step(self, optimizer: optim.Optimizer, held: Sequence[tuple[Tensor, Gradient]]) -> None:
        shards = [gradient.value().shards for _, gradient in held]
        runner, digest = self._runner(held, "step")
        self.engine.calls.guard.hold(changes=True)
        settings = (describe_settings(optimizer),) if self.engine.has_peers else ()
        with self.engine.connected().call(CallRecord("optimizer.step", plan=digest, settings=settings)):
            runner.run_tail(shards, optimizer)

    def _reduce(self, wanted: Gradient) -> None:
        """All terms at once. `wanted` may be a gradient that its weight has dropped since."""
        current = [(weight, gradient_of(weight)) for _, weight in sorted(self._weights.items())]
        held = [(weight, each) for weight, each in current if each is not None and each.terms is not None]
        held = held if any(each is wanted for _, each in held) else [(self._weights[wanted.name], wanted)]
        gradients = [gradient for _, gradient in held]
        runner, digest = self._runner(held, "reduce")
        with self.engine.connected().call(
            CallRecord(f"reducing the gradients of {self._backwards} backwards", plan=digest)
        ):
            terms = [each.terms.shards for each in gradients if each.terms is not None]
            _, totals = runner.run_tail(terms)
        for gradient in gradients:
            gradient.terms = None
        add_to(gradients, totals, [False] * len(totals))
        self._note_use()

    def _note_use(self) -> None:
        if self._backwards:
            self._accumulated, self._backwards = self._backwards > 1, 0

    def _runner(self, held: Sequence[tuple[Tensor, Gradient]], end: TailEnd) -> tuple[PausingRunner, str]:
        """With a digest that is equal on ranks which have the same gradients."""
        key = (end, *[(id(weight), each.place, each.stored) for weight, each in held])
        if key not in self._runners:
            if len(self._runners) == _MOST_TAILS:
                del self._runners[next(iter(self._runners))]
            self._runners[key] = self._compile(held, end)
        return self._runners[key]

    def _compile(self, held: Sequence[tuple[Tensor, Gradient]], end: TailEnd) -> tuple[PausingRunner, str]:
        engine, executor = self.engine, self.engine.connected()
        mesh, names = executor.mesh, [gradient.name for _, gradient in held]

        def given(gradient: Gradient) -> Layout:
            if end != "reduce":
                return gradient.place.layout
            stored = enumerate(gradient.stored.layout)
            return tuple(Partial() if not cut and axis in batch_axes(mesh) else cut for axis, cut in stored)

        weights = [
            TailWeight(each.name, tuple(weight.shape), weight.dtype, each.stored.layout, given(each), each.place.layout)
            for weight, each in held
        ]
        options = engine.compiler.options
        graph = tail_graph(weights, mesh, options.device, options.strategy, end)
        tensors = {Input(gradient.name, "state"): weight for weight, gradient in held}
        inputs = [Input(f"{name}.grad", "gradient") for name in names]
        digest = f"{hash_of(repr(weights).encode()) % 2**48:012x}"
        with executor.call(CallRecord("preparing the update", plan=digest)):
            programs = [emit(graph, comm.rank) for comm in executor.comms]
            return PausingRunner(graph, programs, executor, tensors, inputs, None), digest
