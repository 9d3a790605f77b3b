"""The NCCL channel on a mock, staging through the host, and how communicators end. `tests/gpu` has the real NCCL."""

import atexit
import os
import signal
import sys
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from autopar.errors import AutoparWarning, RankError
from autopar.rank import torch_private
from autopar.rank.standalone import comm
from autopar.rank.transports import backends
from autopar.rank.transports.staged import StagedChannel
from autopar.runtime.control import job, peers, watchdog
from autopar.runtime.control.shutdown import before_shutdown
from autopar.runtime.control.world import connect
from autopar.runtime.launch import launch
from autopar.runtime.transports import nccl
from tests.runtime.ranks import unsupervised
from tests.runtime.transports import mock_nccl
from tests.runtime.transports import test_processes as checks
from tests.runtime.transports.mock_nccl import events

CPU, ALL = torch.device("cpu"), (0, 1, 2)
MODULE = "tests.runtime.transports.test_nccl"
CHECKS = [checks.reductions, checks.nan_survives, checks.members_get_the_same_bits, checks.uneven_movements]
CHECKS += [checks.rows_travel]


def calls_of(start):
    events.clear()
    start().wait()
    return [what for what, _ in events]


def flat_forms_serve_uneven_parts(world):
    transport, me = world.transport, world.rank
    for sizes, gather, scatter in [
        ([4, 4, 4], "_allgather_base", "_reduce_scatter_base"),
        ([5, 4, 0], "_allgather_base", "_reduce_scatter_base"),
        ([0, 9, 0], "broadcast", "allreduce"),
    ]:
        whole, part = torch.zeros(sum(sizes)), torch.full([sizes[me]], me + 1.0)
        assert calls_of(lambda: transport.all_gather(ALL, whole, part, sizes)) == [gather]  # noqa: B023
        assert whole.tolist() == [rank + 1 for rank in ALL for _ in range(sizes[rank])]
        assert calls_of(lambda: transport.reduce_scatter(ALL, part, whole, sizes, "sum")) == [scatter]  # noqa: B023
        assert part.tolist() == [3 * (me + 1)] * sizes[me]


def messages_go_round(world):
    for sender, receiver in [(0, 1), (1, 2), (2, 0)]:
        if world.rank == sender:
            world.transport.send(ALL, torch.full([3], sender), receiver).wait()
        if world.rank == receiver:
            world.transport.recv(ALL, arrived := torch.full([3], -1), sender).wait()
            assert arrived.tolist() == [sender] * 3


def run_checks(world, more=()):
    world.open_groups(checks.GROUPS)
    for check in [*CHECKS, messages_go_round, *more]:
        with world.call(check.__name__):
            check(world)


def on_own_and_on_shared_gpus():
    mock_nccl.install()
    world = connect("nccl", CPU, timeout=60)
    assert events == [("connect", ALL)] and world.transport.can_be_captured
    assert os.environ[backends.LAUNCH_ORDER] == "1"
    run_checks(world, [flat_forms_serve_uneven_parts])
    options = world.transport.channels[ALL].backend.options
    for timeout in (60, 30):
        with connect("nccl", CPU, timeout).call("step()"):
            assert options._timeout == timedelta(seconds=timeout + nccl.GRACE_SECONDS)

    mock_nccl.install(gpu_of=lambda rank: rank % 2)
    events.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        world = connect("nccl", torch.device("cpu", 0), timeout=60)  # Another device gets another transport.
    assert [each.category for each in caught] == [AutoparWarning] * (world.rank == 0)
    assert all("ranks 0, 2 share a GPU" in str(each.message) for each in caught)
    run_checks(world)
    assert isinstance(world.transport.channels[ALL], StagedChannel) and not world.transport.can_be_captured
    assert not events
    exported_ranks_connect_alike()


def exported_ranks_connect_alike():
    dist.init_process_group("gloo")
    for group, gpu, kind in [((2, 0, 1), job.rank(), backends.NcclCollectives), ((1, 0, 2), 0, StagedChannel)]:
        comm.gpu_identity = lambda device, gpu=gpu: str(gpu)
        # No real rank changes its GPU. Here all must have told of the change before any of them looks.
        comm._share_gpus(dist.group.WORLD.get_group_store(), CPU)
        dist.barrier()
        channel = comm._CHANNELS[group, CPU] = comm._open_channel(group, torch.device("cuda", 0), 60)
        channel.all_gather(ranks := torch.zeros(3), torch.full([1], float(job.rank())), [1, 1, 1]).wait()
        assert isinstance(channel, kind) and tuple(ranks.tolist()) == group
    dist.barrier()
    comm._close_channels()
    dist.destroy_process_group()
    assert [what for what, _ in events] == ["connect", "_allgather_base", "shutdown"]


