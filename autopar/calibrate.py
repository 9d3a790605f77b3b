"""Measures the machine at hand, as a `Cluster`.

Each probe is a small program that does mostly one thing. Its predicted time is linear in the cluster's delays and in
the inverses of its rates, so those are fitted to the measured times of all probes at once. As the probes are real
steps, run by all ranks together, the rates include what caches, the allocator and busy neighbours cost.
"""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.api import parallelize
from autopar.cost.estimate import estimate
from autopar.errors import SpecError
from autopar.ir.cluster import Cluster
from autopar.ir.strategy import Strategy
from autopar.layout import Mesh
from autopar.passes.driver import Plan
from autopar.runtime import job, world
from autopar.runtime.launch import launch

_DELAYS = ("op_seconds", "call_seconds", "host_latency")
_RATES = ("half_flops", "single_flops", "double_flops", "memory_bandwidth", "function_rate", "host_bandwidth")
_EFFICIENCIES = ("attention_efficiency", "convolution_efficiency")
_FREE = 1e30
"""A rate at which work takes no time."""
_ROUNDS = 5


@dataclass
class _Probe:
    """`depth` layers on a batch of this shape for each rank, each layer with a weight of its own."""

    layer: Callable[[Tensor, Tensor], Tensor]
    batch: tuple[int, ...]
    weight: tuple[int, ...]
    depth: int
    dtype: torch.dtype = torch.float32
    axis: str = "dp"
    specs: dict[str, Any] = field(default_factory=dict)
    zero: int = 0


def _pointwise(x: Tensor, w: Tensor) -> Tensor:
    return x * w + x


def _functions(x: Tensor, w: Tensor) -> Tensor:
    return F.gelu(F.silu(x)) + w


def _normalised(x: Tensor, w: Tensor) -> Tensor:
    return F.layer_norm(x, w.shape, w).log_softmax(-1)


def _attention(x: Tensor, w: Tensor) -> Tensor:
    heads = (x + w).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)


def _reduced(x: Tensor, w: Tensor) -> Tensor:
    """A sum over the ranks, which the next layer has to wait for."""
    return (x * w).sum(0).relu()


def _convolution(x: Tensor, w: Tensor) -> Tensor:
    return F.conv2d(x, w, padding=1)


