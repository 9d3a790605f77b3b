"""What kind of call a node of a rank's graph is, to the cut into runs."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir.layers import layer_of
from autopar.ir.records import origin_of, val_of
from autopar.ir.traits import is_view
from autopar.rank import collectives, loop
from autopar.rank.shards import take
from autopar.runtime.inductor.backend import can_trace

aten = torch.ops.aten

_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward}
_PRODUCTS |= {torch.ops.autopar.attention, torch.ops.autopar.attention_backward}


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
    if node.op != "call_function" or not is_pure(node) or not can_trace(node):
        return False
    operands, results = [val_of(value) for value in node.all_input_nodes], used_results(node)
    # Inductor writes no code for complex numbers.
    return bool(results) and all(isinstance(val, Tensor) and not val.is_complex() for val in [*operands, *results])


def is_pure(node: fx.Node) -> bool:
    if node.op in ("placeholder", "get_attr") or node.target in (take, collectives.slot):
        return True
    schema = torch_private.schema(node.target)
    return schema is not None and not schema.is_mutable and bool(node.users)


def can_wait(node: fx.Node) -> bool:
    """Whether the node fills a slot or a total, which only a later collective or loop helper reads."""
    target: Any = node.args[0] if node.target is aten.copy_.default else node.kwargs.get("out")
    fills_a_slot = isinstance(target, fx.Node) and target.target is collectives.slot
    return not node.users and (fills_a_slot or node.target in (loop.accumulate, loop.accumulate_product, loop.collect))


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
