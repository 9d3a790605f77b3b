"""A decentralized run's replicas in a checkpoint: stacked along a new first dim, beside their average."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from autopar.errors import with_details
from autopar.ir.state import State
from autopar.layout import DATA_AXIS, Cut, Layout, Mesh, Owners
from autopar.layout.layout import apart, is_apart, together, with_placement
from autopar.rank import averaging
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.metadata import Key
from autopar.runtime.checkpoint.reader import Checkpoint
from autopar.runtime.executors import Executor
from autopar.runtime.replicas.ring import Ring, ring_of
from autopar.runtime.state.sharded_state import Sharded, sharded_state

SECTION = "replicas"
_SIDES = ("own", "left", "right")


def stored_forms(keys: list[Key], value: object, executor: Executor) -> Iterator[tuple[list[Key], object]]:
    """A value that differs between replicas is stored twice, so that any reader finds the average where it looks."""
    if isinstance(value, Sharded) and is_apart((value := value.on(executor)).layout):
        yield keys, Sharded(executor, *executor.merged(value.shards, value.layout))
        yield [(SECTION, *keys[0])], _stacked(value)
    else:
        yield keys, value


def stored_ring(state: State, executor: Executor) -> Iterator[tuple[list[Key], object]]:
    if (ring := ring_of(state.tensor)) and ring.sides[0].executor.mesh == executor.mesh:
        yield [(SECTION, "ring", state.name, "hosts")], [list(host) for host in ring.hosts]
        for side, value in zip(_SIDES, ring.sides):
            yield [(SECTION, "ring", state.name, side)], _stacked(value.on(executor))


class SavedReplicas:
    """They are resumed only by as many replicas. Any other program takes their average."""

    def __init__(self, checkpoint: Checkpoint, executor: Executor, replicas: int | None) -> None:
        self._checkpoint, self._executor, self._wanted = checkpoint, executor, replicas
        self._rings: dict[State, Ring | None] = {}
        # After the user has set every weight, the replicas differ only in their optimizers' state.
        parts = [("model",), ("buffers",), *(("optimizer", "state", name) for name in checkpoint.names("model"))]
        stacks = ((SECTION, *part, name) for part in parts for name in checkpoint.names(SECTION, *part))
        self.count = next((self._stored(key).shape[0] for key in stacks if self._stored(key).shape), None)
        self.resumes = self.count is not None and self.count == replicas

    def note(self, path: object) -> str:
        """A warning for the user, if one is due."""
        problem = f'the checkpoint "{path}" has {self.count} replicas, so their average was loaded'
        why = f"this program has {self._wanted or 'no sync'}"
        return with_details(problem, why=why) if self.count and not self.resumes else ""

    def read_weight(self, state: State, key: Key, stored: Stored, layout: Layout) -> Sharded:
        if self.resumes:  # A replica needs all of the tensor.
            layout = together(apart(layout, self._executor.mesh))
            self._rings[state] = self._ring(state.name, stored, layout, averaging.wide(state.tensor))
        dtype = state.tensor.dtype
        return self.read(key, stored, layout, dtype) or stored.sharded(layout, self._executor, dtype)

    def commit(self) -> None:
        """After the weights are restored."""
        for state, ring in self._rings.items():
            sharded_state(state.tensor).attach(ring)

    def read(self, key: Key, like: Stored, layout: Layout, dtype: torch.dtype) -> Sharded | None:
        """Each replica's own value of what `like` is the average of, if there is one to resume."""
        if not self.resumes or (SECTION, *key) not in self._checkpoint:
            return None
        stored, mesh = self._stored((SECTION, *key)), self._executor.mesh
        if stored.shape != (self.count, *like.shape):
            raise self._checkpoint.malformed(SECTION, *key)
        shards = stored.sharded(_stacked_layout(layout, mesh), self._executor, dtype).shards
        return Sharded(self._executor, apart(layout, mesh), [shard[0] for shard in shards])

    def _ring(self, name: str, like: Stored, layout: Layout, dtype: torch.dtype) -> Ring | None:
        sides = [self.read(("ring", name, side), like, layout, dtype) for side in _SIDES]
        if None in sides:
            return None
        hosts = self._checkpoint.get(SECTION, "ring", name, "hosts")
        if not isinstance(hosts, list) or not all(isinstance(host, list) for host in hosts):
            raise self._checkpoint.malformed(SECTION, "ring", name, "hosts")
        return Ring(tuple(map(tuple, hosts)), [side for side in sides if side])

    def _stored(self, key: Key) -> Stored:
        if not isinstance(stored := self._checkpoint.get(*key), Stored):
            raise self._checkpoint.malformed(*key)
        return stored


def _stacked(value: Sharded) -> Sharded:
    return Sharded(value.executor, _stacked_layout(value.layout, value.executor.mesh), [x[None] for x in value.shards])


def _stacked_layout(layout: Layout, mesh: Mesh) -> Layout:
    axis = mesh.names.index(DATA_AXIS)
    shifted = tuple(replace(cut, dim=cut.dim + 1) if isinstance(cut, Cut) else None for cut in layout)
    return with_placement(shifted, axis, Cut(0, Owners.of((replica, 1) for replica in range(mesh.shape[axis]))))
