"""Once an axis's cuts have spread: moves gathers to where they cost least, and places the reductions."""

from __future__ import annotations

import math
from collections.abc import Collection

import networkx as nx
import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.nodes import operands
from autopar.ir.records import Choice, FactorCut, KeepPartial, input_of, type_of, val_of
from autopar.ir.traits import is_view, traits
from autopar.layout import Cut, Partial
from autopar.passes.flow import SINK, SOURCE, Arc, sink_side
from autopar.passes.sharding.sites import LATENCY, Choices, Edge, Sites


def settle(sites: Sites, choices: dict[fx.Node, Choice], fixed: Collection[fx.Node]) -> None:
    if any(choices.values()):
        _hoist_gathers(sites, choices, fixed)
        _place_reductions(sites, choices, fixed)
        _reduce_gradients_last(sites, choices)


def communication(sites: Sites, choices: Choices) -> int:
    """What the collectives of these choices cost together."""
    moved = {
        (edge.source, edge.result, wanted)
        for node in sites.nodes
        for edge in sites.inputs[node]
        if sites.given(edge, choices) not in (None, wanted := sites.wanted(edge, choices))
    }
    lowered = sum(
        isinstance(choice, FactorCut) and choice.factor in sites.facts[node].rule.lowered
        for node, choice in choices.items()
    )
    return sum(sites.cost(node, result) for node, result, _ in moved) + lowered * LATENCY


def _hoist_gathers(sites: Sites, choices: dict[fx.Node, Choice], fixed: Collection[fx.Node]) -> None:
    """Uncut an op whose users do not want its cut, if gathering its operands instead costs less."""
    free = _free_values(sites, choices, fixed)
    for node in reversed(sites.nodes):
        if node in fixed or not choices.get(node):
            continue
        uses = [edge for edge in sites.uses[node] if not (edge.user.target is ops.like and edge.operand == 1)]
        made = sites.facts[node].placements(choices[node])[1]
        if Partial in [type(made[edge.result]) for edge in uses]:
            continue
        served = [made[edge.result] == sites.wanted(edge, choices) for edge in uses]
        if node in free:
            choices[node] = choices[node] if all(served) else None
        elif uses and not any(served) and node.op == "call_function":
            before = sum(sites.cost(node, result) for result in {edge.result for edge in uses})
            gathered = {
                (edge.source, edge.result)
                for edge in sites.inputs[node]
                if edge.source not in free and sites.given(edge, choices) is not None
            }
            after = sum(sites.cost(*value) for value in gathered)
            if after < before or (after == before and is_view(node)):
                choices[node] = _what_users_want(sites, choices, uses)


def _what_users_want(sites: Sites, choices: Choices, uses: list[Edge]) -> Choice:
    wanted = {(edge.result, sites.wanted(edge, choices)) for edge in uses}
    (result, cut), facts = next(iter(wanted)), sites.facts[uses[0].source]
    choice = facts.factor_cut(facts.results[result], cut) if len(wanted) == 1 and isinstance(cut, Cut) else None
    return None if choice is None or choice.factor in (*facts.rule.lowered, *facts.rule.windows) else choice


def _free_values(sites: Sites, choices: Choices, fixed: Collection[fx.Node]) -> set[fx.Node]:
    """The ops that every rank could run whole from what it has anyway, such as those that build masks."""
    free: set[fx.Node] = set()
    for node in sites.nodes:
        if node.op == "placeholder":
            is_given = input_of(node).role in ("batch", "number", "incoming")
            is_free = is_given and not (node in fixed and choices[node])
        else:
            is_free = node not in fixed and free.issuperset([edge.source for edge in sites.inputs[node]])
        if is_free:
            free.add(node)
    return free


def _place_reductions(sites: Sites, choices: dict[fx.Node, Choice], fixed: Collection[fx.Node]) -> None:
    """Choose which linear ops pass a partial sum on, by a minimum cut between its sources and the other ops.

    The gradients that q, k and v give their shared input are then added first, and reduced once.
    """
    summed = {
        (node, result)
        for node, choice in choices.items()
        for result, made in enumerate(sites.facts[node].placements(choice)[1])
        if isinstance(made, Partial) and made == Partial()
    }
    passing: dict[fx.Node, KeepPartial] = {}
    regions = nx.Graph()
    reached = {edge.user for node, _ in summed for edge in sites.uses[node]}
    for node in sites.nodes:
        if node in reached and node not in fixed and (option := _passing_option(sites, choices, node, summed)):
            passing[node] = option
            summed.add((node, 0))
            reached.update(edge.user for edge in sites.uses[node])
            regions.add_edges_from(((node, 0), sites.inputs[node][index][:2]) for index in option.operands)
    for region in nx.connected_components(regions):
        if sum(node not in passing for node, _ in region) > 1 or _shrinks(sites, region, passing):
            choices.update({node: passing[node] for node in _minimum_cut(sites, choices, region, passing)})


