"""What kind of op something is. Passes ask this one table, and name no op but those that they rewrite."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from autopar import torch_private
from autopar.ir import ops
from autopar.ir.kernels import own
from autopar.ir.records import Resharded, find, origin_of, resharded
from autopar.rank import averaging, collectives, loop, ring, routing

aten = torch.ops.aten


class Traits(NamedTuple):
    view: bool = False
    """Its results may share memory with its first operand."""
    pointwise: bool = False
    cast: bool = False
    random: bool = False
    """It draws from torch's generator."""
    cheap: bool = False
    """It takes about as long as reading and writing its tensors, so backward may repeat it."""
    impure: bool = False
    """Two equal calls must stay two. A custom op may count its calls, or draw numbers of its own."""
    own: bool = False
    """It is one of `ir/ops.py`, which exist only while compiling."""
    aliases: bool = False
    """An op of our own whose result is its first operand's memory."""
    borrows: bool = False
    """Its result is memory that something else goes on using."""
    single: bool = False
    """It must not be copied to other stages."""
    effect: bool = False
    """It changes state or sees it changed, and so must follow every read of the old value."""
    sink: bool = False
    """It ends the step for its operands, which may have any layout but a partial one."""
    any_layout: bool = False
    """It takes its operands in whatever layout they have."""
    any_stage: bool = False
    """It takes only those operands that its rank happens to have."""
    light: bool = False
    """An op of our own that is too little work to hide a collective behind."""
    hidden: bool = False
    """A reader is shown its operand in its place."""


_TABLE: dict[Any, Traits] = {
    operator.getitem: Traits(any_layout=True, light=True),
    collectives.sum_of_squares: Traits(any_stage=True, light=True),
    ops.mark: Traits(aliases=True, impure=True, light=True, hidden=True),
    ops.like: Traits(aliases=True, impure=True, single=True, light=True, hidden=True),
    ops.write: Traits(sink=True, effect=True, impure=True),
    ops.update: Traits(sink=True, effect=True, any_stage=True),
    ops.updated: Traits(effect=True, light=True, hidden=True),
    ops.reshard: Traits(light=True),
    ops.wait: Traits(any_layout=True, hidden=True),
    ops.pack: Traits(hidden=True),
    ops.unpack: Traits(any_layout=True, hidden=True),
    ops.either: Traits(borrows=True, hidden=True),
    ops.loop: Traits(hidden=True),
    ops.accumulate: Traits(single=True, light=True, hidden=True),
    ops.total: Traits(light=True, hidden=True),
    ops.transfer: Traits(aliases=True, any_stage=True),
    ops.send: Traits(any_stage=True, light=True),
    ops.part: Traits(aliases=True, hidden=True),
    ops.share: Traits(light=True),
    ops.scale: Traits(light=True),
    ops.recipe: Traits(hidden=True),
    ops.pause: Traits(hidden=True),
    ops.previous: Traits(borrows=True, single=True, hidden=True),
    ops.carry: Traits(hidden=True),
    ops.start_averaging: Traits(any_layout=True, any_stage=True),
    ops.finish_averaging: Traits(any_layout=True),
    ops.averaged: Traits(effect=True, hidden=True),
    ops.gossip: Traits(any_layout=True, any_stage=True),
}

CALLS_WITH_EFFECTS: list[Any] = [
    *(collectives.all_reduce, collectives.all_gather, collectives.reduce_scatter, collectives.all_to_all),
    *(collectives.all_gather_many, collectives.reduce_scatter_many, collectives.broadcast),
    *(collectives.send, collectives.recv, collectives.wait, collectives.optimizer_step, collectives.pause),
    *(*ring.RINGS, routing.route, routing.dispatch, routing.combine),
    *(loop.drain, loop.accumulate, loop.accumulate_product, loop.total, loop.collect, loop.collected, loop.carry),
    *(averaging.fill_bucket, averaging.take_average, averaging.average_on_host, averaging.average_with_all),
    *(averaging.average_with_one, averaging.share_on_host, averaging.to_difference, averaging.find_ranges),
    *(averaging.send_round_ring, averaging.add_differences, averaging.overflow_together),
]
"""The calls in a rank's program that stay even if nothing reads their results."""
for _call in CALLS_WITH_EFFECTS:
    fx.node.has_side_effect(_call)

_CHEAP = {aten._to_copy, aten.cat, aten.stack, aten.constant_pad_nd, aten.repeat, aten.flip, aten.tril, aten.triu}
_CHEAP |= {aten.sum, aten.mean, aten.amax, aten.amin, aten.var, aten.var_mean, aten._softmax, aten._log_softmax}
_CHEAP |= {aten.native_layer_norm, aten.native_group_norm, aten.native_batch_norm, aten._fused_rms_norm}
_CHEAP |= {aten.glu, aten.embedding, own.random_bits}


@functools.cache
def op_traits(op: Any) -> Traits:
    """Torch's ops say most of this themselves, by their tags and schemas."""
    if not isinstance(op, torch_private.OpOverload):
        return _TABLE.get(op, Traits())._replace(own=getattr(op, "__module__", None) == ops.__name__)
    pointwise = torch.Tag.pointwise in op.tags
    return Traits(
        view=op.is_view,
        pointwise=pointwise,
        cast=op is aten._to_copy.default,
        random=torch.Tag.nondeterministic_seeded in op.tags,
        cheap=pointwise or op.overloadpacket in _CHEAP,
        impure=op.namespace not in ("aten", "prims", "autopar"),
    )


@functools.cache
def in_place_twin(op: Any) -> Any:
    """The op that computes what a pointwise one does, from the same arguments, but over the first. Or None."""
    kind = op_traits(op)
    if not kind.pointwise or kind.random or op.namespace != "aten":
        return None
    packet = getattr(aten, f"{op.overloadpacket.__name__}_", None)
    twins = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((twin for twin in twins if _signature(twin) == _signature(op)), None)


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in torch_private.arguments(op)]


_PLAIN, _OUTPUT = Traits(), Traits(sink=True, any_stage=True)


def traits(node: fx.Node) -> Traits:
    if node.op == "call_function":
        return op_traits(node.target)
    return _OUTPUT if node.op == "output" else _PLAIN


def is_view(node: fx.Node) -> bool:
    return traits(node).view


def view_source(value: fx.Node) -> fx.Node:
    """The value that this one is a view of, or itself."""
    while is_view(value):
        value = value.all_input_nodes[0]
    return value


def is_collective(node: fx.Node) -> bool:
    return (record := find(node, Resharded)) is not None and record.step.kind != "slice"


def is_slice(node: fx.Node) -> bool:
    return node.target is ops.reshard and resharded(node).step.kind == "slice"


def is_gather(node: fx.Node) -> bool:
    return node.target is ops.reshard and resharded(node).step.kind == "all_gather"


def is_reduction(node: fx.Node) -> bool:
    return node.target is ops.reshard and resharded(node).step.kind in ("all_reduce", "reduce_scatter")


def only_rearranges(node: fx.Node) -> bool:
    """Whether the node is its one operand in another shape, layout or dtype."""
    if node.target is ops.mark:  # The optimizer changes its copy in place, so it must stay one value.
        return origin_of(node).phase != "update"
    return is_view(node) or traits(node).cast or node.target in (ops.reshard, operator.getitem)
