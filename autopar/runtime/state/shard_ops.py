"""The ops that run on the shards of aliases. Each returns NotImplemented where only the whole value will do."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.rank.shards import shard_of
from autopar.runtime.state import reductions
from autopar.runtime.state.aliases import ShardAlias, agree_on_write, replaced, tensors_in
from autopar.runtime.state.sharded import Arrangement, Sharded
from autopar.torch_private import stand_ins

_ALSO_ELEMENTWISE = {
    *("clone", "copy", "_to_copy", "zero", "fill", "masked_fill", "lerp", "floor_divide"),
    *("zeros_like", "ones_like", "full_like", "empty_like"),
}
_TOTALS: dict[str, tuple[Callable[..., Tensor], float, Callable[..., Tensor]]] = {
    "sum": (torch.sum, 0, torch.sum),
    "mean": (torch.sum, 0, torch.sum),
    "max": (torch.max, -math.inf, torch.amax),
    "amax": (torch.max, -math.inf, torch.amax),
    "min": (torch.min, math.inf, torch.amin),
    "amin": (torch.min, math.inf, torch.amin),
    "any": (torch.any, 0, torch.amax),
    "all": (torch.all, 1, torch.amin),
    "count_nonzero": (torch.count_nonzero, 0, torch.sum),
}
"""For each: the op on a shard, what an empty one gives, and the op across ranks."""


def rule_for(op: Any) -> Callable[..., Any] | None:
    name = torch_private.aten_name(op)
    if name.startswith("_foreach_"):
        return _norms_of_list if name == "_foreach_norm" else _foreach
    if name == "linalg_vector_norm" or name in _TOTALS:
        return _elementwise if torch.Tag.pointwise in op.tags else _total
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale
    plain = name.removesuffix("_")
    overloads = torch_private.overloads_of(getattr(torch.ops.aten, plain, None)) if name else []
    is_elementwise = plain in _ALSO_ELEMENTWISE or any(torch.Tag.pointwise in each.tags for each in overloads)
    is_elementwise &= name != "equal"  # It has that tag, but gives one answer.
    return _elementwise if is_elementwise and torch.Tag.nondeterministic_seeded not in op.tags else None


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    given = (args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(op))
    return list(tensors_in(list(given)))


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    return [(at, a.name) for at, a in enumerate(torch_private.arguments(op)) if a.alias_info and a.alias_info.is_write]


def _is_cut(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardAlias) and (place := tensor.place) is not None and any(place.layout)


def _elementwise(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A new result stays cut, unless an operand is whole and so may be each data rank's own."""
    tensors, written = list(tensors_in([args, kwargs])), written_by(op, args, kwargs)
    if written:
        lead = written[0]
        if len(written) > 1 or not (isinstance(lead, ShardAlias) and lead.place):
            return NotImplemented
    else:
        cut = [each for each in tensors if isinstance(each, ShardAlias) and _is_cut(each)]
        if not cut or any(
            not each.place or each.is_tracked if isinstance(each, ShardAlias) else each.ndim for each in tensors
        ):
            return NotImplemented
        lead = max(cut, key=lambda each: (each.ndim, sum(map(bool, each.store.read().layout))))
        is_dense = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        if not is_dense or kwargs.get("device") not in (None, lead.device) or kwargs.get("pin_memory"):
            return NotImplemented
        kwargs = {key: value for key, value in kwargs.items() if key != "device"}
    shape, place, executor = lead.shape, lead.place, lead.store.read().executor
    if any(x.ndim and x.shape != shape and torch.broadcast_shapes(x.shape, shape) != shape for x in tensors):
        return NotImplemented
    assert place is not None
    parts = {id(each): _parts(each, lead, place) for each in tensors if each is not lead}
    if written:
        agree_on_write(executor, [lead.store], torch_private.aten_name(op), [*args, *kwargs.values()])
    parts[id(lead)] = (lead.store.write() if written else lead.store.read()).shards
    results = []
    for index in range(len(executor.comms)):
        own_args, own_kwargs = replaced((args, kwargs), lambda each, index=index: parts[id(each)][index])  # type: ignore[misc]
        results.append(op(*own_args, **own_kwargs))
    if written:
        return None if results[0] is None else lead
    if is_list := isinstance(results[0], list):  # Of a `_foreach` op, with one item.
        results = [each[0] for each in results]
    if not isinstance(results[0], Tensor):
        return NotImplemented
    made = lead.result(Sharded(executor, place.layout, results))
    return [made] if is_list else made


def _parts(operand: Tensor, lead: ShardAlias, place: Arrangement) -> list[Tensor]:
    """What each rank needs of it, beside its shard of `lead`."""
    executor = lead.store.read().executor
    if isinstance(operand, ShardAlias):
        if operand.place and operand.shape == lead.shape:
            value = operand.store.read()
            if (shards := value.shards if operand.place is place else value.cut_further(place, executor)) is not None:
                return shards
        operand = operand.whole().clone()  # It may be a view of the shard that an earlier rank changes.
    if not operand.ndim:
        return [operand if operand.is_cpu else operand.to(executor.device)] * len(executor.comms)
    whole = operand.expand(lead.shape)
    return [shard_of(whole, place.layout, comm.coordinates).to(executor.device) for comm in executor.comms]


