"""Whether `torch.utils.checkpoint` is around the code that runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_autograd: Any = torch._C._autograd


def may_run_again() -> bool:
    """The non-reentrant form has hooks for saved tensors. The other is a Function, whose forward has no tangents."""
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_function or _autograd._top_saved_tensors_default_hooks(True) is not None


def runs_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextlib.contextmanager
def without_saving_hooks() -> Iterator[None]:
    """Those of the code around a trace would be handed its fake tensors."""
    outer = []
    while (hooks := _autograd._top_saved_tensors_default_hooks(True)) is not None:
        outer.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(outer):
            _autograd._push_saved_tensors_default_hooks(*hooks)
