"""Lightning takes each process for a data rank. Here those that share one act alike, and count once."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torchmetrics.metric
from torch import Tensor

from autopar import torch_private
from autopar.layout import DATA_AXIS, Mesh
from autopar.runtime.data.parts import data_position


class DataRanks:
    """Every process makes one, once the default group is there."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._has_peers = mesh, dist.is_initialized() and dist.get_world_size() > 1
        self.rank, self.size = data_position(mesh, dist.get_rank() if self._has_peers else None)
        self._are_shared = self._has_peers and self.size < mesh.size
        self._group: Any = None
        """This process and one of each other data rank; None for all processes."""
        if self._are_shared:
            groups = mesh.groups([DATA_AXIS] if DATA_AXIS in mesh.names else [])
            self._group = dist.new_subgroups_by_enumeration([list(group) for group in groups])[0]

    def group_for(self, group: Any) -> Any:
        """What stands for the group that Lightning or the user names."""
        return self._group if group is None or group is dist.group.WORLD else group

    def share_generators(self, device: torch.device) -> None:
        """Shuffling, augmentation and eager noise must be the same within a data rank, seeded or not."""
        if not self._are_shared:
            return
        on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        own = self.rank, random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu
        everyone: list[Any] = [None] * self._mesh.size
        dist.all_gather_object(everyone, own)
        _, of_python, of_numpy, on_cpu, on_gpu = next(each for each in everyone if each[0] == self.rank)
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(on_cpu)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)

    @contextlib.contextmanager
    def counted_once_by_metrics(self) -> Iterator[None]:
        """A metric may belong to a callback, or be made later, and one that holds a group cannot be cloned."""
        if not self._are_shared:
            yield
            return
        gather = functools.partial(self._gather, torchmetrics.metric.gather_all_tensors)
        with torch_private.patched(torchmetrics.metric, "gather_all_tensors", gather):
            yield

    def _gather(self, original: Any, result: Tensor, group: Any = None) -> list[Tensor]:
        return original(result, self.group_for(group))
