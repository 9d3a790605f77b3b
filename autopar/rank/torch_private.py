"""The private torch names that a rank's code uses, apart from the kernels in `kernels/fused.py`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor
from torch._ops import OpOverload
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import _disable_current_modes

# What a backend of torch.distributed needs when it is used without a registered process group


def nccl_options(name: str, ranks: Sequence[int], timeout: timedelta) -> Any:
    """The watchdog reads the timeout from here, and ignores the one in a collective's own options."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout, options.group_name, options.global_ranks_in_group = timeout, name, list(ranks)  # type: ignore[assignment]
    return options


def set_nccl_timeout(backend: Any, timeout: timedelta) -> None:
    backend.options._timeout = timeout


def gather_into_tensor(backend: Any) -> Callable[..., Any]:
    """What `dist.all_gather_into_tensor` calls."""
    return backend._allgather_base


def reduce_scatter_tensor(backend: Any) -> Callable[..., Any]:
    """What `dist.reduce_scatter_tensor` calls."""
    return backend._reduce_scatter_base


# Operators


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """Run real tensor code in the middle of a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Also inside an op's kernel, where the dispatcher has turned it off."""
    keys = torch._C.DispatchKey
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
    ):
        yield


@functools.cache
def schema(op: Any) -> Any:
    """An op's schema, or None for a Python function."""
    return op._schema if isinstance(op, OpOverload) else None


@functools.cache
def arguments(op: Any) -> list[Any]:
    return list(schema(op).arguments)


def call_flat(op: Any, values: Sequence[Any]) -> Any:
    """Call an op with what `flat_arguments` gave."""
    named = list(zip(arguments(op), values))
    return op(*(v for a, v in named if not a.kwarg_only), **{a.name: v for a, v in named if a.kwarg_only})


# Optimizers


def optimizer_hook_tables(optimizer: torch.optim.Optimizer) -> list[str]:
    """The attributes that hold an optimizer's hooks."""
    return [name for name in vars(optimizer) if name.startswith("_optimizer_") and name.endswith("_hooks")]


def global_step_hooks() -> list[Any]:
    """Without the one by which torch's profiler counts steps."""
    hooks = [*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values()]
    return [hook for hook in hooks if getattr(hook, "__module__", None) != "torch.profiler"]


def multiply_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """In place, in few kernel launches."""
    torch._foreach_mul_(list(tensors), factor)


def count_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell learning-rate schedulers that the optimizer has stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
