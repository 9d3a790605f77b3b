"""The seed of each program's random draws, and the key of each call's."""

from __future__ import annotations

import hashlib
import operator
from collections import Counter

import torch

from autopar.rank.checksums import hash_of
from autopar.torch_private import checkpoints
from autopar.torch_private.seeding import latest_seeding

_MOST_KEYS = 2**16


class Seeds:
    """Reads torch's generator without drawing, so that the user's own numbers are those of a plain run.

    Programs that find it in the same state are counted, to tell them apart. `torch.manual_seed` starts the count anew.
    """

    def __init__(self) -> None:
        self._since: tuple[object, ...] = ()
        self._state = b""
        self._given: Counter[bytes] = Counter()

    def next(self, names: str) -> int:
        """For a program whose tensors have these names."""
        state, seeding = torch.get_rng_state().numpy().tobytes(), latest_seeding()
        if state != self._state or any(map(operator.is_not, seeding, self._since)):
            self._state, self._since, self._given = state, seeding, Counter()
        digest = hashlib.blake2b(names.encode()).digest()
        earlier, self._given[digest] = self._given[digest], self._given[digest] + 1
        return hash_of(state + (f"{names} {earlier}" if earlier else names).encode())


class RepeatedKeys:
    """`torch.utils.checkpoint` rewinds torch's generator to get the same draws again, but a key does not come from it.

    So a call that may be repeated draws one number from it, by which the repeat finds that call's key.
    """

    def __init__(self) -> None:
        self._keys: dict[int, int] = {}

    def instead_of(self, key: int) -> int:
        if not (checkpoints.may_run_again() or checkpoints.runs_in_backward()):
            return key
        if len(self._keys) > _MOST_KEYS:
            del self._keys[next(iter(self._keys))]
        return self._keys.setdefault(int(torch.randint(2**62, (), device="cpu")), key)


SEEDS = Seeds()
