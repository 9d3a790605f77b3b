"""The largest sizes that autopar takes. Past them it refuses at once, where it would else run out of time or memory."""

from __future__ import annotations

from typing import NamedTuple

from autopar.errors import SpecError


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, count: int, what: str, **details: object) -> None:
        """`what` leads up to the count, as in "the mesh has"."""
        if count > self.most:
            shown = f"{count:,}" if count < 10**18 else "over 10**18"
            raise SpecError(f"{what} {shown}, but autopar takes at most {self.most:,} {self.unit}", **details)


RANKS = Limit(2**20, "ranks")
RANKS_IN_ONE_PROCESS = Limit(2**12, "ranks in one process")
DEVICES_PER_HOST = Limit(2**10, "devices a host")
AXES = Limit(16, "axes")
MICROBATCHES = Limit(2**14, "microbatches")
JSON_BYTES = 64 * 2**20
