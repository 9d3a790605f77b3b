"""Measures differences between tensors, and how much of them rounding explains."""

from __future__ import annotations

import math

import torch
from torch import Tensor

SLACK = 32
"""How many times the measured rounding a difference may be."""

PERTURBATIONS = 4
"""How often rounding is measured before a difference counts. One measurement may be small by chance."""


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def is_narrow(value: Tensor) -> bool:
    return epsilon(value.dtype) > epsilon(torch.float32)


def widened(value: Tensor) -> Tensor:
    return value.float() if is_narrow(value) else value


def perturbed(value: Tensor, eps: float, seed: int) -> Tensor:
    if not epsilon(value.dtype):
        return value
    generator = torch.Generator().manual_seed(value.numel() * PERTURBATIONS + seed)
    noise = torch.rand(value.shape, generator=generator, device="cpu") * 2 - 1
    return value + value.nan_to_num(0, 0, 0) * (noise * 2 * eps).to(value)


def differences(first: Tensor, second: Tensor) -> Tensor:
    """Zero where both are the same infinity or both NaN, and infinite where only one is."""
    wide = torch.complex128 if first.is_complex() else torch.float64
    first, second = first.to("cpu", wide), second.to("cpu", wide)
    same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def largest(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() and tensor.dtype != torch.bool else 0.0


def norm(tensor: Tensor) -> float:
    return float(differences(tensor.nan_to_num(0, 0, 0), torch.zeros_like(tensor)).norm())
