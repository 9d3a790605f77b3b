import itertools

import pytest
import torch
from torch import fx

import autopar as ap
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.records import NO_VALUE, ONCE, Input, Origin, Placed, Resharded, attach, require, set_val
from autopar.ir.traits import is_collective
from autopar.ir.types import tensor_type
from autopar.layout import Cut, Owners, Partial
from autopar.passes.check import check_plan
from autopar.passes.emit import emit
from autopar.passes.schedule.aliases import copy_aliases
from autopar.passes.schedule.overlap import overlap_collectives
from autopar.passes.sharding.reshard import insert_reshards
from autopar.rank.shards import shard_of
from autopar.runtime.executors import Executor
from tests.passes.graphs import after, assert_prints


def test_partial_sum_is_reduced_before_relu():
    graph = after("insert_reshards", lambda x, w: (x @ w).relu(), ap.Mesh(tp=2), x="8, 32@tp", w="32@tp, 16")
    assert_prints(
        graph,
        """
        mm = mm(x, w) : [8, 16] sum@tp
        reshard = all_reduce@tp(mm) : [8, 16]
        relu = relu(reshard) : [8, 16]
        mark = mark(relu) : [8, 16]
        """,
    )


def test_one_gather_serves_all_consumers():
    graph = after("insert_reshards", lambda x: (x.cumsum(0), x[1]), ap.Mesh(tp=2), x="8@tp, 4")
    assert [require(node, Resharded).step.kind for node in graph.fx.nodes if is_collective(node)] == ["all_gather"]


def layouts(shape, mesh):
    """Whole, partial, and plain, interleaved and lopsided cuts, in every combination over the axes."""

    def placements(ranks):
        plain = [Cut(dim, Owners.deal(size, [ranks])[0]) for dim, size in enumerate(shape)]
        return [None, Partial(), *plain, Cut(0, Owners.deal(3, [ranks])[0].embed(2, 1)), Cut(1, Owners(((1, 2),)))]

    return list(itertools.product(*map(placements, mesh.shape)))


def resharded(tensor, before, targets, mesh):
    """Each rank's shards of `tensor` after going from the layout `before` to each of `targets`."""
    graph, val = ShardedGraph(fx.Graph(), mesh, torch.device("cpu")), tensor_type(tuple(tensor.shape), tensor.dtype)
    source = graph.fx.placeholder("x")
    attach(set_val(source, val), Origin(), ONCE, Input("x", "batch"), Placed(before, ()))
    marks = [graph.add_beside(source, ops.mark, (source,), Placed.alike(layout)) for layout in targets]
    attach(graph.fx.output((marks, [], [])), Origin(), ONCE, NO_VALUE)
    graph = check_plan(overlap_collectives(copy_aliases(insert_reshards(graph))))

    executor, tasks = Executor(mesh, torch.device("cpu")), []
    for comm in executor.comms:
        term = tensor
        for placement, at, ranks in zip(before, comm.coordinates, mesh.shape):
            if isinstance(placement, Partial):  # Terms that differ from rank to rank and sum to the tensor.
                term = term * (at if at else 1 - sum(range(ranks)))
        tasks.append(emit(graph, comm.rank).task(comm, None, shard_of(term, before, comm.coordinates)))
    return [results for results, _, _ in executor.run(tasks)]


@pytest.mark.parametrize("mesh", [ap.Mesh(a=3), ap.Mesh([[4, 0, 2], [1, 5, 3]], names=("a", "b"))], ids=str)
def test_every_pair_of_layouts(mesh):
    tensor = torch.arange(1, 13).view(6, 2)
    every = layouts(tensor.shape, mesh)
    for before, target in itertools.product(every, [layout for layout in every if Partial() not in layout]):
        for rank, (shard,) in enumerate(resharded(tensor, before, [target], mesh)):
            assert torch.equal(shard, shard_of(tensor, target, mesh.coordinates(rank))), (before, target)


def test_routes_that_share_steps_on_three_axes():
    mesh, tensor = ap.Mesh(a=2, b=2, c=2), torch.arange(1, 13).view(6, 2)
    every = layouts(tensor.shape, mesh)
    targets = [layout for layout in every if Partial() not in layout][::11]
    for before in every[::13]:
        for rank, shards in enumerate(resharded(tensor, before, targets, mesh)):
            for target, shard in zip(targets, shards):
                assert torch.equal(shard, shard_of(tensor, target, mesh.coordinates(rank))), (before, target)
