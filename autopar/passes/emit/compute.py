"""The emitters of the ops that a rank runs alone."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir import ops
from autopar.ir.emitted import Probed
from autopar.ir.nodes import operands, result_types
from autopar.ir.records import (
    Completed,
    attach,
    completed,
    find,
    origin_of,
    placed,
    set_val,
    timing_of,
    type_of,
    val_of,
)
from autopar.ir.traits import is_view
from autopar.layout import DATA_AXIS, Layout
from autopar.layout.layout import is_routed
from autopar.layout.sizes import example
from autopar.passes.emit.emitter import Emitter, emits
from autopar.passes.emit.position import Shard
from autopar.rank import collectives, routing
from autopar.rank.recipe import Recipe
from autopar.rules.facts import facts_of

aten = torch.ops.aten


@emits("call_function")
def compute(step: Emitter, node: fx.Node, *args: Any) -> Any:
    """An op of torch's, on the rank's shards."""
    kwargs: Any = node.kwargs and fx.map_arg(node.kwargs, step.values.__getitem__)
    if not find(node, Completed):
        made = step.call(node, node.target, args, step.type(node))
        made.kwargs = kwargs
        return made
    facts, single = facts_of(node), isinstance(val_of(node), Tensor)
    layouts, types, is_empty, resized = local_call(step, node)
    if is_empty:  # Some kernels crash on an empty shard, and none has work to do there.
        filled = [None if val is None else step.neutral(node, val, each) for val, each in zip(types, layouts)]
        for full, layout in zip(filled, layouts):
            if full and is_routed(layout) and example(type_of(full).shape[0]):
                with step.out.inserting_before(full):
                    full.update_arg(0, [_rows(step, node), *type_of(full).shape[1:]])
        return filled[0] if single else filled
    if resized and is_routed(layouts[0]):
        resized = {name: _with_rows(step, node, value, types[0]) for name, value in resized.items()}
    if resized:
        args, kwargs = _with_arguments(node.target, args, kwargs, resized)
    if facts.fallback or facts.rule.contiguous:
        dense = lambda value: step.call(node, aten.contiguous.default, (value,), val_of(value))  # noqa: E731
        args, kwargs = fx.map_arg((args, kwargs), dense)
    made = step.call(node, node.target, args, types[0] if single else [*types] or None)
    if kwargs:
        made.kwargs = kwargs
    probed = find(node, Probed)
    return attach(made, probed) if probed else made


def _with_rows(step: Emitter, node: fx.Node, argument: Any, val: Any) -> Any:
    """A shape whose rows are routed takes their number from an operand."""
    if argument != list(val.shape):
        return argument
    return [-1 if is_view(node) and val.numel() else _rows(step, node), *argument[1:]]


def _rows(step: Emitter, node: fx.Node) -> fx.Node:
    values = operands(node)
    routed = next((value for value in values if is_routed(placed(value).layout)), values[-1])  # Or else the routing.
    made = step.out.create_node("call_function", routing.rows_of, (step.values[routed],), name="rows")
    return attach(set_val(made, None), origin_of(node))


class _LocalCall(NamedTuple):
    """What an op's facts and choices come to on one rank. Repeated layers share it."""

    layouts: list[Layout]
    types: list[Tensor | None]
    is_empty: bool
    resized: dict[str, Any]


def local_call(step: Emitter, node: fx.Node) -> _LocalCall:
    if (key := (facts_of(node), completed(node).choices, *map(id, result_types(node)))) not in step.local_calls:
        step.local_calls[key] = _local_call(step, node)
    return step.local_calls[key]


def _local_call(step: Emitter, node: fx.Node) -> _LocalCall:
    facts, choices = facts_of(node), completed(node).choices
    layouts = list(zip(*(facts.placements(choice)[1] for choice in choices)))
    types = [None if val is None else step.local(val, each) for val, each in zip(result_types(node), layouts)]
    shard = Shard(facts, choices, step.position, list(getattr(types[0], "shape", ())) if types else [])
    is_empty = shard.is_empty()
    return _LocalCall(layouts, types, is_empty, facts.rule.resize(shard) if facts.rule.resize and not is_empty else {})


def _with_arguments(op: Any, args: Any, kwargs: Any, changed: dict[str, Any]) -> tuple[Any, Any]:
    formal, values = torch_private.arguments(op), torch_private.flat_arguments(op, args, kwargs)
    count = max([len(args), *(i + 1 for i, a in enumerate(formal) if a.name in changed and not a.kwarg_only)])
    named = {argument.name: changed[argument.name] for argument in formal[count:] if argument.name in changed}
    return [changed.get(argument.name, value) for argument, value in zip(formal[:count], values)], {**kwargs, **named}


