"""Which ops of a rank's graph Inductor will fuse, and what is then left of their traffic and their results.

Between products, attention and calls that communicate, ops that go once over their elements share kernels. A result is
stored only if something else reads it. The others are computed where they are used, from the nearest stored values.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.cost.compute import PICKS, Load, function_count
from autopar.ir.graph import op_name
from autopar.ir.layers import layer_of
from autopar.ir.records import Origin, find, origin_of, val_of
from autopar.ir.traits import is_view, traits
from autopar.rank import collectives, loop
from autopar.rank.shards import take

_FUSED = {
    *("to_copy", "clone", "copy", "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward", "repeat"),
    *("full", "full_like", "zeros", "zeros_like", "ones", "ones_like", "arange", "scalar_tensor", "tril", "triu"),
    *("sum", "mean", "amax", "amin", "max", "min", "var", "var_mean", "logsumexp", "linalg_vector_norm", "any", "all"),
    *("softmax", "safe_softmax", "log_softmax", "softmax_backward_data", "log_softmax_backward_data"),
    *("embedding", "gather", "lookup", "pick", "random_bits", "masked_fill", "where", "flip", "roll"),
}
_FUSED_PARTS = ("_norm", "nll_loss", "mse_loss", "pool", "gelu", "silu", "threshold", "upsample")
"""Of the names of families of ops, forward and backward."""
_SHORTEST_LAYER = 8
"""Fewer ops than this join the next layer's run."""
_KEEP_THE_RUN = (take, collectives.slot, loop.accumulate, loop.accumulate_product, loop.collect)


class Fused(NamedTuple):
    load: Load
    stored: tuple[int, ...]
    """Which of the op's results are written to memory."""
    reads: tuple[fx.Node, ...]
    """The stored values that those are computed from."""


class _Recipe(NamedTuple):
    """How a value is computed inside a kernel."""

    reads: dict[fx.Node, int]
    """How many bytes of each stored value."""
    extent: int
    """The most elements that one of its ops goes over."""
    depth: int
    """How many ops that are not fused come before it, one after another. Ops at two depths share no kernel."""


def fuse(graph: fx.Graph) -> dict[fx.Node, Fused]:
    """Has an entry for each fused op, and for each view that needs no copy as it is one's operand or result."""
    runs, found = dict(_runs(graph)), dict[fx.Node, Fused]()
    inner = {node for node in runs if _is_fused(node)}
    inlined = set[fx.Node]()
    for node in reversed(runs):
        run = runs[next(iter(node.users))] if _widens(node) else runs[node]
        is_inside = all(runs[user] == run and (user in inner or _is_alias(user)) for user in node.users)
        if is_inside and all(user in inlined for user in node.users if _is_alias(user)):
            inlined.add(node)
    recipes: dict[fx.Node, _Recipe] = {}
    kernels: dict[tuple[int, int, int, fx.Node], set[fx.Node]] = {}
    for node, run in runs.items():
        operands = [recipes[value] for value in _operands(node)]
        depth = max((each.depth for each in operands), default=0)
        if _is_view(node):
            is_stored = _owner(node) in operands[0].reads  # Else it may be a sum, which reads more than it is.
            recipes[node] = _limited(operands[0], node) if is_stored else operands[0]
            if is_view(node) and (node in inlined or _maker(node) in inner):
                found[node] = Fused(Load(0), (), ())
        elif node not in inner:
            recipes.setdefault(node, _stored(node, depth + (not _is_alias(node))))
        else:
            if op_name(node.target) in PICKS and _owner(node.all_input_nodes[0]) in operands[0].reads:
                operands[0] = _limited(operands[0], next(iter(_results(node).values()), node))
            reads: dict[fx.Node, int] = {}
            for value, size in (pair for each in operands for pair in each.reads.items()):
                reads[value] = max(size, reads.get(value, 0))
            results = _results(node)
            extent = max([0, *(each.extent for each in operands), *map(_elements, results.values())])
            recipes[node] = recipe = _Recipe(reads, extent, depth)
            stored = {at: value for at, value in results.items() if value not in inlined or not value.users}
            recipes |= {value: _stored(value, depth) if at in stored else recipe for at, value in results.items()}
            load = Load(0, functions=function_count(node))
            if stored:
                place = run, depth, extent
                known = next((kernels[(*place, value)] for value in reads if (*place, value) in kernels), None)
                touched = set() if known is None else known
                moved = sum(size for value, size in reads.items() if value not in touched)
                load = load._replace(calls=known is None, moved=moved + sum(map(_bytes, stored.values())))
                touched.update(reads, stored.values())
                kernels |= {(*place, value): touched for value in (*reads, *stored.values())}
            if "batch_norm" in op_name(node.target):  # Its sums over the batch are kernels of their own.
                load = load._replace(calls=load.calls + 2, moved=load.moved + sum(reads.values()))
            found[node] = Fused(load, tuple(stored), tuple(reads) if stored else ())
    return found


