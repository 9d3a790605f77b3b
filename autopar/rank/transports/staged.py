"""Moves a GPU's tensors over a channel for the CPU, by way of the host.

It is for ranks that share a GPU, which NCCL refuses. Each start waits for the device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Reduction, Work
from .channels import Channel, Once


class StagedChannel(Channel):
    def __init__(self, on_host: Any, index: int) -> None:
        """`index` is this rank's place in the group."""
        self.on_host, self._index = on_host, index

    def all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        staged = _host_copy(tensor)
        return _copied_back(self.on_host.all_reduce(staged, op), staged, tensor)

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        staged = _host_room(out)
        return _copied_back(self.on_host.all_gather(staged, _host_copy(part), sizes), staged, out)

    def reduce_scatter(self, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        staged = _host_room(out)
        return _copied_back(self.on_host.reduce_scatter(staged, _host_copy(whole), sizes, op), staged, out)

    def all_to_all(self, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]) -> Work:
        staged = _host_room(out)
        return _copied_back(self.on_host.all_to_all(staged, _host_copy(pieces), out_sizes, piece_sizes), staged, out)

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        if source == self._index:
            return self.on_host.broadcast(_host_copy(tensor), source)
        staged = _host_room(tensor)
        return _copied_back(self.on_host.broadcast(staged, source), staged, tensor)

    def send(self, tensor: Tensor, member: int) -> Work:
        return self.on_host.send(_host_copy(tensor), member)

    def recv(self, tensor: Tensor, member: int) -> Work:
        staged = _host_room(tensor)
        return _copied_back(self.on_host.recv(staged, member), staged, tensor)


def _host_room(like: Tensor) -> Tensor:
    return torch.empty(like.numel(), dtype=like.dtype, device="cpu")


def _host_copy(tensor: Tensor) -> Tensor:
    return _host_room(tensor).copy_(tensor)


def _copied_back(work: Work, staged: Tensor, tensor: Tensor) -> Work:
    return Once(work, then=lambda: tensor.copy_(staged))
