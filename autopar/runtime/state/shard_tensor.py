"""The tensor that users get for a sharded value. What cannot run on its shards runs on the whole value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from autopar import torch_private
from autopar.errors import PlanError
from autopar.rank.shards import shard_of
from autopar.runtime.state.aliases import OwnShards, ShardAlias, Store, agree_on_write, replaced, tensors_in
from autopar.runtime.state.shard_ops import rule_for, written_by
from autopar.runtime.state.sharded import Arrangement, Sharded, own_shards
from autopar.torch_private import stand_ins

_WITHOUT_VALUES = {
    *("rand_like", "randn_like", "randint_like", "zeros_like", "ones_like", "full_like", "empty_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"),
}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
"""They change their running statistics, which their schemas do not say."""


class ShardTensor(ShardAlias):
    """Its views are aliases too, so a write through one reaches the shards."""

    __torch_function__ = torch_private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        rule, kwargs = _rule(func), kwargs or {}
        result = NotImplemented if rule is None else rule(func, args, kwargs)
        return _on_whole_values(func, args, kwargs) if result is NotImplemented else result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not self.is_same(value):
            check_like(self, value, self.store.name)
            if (place := self.store.place) is None or self.viewed:
                raise PlanError(f'this view of "{self.store.name}" cannot get other `.data`', fix="copy_() into it")
            copied = sharded_copy(value, place, self.store.read().executor, self.store)
            self.rebind(OwnShards(self.store.name, copied))

    def result(self, value: Sharded) -> Tensor:
        made = stand_ins.tensor_without_memory(ShardTensor, self.shape, value.shards[0].dtype, self.device)
        made.store = OwnShards(self.store.name, value)
        return made

    def rebind(self, store: OwnShards) -> None:
        self.store = store

    def is_same(self, other: Any) -> bool:
        return isinstance(other, ShardAlias) and other.store is self.store and other.viewed is self.viewed

    def plain(self) -> Tensor:
        """A whole copy."""
        with torch.no_grad():
            return self.whole().detach().clone()

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, as a write would not reach the shards."""
        array = self.plain().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        """Without its values, as one rank may print it alone."""
        return f'<{self.dtype}{list(self.shape)} from "{self.store.name}", held by an autopar program>'

    def __format__(self, spec: str) -> str:
        return repr(self) if self.ndim else format(self.whole(), spec)

    def data_ptr(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise PlanError(
            f'this tensor stands for the shards of "{self.store.name}", and has no memory of its own',
            fix="copy.deepcopy() of it, which is plain; program.state_dict(); or program.gather() first",
        )

    untyped_storage = storage = share_memory_ = __dlpack__ = data_ptr


def _memory_to_share(alias: ShardTensor) -> Tensor:
    """For `plain.data = alias`."""
    alias.store.become_plain(alias.device)
    if alias.store.place is not None:
        raise PlanError(
            f'a plain tensor cannot share its `.data` with "{alias.store.name}", which an autopar program holds',
            fix="assign a clone() of it; or copy_() it",
        )
    return alias.whole()


stand_ins.allow_in_foreach(ShardTensor)
stand_ins.before_data_is_set(ShardTensor, _memory_to_share)


def check_like(tensor: Tensor, value: Tensor, name: str) -> None:
    if (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise PlanError(
            f'"{name}" is {tensor.dtype}{list(tensor.shape)}, and cannot become {value.dtype}{list(value.shape)}'
            " while an autopar program holds it",
            fix="program.gather() first",
        )


def sharded_copy(value: Tensor, place: Arrangement, executor: Any, of: Store) -> Sharded:
    """`value` in new shards, to be the value `of` a store."""
    agree_on_write(executor, [of], "assignment", [value])
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(value, ShardAlias):
            if value.place and (shards := value.store.read().cut_further(place, executor)) is not None:
                return Sharded(executor, place.layout, shards).copied()
            value = value.whole()
        return Sharded(executor, place.layout, own_shards(value.detach().to(executor.device), place.layout, executor))


@functools.cache
def _rule(op: Any) -> Callable[..., Any] | None:
    if op.namespace in ("c10d", "_c10d_functional") or torch.Tag.inplace_view in op.tags:
        return _itself if op is torch.ops.aten.detach_.default else _refuse
    if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
        return _alias
    if not torch_private.aten_name(op).startswith("_foreach_") and (kernel := torch_private.composite_kernel(op)):
        return lambda op, args, kwargs: kernel(*args, **kwargs)  # Inference mode leaves these whole.
    return _view if op.is_view else rule_for(op)


def _itself(op: Any, args: Any, kwargs: Any) -> Tensor:
    return args[0]


def _refuse(op: Any, args: Any, kwargs: Any) -> NoReturn:
    name = next(each for each in tensors_in([args, kwargs]) if isinstance(each, ShardAlias)).store.name
    raise PlanError(
        f'{op} needs the memory of a tensor, but this one stands for the shards of "{name}"',
        fix="leave it out if it only makes ranks agree, which they do; or use copy.deepcopy() of it, and copy_() back",
    )


def _alias(op: Any, args: Any, kwargs: Any) -> Tensor:
    (base,) = args
    made = _seen(base, base, base.viewed)
    made.is_tracked = base.is_tracked and op is torch.ops.aten.alias.default
    return made


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    base, rest = args[0], args[1:]
    if not isinstance(base, ShardAlias):
        return NotImplemented
    reach = base.storage_offset() + sum((size - 1) * step for size, step in zip(base.shape, base.stride()) if size) + 1
    memory = torch.empty(int(reach), dtype=base.dtype, device="meta")
    found = op(memory.as_strided(base.shape, base.stride(), base.storage_offset()), *rest, **kwargs)
    before = base.viewed or (lambda whole: whole)

    def view(whole: Tensor, at: int | None = None) -> Tensor:
        if op is torch.ops.aten.as_strided.default and whole.storage_offset():
            whole = whole.clone()  # It lies in a bucket. One that is to be written is a copy already.
        result = op(before(whole), *rest, **kwargs)
        return result if at is None else result[at]

    if isinstance(found, Tensor):
        return _seen(base, found, view)
    return [_seen(base, each, functools.partial(view, at=at)) for at, each in enumerate(found)]


def _seen(base: ShardAlias, like: Tensor, viewed: Callable[[Tensor], Tensor] | None) -> ShardTensor:
    made = stand_ins.view_without_memory(ShardTensor, like, base.device)
    made.store, made.viewed, made.is_tracked = base.store, viewed, base.is_tracked
    return made


def _on_whole_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the op writes goes back into the shards."""
    name, written = torch_private.aten_name(op), written_by(op, args, kwargs)
    if name in _WITHOUT_VALUES and isinstance(like := args[0], ShardAlias) and not written:
        return op(
            torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device), *args[1:], **kwargs
        )
    statistics = list(tensors_in(args[3:5])) if name in _BATCH_NORMS and args[5] else []
    changed = {each.store: each.device for each in (*written, *statistics) if isinstance(each, ShardAlias)}
    wholes = {store: store.whole().to(device, copy=bool(store.place)) for store, device in changed.items()}
    given: dict[int, tuple[Tensor, Tensor]] = {}

    def whole(each: Tensor) -> Tensor:
        if not isinstance(each, ShardAlias):
            return each
        made = each.within(wholes[each.store]) if each.store in wholes else each.whole()
        given[id(made)] = made, each
        return made

    own_args, own_kwargs = replaced((args, kwargs), whole)
    result = op(*own_args, **own_kwargs)
    if any(made.shape != alias.shape for made, alias in given.values()):
        _refuse(op, args, kwargs)
    for store, value in wholes.items():
        if store.place is not None:
            executor = store.read().executor
            if statistics:  # Buffers follow the first data rank's.
                with executor.call(f'changing "{store.name}" by batch norm'):
                    value = executor.from_rank(value, 0)
            agree_on_write(executor, [store], name, [value])
            held = store.write()
            for comm, shard in zip(executor.comms, held.shards):
                shard.copy_(shard_of(value, held.layout, comm.coordinates))
    return replaced(result, lambda each: given[id(each)][1] if written and id(each) in given else each)
