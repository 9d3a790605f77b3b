"""Which ops of a rank's graph Inductor will fuse, and what is then left of their traffic and their results.

Between products, attention and calls that communicate, ops that go once over their elements share kernels. A result is
stored only if something else reads it. The others are computed where they are used, from the nearest stored values.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, fx

from autopar import torch_private
from autopar.cost.compute import PICKS, Load, function_count
from autopar.ir.nodes import op_name, results
from autopar.ir.records import Origin, find, origin_of, val_of
from autopar.ir.runs import destination, is_item, segments
from autopar.ir.traits import is_view, traits

_FUSED = {
    *("to_copy", "clone", "copy", "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward", "repeat"),
    *("full", "full_like", "zeros", "zeros_like", "ones", "ones_like", "arange", "scalar_tensor", "tril", "triu"),
    *("sum", "mean", "amax", "amin", "max", "min", "var", "var_mean", "logsumexp", "linalg_vector_norm", "any", "all"),
    *("softmax", "safe_softmax", "log_softmax", "softmax_backward_data", "log_softmax_backward_data"),
    *("embedding", "gather", "lookup", "pick", "random_bits", "masked_fill", "where", "flip", "roll"),
}
_FUSED_PARTS = ("_norm", "nll_loss", "mse_loss", "pool", "gelu", "silu", "threshold", "upsample")
"""Of the names of families of ops, forward and backward."""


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
    numbers = {node: number for number, each in enumerate(segments(graph)) for part in each for node in part}
    runs, found = {node: numbers[node] for node in graph.nodes}, dict[fx.Node, Fused]()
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
            made = dict(results(node))
            if op_name(node.target) in PICKS and _owner(node.all_input_nodes[0]) in operands[0].reads:
                operands[0] = _limited(operands[0], next(iter(made.values()), node))
            reads: dict[fx.Node, int] = {}
            for value, size in (pair for each in operands for pair in each.reads.items()):
                reads[value] = max(size, reads.get(value, 0))
            extent = max([0, *(each.extent for each in operands), *map(_elements, made.values())])
            recipes[node] = recipe = _Recipe(reads, extent, depth)
            stored = {at: value for at, value in made.items() if value not in inlined or not value.users}
            recipes |= {value: _stored(value, depth) if at in stored else recipe for at, value in made.items()}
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
    return is_item(node) or is_view(node)


def _is_view(node: fx.Node) -> bool:
    return is_view(node.all_input_nodes[0] if is_item(node) else node)


def _owner(value: fx.Node) -> fx.Node:
    """The value that this one is a view of."""
    return _owner(value.all_input_nodes[0]) if _is_view(value) else value


def _maker(value: fx.Node) -> fx.Node:
    return _maker(value.all_input_nodes[0]) if _is_alias(value) else value


def _operands(node: fx.Node) -> list[fx.Node]:
    """The gradient of a loss takes the scores only for their shape."""
    is_unread = "nll_loss" in (name := op_name(node.target)) and name.endswith("backward")
    return [value for value in node.all_input_nodes if value is not (node.args[1] if is_unread else destination(node))]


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
