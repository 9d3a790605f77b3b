"""A data rank's part of a batch, and how the parts make the global one."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar import torch_private
from autopar.errors import AutoparError, RankError, SpecError
from autopar.layout import DATA_AXIS, Cut, Layout, Mesh, Owners, Shape
from autopar.layout.layout import whole, with_placement
from autopar.rank.checksums import checksum
from autopar.rank.shards import shard_of
from autopar.runtime.control.fingerprint import CallRecord
from autopar.runtime.data.lineage import Lineage, RowFollower, with_writes
from autopar.runtime.data.rowwise import ends_dim_0, tensors_in
from autopar.runtime.executors import Executor
from autopar.runtime.upload import upload_shard
from autopar.tree import Tree

_T = TypeVar("_T")
_READS = {"__len__", "size", "dim", "item", "tolist", "numpy", "__array__", "__dlpack__", "backward"}
_KEEP_VALUES = {
    *("to", "cuda", "cpu", "pin_memory", "contiguous", "clone", "detach"),
    *("bool", "int", "long", "bfloat16", "half", "float", "double"),
}
_IN_THE_LOSS = "move that work into the loss, which sees the global batch; or use shard_loader(loader, by_rows=False)"
Padding = tuple[float, str] | None
"""The value and the side with which to make a part's rows as long as the other ranks'."""


class Part(Tensor):
    """One data rank's rows of a batch tensor. What is computed from it is one too, if it has as many rows."""

    origin: str = "ap.local"
    """Equal on ranks whose parts belong together."""
    _lineage: Lineage | None = None
    _padding: tuple[Padding, int] = None, 0

    @property
    def padding(self) -> Padding:
        """None after a write such as `labels[labels == 0] = -100`, which would have changed the padding too."""
        padding, version = self._padding
        with torch_private.no_subclass_function():
            return padding if padding and version == torch_private.version(self) else None

    @property
    def lineage(self) -> Lineage | None:
        """Only what comes from a sharded loader has one, whatever its shape."""
        with torch_private.no_subclass_function():
            return self._lineage and with_writes(self, self._lineage)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.no_subclass_function():
            name, kwargs = getattr(func, "__name__", ""), kwargs or {}
            if name in ("__format__", "__repr__"):  # Torch takes a format such as ".3f" only for its own class.
                return func(_plain(args[0]), *args[1:], **kwargs)
            given = [] if name in _READS else tensors_in((args, kwargs))
            parts = [tensor for tensor in given if isinstance(tensor, Part)]
            if any(part._lineage for part in parts):
                return _followed(func, args, kwargs, given)
            result = func(*args, **kwargs)
            if not parts or not isinstance(result, Tensor | tuple | list):
                return result
            source = parts[0]
            made, padding = Tree(result), source.padding if name in _KEEP_VALUES else None
            kept = [type(t) is Tensor and t.shape[:1] == source.shape[:1] for t in made.tensors]
            marked = [as_part(t, padding, source.origin) if k else t for t, k in zip(made.tensors, kept)]
            return made.rebuild(marked) if any(kept) else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.lineage and self.lineage.mixed_by:  # A total that is logged or saved must load anywhere.
            return _plain(self).__reduce_ex__(protocol)
        return as_part, (_plain(self), self.padding, self.origin, self.lineage)

    def __deepcopy__(self, memo: dict[int, Any]) -> Part:
        return as_part(copy.deepcopy(_plain(self), memo), self.padding, self.origin, self.lineage)


def _followed(func: Any, args: Any, kwargs: Any, given: Sequence[Tensor]) -> Any:
    """Call `func`, and mark all that it makes from a loader's part or writes one into."""
    name = getattr(func, "__name__", "")
    call = (getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name).strip("_")
    origin, source = next((t.origin, t._lineage) for t in given if isinstance(t, Part) and t._lineage)
    parts = [(t, t._lineage or Lineage(source.samples)) for t in given if isinstance(t, Part)]
    is_cut = call in ("getitem", "setitem") and isinstance(args[0], Part) and ends_dim_0(args[1], args[0].ndim)
    with RowFollower(call, parts, is_cut) as follower:
        result = func(*args, **kwargs)
    marks = [(t, follower.lineage(t)) for t in given if not isinstance(t, Part) or t._lineage]
    # No op leads from the part to the result of `table[x.max()]`.
    unseen = None if call.startswith("new") or call in ("to", "type_as") else replace(source, mixed_by=call)
    marks += [(t, follower.lineage(t) or unseen) for t in tensors_in(result) if all(t is not each for each in given)]
    if name == "__set__" and call == "data":
        marks = [(args[0], unseen)]
    for tensor, lineage in marks:
        if lineage and type(tensor) in (Tensor, Part):
            tensor.__class__ = Part  # In place, for the sake of `total.add_(x.sum())`.
            vars(tensor).update(origin=origin, _lineage=lineage)
    return result


