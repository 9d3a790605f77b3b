"""Functions as containers of what they capture, so that a block mask's documents are a part of its batch."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from types import CellType, CodeType, FunctionType
from typing import Any

_DEFINITIONS: dict[str, tuple[CodeType, dict[str, Any]]] = {}
"""Code and its globals, by the name that an `OpenFunction` has for them."""


@dataclasses.dataclass
class OpenFunction:
    definition: str
    """The same for all functions of one `def`, also in another process, so that an exported step can check it."""
    captured: dict[str, Any]
    defaults: tuple[Any, ...] | None
    named_defaults: dict[str, Any] | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        code, names = _DEFINITIONS[self.definition]
        cells = tuple(CellType(self.captured[name]) for name in code.co_freevars)
        function = FunctionType(code, names, None, self.defaults, cells)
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
    parts = dict(zip(code.co_freevars, captured)), item.__defaults__, item.__kwdefaults__
    return OpenFunction(_definition(code, item.__globals__), *map(inside, parts))


def _definition(code: CodeType, names: dict[str, Any]) -> str:
    name = f"{code.co_name} {_digest(code)}"
    while (known := _DEFINITIONS.setdefault(name, (code, names)))[0] != code or known[1] is not names:
        name += "+"
    return name


@functools.lru_cache(maxsize=256)
def _digest(code: CodeType) -> str:
    constants = [
        _digest(each) if isinstance(each, CodeType) else sorted(map(repr, each)) if type(each) is frozenset else each
        for each in code.co_consts
    ]
    return hashlib.sha256(repr((code.co_code, constants, code.co_names, code.co_freevars)).encode()).hexdigest()[:12]
