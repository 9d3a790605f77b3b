"""Sends and receives on every backend, and what a peer's failure does to them."""

import errno
import itertools
import json
import os
import signal
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from autopar.errors import AutoparWarning
from autopar.runtime.control import peers
from autopar.runtime.control.job import rank
from autopar.runtime.control.world import connect
from autopar.runtime.transports.mailbox import CELL_BYTES, CELLS, MAILBOX_BYTES
from autopar.runtime.transports.memory import MemoryTransport
from tests.runtime.control.test_world import barrier, error_of
from tests.runtime.ranks import unsupervised
from tests.runtime.transports.test_processes import CPU, DTYPES, assert_same, values

MODULE = "tests.runtime.transports.test_messages"
BACKENDS = ["shm", "gloo"]
GROUP = (2, 0, 1)
HUGE = MAILBOX_BYTES // 4 + CELL_BYTES + 3


def test_in_memory_a_send_is_done_only_with_its_receive():
    meetings = {}
    ends = [MemoryTransport(rank, meetings, CPU) for rank in range(3)]
    sends = [ends[0].send(GROUP, values(tag, 4), 2) for tag in range(2)]
    outs = [values(rank, 4) for rank in range(3)]
    works = [end.broadcast(GROUP, out, 1) for end, out in zip(ends, outs)]
    assert all(work.done for work in works)
    assert_same(torch.stack(outs), values(1, 4).expand(3, 4))
    assert not ends[2].send(GROUP, values(5, 4), 0).done
    assert not ends[2].recv((0, 2), torch.empty(4), 0).done
    for tag, send in enumerate(sends):
        assert not send.done
        assert ends[2].recv(GROUP, outs[2], 0).done and send.done
        assert_same(outs[2], values(tag, 4))


def start(world, sender, receiver, message, group=GROUP):
    """This rank's part in one message, as a function that waits for it and checks it."""
    if world.rank == sender:
        return world.transport.send(group, message, receiver).wait
    if world.rank != receiver:
        return lambda: None
    out = torch.empty(message.shape, dtype=message.dtype)
    work = world.transport.recv(group, out, sender)
    return lambda: (work.wait(), work.wait(), assert_same(out, message))


def many_in_flight(world):
    """In all directions and two groups, among collectives, and awaited in reverse."""
    waits, sums = [], []
    for tag, (dtype, numel) in enumerate(itertools.product(DTYPES, [0, 1, CELL_BYTES + 1])):
        for sender, receiver in itertools.permutations(GROUP, 2):
            message = values(tag + sender, numel, dtype).conj()
            waits.append(start(world, sender, receiver, message, GROUP if tag % 2 else (0, 1, 2)))
        tensor = torch.ones(5)
        sums.append((tensor, world.transport.all_reduce(GROUP, tensor, "sum")))
    waits += [start(world, 1, 2, torch.tensor([tag])) for tag in range(2 * CELLS)]
    for wait in reversed(waits):
        wait()
    for tensor, work in sums:
        work.wait()
        assert tensor.eq(3).all()


def any_wait_keeps_messages_moving(world):
    huge = torch.arange(HUGE, dtype=torch.int32)
    for other_wait in [
        lambda: world.transport.all_reduce(GROUP, torch.ones(1), "sum").wait(),
        lambda: start(world, 1, 0, torch.ones(1))(),
        lambda: world.all_objects(None),
    ]:
        waits = [start(world, 0, 1, huge), start(world, 1, 0, huge)]
        if world.rank == 0:
            other_wait()
        for wait in waits:
            wait()
        if world.rank != 0:
            other_wait()


