"""What a trace with symbolic sizes must see to: the user's Python takes a symbol for an int, and keeps none."""

from __future__ import annotations

import collections
import contextlib
import gc
import logging
import sys
import types
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopar import torch_private
from autopar.errors import TraceError
from autopar.ir.graph import ShardedGraph
from autopar.ir.instances import assume_equal_parts, assume_single_elements, assume_whole_quotients, substitute
from autopar.layout.sizes import TooSpecific
from autopar.layout.substitution import Substitution
from autopar.rank.containers import leaves
from autopar.trace.carried import CarriedTensors
from autopar.trace.python.accesses import accesses_by_line
from autopar.trace.python.authors import Author, origin_of_file
from autopar.trace.python.effects import take_back
from autopar.trace.python.places import restore
from autopar.trace.python.stored import symbolic_parts
from autopar.trace.python.values import is_a
from autopar.trace.python.watch import Watcher

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_SYMBOLIC = tuple(_PLAIN)
_NOT_HOLDERS = (Tensor, type, types.ModuleType, types.FrameType, logging.Logger, TorchFunctionMode)
"""What these lead to is not the step's."""
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


@contextlib.contextmanager
def with_symbols(graph: ShardedGraph, watcher: Watcher) -> Iterator[None]:
    """Wraps the run of the user's code. If that fails, a plain trace follows, and must find their objects unchanged."""
    if graph.sizes is None:
        yield
        return
    try:
        with _as_plain_numbers():
            yield
        if watcher.noticed_symbol:
            raise TooSpecific(watcher.noticed_symbol)
    except BaseException:
        if hasattr(watcher, "writes"):
            take_back(watcher)
        raise


def prepare_plain_trace(runs: Sequence[Watcher], error: Exception) -> None:
    """After these runs with symbols have come to nothing: the plain one must draw the same numbers as they did."""
    for watcher in reversed(runs):
        _take_out_symbols(watcher)
        if lasting := watcher.rewind():
            first_line = str(error).partition("\n")[0]
            raise TraceError(
                f"the step must be traced again with plain sizes, but {lasting}",
                why=f"the trace with symbols failed: {first_line}",
                fix="varying={}, or do that outside the loss",
            ) from error


def _take_out_symbols(watcher: Watcher) -> None:
    """What a library caches during a trace stays, but no symbol may."""
    if hasattr(watcher, "writes"):
        old = watcher.writes.old
        for place in watcher.writes.changed:
            restore([(place, [key for key, new in place.changes().items() if _numbers_within(new, old)])])


@contextlib.contextmanager
def _as_plain_numbers() -> Iterator[None]:
    """To code outside torch a symbolic size is an instance of `int`, and comparing it gives a `bool`.

    Its text and what else only an `int` has are those of its value, which fixes it.
    """
    with contextlib.ExitStack() as patches:
        for kind, plain in _PLAIN.items():
            for name, method in _disguise(kind, plain).items():
                patches.enter_context(torch_private.patched(kind, name, method))
        yield


def _disguise(kind: type, plain: type) -> dict[str, Any]:
    own_text: Any = kind.__repr__
    lacking = {name for name in dir(plain) if not (name.startswith("_") or hasattr(kind, name))}

    def attribute(number: Any, name: str) -> Any:
        if name == "__class__" and _is_users_call():
            return plain
        return getattr(plain(number), name) if name in lacking else object.__getattribute__(number, name)

    def decided(compare: Any) -> Any:
        def method(number: Any, other: Any) -> Any:
            answer = compare(number, other)
            return bool(answer) if type(answer) is torch.SymBool and _is_users_call() else answer

        return method

    def shown(number: Any) -> Any:
        return plain(number.node.hint if _is_for_output(sys._getframe(2)) else number)

    def text(number: Any) -> str:
        return repr(shown(number)) if _is_users_call() else own_text(number)

    def formatted(number: Any, spec: str) -> str:
        return format(shown(number) if _is_users_call() else own_text(number), spec)

    comparisons = {name: decided(getattr(kind, name)) for name in _COMPARISONS}
    texts = {"__repr__": text, "__format__": formatted}
    return {"__getattribute__": attribute, "__array_ufunc__": _numpy_op, **texts, **comparisons}


