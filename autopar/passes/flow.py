"""Minimum cuts of flow networks, in which repeated layers make equal parts that are solved once."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import networkx as nx

SOURCE, SINK = "source", "sink"
Arc = tuple[Hashable, Hashable, float]
"""Its two ends and its capacity, which may be infinite."""


def sink_side(arcs: Sequence[Arc]) -> set[Hashable]:
    """The vertices behind a minimum cut. Of equal cuts it is the one nearest the sink, so every rank finds the same."""
    found: set[Hashable] = set()
    for part in _parts(arcs):
        numbers: dict[Hashable, int] = {SOURCE: 0, SINK: 1}
        numbered = tuple(
            (numbers.setdefault(tail, len(numbers)), numbers.setdefault(head, len(numbers)), capacity)
            for tail, head, capacity in part
        )
        behind = _behind_cut(numbered)
        found.update(vertex for vertex, number in numbers.items() if number in behind)
    return found - {SINK}


def _parts(arcs: Sequence[Arc]) -> list[list[Arc]]:
    """Those that meet only at the source and the sink, and so can be cut apart from each other."""
    neighbours: dict[Hashable, list[Hashable]] = defaultdict(list)
    for tail, head, _ in arcs:
        if tail is not SOURCE and head is not SINK:
            neighbours[tail].append(head)
            neighbours[head].append(tail)
    part_of: dict[Hashable, list[Arc]] = {}
    parts: list[list[Arc]] = []
    for arc in arcs:
        inner = arc[1] if arc[0] is SOURCE else arc[0]
        if inner not in part_of:
            parts.append([])
            waiting = [inner]
            while waiting:
                if (vertex := waiting.pop()) not in part_of:
                    part_of[vertex] = parts[-1]
                    waiting += neighbours[vertex]
        part_of[inner].append(arc)
    return parts


@functools.lru_cache(maxsize=256)
def _behind_cut(arcs: tuple[Arc, ...]) -> set[int]:
    """From vertex 0 to vertex 1."""
    flow = nx.DiGraph()
    flow.add_nodes_from([0, 1])
    flow.add_weighted_edges_from(arcs, weight="capacity")
    return nx.minimum_cut(flow, 0, 1, flow_func=nx.flow.boykov_kolmogorov)[1][1]
