"""How long a collective takes, on the links within a host and on those between hosts."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from autopar.ir.cluster import Cluster
from autopar.layout import Mesh


class Spread(NamedTuple):
    """A group of ranks, on so many hosts with so many on each."""

    hosts: int
    local: float

    @staticmethod
    def of(ranks: Sequence[int], devices_per_host: int) -> Spread:
        hosts = len({rank // devices_per_host for rank in ranks})
        return Spread(hosts, len(ranks) / hosts)


class Leg(NamedTuple):
    """The part of a collective on one kind of link."""

    latency: float
    seconds_per_byte: float

    def seconds(self, size: float) -> float:
        return self.latency + size * self.seconds_per_byte


@functools.lru_cache(maxsize=1024)
def spread_of(axes: tuple[str, ...], mesh: Mesh, devices_per_host: int) -> Spread:
    """Of the group that spans the most hosts, which the others end up waiting for."""
    return max(Spread.of(group, devices_per_host) for group in mesh.groups(axes))


def sent_share(kind: str, count: Any) -> Any:
    """What each of `count` ranks sends, per byte of the larger of its input and result. `count` may be a symbol."""
    if kind in ("send", "broadcast", "recv", "ring"):
        return int(kind != "recv")
    return (count - 1) / count * (2 if kind == "all_reduce" else 1)


def legs(kind: str, spread: Spread, cluster: Cluster) -> tuple[Leg, Leg]:
    """Within hosts and between them. A host first reduces among its ranks, and each then carries its part across."""
    hosts, local = spread
    if kind in ("send", "recv", "ring"):
        near, far, local, hosts = float(hosts == 1), float(hosts > 1), 1 + (hosts == 1), min(hosts, 2)
    elif kind == "broadcast":
        near, far = float(local > 1), float(hosts > 1)
    elif kind == "all_to_all":
        near, far = (local - 1) / (local * hosts), (hosts - 1) / hosts
    else:
        near, far = sent_share(kind, local), sent_share(kind, hosts) / local
    return (
        Leg(cluster.host_latency * _rounds(local), near / cluster.host_bandwidth),
        Leg(cluster.network_latency * _rounds(hosts), far / cluster.network_bandwidth),
    )


def collective_cost(kind: str, axes: Sequence[str], mesh: Mesh, cluster: Cluster) -> tuple[float, float]:
    """Its latency, and the seconds for each byte of the larger of its input and its result."""
    near, far = legs(kind, spread_of(tuple(axes), mesh, cluster.devices_per_host), cluster)
    return near.latency + far.latency, near.seconds_per_byte + far.seconds_per_byte


def _rounds(count: float) -> int:
    """The depth of a tree over the members."""
    return (math.ceil(count) - 1).bit_length()
