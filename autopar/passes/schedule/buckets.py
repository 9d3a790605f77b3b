"""Fuses many small collectives into a few large ones."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.instances import depends_on_rows
from autopar.ir.nodes import ancestors, operands, shape_of, shard_bytes
from autopar.ir.reasons import GatherBucket, Reason, SumBucket
from autopar.ir.records import Placed, Resharded, origin_of, placed, resharded, timing_of, turn_of, type_of
from autopar.ir.traits import is_slice, traits
from autopar.ir.types import VaryingType
from autopar.layout import GroupCut, Partial


def fuse_buckets(graph: ShardedGraph) -> dict[fx.Node, fx.Node]:
    """Fuse gradients' reductions, the gathers of updated parameters, and stage 3's gathers, which start early.

    Returns the buckets that must be awaited before another node, so that only a few hold memory at a time.
    """
    _prefetch(graph)
    # A bucket's memory is laid out once, for all microbatches.
    waves = _put_off(graph, {node for node in _can_wait(graph) if not depends_on_rows(graph, node)})
    by_kind = defaultdict(list)
    for members in _filled(graph, sorted(waves), waves.__getitem__):
        bucket = _fuse(graph, members, members[-1])
        by_kind[resharded(bucket).step.kind, waves[members[0]], timing_of(bucket)].append(bucket)
    # In a pipeline, stage 1's buckets have the bubble to run in. Totals are whole anyway.
    is_frugal = graph.strategy.zero > (graph.pipeline_size * graph.microbatches > 1)
    frugal = ("all_gather", "reduce_scatter") if is_frugal else ("all_gather",)
    deadlines: dict[fx.Node, fx.Node] = {}
    for (kind, *_), buckets in by_kind.items():
        ordered = sorted(buckets) if kind in frugal and not timing_of(buckets[0]).last else []
        # Stage 1 leaves more time to overlap. But with all in flight, shards would come on top of whole gradients.
        lag = max(2, len(ordered) // 3) if kind == "reduce_scatter" and graph.strategy.zero == 1 else 1
        deadlines.update(
            (earlier, later.next if kind == "all_gather" else later) for earlier, later in zip(ordered, ordered[lag:])
        )
    _hurry_across(graph, deadlines)
    return deadlines


def _prefetch(graph: ShardedGraph) -> None:
    gathers = [
        node for node in graph.fx.nodes if turn_of(node) is not None and resharded(node).step.kind == "all_gather"
    ]
    by_occasion = defaultdict(list)
    for members in _filled(graph, gathers, lambda node: resharded(node).turn):
        by_occasion[timing_of(members[0])].append(members)
    for buckets in by_occasion.values():
        tails: list[fx.Node] = []
        for members, cover in zip(buckets, _covers(buckets)):
            bucket = _fuse(graph, members, min(tails[cover].next, members[0]) if tails else members[0])
            tails[cover : cover + 1] = [bucket] if tails else []
            tails.append(min(bucket.users))  # The bucket's wait goes before the first of its values.


def _covers(buckets: Sequence[Sequence[fx.Node]]) -> list[int]:
    """For each gather, the earlier one at whose wait it starts. They start in the order of their use.

    Weights take time to use by their size. So a norm's cannot hide the gather of a matrix, which starts where weights
    of half its size are still to be used. Only backward's first starts in forward, whose end needs the most memory.
    """
    sizes, covers = [sum(map(_size, members)) for members in buckets], []
    phases = [origin_of(members[0]).phase for members in buckets]
    for index, size in enumerate(sizes):
        cover, ahead = index, 0
        while cover and (cover == index or (2 * ahead < size and phases[cover - 1] == phases[index])):
            cover -= 1
            ahead += sizes[cover]
        covers.append(cover)
    return list(itertools.accumulate(reversed(covers), min))[::-1]


def _hurry_across(graph: ShardedGraph, deadlines: dict[fx.Node, fx.Node]) -> None:
    """Start each sum across ZeRO's groups once its shards have been scattered, so that it runs beside backward too."""
    for bucket in graph.calls(ops.bucket):
        if resharded(bucket).step.kind != "all_reduce" or not resharded(bucket).step.subaxis(graph.mesh):
            continue
        for pack in operands(bucket):
            chain = [pack]
            while chain[-1].target in (ops.pack, ops.total, ops.accumulate, ops.unpack):
                chain.append(operands(chain[-1])[0])
            if deadline := deadlines.get(chain.pop()):
                for node in [node for node in reversed(chain) if node > deadline]:
                    deadline.prepend(node)
        max(operands(bucket)).append(bucket)


def near_end(graph: ShardedGraph) -> set[fx.Node]:
    """The values that only cheap ops separate from the end of the step."""
    found, passing = set[fx.Node](), set[fx.Node]()
    for node in reversed(graph.fx.nodes):
        is_sink = traits(node).sink
        if is_sink or passing.issuperset(node.users):
            found.add(node)
            if is_sink or _is_cheap(node):
                passing.add(node)
    return found