def as_part(tensor: Tensor, padding: Padding, origin: str, lineage: Lineage | None = None) -> Part:
    with torch_private.no_subclass_function():
        part = tensor.as_subclass(Part)
        part.origin, part._lineage, part._padding = origin, lineage, (padding, torch_private.version(part))
    return part


def _plain(part: Tensor) -> Tensor:
    with torch_private.no_subclass_function():
        return part.as_subclass(Tensor)


def local(batch: _T, pad: Any = None, pad_side: str = "right") -> _T:
    """Mark `batch` as this data rank's part, for a stream that is split by `program.data_rank` and `data_size`.

    Pass on what this returns. The global batch is the parts joined along dim 0, and they may differ in size.
    If ranks pad their rows to different lengths, `pad` gives the values with which to lengthen the shorter ones:
    one number, or a dict or tuple like the batch, such as `{"input_ids": 0, "attention_mask": 0, "labels": -100}`.
    """
    tree, padding = Tree(batch), check_padding(pad, pad_side)
    leaves = zip(tree.tensors, tree.paths)
    return tree.rebuild([as_part(t, padding_of(padding, path), Part.origin) if t.ndim else t for t, path in leaves])


def check_padding(pad: Any, side: str) -> tuple[Any, str]:
    if side not in ("left", "right"):
        raise SpecError(f"pad_side is {side!r}", fix='"left" or "right"')
    if not isinstance(pad, Number | Mapping | tuple | list | None):
        raise SpecError(f"pad is {pad!r}", fix='a number, or one for each tensor: {"input_ids": 0, "labels": -100}')
    return pad, side


def padding_of(padding: tuple[Any, str], path: tuple[Any, ...]) -> Any:
    """The `Padding` of the tensor at this path."""
    pad, side = padding
    for key in path:
        if isinstance(pad, Mapping):
            pad = pad.get(key)
        elif isinstance(pad, tuple | list):
            pad = pad[key] if isinstance(key, int) and key < len(pad) else None
    return (pad, side) if isinstance(pad, Number) else None


@dataclass
class Joined:
    """A tensor of the global batch, of which this process has the rows that `held` gives it."""

    rows: Tensor
    held: Layout
    like: Tensor
    """A meta tensor of the global shape."""

    def whole(self, executor: Executor) -> Tensor:
        return executor.whole([self.shard(self.held, executor)], self.held)

    def shard(self, layout: Layout, executor: Executor) -> Tensor:
        """With no communication, unless the plan deals the rows otherwise than they came."""
        coordinates = executor.comms[0].coordinates
        if all(cut in (None, wanted) for cut, wanted in zip(self.held, layout)):
            return upload_shard(self.rows, layout, coordinates, executor.device, self.held)
        return shard_of(self.whole(executor), layout, coordinates)


def data_position(mesh: Mesh, rank: int | None) -> tuple[int, int]:
    """Which part of a batch the process of `rank` reads, and of how many. One that holds all ranks reads all of it."""
    if rank is None or DATA_AXIS not in mesh.names:
        return 0, 1
    axis = mesh.names.index(DATA_AXIS)
    return mesh.coordinates(rank)[axis], mesh.shape[axis]