def _reduce_gradients_last(sites: Sites, choices: dict[fx.Node, Choice]) -> None:
    """Reduce a gradient in its parameter's shape, in which ZeRO scatters it, and after any cast to more precision."""
    for like in (node for node in sites.nodes if node.target is ops.like):
        chain, edge = [], sites.inputs[like][0]
        while _keeps_terms(sites, edge.source) and not choices.get(edge.source):
            chain.append(edge.source)
            edge = sites.inputs[edge.source][0]
        for node in reversed(chain) if sites.given(edge, choices) == Partial() else ():
            if _loses_precision(sites.inputs[node][0]):
                break
            choices[node] = KeepPartial((0,))


def _keeps_terms(sites: Sites, node: fx.Node) -> bool:
    return (
        len(sites.uses[node]) == len(sites.inputs[node]) == 1
        and (0,) in sites.facts[node].linear
        and (is_view(node) or traits(node).cast)
    )


def _shrinks(sites: Sites, region: set[tuple[fx.Node, int]], passing: Collection[fx.Node]) -> bool:
    """With one source, waiting can only pay if some value on the way is smaller."""
    source = next(value for value in region if value[0] not in passing)
    return any(sites.cost(*value) < sites.cost(*source) for value in region)


def _passing_option(
    sites: Sites, choices: Choices, node: fx.Node, summed: set[tuple[fx.Node, int]]
) -> KeepPartial | None:
    facts, inputs = sites.facts[node], sites.inputs[node]
    for group in facts.linear if len(facts.results) == 1 else ():
        if all(inputs[index][:2] in summed and _adds_exactly(inputs[index]) for index in group):
            # This may override a cut that would only scatter the sum sooner, but not one that divides other work.
            needs, made = facts.placements(choices.get(node))
            scatters = isinstance(made[0], Cut) and all(needs[index] for index in group)
            return KeepPartial(group) if scatters or not choices.get(node) else None
    return None


def _adds_exactly(edge: Edge) -> bool:
    value = val_of(operands(edge.user)[edge.operand])
    return (value.is_floating_point() or value.is_complex() or value.dtype == torch.int64) and not _loses_precision(
        edge
    )


def _loses_precision(edge: Edge) -> bool:
    """Terms that are rounded to half precision before they are added lose more than their sum would."""
    return type_of(edge.user).itemsize < min(4, type_of(operands(edge.user)[edge.operand]).itemsize)


def _minimum_cut(
    sites: Sites, choices: Choices, region: set[tuple[fx.Node, int]], passing: dict[fx.Node, KeepPartial]
) -> list[fx.Node]:
    """The ops on the partial side."""
    arcs, scale = list[Arc](), len(region) + 1
    for value in sorted(region):
        (node, result), reduced = value, (value, "reduced")
        if node in passing:
            others = [edge for edge in sites.inputs[node] if edge.operand not in passing[node].operands]
            gathers = sum(
                sites.cost(*edge[:2]) for edge in others if sites.wanted(edge, choices) and sites.given(edge, choices)
            )
            # Of equal cuts, the earliest leaves most time to overlap.
            arcs.append((value, SINK, gathers * scale + 1))
        else:
            arcs.append((SOURCE, value, math.inf))
        arcs.append((value, reduced, sites.cost(node, result) * scale))
        for edge in sites.uses[node]:
            if edge.result != result:
                continue
            if edge.user in passing and edge.operand in passing[edge.user].operands:
                arcs += [(reduced, (edge.user, 0), math.inf), ((edge.user, 0), value, math.inf)]
            else:
                arcs.append((reduced, SINK, math.inf))
    whole = sink_side(arcs)
    return [value[0] for value in region if value[0] in passing and value not in whole]
