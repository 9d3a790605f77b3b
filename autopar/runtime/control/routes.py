"""Which ranks have a control socket between them, and how a message for all of them travels.

The ranks are split into at most `FAN_OUT` blocks, each of those again, and so on. On each level a rank has a contact
in every other block, which passes its messages on within that block. So up to 16 ranks are all neighbours, and each
of 1,000 has about 40.
"""

from __future__ import annotations

import itertools

FAN_OUT = 16


class Routes:
    def __init__(self, rank: int, size: int) -> None:
        self.contacts: list[int] = []
        """Where this rank's own messages go."""
        self.onward: dict[int, list[int]] = {}
        """For each neighbour that has this rank as a contact: where what comes from it goes next."""
        self.has_relays = size > FAN_OUT
        own = range(size)
        while len(own) > 1:
            count = min(FAN_OUT, len(own))
            bounds = [len(own) * index // count for index in range(count + 1)]
            blocks = [own[start:stop] for start, stop in itertools.pairwise(bounds)]
            own = next(block for block in blocks if rank in block)
            blocks.remove(own)
            offset = rank - own.start
            contacts = [block[offset % len(block)] for block in blocks]
            for targets in (self.contacts, *self.onward.values()):
                targets += contacts
            self.onward |= {sender: [] for block in blocks for sender in block[offset :: len(own)]}
        self.neighbours = sorted({*self.contacts, *self.onward})
