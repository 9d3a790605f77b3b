"""The ranks' agreement on each batch of a stream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import default_collate

from autopar.errors import RankError, SpecError
from autopar.runtime.data.loader import ShardedLoader
from autopar.runtime.data.stream.position import Pass, StreamPosition
from autopar.runtime.data.stream.reading import Read, Split
from autopar.runtime.executors import Executor
from autopar.tree import Tree

_SAME_STREAM = (
    "give every rank the same, whole stream: seed its shuffling, and leave out split_dataset_by_node or any other"
    " split by rank; or keep your split, and use ap.local in place of shard_loader"
)


class StreamLoader(ShardedLoader):
    def _start(self) -> None:
        if self._loader.batch_size is None and self._by_rows:
            raise SpecError("by_rows=True, but with batch_size=None nothing is collated", fix="leave by_rows out")
        self._stream = StreamPosition(self._loader)

    def __iter__(self) -> Iterator[Any]:
        executor = self._connect()
        return self._around(self._batches(self._stream.begin(), executor))

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)

    def _batches(self, epoch: Pass, executor: Executor) -> Iterator[Any]:
        has_peers, split = len(executor.comms) < executor.mesh.size, self._split(executor)
        if has_peers and self._own_batch and not self._can_talk():
            raise SpecError(
                "another thread reads a wrapped module's sharded stream, so the ranks cannot compare their samples",
                fix="iterate where shard_loader was called, and prefetch with num_workers",
            )
        # From another thread the batches are whole, and the step compares them.
        compares, batches = has_peers and self._can_talk(), self._stream.batches(epoch, split)
        self._stream.take_generators(epoch, executor if compares else None)
        while item := _next_on_all_ranks(batches, epoch.position + 1, executor) if compares else next(batches, None):
            batch, read = item
            self._report(read.verdict.wrong, read.verdict.unjoinable)
            self._warn_of_repeats(read.count, split.ranks)
            if read.verdict.rows:
                origin = f"batch {epoch.position + 1} of a sharded stream (#{read.samples % 2**16:04x})"
                batch = self._as_parts(Tree(batch), read.verdict.rows, read.count, split.ranks, origin, executor)
            self._stream.advance(epoch, read)
            yield batch
        self._stream.running = None

    def _split(self, executor: Executor) -> Split:
        by_rows = self._loader.collate_fn is default_collate if self._by_rows is None else self._by_rows
        rank, ranks = self._position(executor) if by_rows or self._own_batch else (0, 1)
        return Split(rank, ranks, self._own_batch, self._padding)


def _next_on_all_ranks(batches: Iterator[tuple[Any, Read]], number: int, executor: Executor) -> tuple[Any, Read] | None:
    """All ranks get the same samples, or all end, or all raise."""
    item, failure = None, None
    try:
        item = next(batches, None)
    except Exception as error:
        failure = error
    said = f"{type(failure).__name__}: {str(failure)[-300:]}" if failure else item and [item[1].samples, item[1].whole]
    with executor.call(f"reading batch {number} of a sharded stream"):
        heard = executor.every_rank(said)
    if failure is not None:
        raise failure
    for rank, each in enumerate(heard):
        if isinstance(each, str):
            raise RankError(f"rank {rank} could not read batch {number} of the stream: {each}")
    if None in heard and any(heard):
        goes_on = next(rank for rank, each in enumerate(heard) if each)
        problem = f"the stream ends before batch {number} on rank {heard.index(None)}, but goes on on rank {goes_on}"
        raise RankError(problem, fix=_SAME_STREAM)
    for rank, each in enumerate(heard):
        if each != heard[0] and each[0] == heard[0][0]:
            problem = f"the ranks 0 and {rank} collate the same samples differently in batch {number} of the stream"
            raise RankError(problem, fix="seed the collator's generator alike on all ranks")
        if each != heard[0]:
            raise RankError(
                f"the ranks 0 and {rank} read different samples for batch {number} of the stream", fix=_SAME_STREAM
            )
    return item
