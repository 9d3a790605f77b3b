"""The calls of CUDA that record and replay. Everything else about graphs is the same on any device."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator

import torch

Graph = torch.cuda.CUDAGraph

_streams: list[torch.cuda.Stream] = []
_stream_of: weakref.WeakKeyDictionary[Graph, torch.cuda.Stream] = weakref.WeakKeyDictionary()


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


@contextlib.contextmanager
def recording_on(device: torch.device, sharing: Graph | None) -> Iterator[None]:
    """Graphs have memory of their own, so the allocator first gives back what the uncaptured steps have left."""
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    with torch.cuda.device(device), torch.cuda.stream(_stream(device, sharing)):
        yield


def _stream(device: torch.device, sharing: Graph | None) -> torch.cuda.Stream:
    """Each pool has one stream, since memory is reused only on the stream that has freed it.

    No two pools may share it: cuBLAS keeps a workspace for the stream in the first pool, and newer versions of torch
    free that with any of the stream's graphs.
    """
    if sharing is not None:
        return _stream_of[sharing]
    for stream in _streams:
        if stream.device == device and stream not in _stream_of.values():
            return stream
    _streams.append(torch.cuda.Stream(device))
    return _streams[-1]


def begin(sharing: Graph | None) -> Graph:
    """A graph that takes its memory from the same pool as `sharing`. Until `end`, kernels are recorded and not run."""
    graph = Graph()
    _stream_of[graph] = torch.cuda.current_stream()
    # NCCL's watchdog and a data loader's pinning thread may go on calling CUDA.
    graph.capture_begin(pool=None if sharing is None else sharing.pool(), capture_error_mode="thread_local")
    return graph


def end(graph: Graph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # Nothing may follow an update.
        graph.capture_end()
