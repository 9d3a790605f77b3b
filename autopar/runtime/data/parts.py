"""`local`: a batch that is already split over the data axis, and how its parts make the global batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar import torch_private
from autopar.errors import AutoparError, RankError, SpecError
from autopar.layout import DATA_AXIS, Cut, Layout, Mesh, Owners
from autopar.layout.layout import whole, with_placement
from autopar.layout.shards import shard_of
from autopar.runtime.executors import Executor
from autopar.runtime.fingerprint import checksum
from autopar.tree import Tree

_T = TypeVar("_T")
_KEEP_VALUES = {"to", "cuda", "cpu", "pin_memory", "contiguous", "clone", "detach", "long", "float", "double"}


class Part(Tensor):
    """One data rank's rows of a batch tensor. What is computed from it is one too, if it has as many rows."""

    padding: tuple[float, str] | None = None
    """The value and the side with which to make its rows as long as the other ranks'."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.no_subclass_function():
            result = func(*args, **(kwargs or {}))
            source = next((t for t in Tree((args, kwargs)).tensors if isinstance(t, Part)), None)
            if source is None or not isinstance(result, Tensor | tuple | list):
                return result
            padding = source.padding if getattr(func, "__name__", "") in _KEEP_VALUES else None
            made = Tree(result)
            rows = [type(t) is Tensor and t.shape[:1] == source.shape[:1] for t in made.tensors]
            marked = [as_part(tensor, padding) if kept else tensor for tensor, kept in zip(made.tensors, rows)]
            return made.rebuild(marked) if any(rows) else result


def as_part(tensor: Tensor, padding: tuple[float, str] | None) -> Part:
    with torch_private.no_subclass_function():
        part = tensor.as_subclass(Part)
    part.padding = padding
    return part


def local(batch: _T, pad: Any = None, pad_side: str = "right") -> _T:
    """Mark `batch` as this data rank's part, for a stream that is split by `program.data_rank` and `data_size`.

    Pass on what this returns. The global batch is the parts joined along dim 0, and they may differ in size.
    If ranks pad their rows to different lengths, `pad` gives the values with which to lengthen the shorter ones:
    one number, or a dict or tuple like the batch, such as `{"input_ids": 0, "attention_mask": 0, "labels": -100}`.
    """
    return mark_parts(batch, None, check_padding(pad, pad_side))


def check_padding(pad: Any, side: str) -> tuple[Any, str]:
    if side not in ("left", "right"):
        raise SpecError(f"pad_side is {side!r}", fix='"left" or "right"')
    if not isinstance(pad, Number | Mapping | tuple | list | None):
        raise SpecError(f"pad is {pad!r}", fix='a number, or one for each tensor: {"input_ids": 0, "labels": -100}')
    return pad, side


def mark_parts(batch: _T, rows: int | None, padding: tuple[Any, str]) -> _T:
    """Mark the tensors that have this many rows, or any number."""
    tree, (pad, side) = Tree(batch), padding
    marked = []
    for tensor, path in zip(tree.tensors, tree.paths):
        value = _pad_value(pad, path)
        is_part = tensor.ndim > 0 and rows in (None, len(tensor))
        marked.append(as_part(tensor, None if value is None else (value, side)) if is_part else tensor)
    return tree.rebuild(marked)


def _pad_value(pad: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        if isinstance(pad, Mapping):
            pad = pad.get(key)
        elif isinstance(pad, tuple | list):
            pad = pad[key] if isinstance(key, int) and key < len(pad) else None
    return pad if isinstance(pad, Number) else None


@dataclass
class Joined:
    """A tensor of the global batch, of which this process has the rows that `held` gives it."""

    rows: Tensor
    held: Layout
    like: Tensor
    """A meta tensor of the global shape."""

    def whole(self, executor: Executor) -> Tensor:
        return executor.whole([self.rows.detach().to(executor.device)], self.held)

    def shard(self, layout: Layout, executor: Executor) -> Tensor:
        """With no communication, unless the plan deals the rows otherwise than they came."""
        coordinates = executor.comms[0].coordinates
        if all(cut in (None, wanted) for cut, wanted in zip(self.held, layout)):
            return shard_of(self.rows.detach(), layout, coordinates, self.held).to(executor.device)
        return shard_of(self.whole(executor), layout, coordinates)


def data_position(mesh: Mesh, rank: int | None) -> tuple[int, int]:
    """Which part of a batch the process of `rank` reads, and of how many. One that holds all ranks reads all of it."""
    if rank is None or DATA_AXIS not in mesh.names:
        return 0, 1
    axis = mesh.names.index(DATA_AXIS)
    return mesh.coordinates(rank)[axis], mesh.shape[axis]


def join_parts(tensors: Sequence[Tensor], names: Sequence[str], executor: Executor) -> list[Tensor | Joined]:
    """Learn from the other ranks which global tensor each part belongs to."""
    with torch_private.no_subclass_function():
        plain = [tensor.as_subclass(Tensor) if isinstance(tensor, Part) else tensor for tensor in tensors]
    parts = {index: tensor for index, tensor in enumerate(tensors) if isinstance(tensor, Part)}
    if len(executor.comms) == executor.mesh.size or data_position(executor.mesh, 0)[1] == 1:
        return list(plain)
    with executor.call(f"local({', '.join(names[index] for index in parts)})"):
        own = [[list(plain[i].shape), str(plain[i].dtype), checksum(plain[i]), bool(parts[i].padding)] for i in parts]
        described = executor.every_rank(own)
    joined: list[Tensor | Joined] = list(plain)
    for position, (index, part) in enumerate(parts.items()):
        by_rank = [each[position] for each in described]
        joined[index] = _join(plain[index], part.padding, names[index], by_rank, executor)
    return joined


def _join(rows: Tensor, padding: Any, name: str, by_rank: list[Any], executor: Executor) -> Joined:
    mesh = executor.mesh
    groups = mesh.groups([axis for axis in mesh.names if axis != DATA_AXIS])
    for first, *peers in groups:
        for peer in (peer for peer in peers if by_rank[peer] != by_rank[first]):
            raise RankError(
                f'the ranks {first} and {peer} have the same data_rank, but different parts of "{name}"',
                fix="split the stream by program.data_rank, and seed any random augmentation by it too",
            )
    shapes, dtypes, _, padded = zip(*(by_rank[group[0]] for group in groups))
    filled = [shape for shape in shapes if shape[0]] or shapes[:1]
    if len(set(dtypes)) > 1 or len({len(shape) for shape in shapes}) > 1:
        raise _mismatch(
            name, [f"{dtype}{shape}" for dtype, shape in zip(dtypes, shapes)], "one dtype and number of dims"
        )
    row = [max(sizes) for sizes in zip(*(shape[1:] for shape in filled))]
    if any(shape[0] and shape[1:] != row and not pads for shape, pads in zip(shapes, padded)):
        fix = 'pad values, as in shard_loader(loader, pad={"input_ids": 0, "labels": -100}) or ap.local(batch, pad=0)'
        raise _mismatch(name, shapes, f"rows padded to one length on all ranks, or {fix}")
    if not len(rows):
        rows = rows.new_empty(0, *row)
    elif missing := [longest - size for longest, size in zip(row, rows.shape[1:]) if list(rows.shape[1:]) != row]:
        value, side = padding
        amounts = [(0, count) if side == "right" else (count, 0) for count in reversed(missing)]
        rows = F.pad(rows, [amount for pair in amounts for amount in pair], value=value)
    owners = Owners.of(enumerate(shape[0] for shape in shapes))
    like = torch.empty(owners.size, *row, dtype=rows.dtype, device="meta", requires_grad=rows.requires_grad)
    return Joined(rows, with_placement(whole(mesh), mesh.names.index(DATA_AXIS), Cut(0, owners)), like)


def _mismatch(name: str, parts: Sequence[object], fix: str) -> AutoparError:
    shown = ", ".join(f"{part} on data rank {index}" for index, part in list(enumerate(parts))[:8])
    return RankError(f'the parts of "{name}" cannot be joined along dim 0: {shown}', fix=fix)