def a_send_needs_no_more_calls(world):
    """A rank in `barrier` does no chores, like one that computes."""
    world.confirm()
    message = torch.arange(MAILBOX_BYTES // 4, dtype=torch.int32)
    wait = start(world, 2, 1, message) if world.rank == 2 else None
    barrier(f"sent on {world.transport.backend}")
    if world.rank == 1:
        start(world, 2, 1, message)()
    barrier(f"received on {world.transport.backend}")
    if wait:
        wait()


def shared_bytes():
    files = [path for path in Path("/proc/self/fd").iterdir() if "memfd:autopar" in os.path.realpath(path)]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    return sum(path.stat().st_blocks * 512 for path in files)


def mailboxes_take_what_they_need_or_can_get(world):
    group, before = (1, 2, 0), shared_bytes()
    world.open_groups([group])
    for _ in range(20):
        start(world, 0, 1, values(0, 1000), group)()
        world.all_objects(None)
    assert shared_bytes() - before < 5 * CELL_BYTES
    shortage = mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with shortage, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for sender in [0, 2]:  # One has a cell already, and the other has none.
            start(world, sender, 1, values(sender, 3 * CELL_BYTES), group)()
    # A sender whose receiver keeps up may never ask for a second cell.
    assert world.rank == 0 or [warning.category for warning in caught] == [AutoparWarning] * (world.rank == 2)


def another_call(world):
    with world.call(f"step({world.rank == 1})"):
        start(world, 1, 0, torch.ones(5 + world.rank))()


def another_size(world):
    with world.call("step()"):
        start(world, 1, 0, torch.ones(5 + world.rank))()


def one_raises(world):
    with world.call("step()"):
        world.confirm()
        if world.rank == 1:
            start(world, 1, 0, torch.ones(5))  # This one is never received.
        barrier("sent")
        if world.rank == 2:
            raise IndexError("the first cause")
        start(world, 2, world.rank, torch.ones(5))()


def one_stalls(world):
    """Rank 0 sends to rank 1, which waits for rank 2."""
    with world.call("step()"):
        world.confirm()
        barrier("entered")
        if world.rank == 2:
            return peers.join(60).store.wait(["noticed"])
        try:
            peers.join(60).timeout = 60 if world.rank else 0.2
            start(world, *[(0, 1), (2, 1)][world.rank], torch.empty(HUGE))()
        finally:
            peers.join(60).store.set("noticed", "")


def run_checks():
    for backend in BACKENDS:
        world = connect(backend, CPU, 60)
        world.open_groups([GROUP])
        for check in [many_in_flight, any_wait_keeps_messages_moving, a_send_needs_no_more_calls]:
            with world.call(f"{check.__name__} on {backend}"):
                check(world)
    mailboxes_take_what_they_need_or_can_get(connect("shm", CPU, 60))

    def new_world(backend):
        """A failure ends a world for good, so each case meets the peers anew."""
        peers._joined.clear()
        world = connect(backend, CPU, 60)
        world.open_groups([GROUP])
        barrier("opened")
        return world

    cases = [*itertools.product(BACKENDS, [another_call, one_raises]), ("shm", another_size), ("gloo", one_stalls)]
    seen = {f"{backend} {case.__name__}": error_of(case, new_world(backend)) for backend, case in cases}

    # Rank 2 sends its last words and is killed. Then rank 1 exits.
    died, exited = ({backend: new_world(backend) for backend in BACKENDS} for _ in range(2))
    wait = start(died["shm" if rank() == 2 else "gloo"], 2, 0, values(2, 9))
    barrier("waiting")
    if rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank() == 0:
        seen["gloo died"] = error_of(wait)
        start(died["shm"], 2, 0, values(2, 9))()
        seen["shm died"] = error_of(start(died["shm"], 2, 0, values(2, 9)))
        for backend, world in exited.items():
            seen[f"{backend} left"] = error_of(lambda world=world: start(world, 0, 1, torch.empty(HUGE))())
    print(json.dumps(seen))


@pytest.fixture(scope="module")
def seen():
    with unsupervised(MODULE, "run_checks", 3) as processes:
        outputs = [process.communicate(timeout=200) for process in processes]
    assert [errors for _, errors in outputs] == [""] * 3
    assert [process.returncode for process in processes] == [0, 0, -signal.SIGKILL]
    assert not list(Path("/dev/shm").glob("*autopar*"))
    return [json.loads(printed) for printed, _ in outputs[:2]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_messages_arrive_until_a_peer_fails(seen, backend):
    for told in seen:
        assert told[f"{backend} another_call"].startswith("RankError: the ranks are out of step")
        assert told[f"{backend} one_raises"] == "RankError: rank 2 failed in step() with IndexError: the first cause"
    assert seen[0][f"{backend} died"].startswith("RankError: rank 2 died")
    assert seen[0][f"{backend} left"].startswith(("RankError: rank 1 exited", "RankError: rank 2 died"))


def test_a_message_of_another_size_is_refused(seen):
    assert "rank 1 sent 24 bytes where rank 0 takes 20" in seen[0]["shm another_size"]


def test_a_stall_is_named_though_gloo_cannot_be_polled(seen):
    for told in seen:
        assert told["gloo one_stalls"].startswith("RankError: rank 2 stalled")
