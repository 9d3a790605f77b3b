"""Runs large float32 matrix products on oneDNN where torch's default, MKL, leaves part of the processor idle.

MKL uses AVX-512 only on Intel's processors. oneDNN, which torch also ships, is about 1.2 times as fast on AMD's Zen 4,
and twice as fast on Zen 5. The choice depends on shapes and the processor, never on a timing, so that replicas compute
the same bits. `torch.backends.mkldnn.enabled = False` turns it off.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import fx

from autopar.ir.records import type_of
from autopar.ir.types import example_type

aten = torch.ops.aten

_SHORTEST_SIDE = 16
_ZEN_4 = 25


@functools.cache
def _fewest_products() -> float:
    """Below this, oneDNN's higher cost for each call outweighs its speed."""
    described = Path("/proc/cpuinfo")
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available() and described.exists()):
        return math.inf
    family = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", described.read_text())
    if family is None or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return math.inf
    return 2**21 if int(family[1]) > _ZEN_4 else 2**24


def fewest_rows(sides: Sequence[int], dtype: torch.dtype, device: torch.device) -> int | None:
    """From how many rows on an expert with these sides gains. Only a call knows how many it has."""
    fits = device.type == "cpu" and dtype == torch.float32 and min(sides) >= _SHORTEST_SIDE
    if fits and torch.backends.mkldnn.enabled and _fewest_products() < math.inf:
        return max(_SHORTEST_SIDE, math.ceil(_fewest_products() / math.prod(sides)))
    return None


def is_faster(node: fx.Node, device: torch.device) -> bool:
    """Whether `onednn_mm` should compute this node of a rank's graph."""
    if node.target not in (aten.mm.default, aten.mm.out, aten.addmm.default) or set(node.kwargs) - {"out"}:
        return False
    *bias, a, b = (example_type(type_of(value)) for value in node.args)  # type: ignore[arg-type]
    large = a.numel() * b.shape[1] >= _fewest_products() and min(*a.shape, *b.shape) >= _SHORTEST_SIDE
    fits = device.type == "cpu" and a.dtype == torch.float32 and all(each.shape == b.shape[1:] for each in bias)
    return large and fits and bool(torch.backends.mkldnn.enabled)
