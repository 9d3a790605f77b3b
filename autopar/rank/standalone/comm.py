"""An exported rank's way to its peers. torchrun watches over the processes, so this only connects and waits."""

from __future__ import annotations

import atexit
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..collectives import Comm, finish, gather_whole
from ..errors import LaunchError, RankError
from ..layouts import Cut, Layout
from ..shards import shard_of
from ..transports.backends import GlooCollectives, NcclCollectives, connect_nccl, gpu_identity, own_gpu
from ..transports.base import Group
from ..transports.channels import ChannelTransport, SoloChannel
from ..transports.staged import StagedChannel
from .folder import Description

# Closing a group takes all of its ranks, so a process keeps its channels for all of its trainers.
_CHANNELS: dict[tuple[Group, torch.device], Any] = {}


class Connection(Comm):
    def __init__(self, plan: Description, timeout: float) -> None:
        size, patience = len(plan.coordinates), timedelta(seconds=timeout)
        _check_world(plan)
        device = _own_device(plan.device)
        if size > 1 and not dist.is_initialized():
            dist.init_process_group("gloo", timeout=patience)
            atexit.register(_end_default_group)
        if not _CHANNELS:
            atexit.register(_close_channels)
        super().__init__(dist.get_rank() if size > 1 else 0, device, plan.groups.__getitem__)
        self.coordinates, self._names, self._world = plan.coordinates[self.rank], list(plan.mesh), tuple(range(size))
        self.transport = ChannelTransport(self.rank, device)
        for group in (self._world, *(self.group(axes)[0] for axes in plan.groups)):
            if (group, device) not in _CHANNELS:
                _CHANNELS[group, device] = _open_channel(group, device, timeout)
            self.transport.channels[group] = _CHANNELS[group, device]

    def shard(self, tensor: Tensor, layout: Layout, copy: bool = False) -> Tensor:
        """This rank's part of a whole tensor."""
        return shard_of(tensor.detach(), layout, self.coordinates).to(self.device, copy=copy)

    def whole(self, shard: Tensor, layout: Layout) -> Tensor:
        """A new, whole tensor from every rank's part."""
        if not any(isinstance(each, Cut) for each in layout):
            return shard.clone(memory_format=torch.contiguous_format)
        return finish(gather_whole(self, shard, layout, self._names, self.coordinates))

    def compare(self, number: int, problem: str, fix: str) -> None:
        """Wait for all ranks, and raise on each of them unless they pass the same number."""
        own, size = torch.tensor([number], device=self.device), len(self._world)
        self.transport.all_gather(self._world, numbers := own.new_empty(size), own, [1] * size).wait()
        if others := (numbers != numbers[0]).nonzero().flatten().tolist():
            raise RankError(f"rank 0 and rank {others[0]} {problem}", fix=fix)


def _open_channel(group: Group, device: torch.device, timeout: float) -> Any:
    if len(group) == 1:
        return SoloChannel()
    assert dist.group.WORLD is not None
    store, name, rank = dist.group.WORLD.get_group_store(), f"exported/{device.type}/{group}", dist.get_rank()
    if device.type == "cuda" and not _share_gpus(store, device):
        return NcclCollectives(connect_nccl(store, name, group, rank, device, timeout))
    own_store, patience = dist.PrefixStore(name, store), timedelta(seconds=timeout)
    on_host = GlooCollectives(dist.ProcessGroupGloo(own_store, group.index(rank), len(group), patience))
    return on_host if device.type == "cpu" else StagedChannel(on_host, group.index(rank))


def _share_gpus(store: dist.Store, device: torch.device) -> bool:
    """Whether any two ranks are on one GPU, which NCCL refuses."""
    keys = [f"exported/gpu/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], gpu_identity(device))
    return len(set(store.multi_get(keys))) < len(keys)


def _check_world(plan: Description) -> None:
    size = len(plan.coordinates)
    launched = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE") or 1)
    if launched != size:
        raise LaunchError(
            f"this step was exported for {size} rank{'s' if size > 1 else ''}, but the job has {launched}",
            mesh=", ".join(f"{name}={length}" for name, length in plan.mesh.items()),
            fix=f"torchrun --nproc-per-node {size} train.py, or export again for another mesh",
        )


def _own_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise LaunchError("this step was exported for CUDA, which is not available here", fix='export for device="cpu"')
    device = own_gpu(int(os.environ.get("LOCAL_RANK") or 0))
    torch.cuda.set_device(device)
    return device


def _close_channels() -> None:
    """NCCL's shutdown waits for what is queued. A thread of gloo that outlived Python would abort the process."""
    has_raised = hasattr(sys, "last_value")  # The peers may then never join what this rank has queued.
    for channel in reversed(_CHANNELS.values()):
        if isinstance(channel, NcclCollectives):
            channel.backend.abort() if has_raised else channel.backend.shutdown()
        vars(channel).clear()


def _end_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
