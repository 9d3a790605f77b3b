"""What passes ask of a node, and the common walks from one to the next."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from autopar import torch_private
from autopar.ir import ops
from autopar.ir.records import (
    RingCut,
    carried_on,
    choices_of,
    copy_records,
    marked,
    placed,
    type_of,
    val_of,
)
from autopar.layout import Layout, Shape
from autopar.layout.layout import is_routed
from autopar.layout.mesh import DATA_AXIS
from autopar.layout.sizes import example
from autopar.layout.substitution import Substitution
from autopar.rank.layouts import local_shape


def copy_node(graph: fx.Graph, node: Node, operand: Callable[[Node], Node] = lambda value: value) -> Node:
    """At the graph's insertion point, with its records. `operand` gives what it reads in place of each value."""
    made = torch_private.create_node(
        graph, node.op, node.target, node.name, *torch_private.map_arguments(node, operand)
    )
    copy_records(node, made)
    return made


def copy_of(graph: fx.Graph) -> fx.Graph:
    made, copies = fx.Graph(), dict[Node, Node]()
    for node in graph.nodes:
        copies[node] = copy_node(made, node, copies.__getitem__)
    return made


def sample_dim(node: Node) -> int:
    """The dim along which a batch tensor has its rows."""
    spec = marked(node).spec
    return (spec.dim_of(DATA_AXIS) if spec else 0) or 0


def shape_of(value: Node) -> Shape:
    return tuple(type_of(value).shape)


def shard_bytes(value: Node, layout: Layout, coordinates: Sequence[int] = ()) -> int:
    """What one rank holds of a value in this layout: by default the first, whose shard is the largest."""
    return _elements(shape_of(value), layout, tuple(coordinates or [0] * len(layout))) * type_of(value).itemsize


@functools.lru_cache(maxsize=4096)
def _elements(shape: Shape, layout: Layout, coordinates: tuple[int, ...]) -> int:
    """Of the example, where sizes vary."""
    shape, layout = Substitution(example)((shape, layout))
    return math.prod(local_shape(shape, layout, coordinates))


def same_type(first: Node, second: Node) -> bool:
    return shape_of(first) == shape_of(second) and type_of(first).dtype == type_of(second).dtype


def operands(node: Node) -> list[Node]:
    """The tensor arguments in order, repeats included."""
    found: list[Node] = []
    torch_private.map_arguments(node, found.append)
    return found


def named_arguments(node: Node) -> dict[str, Any]:
    """Of one of torch's ops, with their defaults."""
    names = (argument.name for argument in torch_private.arguments(node.target))
    return dict(zip(names, torch_private.flat_arguments(node.target, node.args, dict(node.kwargs))))


def set_operands(node: Node, values: Iterable[Node]) -> None:
    supply = iter(values)
    torch_private.set_arguments(node, *torch_private.map_arguments(node, lambda _: next(supply)))


def ancestors(
    nodes: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] = lambda n: n.all_input_nodes
) -> set[Node]:
    """These nodes, and all that they are computed from."""
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += inputs(node)
    return found


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """These nodes, and all that is computed from them."""
    return ancestors(nodes, lambda node: node.users)


def nodes_freeing(graph: fx.Graph, values: dict[Node, Any]) -> Iterator[Node]:
    """The nodes in order, for a loop that computes `values`. Each of those is dropped after its last use."""
    last_users = {value: node for node in graph.nodes for value in node.all_input_nodes}
    for node in graph.nodes:
        yield node
        for value in node.all_input_nodes:
            if last_users[value] is node:
                values.pop(value, None)


def result_types(node: Node) -> list[Tensor | None]:
    val = val_of(node)
    return [] if val is None else [val] if isinstance(val, Tensor) else list(val)


def results(node: Node) -> list[tuple[int, Node]]:
    """The position and value of each result in use."""
    if isinstance(val_of(node), Tensor):
        return [(0, node)]
    return [(producer(item)[1], item) for item in node.users]


def producer(value: Node) -> tuple[Node, int]:
    """The op that makes a value, and which of its results that is."""
    if value.target is operator.getitem:
        return value.args  # type: ignore[return-value]
    return value, 0


def op_name(target: Any) -> str:
    return getattr(getattr(target, "overloadpacket", target), "__name__", str(target)).strip("_")


def ring_of(node: Node) -> RingCut | None:
    """The choice on `cp` of an attention whose keys go round a ring."""
    return next((choice for choice in choices_of(node) if isinstance(choice, RingCut)), None)


def has_routed_rows(node: Node) -> bool:
    """Whether an op reads or makes a value whose number of rows only a call knows."""
    return any(map(is_routed, (placed(node).layout, *placed(node).needs)))


def varies(node: Node, axis: int) -> bool:
    """Whether an op does something else on each trip of the loop over this time axis."""
    if node.target is ops.total and carried_on(node) == axis:
        return False
    layouts = (placed(node).layout, *placed(node).needs, choices_of(node))
    return any(each[axis] for each in layouts if each)
