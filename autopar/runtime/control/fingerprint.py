"""Records a call as plain values, which are equal on ranks that were given the same batch."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autopar.ir.records import Input
from autopar.rank.checksums import checksum, summary

IN_STEP_FIX = "every rank must call the same methods in the same order, with the same batch"
_SAME_BATCH_FIX = (
    "give every rank the same, global batch; to have each load only its own part,"
    " use program.shard_loader(loader) or ap.local(batch)"
)

_started: list[tuple[str, Callable[[], int]]] = []
_due: list[tuple[str, Callable[[], int]]] = []


class CallRecord(NamedTuple):
    """What the ranks compare when they enter a call. It is put into words only for an error."""

    name: str
    batch: tuple[tuple[str, str, tuple[int, ...], int | None], ...] = ()
    """Each tensor's name, dtype and shape, and its checksum unless that comes late."""
    plan: str | None = None
    """Its digest, if the call runs one."""
    settings: tuple[str, ...] = ()
    """What else the result depends on, such as the learning rate."""
    joins_parts: bool = False
    reads: bool = False
    """Whether it gathers a tensor that the step's Python reads."""
    late: tuple[tuple[str, int], ...] = ()
    """The checksums that the call before it has left."""
    is_tentative: bool = False
    """Whether the rank has yet to start, and would take a plan with plain sizes if the others' plans differ."""
    is_apart: bool = False
    """Whether each data rank has its own batch and plan. Then `plan` stands for the collectives that they share."""

    def encode(self) -> bytes:
        return tuple.__repr__(self).encode()

    @staticmethod
    def decode(data: bytes) -> CallRecord:
        return CallRecord(*ast.literal_eval(data.decode()))

    def __str__(self) -> str:
        """Such as "step(x: int64[8, 32] #1a2b3c4d) with plan 9f8e7d6c5b4a, lr 0.1, optimizer settings #5e6f7a8b"."""
        tensors = ", ".join(
            f"{name}: {dtype.removeprefix('torch.')}{list(shape)}" + ("" if check is None else f" #{check:08x}")
            for name, dtype, shape, check in self.batch
        )
        text = f"{self.name}({tensors}) with plan {', '.join([self.plan, *self.settings])}" if self.plan else self.name
        late = ", ".join(f"{name} #{check:08x}" for name, check in self.late)
        return f"{text}, after a step on {late}" if late else text


def record_call(
    method: str,
    names: Sequence[Input],
    tensors: Sequence[Tensor],
    plan: str,
    settings: Sequence[str],
    may_be_late: bool,
    is_tentative: bool = False,
) -> CallRecord:
    """If it `may_be_late`, the checksum of a tensor on a GPU is left for the next call, so the host need not wait."""
    batch = []
    for described, tensor in zip(names, tensors):
        if is_late := may_be_late and tensor.numel() and _is_on_gpu(tensor):
            _started.append((described.name, _start_checksum(tensor)))
        batch.append((described.name, str(tensor.dtype), tuple(tensor.shape), None if is_late else checksum(tensor)))
    return CallRecord(method, tuple(batch), plan, tuple(settings), is_tentative=is_tentative)


def can_be_amended(calls: Collection[CallRecord]) -> bool:
    """Whether these calls differ only in their plans, and some rank has another to offer."""
    rests = {call._replace(plan=None, is_tentative=False) for call in calls}
    return len(rests) == 1 and any(call.is_tentative for call in calls)


def with_late_checksums(call: str | CallRecord) -> CallRecord:
    """Add what the call before it has left unchecked."""
    record = CallRecord(call) if isinstance(call, str) else call
    if _due:
        record = record._replace(late=tuple((name, finish()) for name, finish in _due))
    _due[:], _started[:] = _started, []
    return record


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


def advice(calls: Collection[CallRecord]) -> str:
    """What to do about ranks that have made these different calls."""
    if any(call.joins_parts for call in calls):
        return "every rank must take the same batches from a sharded loader, and all or none must use ap.local"
    if any(call.is_apart for call in calls):
        return (
            "all data ranks must call the module and backward equally often, in the same mode,"
            " and their batches must use the same weights in the same order, and fill equally many microbatches"
        )
    if len({call.late for call in calls}) > 1:
        return f"the step before this call was wrong, so go back to a checkpoint; {_SAME_BATCH_FIX}"
    if any(call.reads for call in calls):
        return (
            "a read of a tensor that the ranks hold in parts gathers it, so make it on every rank or outside the loss"
        )
    if not all(call.plan for call in calls) or len({call.name for call in calls}) > 1:
        return IN_STEP_FIX
    if len({call.batch for call in calls}) > 1:
        return _SAME_BATCH_FIX
    if len({call.plan for call in calls}) > 1:
        return "every rank must have the same model, mode, specs and strategy, and pass the same Python values"
    return "change the optimizer's settings, and other tensors that the loss reads, alike on every rank"
