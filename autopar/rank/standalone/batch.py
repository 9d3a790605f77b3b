"""Checks a call against the batch signature that was exported, and gives the results their form."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..containers import leaves
from ..errors import SpecError
from ..layouts import Layout
from .folder import Description, Result, Sizing


class BatchForm:
    def __init__(self, plan: Description, sizing: Sizing | None = None) -> None:
        self._plan, self._sizing, self._strides = plan, sizing, plan.strides
        self.values = {value.name: value for value in plan.inputs if value.role == "batch"}
        """With the sizes of the latest call."""
        self.sizes: list[int] = []
        """The value of each symbol in that call. The ranks' code reads this list."""
        kinds = {name: getattr(inspect.Parameter, kind) for name, kind in plan.arguments.items()}
        self._signature = inspect.Signature([inspect.Parameter(name, kind) for name, kind in kinds.items()])

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The leaves of a call, by argument and path."""
        try:
            return dict(leaves(self._signature.bind_partial(*args, **kwargs).arguments))
        except TypeError as error:
            raise SpecError(f"the batch does not fit the step: {error}", takes=self._signature) from None

    def tensors(self, given: dict[str, Any]) -> dict[str, Tensor]:
        """The batch's tensors. Other arguments may be left out, and must otherwise be as they were."""
        for name, item in given.items():
            fixed = self._plan.fixed.get(name, "")
            if name in self.values or repr(type(item) if isinstance(item, Tensor) else item) == fixed:
                continue
            if fixed == "":
                raise self._misfit(f'the batch has "{name}", which the exported step does not take')
            raise SpecError(
                f'"{name}" is part of the exported code{f", as {fixed}" if fixed else ""}',
                fix="leave it out, or export again with the new value",
            )
        for name in self.values:
            if not isinstance(given.get(name), Tensor):
                raise self._misfit(f'the batch has no tensor "{name}"')
        if self._sizing and all(given[name].ndim == len(value.shape) for name, value in self.values.items()):
            self._resize(self._sizing, given)
        for name, value in self.values.items():
            tensor = given[name]
            if (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
                raise self._misfit(f'"{name}" is {_type_text(tensor)}, but was exported as {_type_text(value)}')
            if (strides := self._strides.get(name, tensor.stride())) != tensor.stride():
                raise self._misfit(f'"{name}" has the strides {tensor.stride()}, but was exported with {strides}')
            steps = [tensor.stride(dim) for dim in self._plan.orders.get(name, ()) if tensor.size(dim) > 1]
            if steps != sorted(steps, reverse=True):
                order = f"its dims in the order {self._plan.orders[name]} in memory"
                raise self._misfit(f'"{name}" has the strides {tensor.stride()}, but was exported with {order}')
        for name, first in self._plan.twins.items():
            if given[name] is not given[first] and not torch.equal(given[name], given[first]):
                raise SpecError(
                    f'"{name}" differs from "{first}", but the step was exported with one tensor for both',
                    fix="export again, after a batch in which they are two tensors",
                )
        return {name: given[name] for name in self.values}

    def broken_guard(self) -> str | None:
        """Among those that take just the symbols that are known so far."""
        guards = self._sizing.guards.get(len(self.sizes), {}) if self._sizing else {}
        return next((text for text, holds in guards.items() if not holds(*self.sizes)), None)

    def layouts(self) -> dict[tuple[str, str], Layout]:
        """Those that follow from the call's sizes, once all are known."""
        return self._sizing.layouts(*self.sizes) if self._sizing else {}

    def made_up(self) -> dict[str, Tensor]:
        """The same on every rank. A 1 is valid as a token, a label, a length and a mask."""
        generator, made = torch.Generator().manual_seed(0), {}
        for name, value in self.values.items():
            data = torch.rand(value.shape, generator=generator) if value.dtype.is_floating_point else torch.ones(())
            if strides := self._strides.get(name):
                made[name] = torch.empty_strided(value.shape, strides, dtype=value.dtype).copy_(data)
            else:
                order = self._plan.orders.get(name, tuple(range(len(value.shape))))
                made[name] = torch.empty_permuted(value.shape, order, dtype=value.dtype).copy_(data)
        return made | {name: made[first] for name, first in self._plan.twins.items()}

    def _resize(self, sizing: Sizing, given: dict[str, Tensor]) -> None:
        sizes = {symbol: given[name].shape[dim] for symbol, (name, dim) in sizing.dims.items()}
        self.sizes[:] = sizes.values()
        if text := self.broken_guard():
            meanings = (
                f'{symbol} is {sizes[symbol]} (dim {dim} of "{name}")' for symbol, (name, dim) in sizing.dims.items()
            )
            raise SpecError(
                f"the exported code holds only if {text}",
                why=", ".join(meanings),
                fix="sizes that meet this; or export again, after a call with these",
            )
        self.values = {
            name: replace(self.values[name], shape=each) for name, each in sizing.shapes(*self.sizes).items()
        }
        shapes = {name: self.values[name].shape for name in self._strides}
        self._strides = {name: tuple(math.prod(s[at + 1 :]) for at in range(len(s))) for name, s in shapes.items()}

    def _misfit(self, problem: str) -> SpecError:
        takes = ", ".join(f"{name}: {_type_text(value)}" for name, value in self.values.items()) or "no tensors"
        return SpecError(
            problem, takes=takes, fix="the global batch, padded to these shapes; or export again for others"
        )


def _type_text(typed: Any) -> str:
    return f"{str(typed.dtype).removeprefix('torch.')}{list(typed.shape)}"


def filled(form: Any, results: Sequence[Tensor]) -> Any:
    """`form`, with a tensor for each `Result`."""
    if isinstance(form, dict):
        return {key: filled(item, results) for key, item in form.items()}
    if isinstance(form, tuple | list):
        return type(form)(filled(item, results) for item in form)
    return results[form.index] if isinstance(form, Result) else form
