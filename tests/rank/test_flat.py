"""A bucket's message: its values, its equal parts, and how many kernels fill and empty it."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import autopar as ap
from autopar.layout import Owners
from autopar.rank import collectives, flat
from autopar.rank.shards import take
from autopar.rank.transports.channels import FINISHED
from autopar.runtime.executors import Executor


def some_cut(rng, count):
    shape = [rng.choice([0, 1, 2, 3, 3, 4]) for _ in range(rng.randint(1, 3))]
    dim = rng.choice([0, rng.randrange(len(shape))])
    scattered = [(rng.randrange(count), rng.randrange(3)) for _ in range(5)]
    even, uneven = (Owners.deal(units, [count])[0].runs for units in (2 * count, rng.randint(1, 9)))
    owners = Owners.of(rng.choice([even, even, uneven, scattered]), rng.choice([1, 1, 2]))
    shape[dim] = owners.size
    return shape, (dim, owners)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_any_cuts_are_gathered_and_scattered(dtype):
    for seed in range(150):
        rng = random.Random(seed)
        count = rng.randint(1, 4)
        shapes, cuts = zip(*(some_cut(rng, count) for _ in range(rng.choice([1, 1, 2, 4]))))
        wholes, executor = [torch.randn(shape) for shape in shapes], Executor(ap.Mesh(dp=count), torch.device("cpu"))

        def both(comm, wholes=wholes, cuts=cuts, count=count):
            shards = [take(x, *cut, comm.rank) for x, cut in zip(wholes, cuts)]
            gathered = yield collectives.all_gather_many(comm, shards, ("dp",), cuts, dtype=dtype)
            torch.testing.assert_close(gathered, [x.to(dtype or x.dtype) for x in wholes], rtol=0, atol=0)
            summed = yield collectives.reduce_scatter_many(comm, [x * (comm.rank + 1) for x in wholes], ("dp",), cuts)
            torch.testing.assert_close(summed, [x * sum(range(count + 1)) for x in shards])
            assert all(x.is_contiguous() for x in (*gathered, *summed))

        executor.run(list(map(both, executor.comms)))


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.__name__:
            self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **kwargs or {})


def kernels(count, rows, dtype=torch.bfloat16):
    """Of a gather and of a reduce-scatter, on a transport that takes only what NCCL's single-tensor calls do."""

    def gather(group, out, part, sizes):
        assert set(sizes) == {part.numel()} and out.numel() == count * part.numel()
        assert out.is_contiguous() and part.is_contiguous() and part.nbytes % 16 == 0
        return FINISHED

    def scatter(group, out, whole, sizes, op):
        return gather(group, whole, out, sizes)

    transport = SimpleNamespace(takes_pieces=lambda group: False, all_gather=gather, reduce_scatter=scatter)
    comm = SimpleNamespace(transport=transport, group=lambda axes: (tuple(range(count)), 1))
    cuts = [(0, Owners.deal(each, [count])[0]) for each in rows]
    wholes = [torch.empty(each, 24, device="meta") for each in rows]
    shards = [take(x, *cut, 1) for x, cut in zip(wholes, cuts)]
    with Kernels() as gathering:
        collectives.wait(collectives.all_gather_many(comm, shards, ("dp",), cuts, dtype=dtype))
    with Kernels() as scattering:
        collectives.wait(collectives.reduce_scatter_many(comm, wholes, ("dp",), cuts))
    return gathering.counts, scattering.counts


@pytest.mark.parametrize("count", [2, 64])
def test_the_kernels_around_a_bucket_depend_on_neither_its_tensors_nor_the_ranks(count):
    assert kernels(count, [128] * 9) == ({"_foreach_copy_": 1, "split_with_sizes_copy": 1}, {"cat": 1})
    assert kernels(count, [128]) == ({"copy_": 1}, {})
    assert kernels(count, [128], dtype=None) == ({}, {})
    assert kernels(count, [131]) == ({"copy_": 1, "_foreach_copy_": 1}, {"new_zeros": 1, "_foreach_copy_": 1})


@pytest.mark.parametrize(("start", "length", "moved"), [(4, 8, torch.int64), (1, 8, torch.half), (0, 7, torch.half)])
def test_a_large_strided_copy_moves_whole_words_where_they_are_aligned(start, length, moved, monkeypatch):
    monkeypatch.setattr(flat, "_LARGE_BYTES", 0)
    source, target = torch.randn(3, 16).half()[:, start : start + length], torch.zeros(3, length, dtype=torch.half)
    flat.copy_all([target], [source])
    assert torch.equal(target, source) and flat._in_words(target, source)[0].dtype == moved
