"""The transport between processes: it gives each group the fastest channel that its members can share."""

from __future__ import annotations

import warnings

import torch

from autopar.errors import AutoparWarning, with_details
from autopar.rank.transports.base import Group
from autopar.rank.transports.channels import Channel, ChannelTransport, SoloChannel
from autopar.rank.transports.staged import StagedChannel
from autopar.runtime.control.peers import Peers
from autopar.runtime.transports import segments
from autopar.runtime.transports.gloo import GlooChannel
from autopar.runtime.transports.nccl import NcclChannel
from autopar.runtime.transports.shared import SharedChannel


class ProcessTransport(ChannelTransport):
    """A `Transport` for one rank per process."""

    def __init__(self, peers: Peers, backend: str, device: torch.device, name: str) -> None:
        """`name` sets this transport apart from the others in the store, and is equal on all ranks."""
        super().__init__(peers.rank, device)
        self.backend = backend
        self.can_be_captured = backend == "nccl" or peers.size == 1
        self._is_staged = device.type != "cpu"
        self._peers = peers
        self._name = name
        self._known: set[Group] = set()

    def knows(self, group: Group) -> bool:
        return group in self._known

    def open(self, group: Group) -> None:
        """Blocks until the other members open the group too. A rank outside it only takes note."""
        assert len(set(group)) == len(group) and all(0 <= rank < self._peers.size for rank in group), group
        if self._peers.rank in group:
            self.channels[group] = self._best_channel(group)
        self._known.add(group)

    def _best_channel(self, group: Group) -> Channel:
        name = f"{self._name}/{len(self._known)}"
        if len(group) == 1:
            return SoloChannel()
        if self.backend == "nccl":
            return NcclChannel(self._peers, group, self._device, name)
        on_host = self._host_channel(group, name)
        return StagedChannel(on_host, group.index(self._rank)) if self._is_staged else on_host

    def _host_channel(self, group: Group, name: str) -> Channel:
        peers = self._peers
        if self.backend == "shm" and segments.SUPPORTED and len({peers.places[rank].host for rank in group}) == 1:
            try:
                return SharedChannel(peers, group)
            except segments.Unavailable as reason:
                if peers.rank == group[0]:
                    message = f"the ranks {group} cannot share memory, and use gloo, which is slower"
                    fix = 'backend="gloo" to silence this'
                    warnings.warn(with_details(message, why=reason, fix=fix), AutoparWarning, stacklevel=2)
        return GlooChannel(peers, group, name)
