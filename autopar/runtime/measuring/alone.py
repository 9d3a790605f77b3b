"""Runs one rank of a mesh with no peers. Its collectives only copy, so its costs are real and its results are not."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.ir.cluster import Cluster
from autopar.ir.rank_program import Task
from autopar.layout import Mesh
from autopar.rank.collectives import finish
from autopar.rank.flat import copy_all
from autopar.rank.transports.base import Group, Pieces, Reduction
from autopar.runtime.executors import Executor, RankComm

_NOISE_ELEMENTS = 2**12


class _Done:
    def wait(self) -> None:
        """The copy was made when the collective started."""


_DONE = _Done()


class CopyingTransport:
    """Every peer seems to hold what this rank does, so that what arrives is as valid as that, indices included."""

    can_be_captured = True

    def __init__(self, rank: int, device: torch.device, takes_pieces: bool) -> None:
        self._rank, self._device, self._takes_pieces = rank, device, takes_pieces

    def buffer(self, group: Group, numel: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(numel, dtype=dtype, device=self._device)

    def takes_pieces(self, group: Group) -> bool:
        return self._takes_pieces

    def all_reduce(self, group: Group, tensor: Tensor, op: Reduction) -> _Done:
        return _DONE

    def all_gather(self, group: Group, out: Tensor, part: Tensor, sizes: Sequence[int]) -> _Done:
        start = sum(sizes[: group.index(self._rank)])
        if len(part) and part.data_ptr() == out[start:].data_ptr():  # A gather in place.
            _fill(out[:start], part)
            return _fill(out[start + len(part) :], part)
        return _fill(out, part)

    def reduce_scatter(self, group: Group, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> _Done:
        own = whole.split(list(sizes))[group.index(self._rank)]
        return _DONE if own.data_ptr() == out.data_ptr() else _fill(out, own)

    def all_to_all(
        self, group: Group, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]
    ) -> _Done:
        return _fill(out, pieces)

    def broadcast(self, group: Group, tensor: Tensor, source: int) -> _Done:
        return _DONE if source == self._rank else self.recv(group, tensor, source)

    def send(self, group: Group, tensor: Tensor, peer: int) -> _Done:
        return _DONE

    def recv(self, group: Group, tensor: Tensor, peer: int) -> _Done:
        return _fill(tensor, tensor[:0])

    def gather_pieces(self, group: Group, outs: Sequence[Pieces], part: Pieces) -> _Done:
        for places in outs:
            for place, piece in zip(places, part):
                if place.data_ptr() != piece.data_ptr():
                    _fill(place, piece)
        return _DONE

    def reduce_pieces(self, group: Group, out: Tensor, pieces: Sequence[Pieces], op: Reduction) -> _Done:
        torch.cat(list(pieces[group.index(self._rank)]), out=out)
        return _DONE

    def swap_pieces(self, group: Group, outs: Sequence[Pieces], pieces: Sequence[Pieces]) -> _Done:
        for places, sent in zip(outs, pieces):
            for place, piece in zip(places, itertools.cycle(sent)):
                _fill(place, piece)
        return _DONE


def _fill(out: Tensor, source: Tensor) -> _Done:
    """Repeat the flat `source`, or noise if it is empty, until `out` is full."""
    source = source if len(source) else _noise(out.dtype, out.device)
    times, rest = divmod(len(out), len(source))
    if times:
        copy_all([out[: len(out) - rest].view(times, -1)], [source])
    if rest:
        out[-rest:].copy_(source[:rest])
    return _DONE


@functools.cache
def _noise(dtype: torch.dtype, device: torch.device) -> Tensor:
    return made_up((_NOISE_ELEMENTS,), dtype, device)


def made_up(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Values that any op accepts: real numbers from 0 to 1, the index 0, and masks that keep everything."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.rand(tuple(shape), dtype=dtype if dtype.itemsize > 1 else None, device=device).to(dtype)
    return torch.full(tuple(shape), dtype == torch.bool, dtype=dtype, device=device)


class LoneExecutor(Executor):
    """One rank, placed on a host of `cluster`."""

    def __init__(self, mesh: Mesh, device: torch.device, rank: int, cluster: Cluster) -> None:
        self._rank, self._cluster = rank, cluster
        super().__init__(mesh, device)

    def _connect(self) -> None:
        transport = CopyingTransport(self._rank, self.device, self._cluster.shared_memory)
        self.comms = self.comms or [RankComm(self.mesh, self._rank, transport, self.device)]

    def run(self, tasks: Sequence[Task]) -> list[Any]:
        return list(map(finish, tasks))

    def host_of(self, rank: int) -> str:
        return str(rank // self._cluster.devices_per_host)

    def every_rank(self, value: object) -> list[Any]:
        return [value] * self.mesh.size
