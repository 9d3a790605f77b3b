"""Writes a checkpoint: each rank its own boxes, then rank 0 the table of contents."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from autopar.errors import CheckpointError
from autopar.layout.layout import copies_along
from autopar.rank.update.kinds import saves_its_own_way
from autopar.runtime.checkpoint import folder, metadata
from autopar.runtime.checkpoint.agreement import agreed
from autopar.runtime.checkpoint.boxes import Box, boxes_of, tile, volume
from autopar.runtime.checkpoint.contents import Contents
from autopar.runtime.checkpoint.folder import Draft
from autopar.runtime.checkpoint.metadata import Item, Key, Record
from autopar.runtime.checkpoint.optimizer import own_form, section_name
from autopar.runtime.checkpoint.values import to_bytes, to_checked_bytes
from autopar.runtime.executors import Executor
from autopar.runtime.optimizer import sharded_optimizer
from autopar.runtime.optimizer.attached import Identity, Optimized
from autopar.runtime.replicas.checkpoint import stored_forms, stored_ring
from autopar.runtime.state.sharded_state import Sharded, sharded_state


def save(path: Path, contents: Contents, scalars: Mapping[str, Any], extra: object, executor: Executor) -> None:
    """Call this inside `calling`. Whatever fails, and whenever, `path` holds the old checkpoint or the new one."""
    doing, leads = f'saving "{path}"', executor.process_rank == 0
    target = Path(os.path.realpath(path))
    values: dict[Key, bytes] = {}
    held = contextlib.ExitStack()
    optimizers = _optimizers(contents, executor)

    def begin() -> tuple[str, bool]:
        values.update(_values(contents, scalars, extra))
        for section, optimized in optimizers.items():
            values.update(_settings(section, optimized))
        draft = folder.begin(target, held)
        return draft.token, draft.is_new

    def commit() -> None:
        if leads:
            draft.commit(_table(draft, writer.items, contents, executor))

    with held:
        draft = Draft(target, *agreed(executor, doing, lambda: leads and begin())[0])
        writer = _FileWriter(draft, executor)
        try:
            with contextlib.closing(writer):
                for key, data in values.items():
                    writer.add([key], _Encoded(data))
                for keys, value in itertools.chain(_state(contents, executor), _optimizer_state(optimizers, executor)):
                    for form in stored_forms(keys, value, executor):
                        writer.add(*form)
                agreed(executor, doing, writer.finish)
            agreed(executor, doing, commit)
        except Exception:
            if leads:
                draft.abandon()
            raise


def _values(contents: Contents, scalars: Mapping[str, Any], extra: object) -> dict[Key, bytes]:
    values: dict[Key, bytes] = {("extra",): to_checked_bytes(extra, "extra")}
    written = [state.name for state in contents.states if not state.saved and sharded_state(state.tensor).has_changed]
    values["program",] = to_bytes({"scalars": dict(scalars), "written_buffers": written})
    if in_python := contents.outside and contents.outside.saved_values():
        values["python",] = to_bytes(in_python)
    for name, module in contents.keepers().items():
        values["model", name] = to_checked_bytes(module.get_extra_state(), name)
    return values


def _optimizers(contents: Contents, executor: Executor) -> dict[str, Optimized]:
    """By their sections."""

    def are_alike(identities: list[Identity]) -> bool:
        counts = executor.every_rank(len(identities))
        return set(counts) == {len(set(identities))}

    return {section_name(index): each for index, each in enumerate(contents.optimizers.present(are_alike))}


def _settings(section: str, optimized: Optimized) -> Iterator[tuple[Key, bytes]]:
    user, names = optimized.user, map(list, optimized.groups)
    groups = [{**group, "params": each} for group, each in zip(user.param_groups, names)]
    attributes = {key: value for key, value in vars(user).items() if isinstance(value, int | float | str)}
    yield (section, "param_groups"), to_checked_bytes(groups, "optimizer.param_groups")
    yield (section, "attributes"), to_checked_bytes(attributes, "vars(optimizer)")
    if common := sharded_optimizer(user).common_state():
        yield (section, "common_state"), to_checked_bytes(common, "optimizer.state")
    yield (section, "class"), to_bytes(type(user).__name__)


def _state(contents: Contents, executor: Executor) -> Iterator[tuple[list[Key], object]]:
    """One value at a time, since one that is not held in shards yet is first sent from rank 0."""
    for state in contents.states:
        keys: list[Key] = [("model" if name in state.saved else "buffers", name) for name in state.names]
        yield keys, sharded_state(state.tensor).sharded(executor)
        yield from stored_ring(state, executor)
    for names, tensor in contents.outside.saved() if contents.outside else ():
        yield [("outside", name) for name in names], sharded_state(tensor).sharded(executor)


def _optimizer_state(optimizers: Mapping[str, Optimized], executor: Executor) -> Iterator[tuple[list[Key], object]]:
    for section, optimized in optimizers.items():
        sharded = sharded_optimizer(optimized.user)
        for name, param in optimized.named().items():
            odd: dict[object, object] = {}  # torch's paths have no place for keys that are not strings.
            for key, value in sharded.storable_state(id(param)).items():
                if not isinstance(key, str):
                    odd[key] = value.whole() if isinstance(value, Sharded) else value
                    continue
                if isinstance(value, Tensor):
                    value = Sharded.replicated(executor.from_rank(value, 0) if value.ndim else value, executor)
                yield [(section, "state", name, key)], value
            if odd:
                yield [(section, "other_state", name)], odd
        if saves_its_own_way(optimized.user):
            yield [(section, "own_form")], own_form(optimized.user, executor)


class _Encoded(NamedTuple):
    data: bytes


class _FileWriter:
    """Writes this process's file. It keeps a failure until `finish`, as the peers may yet need it in a collective."""

    def __init__(self, draft: Draft, executor: Executor) -> None:
        self.items: dict[Key, Item] = {}
        self._draft, self._executor = draft, executor
        self._stream: BinaryIO | None = None
        self._written: list[tuple[Key, list[tuple[int, int]], int, int, int]] = []
        self._loads: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        self._failure: Exception | None = None

    def add(self, keys: list[Key], value: object) -> None:
        """Tied names share the bytes that are written under the first."""
        if isinstance(value, Sharded):
            value = value.on(self._executor)
        if self._failure is not None:
            return
        try:
            if isinstance(value, Sharded):
                self.items |= dict.fromkeys(keys, Item(value.shape, value.shards[0].dtype))
                self._add_tensor(keys[0], value)
            elif self._executor.process_rank == 0:
                self.items |= dict.fromkeys(keys, Item())
                data = value.data if isinstance(value, _Encoded) else to_checked_bytes(value, ".".join(keys[0]))
                self._write(keys[0], (), data)
        except Exception as error:
            self._failure = error

    def finish(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._stream is not None:
            self._stream.flush()
            os.fsync(self._stream.fileno())
            self._stream.close()
        self._draft.boxes(self._executor.process_rank).write_text(json.dumps(self._written))

    def close(self) -> None:
        if self._stream is not None:
            with contextlib.suppress(OSError):  # It flushes again what has just failed.
                self._stream.close()

    def _add_tensor(self, key: Key, value: Sharded) -> None:
        """Replicas go through the same boxes, so each can tell by itself which of them has written least so far."""
        mesh = self._executor.mesh
        copies = tuple(map(copies_along, value.layout, mesh.shape))
        for comm, shard in zip(self._executor.comms, value.shards):
            replica = 0
            for count, size, at in zip(copies, mesh.shape, comm.coordinates):
                replica = replica * count + at // (size // count)
            loads = self._loads.setdefault((comm.rank, copies), [0] * math.prod(copies))
            for box, index in boxes_of(value.shape, shard.itemsize, value.layout, comm.coordinates):
                least = loads.index(min(loads))
                loads[least] += volume(box) * shard.itemsize
                if least == replica:
                    # A view would be saved with all the memory that it is part of.
                    piece = shard.detach()[index].to("cpu", memory_format=torch.contiguous_format, copy=True)
                    self._write(key, box, to_bytes(piece))

    def _write(self, key: Key, box: Box, data: bytes) -> None:
        if self._stream is None:
            if not self._draft.folder.is_dir():
                raise _not_shared(self._draft, "does not see the folder that rank 0 made", self._executor.process_rank)
            self._stream = open(self._draft.data(self._executor.process_rank), "xb")  # noqa: SIM115
        spans = [(span.start, span.stop) for span in box]
        self._written.append((key, spans, self._stream.tell(), len(data), zlib.crc32(data)))
        self._stream.write(data)


def _table(draft: Draft, items: dict[Key, Item], contents: Contents, executor: Executor) -> bytes:
    """Taking the ranks' lists from the folder shows that they all wrote to the same one."""
    for rank in range(executor.mesh.size // len(executor.comms)):
        if not draft.boxes(rank).exists():
            raise _not_shared(draft, "wrote files that rank 0 does not see", rank)
        for key, spans, *place in json.loads(draft.boxes(rank).read_text()):
            box = tuple(range(*span) for span in spans)
            items[tuple(key)].records.append(Record(box, draft.data(rank).name, *place))
    for key, item in items.items():
        if not tile([record.box for record in item.records], item.shape):
            raise CheckpointError(f'the ranks disagree about "{".".join(key)}"', fix="the same model on every rank")
    return metadata.encode({("model", name): items["model", name] for name in contents.names()} | items)


def _not_shared(draft: Draft, problem: str, rank: int) -> CheckpointError:
    return CheckpointError(
        f'saving "{draft.target}" failed: rank {rank} {problem}', fix="a folder that all hosts share"
    )
