"""Finds the ops that run on rows in their experts' order, so that as few bytes as possible change order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import ROUTED
from autopar.ir.nodes import operands, producer, results, shape_of
from autopar.ir.records import FactorCut, PairCut, choices_of, timing_of, type_of
from autopar.layout.sizes import examples
from autopar.passes.experts.rowwise import is_row_wise
from autopar.passes.flow import SINK, SOURCE, Arc, sink_side
from autopar.rules.experts import EXPERTS, ROWS
from autopar.rules.facts import Dims, Facts, facts_of

aten = torch.ops.aten

_ROW_OVERHEAD = 64
"""What it costs to move one more value, as bytes in each row."""


Region = dict[fx.Node, str]
"""The ops of one layer's forward and backward in order, each with its name for the rows."""


class _Mixture(NamedTuple):
    ids: fx.Node
    placing: Hashable
    experts: Hashable


class _Near(NamedTuple):
    layer: _Mixture
    rows: str
    distance: int
    """From a routed op."""


def has_rows(dims: Dims, rows: str) -> bool:
    return dims[:1] == ((rows,),)


def regions(graph: ShardedGraph) -> list[Region]:
    """Routed ops share one if they have the same ids, stage, and cuts of rows and experts."""
    if not (routed := [node for op in ROUTED for node in graph.calls(op)]):
        return []
    near = {node: _Near(_Mixture(operands(node)[-1], _placing(node, ROWS), _experts(node)), ROWS, 0) for node in routed}
    others = [node for node in graph.ops() if is_row_wise(node) and choices_of(node)]
    for node in others:
        _join_nearest(node, near, _from_operands(node, near))
    for node in reversed(others):
        _join_nearest(node, near, _from_users(node, near))
    layers: dict[_Mixture, Region] = defaultdict(dict)
    for node in sorted(near):
        layers[near[node].layer][node] = near[node].rows
    return [_cheapest(each) for each in layers.values()]


def _placing(node: fx.Node, rows: str) -> Hashable:
    cuts = (each.owners if isinstance(each, FactorCut) and each.factor == rows else None for each in choices_of(node))
    return timing_of(node), *cuts


def _experts(node: fx.Node) -> Hashable:
    cuts = (choice.passed if isinstance(choice, PairCut) else None for choice in choices_of(node))
    return facts_of(node).sizes[EXPERTS], *cuts


def _from_operands(node: fx.Node, near: dict[fx.Node, _Near]) -> Iterator[tuple[_Near, Dims]]:
    for value, dims in zip(operands(node), facts_of(node).operands):
        op, position = producer(value)
        if op in near and has_rows(facts_of(op).results[position], near[op].rows):
            yield near[op], dims


def _from_users(node: fx.Node, near: dict[fx.Node, _Near]) -> Iterator[tuple[_Near, Dims]]:
    """Only once the ids are known can rows be sorted."""
    for position, value in results(node):
        for user in value.users:
            if user not in near or not node > near[user].layer.ids:
                continue
            if has_rows(facts_of(user).operands[operands(user).index(value)], near[user].rows):
                yield near[user], facts_of(node).results[position]


def _join_nearest(node: fx.Node, near: dict[fx.Node, _Near], neighbours: Iterable[tuple[_Near, Dims]]) -> None:
    """Each neighbour comes with the op's dims for the value that the two share."""
    for neighbour, dims in neighbours:
        if len(dims[0]) != 1 or (node in near and near[node].distance <= neighbour.distance + 1):
            continue
        if _takes_any_rows(facts_of(node), rows := dims[0][0]) and _placing(node, rows) == neighbour.layer.placing:
            near[node] = _Near(neighbour.layer, rows, neighbour.distance + 1)


def _takes_any_rows(facts: Facts, rows: str) -> bool:
    """Whether an operand has this factor as its dim 0, no tensor has it elsewhere, and its order does not matter."""
    rule = facts.rule
    ranged = {*rule.windows, *(factor for factor, _ in rule.windows.values())}
    if rows in (*facts.whole, *ranged) or any(rows in each.split() for each in rule.lowered):
        return False
    if any(rows in dim for dims in (*facts.operands, *facts.results) if not has_rows(dims, rows) for dim in dims):
        return False
    keeps_or_sums = rule.reduce == "sum" or all(has_rows(dims, rows) for dims in facts.results)
    return keeps_or_sums and any(has_rows(dims, rows) for dims in facts.operands)


def _cheapest(candidates: Region) -> Region:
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
