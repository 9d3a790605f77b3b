"""The graph's own ops, beside ATen's. These exist only while compiling: `emit` replaces each of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx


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
    """`value` in another layout, by the node's `Resharded`. Once it has a `wait`, a collective only starts here."""
    return value


def route(ids: Tensor, experts: Any) -> Tensor:
    """The order of the rows by expert, and who sends how many to whom. It has the type and layout of `ids`.

    `experts` is their number; or their owners, if the node is a collective. Then so are `dispatch` and `combine`.
    """
    return ids


def dispatch(value: Tensor, routing: Tensor, repeats: int = 0) -> Tensor:
    """The rows of `value`, with their experts. With `repeats` it is [tokens, 1, ...], and a token is so many rows."""
    return value


def combine(value: Tensor, routing: Tensor) -> Tensor:
    """The rows of `value`, back where and as they were."""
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


def loop(trips: int) -> None:
    """Run a body so many times. The body follows: the ops whose timing names this node's `Loop`, or one within it.

    A slice on the loop's axis takes one trip's part of a value from outside. Results leave by `accumulate` and `total`.
    After a sweep the loop breaks off, and a second such op with the same `Loop` goes on with it.
    """


def accumulate(term: Tensor, previous: Tensor | None = None) -> Tensor:
    """Take one trip's term of a sum, its rows of a tensor, or the value that follows `previous`."""
    return term


def total(running: Tensor) -> Tensor:
    """What an `accumulate` holds after its loop's last trip."""
    return running


def transfer(value: Tensor) -> Tensor:
    """One microbatch's `value`, from another stage."""
    return value


def send(value: Tensor) -> Tensor:
    """A copy of `value`, from another rank's stage, once in a step. It is started and awaited like a collective."""
    return value


def part(value: Tensor) -> Tensor:
    """The same local tensor, seen as a microbatch's or a data rank's own and no longer as part of a whole; or back."""
    return value


def share(term: Tensor, ranks: int) -> Tensor:
    """A data rank's own value, as its term of the mean over so many. For 0, the first rank's value is the total."""
    return term


def scale(value: Tensor, factor: Tensor) -> Tensor:
    """A gradient that was computed for an incoming one of 1, in whatever layout it has, for the true one."""
    return value * factor


def recipe(value: Tensor) -> Tensor:
    """A result that is computed only if it is read. Its ops, back to a product, have no other reader."""
    return value


def pause() -> None:
    """Hand over what forward has made, and go on once the gradients of the results have come in."""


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


def state_of(node: fx.Node) -> fx.Node:
    """The placeholder that a `like` follows."""
    return node.args[1]  # type: ignore[return-value]