def _can_wait(graph: ShardedGraph) -> set[fx.Node]:
    """The collectives of gradients, state and scalars that are near the end."""
    at_end, for_state = near_end(graph), set[fx.Node]()
    for node in reversed(graph.fx.nodes):
        if node.target is ops.like or not for_state.isdisjoint(node.users):
            for_state.add(node)
    found, shared = set(), ancestors(graph.calls(ops.share))
    for node in (node for node in at_end if node.target is ops.reshard and (node in for_state or not shape_of(node))):
        step = resharded(node).step
        if timing_of(node).repeats and step.kind != "reduce_scatter":  # Microbatches cannot share a slot.
            continue
        if any(step.before[graph.time_axis + 1 :]):  # Nor can the trips of an inner loop.
            continue
        if isinstance(type_of(node), VaryingType):  # A bucket is allocated once.
            continue
        # Data ranks must fill the same buckets, and whether a table's gradient is gathered first depends on the length.
        if step.kind == "all_gather" and node in shared:
            continue
        old = step.before[step.axes[0]]
        if step.kind == "all_gather" or old == Partial() or (isinstance(old, GroupCut) and old.partial):
            found.add(node)
    return found


def _is_cheap(node: fx.Node) -> bool:
    kind = traits(node)
    return kind.light or kind.view or kind.pointwise or kind.cast


def _put_off(graph: ShardedGraph, waiting: set[fx.Node]) -> dict[fx.Node, int]:
    """Move what needs these collectives to the end, in waves of those that can run together. Returns their waves."""
    waves: dict[fx.Node, int] = {}
    latest = 1
    for node in graph.fx.nodes:
        wave = max([0] + [waves[value] + (value in waiting) for value in node.all_input_nodes])
        waves[node] = max(wave, latest) if traits(node).effect or node.op == "output" else wave
        latest = max(latest, waves[node]) if node.target is ops.update or not _after_update(node) else latest
    for node in sorted((node for node in waves if waves[node] and node.op != "output"), key=waves.__getitem__):
        graph.output.prepend(node)
    return {node: waves[node] for node in waiting}


def _after_update(node: fx.Node) -> bool:
    """Storing one updated parameter need not come before gathering the next."""
    return origin_of(node).phase == "update" and (node.target in (ops.like, ops.write) or is_slice(node))


def _filled(graph: ShardedGraph, nodes: Iterable[fx.Node], group: Callable[[fx.Node], Hashable]) -> list[list[fx.Node]]:
    """Runs of collectives of one group, kind, axes and dtype, up to a bucket's size. A larger one stays alone."""
    buckets: list[list[fx.Node]] = []
    filling: dict[Hashable, tuple[list[fx.Node], int]] = {}
    for node in nodes:
        step, size = resharded(node).step, _size(node)
        if size >= graph.strategy.bucket_bytes:
            buckets.append([node])
            continue
        key = (group(node), timing_of(node), step.kind, step.peers(graph.axes), type_of(node).dtype)
        members, used = filling.get(key, ([], 0))
        if not members or used + size > graph.strategy.bucket_bytes:
            buckets.append(members := [])
            used = 0
        members.append(node)
        filling[key] = members, used + size
    return buckets


def _size(node: fx.Node) -> int:
    """The bytes of the larger of a collective's input and its result, on the first rank."""
    step = resharded(node).step
    return shard_bytes(node, step.after if step.kind == "all_gather" else step.before)


def _fuse(graph: ShardedGraph, members: list[fx.Node], before: fx.Node) -> fx.Node:
    """Replace these collectives by one that starts just before a node."""
    steps, last = tuple(resharded(node).step for node in members), members[-1]
    values = [operands(node)[0] for node in members]
    if steps[0].kind == "all_reduce":
        for index, (node, step) in enumerate(zip(members, steps)):
            with graph.fx.inserting_before(node):
                values[index] = graph.add_beside(node, ops.pack, node.args, Placed.alike(step.before))
    stored = _stored_in(members)
    with graph.fx.inserting_before(before):
        bucket = graph.add(
            ops.bucket,
            (values, stored),
            [type_of(node) for node in members],
            replace(origin_of(last), module=_common_module(members)),
            timing_of(last),
            Placed((), (*(step.before for step in steps), *(placed(state).layout for state in stored))),
            Resharded(replace(steps[-1], reason=_reason(members)), steps),
        )
    for index, node in enumerate(members):
        if stored:
            (like,) = node.users
            graph.fx.erase_node(next(iter(like.users)))
            graph.fx.erase_node(like)
        else:
            with graph.fx.inserting_before(min(node.users)):
                records = timing_of(node).awaited(), Placed(placed(node).layout, ())
                value = graph.add_beside(node, ops.unpack, (bucket, index), *records)
            node.replace_all_uses_with(value)
        graph.fx.erase_node(node)
    return bucket


def _common_module(members: list[fx.Node]) -> str:
    levels = zip(*(origin_of(node).module.split(".") for node in members))
    return ".".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))


def _stored_in(members: list[fx.Node]) -> list[fx.Node]:
    """The parameters that these gathers update, if that is all they do. They can then be gathered in place."""
    likes = [user for node in members for user in node.users]
    stores = all(like.target is ops.like and [user.target for user in like.users] == [ops.write] for like in likes)
    updated = all(
        operands(node)[0].target is ops.updated and resharded(node).step.kind == "all_gather" for node in members
    )
    return [ops.state_of(like) for like in likes] if stores and updated and len(likes) == len(members) else []


def _reason(members: list[fx.Node]) -> Reason | None:
    step = resharded(members[0]).step
    if step.kind == "all_gather":
        sources = [operands(node)[0] for node in members]
        return GatherBucket(
            len(members), all(each.op == "placeholder" or each.target is ops.updated for each in sources)
        )
    gradients = sum(origin_of(node).phase == "backward" for node in members)
    return step.reason if len(members) == 1 and not gradients else SumBucket(gradients, len(members) - gradients)
