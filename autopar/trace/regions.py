"""`recompute`, and how the trace tells which region an op belongs to."""

from __future__ import annotations

import fnmatch
import functools
import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, TypeVar

from torch import nn
from torch.utils.checkpoint import checkpoint

from autopar import torch_private
from autopar.errors import SpecError
from autopar.trace.source import nearest_names

_F = TypeVar("_F", bound=Callable[..., Any])
_MARK = "_autopar_recompute"


def recompute(fn_or_module: _F) -> _F:
    """Mark a function or a module to be run again in backward, so that forward need not keep its values.

    A module is marked in place and returned; a function is wrapped. Outside autopar the mark has no effect.
    """
    if isinstance(fn_or_module, nn.Module):
        for module in _called(fn_or_module):
            vars(module)[_MARK] = True
        return fn_or_module
    if not callable(fn_or_module):
        raise SpecError(f"recompute takes a function or a module, not {type(fn_or_module).__name__}")

    @functools.wraps(fn_or_module, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return fn_or_module(*args, **kwargs)

    return recomputed  # type: ignore[return-value]


_CHECKPOINT = inspect.unwrap(checkpoint).__code__
_REGION_CODE = {recompute(len).__code__, _CHECKPOINT}


def _called(module: nn.Module) -> list[nn.Module]:
    """A list of layers is never called itself, so it stands for its layers."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [inner for child in module.children() for inner in _called(child)]
    return [module]


def matching_modules(patterns: Sequence[str], modules: Iterable[tuple[str, nn.Module]]) -> list[nn.Module]:
    named = [(name, module) for name, module in modules if name]
    found = []
    for pattern in patterns:
        matches = [module for name, module in named if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            fix = nearest_names(pattern, [name for name, _ in named])
            raise SpecError(f'the recompute pattern "{pattern}" matches no module', fix=fix)
        found += [inner for module in matches for inner in _called(module)]
    return found


class Regions:
    """Numbers each call of a recomputed function or module, from 1. In nested ones, the outermost counts."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = set(map(id, modules))
        self._numbers: dict[FrameType, int] = {}
        self.reentrant: Counter[int] = Counter()
        """By region: how many calls of the reentrant `checkpoint` it has, each with a backward pass of its own."""

    def current(self) -> int:
        """The region that the calling code is in, or 0. Reading the stack needs no hook in the user's modules."""
        callers = []
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if frame in self._numbers:
                break
            if frame.f_code is torch_private.MODULE_CALL or frame.f_code in _REGION_CODE:
                callers.append(frame)
        region = self._numbers.get(frame, 0)
        for frame in reversed(callers):
            module = frame.f_locals["self"] if frame.f_code is torch_private.MODULE_CALL else None
            if not region and (module is None or id(module) in self._modules or _MARK in vars(module)):
                region = len(self._numbers) + 1
            self._numbers[frame] = region
            if frame.f_code is _CHECKPOINT and frame.f_locals["use_reentrant"] is not False:
                self.reentrant[region] += 1
        return region
