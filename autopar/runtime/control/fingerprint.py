"""Describes a call in a few words that are equal on ranks which were given the same batch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from autopar.ir.records import Input
from autopar.rank.checksums import checksum, summary

PARTS = "its part of"
IN_STEP_FIX = "every rank must call the same methods in the same order, with the same batch"
_SAME_BATCH_FIX = (
    "give every rank the same, global batch; to have each load only its own part,"
    " use program.shard_loader(loader) or ap.local(batch)"
)
_AFTER = ", after a step on "

_started: list[tuple[str, Callable[[], int]]] = []
_due: list[tuple[str, Callable[[], int]]] = []


def describe_call(
    method: str, names: Sequence[Input], tensors: Sequence[Tensor], context: Sequence[str], may_be_late: bool = False
) -> str:
    """For example "step(x: int64[8, 32] #1a2b3c4d) with plan 9f8e7d6c5b4a, lr 0.1, optimizer settings #5e6f7a8b".

    If it `may_be_late`, the checksum of a tensor on a GPU is left for the next call, so that the host need not wait.
    """
    shown = []
    for described, tensor in zip(names, tensors):
        shown.append(f"{described.name}: {str(tensor.dtype)[6:]}{list(tensor.shape)}")
        if may_be_late and tensor.numel() and _is_on_gpu(tensor):
            _started.append((described.name, _start_checksum(tensor)))
        else:
            shown[-1] += f" #{checksum(tensor):08x}"
    return f"{method}({', '.join(shown)}) with {', '.join(context)}"


def late_checksums() -> str:
    """The end of each call's description: what the call before it has left unchecked."""
    shown = ", ".join(f"{name} #{finish():08x}" for name, finish in _due)
    _due[:], _started[:] = _started, []
    return shown and f"{_AFTER}{shown}"


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _start_checksum(tensor: Tensor) -> Callable[[], int]:
    """The copy is queued before the step's own work, so the device is still busy with that when it is read."""
    data = summary(tensor).to("cpu", non_blocking=True, copy=True)
    copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def finish() -> int:
        if copied is not None:
            copied.synchronize()
        return checksum(data)

    return finish


def advice(calls: Collection[str]) -> str:
    """What to do about ranks whose calls have these different descriptions."""
    if any(PARTS in call for call in calls):
        return "every rank must take the same batches from a sharded loader, and all or none must use ap.local"
    if len({call.partition(_AFTER)[2] for call in calls}) > 1:
        return f"the step before this call was wrong, so go back to a checkpoint; {_SAME_BATCH_FIX}"
    batches, _, contexts = zip(*(call.rpartition(") with ") for call in calls))
    if not all(batches) or len({batch.partition("(")[0] for batch in batches}) > 1:
        return IN_STEP_FIX
    if len(set(batches)) > 1:
        return _SAME_BATCH_FIX
    if len({context.partition(",")[0] for context in contexts}) > 1:
        return "every rank must have the same model, mode, specs and strategy, and pass the same Python values"
    return "change the optimizer's settings, and other tensors that the loss reads, alike on every rank"
