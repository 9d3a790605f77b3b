"""Every collective of every backend, against the same arithmetic on one process."""

import functools
import gc
import itertools
import os
import resource
import warnings
from pathlib import Path

import pytest
import torch

from autopar.errors import AutoparWarning
from autopar.rank import routing
from autopar.rank.collectives import Comm, wait
from autopar.rank.owners import Owners
from autopar.runtime.control.world import connect
from autopar.runtime.launch import launch
from autopar.runtime.transports.gloo import GlooChannel
from autopar.runtime.transports.shared import SLOT_BYTES, SharedChannel

CPU = torch.device("cpu")
GROUPS = [(0, 1, 2), (2, 0, 1), (2, 0), (0, 2), (1,)]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int16, torch.bool, torch.complex64]
COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
SEVERAL_SLOTS = SLOT_BYTES // 4 * 2 + 5


def values(rank, numel, dtype=torch.float32):
    """Small whole numbers, so that sums are exact in any order."""
    numbers = (torch.arange(numel) * (rank + 2) + rank) % 11 - 4
    return numbers > 3 if dtype == torch.bool else numbers.to(dtype)


def reduced(parts, op="sum"):
    return functools.reduce(COMBINE[op], parts)


def assert_same(actual, expected):
    if not torch.equal(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def my_groups(world):
    return [group for group in GROUPS if world.rank in group]


def reductions(world):
    cases = [*itertools.product(DTYPES, [0, 1, 70_001]), (torch.float32, SEVERAL_SLOTS)]
    for group, (dtype, numel), op in itertools.product(my_groups(world), cases, COMBINE):
        if op == "sum" or not dtype.is_complex:
            tensor = values(world.rank, numel, dtype)
            world.transport.all_reduce(group, tensor, op).wait()
            assert_same(tensor, reduced([values(rank, numel, dtype) for rank in group], op))


def nan_survives(world):
    for group, numel, op in itertools.product(my_groups(world), [6, 70_002], ["max", "min"]):
        parts = {rank: values(rank, numel) for rank in group}
        for rank, part in parts.items():
            part[rank] = torch.nan
            part[3 + rank] = torch.inf * (-1) ** rank
        expected = reduced(parts.values(), op)
        piece = torch.empty(numel // len(group))
        world.transport.reduce_scatter(group, piece, parts[world.rank].clone(), [len(piece)] * len(group), op).wait()
        assert_same(piece, expected.chunk(len(group))[group.index(world.rank)])
        tensor = parts[world.rank].clone()
        world.transport.all_reduce(group, tensor, op).wait()
        assert_same(tensor, expected)


def members_get_the_same_bits(world):
    torch.manual_seed(world.rank)
    buffer = world.transport.buffer((2, 0, 1), 100_000, torch.float32).normal_()
    for tensor in [torch.randn(100), torch.randn(SEVERAL_SLOTS), buffer]:
        world.transport.all_reduce((2, 0, 1), tensor, "sum").wait()
        assert len(set(world.all_objects(tensor.view(torch.int32).sum().item()))) == 1


def uneven_movements(world):
    transport, me = world.transport, world.rank
    cases = [*itertools.product(DTYPES, [[3, 0, 1], [0, 0, 0], [2, 2, 2]]), (torch.float32, [7, 0, SEVERAL_SLOTS])]
    for group, (dtype, by_rank) in itertools.product(my_groups(world), cases):
        sizes = [by_rank[rank] for rank in group]
        out = torch.empty(sum(sizes), dtype=dtype)
        transport.all_gather(group, out, values(me, by_rank[me], dtype), sizes).wait()
        assert_same(out, torch.cat([values(rank, by_rank[rank], dtype) for rank in group]))
        in_place = torch.zeros_like(out)
        own = in_place.split(sizes)[group.index(me)].copy_(values(me, by_rank[me], dtype))
        transport.all_gather(group, in_place, own, sizes).wait()
        assert_same(in_place, out)

        out = torch.empty(by_rank[me], dtype=dtype)
        transport.reduce_scatter(group, out, values(me, sum(sizes), dtype), sizes, "sum").wait()
        assert_same(out, reduced([values(rank, sum(sizes), dtype) for rank in group]).split(sizes)[group.index(me)])

        # Only one pair has the longest piece, so the others must learn how long the exchange takes.
        sent = [values(3 * me + rank, by_rank[(me + 2 * rank) % 3] // (1 + me), dtype) for rank in group]
        expected = [values(3 * rank + me, by_rank[(rank + 2 * me) % 3] // (1 + rank), dtype) for rank in group]
        out = torch.empty(sum(map(len, expected)), dtype=dtype)
        transport.all_to_all(group, out, torch.cat(sent), list(map(len, expected)), list(map(len, sent))).wait()
        assert_same(out, torch.cat(expected))

        for source in group:
            tensor = values(me, max(by_rank), dtype)
            transport.broadcast(group, tensor, source).wait()
            assert_same(tensor, values(source, max(by_rank), dtype))


def rows_travel(world):
    """Of each rank's rows, the expert. The last case takes several slots, and only between two ranks."""
    cases = [
        ([(0, 2), (1, 2), (2, 1)], [[4, 0, 2, 0, 3, 1], [3, 3], [1, 4, 0, 2]], 3),
        ([(0, 2), (1, 2), (2, 1)], [[3, 2, 3], [], [2]], 3),
        ([(0, 1), (2, 1), (0, 1)], [[2, 1], [0, 2, 1], [1, 0]], 1),
        ([(0, 1), (1, 1), (2, 1)], [[], [], []], 2),
        ([(0, 2), (1, 2), (2, 2)], [[0, 5], [1], [2]], 0),
        ([(0, 2), (1, 2), (2, 2)], [[5, 4, 5], [2], []], SEVERAL_SLOTS // 4),
    ]
    for group, dtype, (runs, ids, width) in itertools.product(GROUPS[:2], [torch.float32, torch.bfloat16], cases):
        comm, me = Comm(world.rank, CPU, lambda axes, group=group: [group]), group.index(world.rank)
        comm.transport, ids = world.transport, [torch.tensor(each, dtype=torch.long) for each in ids]
        rows = [values(at, len(each) * width, dtype).view(len(each), width) for at, each in enumerate(ids)]
        owners = [owner for owner, count in runs for _ in range(count)]
        way = wait(routing.route(comm, ids[me], (), Owners.of(runs)))
        arrived = wait(routing.dispatch(comm, rows[me], (), way))
        expected = [torch.cat(rows)[torch.cat(ids) == expert] for expert, owner in enumerate(owners) if owner == me]
        assert way.lengths == way.counts.tolist() == list(map(len, expected))
        assert_same(arrived, torch.cat([rows[0][:0], *expected]))
        assert_same(wait(routing.combine(comm, -arrived, (), way)), -rows[me])


def buckets_in_pieces(world):
    transport, me = world.transport, world.rank
    lane = SLOT_BYTES // 4 // 2
    cases = [
        [[0], [0], [0]],
        [[3, 0, 1], [0, 0, 0], [1, 2, 5]],
        [[lane, 1, SEVERAL_SLOTS], [2, lane, 0], [lane, lane, 7]],
    ]
    for group, by_rank in itertools.product(my_groups(world), cases):
        if not transport.takes_pieces(group):
            assert len(group) == 1
            continue
        for in_place in (False, True):
            outs = {rank: [torch.empty(size) for size in by_rank[rank]] for rank in group}
            part = [values(me + size, size) for size in by_rank[me]]
            outs[me] = part if in_place else outs[me]
            transport.gather_pieces(group, [*outs.values()], part).wait()
            for rank, pieces in outs.items():
                assert_same(torch.cat(pieces), torch.cat([values(rank + size, size) for size in by_rank[rank]]))
        out = torch.empty(sum(by_rank[me]))
        sent = [[values(me + size, size) for size in by_rank[rank]] for rank in group]
        transport.reduce_pieces(group, out, sent, "sum").wait()
        assert_same(out, reduced([torch.cat([values(rank + size, size) for size in by_rank[me]]) for rank in group]))


def many_in_flight(world):
    """Waits come in reverse, and ranks take the groups in different orders."""
    started = {group: [] for group in my_groups(world)}
    for numel, group in itertools.product([5, SEVERAL_SLOTS, 40_000, 1] * 3, started):
        tensor = world.transport.buffer(group, numel, torch.float32) if numel == 40_000 else torch.empty(numel)
        tensor.copy_(values(world.rank, numel))
        started[group].append((tensor, world.transport.all_reduce(group, tensor, "sum")))
    for group in sorted(started, reverse=world.rank == 2):
        for tensor, work in reversed(started[group]):
            work.wait()
            assert_same(tensor, reduced([values(rank, len(tensor)) for rank in group]))


def start_does_not_wait_for_a_peer(world):
    tensor = torch.ones(SEVERAL_SLOTS)
    # Rank 1 starts only after hearing from the others, which speak only after their starts have returned.
    if world.rank == 1:
        world.all_objects(None)
    work = world.transport.all_reduce((0, 1, 2), tensor, "sum")
    if world.rank != 1:
        world.all_objects(None)
    work.wait()
    assert tensor.eq(3).all()


def buffers_are_ordinary_tensors(world):
    for group, numel, dtype in itertools.product(my_groups(world), [0, 3, 300_001], [torch.float32, torch.bfloat16]):
        buffer = world.transport.buffer(group, numel, dtype)
        assert (buffer.shape, buffer.dtype, buffer.storage_offset()) == ((numel,), dtype, 0)
        assert buffer.untyped_storage().nbytes() == buffer.nbytes
        for part in [slice(None), slice(None), slice(2), slice(1, None)]:
            expected = values(world.rank, numel, dtype)
            buffer.copy_(expected)
            expected[part] = reduced([values(rank, numel, dtype)[part] for rank in group])
            world.transport.all_reduce(group, buffer[part], "sum").wait()
            assert_same(buffer, expected)


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:autopar")


def buffers_are_freed_with_their_last_view(world):
    gc.collect()
    mappings, files = shared_mappings(), len(os.listdir("/proc/self/fd"))
    buffer = world.transport.buffer((0, 1, 2), 1 << 18, torch.float32)
    work = world.transport.all_reduce((0, 1, 2), buffer, "sum")
    work.wait()
    view = buffer[5:]
    del buffer
    assert shared_mappings() == mappings + (world.transport.backend == "shm")
    assert len(os.listdir("/proc/self/fd")) == files
    del view
    assert shared_mappings() == mappings


CHECKS = [
    reductions,
    nan_survives,
    members_get_the_same_bits,
    uneven_movements,
    rows_travel,
    buckets_in_pieces,
    many_in_flight,
    start_does_not_wait_for_a_peer,
    buffers_are_ordinary_tensors,
    buffers_are_freed_with_their_last_view,
]


def run_checks():
    for backend, channel in [("shm", SharedChannel), ("gloo", GlooChannel)]:
        with torch.inference_mode():  # What is first made in this mode must work outside it too.
            world = connect(backend, CPU, timeout=60)
            world.open_groups(GROUPS)
            world.transport.all_reduce((0, 1, 2), torch.ones(1), "sum").wait()
        assert isinstance(world.transport.channels[0, 1, 2], channel)
        for check in CHECKS:
            with world.call(f"{check.__name__} on {backend}"):
                check(world)
    shortage_of_space_falls_back(connect("shm", CPU, timeout=60))


def shortage_of_space_falls_back(world):
    resource.setrlimit(resource.RLIMIT_FSIZE, (SLOT_BYTES, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        world.open_groups([(0, 2, 1)])
        buffer = world.transport.buffer((0, 1, 2), SLOT_BYTES, torch.float32)
    assert [warning.category for warning in caught] == [AutoparWarning] * (2 if world.rank == 0 else 0)
    assert isinstance(world.transport.channels[0, 2, 1], GlooChannel)
    for group in [(0, 2, 1), (0, 1, 2)]:
        world.transport.all_reduce(group, buffer.fill_(1), "sum").wait()
        assert buffer.eq(3).all()


def test_collectives_on_three_ranks(capfd):
    launch(run_checks, 3)
    assert capfd.readouterr().err == ""


def crowd():
    world = connect("shm", CPU, timeout=60)
    for step in range(200):
        with world.call(f"step {step}"):
            tensor = torch.full((30_000 if step % 2 else 1,), float(step + world.rank))
            world.transport.all_reduce(tuple(range(8)), tensor, "sum").wait()
            assert tensor.eq(8 * step + 28).all()


@pytest.mark.long
def test_eight_ranks_share_two_cores():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        launch(crowd, 8)
    finally:
        os.sched_setaffinity(0, cores)
