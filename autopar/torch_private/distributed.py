"""The private names of torch.distributed that a backend needs when it is used without a registered process group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist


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