def _foreach(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """In one call where all lists are laid out alike. Else item by item, so that at most one is ever gathered."""
    name, first = torch_private.aten_name(op), args[0]
    if name.startswith("_foreach_addc") and isinstance(args[-1], Tensor):
        return op.overloadpacket(*args[:-1], args[-1].tolist(), **kwargs)
    lists = [each for each in args if isinstance(each, list) and isinstance(each[0], Tensor)]
    others = [each for each in (*args, *kwargs.values()) if not any(each is x for x in lists)]
    if name.endswith("_") and not any(isinstance(each, ShardAlias) for each in others) and _are_alike(lists):
        stores = [each.store for each in first]
        executor = stores[0].read().executor
        agree_on_write(executor, stores, name, others)
        values = {id(each): [item.store.read() for item in each] for each in lists[1:]}
        values[id(first)] = [store.write() for store in stores]
        rest = [each.to(executor.device) if isinstance(each, Tensor) else each for each in args]
        for index in range(len(executor.comms)):
            own_args = [[x.shards[index] for x in values[id(each)]] if id(each) in values else each for each in rest]
            op(*own_args, **kwargs)
        return None
    if len(first) == 1:
        if name == "_foreach_max":
            return [first[0].max()]
        return NotImplemented if name in ("_foreach_powsum", "_foreach_mm") else _elementwise(op, args, kwargs)
    if any(isinstance(each, list) and len(each) != len(first) for each in args):
        raise RuntimeError(f"the lists given to {name} must have the same length")
    results: list[Tensor] = []
    for at in range(len(first)):
        own = {key: each[at : at + 1] if isinstance(each, list) else each for key, each in kwargs.items()}
        results += op(*(each[at : at + 1] if isinstance(each, list) else each for each in args), **own) or ()
    return results or None


def _are_alike(lists: list[list[Any]]) -> bool:
    places = _places(lists[0])
    if None in places or any(_places(each) != places for each in lists[1:]):
        return False
    shapes_fit = all(a.shape == b.shape for each in lists[1:] for a, b in zip(lists[0], each))
    return shapes_fit and len({place.ranks for place in set(places)}) == 1


def _places(tensors: list[Any]) -> list[Any]:
    return [each.store.place if isinstance(each, ShardAlias) and not each.viewed else None for each in tensors]


def _total(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dict(
        zip((each.name for each in torch_private.arguments(op)), torch_private.flat_arguments(op, args, kwargs))
    )
    name, tensor, dims = torch_private.aten_name(op), args[0], given.get("dim")
    if not _is_cut(tensor) or written_by(op, args, kwargs) or given.get("keepdim") or not tensor.numel():
        return NotImplemented
    if not (dims is None or (dims == [] and name not in ("any", "all"))) or tensor.is_complex():
        return NotImplemented
    dtype = op(torch.ones(1, dtype=tensor.dtype, device="cpu"), *args[1:], **kwargs).dtype
    if name == "linalg_vector_norm":
        wide = tensor if dtype.itemsize <= max(tensor.dtype.itemsize, 4) else tensor.to(dtype)
        if not _is_cut(wide):
            return NotImplemented
        return reductions.norms([wide.store], float(given["ord"]), dtype)[0].to(tensor.device)
    local, neutral, across = _TOTALS[name]
    if local is torch.sum:
        local = functools.partial(
            local, dtype=torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        )
    total = reductions.reduce_stores(
        f"the {name}", [tensor.store], lambda shards: [local(shards[0])], neutral, lambda rows: across(rows, 0)
    )
    return (total[0] / tensor.numel() if name == "mean" else total[0]).to(tensor.device, dtype, copy=True)


def _norms_of_list(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors, order, dtype = torch_private.flat_arguments(op, args, kwargs)[:3]
    if dtype is not None or written_by(op, args, kwargs):
        return NotImplemented if "out" in kwargs else [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]
    kinds = [(place and _ranks_of(place), x.dtype, x.device) for x, place in zip(tensors, _places(tensors))]
    if len(distinct := dict.fromkeys(kinds)) == 1:
        return _norms_of_like(tensors, order, *kinds[0])
    results: dict[int, Tensor] = {}
    for kind in distinct:
        found = [at for at, each in enumerate(kinds) if each == kind]
        results.update(zip(found, _norms_of_like([tensors[at] for at in found], order, *kind)))
    return [results[at] for at in range(len(tensors))]


def _norms_of_like(
    tensors: list[Any], order: float, ranks: str | None, dtype: torch.dtype, device: torch.device
) -> Sequence[Tensor]:
    if ranks is None or dtype.is_complex:
        return [torch.linalg.vector_norm(each, order) for each in tensors]
    if ranks:
        norms: Sequence[Tensor] = reductions.norms([each.store for each in tensors], float(order), dtype)
    else:
        norms = stand_ins.norms_of([each.store.read().shards[0] for each in tensors], order)
    return list(norms) if norms[0].device == device else [each.to(device) for each in norms]


@functools.cache
def _ranks_of(place: Arrangement) -> str:
    """Equal for the places that one collective can serve. Empty for a whole value, which needs none."""
    return f"{place.mesh} {place.ranks}" if any(place.layout) else ""


def _unscale(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a `GradScaler`. All ranks learn of an overflow in any shard."""
    tensors, found, inverse = args
    together: dict[Any, list[Sharded]] = {}
    for each in tensors:
        if isinstance(each, ShardAlias) and (place := each.place):
            together.setdefault((_ranks_of(place), place.ranks), []).append(each.store.write())
        elif len(tensors) == 1:
            return NotImplemented
        else:
            op([each], found, inverse)
    for (ranks, _), values in together.items():
        executor = values[0].executor
        flags = [found.new_zeros(1, device=executor.device) for _ in executor.comms]
        for index, flag in enumerate(flags):
            if shards := [value.shards[index] for value in values if value.shards[index].numel()]:
                op(shards, flag, inverse.to(executor.device))
        seen = reductions.from_all_ranks(executor, "looking for an overflow", flags) if ranks else flags[0]
        found.clamp_(min=seen.max().to(found.device))
    return None
