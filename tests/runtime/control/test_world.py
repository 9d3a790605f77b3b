"""Choosing a backend, sharing a world between programs, and every way in which ranks fall out of step or fail."""

import json
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from autopar.errors import LaunchError, RankError
from autopar.runtime.control import link, peers
from autopar.runtime.control.world import checked_device, choose_backend, connect, default_device
from autopar.runtime.launch import launched, rank, world_size
from autopar.runtime.transports.gloo import GlooChannel
from autopar.runtime.transports.shared import SharedChannel
from tests.runtime.ranks import unsupervised

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
MODULE = "tests.runtime.control.test_world"
ALL = (0, 1, 2)


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "AUTOPAR_BACKEND"]:
        monkeypatch.delenv(name, raising=False)


def test_default_backend_follows_launcher_device_and_variable(monkeypatch):
    assert (launched(), rank(), world_size()) == (False, 0, 1)
    assert choose_backend(None, CPU) == choose_backend(None, CUDA) == "local"
    assert default_device().type == ("cuda" if torch.cuda.is_available() else "cpu")
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (launched(), rank(), world_size()) == (True, 1, 4)
    assert (choose_backend(None, CPU), choose_backend(None, CUDA)) == ("shm", "nccl")
    monkeypatch.setenv("AUTOPAR_BACKEND", "gloo")
    assert (choose_backend(None, CPU), choose_backend("local", CPU)) == ("gloo", "local")


