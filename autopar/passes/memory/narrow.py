"""Casts a value before it is gathered, where nothing reads the whole of it in its own dtype."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, result_types
from autopar.ir.records import Placed, placed, set_val, turn_of, val_of
from autopar.ir.traits import is_gather, only_rearranges, traits
from autopar.ir.types import tensor_type


def narrow_gathers(graph: ShardedGraph, rearranged: Collection[fx.Node]) -> None:
    """A cast treats each element alone, so it gives the same bits on either side of a view or a gather:

        cast(t(all_gather(w)))   becomes   t(all_gather(w)), with a gather that casts

    `rearranged` are the gathers, with their views, reshards and casts. A gather with a `turn` joins a bucket, which can
    cast. An activation's shard is cast once, in forward, and is then kept in fewer bits too.
    """
    wanted: dict[fx.Node, torch.dtype] = {}
    for node in (node for node in reversed(graph.fx.nodes) if node in rearranged and not traits(node).cast):
        dtypes = {_dtype(user) if traits(user).cast else wanted.get(user) for user in node.users}
        if len(dtypes) == 1 and (dtype := dtypes.pop()) and _can_narrow(node, dtype):
            wanted[node] = dtype
    waiting = [node for node in wanted if is_gather(node) and operands(node)[0] not in rearranged]
    shards: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
    for node in (node for node in waiting if turn_of(node) is None):
        if (key := (operands(node)[0], wanted[node])) not in shards:
            shards[key] = _cast_after(graph, *key)
        node.update_arg(0, shards[key])
    while waiting:
        node = waiting.pop()
        if not traits(node).cast:
            set_val(node, _retyped(val_of(node), wanted[node]))
            waiting += node.users
        elif _only_casts(node, graph.device):
            node.replace_all_uses_with(operands(node)[0])
            graph.fx.erase_node(node)


def _cast_after(graph: ShardedGraph, value: fx.Node, dtype: torch.dtype) -> fx.Node:
    with graph.fx.inserting_after(max(value, graph.placeholders[-1])):
        cast = graph.add_beside(value, torch.ops.aten._to_copy.default, (value,), Placed.alike(placed(value).layout))
    cast.kwargs = {"dtype": dtype}
    return set_val(cast, _retyped(val_of(value), dtype))


def _dtype(node: fx.Node) -> torch.dtype | None:
    return next((val.dtype for val in result_types(node) if val is not None), None)


def _can_narrow(node: fx.Node, dtype: torch.dtype) -> bool:
    """Not a view that reads the same memory as another dtype."""
    own = _dtype(node)
    if own is None or not only_rearranges(node) or own != _dtype(operands(node)[0]):
        return False
    is_float = own.is_floating_point and dtype.is_floating_point
    return is_float and 2 <= dtype.itemsize < own.itemsize and node.target is not torch.ops.aten.view.dtype


def _only_casts(cast: fx.Node, device: torch.device) -> bool:
    asked: Any = cast.kwargs.get("device") or device
    return asked.type == device.type and cast.kwargs.get("memory_format") in (None, torch.preserve_format)


def _retyped(val: Any, dtype: torch.dtype) -> Any:
    return tensor_type(tuple(val.shape), dtype) if isinstance(val, Tensor) else [_retyped(each, dtype) for each in val]
