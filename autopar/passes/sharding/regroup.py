"""Reorders the sums in which backward accumulates a gradient."""

from __future__ import annotations

import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, producer, same_type
from autopar.ir.records import origin_of, val_of
from autopar.ir.traits import view_source
from autopar.rules.lookup import Rulebook

_ADD = torch.ops.aten.add.Tensor


def regroup_sums(graph: ShardedGraph) -> ShardedGraph:
    """Add the terms that come from contractions to each other before any other term.

    Expects no choices yet. Afterwards the terms that can be partial sums meet first, since an `add` stays partial only
    if both operands are. In a post-norm block,
        ((residual + dq) + dk) + dv   becomes   ((dq + dk) + dv) + residual
    which needs one reduction instead of three.
    """
    rulebook = Rulebook()
    for node in [node for node in graph.fx.nodes if _accumulates(node) and not _is_inner(node)]:
        terms = sorted(_terms(node))
        products = [term for term in terms if _is_contraction(term, rulebook)]
        if 1 < len(products) < len(terms):
            others = [term for term in terms if term not in products]
            node.args = (_sum(graph, products, node), _sum(graph, others, node))
    graph.remove_unused()
    return graph


def _accumulates(node: fx.Node) -> bool:
    if node.target is not _ADD or node.kwargs or origin_of(node).phase != "backward":
        return False
    return [same_type(value, node) for value in operands(node)] == [True, True]


def _is_inner(node: fx.Node) -> bool:
    return _accumulates(node) and len(node.users) == 1 and _accumulates(next(iter(node.users)))


def _terms(total: fx.Node) -> list[fx.Node]:
    terms, waiting = [], operands(total)
    while waiting:
        term = waiting.pop()
        if _is_inner(term) and len(set(operands(next(iter(term.users))))) == 2:
            waiting += operands(term)
        else:
            terms.append(term)
    return terms


def _is_contraction(value: fx.Node, rulebook: Rulebook) -> bool:
    node, position = producer(view_source(value))
    facts = rulebook(node)
    kept = {name for dim in facts.results[position] for name in dim}
    summed = [{name for dim in dims for name in dim} - kept - facts.whole for dims in facts.operands]
    return any(first & second for index, first in enumerate(summed) for second in summed[:index])


def _sum(graph: ShardedGraph, terms: list[fx.Node], like: fx.Node) -> fx.Node:
    """Each addition comes as soon as its term exists, so that no term lives longer than it did."""
    total = terms[0]
    for term in terms[1:]:
        with graph.fx.inserting_before(max(total, term, graph.placeholders[-1]).next):
            total = graph.add(_ADD, (total, term), val_of(like), origin_of(like))
    return total
