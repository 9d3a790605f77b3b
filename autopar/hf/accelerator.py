"""Shows accelerate a job of data ranks: the processes that share one load the same batches, and count once."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import recursively_apply
from torch import Tensor

from autopar.layout import DATA_AXIS
from autopar.program.program import Program
from autopar.program.wrap import is_wrapped

if TYPE_CHECKING:
    from accelerate import Accelerator
else:
    Accelerator = object


class OnDataRanks(Accelerator):
    """Mixed into an `Accelerator`. Its main process, which logs and saves, is still the job's first."""

    def join(self, program: Program) -> None:
        self._data_rank, self._data_size = program.data_rank, program.data_size
        self.sharers = self.state.num_processes // self._data_size
        """How many processes have this data rank."""
        self.is_first_sharer, self._data_group = self.state.process_index == 0, None
        if self._data_size > 1:
            groups = [list(group) for group in program.mesh.groups((DATA_AXIS,))]
            self.is_first_sharer = self.state.process_index in next(group for group in groups if 0 in group)
            if self.sharers > 1:
                self._data_group = dist.new_subgroups_by_enumeration(groups)[0]

    @property
    def num_processes(self) -> int:
        return self._data_size

    @property
    def process_index(self) -> int:
        return self._data_rank

    @contextlib.contextmanager
    def showing_data_ranks(self, args: Any) -> Iterator[None]:
        """Inside, `args.world_size` and `args.process_index` count data ranks. Outside, they decide who saves."""
        actual = args.distributed_state
        counts = {"num_processes": self._data_size, "process_index": self._data_rank}
        args.distributed_state = types.SimpleNamespace(**vars(actual) | counts)
        try:
            yield
        finally:
            args.distributed_state = actual

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        """With mixed precision, but without DDP. A program places its weights itself."""
        if is_wrapped(model):
            device_placement, evaluation_mode = False, True
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        prepared._is_accelerate_prepared = True  # Another autocast around `forward` would cost a compile.
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(*args, **kwargs)
        if isinstance(loader, DataLoaderDispatcher) and self.sharers > 1:
            self.dispatch_to_data_ranks(loader)
        return loader

    def dispatch_to_data_ranks(self, loader: Any) -> None:
        """A stream is read by the first process, which sends all of a step's batches to every other."""
        state = loader.state
        # Only the job's first process may take itself for the reader.
        index = state.process_index and (self._data_rank or self._data_size)
        loader.state = types.SimpleNamespace(device=state.device, num_processes=self._data_size, process_index=index)
        if not isinstance(loader.slice_fn, _SliceOfDataRank):
            loader.slice_fn = _SliceOfDataRank(loader.slice_fn, self._data_rank)

    def gather(self, tensor: Any) -> Any:
        if self.sharers == 1:
            return super().gather(tensor)
        return recursively_apply(self._gather_one, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.sharers == 1 or not (use_gather_object or _has_objects(input_data)):
            return super().gather_for_metrics(input_data, use_gather_object)
        if self._data_size == 1:
            return input_data
        parts: list[Any] = [None] * self._data_size
        dist.all_gather_object(parts, input_data, self._data_group)
        found, state = [each for part in parts for each in part], self.gradient_state
        return found[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else found

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        is_counted_again = self.sharers > 1 and reduction not in ("mean", "max")
        return super().reduce(self._once(tensor) if is_counted_again else tensor, reduction, scale)

    def _once(self, tensors: Any) -> Any:
        return tensors if self.is_first_sharer else recursively_apply(torch.zeros_like, tensors)

    def _gather_one(self, tensor: Tensor) -> Tensor:
        if self._data_size == 1:
            return tensor  # As in a job of one process.
        own = torch.atleast_1d(tensor.detach()).contiguous()
        parts = [torch.empty_like(own) for _ in range(self._data_size)]
        dist.all_gather(parts, own, self._data_group)
        return torch.cat(parts)


class _SliceOfDataRank:
    """The dispatcher asks for the rows of the index that it was shown; this gives those of the data rank."""

    def __init__(self, slice_fn: Any, data_rank: int) -> None:
        self._slice_fn, self._data_rank = slice_fn, data_rank

    def __call__(self, batch: Any, rows: slice, process_index: int, num_processes: int) -> Any:
        if rows.start:
            count = rows.stop - rows.start
            rows = slice(self._data_rank * count, (self._data_rank + 1) * count)
        return self._slice_fn(batch, rows, process_index=self._data_rank, num_processes=num_processes)


def _has_objects(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return True
    return False
