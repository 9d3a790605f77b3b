"""The calls of CUDA that record and replay. Everything else about graphs is the same on any device."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch

Graph = torch.cuda.CUDAGraph


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


@contextlib.contextmanager
def recording_on(device: torch.device) -> Iterator[None]:
    """Graphs have memory of their own, so the allocator first gives back what the uncaptured steps have left."""
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        yield


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since memory is reused only on the stream that has freed it."""
    return torch.cuda.Stream(device)


def begin(sharing: Graph | None) -> Graph:
    """A graph that takes its memory from the same pool as `sharing`. Until `end`, kernels are recorded and not run."""
    graph = Graph()
    # NCCL's watchdog and a data loader's pinning thread may go on calling CUDA.
    graph.capture_begin(pool=None if sharing is None else sharing.pool(), capture_error_mode="thread_local")
    return graph


def end(graph: Graph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # Nothing may follow an update.
        graph.capture_end()
