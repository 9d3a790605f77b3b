"""From a compiled step to the plain data that the exported driver needs."""

from __future__ import annotations

import gc
import inspect
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, optim

from autopar.errors import PlanError
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import shape_of
from autopar.ir.records import KEY, Input, input_of, type_of
from autopar.layout import Cut
from autopar.layout.layout import whole
from autopar.layout.sizes import Values
from autopar.rank.containers import children_of, dotted
from autopar.rank.standalone.folder import Description, Result, Value
from autopar.rank.update.kinds import is_elementwise, parameters_of
from autopar.rank.update.scaling import Scaling
from autopar.trace.batch import Template
from autopar.trace.traced import Traced, Use

_LITERALS = (type(None), bool, int, float, str, bytes, torch.dtype)


class GeneralStep(NamedTuple):
    graph: ShardedGraph
    template: Template
    seen: Sequence[Values]
    """The sizes of the calls that it has served."""


class Exportable(NamedTuple):
    """A program's latest step."""

    graph: ShardedGraph
    traced: Traced
    use: Use
    arguments: inspect.Signature
    leaves: Sequence[tuple[tuple[Any, ...], Hashable]]
    """The batch's `Tree.signature`."""
    firsts: Sequence[int]
    """For each tensor of the batch: the first that is the same object."""
    default_dtype: torch.dtype
    device: torch.device
    optimizer: optim.Optimizer | None
    scaling: Scaling
    has_replicas: bool
    """Of the program. A graph that was traced on the whole batch does not tell."""
    general: GeneralStep | None
    """The same step with symbols, if it has any."""
    numbers: Mapping[int, Any]
    """The values of the symbolic numbers in its result, by their ids."""
    values: Values
    """Those of its trace's symbols."""


def batch_names(step: Exportable) -> dict[Input, str]:
    """What the folder calls each tensor of the batch."""
    tensors = _tensors(step)
    if len(tensors) != len(step.traced.batch):
        raise PlanError("two tensors of the batch have the same dotted name", fix="keys without dots")
    return dict(zip(step.traced.batch, tensors))


def _leaves(step: Exportable) -> dict[str, Any]:
    return {dotted(path): described for path, described in step.leaves if isinstance(described, tuple)}


def _tensors(step: Exportable) -> dict[str, Any]:
    return {name: each for name, each in _leaves(step).items() if isinstance(each[0], torch.dtype)}


