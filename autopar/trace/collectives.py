"""The collectives that a user's loss calls itself.

The graph is one device's, on the whole batch. Only a call that would change nothing there can be left out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from autopar.errors import TraceError

_NAMESPACES = ("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_WAITS = ("barrier", "wait_tensor", "_wrap_tensor_autograd")
_REDUCTIONS = ("allreduce_", "all_reduce")
_BROADCASTS = ("broadcast_", "broadcast")
_EXCHANGES = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")
_IDEMPOTENT = ("avg", "max", "min")


def is_collective(op: Any) -> bool:
    return op.namespace in _NAMESPACES


def check_idle(
    op: Any, args: tuple[Any, ...], has_constant: Callable[[Any], bool], has_replicas: bool, is_wrapped: bool
) -> None:
    name = op.overloadpacket.__name__
    if is_wrapped and name not in _WAITS and dist.get_world_size() > 1:
        raise TraceError(
            f"the wrapped module calls torch.distributed's {name.strip('_')}",
            why="its forward is compiled for one data rank's batch",
            fix="make that call outside the module, or use ap.parallelize, whose loss sees the whole batch",
        )
    if not _is_idle(name, args, has_constant, has_replicas):
        raise TraceError(
            f"the step calls torch.distributed's {name.strip('_')}",
            why="the loss is one device's code on the whole batch, and autopar adds the collectives",
            fix="take out the call and any scaling by the world size, and pass the model without FSDP or DTensor",
        )


def _is_idle(name: str, args: tuple[Any, ...], has_constant: Callable[[Any], bool], has_replicas: bool) -> bool:
    """A step's tensors, such as the buffers that DDP broadcasts, are equal on all ranks. A constant may not be."""
    if name in _WAITS or (name in _REDUCTIONS + _BROADCASTS + _EXCHANGES and dist.get_world_size() == 1):
        return True
    if has_replicas and name in _REDUCTIONS:  # Decentralized replicas each have their own rows.
        return False
    keeps_equal_values = name in _BROADCASTS or (name in _REDUCTIONS and _reduction(args) in _IDEMPOTENT)
    return keeps_equal_values and not has_constant(args[0])


def _reduction(args: tuple[Any, ...]) -> str:
    if isinstance(args[0], Tensor):
        return args[1]
    return dist.ReduceOp.RedOpType(args[2].op()).name.lower()
