"""Measures the time and the memory of steps, on a CPU or on a device that runs beside its host."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler

Step = Callable[[], Any]

WARM_UP_STEPS = 3
"""Those after the first. A CUDA graph is captured in one of them, and only then does its memory show."""
_MARK = "autopar::after the first step"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def step_seconds(step: Step, count: int, device: torch.device) -> float:
    """The mean of `count` steps in a row. As in training, the host does not wait for the device between them."""
    synchronize(device)
    started = time.perf_counter()
    for _ in range(count):
        step()
    synchronize(device)
    return (time.perf_counter() - started) / count


def peak_bytes(start: Callable[[], Step], device: torch.device, held: int = 0) -> int:
    """The most that tensors take during a few steps. `start` takes the first step, and returns what takes the others.

    An accelerator counts all that the process has on it. A CPU counts `held`, and what is allocated from here on.
    """
    if device.type != "cpu":
        step, module = start(), torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        step_seconds(step, WARM_UP_STEPS, device)
        return module.max_memory_allocated(device)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it prints when it starts and stops.
    with profiler.profile(profile_memory=True, use_kineto=True) as recorded:
        step = start()
        with profiler.record_function(_MARK):
            step()
    results: Any = recorded.kineto_results
    events = sorted((e for e in results.events() if e.name() in (_MARK, "[memory]")), key=lambda e: e.start_ns())
    live = list(itertools.accumulate(event.nbytes() for event in events))
    return held + max(live[[event.name() for event in events].index(_MARK) :])


def free_bytes(device: torch.device) -> int | None:
    """How much this process's tensors can take, where that is known. On an accelerator, those it has count too."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        return module.mem_get_info(device)[0] + module.memory_reserved(device)
    limits = []
    with contextlib.suppress(OSError, IndexError):
        limits.append(1024 * int(re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[0]))
    with contextlib.suppress(OSError, ValueError):  # A container's limit, or "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(limits, default=None)
