"""Batches that are split over the data ranks: by the user, with `local`, or by a sharded loader.

A loader's tensor acts as one device's, though a rank stores only its own rows until more are read.
"""

from __future__ import annotations

import threading
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.errors import RankError
from autopar.rank.checksums import checksum
from autopar.runtime.control.fingerprint import ALL_ROWS
from autopar.runtime.data.parts import Joined, Part, as_part, check_padding, join_parts, padding_of
from autopar.runtime.executors import Executor
from autopar.tree import Tree

_T = TypeVar("_T")
aten = torch.ops.aten
_MOVES = (aten._to_copy, aten._pin_memory)
_BY_ELEMENT = (*_MOVES, aten.clone, aten.alias, aten.detach, aten.masked_fill_, aten.zeros_like, aten.ones_like)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_DIM_COUNTS = {aten.slice.Tensor: 1, aten.select.int: 1, aten.squeeze.dim: 1, aten.transpose.int: 2}
"""How many of the arguments after the tensor are dims that the op changes."""


@dataclass
class Memory:
    """What a split tensor shares with its views."""

    executor: Executor
    origin: str
    rows: Tensor
    like: Tensor
    """A meta tensor with the shape and strides that one device has."""
    history: int = 0
    """A checksum of the numbers that went into it. Ranks that scale or crop differently have no common batch."""
    whole: Tensor | None = None
    """Once it is there, `rows` are no longer used."""
    thread: int = field(default_factory=threading.get_ident)

    def gathered(self) -> Tensor:
        if self.whole is None:
            if threading.get_ident() != self.thread:
                raise RankError(f"another thread reads all rows of {self.origin}", fix="shard_loader(by_rows=False)")
            with self.executor.call(f"{ALL_ROWS} {list(self.like.shape)} from {self.label()}"):
                (joined,) = join_parts([as_part(self.rows, None, self.label())], ["the batch"], self.executor)
                assert isinstance(joined, Joined)
                with torch.inference_mode(self.rows.is_inference()):
                    self.whole = torch.empty_like(self.like, device=self.rows.device).copy_(joined.whole(self.executor))
        return self.whole

    def label(self, of_view: int = 0) -> str:
        history = self.history + of_view
        return f"{self.origin}, changed by the numbers #{history:08x}" if history else self.origin


class SplitTensor(Tensor):
    """An op that is known to treat each row alone runs on this rank's rows. Any other first gathers them all."""

    __torch_function__ = torch_private.disabled_torch_function
    rows: Tensor
    memory: Memory
    history: int = 0
    """As the memory's, for the numbers that made this view of it."""

    @staticmethod
    def __new__(cls: Any, rows: Tensor, like: Tensor, memory: Memory) -> SplitTensor:
        tensor = torch_private.wrapper_like(cls, like, rows.device)
        tensor.rows, tensor.memory = rows, memory
        return tensor

    def whole(self) -> Tensor:
        """A plain tensor, which shares its memory with this one from now on."""
        return self.memory.gathered().as_strided(self.shape, self.stride(), self.storage_offset())

    def for_call(self, executor: Executor) -> Tensor:
        """What a program's call takes in its place."""
        if self.requires_grad or self.memory.whole is not None or executor.mesh != self.memory.executor.mesh:
            return _Whole.apply(self)
        return as_part(self.rows, None, self.memory.label(self.history))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.overloadpacket in (aten.is_pinned, aten.record_stream):
            return op(args[0].rows, *args[1:], **kwargs)
        if torch.is_inference_mode_enabled() and (made := op.decompose(*args, **kwargs)) is not NotImplemented:
            return made  # Otherwise autograd has already taken `to` and `reshape` apart.
        if (made := _on_own_rows(op, args, kwargs)) is not None:
            return made
        given: Any = _mapped((args, kwargs), lambda t: t.whole() if isinstance(t, SplitTensor) else t)
        made = op(*given[0], **given[1])
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], SplitTensor):
            args[0].memory = replace(args[0].memory, whole=made)
            torch_private.restride_wrapper(args[0], made)
        stand_ins = zip([*given[0], *given[1].values()], [*args, *kwargs.values()])
        return next((original for stand_in, original in stand_ins if stand_in is made), made)

    # Torch does not pass these on to `__torch_dispatch__`.

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole().numpy(force=force)

    def apply_(self, function: Any) -> Tensor:
        self.whole().apply_(function)
        return self

    def data_ptr(self) -> int:
        return self.whole().data_ptr()

    def untyped_storage(self) -> Any:
        return self.whole().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.whole().__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """One rank alone may print, so this gathers nothing."""
        if self.memory.whole is not None:
            return repr(self.whole())
        return f"SplitTensor(size={tuple(self.shape)}, this rank's rows={self.rows})"


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: SplitTensor) -> Tensor:
        return tensor.whole()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def split(rows: Tensor, count: int, executor: Executor, origin: str) -> SplitTensor:
    """The tensor of `count` rows, of which these are this rank's."""
    rows, like = rows.contiguous(), torch.empty(count, *rows.shape[1:], dtype=rows.dtype, device="meta")
    return SplitTensor(rows, like, Memory(executor, origin, rows, like))


