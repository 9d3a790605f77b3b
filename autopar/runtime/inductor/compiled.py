"""A run as something to call. It is compiled from its first inputs, as only they show the strides."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar.errors import PlanError
from autopar.ir.emitted import emitted
from autopar.ir.records import origin_of, type_of
from autopar.layout.sizes import Sizes
from autopar.layout.substitution import Substitution
from autopar.rank.loop import drain
from autopar.runtime.inductor import backend
from autopar.runtime.inductor.runs import Run
from autopar.runtime.inductor.symbols import SymbolicCode

_MOST_CALLS = 256
"""With symbols, so many sets of sizes are remembered. Another costs only the check of the guards."""
_shared: weakref.WeakValueDictionary[Hashable, CompiledRun] = weakref.WeakValueDictionary()


def compiled_run(run: Run, device: torch.device, sizes: Sizes | None = None) -> CompiledRun:
    """One for all runs that are equal up to names, for as long as a program uses it."""
    numbers = {node: _InputNumber(index) for index, node in enumerate([*run.inputs, *run.nodes])}
    # As text, since 1, 1.0 and True are equal, and NaN is not equal to itself.
    calls = [
        (node.target, emitted(node).onednn, repr(fx.map_arg((node.args, node.kwargs), numbers.__getitem__)))
        for node in run.nodes
    ]
    types = [(type_of(node).shape, type_of(node).dtype) for node in run.inputs]
    key = (
        device,
        sizes,
        run.is_routed,
        torch.get_default_dtype(),
        *types,
        *calls,
        *(numbers[node] for node in run.outputs),
    )
    return _shared.setdefault(key, CompiledRun(run, has_symbols=sizes is not None))


class _InputNumber(int):
    def __repr__(self) -> str:
        return f"%{int(self)}"


class CompiledRun:
    def __init__(self, run: Run, has_symbols: bool) -> None:
        self._run, self._is_routed = run, run.is_routed
        self._symbolic = SymbolicCode(run) if has_symbols or run.is_routed else None
        self._variants: dict[Hashable, tuple[Callable[[list[Tensor]], Sequence[Tensor]], list[int]]] = {}
        """The code for each set of sizes and strides, and which of its outputs have to be copied."""

    def call(self, inputs: list[Tensor], sizes: Sequence[int] = ()) -> Sequence[Tensor]:
        """Empties `inputs`. `sizes` has the value of each symbol."""
        inputs[:] = map(Tensor.resolve_neg, inputs)
        rows = self._is_routed and len(inputs[0])
        # Inductor writes the number of threads into its loops.
        key = (torch.get_num_threads(), rows, *sizes, *map(Tensor.stride, inputs))
        if key in self._variants:
            code, copied = self._variants[key]
            outputs = code(inputs)
        else:
            code = self._compile(inputs, sizes)
            storages = [value.untyped_storage() for value in inputs]  # Held, or an output could get a freed address.
            outputs = code(inputs)
            copied = self._not_their_own(outputs, storages)
            self._variants[key] = code, copied
            if (sizes or rows) and len(self._variants) > _MOST_CALLS:
                del self._variants[next(iter(self._variants))]
        return (
            [value.clone() if index in copied else value for index, value in enumerate(outputs)] if copied else outputs
        )

    def _compile(self, inputs: list[Tensor], sizes: Sequence[int]) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        at_sizes = functools.partial(self._interpret, sized=Substitution.at(tuple(sizes)))
        if self._is_routed and len(inputs[0]) < 2:  # A symbol stands for larger sizes.
            return lambda inputs: at_sizes(*drain(inputs))
        if self._symbolic and not self._is_routed:
            try:
                return self._symbolic.code_for(self._interpret, inputs, sizes)
            except Exception:
                logging.getLogger("autopar").debug("compiling a run for each of its sizes", exc_info=True)
                self._symbolic = None
        try:
            if self._symbolic:  # A compile for each number of routed rows would be one in each step.
                return self._symbolic.code_for(self._interpret, inputs, sizes)
            self._run.note_compile()
            return backend.compile_function(at_sizes if sizes else self._interpret, inputs)
        except Exception as error:
            origins = [origin_of(node) for node in self._run.nodes]
            sources = [origin.source for origin in origins if origin.source]
            raise PlanError(
                f"Inductor cannot compile {len(origins)} ops of {origins[-1].phase}",
                at=" to ".join(dict.fromkeys([*sources[:1], *sources[-1:]])) or None,
                why=f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}",
                fix="Strategy(inductor=False)",
            ) from error

    def _interpret(self, *inputs: Tensor, sized: Callable[[Any], Any] = lambda item: item) -> tuple[Tensor, ...]:
        values: dict[fx.Node, Any] = dict(zip(self._run.inputs, inputs))
        for node in self._run.nodes:
            args, kwargs = fx.map_arg(sized((node.args, node.kwargs)), values.__getitem__)
            values[node] = backend.traceable(node)(*args, **kwargs)
        return tuple(values[node] for node in self._run.outputs)

    def _not_their_own(self, outputs: Sequence[Tensor], inputs: Sequence[torch.UntypedStorage]) -> list[int]:
        """The outputs that share memory where the graph does not, as after `x * 1` is simplified to `x`.

        A reduction, a total or the optimizer overwrites a value that the graph shows to have no other reader.
        """
        owners: dict[int, fx.Node | None] = {storage.data_ptr(): None for storage in inputs}
        found = []
        for index, (node, value) in enumerate(zip(self._run.outputs, outputs)):
            owner = self._run.owner(node)
            is_expanded = owner is node and any(n > 1 and not step for n, step in zip(value.shape, value.stride()))
            is_shared = owners.setdefault(value.untyped_storage().data_ptr(), owner) is not owner
            found += [index] if value.numel() and (is_shared or is_expanded) else []
        return found
