"""Collectives of one group through shared memory.

Ordinary tensors pass through two small slots per member, a slot at a time. Tensors from `buffer` live in shared
memory and are reduced where they are. Messages between two members go by `mailbox.py`.
"""

from __future__ import annotations

import functools
import mmap
import warnings
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.errors import AutoparWarning, with_details
from autopar.rank.transports.base import Group, Pieces, Reduction, Work
from autopar.rank.transports.channels import Channel
from autopar.rank.transports.pieces import as_pieces, assign, count_of, even_sizes, fill, recut, reduce_into, windows
from autopar.runtime.control.peers import Peers
from autopar.runtime.transports import segments
from autopar.runtime.transports.mailbox import Mailboxes
from autopar.runtime.transports.rounds import Rounds, Steps

SLOT_BYTES = 1 << 20
# Up to here, a second round costs more than it saves by splitting the arithmetic among the members.
_ONE_ROUND_BYTES = 1 << 16
# A reduced block is still in the cache when it is copied to the other members.
_BLOCK_BYTES = 1 << 18


class _Buffer:
    """All members' copies of one buffer, cut into the blocks that this member reduces."""

    def __init__(self, copies: list[Tensor], index: int) -> None:
        self.numel, self.dtype = copies[0].numel(), copies[0].dtype
        sizes = even_sizes(self.numel, len(copies))
        block = _BLOCK_BYTES * torch.get_num_threads() // self.dtype.itemsize
        # Only this member reduces these blocks, so it may choose the order, and puts its own copy first.
        ordered = copies[index:] + copies[:index]
        self.blocks = list(zip(*(copy.split(sizes)[index].split(block) for copy in ordered)))


