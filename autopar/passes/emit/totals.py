"""The emitters of the ops that reach from one trip of a loop to the next."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from autopar.ir import onednn, ops
from autopar.ir.emitted import Emitted
from autopar.ir.nodes import operands
from autopar.ir.records import amend, carried_on, placed, timing_of, type_of
from autopar.layout import Cut, Partial
from autopar.passes.emit.emitter import Emitter, emits
from autopar.passes.emit.messages import pack_of_total, slot_of
from autopar.rank import loop

aten = torch.ops.aten


def _place(step: Emitter, node: fx.Node) -> tuple[fx.Node, str]:
    """The totals of the loop that an op is in, and its name there."""
    return step.totals[timing_of(node).loop], step.labels[node]


@emits(ops.accumulate)
def _accumulate(step: Emitter, node: fx.Node, term: fx.Node, *_: Any) -> fx.Node:
    axis = carried_on(node)
    place, in_time = _place(step, node), placed(node).layout[axis]
    if isinstance(in_time, Cut):
        return step.call(node, loop.collect, (*place, term, step.trip), None)
    if in_time is None:
        return step.call(node, loop.carry, (*place, term), None)
    pack = pack_of_total(step, next(iter(node.users)))
    options: Any = {"out": slot_of(step, pack)} if pack else {} if in_time.op == "sum" else {"op": in_time.op}
    if in_time.op == "sum" and _is_plain_product(step, term, operands(node)[0]):
        made = step.call(node, loop.accumulate_product, (*place, *term.args), None)
        step.out.erase_node(term)
    else:
        made = step.call(node, loop.accumulate, (*place, term), None)
    made.kwargs = options
    return made


def _is_plain_product(step: Emitter, made: fx.Node, term: fx.Node) -> bool:
    """Whether only its total needs this term, and the kernel that adds in place is the best there is for it."""
    while term.target is ops.part and len(term.users) == 1:
        term = operands(term)[0]
    is_alone = term.target is made.target is aten.mm.default and len(term.users) == 1 and not made.users
    # A block has so few rows that oneDNN gains less than it costs to write a term and add it.
    is_block = step.loop is not None and step.loop.axis > step.graph.time_axis
    return is_alone and type_of(made).itemsize >= 4 and (is_block or not onednn.is_faster(made, step.graph.device))


@emits(ops.total)
def _total(step: Emitter, node: fx.Node, _: Any) -> fx.Node:
    (running,), axis = operands(node), carried_on(node)
    place, in_time = _place(step, running), placed(running).layout[axis]
    if isinstance(in_time, Cut):
        owners = step.position.owners(in_time, placed(node).layout)
        return step.call(node, loop.collected, (*place, in_time.dim, owners), step.type(node))
    made = step.call(node, loop.total, (*place, type_of(node).dtype), step.type(node))
    amend(made, Emitted, owns_memory=isinstance(in_time, Partial) and not pack_of_total(step, node))
    return made


@emits(ops.previous)
def _previous(step: Emitter, node: fx.Node, first: fx.Node) -> fx.Node:
    return step.call(node, loop.carried, (*_place(step, node), first), step.type(node))


@emits(ops.rekey)
def _rekey(step: Emitter, node: fx.Node, key: fx.Node) -> fx.Node:
    return step.call(node, aten.add.Tensor, (key, step.trip), step.type(node))
