"""Looks into a batch's containers, and names each leaf by its path."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import UserDict, deque
from collections.abc import Iterator, Mapping
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from .closures import opened

PLAIN = (type(None), bool, int, str, bytes, enum.Enum, torch.dtype, torch.device, range, frozenset)

_DEEPEST_OBJECT = 4


def leaves(item: Any, path: tuple[Any, ...] = (), outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """What a `Tree` finds at the end of each path, by the dotted path, without those that it hides."""
    children = None if isinstance(item, Tensor) or id(item) in outer else children_of(item)
    if children is None:
        yield dotted(path), item
        return
    extras = extras_of(item, children).items()
    shown = [(name, value) for name, value in extras if holds_tensor(value)]
    for key, child in [*children.items(), *shown]:
        yield from leaves(child, (*path, key), (*outer, id(item)))


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def children_of(item: Any) -> Mapping[Any, Any] | None:
    """None for a leaf."""
    if isinstance(item, tuple | list | deque):
        return dict(enumerate(item))
    if isinstance(item, Mapping):
        return item
    if isinstance(item, BlockMask):
        return {**vars(item), "seq_lengths": _lengths_of(item), "mask_mod": opened(item.mask_mod)}
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        names = [field.name for field in dataclasses.fields(item)]
        return {name: getattr(item, name) for name in names if hasattr(item, name)}
    return _attributes(item) if holds_tensor(item) else None


def _lengths_of(mask: BlockMask) -> Any:
    """As dims 1 and 2 of a tensor with no elements, so that they can vary as a batch's other dims do."""
    counts: Any = vars(mask).get("kv_num_blocks")
    return counts.new_empty(len(counts), *mask.seq_lengths, 0) if type(counts) is Tensor else mask.seq_lengths


def extras_of(item: Any, children: Mapping[Any, Any]) -> dict[str, Any]:
    """A container's attributes beside its children, such as a mask that a dataclass makes in `__post_init__`."""
    if type(item) in (tuple, list) or becomes_dict(item) or isinstance(item, BlockMask):
        return {}
    attributes = _attributes(item)
    if isinstance(item, UserDict):
        attributes.pop("data", None)
    return {name: value for name, value in attributes.items() if not has_entry(children, name, value)}


def has_entry(table: Mapping[Any, Any], key: Any, value: Any) -> bool:
    return key in table and table[key] is value


def holds_tensor(item: Any, depth: int = _DEEPEST_OBJECT) -> bool:
    if isinstance(item, Tensor):
        return True
    if not depth or isinstance(item, (*PLAIN, ModuleType)) or callable(item):
        return False
    if isinstance(item, tuple | list | deque):
        return any(holds_tensor(child, depth - 1) for child in item)
    inside = item if isinstance(item, dict) else _attributes(item)
    return any(holds_tensor(child, depth - 1) for child in inside.values())


def _attributes(item: Any) -> dict[str, Any]:
    in_slots = {name: getattr(item, name) for name in _slot_names(item.__class__) if hasattr(item, name)}
    return {**getattr(item, "__dict__", {}), **in_slots}


@functools.lru_cache(maxsize=1024)
def _slot_names(kind: type) -> list[str]:
    declared = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for members in declared for name, each in members.items() if isinstance(each, MemberDescriptorType)]


def becomes_dict(item: Any) -> bool:
    """A mapping of another kind may have no way to set its items."""
    return type(item) is dict or (isinstance(item, Mapping) and not isinstance(item, dict | UserDict))
