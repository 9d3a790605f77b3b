"""Where the present value of a user's tensor is: in the tensor itself, or in the shards of some programs."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.layout import Layout, Mesh
from autopar.layout.layout import is_apart, together
from autopar.rank.checksums import checksum
from autopar.rank.shards import shard_of
from autopar.runtime.executors import Executor
from autopar.runtime.state.gradient import gradient_of
from autopar.runtime.state.release import empty, note_owner, refill, release
from autopar.runtime.state.sharded import Arrangement as Arrangement
from autopar.runtime.state.sharded import Sharded as Sharded
from autopar.runtime.state.sharded import own_shards as own_shards
from autopar.runtime.state.sharded import place_of as place_of

_MOST_BYTES_ON_HOST = 16 << 20


class Phase(enum.Enum):
    PLAIN = "in the user's tensor, where rank 0's counts"
    LOADED = "in shards as a file was read, which give way to the first layout that a program asks for"
    SHARDED = "in the shards of programs: one copy for each layout that was asked for since the last write"
    LENT = "in the user's tensor on one rank, while the others' stay released"


Holding = tuple[Phase, Executor, Layout]
"""How shards were held."""

_LEGAL_MOVES: dict[str, dict[Phase, tuple[Phase, ...]]] = {
    "shards": dict.fromkeys(Phase, (Phase.SHARDED,)),
    "restore": dict.fromkeys(Phase, (Phase.LOADED,)) | {Phase.SHARDED: (Phase.LOADED, Phase.SHARDED)},
    "written": dict.fromkeys((Phase.LOADED, Phase.SHARDED), (Phase.SHARDED,)),
    "give_back": dict.fromkeys((Phase.LOADED, Phase.SHARDED, Phase.LENT), (Phase.PLAIN, Phase.LENT)),
    "take_again": {Phase.PLAIN: (Phase.LOADED, Phase.SHARDED)},
}
"""For each move: the phases that it may start in, and where it may lead from each."""


class ShardedState:
    """One tensor's value. Every program that reads the tensor shares this, so all of them see the present one.

        move        from                    to
        shards      any                     SHARDED, unless it is already held as it is asked for
        restore     any                     LOADED; but it stays SHARDED if a program holds it so
        written     LOADED, SHARDED         SHARDED, in that one copy
        give_back   LOADED, SHARDED, LENT   PLAIN, or LENT if some processes do not get it
        take_again  PLAIN                   LOADED or SHARDED, as it was before `give_back`

    The other methods leave the phase as it is. Outside PLAIN, the user's tensor is released on at least one rank.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Callable[[], Tensor] = weakref.ref(tensor)  # type: ignore[assignment]
        self._phase = Phase.PLAIN
        self._copies: dict[Arrangement, Sharded] = {}
        self._lent_to = 0
        self._aside: Sharded | None = None
        """Shards that were `Apart`, while the user's tensor has their average."""
        self._attachment: object = None
        self._has_changed = self._is_agreed = False
        self._is_filled = False
        """Whether the released tensor has kept its values, for a backward of the user's."""
        self._fingerprint = -1, 0
        self._on_host: dict[int | None, Tensor] = {}
        """By replica: a small value that a step's Python reads, until it changes."""
        self.writes = 0
        """Counts the changes in place, which would spoil a backward that has yet to read the old value."""

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def is_taken(self) -> bool:
        return self._phase is not Phase.PLAIN

    @property
    def has_changed(self) -> bool:
        """Whether a step has written the tensor."""
        return self._has_changed

    @property
    def attachment(self) -> object:
        return self._attachment

    @property
    def holding(self) -> Holding | None:
        return next(((self._phase, copy.executor, copy.layout) for copy in self._copies.values()), None)

    # Moves

    def shards(self, place: Arrangement, executor: Executor, name: str) -> list[Tensor]:
        """The value as a program holds it. The first program to ask takes it from the user's tensor."""
        copy = self._copies.get(place)
        if copy is None:
            own = self.apart(executor)
            made = own.laid_out(place, executor) if own else own_shards(self._whole(executor), place.layout, executor)
            release(self._tensor(), name)
            kept = self._copies if self._phase is Phase.SHARDED else {}
            if own and not is_apart(place.layout):
                kept[place_of(own.executor, own.layout)] = own
            copy = kept[place] = Sharded(executor, place.layout, made)
            self._move("shards", Phase.SHARDED, kept)
        return copy.shards

    def restore(self, value: Sharded, name: str, has_changed: bool = False) -> None:
        """Take these shards as the value. The user's tensor may be on the meta device."""
        tensor, place = self._tensor(), place_of(value.executor, value.layout)
        if tensor.is_meta:
            refill(tensor, torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape))
        release(tensor, name)
        self._move("restore", self._phase if place in self._copies else Phase.LOADED, {place: value})
        self._attachment, self._has_changed = None, self._has_changed or has_changed

    def written(self, place: Arrangement) -> None:
        """Note that the shards in `place` have changed, which outdates any others."""
        self._has_changed = True
        self._note_write()
        if len(self._copies) > 1 or self._phase is not Phase.SHARDED:
            if len(self._copies) > 1 and not is_apart(place.layout):
                self._attachment = None
            self._move("written", Phase.SHARDED, {each: copy for each, copy in self._copies.items() if each is place})

    def give_back(self, executor: Executor, rank: int | None = None) -> None:
        """Put the value into the user's tensor, on one rank or all, and drop the shards."""
        if self.is_taken:
            if (gradient := gradient_of(self._tensor())) is not None:
                gradient.read()  # To reduce it later would take the weight again.
            value, aside = self.whole(executor), self.apart(executor)
            to_all = rank is None or len(executor.comms) == executor.mesh.size
            self._move("give_back", Phase.PLAIN if to_all else Phase.LENT, {})
            self._aside, self._lent_to = aside, rank or 0
            if executor.receives(rank):
                refill(self._tensor(), value)

    def take_again(self, holding: Holding, name: str, has_changed: bool) -> None:
        """Undo `give_back` without communication: each process takes its shards from its own tensor."""
        (phase, executor, layout), tensor = holding, self._tensor()
        if has_changed:
            self._aside = self._attachment = None
            self._has_changed, self.writes = True, self.writes + 1
        if (value := self._aside) is None:
            layout = together(layout)
            value = Sharded(executor, layout, own_shards(tensor.detach().to(executor.device), layout, executor))
        release(tensor, name)
        self._move("take_again", phase, {place_of(value.executor, value.layout): value})
        empty(tensor)

    def _move(self, move: str, to: Phase, copies: dict[Arrangement, Sharded]) -> None:
        assert to in _LEGAL_MOVES[move].get(self._phase, ()), f"{move} cannot lead from {self._phase} to {to}"
        assert bool(copies) == (to in (Phase.LOADED, Phase.SHARDED)), f"{move} leaves {len(copies)} copies in {to}"
        self._phase, self._copies, self._aside = to, copies, None
        self._on_host.clear()
        if move not in ("written", "give_back"):
            self._is_filled = note_owner(self._tensor(), self)

    # Within a phase

    def assign(self, value: Tensor) -> None:
        """Set the value from a whole tensor that every rank has."""
        self._attachment = None
        self._note_write()
        if not self._copies:
            self._tensor().detach().copy_(value)
        for copy in self._copies.values():
            for comm, shard in zip(copy.executor.comms, copy.shards):
                shard.copy_(shard_of(value, copy.layout, comm.coordinates))

    def for_eager_use(self) -> tuple[Arrangement, Sharded] | None:
        """The copy that the user's code reads, unless there is none or the replicas differ."""
        if len(self._copies) > 1 and any(is_apart(place.layout) for place in self._copies):
            return None
        return next((each for each in self._copies.items() if not is_apart(each[0].layout)), None)

    def for_eager_write(self) -> Sharded:
        """That copy, which is about to change. This outdates any others."""
        place, copy = next(iter(self._copies.items()))
        self._copies, self._attachment, self._has_changed = {place: copy}, None, True
        self._note_write()
        return copy

    def _note_write(self) -> None:
        self.writes += 1
        self._on_host.clear()
        if self._is_filled and self._copies:
            empty(self._tensor())
        self._is_filled = False

    def attach(self, attachment: object) -> None:
        """Keep this with the value, until anything but a step on shards that are `Apart` sets another."""
        self._attachment = attachment

    def agree(self, executor: Executor) -> None:
        """Give every rank rank 0's value of a borrowed tensor, once."""
        tensor = self._tensor()
        if not (self.is_taken or self._is_agreed or tensor.is_meta):
            value = executor.from_rank(tensor.detach(), 0).to(tensor.device)
            if executor.process_rank and not torch.equal(value, tensor):
                self.assign(value)
            self._is_agreed = len(executor.comms) < executor.mesh.size

    def fingerprint(self) -> int:
        """Of a borrowed tensor that the ranks have agreed on, and that the user may change on each of them."""
        if self.is_taken or not self._is_agreed:
            return 0
        tensor = self._tensor()
        if self._fingerprint[0] != (version := torch_private.version(tensor)):
            self._fingerprint = version, checksum(tensor)
        return self._fingerprint[1]

    def layout_on(self, mesh: Mesh) -> Layout | None:
        layouts = (together(place.layout) for place in self._copies if place.mesh == mesh)
        return next(layouts, None) if self._phase is Phase.SHARDED else None

    def place_for(self, wanted: Arrangement) -> Arrangement:
        """A place that has the value on the same ranks, or else `wanted`."""
        return next((place for place in self._copies if place.ranks == wanted.ranks), wanted)

    def apart(self, executor: Executor) -> Sharded | None:
        """The shards that are `Apart`, if any. They go on after a `give_back`, unless the user has set other values."""
        for copy in self._copies.values():
            if is_apart(copy.layout):
                return copy
        if self._aside and not _same_bits(self._whole(executor), self._aside.whole()):
            self._aside = self._attachment = None
        return self._aside

    def sharded(self, executor: Executor) -> Sharded:
        """The value for reading, without communication if a program holds it."""
        copy = self.apart(executor) or next(iter(self._copies.values()), None)
        return copy or Sharded.replicated(self._whole(executor), executor)

    def whole(self, executor: Executor) -> Tensor:
        """A copy of the value, on every rank."""
        return self._whole(executor) if self._copies else self._whole(executor).clone()

    def at_hand(self, replica: int | None) -> Tensor | None:
        """The whole value for reading, if that takes no communication."""
        if replica in self._on_host:
            return self._on_host[replica]
        if any(is_apart(copy.layout) for copy in self._copies.values()):
            return None  # Any other copy has only the replicas' average.
        for copy in self._copies.values():
            if not any(copy.layout):
                return self._kept(copy.shards[0], replica)
        return self._tensor().detach() if self._is_agreed and not (self.is_taken or self._aside) else None

    def for_reading(self, executor: Executor, replica: int | None) -> Tensor:
        return self._kept(self.sharded(executor).whole(replica), replica)

    def _kept(self, value: Tensor, replica: int | None) -> Tensor:
        if value.nbytes > _MOST_BYTES_ON_HOST:
            return value
        value = value.to("cpu", copy=True)
        if self._copies:  # The user's own tensor may change unseen.
            self._on_host[replica] = value
        return value

    def _whole(self, executor: Executor) -> Tensor:
        for copy in self._copies.values():
            return copy.whole().to(executor.device)
        with torch_private.no_torch_function():
            return executor.from_rank(self._tensor().detach(), self._lent_to if self._phase is Phase.LENT else 0)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return bool(torch.isclose(first, second.to(first.device), rtol=0, atol=0, equal_nan=True).all())


_STATES = WeakIdKeyDictionary()


def sharded_state(tensor: Tensor) -> ShardedState:
    if tensor not in _STATES:
        _STATES[tensor] = ShardedState(tensor)
    return _STATES[tensor]
