"""Lets the ranks of one host compare their calls without a system call, which is slow after a step's compute."""

from __future__ import annotations

import zlib

from torch import Tensor


class CallTable:
    """One word of shared memory per rank, which holds the number of its latest call and a checksum of its record.

    A word is written and read whole, and vouches for no other memory, so it needs no barrier. Two rows take turns: a
    rank writes call n + 2 only after all have written n + 1, and by then all have read n.
    """

    @staticmethod
    def bytes_needed(size: int) -> int:
        return 2 * size * 8

    def __init__(self, memory: Tensor, rank: int, size: int) -> None:
        words = memory.numpy().data.cast("Q")
        self._rows = (words[:size], words[size:])
        self._rank, self._size = rank, size
        self._number = self._word = 0

    def post(self, record: bytes) -> None:
        self._number = number = (self._number + 1) & 0xFFFFFFFF
        self._rows[number & 1][self._rank] = self._word = number << 32 | zlib.crc32(record)

    def agreed(self) -> bool:
        return self._rows[self._number & 1].tolist().count(self._word) == self._size

    def behind(self) -> list[int]:
        """The ranks that have not yet posted as many calls as this one."""
        return [rank for rank, word in enumerate(self._rows[self._number & 1]) if word >> 32 != self._number]