def join_parts(tensors: Sequence[Tensor], names: Sequence[str], executor: Executor) -> list[Tensor | Joined]:
    """Learn from the other ranks which global tensor each part belongs to."""
    parts = {index: tensor for index, tensor in enumerate(tensors) if isinstance(tensor, Part)}
    joined: list[Any] = [_plain(tensor) if index in parts else tensor for index, tensor in enumerate(tensors)]
    if not parts or len(executor.comms) == executor.mesh.size or len(groups := _data_groups(executor.mesh)) == 1:
        return joined
    own = [
        (joined[i].shape, str(joined[i].dtype), bool(part.padding), checksum(joined[i]) if len(groups[0]) > 1 else 0)
        for i, part in parts.items()
    ]
    origins = " and ".join(sorted({part.origin for part in parts.values()}))
    call = f"a call with its part of {', '.join(names[index] for index in parts)} from {origins}"
    with executor.call(CallRecord(call, joins_parts=True)):
        described, pasts = zip(*executor.every_rank([own, list(map(_past, parts.values()))]))
    for (index, part), by_rank, past in zip(parts.items(), zip(*described), zip(*pasts)):
        for call in (each for each in past if isinstance(each, str)):
            problem = f'"{names[index]}" comes from a call of {call} that saw only one rank\'s part of the batch'
            raise RankError(problem, why="it is not known to treat each row alone", fix=_IN_THE_LOSS)
        for first, *peers in groups:
            for peer in (peer for peer in peers if by_rank[peer] != by_rank[first]):
                raise RankError(
                    f'the ranks {first} and {peer} have the same data_rank, but different parts of "{names[index]}"',
                    fix="split the stream by program.data_rank, and seed any random augmentation by it too",
                )
        rows = joined[index]
        forms = tuple((tuple(shape), dtype, pads) for shape, dtype, pads, _ in (by_rank[group[0]] for group in groups))
        held, like = _whole_of(forms, names[index], executor.mesh, rows.dtype, rows.requires_grad)
        if len(set(past) - {None}) > 1:
            problem = f'the ranks made their parts of "{names[index]}" with different numbers, or from unlike rows'
            why = "a number such as len(x) or x.max().item() describes only one rank's part"
            raise RankError(problem, why=why, fix=f"change them alike, or {_IN_THE_LOSS}")
        joined[index] = Joined(padded(rows, like.shape[1:], part.padding), held, like)
    by_tensor = dict(zip(map(id, tensors), joined))  # One that is passed twice stays one.
    return [by_tensor[id(tensor)] for tensor in tensors]


def _past(part: Part) -> str | int | None:
    """The call that mixed a loader's rows, or else their history. None if there are none to be wrong."""
    lineage = part.lineage
    if lineage is None or (not lineage.samples and part.shape[:1] == (0,)):
        return None
    return lineage.mixed_by or (lineage.history if len(part) == lineage.samples else "reshape")


@functools.lru_cache(maxsize=16)
def _data_groups(mesh: Mesh) -> Sequence[Sequence[int]]:
    """For each data rank, the ranks that share it."""
    return mesh.groups([axis for axis in mesh.names if axis != DATA_AXIS])


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _whole_of(
    forms: tuple[tuple[Shape, str, bool], ...], name: str, mesh: Mesh, dtype: torch.dtype, requires_grad: bool
) -> tuple[Layout, Tensor]:
    """The layout that the parts make, and a meta tensor of their joined shape."""
    shapes, dtypes, can_pad = zip(*forms)
    if len(set(dtypes)) > 1 or len({len(shape) for shape in shapes}) > 1:
        shown = [f"{dtype}{list(shape)}" for dtype, shape in zip(dtypes, shapes)]
        raise _mismatch(name, shown, "one dtype and number of dims")
    filled = [shape for shape in shapes if shape[0]] or shapes[:1]
    row = tuple(max(sizes) for sizes in zip(*(shape[1:] for shape in filled)))
    if any(shape[0] and shape[1:] != row and not pads for shape, pads in zip(shapes, can_pad)):
        fix = (
            "rows of one length on all ranks, or pad values, as in ap.local(batch, pad=0) or shard_loader(loader,"
            ' pad={"input_ids": 0, "labels": -100}); a part from ap.local that is changed loses its pad value,'
            " so do that inside the loss"
        )
        raise _mismatch(name, [list(shape) for shape in shapes], fix)
    owners = Owners.of(enumerate(shape[0] for shape in shapes))
    like = torch.empty(owners.size, *row, dtype=dtype, device="meta", requires_grad=requires_grad)
    return with_placement(whole(mesh), mesh.names.index(DATA_AXIS), Cut(0, owners)), like


def padded(rows: Tensor, row: Shape, padding: Any) -> Tensor:
    if rows.shape[1:] == row:
        return rows
    if not len(rows):
        return rows.new_empty(0, *row)
    value, side = padding
    missing = [longest - size for longest, size in zip(row, rows.shape[1:])]
    amounts = [(0, count) if side == "right" else (count, 0) for count in reversed(missing)]
    return F.pad(rows, [amount for pair in amounts for amount in pair], value=value)


def _mismatch(name: str, parts: Sequence[object], fix: str) -> AutoparError:
    shown = ", ".join(f"{part} on data rank {index}" for index, part in list(enumerate(parts))[:8])
    return RankError(f'the parts of "{name}" cannot be joined along dim 0: {shown}', fix=fix)
