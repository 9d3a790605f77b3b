"""Gives attention back the structure that the traced code spelled out: its mask's, and shared key-value heads."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.nodes import producer, results, shape_of
from autopar.ir.records import origin_of, set_val, type_of, val_of
from autopar.ir.types import tensor_type
from autopar.rank.kernels.formulas import operands_of
from autopar.trace.bands import split_mask
from autopar.trace.masks import Masks, spelled

aten = torch.ops.aten

_CASTS = (aten._to_copy.default, aten.clone.default)


def simplify_attention(graph: ShardedGraph) -> None:
    """Libraries notice that they are traced, and then build the mask that `is_causal` would have saved them:

    attention(q, repeat(k), repeat(v), (keys <= queries) & padding)
    becomes   attention(q, k, v, [padding], highest=0, visible="x0")
    """
    _find_formulas(graph)
    backwards = defaultdict(list)
    for node in graph.calls(own.attention_backward.default):
        backwards[producer(node.args[5])[0]].append(node)
    for forward in graph.calls(own.attention.default):
        _share_heads(graph, forward, backwards[forward])


def _find_formulas(graph: ShardedGraph) -> None:
    masks, split = Masks(graph), functools.cache(functools.partial(split_mask, graph))
    for op in (own.attention.default, own.attention_backward.default, own.attention_operand_gradients.default):
        first = int(op is not own.attention.default)
        for node in filter(_has_whole_mask, graph.calls(op)):
            keywords, formulas = dict(node.kwargs), dict[str, Any]()
            for name in ("visible", "bias", "kept"):
                for number in operands_of(keywords.pop(name, "")):
                    formulas[name] = masks.formula(node.args[-1][number])
            if (mask := formulas.pop("visible", None) or formulas.pop("bias", None)) is not None:
                lengths = (shape_of(x)[2] for x in node.args[first : first + 2])
                lowest, highest, visible, bias = split(mask, keywords.pop("highest", None), *lengths)
                keywords = {"lowest": lowest, "highest": highest} | keywords
                formulas = {"visible": visible, "bias": bias} | formulas
            of_score = node.args[-1][: len(operands_of(keywords.get("score", "")))]  # They keep their numbers.
            operands: dict[Any, str] = dict.fromkeys(range(len(of_score)), "")
            keywords |= {name: formula and spelled(formula, operands) for name, formula in formulas.items()}
            node.args = (*node.args[:-1], [*of_score, *list(operands)[len(of_score) :]])
            node.kwargs = {name: value for name, value in keywords.items() if value is not None}


def _has_whole_mask(node: fx.Node) -> bool:
    """As `BlockAttention` leaves a call. One that has its formulas already must keep them."""
    texts = [str(node.kwargs[name]) for name in ("visible", "bias", "kept") if name in node.kwargs]
    is_split = "lowest" in node.kwargs or {"visible", "bias"} <= node.kwargs.keys()
    return not is_split and all(text.isidentifier() for text in texts)


def _share_heads(graph: ShardedGraph, forward: fx.Node, backwards: list[fx.Node]) -> None:
    """Only if every gradient is then summed over its group, which the kernel does itself."""
    repeated: Any = forward.args[1:3]
    shared: Any = [_before_repeat(each) for each in repeated]
    if None in shared or shape_of(shared[0]) != shape_of(shared[1]):
        return
    shape = shape_of(shared[0])
    sums = {grad: _group_sum(grad, shape) for node in backwards for at, grad in results(node) if at and grad.users}
    if None in sums.values() or any(node.args[2:4] != repeated for node in backwards):
        return
    val = tensor_type(shape, type_of(repeated[0]).dtype)
    with graph.fx.inserting_before(forward):
        k, v = (_typed_as(graph, value, val, old) for value, old in zip(shared, repeated))
    forward.args = (forward.args[0], k, v, *forward.args[3:])
    for node in backwards:
        node.args = (*node.args[:2], k, v, *node.args[4:])
        set_val(node, [val_of(node)[0], val, val])
        for at, grad in results(node):
            set_val(grad, val_of(node)[at])
    for grad, total in sums.items():
        assert total is not None
        with graph.fx.inserting_before(total):
            total.replace_all_uses_with(_typed_as(graph, grad, type_of(total), total))
        while total is not grad and not total.users:
            unused, total = total, total.all_input_nodes[0]
            graph.fx.erase_node(unused)


def _before_repeat(value: fx.Node) -> fx.Node | None:
    """The `x` of `x[:, :, None].expand(b, kv, group, s, d).reshape(b, kv * group, s, d)`, cast at most once."""
    batch, heads, length, size = shape_of(value)
    if value.target is aten._to_copy.default:
        value = value.all_input_nodes[0]
    if value.target is not aten.reshape.default:
        return None
    value = _before_copies(value.all_input_nodes[0])
    if value.target is not aten.expand.default or len(shape_of(value)) != 5:
        return None
    kv_heads, spaced = shape_of(value)[1], _before_copies(value.all_input_nodes[0])
    expected = [(batch, kv_heads, group, length, size) for group in (heads // kv_heads, 1)]
    if [shape_of(value), shape_of(spaced)] != expected or spaced.target is not aten.reshape.default:
        return None
    source = spaced.all_input_nodes[0]
    return (
        source if shape_of(source) == (batch, kv_heads, length, size) and type_of(source).is_floating_point() else None
    )


def _before_copies(value: fx.Node) -> fx.Node:
    while value.target in (aten.clone.default, aten.slice.Tensor):
        if shape_of(source := value.all_input_nodes[0]) != shape_of(value):
            break
        value = source
    return value


def _group_sum(grad: fx.Node, shape: tuple[int, ...]) -> fx.Node | None:
    """The sum over each group of heads, if nothing else reads the gradient."""
    grouped = (shape[0], shape[1], shape_of(grad)[1] // shape[1], *shape[2:])
    while len(grad.users) == 1:
        (user,) = grad.users
        if user.target is aten.sum.dim_IntList:
            return user if shape_of(grad) == grouped and list(user.args[1]) == [2] else None  # type: ignore[arg-type]
        if user.target not in (*_CASTS, aten.reshape.default) or not type_of(user).is_floating_point():
            break
        grad = user
    return None


def _typed_as(graph: ShardedGraph, value: fx.Node, val: torch.Tensor, replaced: fx.Node) -> fx.Node:
    origin = origin_of(replaced)
    if type_of(value).dtype != val.dtype:
        value = graph.add(aten._to_copy.default, (value,), tensor_type(shape_of(value), val.dtype), origin)
        value.kwargs = {"dtype": val.dtype}
    return (
        value
        if shape_of(value) == tuple(val.shape)
        else graph.add(aten.reshape.default, (value, [*val.shape]), val, origin)
    )
