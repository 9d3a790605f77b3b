"""Functions as containers of what they capture, so that a block mask's documents are a part of its batch."""

from __future__ import annotations

import dataclasses
import functools
from types import CellType, CodeType, FunctionType
from typing import Any

_BARE: dict[tuple[CodeType, int], FunctionType] = {}


@dataclasses.dataclass
class OpenFunction:
    bare: Any
    """With empty cells. It is one object for all functions of one `def`."""
    captured: dict[str, Any]
    defaults: tuple[Any, ...] | None
    named_defaults: dict[str, Any] | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        code = self.bare.__code__
        cells = tuple(CellType(self.captured[name]) for name in code.co_freevars)
        function = FunctionType(code, self.bare.__globals__, None, self.defaults, cells)
        function.__kwdefaults__ = self.named_defaults
        return function(*args, **kwargs)


@dataclasses.dataclass
class OpenPartial:
    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*self.args, *args, **self.keywords | kwargs)


def opened(item: Any, around: tuple[int, ...] = ()) -> Any:
    """The same, with containers for the functions in it. One that calls itself, or has an empty cell, stays."""
    if id(item) in around:
        return item
    inside = functools.partial(opened, around=(*around, id(item)))
    if type(item) in (tuple, list):
        return type(item)(map(inside, item))
    if type(item) is dict:
        return {key: inside(value) for key, value in item.items()}
    if type(item) is functools.partial:
        return OpenPartial(inside(item.func), inside(item.args), inside(item.keywords))
    if type(item) is not FunctionType or any(cell == CellType() for cell in item.__closure__ or ()):
        return item
    code, captured = item.__code__, [cell.cell_contents for cell in item.__closure__ or ()]
    if (key := (code, id(item.__globals__))) not in _BARE:
        _BARE[key] = FunctionType(code, item.__globals__, closure=tuple(CellType() for _ in captured))
    parts = dict(zip(code.co_freevars, captured)), item.__defaults__, item.__kwdefaults__
    return OpenFunction(_BARE[key], *map(inside, parts))