def _runs(graph: fx.Graph) -> Iterator[tuple[fx.Node, int]]:
    """Numbers the stretches that are compiled together, which end with a phase, a layer or a call that is no op."""
    run, count, place = 0, 0, ("", "")
    for node in graph.nodes:
        origin = find(node, Origin)
        if node.op in ("placeholder", "get_attr") or _is_alias(node) or node.target in _KEEP_THE_RUN:
            pass
        elif origin is None or torch_private.schema(node.target) is None:
            run, count = run + 1, 0
        else:
            follows = (origin.again and not origin.region) or traits(node).cast
            here = origin.phase, place[1] if follows else layer_of(origin.module)
            if here[0] != place[0] or (here != place and count >= _SHORTEST_LAYER):
                run, count = run + 1, 0
            place, count = here, count + 1
        yield node, run


def _is_fused(node: fx.Node) -> bool:
    if node.op != "call_function" or is_view(node) or torch_private.schema(node.target) is None:
        return False
    name = op_name(node.target)
    return traits(node).pointwise or name in _FUSED or any(part in name for part in _FUSED_PARTS)


def _widens(node: fx.Node) -> bool:
    """Such a cast is moved down to its use, within its phase."""
    if not traits(node).cast or not node.users or _bytes(node) <= _bytes(node.all_input_nodes[0]):
        return False
    return all(find(user, Origin) and origin_of(user).phase == origin_of(node).phase for user in node.users)


def _is_alias(node: fx.Node) -> bool:
    return node.target is operator.getitem or is_view(node)


def _is_view(node: fx.Node) -> bool:
    return is_view(node.all_input_nodes[0] if node.target is operator.getitem else node)


def _owner(value: fx.Node) -> fx.Node:
    """The value that this one is a view of."""
    return _owner(value.all_input_nodes[0]) if _is_view(value) else value


def _maker(value: fx.Node) -> fx.Node:
    return _maker(value.all_input_nodes[0]) if _is_alias(value) else value


def destination(node: fx.Node) -> Any:
    """The value that an op overwrites, if any."""
    return node.args[0] if node.target is torch.ops.aten.copy_.default else node.kwargs.get("out")


def _operands(node: fx.Node) -> list[fx.Node]:
    """The gradient of a loss takes the scores only for their shape."""
    is_unread = "nll_loss" in (name := op_name(node.target)) and name.endswith("backward")
    return [value for value in node.all_input_nodes if value is not (node.args[1] if is_unread else destination(node))]


def _results(node: fx.Node) -> dict[int, fx.Node]:
    is_single = isinstance(val_of(node), Tensor)
    return {0: node} if is_single else {int(item.args[1]): item for item in node.users}  # type: ignore[arg-type]


def _stored(value: fx.Node, depth: int) -> _Recipe:
    return _Recipe({value: _bytes(value)}, _elements(value), depth)


def _limited(recipe: _Recipe, part: fx.Node) -> _Recipe:
    """Of so many elements of a stored value as `part` has."""
    if not 0 < _elements(part) < recipe.extent:
        return recipe
    share = _elements(part) / recipe.extent
    return _Recipe({value: round(size * share) for value, size in recipe.reads.items()}, _elements(part), recipe.depth)


def _elements(value: fx.Node) -> int:
    return val.numel() if isinstance(val := val_of(value), Tensor) else 0


def _bytes(value: fx.Node) -> int:
    return val.nbytes if isinstance(val := val_of(value), Tensor) else 0
