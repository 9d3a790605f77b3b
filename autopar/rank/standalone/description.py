"""What the driver has to know about an exported step. The folder's `plan.py` makes one `Description`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..layouts import Layout


@dataclass(frozen=True)
class Value:
    """One input of the step: its global shape, and how the ranks hold it."""

    name: str
    role: str
    """One of "batch", "state", "borrowed" (read by the loss, but not among its parameters) and "number"."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout


@dataclass(frozen=True)
class Result:
    """Stands for the step's result with this index."""

    index: int


@dataclass(frozen=True)
class Description:
    mesh: dict[str, int]
    coordinates: list[tuple[int, ...]]
    """Of each rank."""
    groups: dict[tuple[str, ...], list[tuple[int, ...]]]
    """For each set of axes in use: the ranks that differ only along them."""
    device: str
    default_dtype: torch.dtype
    """Of torch, while the step was traced. It decides the dtype of a quotient of integers, for one."""
    arguments: dict[str, str]
    """The loss's parameters, and their kinds."""
    fixed: dict[str, str | None]
    """The arguments that are no tensors, and so are part of the code: their `repr`, if they are plain values."""
    strides: dict[str, tuple[int, ...]]
    """Of the batch, if the code holds only for those."""
    orders: dict[str, tuple[int, ...]]
    """The batch's dims from the outermost in memory, if the code holds for any strides in that order."""
    twins: dict[str, str]
    """The tensors of the batch that were an earlier one, passed again. The code reads that one."""
    inputs: list[Value]
    saved: dict[str, str]
    """For each key of the model's state dict: its input. Tied weights share one."""
    result: Any
    gradients: dict[str, Layout]
    """What a step without an optimizer returns."""
    trained: list[str]
    written: list[int]
    """The batch and borrowed inputs that the step changes."""
    draws: bool
    clip_norm: float | None
    optimizer: str | None
    """A class of `torch.optim`."""
    scheduled: bool
    """Whether it had a scheduler, which is not exported."""
    defaults: dict[str, Any]
    optimized: list[str | None]
    """The optimizer's parameters, in order. None is a frozen one from outside the model."""
    stepped: dict[str, Layout]
    """How the optimizer sees each of them, and holds its state."""
