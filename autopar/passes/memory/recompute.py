"""Computes values again in backward, so that forward need not keep them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import copy_node, set_operands
from autopar.ir.records import Placed, attach, origin_of, placed, timing_of
from autopar.ir.traits import only_rearranges
from autopar.layout import Layout
from autopar.passes.memory.cheap import CheapOps, with_needs

_Repeats = Callable[[fx.Node, Layout | None, fx.Node], bool]
"""Whether an operand, needed in this layout, is computed again for this backward op."""


def insert_recompute(graph: ShardedGraph) -> ShardedGraph:
    """Give backward its own copies of each region's forward ops, and of cheap ones, made just before they are needed.

    Expects layouts, which the copies keep. Afterwards only a region's inputs live from forward to backward. A copy of
    a random draw has the same key and number, and so the same values; a buffer is still updated once. Each stage
    recomputes its own part of a region.
    """
    in_regions = [node for node in _backward(graph) if origin_of(node).region]
    strategy, copies = graph.strategy, [_copy_into_backward(graph, in_regions, _is_inside)]
    if strategy.recomputes_cheap or strategy.inductor:
        cheap = CheapOps(graph, only_fused=not strategy.recomputes_cheap)
        made = _copy_into_backward(
            graph, _backward(graph), lambda value, need, user: cheap.repeats(value, need, timing_of(user).stage)
        )
        copies += [] if strategy.inductor else [made]  # A fused copy is faster than storing the original.
    if graph.pipeline_size > 1 and graph.microbatches > 1:
        for each in copies:
            _offer_originals(graph, each)
    graph.remove_unused()
    return graph


def _backward(graph: ShardedGraph) -> list[fx.Node]:
    return [node for node in graph.fx.nodes if origin_of(node).phase == "backward"]


def _copy_into_backward(graph: ShardedGraph, users: list[fx.Node], repeats: _Repeats) -> dict[fx.Node, fx.Node]:
    copies: dict[fx.Node, fx.Node] = {}

    def wanted(node: fx.Node, user: fx.Node) -> list[tuple[fx.Node, bool]]:
        return [(value, repeats(value, need, user)) for value, need in with_needs(node)]

    for node in users:
        missing, waiting = {node: wanted(node, node)}, [node]
        while waiting:
            for value, is_repeated in missing[waiting.pop()]:
                if is_repeated and value not in copies and value not in missing:
                    missing[value] = wanted(value, node)
                    waiting.append(value)
        if not any(is_repeated for _, is_repeated in missing[node]):
            continue
        with graph.fx.inserting_before(node):
            for value in sorted(missing):
                if value is not node:
                    copies[value] = copy_node(graph.fx, value)
                    attach(copies[value], replace(origin_of(value), phase="backward", again=True))
                own = (copies[each] if is_repeated else each for each, is_repeated in missing[value])
                set_operands(node if value is node else copies[value], own)
    return copies


def _is_inside(value: fx.Node, need: Layout | None, user: fx.Node) -> bool:
    made, region = origin_of(value), origin_of(user).region
    is_near = bool(region) and timing_of(value).stage in (None, timing_of(user).stage)
    return is_near and value.op == "call_function" and (made.phase, made.region) == ("forward", region)


def _offer_originals(graph: ShardedGraph, copies: dict[fx.Node, fx.Node]) -> None:
    """Let a microbatch whose backward follows at once do without the copies. Views of weights cost nothing anyway."""
    stored = set(graph.placeholders)
    for original, copy in copies.items():
        if only_rearranges(copy) and copy.all_input_nodes[0] in stored:
            stored.add(copy)
        elif not all(origin_of(user).again for user in copy.users):
            layout, users = placed(copy).layout, list(copy.users)
            with graph.fx.inserting_after(copy):
                chosen = graph.add_beside(copy, ops.either, (copy, original), Placed.alike(layout, 2))
            for user in users:
                user.replace_input_with(copy, chosen)