class SharedChannel(Channel):
    takes_pieces = True

    @torch.inference_mode(False)
    def __init__(self, peers: Peers, group: Group) -> None:
        """Raises `segments.Unavailable` on every member, or on none."""
        self._peers, self._group = peers, group
        self._index, self._count = group.index(peers.rank), len(group)
        count = self._count
        sizes = [2 * count * SLOT_BYTES, Rounds.bytes_needed(count), 2 * count * 8]
        slots, semaphores, notes = segments.share(peers, group, sum(sizes)).split(sizes)
        self._memory = slots.view(2, count, SLOT_BYTES)
        self._notes = notes.view(torch.int64).view(2, count).numpy()  # one number beside each slot
        self._mailboxes = Mailboxes(peers, group)
        self._rounds = Rounds(peers, group, semaphores)
        self._buffers: dict[int, _Buffer] = {}
        self._slots = functools.lru_cache(maxsize=1024)(self._view_slots)

    @torch.inference_mode(False)
    def buffer(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        nbytes = numel * dtype.itemsize
        if nbytes <= _ONE_ROUND_BYTES:
            return None
        stride = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            copies = segments.share(self._peers, self._group, stride * self._count).view(-1, stride)[:, :nbytes]
        except segments.Unavailable as reason:
            if self._index == 0:
                message = "a buffer does not fit in shared memory, so its all-reduce makes an extra copy"
                warnings.warn(with_details(message, why=reason), AutoparWarning, stacklevel=2)
            return None
        # The array gives the tensor a storage of its own, and lives exactly as long as that storage.
        array = copies[self._index].numpy()
        tensor = torch.frombuffer(array, dtype=dtype)
        self._buffers[tensor.data_ptr()] = _Buffer([copy.view(dtype) for copy in copies], self._index)
        weakref.finalize(array, self._buffers.pop, tensor.data_ptr())
        return tensor

    def all_reduce(self, tensor: Tensor, op: Reduction) -> Work:
        buffer = self._buffers.get(tensor.data_ptr())
        if buffer is not None and buffer.numel == tensor.numel() and buffer.dtype == tensor.dtype:
            return self._rounds.start(self._reduce_in_place(buffer, op))
        nbytes = tensor.nbytes
        chunks = (tensor,) if nbytes <= SLOT_BYTES else tensor.split(SLOT_BYTES // tensor.element_size())
        if self._count == 2 or nbytes <= _ONE_ROUND_BYTES:
            return self._rounds.start(self._reduce_everywhere(chunks, op))
        return self._rounds.start(self._reduce_by_pieces(chunks, op))

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sequence[int]) -> Work:
        return self.gather_pieces(as_pieces(out, sizes), [part])

    def reduce_scatter(self, out: Tensor, whole: Tensor, sizes: Sequence[int], op: Reduction) -> Work:
        return self.reduce_pieces(out, as_pieces(whole, sizes), op)

    def gather_pieces(self, outs: Sequence[Pieces], part: Pieces) -> Work:
        assign(outs[self._index], part)
        return self._rounds.start(self._gather(outs, part[0].dtype))

    def reduce_pieces(self, out: Tensor, pieces: Sequence[Pieces], op: Reduction) -> Work:
        return self._rounds.start(self._scatter_reduced(out, pieces, op))

    def all_to_all(self, out: Tensor, pieces: Tensor, out_sizes: Sequence[int], piece_sizes: Sequence[int]) -> Work:
        return self.swap_pieces(as_pieces(out, out_sizes), as_pieces(pieces, piece_sizes))

    def swap_pieces(self, outs: Sequence[Pieces], pieces: Sequence[Pieces]) -> Work:
        return self._rounds.start(self._swap(outs, pieces))

    def broadcast(self, tensor: Tensor, source: int) -> Work:
        return self._rounds.start(self._spread(tensor, source))

    def send(self, tensor: Tensor, member: int) -> Work:
        return self._mailboxes.send(tensor, self._group[member])

    def recv(self, tensor: Tensor, member: int) -> Work:
        return self._mailboxes.recv(tensor, self._group[member])

    @torch.inference_mode(False)
    def _view_slots(self, turn: int, dtype: torch.dtype, numel: int, start: int = 0) -> tuple[Tensor, ...]:
        """The same range of every member's slot. Making views costs more than a small collective, hence the cache."""
        return self._memory[turn].view(dtype)[:, start : start + numel].unbind()

    def _reduce_in_place(self, buffer: _Buffer, op: Reduction) -> Steps:
        yield
        for parts in buffer.blocks:
            reduce_into(parts[0], parts, op)
            for part in parts[1:]:
                part.copy_(parts[0])
        yield

    def _reduce_everywhere(self, chunks: Sequence[Tensor], op: Reduction) -> Steps:
        """Every member does the same arithmetic on the same slots."""
        index = self._index
        for chunk in chunks:
            slots = self._slots(self._rounds.turn, chunk.dtype, chunk.numel())
            slots[index].copy_(chunk)
            yield
            if self._count == 2:
                # Reading the chunk, and not its copy, leaves the cache one array less to hold.
                slots = (slots[0], chunk) if index else (chunk, slots[1])
            reduce_into(chunk, slots, op)

    def _reduce_by_pieces(self, chunks: Sequence[Tensor], op: Reduction) -> Steps:
        """Each member reduces one piece, and then collects the others."""
        index = self._index
        for chunk in chunks:
            sizes = even_sizes(chunk.numel(), self._count)
            turn, dtype = self._rounds.turn, chunk.dtype
            self._slots(turn, dtype, chunk.numel())[index].copy_(chunk)
            yield
            parts = self._slots(turn, dtype, sizes[index], sum(sizes[:index]))
            reduce_into(self._slots(turn ^ 1, dtype, sizes[index])[index], parts, op)
            yield
            for member, piece in enumerate(chunk.split(sizes)):
                piece.copy_(self._slots(turn ^ 1, dtype, sizes[member])[member])

    def _gather(self, outs: Sequence[Pieces], dtype: torch.dtype) -> Steps:
        index = self._index
        for chunks in windows(outs, SLOT_BYTES // dtype.itemsize):
            turn = self._rounds.turn
            if own := chunks[index]:
                torch.cat(tuple(own), out=self._slots(turn, dtype, count_of(own))[index])
            yield
            for member, chunk in enumerate(chunks):
                if chunk and member != index:
                    fill(chunk, self._slots(turn, dtype, count_of(chunk))[member])

    def _spread(self, tensor: Tensor, source: int) -> Steps:
        for chunk in tensor.split(SLOT_BYTES // tensor.element_size()):
            slot = self._slots(self._rounds.turn, chunk.dtype, chunk.numel())[source]
            if self._index == source:
                slot.copy_(chunk)
            yield
            if self._index != source:
                chunk.copy_(slot)

    def _scatter_reduced(self, out: Tensor, pieces: Sequence[Pieces], op: Reduction) -> Steps:
        index, lane = self._index, self._lane(out)
        for number, chunks in enumerate(windows(pieces, lane)):
            turn = self._rounds.turn
            self._fill_lanes(chunks, lane)
            yield
            if own := chunks[index]:
                total = out[number * lane : (number + 1) * lane]
                parts = list(self._slots(turn, out.dtype, total.numel(), index * lane))
                del parts[index]
                reduce_into(total, [own[0] if len(own) == 1 else torch.cat(tuple(own), out=total), *parts], op)

    def _swap(self, outs: Sequence[Pieces], pieces: Sequence[Pieces]) -> Steps:
        index, dtype, lane = self._index, outs[0][0].dtype, self._lane(outs[0][0])
        # No member knows the longest message, which sets the number of rounds, so each notes its own longest.
        notes = self._notes[self._rounds.turn]
        recut(outs[index], pieces[index])
        outs, pieces = ([*each[:index], (), *each[index + 1 :]] for each in (outs, pieces))
        notes[index] = max(map(count_of, pieces))
        leaving, arriving = windows(pieces, lane), windows(outs, lane)
        start, longest = 0, 1
        while start < longest:
            turn = self._rounds.turn
            self._fill_lanes(next(leaving, ()), lane)
            yield
            if start == 0:
                longest = int(notes.max())
            for member, chunk in enumerate(next(arriving, ())):
                if chunk:
                    fill(chunk, self._slots(turn, dtype, count_of(chunk), index * lane)[member])
            start += lane

    def _lane(self, like: Tensor) -> int:
        """How many elements a slot holds for each member."""
        return SLOT_BYTES // self._count // like.element_size()

    def _fill_lanes(self, chunks: Sequence[Pieces], lane: int) -> None:
        """Write what goes to each other member into its lane of this member's slot."""
        for member, chunk in enumerate(chunks):
            if chunk and member != self._index:
                slots = self._slots(self._rounds.turn, chunk[0].dtype, count_of(chunk), member * lane)
                torch.cat(tuple(chunk), out=slots[self._index])
