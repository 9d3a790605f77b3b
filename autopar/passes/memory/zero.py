"""ZeRO, as layouts: `dp` and `cp` cut each parameter's gradient and optimizer state, and at stage 3 the parameter."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import shape_of
from autopar.ir.records import Placed, amend, attach, input_of, placed
from autopar.layout import DATA_AXIS, Cut, GroupCut, Layout, Owners, Shape
from autopar.layout.layout import with_placement
from autopar.layout.mesh import batch_axes
from autopar.rank.layouts import local_shape

_TOLERATED_IMBALANCE = 1.005


def shard_state(graph: ShardedGraph) -> ShardedGraph:
    """Cut parameters' gradients over those of `dp` and `cp` that they leave free. Stage 3 cuts the parameters too.

    Expects layouts. Afterwards no op has changed, so `insert_reshards` reduce-scatters a gradient where it would have
    all-reduced it, and gathers a parameter where it is used. With a `zero_group` the cut repeats in each group.
    """
    stage, mesh = graph.strategy.zero, graph.mesh
    graph.strategy.check_mesh(mesh)
    if not stage:
        return graph
    groups = {DATA_AXIS: graph.strategy.zero_group}
    sharers = {axis: groups.get(mesh.names[axis]) or mesh.shape[axis] for axis in batch_axes(mesh)}
    turn = 0
    for node in graph.placeholders:
        layout, shape = placed(node).layout, shape_of(node)
        free = {axis: count for axis, count in sharers.items() if count > 1 and layout[axis] is None}
        if input_of(node) not in graph.parameters or not free or not shape:
            continue
        ranks = math.prod(free.values())
        dim, of_all = _even_cut(shape, layout, ranks, turn % ranks)
        sharded, turn = layout, turn + shape[dim]
        for (axis, count), owners in zip(free.items(), _by_axis(of_all, *free.values())):
            cut = Cut(dim, owners) if count == mesh.shape[axis] else GroupCut(dim, owners, count)
            sharded = with_placement(sharded, axis, cut)
        if stage == 3:
            amend(node, Placed, layout=sharded)
        for like in (user for user in node.users if user.target is ops.like and ops.state_of(user) is node):
            held = sharded if like in graph.outputs[1] else placed(node).layout
            attach(like, Placed(held, (held, placed(node).layout)))
    return graph


@functools.lru_cache(maxsize=256)
def _even_cut(shape: Shape, layout: Layout, ranks: int, turn: int) -> tuple[int, Owners]:
    """How to split each shard of `layout` evenly: along dim 0, which needs no copy, unless that is uneven."""
    local = local_shape(shape, layout, [0] * len(layout))
    imbalance = [max(_TOLERATED_IMBALANCE, -(-size // ranks) * ranks / max(1, size)) for size in local]
    dim = imbalance.index(min(imbalance))
    cuts = [cut.owners for cut in layout if isinstance(cut, Cut) and cut.dim == dim]
    edges = sorted({0, shape[dim], *(start for owners in cuts for _, start, _ in owners.spans())})
    pieces = [(tuple(o.window(a, b).runs[0][0] for o in cuts), b - a) for a, b in itertools.pairwise(edges)]
    totals, used = Counter[tuple[int, ...]](), Counter[tuple[int, ...]]()
    for holder, length in pieces:
        totals[holder] += length
    sections = []
    for holder, length in pieces:
        # What does not divide goes to other ranks for each parameter, so that it evens out over the model.
        share, extra = divmod(totals[holder], ranks)
        dealt = Owners.of((rank, share + ((rank - turn) % ranks < extra)) for rank in range(ranks))
        sections.append(dealt.window(used[holder], used[holder] + length))
        used[holder] += length
    return dim, Owners.join(sections)


@functools.lru_cache(maxsize=256)
def _by_axis(owners: Owners, *counts: int) -> list[Owners]:
    """A cut among the ranks of nested axes, as one cut for each axis."""
    strides = [math.prod(counts[at + 1 :]) for at in range(len(counts))]
    return [
        Owners.of(((owner // stride % count, length) for owner, length in owners.runs), owners.repeat)
        for stride, count in zip(strides, counts)
    ]
