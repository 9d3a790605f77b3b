"""Inductor's code for a run whose sizes are symbols. It takes their values, and any strides that do not follow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from autopar.ir.records import type_of
from autopar.layout.sizes import TooSpecific
from autopar.layout.substitution import Substitution, sizes_in
from autopar.runtime.inductor import backend
from autopar.runtime.inductor.runs import Run
from autopar.torch_private.symbolic import rounds_twice

Code = Callable[[list[Any]], Sequence[Tensor]]
Interpret = Callable[..., Sequence[Tensor]]
"""Takes the run's inputs, and as `sized` what puts numbers in the place of its sizes."""
Steps = tuple[tuple[int, Literal["none", "dense", "given"]], ...]
"""A tensor's dims from the innermost in memory, each with its kind of stride. Dims of one element are left out."""


class SymbolicCode:
    def __init__(self, run: Run) -> None:
        self._run, self._shapes = run, [tuple(type_of(node).shape) for node in run.inputs]
        self._shapes = [(0, *shape[1:]) for shape in self._shapes] if run.is_routed else self._shapes
        sizes = sizes_in([self._shapes, [(node.args, node.kwargs) for node in run.nodes]])
        self._symbols = sorted({number for size in sizes for number in size.symbols})
        self._rounds_twice = any(isinstance(size.example, int) and rounds_twice(size.expr) for size in sizes)
        self._variants: dict[Hashable, list[tuple[Code, Callable[[Sequence[int]], bool]]]] = defaultdict(list)
        """Each with the guards that tracing and Inductor have added."""

    def code_for(self, interpret: Interpret, inputs: Sequence[Tensor], values: Sequence[int]) -> Code:
        """For calls with just these sizes and strides. It is compiled only if no earlier code holds for them."""
        forms = tuple(map(_steps, inputs))
        numbers = [values[number] for number in self._symbols]
        if any(isinstance(number, float) for number in numbers):
            raise TooSpecific("a size follows from a float that Python has read")
        if self._rounds_twice:
            raise TooSpecific("Inductor could round a size otherwise than Python")
        numbers += [len(inputs[0])] if self._run.is_routed else []
        numbers += [x.stride(dim) for x, steps in zip(inputs, forms) for dim, step in steps if step == "given"]
        variants = self._variants[torch.get_num_threads(), forms]
        if (code := next((code for code, holds in variants if holds(numbers)), None)) is None:
            self._run.note_compile()
            variants.append(self._compile(interpret, inputs, forms, numbers))
            code = variants[-1][0]

        def call(inputs: list[Any]) -> Sequence[Tensor]:
            inputs[:0] = numbers
            return code(inputs)

        return call

    def _compile(
        self, interpret: Interpret, like: Sequence[Tensor], forms: Sequence[Steps], examples: Sequence[int]
    ) -> tuple[Code, Callable[[Sequence[int]], bool]]:
        def sized(numbers: Sequence[Any]) -> Substitution:
            values: Any = dict(zip(self._symbols, numbers))
            return Substitution.at(values)

        def places(numbers: Sequence[Any]) -> list[tuple[Sequence[Any], Sequence[Any]]]:
            given, shapes = iter(numbers[len(self._symbols) :]), sized(numbers)(self._shapes)
            if self._run.is_routed:
                rows = next(given)
                shapes = [(rows, *shape[1:]) for shape in shapes]
            return [(shape, _strides(shape, steps, given)) for shape, steps in zip(shapes, forms)]

        def function(*arguments: Any) -> Sequence[Tensor]:
            return interpret(*arguments[len(examples) :], sized=sized(arguments))

        return backend.compile_for_all_sizes(function, examples, like, places)


def _steps(tensor: Tensor) -> Steps:
    steps, extent = list[Any](), 1
    for stride, dim in sorted((stride, dim) for dim, stride in enumerate(tensor.stride()) if tensor.shape[dim] > 1):
        steps.append((dim, "none" if stride == 0 else "dense" if stride == extent else "given"))
        extent = stride * tensor.shape[dim] or extent
    return tuple(steps)


def _strides(shape: Sequence[Any], steps: Steps, given: Iterator[Any]) -> list[Any]:
    strides, extent = dict[int, Any](), 1
    for dim, step in steps:
        strides[dim] = 0 if step == "none" else extent if step == "dense" else next(given)
        extent = extent if step == "none" else strides[dim] * shape[dim]
    outer = 1
    for dim in reversed(range(len(shape))):
        outer = strides.setdefault(dim, outer) * shape[dim]
    return [strides[dim] for dim in range(len(shape))]