def local(batch: _T, pad: Any = None, pad_side: str = "right") -> _T:
    """Mark `batch` as this data rank's part, for a stream that is split by `program.data_rank` and `data_size`.

    Pass on what this returns. The global batch is the parts joined along dim 0, and they may differ in size.
    If ranks pad their rows to different lengths, `pad` gives the values with which to lengthen the shorter ones:
    one number, or a dict or tuple like the batch, such as `{"input_ids": 0, "attention_mask": 0, "labels": -100}`.
    """
    tree, padding = Tree(batch), check_padding(pad, pad_side)

    def marked(tensor: Tensor, path: tuple[Any, ...]) -> Tensor:
        is_part = tensor.ndim > 0 and not isinstance(tensor, SplitTensor)
        return as_part(tensor, padding_of(padding, path), Part.origin) if is_part else tensor

    return tree.rebuild(list(map(marked, tree.tensors, tree.paths)))


def join_batch(tensors: Sequence[Tensor], names: Sequence[str], executor: Executor) -> list[Tensor | Joined]:
    """What a call reads for each tensor. One that is passed twice stays one."""
    given = {id(t): (t, name) for t, name in reversed([*zip(tensors, names)])}
    distinct = {key: given[key] for key in map(id, tensors)}
    parts = [t.for_call(executor) if isinstance(t, SplitTensor) else t for t, _ in distinct.values()]
    joined = dict(zip(distinct, join_parts(parts, [name for _, name in distinct.values()], executor)))
    return [joined[id(tensor)] for tensor in tensors]


def _on_own_rows(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """None unless the op is known to give this rank's rows of its result. All ranks decide alike."""
    values: list[Any] = []
    fx.node.map_aggregate((args, kwargs), values.append)
    tensors = [each for each in values if isinstance(each, Tensor)]
    first = next(each for each in tensors if isinstance(each, SplitTensor))
    writes = torch_private.schema(op).is_mutable
    if not all(_lines_up(each, first) for each in tensors) or (writes and (args[0] is not first or "out" in kwargs)):
        return None
    if torch.Tag.inplace_view in op.tags or not _keeps_rows(op, args):
        return None
    if op.overloadpacket in _MOVES:
        like = torch.empty_like(_meta(first), dtype=kwargs.get("dtype"), memory_format=kwargs.get("memory_format"))
    else:
        on_meta: Any = _mapped((args, {key: v for key, v in kwargs.items() if key != "device"}), _meta)
        like = op(*on_meta[0], **on_meta[1])
    if not isinstance(like, Tensor) or like.shape[:1] != first.shape[:1]:
        return None
    given: Any = _mapped((args, kwargs), lambda t: t.rows if isinstance(t, SplitTensor) else t)
    rows = op(first.rows, [len(first.rows), *like.shape[1:]]) if op in _RESHAPES else op(*given[0], **given[1])
    numbers = [each for each in map(_number_of, values) if each is not None]
    history = zlib.crc32(repr(numbers).encode()) if numbers else 0
    if writes:
        first.memory.history = history
        return first
    if op.is_view:
        view = SplitTensor(rows, like, first.memory)
        view.history = history
        return view
    return SplitTensor(rows, like, replace(first.memory, rows=rows, like=like, history=history))


def _lines_up(tensor: Tensor, first: SplitTensor) -> bool:
    """Whether it has the same rows as `first`, or is the same for every row."""
    if tensor.requires_grad or tensor.ndim > first.ndim:
        return False
    if not isinstance(tensor, SplitTensor):
        return tensor.ndim < first.ndim or len(tensor) == 1
    is_dealt_alike = tensor.memory.executor is first.memory.executor and tensor.shape[:1] == first.shape[:1]
    return is_dealt_alike and tensor.ndim == first.ndim and tensor.memory.whole is None


def _keeps_rows(op: Any, args: Sequence[Any]) -> bool:
    """Provided that the result has as many."""
    if op is aten.permute.default:
        return args[1][0] % args[0].ndim == 0
    if op is aten.unsqueeze.default:
        return args[1] % (args[0].ndim + 1) != 0
    if op in _DIM_COUNTS:
        return all(dim % args[0].ndim for dim in args[1 : 1 + _DIM_COUNTS[op]] or [0])
    is_by_element = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return is_by_element or op in _RESHAPES or op.overloadpacket in _BY_ELEMENT


def _number_of(value: Any) -> Any:
    """The host does not wait to read a tensor on a GPU."""
    if isinstance(value, SplitTensor):
        return value.memory.history + value.history or None
    if isinstance(value, Tensor):
        return checksum(value) if value.is_cpu else None
    return value if isinstance(value, Number) and not isinstance(value, bool) else None


def _meta(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, SplitTensor):
        return tensor.to("meta")
    return tensor.memory.like.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _mapped(values: Any, change: Any) -> Any:
    return fx.node.map_aggregate(values, lambda each: change(each) if isinstance(each, Tensor) else each)
