"""What the replicas keep of each weight for an exchange in 8 bits. It is attached to the weight's state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autopar.layout import Layout
from autopar.runtime.executors import Executor, Hosts
from autopar.runtime.state.sharded_state import Sharded, own_shards, place_of, sharded_state


@dataclass(frozen=True)
class Ring:
    hosts: Hosts
    sides: Sequence[Sharded]
    """The weight at the last exchange, and the left and the right neighbour's."""


def ring_of(weight: Tensor) -> Ring | None:
    return ring if isinstance(ring := sharded_state(weight).attachment, Ring) else None


def open_ring(
    weight: Tensor, layout: Layout, dtype: torch.dtype, hosts: Hosts, executor: Executor
) -> list[list[Tensor]]:
    """Each side's shards. A ring starts, or starts again after the weight was set, from a value that all agree on."""
    held = sharded_state(weight)
    ring = ring_of(weight) if held.apart(executor) else None
    if ring is None or ring.hosts != hosts:
        value = held.whole(executor).to(dtype)
        sides = [own_shards(value, layout, executor) for _ in range(3)]
    else:
        sides = [side.laid_out(place_of(executor, layout), executor) for side in ring.sides]
    held.attach(Ring(hosts, [Sharded(executor, layout, shards) for shards in sides]))
    return sides
