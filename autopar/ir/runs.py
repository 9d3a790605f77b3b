"""Cuts a rank's graph into runs of pure compute. Inductor compiles each, and the cost model fuses within each."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir.emitted import emitted
from autopar.ir.kernels import own
from autopar.ir.layers import layer_of
from autopar.ir.records import origin_of, type_of, val_of
from autopar.ir.traits import is_view
from autopar.layout.sizes import example
from autopar.layout.substitution import sizes_in
from autopar.rank import collectives, loop
from autopar.rank.shards import take

aten = torch.ops.aten

_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward}
_PRODUCTS |= {own.attention, own.attention_backward}
_OWN = {take, own.random_bits.default, own.attention.default, own.attention_backward.default}
_CHECK_TARGETS = {aten.multi_margin_loss, aten.multilabel_margin_loss_forward, aten.binary_cross_entropy}
_DIVISIONS = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}
RANGE_CHECKED = {aten.embedding.default, aten.gather.default, own.lookup.default, own.pick.default}
RANGE_CHECKED |= {aten.nll_loss_forward.default, aten.nll_loss2d_forward.default}
"""`runtime/inductor/indices.py` has a form of each that still refuses a bad index."""

_SHORTEST_LAYER = 8
"""Fewer ops than this join the next layer's run, as a residual sum does its norm."""
_MOST_HELD_BYTES = 32 * 2**20
"""How much the writes at the end of a run may keep alive, where no layer ends it."""

_SMALL_BYTES = 2**17


class GraphSegment(NamedTuple):
    """A part of the graph, in an order in which it can run."""

    before: list[fx.Node]
    """Calls that stay as they are, and need nothing of the run."""
    run: dict[fx.Node, None]
    writes: list[fx.Node]


def segments(graph: fx.Graph) -> Iterator[GraphSegment]:
    """Each node is in one of them.

    A run ends where a call communicates, writes state or needs one of its values; and with each layer and phase, so
    that repeated layers give equal runs. It copies gradients into their buckets itself. Other writes into a bucket or
    a total wait for its end. Routed rows have runs of their own, as only a call knows their number.
    """
    segment, place, held_bytes, places = GraphSegment([], {}, []), ("", ""), 0, places_of(graph)
    for node in graph.nodes:
        if is_item(node):
            continue
        run = segment.run
        if is_compute(node):
            here = place if is_alias(node) else places[node]
            is_new = here[0] != place[0] or (here != place and sum(not is_alias(n) for n in run) >= _SHORTEST_LAYER)
            other_rows = bool(run) and emitted(node).routed != emitted(next(iter(run))).routed
            if (is_new and place[0]) or other_rows or (held_bytes > _MOST_HELD_BYTES and not here[1]):
                yield segment
                segment, held_bytes = GraphSegment([], {}, []), 0
            segment.run.update(dict.fromkeys(with_items(node)))
            place = here
        elif run and can_wait(node):
            if node.target is aten.copy_.default and node.args[1] in run:
                run[node] = None
            else:
                segment.writes.append(node)
            held_bytes += sum(example(type_of(value).nbytes) for value in _terms(node))
        else:
            goes_first = is_pure(node) or _gathers_ahead(node, run)
            if not goes_first or any(value in run for value in node.all_input_nodes):
                yield segment
                segment, held_bytes, place = GraphSegment([], {}, []), 0, ("", "")
            segment.before.extend(with_items(node))
    yield segment


def _gathers_ahead(node: fx.Node, run: Iterable[fx.Node]) -> bool:
    """Whether a gather of weights may be started or awaited before the ops so far, so that it splits no norm in two.

    Only a product is worth overlapping, and not even that with the wait for a small message.
    """
    start = node.all_input_nodes[0] if node.target is collectives.wait else node
    if start.target is not collectives.all_gather_many or any(origin_of(n).phase == "update" for n in (start, node)):
        return False
    is_small = start is not node and sum(example(type_of(value).nbytes) for value in node.users) < _SMALL_BYTES
    return is_small or not any(map(is_product, run))


