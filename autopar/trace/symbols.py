"""What a trace with symbolic sizes must see to: the user's Python takes a symbol for an int, and keeps none."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.instances import substitute
from autopar.layout.sizes import TooSpecific
from autopar.layout.substitution import Substitution
from autopar.rank.containers import leaves
from autopar.trace.carried import CarriedTensors
from autopar.trace.python.authors import Author, origin_of_file
from autopar.trace.python.effects import take_back
from autopar.trace.python.stored import symbolic_parts
from autopar.trace.python.watch import Watcher

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@contextlib.contextmanager
def with_symbols(graph: ShardedGraph, watcher: Watcher) -> Iterator[None]:
    """Wraps the run of the user's code. If that fails, a plain trace follows, and must find their objects unchanged."""
    if graph.sizes is None:
        yield
        return
    try:
        with _as_plain_numbers():
            yield
    except BaseException:
        if hasattr(watcher, "writes"):
            take_back(watcher)
        raise


@contextlib.contextmanager
def _as_plain_numbers() -> Iterator[None]:
    """To code outside torch a symbolic size is an instance of `int`, and its text is its value, which fixes it."""
    with contextlib.ExitStack() as patches:
        for kind, plain in zip(_SYMBOLIC, (int, float, bool)):
            for name, method in _disguise(kind, plain).items():
                patches.enter_context(torch_private.patched(kind, name, method))
        yield


def _disguise(kind: type, plain: type) -> dict[str, Any]:
    own_text: Any = kind.__repr__

    def attribute(number: Any, name: str) -> Any:
        return plain if name == "__class__" and _is_users_call() else object.__getattribute__(number, name)

    def text(number: Any) -> str:
        return repr(plain(number)) if _is_users_call() else own_text(number)

    def formatted(number: Any, spec: str) -> str:
        return format(plain(number) if _is_users_call() else own_text(number), spec)

    return {"__getattribute__": attribute, "__repr__": text, "__format__": formatted}


def _is_users_call() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") == "abc":  # As in `isinstance(size, numbers.Integral)`.
        frame = frame.f_back
    return origin_of_file(frame.f_code.co_filename) is not Author.CORE


def kept_numbers(graph: ShardedGraph, watcher: Watcher, returned: Any, may_keep: bool) -> list[Any]:
    """The symbolic numbers that the step returns or stores, for which each run puts its own. Raises if it cannot.

    Only a step that has read a varying number `may_keep` any: it would otherwise compile at every call.
    """
    if graph.sizes is None:
        return []
    found, old = _numbers_among(returned), watcher.writes.old
    for place, (after, keys) in watcher.writes.changed.items():
        for key in (key for key in keys if id(after.get(key)) not in old):
            known = symbolic_parts(after.get(key), old)
            if numbers := [*known, *_numbers_among(after.get(key))]:
                is_unread = place.origin is Author.USER and not (place.read_whole or key in place.read)
                may_keep &= is_unread and not place.is_structure and set(map(id, numbers)) == set(map(id, known))
                found += numbers
    if found and (not may_keep or any(isinstance(number, torch.SymBool) for number in found)):
        take_back(watcher)
        raise TooSpecific("the step stores or returns a size")
    return found


def _numbers_among(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, _SYMBOLIC)]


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


def _varies(tensor: Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in tensor.shape)