@pytest.mark.parametrize(
    ("local_rank", "current", "count", "expected"), [(2, 0, 4, 2), (2, 3, 4, 3), (0, 1, 4, 1), (1, 0, 1, 0)]
)
def test_a_rank_keeps_the_gpu_that_the_script_chose(monkeypatch, local_rank, current, count, expected):
    for name, value in {"is_available": True, "current_device": current, "device_count": count}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert default_device() == torch.device("cuda", current)
    for name, value in {"RANK": local_rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    assert default_device() == checked_device("cuda") == torch.device("cuda", expected)
    assert checked_device("cuda:0") == torch.device("cuda", 0)


def test_misfits_say_what_to_do(monkeypatch):
    with pytest.raises(LaunchError, match=r'(?s)no backend "mpi".*"local", "gloo", "nccl", "shm"'):
        choose_backend("mpi", CPU)
    with pytest.raises(LaunchError, match=r'(?s)"nccl" moves cuda tensors, but the device is cpu.*"shm" or "gloo"'):
        choose_backend("nccl", CPU)
    with pytest.raises(LaunchError, match='backend="local"'):
        choose_backend("shm", torch.device("mps"))
    monkeypatch.setenv("AUTOPAR_BACKEND", "glue")
    with pytest.raises(LaunchError, match="AUTOPAR_BACKEND"):
        choose_backend(None, CPU)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(LaunchError, match="but not MASTER_ADDR and MASTER_PORT"):
        connect("gloo", CPU, 5)
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(LaunchError, match="not below WORLD_SIZE"):
        rank()
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(LaunchError, match="not a whole number"):
        rank()


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_world_of_one_outlives_an_error(backend):
    world = connect(backend, CPU, 5)
    with pytest.raises(IndexError), world.call("step()"):
        raise IndexError
    with world.call("step()"):
        tensor = torch.ones(3)
        world.transport.all_reduce((0,), tensor, "sum").wait()
        assert (world.rank, world.size, world.all_objects({"a": 1})) == (0, 1, [{"a": 1}])
    assert tensor.tolist() == [1, 1, 1]
    assert not dist.is_initialized()


def step(world, what="step()", numel=50_000, group=ALL):
    with world.call(what):
        tensor = torch.ones(numel)
        world.transport.all_reduce(group, tensor, "sum").wait()
    assert tensor.eq(len(group)).all()


def barrier(name):
    """Through the store, so that the failure which follows cannot reach a rank that is still in here."""
    store = peers.join(60).store
    store.set(f"{name}/{rank()}", "")
    store.wait([f"{name}/{member}" for member in ALL])


def another_shape(world):
    numel = 70_000 if world.rank == 1 else 50_000
    step(world, f"step(x: float32[{numel}])", numel)


def another_method(world):
    if world.rank == 2:
        with world.call("save()"):
            world.confirm()
    step(world)


def another_group(world):
    world.open_groups([(0, 1) if world.rank else (0, 2)])


def one_raises(world):
    with world.call("step()"):
        work = world.transport.all_reduce(ALL, torch.ones(50_000), "sum")
        if world.rank == 1:
            raise IndexError("index 9 is out of range")
        work.wait()
        world.transport.all_reduce(ALL, torch.ones(50_000), "sum").wait()


def one_stalls(world):
    """Rank 0 waits for rank 1, which waits for rank 2, which is the one to blame."""
    world.open_groups([(0, 1), (1, 2)])
    with world.call("step()"):
        world.confirm()
        barrier("all have entered")
        if world.rank == 0:
            peers.join(60).timeout = 0.3
        if world.rank == 2:
            peers.join(60).store.wait(["noticed"])
        for group in [(1, 2), (0, 1)]:
            if world.rank in group:
                try:
                    world.transport.all_reduce(group, torch.ones(5), "sum").wait()
                except RankError:
                    peers.join(60).store.set("noticed", "")
                    raise
    step(world)


FAILURES = [another_shape, another_method, another_group, one_raises, one_stalls]


def error_of(action, *args):
    try:
        action(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def go_through_failures():
    """A failure ends a world for good, so each case meets the peers anew."""
    seen = {}
    for backend in ["shm", "gloo"]:
        for failure in FAILURES:
            peers._joined.clear()
            world = connect(backend, CPU, 60)
            if backend == "gloo":
                peers.join(60).call_table = None  # As on several hosts: calls are compared over the sockets.
            step(world)
            barrier("all have stepped")
            seen[f"{backend} {failure.__name__}"] = [error_of(failure, world), error_of(step, world)]
    print(json.dumps(seen))


@pytest.fixture(scope="module")
def failures():
    with unsupervised(MODULE, "go_through_failures", 3) as processes:
        outputs = [process.communicate(timeout=120) for process in processes]
    assert [(process.returncode, errors) for process, (_, errors) in zip(processes, outputs)] == [(0, "")] * 3
    return [json.loads(printed) for printed, _ in outputs]


@pytest.mark.parametrize("backend", ["shm", "gloo"])
class TestEveryRankIsTold:
    def test_who_passed_another_shape(self, failures, backend):
        for seen in failures:
            assert seen[f"{backend} another_shape"][0].splitlines()[:3] == [
                "RankError: the ranks are out of step",
                "  ranks 0, 2 step(x: float32[50000])",
                "  rank 1     step(x: float32[70000])",
            ]

    def test_who_called_another_method(self, failures, backend):
        for seen in failures:
            assert "ranks 0, 1 step()\n  rank 2     save()" in seen[f"{backend} another_method"][0]
            assert "rank 0     open_groups((0, 2))" in seen[f"{backend} another_group"][0]

    def test_who_raised_what(self, failures, backend):
        told = "RankError: rank 1 failed in step() with IndexError: index 9 is out of range"
        own = "IndexError: index 9 is out of range"
        assert [seen[f"{backend} one_raises"][0] for seen in failures] == [told, own, told]

    def test_who_stalled(self, failures, backend):
        for seen in failures:
            assert seen[f"{backend} one_stalls"][0].startswith("RankError: rank 2 stalled: rank 0 was in step()")

    def test_that_later_calls_cannot_work(self, failures, backend):
        for seen in failures:
            for failure in FAILURES:
                assert "cannot go on together after an earlier failure" in seen[f"{backend} {failure.__name__}"][1]
            assert "index 9 is out of range" in seen[f"{backend} one_raises"][1]


def lose_ranks():
    """Rank 3 exits while the others take one more step; then, in a new world, rank 2 and rank 1 are killed."""
    worlds = {}
    for case, backend, size in [("exit", "shm", 4), ("gloo", "gloo", 3), ("shm", "shm", 2)]:
        if rank() < size:
            os.environ["WORLD_SIZE"] = str(size)
            worlds[case] = connect(backend, CPU, 60)
    if rank() == 3:
        return
    print(error_of(step, worlds["exit"], "step()", 5, (0, 1, 2, 3)).splitlines()[0], flush=True)
    for case, group in [("gloo", ALL), ("shm", (0, 1))]:

        def die_in_step(world=worlds[case], group=group):
            with world.call("step()"):
                world.confirm()
                if world.rank == group[-1]:
                    if os.fork() == 0:  # Like a data loader, this child outlives its rank, and holds its files.
                        os.closerange(1, 3)
                        time.sleep(4)
                        os._exit(0)
                    os.kill(os.getpid(), signal.SIGKILL)
                world.transport.all_reduce(group, torch.ones(50_000), "sum").wait()

        print(error_of(die_in_step).splitlines()[0], flush=True)


def test_lost_ranks_are_named_and_the_others_exit_cleanly():
    with unsupervised(MODULE, "lose_ranks", 4) as processes:
        outputs = [process.communicate(timeout=50) for process in processes]
    assert [errors for _, errors in outputs] == [""] * 4
    assert [process.returncode for process in processes] == [0, -signal.SIGKILL, -signal.SIGKILL, 0]
    expected = ["RankError: rank 3 exited", "RankError: rank 2 died", "RankError: rank 1 died"]
    for own, (printed, _) in enumerate(outputs):
        assert [line.partition(" while ")[0] for line in printed.splitlines()] == expected[: 3 - own]


def span_two_hosts():
    # Pretend that the hosts have separate networks too, but keep listening on loopback.
    place, listen = link._this_place(), link.socket.create_server
    link._this_place = lambda: link.RankLocation(os.environ["GROUP_RANK"], place.host, place.cores)
    link.socket.create_server = lambda address, backlog, **_: listen(("127.0.0.1", 0), backlog=backlog)
    dist.init_process_group("gloo")
    users_group = dist.group.WORLD
    for name in ["RANK", "WORLD_SIZE", "MASTER_PORT"]:
        del os.environ[name]

    def run_programs():
        for backend, timeout in [("shm", 60), ("gloo", 30), ("shm", 45)]:
            world = connect(backend, CPU, timeout)
            world.open_groups([(1, 0), (2,), (1, 2), (0,)])
            for group in [ALL, (1, 0), (1, 2)]:
                step(world, group=group if world.rank in group else (world.rank,))
        return world

    world = run_programs()
    files = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        run_programs()
    assert len(os.listdir("/proc/self/fd")) == files
    kinds = {group: type(channel) for group, channel in world.transport.channels.items()}
    assert kinds[ALL] is kinds.get((1, 2), GlooChannel) is GlooChannel
    assert kinds.get((1, 0), SharedChannel) is SharedChannel
    # These are longer than a socket's buffer, and all ranks send at once.
    assert world.all_objects(str(world.rank) * 5_000_000) == [digit * 5_000_000 for digit in "012"]
    assert dist.group.WORLD is users_group
    dist.barrier()
    dist.destroy_process_group()


def test_programs_share_a_world_of_two_hosts_with_the_users_process_group():
    with unsupervised(MODULE, "span_two_hosts", 3, hosts=[0, 0, 1]) as processes:
        outputs = [process.communicate(timeout=50) for process in processes]
    assert [(process.returncode, *output) for process, output in zip(processes, outputs)] == [(0, "", "")] * 3
