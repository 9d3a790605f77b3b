"""Runs large float32 matrix products on oneDNN where torch's default, MKL, leaves half of the processor idle.

MKL uses AVX-512 only on Intel's processors. On an AMD EPYC one core reaches 80 GFLOP/s with it, and 130 to 185 with
oneDNN, which torch also ships. The choice depends on shapes and the processor, never on a timing, so that replicas
compute the same bits. `torch.backends.mkldnn.enabled = False` turns it off.
"""

from __future__ import annotations

import functools
from pathlib import Path

import torch
from torch import Tensor, fx

from autopar import torch_private

aten = torch.ops.aten

# Below these, oneDNN's higher cost for each call outweighs its speed.
_FEWEST_PRODUCTS = 2**21
_SHORTEST_SIDE = 16


@functools.cache
def _processor_gains() -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    described = Path("/proc/cpuinfo")
    is_amd = described.exists() and "AuthenticAMD" in described.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_faster(node: fx.Node, device: torch.device) -> bool:
    """Whether `onednn_mm` should compute this node of a rank's graph."""
    if node.target not in (aten.mm.default, aten.mm.out, aten.addmm.default) or set(node.kwargs) - {"out"}:
        return False
    *bias, a, b = (value.meta["val"] for value in node.args)  # type: ignore[union-attr]
    large = a.numel() * b.shape[1] >= _FEWEST_PRODUCTS and min(*a.shape, *b.shape) >= _SHORTEST_SIDE
    fits = device.type == "cpu" and a.dtype == torch.float32 and all(each.shape == b.shape[1:] for each in bias)
    return large and fits and bool(torch.backends.mkldnn.enabled) and _processor_gains()


def onednn_mm(a: Tensor, b: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b + bias`."""
    weight = b.t() if b.is_contiguous() else b.t().contiguous()
    product = torch_private.onednn_linear(a.contiguous(), weight, None if bias is None else bias.contiguous())
    return product if out is None else out.copy_(product)