def test_collectives_on_three_ranks(capfd):
    launch(on_own_and_on_shared_gpus, 3)
    assert capfd.readouterr().err == ""


def connected(timeout=60):
    """Two groups, and something that stands for a CUDA graph. The events are printed last of all."""
    atexit.register(lambda: print(*(f"{what}{len(group)}" for what, group in events)))
    mock_nccl.install()
    world = connect("nccl", CPU, 60)
    world.open_groups([(1, 0)])
    before_shutdown(lambda: events.append(("free", ())))
    events.clear()
    return connect("nccl", CPU, timeout)


def outcomes(function):
    with unsupervised(MODULE, function.__name__, 2) as ranks:
        return [(*each.communicate(timeout=120), each.returncode) for each in ranks]


def ends_well():
    connected().all_objects(None)
    # The device is behind the host, and catches up only after the script has ended.
    finished = watchdog.DeviceCounter.finished
    watchdog.DeviceCounter.finished = lambda self: finished(self) - (("done", ()) not in events)
    timer = threading.Timer(0.5, events.append, [("done", ())])
    timer.daemon = True
    timer.start()


def test_exit_waits_for_the_device_then_frees_graphs_then_shuts_down():
    assert outcomes(ends_well) == [("done0 free0 shutdown2 shutdown2\n", "", 0)] * 2


def one_raises():
    world = connected()
    both, abort = threading.Barrier(2), mock_nccl.MockNccl.abort
    mock_nccl.MockNccl.abort = lambda self: (both.wait(5), abort(self))  # Neither ends before the other has begun.
    with pytest.raises(IndexError if world.rank else RankError), world.call("step()"):
        if world.rank:
            raise IndexError
        world.all_objects(None)


def test_a_failure_frees_graphs_then_aborts_all_communicators_at_once():
    assert outcomes(one_raises) == [("free0 abort2 abort2\n", "", 0)] * 2


def stuck_while_the_peer(does, timeout):
    world = connected(timeout)
    watchdog._LATE_SECONDS = peers._LAST_WORDS_SECONDS = peers._ROLL_CALL_SECONDS = 0.2
    world.all_objects(None)
    if job.rank():
        does()
    watchdog.DeviceCounter.finished = lambda self: 0
    time.sleep(100)  # As in `.item()`.
    sys.exit("nobody ended this rank")


def peer_dies():
    stuck_while_the_peer(lambda: os.kill(os.getpid(), signal.SIGKILL), timeout=60)


def peer_stalls():
    stuck_while_the_peer(lambda: time.sleep(100), timeout=2)


@pytest.mark.parametrize(("function", "words"), [(peer_dies, "rank 1 died"), (peer_stalls, "rank 1 stalled")])
def test_a_rank_whose_device_is_stuck_ends_and_names_the_cause(function, words):
    with unsupervised(MODULE, function.__name__, 2) as ranks:
        _, errors = ranks[0].communicate(timeout=90)
    assert ranks[0].returncode == 1 and errors.startswith(f"RankError: {words}")


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build of torch with NCCL, but no GPU")
def test_torch_has_what_the_mock_has():
    methods = [name for name in vars(mock_nccl.MockNccl) if not name.startswith(("__", "_run", "_note"))]
    assert [name for name in [*methods, "options"] if not hasattr(dist.ProcessGroupNCCL, name)] == []
    options = torch_private.nccl_options("name", (2, 0), timedelta(seconds=7))
    assert (options._timeout, options.global_ranks_in_group) == (timedelta(seconds=7), [2, 0])
    if not torch.cuda.is_available():  # The arguments are accepted, or this would be a TypeError.
        with pytest.raises(ValueError, match="no GPUs found"):
            backends.connect_nccl(dist.HashStore(), "name", (0, 1), 0, torch.device("cuda", 0), 7)
