"""Picks how an attention meets its keys, where `cp` cuts those as well as its queries."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import fx

from autopar.cost.attention import ATTENTION, Shaped, mask_of
from autopar.cost.ring import CutKeys, LocalAttention, Way, seconds_of
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.nodes import operands, shape_of
from autopar.ir.records import Choice, FactorCut, RingCut, attach, type_of
from autopar.layout import SEQUENCE_AXIS, Cut, Owners
from autopar.layout.sizes import example, examples
from autopar.layout.substitution import Substitution, has_symbols
from autopar.passes.sharding.sites import Sites
from autopar.rank.layouts import local_shape
from autopar.rank.ring import KeyRing
from autopar.rules.attention import HEADS, KEYS, QUERIES

MOST_GATHERED_BYTES = 2**20
"""Of all keys and values. More are gathered only if they are no longer than a rank's own queries."""


def cut_keys(graph: ShardedGraph, sites: Sites, by_axis: Sequence[dict[fx.Node, Choice]]) -> list[fx.Node]:
    """Change the choices on `cp` to the way that is predicted to be fastest. Returns the ops that must keep theirs.

    Forward and backward pick alike, since both count the time of the two together.
    """
    axis, changed = graph.mesh.names.index(SEQUENCE_AXIS), []
    has_backward = bool(graph.calls(own.attention_backward.default))
    mesh, cluster = graph.mesh, graph.strategy.machines
    seconds = functools.cache(lambda way, call, ring: seconds_of(way, call, ring, mesh, cluster, has_backward))
    for node in (node for op in ATTENTION for node in graph.calls(op)):
        first, choice = int(node.target is not own.attention.default), by_axis[axis].get(node)
        given = (sites.given(edge, by_axis[axis]) for edge in sites.inputs[node][first + 1 : first + 3])
        keys = next((cut.owners for cut in given if isinstance(cut, Cut) and cut.dim == 2), None)
        if not (isinstance(choice, FactorCut) and choice.factor == QUERIES and keys):
            continue
        choices = [each.get(node) for each in by_axis]
        call = _on_first_rank(sites, node, choices)
        ways: dict[Way, Choice] = {}
        if KEYS in (name for dim in sites.facts[node].operands[first + 1] for name in dim):
            ways["ring"] = RingCut(QUERIES, choice.owners, FactorCut(KEYS, keys))
        if heads := _heads(sites, node, choices, mesh.shape[axis]):
            ways["heads"] = FactorCut(HEADS, heads)
        if not ways or _has_few_keys(call, shape_of(operands(node)[first + 1])[2]):
            ways["gather"] = choice
        ring = KeyRing((SEQUENCE_AXIS,), *Substitution(example)((choice.owners, keys)))
        predicted = {way: seconds(way, call, ring) for way in ways}
        way = fastest(predicted)
        attach(node, CutKeys(way, predicted))
        by_axis[axis][node] = ways[way]
        changed += [] if way == "gather" else [node]
        if way == "heads":  # Or the exchange would move up to a projection's narrower input, and gather that.
            changed += [edge.source for edge in sites.inputs[node][: first + 3] if by_axis[axis].get(edge.source)]
    return changed


def fastest(seconds: Mapping[Way, float]) -> Way:
    return min(seconds, key=seconds.__getitem__)


def _on_first_rank(sites: Sites, node: fx.Node, choices: Sequence[Choice]) -> LocalAttention:
    needs = zip(*(sites.facts[node].placements(choice)[0] for choice in choices))
    shaped = []
    for value, layout in zip(operands(node), needs):
        shape = local_shape(examples(shape_of(value)), Substitution(example)(layout), [0] * len(choices))
        shaped.append(Shaped(shape, type_of(value).itemsize))
    first, others = int(node.target is not own.attention.default), len(shaped) - len(node.args[-1])  # type: ignore[arg-type]
    dtype = type_of(operands(node)[first]).dtype
    return LocalAttention(shaped[first], shaped[first + 1], tuple(shaped[others:]), mask_of(node), dtype)


def _has_few_keys(call: LocalAttention, length: int) -> bool:
    """A plan with symbols also serves calls that are far longer than its example."""
    is_small = 2 * math.prod(call.k.shape) * call.k.itemsize <= MOST_GATHERED_BYTES
    return not has_symbols(length) and (is_small or call.k.shape[2] <= call.q.shape[2])


def _heads(sites: Sites, node: fx.Node, choices: Sequence[Choice], count: int) -> Owners | None:
    """Deals the key-value heads that the other axes leave a rank, if each gets one and no dense mask becomes whole."""
    facts = sites.facts[node]
    masks = [shape_of(value) for value in node.args[-1]]  # type: ignore[union-attr, arg-type]
    if has_symbols(facts.sizes[HEADS]) or any(len(x) == 4 and x[1] == 1 and 1 not in x[2:] for x in masks):
        return None
    cuts = [cut for choice in choices if (cut := facts.owners_of(HEADS, choice))]
    holders = [[owner for owner, start, stop in cut.spans() for _ in range(start, stop)] for cut in cuts]
    together = defaultdict(list)
    for head in range(facts.sizes[HEADS]):
        together[tuple(each[head] for each in holders)].append(head)
    if min(map(len, together.values())) < count:
        return None
    owners = {head: at * count // len(heads) for heads in together.values() for at, head in enumerate(heads)}
    return Owners.of((owners[head], 1) for head in sorted(owners))
