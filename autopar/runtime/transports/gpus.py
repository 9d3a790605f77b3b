"""Which GPU a rank takes, and whether it has that to itself. This needs torch alone."""

from __future__ import annotations

import os

import torch


def own_gpu(local_rank: int) -> torch.device:
    """The one that the script has made current, or else the host's GPUs in turn.

    GPU 0 is current before anybody chooses, so it counts as no choice.
    """
    return torch.device("cuda", torch.cuda.current_device() or local_rank % torch.cuda.device_count())


def gpu_identity(device: torch.device) -> str:
    """Equal on ranks that NCCL refuses to connect, whatever number each knows the GPU by."""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"
