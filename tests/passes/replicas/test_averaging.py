import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.runtime.executors import Executor
from autopar.runtime.replicas.ring import ring_of
from autopar.runtime.transports.memory import MemoryTransport
from tests.replicas import MODES, assert_follows, batches, both, mlp, squares
from tests.support import EXACT, Tensors, collective_counts, parallelized, randn, sgd

DP4, TP = ap.Mesh(dp=4), {"0.weight": ("tp", None)}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@each_mode
@pytest.mark.parametrize("interval, replicas, rows", [(1, 4, 8), (3, 4, 7), (1, 2, 3), (1, 6, 6)])
def test_each_replica_follows_the_formulas(mode, interval, replicas, rows):
    program, plain = both(ap.Mesh(dp=replicas), ap.Decentralized(interval=interval, **mode))
    assert_follows(program, plain, batches(7, rows))
    assert program._engine.compiler.compiles == 1 + bool(rows % replicas), "t compiles nothing"


@each_mode
@pytest.mark.parametrize("hosts", [[[0, 1, 2, 3]], [[0, 1], [2, 3]], [[0, 2, 3], [1]], [[0], [1], [2], [3]]], ids=str)
def test_hosts_exchange_their_averages(mode, hosts, monkeypatch):
    monkeypatch.setattr(Executor, "host_of", lambda _, rank: str([rank // 2 in host for host in hosts]))
    sync = ap.Decentralized(interval=2, hierarchical=True, **mode)
    assert_follows(*both(ap.Mesh(dp=4, tp=2), sync, specs=TP, hosts=hosts), batches(5, 8))


@each_mode
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
def test_with_tp_pp_microbatches_and_clipping(mode, optimizer):
    options = {"specs": TP, "strategy": {"microbatches": 2}, "clip_norm": 0.3, "optimizer": optimizer}
    program, plain = both(ap.Mesh(pp=2, dp=4, tp=2), ap.Decentralized(interval=2, **mode), **options)
    assert_follows(program, plain, batches(4, 7))
    torch.testing.assert_close(program.grad_norm, torch.stack(plain.norms).mean(), **EXACT, check_device=False)


def test_the_exchange_runs_under_forward_and_backward_and_no_gradient_is_sent():
    program, _ = both(DP4, ap.Decentralized(), inputs=(randn(8, 3),), strategy={"bucket_bytes": 200})
    code = program.graph(1).code
    assert code.rindex("average_with_all") < code.index("addmm") < code.rindex("tanh_backward") < code.index("wait(")
    assert collective_counts(program, "dp") == {"all_reduce": 3, "all_gather": 1}
    assert "4 replicas" in program.explain() and program.local_shape("batch.0", 3) == (2, 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("replicas", [2, 5])
def test_the_neighbours_copies_keep_the_originals_bits(replicas, dtype):
    model, sync = Tensors(), ap.Decentralized(precision="uint8")
    model.w = nn.Parameter(torch.randn(7, dtype=dtype))
    program, _ = both(ap.Mesh(dp=replicas), sync, model, lambda m, x: (m.w * x).abs().sum())
    for _ in range(5):
        program.step(torch.randn(replicas, 7))
    own, left, right = (torch.stack(side.shards) for side in ring_of(model.w).sides)
    assert torch.equal(left, own.roll(1, 0)) and torch.equal(right, own.roll(-1, 0)) and not torch.equal(own, left)
    assert torch.equal(program.state_dict(replica=1)["w"], own[1].to(dtype).cpu())
    sent = [record.bytes for record in program.collectives(0) if record.kind == "send"]
    assert sent == [16 + 7 * (1 + dtype.is_complex)] * min(2, replicas - 1)


def test_a_constant_bucket():
    model, sync = Tensors(w=torch.ones(4).double()), ap.Decentralized(precision="uint8")
    assert_follows(*both(DP4, sync, model, lambda m, x: m.w.sum() * x.sum()), batches(3, 4))


@each_mode
def test_looking_at_the_average_does_not_disturb_the_replicas(mode):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
    program, plain = both(DP4, ap.Decentralized(interval=2, **mode), model)
    average = copy.deepcopy(model)
    for x in batches(4, 12):
        assert_follows(program, plain, [x])
        average.load_state_dict(plain.average())
        program.gather()
        torch.testing.assert_close(dict(model.state_dict()), plain.average(), **EXACT, check_device=False)
        assert_follows(program, plain, [])
        expected = squares(average, x)
        for value in (program.evaluate(x), program.value_and_grad(x)[0]):
            torch.testing.assert_close(value, expected, **EXACT, check_device=False)
        assert program.verify(x)
        program.gather()


@each_mode
def test_weights_that_the_user_sets_are_every_replicas(mode):
    model, sync = mlp(), ap.Decentralized(interval=3, **mode)
    program, _ = both(DP4, sync, model, optimizer=lambda params: torch.optim.SGD(params, 0.1))
    data = batches(3, 8)
    for x in data:
        program.step(x)
    program.gather()
    model.load_state_dict(mlp(5).state_dict())
    _, plain = both(DP4, sync, mlp(5), optimizer=lambda params: torch.optim.SGD(params, 0.1))
    plain.t = 3
    assert_follows(program, plain, data)


def test_replicas_keep_their_optimizers_state_when_a_hook_comes_and_goes():
    program, plain = both(ap.Mesh(dp=2, tp=2), ap.Decentralized(), specs=TP, optimizer=torch.optim.Adam)
    with program._engine.optimizer.register_step_post_hook(lambda *_: None):
        assert_follows(program, plain, batches(1, 4))
    assert_follows(program, plain, batches(2, 4))


def test_on_the_cpu_both_peers_receive_before_they_send(monkeypatch):
    calls = []
    for name in ("send", "recv"):
        start = getattr(MemoryTransport, name)
        monkeypatch.setattr(MemoryTransport, name, lambda *a, name=name, start=start: calls.append(name) or start(*a))
    both(ap.Mesh(dp=2), ap.Decentralized("shift_one"), device="cpu")[0].step(randn(2, 3))
    assert calls == ["recv", "send"] * 2


def test_results_combine_and_replicas_draw_their_own_numbers():
    step = lambda m, x: ((y := F.dropout(x.mul_(2) * m.w)).sum(), y, (y > 0).sum())  # noqa: E731
    program, _ = both(DP4, ap.Decentralized(), Tensors(w=torch.ones(64)), step)
    loss, y, count = program.step(x := torch.ones(5, 64))
    assert len(y.unique(dim=0)) == 5 and count == (y > 0).sum() and loss == y.sum() / 4 and (x == 2).all()


def test_an_overflow_on_one_replica_skips_the_step_on_all():
    model, x = Tensors(w=torch.ones(2, 2)), torch.tensor([[1e-3, 0], [1e3, 0]])
    program, _ = both(ap.Mesh(dp=2), ap.Decentralized(), model, lambda m, x: (x @ m.w).float().mean(), precision="fp16")
    program.step(x)
    assert program.loss_scale == 2**15 and (program.state_dict(replica=0)["w"] == 1).all()


def test_marks_may_name_the_data_axis():
    mesh = ap.Mesh(dp=2, tp=2)
    loss = lambda m, x: squares(m, ap.shard_tensor(x * 1, mesh, ("dp", "tp")))  # noqa: E731
    model, sync = mlp(), ap.Decentralized()
    _, plain = both(mesh, sync, model, loss)
    program = parallelized(model, loss, None, strategy=ap.Strategy(sync=sync), optimizer=sgd(model.parameters()))
    assert_follows(program, plain, batches(2, 5))


@pytest.mark.parametrize(
    "mesh, options, words",
    [
        (DP4, {"strategy": {"zero": 1}}, "ZeRO gives each rank a shard"),
        (ap.Mesh(dp=3), {"sync": ap.Decentralized("shift_one")}, "even number, but there are 3"),
        (ap.Mesh(dp=9), {}, "replica 8 of 9 would get none"),
        (DP4, {"specs": {"0.weight": ("dp", None)}}, "only dim 0 of the batch"),
        (DP4, {"loss": lambda m, x, seen=torch.zeros(()): squares(m, x) + seen.add_(1)}, "replicas share"),  # noqa: B008
    ],
)
def test_what_cannot_work_says_why(mesh, options, words):
    with pytest.raises(ap.PlanError, match=words):
        both(mesh, **{"sync": ap.Decentralized(), **options}, inputs=(randn(8, 3),))


@pytest.mark.parametrize(
    "options",
    [
        {"peers": "one"},
        {"interval": 0},
        {"hierarchical": 1},
        {"precision": 8},
        {"peers": "shift_one", **MODES["uint8"]},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ap.SpecError, match=next(iter(options))):
        ap.Decentralized(**options)


def test_a_mesh_without_dp_and_a_replica_that_does_not_exist():
    with pytest.raises(ap.PlanError, match='axis "dp"'):
        parallelized(mlp(), squares, ap.Mesh(tp=2), strategy=ap.Strategy(sync=ap.Decentralized()))
    for program in (both(DP4, ap.Decentralized())[0], parallelized(mlp(), squares, DP4)):
        with pytest.raises(ap.SpecError, match="no replica 4"):
            program.state_dict(replica=4)