def _terms(write: fx.Node) -> list[fx.Node]:
    values = (value for value in write.all_input_nodes if value.target is not collectives.slot)
    return [value for value in values if isinstance(val_of(value), Tensor)]


def with_items(node: fx.Node) -> list[fx.Node]:
    """A call with several results is one statement."""
    return [node, *(item for user in node.users if is_item(user) for item in with_items(user))]


def places_of(graph: fx.Graph) -> dict[fx.Node, tuple[str, str]]:
    """The phase, and the layer: "model.layers.3" for "model.layers.3.mlp.up". A cheap op's copy goes with its user."""
    found, place = {}, ("", "")
    for node in reversed(graph.nodes):
        if is_compute(node) and not is_alias(node):
            origin = origin_of(node)
            follows = origin.again and not origin.region
            if not (follows and origin.phase == place[0] and any(user in found for user in _readers(node))):
                place = origin.phase, layer_of(origin.module)
            found[node] = place
    return found


def _readers(value: fx.Node) -> Iterator[fx.Node]:
    for user in value.users:
        yield from _readers(user) if is_item(user) or is_alias(user) else [user]


def is_compute(node: fx.Node) -> bool:
    if node.op != "call_function" or not is_pure(node) or not _can_trace(node) or emitted(node).routed == "some":
        return False
    operands, results = [val_of(value) for value in node.all_input_nodes], used_results(node)
    # Inductor writes no code for complex numbers.
    return bool(results) and all(isinstance(val, Tensor) and not val.is_complex() for val in [*operands, *results])


def _can_trace(node: fx.Node) -> bool:
    """A custom op stays outside: Inductor trusts the strides of its fake kernel, and nothing else here does."""
    op: Any = node.target
    if any(isinstance(size.example, float) for size in sizes_in((node.args, node.kwargs))):
        return False  # Tracing `n ** -0.5` would fix `n`.
    if op in _OWN or op in RANGE_CHECKED:
        return True
    return isinstance(op, torch_private.OpOverload) and op.namespace == "aten" and not _checks_values(node)


def _checks_values(node: fx.Node) -> bool:
    """Whether a bad batch must raise here, as it would not in Inductor's code.

    This also keeps an embedding's gradient from atomic sums, whose order would differ between replicas.
    """
    op: Any = node.target
    if op.overloadpacket in _DIVISIONS:
        return isinstance(node.args[1], fx.Node) and not type_of(node).is_floating_point()
    given = zip(torch_private.arguments(op), torch_private.flat_arguments(op, node.args, dict(node.kwargs)))
    indexes = any(each.name in ("index", "indices") and isinstance(value, fx.Node | list) for each, value in given)
    return indexes or op.overloadpacket in _CHECK_TARGETS


def is_pure(node: fx.Node) -> bool:
    if node.op in ("placeholder", "get_attr") or node.target in (take, collectives.slot):
        return True
    schema = torch_private.schema(node.target)
    return schema is not None and not schema.is_mutable and bool(node.users)


def can_wait(node: fx.Node) -> bool:
    """Whether the node fills a slot or a total, which only a later collective or loop helper reads."""
    target = destination(node)
    fills_a_slot = isinstance(target, fx.Node) and target.target is collectives.slot
    return not node.users and (fills_a_slot or node.target in (loop.accumulate, loop.accumulate_product, loop.collect))


def destination(node: fx.Node) -> Any:
    """The value that an op overwrites, if any."""
    return node.args[0] if node.target is torch.ops.aten.copy_.default else node.kwargs.get("out")


def is_alias(node: fx.Node) -> bool:
    return is_alias(node.all_input_nodes[0]) if is_item(node) else is_view(node) or node.target is take


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def used_results(node: fx.Node) -> list[Any]:
    """The types of the results that are used."""
    val = val_of(node)
    if isinstance(val, list):
        return [val_of(user) if is_item(user) else None for user in node.users]
    return [val]


def is_product(node: fx.Node) -> bool:
    """Inductor calls torch's kernel for it."""
    return getattr(node.target, "overloadpacket", None) in _PRODUCTS
