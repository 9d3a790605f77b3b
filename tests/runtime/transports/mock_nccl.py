"""Stands in for NCCL on CPUs, so that everything above torch's `ProcessGroupNCCL` runs as it would on GPUs.

It is as strict as NCCL can be. All calls of a process run one after another, across groups, and a send blocks until it
is received: so an order that could deadlock on GPUs does so here. A result appears only with its `wait`. Gathers and
reduce-scatters exist only in the flat form with equal parts, and it does arithmetic only on the dtypes that NCCL knows.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _get_current_dispatch_mode

from autopar.runtime.control import job, world
from autopar.runtime.transports.processes import ProcessTransport
from autopar.torch_private import no_modes
from tests.runtime.graphs import fake_graphs

REDUCIBLE = {torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64}
events = []
"""What has happened to this process's communicators, as (what, the group's ranks)."""


class _Work:
    def __init__(self, out=None, result=None):
        self._out, self._result = out, result

    def wait(self):
        if self._out is not None:
            self._out.copy_(self._result)


class MockNccl:
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size, self.options = store, rank, size, options
        self._gloo = None

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def eager_connect_single_device(self, device):
        self._gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, self.options._timeout)
        self._note("connect")

    def shutdown(self):
        self._note("shutdown")
        self._gloo = None

    def abort(self):
        self._note("abort")
        self._gloo = None

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        assert tensor.dtype in REDUCIBLE
        self._run("allreduce", [total := tensor.clone()], options)
        return _Work(tensor, total)

    def broadcast(self, tensors, options):
        self._run("broadcast", [value := tensors[0].clone()], options)
        return _Work() if options.rootRank == self._rank else _Work(tensors[0], value)

    def _allgather_base(self, out, part):
        assert out.numel() == self._size * part.numel() and out.dtype == part.dtype
        if out.untyped_storage().data_ptr() == part.untyped_storage().data_ptr():
            offset = part.data_ptr() - out.data_ptr()
            assert offset == self._rank * part.nbytes or not -part.nbytes < offset < out.nbytes, "a partial overlap"
        self._run("_allgather_base", whole := torch.empty_like(out), part)
        return _Work(out, whole)

    def _reduce_scatter_base(self, out, whole, options):
        assert whole.numel() == self._size * out.numel() and out.dtype == whole.dtype in REDUCIBLE
        self._run("_reduce_scatter_base", part := torch.empty_like(out), whole, options)
        return _Work(out, part)

    def alltoall_base(self, out, *arguments):
        self._run("alltoall_base", arrived := torch.empty_like(out), *arguments)
        return _Work(out, arrived)

    def send(self, tensors, peer, tag):
        self._run("send", tensors, peer, 0)  # NCCL has no tags.
        return _Work()

    def recv(self, tensors, peer, tag):
        self._run("recv", [arrived := torch.empty_like(tensors[0])], peer, 0)
        return _Work(tensors[0], arrived)

    def _run(self, name, *arguments):
        self._note(name)

        def communicate():
            try:
                getattr(self._gloo, name)(*arguments).wait()
            except RuntimeError as error:
                raise dist.DistBackendError(str(error)) from None

        if isinstance(graph := _get_current_dispatch_mode(), fake_graphs.Graph):
            graph.calls.append((communicate, (), {}, None))
        with no_modes():
            communicate()

    def _note(self, what):
        events.append((what, tuple(self.options.global_ranks_in_group)))


def install(gpu_of=lambda rank: rank):
    """For the rest of this process, backend="nccl" takes the CPU for the GPU with the number `gpu_of(rank)`."""
    dist.ProcessGroupNCCL, dist.is_nccl_available = MockNccl, lambda: True
    world._DEVICE_TYPES["nccl"] = ("cpu",)
    world.gpu_identity = lambda device: str(gpu_of(job.rank()))

    class Staging(ProcessTransport):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._is_staged = True

    world.ProcessTransport = Staging