def _probes(ranks: int, scale: int) -> list[_Probe]:
    """`scale` multiplies two dims of each large tensor."""
    narrow, wide, rows = 256 * scale, 1024 * scale, 1024 * scale
    cut: dict[str, Any] = {"axis": "tp", "specs": {"w*": ("tp", None, None)}}
    return [
        _Probe(_pointwise, (4, 8), (8,), 1),
        _Probe(_pointwise, (4, 8), (8,), 60),
        _Probe(F.linear, (16, 32), (32, 32), 40),
        _Probe(_pointwise, (rows // 4, narrow), (narrow,), 24),
        _Probe(_pointwise, (rows, narrow), (narrow,), 16),
        _Probe(_pointwise, (rows, wide), (wide,), 4),
        _Probe(_functions, (rows, narrow), (narrow,), 8),
        _Probe(_normalised, (rows, narrow), (narrow,), 8),
        _Probe(F.linear, (rows // 4, narrow), (narrow, narrow), 16),
        _Probe(F.linear, (rows, narrow), (narrow, narrow), 8),
        _Probe(F.linear, (rows // 2, wide), (wide, wide), 2),
        _Probe(F.linear, (rows // 16, wide), (wide, wide), 4),
        _Probe(F.linear, (rows // 4, narrow), (narrow, narrow), 2, torch.bfloat16),
        _Probe(F.linear, (rows // 4, narrow), (narrow, narrow), 4, torch.float64),
        _Probe(_attention, (8, 128 * scale, 8, 32), (32,), 3),
        _Probe(_attention, (2, 256 * scale, 4 * scale, 64), (64,), 3),
        _Probe(_convolution, (4 * scale, 48 * scale, 28, 28), (48 * scale, 48 * scale, 3, 3), 4),
        _Probe(_convolution, (8 * scale, 128 * scale, 14, 14), (128 * scale, 128 * scale, 3, 3), 2),
        _Probe(_reduced, (4, 8), (ranks, 1, 8), 40, **cut),
        _Probe(_reduced, (rows, narrow), (ranks, 1, narrow), 6, **cut),
        _Probe(torch.mul, (1, rows, narrow), (rows, narrow), 16),
        _Probe(torch.mul, (1, rows, narrow), (rows, narrow), 16, zero=1),
        _Probe(torch.mul, (1, rows, narrow), (rows, narrow), 8, zero=3),
    ]


def calibrate(
    nprocs: int = 2, *, device: str | None = None, backend: str | None = None, seconds: float = 15
) -> Cluster:
    """Measure this host with `nprocs` ranks that all work at once.

    The network between hosts is not measured: it is the default cluster's, or the link within the host if that is
    slower.

    Args:
        nprocs: As many as the job will have on one host, as they share its cores and its memory.
        device: As for `parallelize`.
        backend: As for `parallelize`.
        seconds: About how long to measure, beside starting the ranks and compiling the probes.
    """
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise SpecError(f"seconds is {seconds!r}", fix="a positive number")
    world.choose_backend(backend, world.checked_device(device))
    return launch(_measure, nprocs, (device, backend, seconds))[0]


def _measure(asked: str | None, backend: str | None, seconds: float) -> Cluster:
    device, ranks = world.checked_device(asked), job.world_size()
    backend = world.choose_backend(backend, device)
    probes = _probes(ranks, 1 if device.type == "cpu" else 4)
    steps, plans = zip(*(_compiled(probe, ranks, device, backend) for probe in probes))
    connection = world.connect(backend, device, timeout=600) if backend != "local" else None

    def slowest(times: list[float]) -> list[float]:
        return [max(each) for each in zip(*(connection.all_objects(times) if connection else [times]))]

    share = seconds / len(steps) / _ROUNDS
    counts = [max(1, min(200, int(share / once))) for once in slowest([_time(step, 1, device) for step in steps])]
    rounds = [[_time(step, count, device) for step, count in zip(steps, counts)] for _ in range(_ROUNDS)]
    times = slowest([statistics.median(each) for each in zip(*rounds)])
    # Through shared memory the ranks copy the data themselves, so nothing runs beside them.
    overlaps = [0.0] if backend in ("shm", "local") or ranks == 1 else [0.0, 0.25, 0.5, 0.75, 1.0]
    fitted = fit(plans, times, overlaps, shared_memory=backend == "shm")
    return replace(
        fitted,
        name=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper(),
        devices_per_host=ranks,
        memory=_memory(device, ranks),
        network_latency=max(fitted.host_latency, Cluster.network_latency),
        network_bandwidth=min(fitted.host_bandwidth, Cluster.network_bandwidth),
    )


def _compiled(probe: _Probe, ranks: int, device: torch.device, backend: str) -> tuple[Callable[[], Any], Plan]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, probe.dtype)

    def weight() -> Tensor:
        """Values keep their size from layer to layer, as denormal ones are slow."""
        if probe.layer in (F.linear, _convolution):
            return random(*probe.weight) / math.prod(probe.weight[1:]) ** 0.5
        return random(*probe.weight) / 100 + (0 if probe.layer is _pointwise else 1 / ranks if probe.specs else 1)

    def loss(x: Tensor) -> Tensor:
        for each in weights.values():
            x = probe.layer(x, each)
        return x.sum()

    generator = torch.Generator().manual_seed(0)
    weights = {f"w{i}": weight().requires_grad_() for i in range(probe.depth)}
    batch = random(probe.batch[0] * (ranks if probe.axis == "dp" else 1), *probe.batch[1:])
    sizes: dict[str, Any] = {probe.axis: ranks}
    program = parallelize(
        loss,
        None,
        weights,
        mesh=Mesh(**sizes),
        specs=probe.specs,
        inputs=(batch,),
        strategy=Strategy(zero=probe.zero),
        optimizer=torch.optim.AdamW(weights.values(), lr=1e-6),
        device=device,
        backend=backend,
    )
    return lambda: program.step(batch), program._plan("calibrate")


def _time(step: Callable[[], Any], count: int, device: torch.device) -> float:
    """The median of `count` steps, after one that warms the caches."""
    times = []
    for _ in range(count + 1):
        started = time.perf_counter()
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _memory(device: torch.device, ranks: int) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return Cluster.memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ranks


def fit(
    plans: Sequence[Plan], times: Sequence[float], overlaps: Sequence[float], shared_memory: bool = False
) -> Cluster:
    """The cluster whose predictions for these plans come nearest to their times, in relative error."""
    free: dict[str, Any] = dict.fromkeys(_DELAYS, 0.0) | dict.fromkeys(_RATES, _FREE) | dict.fromkeys(_EFFICIENCIES, 1)
    ranks = max(plan.graph.mesh.size for plan in plans)
    base = Cluster(**free, devices_per_host=ranks, overlap=0, shared_memory=shared_memory)
    units: dict[str, Any] = dict.fromkeys(_DELAYS, 1e-6) | dict.fromkeys(_RATES, 1e9)
    columns = {name: _predicted(plans, replace(base, **{name: unit})) for name, unit in units.items()}
    for name in _EFFICIENCIES:  # These ops count among the products, so only what they take beyond that is left.
        halved: dict[str, Any] = {"single_flops": 1e9, name: 0.5}
        columns[name] = _predicted(plans, replace(base, **halved)) - columns["single_flops"]
    table, measured = np.stack([*columns.values()], axis=1), np.array(times)
    fits = []
    for overlap in overlaps:
        hidden, predicted = np.zeros(len(plans)), measured
        for _ in range(4):  # What overlap hides depends on the rates, and they on it.
            # Dividing by the measured time alone would forgive a prediction that is too low more than one too high.
            scale = np.sqrt(measured * predicted)
            weights = dict(zip(columns, _least_squares(table / scale[:, None], (measured + hidden) / scale)))
            found = {name: u * weights[name] if name in _DELAYS else u / weights[name] for name, u in units.items()}
            found |= {name: 1 / (1 + weights[name] / weights["single_flops"]) for name in _EFFICIENCIES}
            rounded: dict[str, Any] = {name: float(f"{value:.3g}") for name, value in found.items()}
            cluster, unhidden = replace(base, **rounded, overlap=overlap), table @ np.array([*weights.values()])
            predicted = _predicted(plans, cluster) if overlap else unhidden
            hidden = unhidden - predicted
        fits.append((float(np.square(np.log(predicted / measured)).sum()), cluster))
    cluster = min(fits, key=lambda each: each[0])[1]
    is_alone = base.devices_per_host == 1
    return replace(cluster, host_bandwidth=cluster.memory_bandwidth, host_latency=0) if is_alone else cluster


def _predicted(plans: Sequence[Plan], cluster: Cluster) -> np.ndarray:
    graphs = (replace(plan.graph, strategy=replace(plan.graph.strategy, cluster=cluster)) for plan in plans)
    return np.array([estimate(graph, plan.rank).step_seconds for graph, plan in zip(graphs, plans)])


def _least_squares(table: np.ndarray, wanted: np.ndarray) -> list[float]:
    """Positive weights, by coordinate descent. Each explains at least 1% of some probe, so that no rate is infinite."""
    floors = 0.01 / np.maximum(table.max(axis=0), 1e-9)
    weights, products, targets = floors.copy(), table.T @ table, table.T @ wanted
    for _ in range(2000):
        for index in np.flatnonzero(table.max(axis=0) > 1e-9):
            step = (targets[index] - products[index] @ weights) / products[index, index]
            weights[index] = max(floors[index], weights[index] + step)
    return np.where(table.max(axis=0) > 1e-9, weights, 1.0).tolist()
