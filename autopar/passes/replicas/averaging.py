"""Lets a replica's step average its weights with its peers'."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.records import LOSS_SCALE, NO_VALUE, ONCE, Placed, input_of, origin_of, placed, timing_of, val_of


def add_averaging(graph: ShardedGraph) -> ShardedGraph:
    """Add the exchange of the trained weights.

    Expects the scheduled step of one replica, in which nothing is cut on the data axis. Afterwards a full-precision
    exchange starts before all else and is awaited just before the update reads a weight. In 8 bits it follows the
    update.
    """
    sync = graph.strategy.sync
    if sync is None or graph.replicas == 1 or graph.update is None:
        return graph
    (update,) = graph.calls(ops.update)
    buckets, origin, timing = _buckets(graph, graph.update.trained), origin_of(update), timing_of(update)
    if update.args[3] is not None and any(input_of(node) == LOSS_SCALE for node in graph.placeholders):
        with graph.fx.inserting_before(update):
            norm: fx.Node = update.args[3]
            shared = graph.add(ops.overflow, (norm,), val_of(norm), origin, timing, Placed.alike(placed(norm).layout))
        update.update_arg(3, shared)
    if buckets and sync.precision == "uint8":
        with graph.fx.inserting_before(graph.output):
            graph.add(ops.gossip, (buckets,), None, origin, timing, NO_VALUE)
    elif buckets:
        with graph.fx.inserting_after(graph.placeholders[-1]):
            started = graph.add(ops.start_averaging, (buckets,), None, replace(origin, phase="forward"), ONCE, NO_VALUE)
        with graph.fx.inserting_before(min([update, *graph.calls(ops.averaged)])):
            graph.add(ops.finish_averaging, (started,), None, origin, timing, NO_VALUE)
    return graph


def _buckets(graph: ShardedGraph, names: Collection[str]) -> list[list[fx.Node]]:
    """Filled by whole sizes, in the model's order. A bucket is quantised as one, so this must not follow the mesh."""
    buckets: list[list[fx.Node]] = []
    filling: dict[torch.dtype, tuple[list[fx.Node], int]] = {}
    for node in graph.placeholders:
        if input_of(node).role == "state" and input_of(node).name in names:
            val = val_of(node)
            members, used = filling.get(val.dtype, ([], 0))
            if not members or used + val.nbytes > graph.strategy.bucket_bytes:
                buckets.append(members := [])
                used = 0
            members.append(node)
            filling[val.dtype] = members, used + val.nbytes
    return buckets