def _numpy_op(number: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """NumPy takes a symbol for an object, and so computes as Python does. That is right for 64-bit scalars alone."""
    as_python = all(type(each) in (int, float, np.int64, np.float64, *_SYMBOLIC) for each in inputs)

    def operand(each: Any) -> Any:
        if type(each) not in _PLAIN:
            return each
        return np.array(each, dtype=object) if as_python else _PLAIN[type(each)](each)

    return getattr(ufunc, method)(*map(operand, inputs), **options)


def _is_users_call() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") == "abc":  # As in `isinstance(size, numbers.Integral)`.
        frame = frame.f_back
    is_numpy = frame.f_globals.get("__name__", "").startswith("numpy.")
    return is_numpy or origin_of_file(frame.f_code.co_filename) is not Author.CORE


def _is_for_output(frame: types.FrameType) -> bool:
    """Whether its line uses `print` or a logger. One rank may do so alone, and must get the same trace."""
    names = collections.ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)
    used = (names.get(access.name) for access in accesses_by_line(frame.f_code).get(frame.f_lineno, ()))
    return any(each is print or each is logging or is_a(each, logging.Logger) for each in used)


def kept_numbers(graph: ShardedGraph, watcher: Watcher, returned: Any) -> list[Any]:
    """The symbolic numbers that the step returns or stores, for which each run puts its own. Raises if it cannot."""
    if graph.sizes is None:
        return []
    found, old = [leaf for _, leaf in leaves(returned) if isinstance(leaf, _SYMBOLIC)], watcher.writes.old
    within = _numbers_within(returned, old)
    may_keep = set(map(id, within)) <= set(map(id, found))
    found += within
    for place, (after, keys) in watcher.writes.changed.items():
        for key in (key for key in keys if id(after.get(key)) not in old):
            known = symbolic_parts(after.get(key), old)
            if numbers := [*known, *_numbers_within(after.get(key), old)]:
                is_unread = place.origin is Author.USER and not (place.read_whole or key in place.read)
                may_keep &= is_unread and not place.is_structure and set(map(id, numbers)) == set(map(id, known))
                found += numbers
    if found and (not may_keep or any(isinstance(number, torch.SymBool) for number in found)):
        take_back(watcher)
        raise TooSpecific("the step stores or returns a size")
    return found


def _numbers_within(value: Any, old: Container[int]) -> list[Any]:
    """All that a new object holds, also in a closure, a slice or a `functools.partial`."""
    found, pending, seen = [], [value], set()
    while pending:
        if id(each := pending.pop()) in seen or id(each) in old or is_a(each, _NOT_HOLDERS):
            continue
        seen.add(id(each))
        if is_a(each, _SYMBOLIC):
            found.append(each)
        elif is_a(each, types.FunctionType):
            pending += [each.__closure__, each.__defaults__, each.__kwdefaults__]
        else:
            pending += each if is_a(each, torch.Size) else gc.get_referents(each)
    return found


def settle_sizes(graph: ShardedGraph, carried: CarriedTensors) -> None:
    """Write each size in the symbols that are left, now that torch has found some to equal others, or a constant."""
    if (sizes := graph.sizes) is None:
        return
    for write in carried.watcher.tensor_writes:
        if id(write.new) not in carried.small and _varies(write.new):
            raise TooSpecific(f"the step keeps {write.path}, whose shape varies")
    if not carried.caches_are_fixed:
        raise TooSpecific("the step keeps a tensor that follows from its sizes")
    substitute(graph, Substitution(lambda size: sizes.of(sizes.torch.replaced(size.expr))))
    sizes.adopt_torchs_guards()
    assume_equal_parts(graph, sizes)
    assume_whole_quotients(graph, sizes)
    assume_single_elements(graph, sizes)


def _varies(tensor: Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in tensor.shape)