def describe(step: Exportable) -> Description:
    graph, traced, mesh, optimizer = step.graph, step.traced, step.graph.mesh, step.optimizer
    leaves, tensors, in_batch, inputs = _leaves(step), _tensors(step), batch_names(step), []
    for node in graph.placeholders:
        described, dtype, shape = input_of(node), type_of(node).dtype, shape_of(node)
        name = in_batch.get(described, described.name)
        role = "derived" if described in traced.derived else described.role
        dtype, shape = tensors[name][:2] if role == "batch" else (dtype, shape)
        inputs.append(Value(name, role, shape, dtype, graph.stored(node)))
    order = [input_of(node) for node in graph.placeholders]
    saved = sorted((at, key, state.name) for state in traced.states for key, at in state.saved.items())
    updates = graph.fx.find_nodes(op="call_function", target=ops.update)
    stepped = {name: graph.stored(value) for node in updates for name, value in zip(*node.args[:2])}
    names = {id(state.tensor): state.name for state in traced.states}
    optimized = [names.get(id(param)) for param in parameters_of(optimizer)] if optimizer else []
    stored = {value.name: value.layout for value in inputs if value.role == "state"}
    by_element = optimizer is not None and is_elementwise(optimizer)
    layouts = [*stored.values(), *stepped.values(), *map(graph.stored, graph.outputs[1])]
    halves = {cut.peers(name) for layout in layouts for cut, name in zip(layout, mesh.names) if isinstance(cut, Cut)}
    memory: dict[str, Any] = dict(zip(tensors, traced.memory_orders))
    placeholders = [torch.tensor(at, device="cpu") for at in range(len(traced.result.paths))]
    return Description(
        mesh=dict(zip(mesh.names, mesh.shape)),
        coordinates=[mesh.coordinates(rank) for rank in range(mesh.size)],
        groups={
            axes: mesh.groups(axes) for axes in sorted(graph.collective_axes() | {(n,) for n in (*mesh.names, *halves)})
        },
        device=graph.device.type,
        default_dtype=step.default_dtype,
        arguments={name: parameter.kind.name for name, parameter in step.arguments.parameters.items()},
        fixed={name: _fixed_text(*each) for name, each in leaves.items() if name not in tensors},
        strides={name: each[0] for name, each in memory.items()} if traced.memory_use == "strides" else {},
        orders=memory if traced.memory_use == "order" else {},
        twins={name: first for name, at in zip(tensors, step.firsts) if (first := [*tensors][at]) != name},
        inputs=inputs,
        saved={key: name for _, key, name in saved},
        result=_form(traced.result.rebuild(placeholders, step.numbers)),
        gradients={name: graph.stored(grad) for name, grad in zip(graph.gradient_names, graph.outputs[1])},
        trained=list(stepped) if optimizer else traced.trained,
        written=[order.index(described) for described in graph.written],
        draws=any(input_of(node) == KEY and node.users for node in graph.placeholders),
        clip_norm=step.scaling.clip_norm,
        optimizer=type(optimizer).__name__ if optimizer else None,
        scheduled=optimizer is not None and _has_scheduler(optimizer),
        defaults=_defaults(optimizer) if optimizer else {},
        optimized=optimized,
        stepped={n: stepped.get(n, stored[n] if by_element else whole(mesh)) for n in optimized if n is not None},
    )


def plain_groups(optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    """As in the optimizer's state dict, with settings that load with `weights_only=True`."""
    number = {id(param): index for index, param in enumerate(parameters_of(optimizer))}
    return [
        {key: [number[id(p)] for p in value] if key == "params" else _plain(key, value) for key, value in group.items()}
        for group in optimizer.param_groups
    ]


def _has_scheduler(optimizer: optim.Optimizer) -> bool:
    """Most leave a mark in the groups. `ReduceLROnPlateau` only refers to the optimizer."""
    schedulers = (each for each in gc.get_objects() if issubclass(type(each), optim.lr_scheduler.LRScheduler))
    is_marked = any("initial_lr" in group for group in optimizer.param_groups)
    return is_marked or any(getattr(each, "optimizer", None) is optimizer for each in schedulers)


def _defaults(optimizer: optim.Optimizer) -> dict[str, Any]:
    """The groups have all settings, but a constructor may make state from its own arguments."""
    takes = inspect.signature(type(optimizer)).parameters
    defaults = {key: _plain(key, value) for key, value in optimizer.defaults.items() if key in takes}
    return {key: _without_tensors(value) for key, value in defaults.items()}


def _without_tensors(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_without_tensors, value))
    return value.item() if isinstance(value, Tensor) else value


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_plain(key, item) for item in value)
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in _LITERALS:
        raise PlanError(
            f'the optimizer\'s setting "{key}" is {type(value).__name__}, which cannot be exported',
            fix="keep only numbers, strings and tensors in its groups",
        )
    return value


def _fixed_text(kind: type, described: Any) -> str | None:
    """A signature has the `repr` of a float, and another plain value itself."""
    if issubclass(kind, float | complex | slice | np.generic):
        return described if kind is not np.str_ else repr(described)
    return repr(described) if kind in (*_LITERALS, torch.device, range) else None


def _form(item: Any) -> Any:
    """The result in built-in containers, as the user's classes are not exported."""
    if isinstance(item, Tensor):
        return Result(int(item))
    if (children := children_of(item)) is None:
        return item if isinstance(item, _LITERALS) else None
    if isinstance(item, tuple | list | deque):
        return (tuple if isinstance(item, tuple) else list)(map(_form, children.values()))
    return {key: _form(child) for key, child in children.items()}
