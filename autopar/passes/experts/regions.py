"""Finds the ops that run on rows in their experts' order, so that as few bytes as possible change order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph, operands, producer, results, shape_of
from autopar.ir.kernels import ROUTED
from autopar.ir.records import FactorCut, PairCut, choices_of, timing_of, type_of
from autopar.ir.traits import traits
from autopar.layout.sizes import examples
from autopar.passes.flow import SINK, SOURCE, Arc, sink_side
from autopar.rules.experts import EXPERTS, ROWS
from autopar.rules.facts import Dims, facts_of

aten = torch.ops.aten

_ALSO_ROW_WISE = {aten.mm, aten.addmm, aten.slice_backward, aten.select_backward, aten.glu_backward, aten.clone}
_ALSO_ROW_WISE |= {aten.native_layer_norm_backward, aten._softmax_backward_data, aten.linalg_vector_norm}
"""Beside views and cheap ops. All of them take any number of rows, or none."""
_ROW_OVERHEAD = 64
"""What it costs to move one more value, as bytes in each row."""


class Region(NamedTuple):
    """One layer's forward and backward."""

    experts: int
    ops: dict[fx.Node, str]
    """In order, each with its name for the rows."""


class _Near(NamedTuple):
    layer: Hashable
    rows: str
    distance: int
    """From a routed op."""


def has_rows(dims: Dims, rows: str) -> bool:
    return dims[:1] == ((rows,),)


def regions(graph: ShardedGraph) -> list[Region]:
    """Routed ops share one if they have the same ids, stage, and cuts of rows and experts."""
    if not (routed := [node for op in ROUTED for node in graph.calls(op)]):
        return []
    near = {node: _Near((operands(node)[-1], _placing(node, ROWS), _experts(node)), ROWS, 0) for node in routed}
    layers: dict[Hashable, dict[fx.Node, str]] = defaultdict(dict)
    for node in graph.ops():
        if found := near.get(node) or _follower(node, near):
            near[node], layers[found.layer][node] = found, found.rows
    return [Region(facts_of(next(iter(each))).sizes[EXPERTS], _cheapest(each)) for each in layers.values()]


def _placing(node: fx.Node, rows: str) -> Hashable:
    cuts = (each.owners if isinstance(each, FactorCut) and each.factor == rows else None for each in choices_of(node))
    return timing_of(node), *cuts


def _experts(node: fx.Node) -> Hashable:
    cuts = (choice.passed if isinstance(choice, PairCut) else None for choice in choices_of(node))
    return facts_of(node).sizes[EXPERTS], *cuts


def _follower(node: fx.Node, near: dict[fx.Node, _Near]) -> _Near | None:
    """An op that could go on with the sorted rows of the nearest routed op before it."""
    kind = traits(node)
    if not (kind.cheap or kind.view or getattr(node.target, "overloadpacket", None) in _ALSO_ROW_WISE) or kind.random:
        return None
    options = []
    for at, value in enumerate(operands(node)):
        op, position = producer(value)
        if op in near and has_rows(facts_of(op).results[position], near[op].rows) and choices_of(node):
            rows = _rows_name(node, at)
            if rows and _placing(node, rows) == _placing(op, near[op].rows):
                options.append(_Near(near[op].layer, rows, near[op].distance + 1))
    return min(options, key=lambda option: option.distance, default=None)


def _rows_name(node: fx.Node, operand: int) -> str | None:
    """The op's name for an operand's dim 0, if each of its tensors has that as its dim 0 or not at all."""
    facts = facts_of(node)
    if len(first := facts.operands[operand][0]) != 1:
        return None
    rule, (rows,) = facts.rule, first
    ranged = {*rule.windows, *(factor for factor, _ in rule.windows.values())}
    if rows in (*facts.whole, *ranged) or any(rows in each.split() for each in rule.lowered):
        return None
    for dims in (*facts.operands, *facts.results):
        if not has_rows(dims, rows) and any(rows in dim for dim in dims):
            return None
    return rows if rule.reduce == "sum" or all(has_rows(dims, rows) for dims in facts.results) else None


def _cheapest(candidates: dict[fx.Node, str]) -> dict[fx.Node, str]:
    """By a minimum cut. A value is moved once if its maker and its readers are not all on one side."""
    ends: dict[fx.Node, dict[Hashable, None]] = defaultdict(dict)
    arcs: list[Arc] = [(node, SINK, math.inf) for node in candidates if node.target in ROUTED]
    for node, rows in candidates.items():
        facts = facts_of(node)
        for value, dims in zip(operands(node), facts.operands[: -1 if node.target in ROUTED else None]):
            if has_rows(dims, rows):
                ends[value] |= {node: None} if producer(value)[0] in candidates else {node: None, SOURCE: None}
        for position, value in results(node):
            if has_rows(facts.results[position], rows):
                ends[value] |= dict.fromkeys([node, *(each if each in candidates else SOURCE for each in value.users)])
    for value, sides in ends.items():
        cost = math.prod(examples(shape_of(value)[1:])) * type_of(value).itemsize + _ROW_OVERHEAD
        arcs.append(((value, "in"), (value, "out"), cost))
        arcs += [(side, (value, "in"), math.inf) for side in sides]
        arcs += [((value, "out"), side, math.inf) for side in sides if side is not SOURCE]
    inside = sink_side(arcs)
    return {node: rows for node, rows in candidates.items() if node in inside}
