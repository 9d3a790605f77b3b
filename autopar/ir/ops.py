"""The graph's own ops, beside ATen's. These exist only while compiling: `emit` replaces each of them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar.ir.records import Resharded, find, origin_of, resharded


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
    """Start one collective for all these values, each by its own of the node's `members`. A gather may fill `into`."""
    return values


def unpack(results: Sequence[Tensor], index: int) -> Tensor:
    """One result of a bucket."""
    return results[index]


def either(again: Tensor, kept: Tensor) -> Tensor:
    """A recomputed value; or forward's own, for a microbatch whose backward follows at once."""
    return again


def accumulate(term: Tensor, previous: Tensor | None = None) -> Tensor:
    """Take one microbatch's term of a sum, its rows of a tensor, or the value that follows `previous`."""
    return term


def total(running: Tensor) -> Tensor:
    """What an `accumulate` holds after the last microbatch."""
    return running


def transfer(value: Tensor) -> Tensor:
    """One microbatch's `value`, from another stage."""
    return value


def send(value: Tensor) -> Tensor:
    """A copy of `value`, from another rank's stage, once in a step. It is started and awaited like a collective."""
    return value


def part(value: Tensor) -> Tensor:
    """The same local tensor, seen as an independent microbatch's own and no longer as part of the batch's; or back."""
    return value


def rekey(key: Tensor) -> Tensor:
    """The key of an independent microbatch's random draws."""
    return key


def previous(state: Tensor) -> Tensor:
    """A state, as the independent microbatch before this one left it."""
    return state


def carry(value: Tensor, previous: Tensor) -> Tensor:
    """Hand `value` to the next microbatch as its `previous`. Gives the last microbatch's."""
    return value


def start_averaging(buckets: Sequence[Sequence[Tensor]]) -> None:
    """Copy a replica's weights into side buffers, and start averaging those with its peers."""


def finish_averaging(started: None) -> None:
    """Wait for the averages, and write them over the weights."""


def averaged(param: Tensor) -> Tensor:
    """A weight, after `finish_averaging`."""
    return param


def gossip(buckets: Sequence[Sequence[Tensor]]) -> None:
    """Exchange a replica's updated weights with its neighbours, in 8 bits."""


def overflow(squared_norm: Tensor) -> Tensor:
    """A replica's norm, or NaN if any replica's is not finite."""
    return squared_norm


def is_own(node: fx.Node) -> bool:
    """Whether the op is one of this file's."""
    return getattr(node.target, "__module__", None) == __name__


def is_collective(node: fx.Node) -> bool:
    return (record := find(node, Resharded)) is not None and record.step.kind != "slice"


def is_slice(node: fx.Node) -> bool:
    return node.target is reshard and resharded(node).step.kind == "slice"


def is_reduction(node: fx.Node) -> bool:
    return node.target is reshard and resharded(node).step.kind in ("all_reduce", "reduce_scatter")


def only_rearranges(node: fx.Node) -> bool:
    """Whether the node is its one operand in another shape, layout or dtype."""
    if node.target is mark:  # The optimizer changes its copy in place, so it must stay one value.
        return origin_of(node).phase != "update"
    own = (reshard, operator.getitem, torch.ops.aten._to_copy.default)
    return getattr(node.target, "is_view", False) or node.target in own


def has_effect(node: fx.Node) -> bool:
    """Whether the node changes state or sees it changed, and so must follow every read of the old value."""
    return node.target in (write, update, updated, averaged)


def is_sink(node: fx.Node) -> bool:
    """Whether the node takes its operands in whatever layout they have."""
    return node.op == "output" or node.target in (write, update)


def state_of(node: fx.Node) -> fx.Node:
    """The placeholder that a `like` follows."""
    return node.args[1]  # type: ignore[return-value]
