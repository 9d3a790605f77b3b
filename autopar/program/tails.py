"""Keeps the gradients that the ordinary loop's backward leaves, and reduces and steps them when it is time."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, optim

from autopar.ir.graph import Update
from autopar.ir.records import Input
from autopar.layout import DATA_AXIS, Layout, Partial
from autopar.layout.layout import with_placement
from autopar.passes.autograd.tails import TailWeight, tail_graph
from autopar.passes.emit import emit
from autopar.rank.checksums import describe_settings, hash_of
from autopar.rank.update.kinds import is_elementwise, parameters_of
from autopar.runtime.control.fingerprint import CallRecord
from autopar.runtime.paused import PausingRunner
from autopar.runtime.state.gradient import Gradient, add_to, gradient_of, set_gradient
from autopar.runtime.state.sharded_state import Sharded

if TYPE_CHECKING:
    from autopar.program.engine import Engine

_MOST_TAILS = 16


class Tails:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._weights: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        """Those that have ever had a gradient, by name."""
        self._runners: dict[Hashable, tuple[PausingRunner, str]] = {}
        self._known: weakref.WeakSet[PausingRunner] = weakref.WeakSet()
        self._backwards = 0
        """Since the gradients were last reduced or stepped."""
        self._accumulated = False

    @property
    def defers(self) -> bool:
        """Whether the next backward is probably one of several. It is only a guess about cost."""
        return self._accumulated or self._backwards > 0

    def add(self, runner: PausingRunner, values: Sequence[Sharded]) -> None:
        gradients = []
        for name, weight, place, stored, _ in runner.gradient_places:
            if (gradient := gradient_of(weight)) is None:
                set_gradient(weight, gradient := Gradient(name, place, stored, self._reduce))
            gradients.append(gradient)
        if runner not in self._known:
            self._known.add(runner)
            self._weights.update({name: weight for name, weight, *_ in runner.gradient_places})
        add_to(gradients, values, [is_term for *_, is_term in runner.gradient_places])
        self._backwards += 1

    def step(self, optimizer: optim.Optimizer) -> None:
        """The update, from the gradients that its parameters have now."""
        engine, scaling = self._engine, self._engine.scaling
        held = [(weight, gradient) for weight in parameters_of(optimizer) if (gradient := gradient_of(weight))]
        if not held:
            return
        shards = [gradient.value().shards for _, gradient in held]
        self._note_use()
        runner, digest = self._runner(held, optimizer)
        engine.calls.guard.hold(changes=True)
        with engine.connected().call(
            CallRecord("optimizer.step", plan=digest, settings=(describe_settings(optimizer),))
        ):
            scaling.is_undone = True
            try:
                runner.run_tail(shards, engine.draw(runner.draws), scaling)
            finally:
                scaling.is_undone = False

    def _reduce(self, wanted: Gradient) -> None:
        """All terms at once. `wanted` may be a gradient that its weight has dropped since."""
        current = [(weight, gradient_of(weight)) for _, weight in sorted(self._weights.items())]
        held = [(weight, each) for weight, each in current if each is not None and each.terms is not None]
        held = held if any(each is wanted for _, each in held) else [(self._weights[wanted.name], wanted)]
        gradients = [gradient for _, gradient in held]
        runner, digest = self._runner(held, None)
        with self._engine.connected().call(
            CallRecord(f"reducing the gradients of {self._backwards} backwards", plan=digest)
        ):
            terms = [each.terms.shards for each in gradients if each.terms is not None]
            totals = runner.run_tail(terms, 0, self._engine.scaling)
        for gradient in gradients:
            gradient.terms = None
        add_to(gradients, totals, [False] * len(totals))
        self._note_use()

    def _note_use(self) -> None:
        if self._backwards:
            self._accumulated, self._backwards = self._backwards > 1, 0

    def _runner(
        self, held: Sequence[tuple[Tensor, Gradient]], optimizer: optim.Optimizer | None
    ) -> tuple[PausingRunner, str]:
        """With a digest that is equal on ranks which have the same gradients."""
        kind = optimizer and (optimizer, is_elementwise(optimizer))
        key = (kind, *((id(weight), each.place, each.stored) for weight, each in held))
        if key not in self._runners:
            if len(self._runners) == _MOST_TAILS:
                del self._runners[next(iter(self._runners))]
            self._runners[key] = self._compile(held, optimizer)
        return self._runners[key]

    def _compile(
        self, held: Sequence[tuple[Tensor, Gradient]], optimizer: optim.Optimizer | None
    ) -> tuple[PausingRunner, str]:
        engine, executor = self._engine, self._engine.connected()
        mesh, names = executor.mesh, [gradient.name for _, gradient in held]

        def given(gradient: Gradient) -> Layout:
            if optimizer is not None:
                return gradient.place.layout
            return with_placement(gradient.stored.layout, mesh.names.index(DATA_AXIS), Partial())

        weights = [
            TailWeight(each.name, tuple(weight.shape), weight.dtype, each.stored.layout, given(each), each.place.layout)
            for weight, each in held
        ]
        update = Update(names, is_elementwise(optimizer), engine.scaling.needs_norm) if optimizer else None
        options = engine.compiler.options
        graph = tail_graph(weights, mesh, options.device, options.strategy, update)
        tensors = {Input(gradient.name, "state"): weight for weight, gradient in held}
        inputs = [Input(f"{name}.grad", "gradient") for name in names]
        digest = f"{hash_of(repr(weights).encode()) % 2**48:012x}"
        with executor.call(CallRecord("preparing the update", plan=digest)):
            programs = [emit(graph, comm.rank) for comm in executor.comms]
            return PausingRunner(graph, programs, executor, tensors, inputs, optimizer), digest
