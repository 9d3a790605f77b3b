"""The end of a trace: checks what the function returned, names what it met, and adds the graph's outputs."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from autopar.errors import TraceError
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.records import ONCE, Input, Marked, Origin, attach, find, input_of, origin_of, type_of
from autopar.layout import Spec
from autopar.trace import source
from autopar.trace.marks import pin_of
from autopar.trace.parts import loss_place
from autopar.trace.python import Watcher
from autopar.trace.tracer import Tracer
from autopar.tree import Tree


def checked_result(returned: Any, function: Callable[..., Any]) -> Tree:
    result = Tree(returned)
    if result.has_cycle:
        raise TraceError(
            "the result holds an object that links back to itself",
            at=source.definition(function),
            fix="return its tensors in a tuple or a dict",
        )
    return result


def loss_in(returned: Any, function: Callable[..., Any]) -> Tensor:
    loss = loss_place(returned)
    if not isinstance(loss, Tensor):
        found = f'a mapping without "loss": {list(returned)}' if isinstance(returned, Mapping) else type(loss).__name__
        fix = 'return a scalar tensor, a tuple that starts with one, or a mapping with "loss"'
    elif loss.numel() != 1:
        found, fix = f"of shape {list(loss.shape)}", "reduce it with .mean() or .sum()"
    elif not loss.is_floating_point():
        found, fix = str(loss.dtype), "a floating-point loss"
    else:
        return loss
    raise TraceError(f"the loss must be a real scalar tensor, but is {found}", at=source.definition(function), fix=fix)


def name_borrowed(tracer: Tracer, watcher: Watcher, names: dict[fx.Node, Sequence[str]]) -> None:
    """A tensor that the step reads, but that is not among params, is named by the path that leads to it."""
    taken = {name for aliases in names.values() for name in aliases}
    for index, (node, tensor) in enumerate(tracer.real.items()):
        if not find(node, Input):
            name = watcher.name_of(tensor) or "tensor"
            name = f"{name}.{index}" if name in taken or name == "tensor" else name
            taken.add(name)
            attach(node, Input(name, "borrowed"))
            names[node] = [name]


def name_modules(tracer: Tracer, roots: list[tuple[str, nn.Module]]) -> None:
    """Give each origin its module's path, or for want of one its class's name. Earlier roots win."""
    paths = {key: type(module).__name__ for key, module in tracer.modules.items()} | {"": ""}
    for prefix, root in reversed(roots):
        paths.update({str(id(module)): path for path, module in root.named_modules(prefix=prefix)})
    named = [pair for prefix, root in roots for pair in root.named_modules(prefix=prefix, remove_duplicate=False)]
    named += [(paths[key], module) for key, module in tracer.modules.items()]
    tracer.graph.pins = {path: pin for path, module in named if (pin := pin_of(module))}
    renamed: dict[Origin, Origin] = {}
    for node in tracer.graph.fx.nodes:
        origin = origin_of(node)
        if origin not in renamed:
            renamed[origin] = replace(origin, module=paths[origin.module])
        attach(node, renamed[origin])


def add_outputs(
    graph: ShardedGraph,
    results: list[fx.Node],
    further: list[fx.Node],
    large: Container[fx.Node],
    gradients: dict[fx.Node, fx.Node],
    next_values: dict[fx.Node, fx.Node],
    definition: str,
) -> list[Input]:
    """Add the graph's outputs: results whole, and gradients and state laid out as their placeholders.

    A wrapped module's own `results` may stay cut, and the `large` of the `further` ones: they are gathered when used.
    """

    def blamed(value: fx.Node) -> Origin:
        return origin_of(value) if origin_of(value).source else Origin(definition)

    def whole(value: fx.Node, is_open: bool = False) -> fx.Node:
        val = type_of(value)
        spec = Spec((None if is_open else (),) * val.ndim, "results are whole")
        return graph.add(ops.mark, (value,), val, blamed(value), ONCE, Marked(spec=spec, purpose="the result"))

    def like(value: fx.Node, state: fx.Node, origin: Origin, purpose: str) -> fx.Node:
        return graph.add(ops.like, (value, state), type_of(state), origin, ONCE, Marked(purpose=purpose))

    results = [*(whole(value, graph.own_batch) for value in results), *(whole(each, each in large) for each in further)]
    written = {node: whole(value) for node, value in next_values.items() if input_of(node).role != "state"}
    laid_out = [
        like(grad, node, replace(origin_of(grad), phase="backward"), "the gradient") for node, grad in gradients.items()
    ]
    owned = {node: like(v, node, origin_of(v), "the state") for node, v in next_values.items() if node not in written}
    for node, value in owned.items():
        graph.add(ops.write, (node, value), None, replace(origin_of(value), phase="update"))
    graph.gradient_names = [input_of(node).name for node in gradients]
    attach(graph.fx.output((results, laid_out, list(written.values()))), Origin(definition, phase="update"), ONCE)
    return [input_of(node) for node in written]
