"""Measures the machine at hand, as a `Cluster`.

Each probe is a small program that does mostly one thing. Its predicted time is about linear in the cluster's delays
and in the inverses of its rates, so those are fitted to the measured times of all probes at once. As the probes are
real steps, run by all ranks together, the rates include what caches, the allocator and busy neighbours cost.
"""

from __future__ import annotations

import functools
import math
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from autopar.cost.estimate import estimate
from autopar.errors import LaunchError, SpecError
from autopar.ir.cluster import Cluster
from autopar.ir.strategy import Strategy
from autopar.layout import Mesh
from autopar.passes.driver import CompiledStep
from autopar.program.api import parallelize
from autopar.runtime.control import job, world
from autopar.runtime.launch import launch
from autopar.runtime.measuring import meter

_DELAYS = ("op_seconds", "kernel_seconds", "call_seconds", "host_latency")
_RATES = ("half_flops", "single_flops", "double_flops", "memory_bandwidth", "function_rate", "host_bandwidth")
_EFFICIENCIES = ("attention_efficiency", "convolution_efficiency")
_FREE = 1e30
"""A rate at which work takes no time."""
_ROUNDS = 5
_LARGE_DEVICE = 36 * 2**30


@dataclass
class _Workload:
    """`depth` layers on a batch of this shape for each rank, each layer with a weight of its own."""

    layer: Callable[[Tensor, Tensor], Tensor]
    batch: tuple[int, ...]
    weight: tuple[int, ...]
    depth: int
    dtype: torch.dtype = torch.float32
    axis: str = "dp"
    specs: dict[str, Any] = field(default_factory=dict)
    zero: int = 0
    cuda_graphs: bool = False


def _many_kernels(x: Tensor, w: Tensor) -> Tensor:
    """A replay still costs the host something for each weight, which must not hide the device's time."""
    for _ in range(16):
        x = _pointwise(x, w)
    return x


def _pointwise(x: Tensor, w: Tensor) -> Tensor:
    return x * w + x


def _functions(x: Tensor, w: Tensor) -> Tensor:
    return F.gelu(F.silu(x)) + w


def _normalised(x: Tensor, w: Tensor) -> Tensor:
    return F.layer_norm(x, w.shape, w).log_softmax(-1)


def _attention(x: Tensor, w: Tensor, is_causal: bool = False) -> Tensor:
    heads = (x + w).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=is_causal).transpose(1, 2)


def _reduced(x: Tensor, w: Tensor) -> Tensor:
    """A sum over the ranks, which the next layer has to wait for."""
    return (x * w).sum(0).relu()


def _convolution(x: Tensor, w: Tensor) -> Tensor:
    return F.conv2d(x, w, padding=1)


def _cpu_kernels() -> list[_Workload]:
    """The product in 16 bits is small, as some processors emulate it."""
    return [
        _Workload(F.linear, (512, 512), (512, 512), 2, torch.bfloat16),
        _Workload(F.linear, (256, 256), (256, 256), 4, torch.float64),
        _Workload(_attention, (8, 128, 8, 32), (32,), 3),
        _Workload(_attention, (2, 256, 4, 64), (64,), 3),
        _Workload(_convolution, (4, 48, 28, 28), (48, 48, 3, 3), 4),
        _Workload(_convolution, (8, 128, 14, 14), (128, 128, 3, 3), 2),
    ]