@emits("get_attr")
def _constant(step: Emitter, node: fx.Node) -> fx.Node:
    return step.node(node, "get_attr", node.target, (), step.type(node))


@emits("output")
def _output(step: Emitter, node: fx.Node, outputs: Any) -> fx.Node:
    """A rank has an empty shard of what another stage keeps, and None for what it has handed over at a pause."""
    graph = step.graph

    def returned(own: fx.Node | None, shared: fx.Node) -> fx.Node | None:
        if graph.pauses and timing_of(shared).part != "after":
            return None
        return own or step.neutral(shared, step.local(type_of(shared), graph.stored(shared)))

    return step.out.output(tuple(list(map(returned, *each)) for each in zip(outputs, graph.outputs)))


@emits(ops.pause)
def _pause(step: Emitter, node: fx.Node) -> fx.Node:
    results, _, written = fx.map_arg(step.graph.outputs, step.values.get)
    incoming = step.graph.inputs("incoming")
    made = step.call(node, collectives.pause, (results, written), [step.type(each) for each in incoming])
    for index, each in enumerate(incoming):
        step.values[each] = step.call(each, operator.getitem, (made, index), step.type(each))
    return made


@emits(ops.share)
def _share(step: Emitter, node: fx.Node, value: fx.Node, ranks: int) -> fx.Node:
    if ranks:
        return step.call(node, aten.mul.Tensor, (value, 1 / ranks), step.type(node))
    is_first = step.position.coordinates[step.graph.mesh.names.index(DATA_AXIS)] == 0
    return (
        step.call(node, aten.clone.default, (value,), step.type(node))
        if is_first
        else step.neutral(node, step.type(node))
    )


@emits(ops.scale)
def _scale(step: Emitter, node: fx.Node, value: fx.Node, factor: fx.Node) -> fx.Node:
    return step.call(node, aten.mul.Tensor, (value, factor), step.type(node))


@emits(ops.recipe)
def _recipe(step: Emitter, node: fx.Node, value: Any) -> fx.Node:
    """Takes the calls that have been written for the value back. Those for an empty shard start with `full`."""
    chain, val = [value], step.type(node)
    while chain[-1].target not in (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.full.default):
        chain.append(chain[-1].args[0])
    calls = [(each.target, each.args[each is not chain[-1] :], [*each.kwargs.items()]) for each in reversed(chain)]
    made = step.call(node, Recipe, (calls, list(val.shape), val.dtype), val)
    for each in chain:
        step.out.erase_node(each)
    return made


@emits(ops.mark, ops.like, ops.updated, ops.averaged, ops.transfer, ops.part)
def _same(step: Emitter, node: fx.Node, value: Any, *_: Any) -> Any:
    return value


@emits(ops.either)
def _either(step: Emitter, node: fx.Node, again: Any, kept: Any) -> Any:
    return kept if step.keeps else again


@emits(operator.getitem, ops.unpack)
def _item(step: Emitter, node: fx.Node, values: Any, index: int) -> Any:
    if isinstance(values, list):
        return values[index]
    return step.call(node, operator.getitem, (values, index), step.type(node))


@emits(ops.write)
def _write(step: Emitter, node: fx.Node, state: fx.Node, value: fx.Node) -> fx.Node:
    return step.call(node, aten.copy_.default, (state, value), val_of(state))


@emits(collectives.sum_of_squares)
def _sum_of_squares(step: Emitter, node: fx.Node, gradients: Any, dtype: torch.dtype) -> fx.Node:
    own, val = [*filter(None, gradients)], step.type(node)
    return step.call(node, node.target, (own, dtype), val) if own else step.neutral(node, val)


@emits(ops.update)
def _update(step: Emitter, node: fx.Node, names: Any, params: Any, grads: Any, norm: fx.Node | None) -> fx.Node:
    updates = {name: (param, grad) for name, param, grad in zip(names, params, grads) if grad}
    return step.call(node, collectives.optimizer_step, (step.optimizer, updates, *filter(None, [norm])), None)


@emits(ops.probe)
def _probe(step: Emitter, node: fx.Node, *args: Any) -> fx.Node:
    return step.call(node, ops.probe, args, None)
