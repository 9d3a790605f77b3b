"""The source of `prologue.py`, which repeats before each exported step what the step's Python read."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autopar.export.describe import Exportable, batch_names
from autopar.export.sources import module_source
from autopar.ir import ops
from autopar.ir.printer import op_text, value_text
from autopar.layout.sizes import Size
from autopar.rank.reading import flat_list, plain_list
from autopar.trace.batch import Template
from autopar.trace.prologue import Computing, Constant, Fetching, Slot

_TITLE = "Reads what the step's Python read, checks it, and returns the further inputs that follow from it."


def prologue_source(step: Exportable, template: Template | None) -> str:
    """With the symbols of `template`, or else with their values in the latest call."""
    dims = template.dim_names if template else []
    lines = [f"{name} = reads.sizes[{at}]" for at, name in enumerate(dims)]
    lines += _Writer(step, has_symbols=template is not None).lines()
    code = "\ndef prologue(reads):\n" + "".join(f"    {line}\n" for line in lines)
    return module_source(code, _TITLE, [flat_list, plain_list])


def prologue_constants(step: Exportable) -> dict[str, Tensor]:
    steps = step.traced.prologue.steps
    return {_constant_name(slot): each.tensor for slot, each in steps.items() if isinstance(each, Constant)}


def _constant_name(slot: Slot) -> str:
    return f"prologue.{slot.number}"


class _Writer:
    def __init__(self, step: Exportable, has_symbols: bool) -> None:
        self._step, self._has_symbols = step, has_symbols
        self._batch = [*batch_names(step).values()]
        self._inputs = {id(tensor): described for described, tensor in step.traced.tensors.items()}

    def lines(self) -> Iterator[str]:
        traced, prologue = self._step.traced, self._step.traced.prologue
        for slot, each in prologue.steps.items():
            yield f"{self._text(slot)} = {self._call(each) if isinstance(each, Computing) else self._input(slot, each)}"
            if expected := prologue.expected.get(slot):
                symbols = [each for each in expected.numbers if isinstance(each, Size) and self._has_symbols]
                numbers = [None if each in symbols else each for each in expected.numbers]
                check = f"reads.expect({self._text(slot)}, {self._text(expected.line)}, {self._text(numbers)})"
                yield f"{self._text(symbols)} = {check}" if symbols else check
        derived = zip(traced.derived, prologue.derived, strict=True)
        yield f"return {{{', '.join(f'{self._text(each.name)}: {self._text(slot)}' for each, slot in derived)}}}"

    def _input(self, slot: Slot, step: Fetching | Constant) -> str:
        if isinstance(step, Constant):
            role, name = "constant", _constant_name(slot)
        elif isinstance(step.source, int):
            role, name = "batch", self._batch[step.source]
        else:
            role, name = (described := self._inputs[id(step.source)]).role, described.name
        return f"reads.whole({role!r}, {self._text(name)})"

    def _call(self, step: Computing) -> str:
        args = [*map(self._text, step.args), *(f"{key}={self._text(value)}" for key, value in step.kwargs.items())]
        if step.op is ops.mark:
            return args[0]
        if step.op is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        return f"{op_text(step.op)}({', '.join(args)})"

    def _text(self, value: Any) -> str:
        if isinstance(value, Slot):
            return f"value_{value.number}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, Size) and not self._has_symbols:
            value = value.at(self._step.values)
        return value_text("cpu" if isinstance(value, torch.device) else value)
