"""The graph's own ops, beside ATen's. These exist only while compiling: `emit` replaces each of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, fx

from autopar.layout import Layout


def mark(value: Tensor) -> Tensor:
    """`value`, laid out as the node's spec says."""
    return value


def like(value: Tensor, state: Tensor) -> Tensor:
    """`value`, laid out as the placeholder `state` is: its gradient, or its next value."""
    return value


def write(state: Tensor, value: Tensor) -> None:
    """Store a state's next value."""
    state.copy_(value)


def update(
    names: Sequence[str], params: Sequence[Tensor], grads: Sequence[Tensor], squared_norm: Tensor | None
) -> None:
    """The optimizer's step, in place on each rank's `params`."""


def updated(param: Tensor) -> Tensor:
    """One of the `params` of `update`, after it."""
    return param


def probe(number: int, operands: Sequence[Tensor], results: Mapping[int, Tensor]) -> None:
    """Where `verify` looks at the whole operands and results of the op with this number."""


def reshard(value: Tensor) -> Tensor:
    """`value` in another layout, by the node's `Step`. After `schedule`, a collective is only started here."""
    return value


def wait(started: Tensor) -> Tensor:
    """The result of a collective."""
    return started


def pack(value: Tensor) -> Tensor:
    """`value`, placed in its slot of a bucket that is all-reduced."""
    return value


def bucket(values: Sequence[Tensor], into: Sequence[Tensor]) -> Any:
    """Start one collective for all these values, each by its own of the node's `steps`. A gather may fill `into`."""
    return values


def unpack(results: Sequence[Tensor], index: int) -> Tensor:
    """One result of a bucket."""
    return results[index]


Kind = Literal["slice", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


@dataclass(frozen=True)
class Step:
    """One change of layout. Only an all-reduce spans several axes."""

    kind: Kind
    axes: tuple[int, ...]
    before: Layout
    after: Layout
    reason: str = ""


def is_collective(node: fx.Node) -> bool:
    return "step" in node.meta and node.meta["step"].kind != "slice"


def is_slice(node: fx.Node) -> bool:
    return "step" in node.meta and node.meta["step"].kind == "slice"


def is_reduction(node: fx.Node) -> bool:
    return node.target is reshard and node.meta["step"].kind in ("all_reduce", "reduce_scatter")


def has_effect(node: fx.Node) -> bool:
    """Whether the node changes state or sees it changed, and so must follow every read of the old value."""
    return node.target in (write, update, updated)


def is_sink(node: fx.Node) -> bool:
    """Whether the node takes its operands in whatever layout they have."""
    return node.op == "output" or node.target in (write, update)


def state_of(node: fx.Node) -> fx.Node:
    """The placeholder that a `like` follows."""
    return node.args[1]  # type: ignore[return-value]
