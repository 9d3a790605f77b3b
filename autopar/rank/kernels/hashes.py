"""The integer hashes behind random draws. On a GPU each is one kernel, and elsewhere a chain of torch's ops."""

from __future__ import annotations

import functools
import warnings

import torch
from torch import Tensor

from ..errors import AutoparWarning, with_details
from . import fused

_MIX = """
template <typename T> T autopar_mix(T value) {
    unsigned long long x = value;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
    return T(x ^ (x >> 31));
}"""
_MIX_INDEX = f"""{_MIX}
template <typename T> T autopar_mix_index(T seed, T index) {{
    return autopar_mix<T>(T((unsigned long long)seed + ((unsigned long long)index + 1) * 0x9E3779B97F4A7C15ULL));
}}"""
_CROSS = """
template <typename T> T autopar_cross(T row_low, T row_high, T column_low, T column_high) {
    unsigned int bits = (unsigned int)(row_low ^ column_low) * 0x7FEB352DU;
    bits ^= bits >> 15;
    return T((bits + (unsigned int)row_high) * ((unsigned int)column_high | 1U));
}"""


def _is_on_gpu(x: Tensor) -> bool:
    """A trace has a subclass, and must see torch's own ops."""
    return x.is_cuda and type(x) is Tensor and _can_compile(x.device)


@functools.cache
def _can_compile(device: torch.device) -> bool:
    """NVRTC fails where it finds the libraries of another version of CUDA. The chain of ops draws the same bits."""
    probe = torch.zeros((), dtype=torch.int64, device=device)
    try:
        fused.elementwise_kernel(_MIX)(probe)
    except RuntimeError as error:
        why = " ".join(str(error).strip().splitlines()[-2:])  # The kernel's source comes first.
        problem = "NVRTC cannot compile the kernels for random draws, so they run as a chain of ops, which is slower"
        warnings.warn(with_details(problem, why=why), AutoparWarning, stacklevel=2)
        return False
    return True


def mix(x: Tensor) -> Tensor:
    """The finaliser of SplitMix64, on signed integers."""
    if _is_on_gpu(x):
        return fused.elementwise_kernel(_MIX)(x)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    return x ^ ((x >> 31) & (2**33 - 1))


def mix_index(seed: Tensor, index: Tensor) -> Tensor:
    """The number at `index` in SplitMix64's stream from `seed`."""
    if _is_on_gpu(seed):
        return fused.elementwise_kernel(_MIX_INDEX)(seed, index)
    return mix(seed + (index + 1) * (0x9E3779B97F4A7C15 - 2**64))


def cross(rows: Tensor, columns: Tensor) -> Tensor:
    """32 bits for each element, from 64 for each row [..., 1] and for each column.

    The high halves keep apart two rows or columns whose low halves agree, as some do among 100,000.
    """
    if _is_on_gpu(rows):
        halves = (half for x in (rows, columns) for half in x.unsqueeze(-1).view(torch.int32).unbind(-1))
        return fused.elementwise_kernel(_CROSS)(*halves)
    bits = (rows.to(torch.int32) ^ columns.to(torch.int32)).mul_(0x7FEB352D)
    bits ^= (bits >> 15).bitwise_and_(2**17 - 1)
    return bits.add_((rows >> 32).to(torch.int32)).mul_((columns >> 32).to(torch.int32) | 1)
