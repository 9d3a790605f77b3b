"""Gives the values between a layer's routed ops one dim for their rows, so that those can stay with their experts."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import operator
from collections import defaultdict

import torch
from torch import Tensor, fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import ROUTED, own
from autopar.ir.nodes import ancestors, named_arguments, operands, producer, results, set_operands, shape_of
from autopar.ir.records import detach, origin_of, set_val, type_of, val_of
from autopar.ir.traits import is_view, traits
from autopar.ir.types import tensor_type
from autopar.passes.experts.build import Builder
from autopar.passes.experts.rowwise import is_row_wise, treats_alike
from autopar.passes.experts.views import KEEP_ELEMENTS, before_idle_views
from autopar.rules.facts import Dims, Facts
from autopar.rules.lookup import Rulebook

aten = torch.ops.aten

_GIVE_ROWS = (own.routed_mm.default, own.routed_rows.default)
_TAKE_A_SHAPE = (aten.expand.default, aten.slice_backward.default, aten.select_backward.default)


def flatten_rows(graph: ShardedGraph) -> None:
    """An op on [tokens, k, inner] takes [tokens * k, 1, inner], where its dims keep their numbers.

    Views that change no order go too, so that forward and backward name the same rows alike.
    """
    layers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in (node for op in ROUTED for node in graph.calls(op)):
        layers[operands(node)[-1]].append(node)
    rulebook = Rulebook()
    for ids, routed in layers.items():
        _flatten_layer(graph, rulebook, routed, shape_of(ids)[0])


def _flatten_layer(graph: ShardedGraph, rulebook: Rulebook, routed: list[fx.Node], rows: int) -> None:
    """The ops that lead to a routed op, and those that have their rows from no other values, as a gate's gradient."""
    leading = ancestors(routed, functools.partial(_row_wise_inputs, rows))
    flat = {node for node in routed if node.target in _GIVE_ROWS}
    waiting, seen = sorted(leading), set(leading)
    while waiting:
        node = heapq.heappop(waiting)
        if node.target in KEEP_ELEMENTS or node.target is operator.getitem:
            continue
        given = operands(node)
        sources = list(map(before_idle_views, given))
        if node not in leading and any(_row_dims(source, rows) and source not in flat for source in sources):
            continue
        set_operands(node, [_directly(Builder(graph, node), *pair) for pair in zip(sources, given)])
        at = next((at for at, source in enumerate(sources) if source in flat), None)
        if node.target in ROUTED or at is None or not (count := _row_dims(given[at], rows)):
            continue
        if _keeps_apart(node, facts := rulebook(node), first := facts.operands[at][:count]):
            _merge(graph, node, facts, count)
            flat.update(made := _with_rows(node, facts, first))
            for reader in set(filter(is_row_wise, _readers(made))) - seen:
                seen.add(reader)
                heapq.heappush(waiting, reader)


def _readers(values: list[fx.Node]) -> set[fx.Node]:
    """Also those of their views."""
    views = ancestors(values, lambda value: [user for user in value.users if user.target in KEEP_ELEMENTS])
    return {user for view in views for user in view.users}


def _directly(build: Builder, source: fx.Node, value: fx.Node) -> fx.Node:
    is_direct = value.target is aten.reshape.default and value.args[0] is source
    return value if is_direct else build.reshape(source, shape_of(value))


def _row_dims(value: fx.Node, rows: int) -> int | None:
    """How many of the first dims are the rows."""
    counts = itertools.accumulate(shape_of(value), operator.mul)
    return next((dims for dims, count in enumerate(counts, 1) if count == rows), None)


def _row_wise_inputs(rows: int, node: fx.Node) -> list[fx.Node]:
    if node.target is operator.getitem:
        return node.all_input_nodes
    sources = map(before_idle_views, operands(node)[: -1 if node.target in ROUTED else None])
    near = (value for value in sources if is_row_wise(producer(value)[0]) and _row_dims(value, rows))
    return [value for value in near if origin_of(value).phase == origin_of(node).phase]


def _keeps_apart(node: fx.Node, facts: Facts, first: Dims) -> bool:
    """Whether the op treats all places along these dims alike, and they come first wherever they are."""
    if facts.fallback or (facts.rule.resize and not is_view(node) and node.target not in _TAKE_A_SHAPE):
        return False
    if not first[0] and not _ignores_dim_0(node, facts):  # It is about to hold all rows.
        return False
    return (
        all(treats_alike(node, facts, factor) for dim in first for factor in dim)
        and facts.results[0][: len(first)] == first
        and all(dims[: len(first)] == first for dims in facts.results if _shares(dims, first))
        and all(_starts_with(dims, first) for dims in facts.operands if _shares(dims, first))
    )


def _ignores_dim_0(node: fx.Node, facts: Facts) -> bool:
    """A rule cannot tell for a dim of size 1, along which a softmax or a flip may run."""
    named = named_arguments(node).get("dim")
    if named is None:
        return traits(node).pointwise or traits(node).cast or node.target is aten.expand.default
    return all(dim % len(facts.operands[0]) for dim in ([named] if isinstance(named, int) else named))


def _shares(dims: Dims, first: Dims) -> bool:
    return not set(itertools.chain(*dims)).isdisjoint(itertools.chain(*first))


def _with_rows(node: fx.Node, facts: Facts, first: Dims) -> list[fx.Node]:
    """Its other results are sums over the rows, as the gradient of a norm's weight is."""
    return [value for position, value in results(node) if _shares(facts.results[position], first)]


def _starts_with(dims: Dims, first: Dims) -> bool:
    """Some of them may broadcast."""
    return len(dims) >= len(first) and all(dim in (wanted, ()) for dim, wanted in zip(dims, first))


def _merge(graph: ShardedGraph, node: fx.Node, facts: Facts, count: int) -> None:
    """The first `count` dims, in the op's operands and results. Its readers get the shapes that they had."""
    if count == 1:
        return
    build, first = Builder(graph, node), facts.results[0][:count]
    sizes = [math.prod(facts.sizes[factor] for factor in dim) for dim in first]

    def merged(val: Tensor) -> Tensor:
        return tensor_type((math.prod(sizes), *[1] * (count - 1), *val.shape[count:]), val.dtype)

    def as_rows(value: fx.Node) -> fx.Node:
        return build.reshape(build.expand(value, (*sizes, *shape_of(value)[count:])), merged(type_of(value)).shape)

    given = zip(operands(node), facts.operands)
    set_operands(node, [as_rows(value) if _shares(dims, first) else value for value, dims in given])
    detach(node, Facts)
    if not isinstance(made := val_of(node), Tensor):
        set_val(node, [merged(each) if _shares(dims, first) else each for each, dims in zip(made, facts.results)])
    for value in _with_rows(node, facts, first):
        readers, shape = list(value.users), shape_of(value)
        set_val(value, merged(type_of(value)))
        value.append(restored := Builder(graph, value).reshape(value, shape))
        for reader in readers:
            reader.replace_input_with(value, restored)
    if node.target in _TAKE_A_SHAPE:
        node.update_arg(1, list(shape_of(node)))
