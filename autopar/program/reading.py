"""The whole values that a call's prologue starts from. Every rank gets the same, so all take the same branches."""

from __future__ import annotations

import base64
import zlib

import torch
from torch import Tensor

from autopar.layout.mesh import DATA_AXIS
from autopar.runtime.control.fingerprint import CallRecord
from autopar.runtime.data.parts import Joined
from autopar.runtime.executors import Executor
from autopar.runtime.state.sharded_state import sharded_state
from autopar.trace.batch import Batch, with_values

_MOST_BYTES_BY_HOST = 4 << 20
"""Of a tensor whose parts the hosts exchange by themselves. A larger one travels as the step's own tensors do."""


def joined_value(batch: Batch, index: int, executor: Executor) -> Tensor:
    """A tensor of the batch of which each data rank has loaded a part."""
    joined = batch.values[index]
    if id(joined) not in batch.gathered:
        with executor.call(CallRecord(f'a read of "{batch.names()[index][0]}"', reads=True)):
            by_host = joined.rows.is_cpu and joined.like.nbytes <= _MOST_BYTES_BY_HOST
            batch.gathered[id(joined)] = _by_host(joined, executor) if by_host else joined.whole(executor)
    return batch.gathered[id(joined)]


def _by_host(joined: Joined, executor: Executor) -> Tensor:
    """Unlike a collective on GPUs, this does not queue behind the previous step."""
    mesh, like, rows = executor.mesh, joined.like, with_values(joined.rows).resolve_conj().resolve_neg()
    senders = mesh.groups([DATA_AXIS])[0]
    own = b""
    if executor.process_rank in senders and rows.numel():
        own = rows.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().tobytes()
    texts = executor.every_rank(base64.b64encode(zlib.compress(own, 1)).decode())
    data = bytearray().join(zlib.decompress(base64.b64decode(texts[rank])) for rank in senders)
    whole = torch.frombuffer(data, dtype=like.dtype) if data else torch.empty(0, dtype=like.dtype, device="cpu")
    return whole.view(like.shape)


def state_value(tensor: Tensor, executor: Executor, replica: int | None, is_owned: bool) -> Tensor:
    """A buffer, a frozen weight or a borrowed tensor, as the step is going to find it."""
    held = sharded_state(tensor)
    if (value := held.at_hand(replica)) is not None:
        return value
    with executor.call(CallRecord("a read of a tensor that is not in the batch", reads=True)):
        if not (is_owned or held.is_taken):
            held.agree(executor)
            return with_values(tensor)
        return held.for_reading(executor, replica)
