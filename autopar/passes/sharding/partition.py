"""Turns each op's choices into the layouts of its operands and results."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor, fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import results
from autopar.ir.records import NO_VALUE, Choice, Placed, attach, completed, val_of
from autopar.ir.traits import traits
from autopar.rules.facts import Facts, facts_of


def partition_ops(graph: ShardedGraph) -> ShardedGraph:
    """Put every op in its local form.

    Expects choices. Afterwards every value has a layout, and every op lists the layouts that it needs:
        mm(x, w) cut on k   needs   x: [8, 32@tp] and w: [32@tp, 16],   and gives   [8, 16] sum@tp
    """
    records = functools.cache(_records)
    for node in graph.ops():
        if traits(node).sink:
            attach(node, NO_VALUE)
        else:
            place(node, records)
    return graph


def _records(facts: Facts, choices: tuple[Choice, ...], is_value: bool) -> tuple[Placed, list[Placed]]:
    """Of an op, and of each of its results. Repeated layers share them."""
    by_axis = [facts.placements(choice) for choice in choices]
    needs = tuple(zip(*(needed for needed, _ in by_axis)))
    layouts = zip(*(made for _, made in by_axis))
    return Placed((), needs), [Placed(layout, needs if is_value else ()) for layout in layouts]


def place(node: fx.Node, records: Callable[..., tuple[Placed, list[Placed]]] = _records) -> None:
    """Give an op and its results the layouts that follow from its choices."""
    own, by_result = records(facts_of(node), completed(node).choices, isinstance(val_of(node), Tensor))
    attach(node, own)
    for position, value in results(node):
        attach(value, by_result[position])
