"""ZeRO, as layouts: the data axis cuts each parameter's gradient and optimizer state, and at stage 3 the parameter."""

from __future__ import annotations

import functools
import itertools
from collections import Counter

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph, copy_node, operands, set_operands, shape_of
from autopar.ir.layers import layer_of
from autopar.ir.records import Placed, Resharded, amend, attach, input_of, origin_of, placed, timing_of
from autopar.ir.traits import is_collective, only_rearranges
from autopar.layout import DATA_AXIS, Cut, GroupCut, Layout, Owners, Shape
from autopar.layout.layout import with_placement
from autopar.passes.memory.narrow import narrow_gathers
from autopar.rank.layouts import local_shape

_TOLERATED_IMBALANCE = 1.005


def shard_state(graph: ShardedGraph) -> ShardedGraph:
    """Cut parameters' gradients over the data axis, and at stage 3 the parameters themselves.

    Expects layouts. Afterwards no op has changed, so `insert_reshards` reduce-scatters a gradient where it would have
    all-reduced it, and gathers a parameter where it is used. With a `zero_group` the cut repeats in each group.
    """
    stage, mesh = graph.strategy.zero, graph.mesh
    graph.strategy.check_mesh(mesh)
    if not stage:
        return graph
    axis = mesh.names.index(DATA_AXIS)
    ranks = graph.strategy.zero_group or mesh.shape[axis]
    if ranks == 1:
        return graph
    turn = 0
    for node in graph.placeholders:
        layout, shape = placed(node).layout, shape_of(node)
        if input_of(node) not in graph.parameters or layout[axis] is not None or not shape:
            continue
        dim, owners = _even_cut(shape, layout, ranks, turn % ranks)
        cut = Cut(dim, owners) if ranks == mesh.shape[axis] else GroupCut(dim, owners, ranks)
        sharded, turn = with_placement(layout, axis, cut), turn + shape[dim]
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


def repeat_gathers(graph: ShardedGraph) -> ShardedGraph:
    """Gather a stage 3 parameter again for each turn of its layer, so that no copy outlives its use.

    Expects reshards. Afterwards each such gather has a `turn`, by which they are later fused and started early.
    One whose weight is only read in fewer bits, as under autocast, moves it in those.
    """
    if graph.strategy.zero < 3:
        return graph
    source = {node: node for node in graph.parameter_nodes}
    copies: dict[fx.Node, dict[fx.Node, fx.Node]] = {}
    last_turn: dict[fx.Node, int] = {}
    made: set[fx.Node] = set()
    turn, layer = 0, None

    def copy_of(value: fx.Node) -> fx.Node:
        if value.op == "placeholder" or value not in source:
            return value
        known = copies[source[value]]
        if value not in known:
            known[value] = copy_node(graph.fx, value, copy_of)
            made.add(known[value])
            attach(known[value], origin_of(node), timing_of(node))
            if is_collective(value) and operands(value)[0].op == "placeholder":
                amend(known[value], Resharded, turn=turn)
        return known[value]

    for node in list(graph.fx.nodes):
        if source.keys().isdisjoint(node.all_input_nodes):
            continue
        values = operands(node)
        derived = [value for value in values if value in source and value.op != "placeholder"]
        if only_rearranges(node) and values[0] in source and (derived or node.target is ops.reshard):
            source[node] = source[values[0]]
            continue
        for param in dict.fromkeys(source[value] for value in derived):
            if layer != (own := (_layer_of(param), origin_of(node).phase)):
                turn, layer = turn + 1, own
            if turn - last_turn.get(param, -2) > 1:
                copies[param] = {}
            last_turn[param] = turn
        if derived:
            with graph.fx.inserting_before(node):
                set_operands(node, [copy_of(value) for value in values])
    graph.remove_unused()
    narrow_gathers(graph, made)
    return graph


def _layer_of(param: fx.Node) -> str:
    """ "model.layers.3" for "model.layers.3.mlp.up.weight", and the owning module for a name with no number."""
    name = input_of(param).name
    owner = name.rpartition(".")[0]
    return layer_of(owner) or owner or name