def _gpu_kernels(scale: int, half: torch.dtype) -> list[_Workload]:
    """GPUs train in 16 bits, where only a large product takes longer than its launch. Graphs have no launches."""
    return [
        _Workload(_many_kernels, (4, 8), (8,), 20, cuda_graphs=True),
        _Workload(F.linear, (1024 * scale, 2048), (2048, 2048), 8, half),
        _Workload(F.linear, (1024 * scale, 4096), (4096, 4096), 4, half),
        _Workload(F.linear, (256 * scale, 2048), (2048, 2048), 2, torch.float64),
        _Workload(functools.partial(_attention, is_causal=True), (scale // 2, 4096, 16, 128), (128,), 3, half),
        _Workload(_attention, (2 * scale, 1024, 16, 64), (64,), 3, half),
        _Workload(_convolution, (32 * scale, 128, 28, 28), (128, 128, 3, 3), 4, half),
        _Workload(_convolution, (32 * scale, 256, 14, 14), (256, 256, 3, 3), 4, half),
    ]


def _probes_for(device: torch.device, ranks: int) -> list[_Workload]:
    if device.type == "cpu":
        return _probes(ranks, 1) + _cpu_kernels()
    scale = 8 if _memory(device, ranks) >= _LARGE_DEVICE else 4  # The tensors must not fit in its cache.
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    kernels = _gpu_kernels(scale, torch.bfloat16 if has_bf16 else torch.float16)
    return _probes(ranks, scale) + [probe for probe in kernels if device.type == "cuda" or not probe.cuda_graphs]


def _probes(ranks: int, scale: int) -> list[_Workload]:
    """Those in float32. `scale` multiplies two dims of each large tensor."""
    narrow, wide, rows = 256 * scale, 1024 * scale, 1024 * scale
    cut: dict[str, Any] = {"axis": "tp", "specs": {"w*": ("tp", None, None)}}
    return [
        _Workload(_pointwise, (4, 8), (8,), 1),
        _Workload(_pointwise, (4, 8), (8,), 60),
        _Workload(F.linear, (16, 32), (32, 32), 40),
        _Workload(_pointwise, (rows // 4, narrow), (narrow,), 24),
        _Workload(_pointwise, (rows, narrow), (narrow,), 16),
        _Workload(_pointwise, (rows, wide), (wide,), 4),
        _Workload(_functions, (rows, narrow), (narrow,), 8),
        _Workload(_normalised, (rows, narrow), (narrow,), 8),
        _Workload(F.linear, (rows // 4, narrow), (narrow, narrow), 16),
        _Workload(F.linear, (rows, narrow), (narrow, narrow), 8),
        _Workload(F.linear, (rows // 2, wide), (wide, wide), 2),
        _Workload(F.linear, (rows // 16, wide), (wide, wide), 4),
        _Workload(_reduced, (4, 8), (ranks, 1, 8), 40, **cut),
        _Workload(_reduced, (rows, narrow), (ranks, 1, narrow), 6, **cut),
        _Workload(torch.mul, (1, rows, narrow), (rows, narrow), 16),
        _Workload(torch.mul, (1, rows, narrow), (rows, narrow), 16, zero=1),
        _Workload(torch.mul, (1, rows, narrow), (rows, narrow), 8, zero=3),
    ]


def calibrate(
    nprocs: int | None = None, *, device: str | None = None, backend: str | None = None, seconds: float = 15
) -> Cluster:
    """Measure this host with `nprocs` ranks that all work at once.

    The network between hosts is not measured: it is the default cluster's, or the link within the host if that is
    slower.

    Args:
        nprocs: As many as the job will have on one host, as they share its cores and its memory.
            By default 2, or 1 if there is just one GPU.
        device: As for `parallelize`.
        backend: As for `parallelize`.
        seconds: About how long to measure, beside starting the ranks and compiling the probes.
    """
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise SpecError(f"seconds is {seconds!r}", fix="a positive number")
    chosen = world.checked_device(device)
    world.choose_backend(backend, chosen)
    gpus = torch.cuda.device_count() if chosen.type == "cuda" else None
    nprocs = min(2, gpus or 2) if nprocs is None else nprocs
    if gpus is not None and isinstance(nprocs, int) and nprocs > gpus:
        problem = f"{nprocs} ranks need a GPU each to measure its rates, and this host has {gpus}"
        raise LaunchError(problem, fix=f"-n {gpus}" if gpus else 'device="cpu"')
    return launch(_measure, nprocs, (device, backend, seconds))[0]


def _measure(asked: str | None, backend: str | None, seconds: float) -> Cluster:
    device, ranks = world.checked_device(asked), job.world_size()
    backend = world.choose_backend(backend, device)
    probes = _probes_for(device, ranks)
    steps, plans = zip(*(_compiled(probe, ranks, device, backend) for probe in probes))
    connection = world.connect(backend, device, timeout=600) if backend != "local" else None

    def slowest(times: list[float]) -> list[float]:
        return [max(each) for each in zip(*(connection.all_objects(times) if connection else [times]))]

    share = seconds / len(steps) / _ROUNDS
    for step in steps:
        meter.step_seconds(step, 1 if device.type == "cpu" else 1 + meter.WARM_UP_STEPS, device)
    counts = [max(1, min(200, int(share / once))) for once in slowest([_time(step, 1, device) for step in steps])]
    rounds = [[_time(step, count, device) for step, count in zip(steps, counts)] for _ in range(_ROUNDS)]
    times = slowest([statistics.median(each) for each in zip(*rounds)])
    # Through shared memory the ranks copy the data themselves, so nothing runs beside them.
    overlaps = [0.0] if backend in ("shm", "local") or ranks == 1 else [0.0, 0.25, 0.5, 0.75, 1.0]
    fitted = fit(plans, times, overlaps, shared_memory=backend == "shm", asynchronous=device.type != "cpu")
    return replace(
        fitted,
        name=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper(),
        devices_per_host=ranks,
        memory=_memory(device, ranks),
        network_latency=max(fitted.host_latency, Cluster.network_latency),
        network_bandwidth=min(fitted.host_bandwidth, Cluster.network_bandwidth),
    )


def _compiled(
    probe: _Workload, ranks: int, device: torch.device, backend: str
) -> tuple[Callable[[], Any], CompiledStep]:
    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device=device).to(probe.dtype)
        is_image = probe.layer is _convolution and device.type != "cpu"
        return values.contiguous(memory_format=torch.channels_last) if is_image else values

    def weight() -> Tensor:
        """Values keep their size from layer to layer, as denormal ones are slow."""
        if probe.layer in (F.linear, _convolution):
            return random(*probe.weight) / math.prod(probe.weight[1:]) ** 0.5
        return random(*probe.weight) / 100 + (0 if probe.layer is _pointwise else 1 / ranks if probe.specs else 1)

    def loss(x: Tensor) -> Tensor:
        for each in weights.values():
            x = probe.layer(x, each)
        return x.sum()

    generator = torch.Generator(device).manual_seed(0)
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
        strategy=Strategy(zero=probe.zero, cuda_graphs=probe.cuda_graphs and device.type == "cuda"),
        optimizer=torch.optim.AdamW(weights.values(), lr=1e-6),
        device=device,
        backend=backend,
    )
    return lambda: program.step(batch), program._plan("calibrate")


def _time(step: Callable[[], Any], count: int, device: torch.device) -> float:
    """Of one of `count` steps, after one that warms the caches. A GPU gets them with no pause, as in training."""
    step()
    if device.type != "cpu":
        return meter.step_seconds(step, max(count, 3), device)
    return statistics.median(meter.step_seconds(step, 1, device) for _ in range(count))


def _memory(device: torch.device, ranks: int) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_properties(device).total_memory
    if not hasattr(os, "sysconf"):
        return Cluster.memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // ranks


def fit(
    plans: Sequence[CompiledStep],
    times: Sequence[float],
    overlaps: Sequence[float],
    shared_memory: bool = False,
    asynchronous: bool = False,
) -> Cluster:
    """The cluster whose predictions for these plans come nearest to their times, in relative error."""
    free: dict[str, Any] = dict.fromkeys(_DELAYS, 0.0) | dict.fromkeys(_RATES, _FREE) | dict.fromkeys(_EFFICIENCIES, 1)
    ranks = max(plan.graph.mesh.size for plan in plans)
    base = Cluster(**free, devices_per_host=ranks, overlap=0, shared_memory=shared_memory, asynchronous=asynchronous)
    units: dict[str, Any] = dict.fromkeys(_DELAYS, 1e-6) | dict.fromkeys(_RATES, 1e9)
    columns = {name: _predicted(plans, replace(base, **{name: unit})) for name, unit in units.items()}
    products = "half_flops" if asynchronous else "single_flops"  # The dtype in which they are probed.
    for name in _EFFICIENCIES:  # These ops count among the products, so only what they take beyond that is left.
        halved: dict[str, Any] = {products: 1e9, name: 0.5}
        columns[name] = _predicted(plans, replace(base, **halved)) - columns[products]
    table, measured = np.stack([*columns.values()], axis=1), np.array(times)
    fits = []
    for overlap in overlaps:
        hidden, predicted = np.zeros(len(plans)), measured
        for _ in range(12 if asynchronous else 4):  # What runs side by side depends on the rates, and they on it.
            # Dividing by the measured time alone would forgive a prediction that is too low more than one too high.
            scale = np.sqrt(measured * predicted)
            weights = dict(zip(columns, _least_squares(table / scale[:, None], (measured + hidden) / scale)))
            found = {name: u * weights[name] if name in _DELAYS else u / weights[name] for name, u in units.items()}
            found |= {name: 1 / (1 + weights[name] / weights[products]) for name in _EFFICIENCIES}
            rounded: dict[str, Any] = {name: float(f"{value:.3g}") for name, value in found.items()}
            cluster, unhidden = replace(base, **rounded, overlap=overlap), table @ np.array([*weights.values()])
            predicted = _predicted(plans, cluster) if overlap or asynchronous else unhidden
            hidden = unhidden - predicted
        fits.append((float(np.square(np.log(predicted / measured)).sum()), cluster))
    cluster = min(fits, key=lambda each: each[0])[1]
    is_alone = base.devices_per_host == 1
    return replace(cluster, host_bandwidth=cluster.memory_bandwidth, host_latency=0) if is_alone else cluster


def _predicted(plans: Sequence[CompiledStep], cluster: Cluster) -> np.ndarray:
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
