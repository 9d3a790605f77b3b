"""`cuda_graphs=True`, with graphs acted out on a CPU. tests/gpu has the real ones."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import autopar as ap
from autopar.runtime import graphs
from autopar.runtime.graphs import cuda
from tests.runtime.graphs import fake_graphs
from tests.support import assert_matches_one_device, parallelized

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
SPECS = {"0.weight": ("tp", None)}


@pytest.fixture
def made(monkeypatch):
    return fake_graphs.install(monkeypatch)


def net(*extra):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *extra, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def loss(model, x):
    out = model(x)
    return out.float().square().mean(), out


def adamw(params):
    return optim.AdamW(params, lr=0.01)


def train(captures, model, batches, mesh=ap.Mesh(dp=2), optimizer=adamw, between=None, strategy=None, **options):  # noqa: B008
    """Everything that each step gave, and the state at the end."""
    model = copy.deepcopy(model)
    optimizer, strategy = optimizer(model.parameters()), ap.Strategy(cuda_graphs=captures, **strategy or {})
    torch.manual_seed(1)
    program = parallelized(model, loss, mesh, optimizer=optimizer, strategy=strategy, device="cpu", **options)
    act, steps = between(program, optimizer) if between else lambda number: None, []
    for number, x in enumerate(batches):
        steps.append((program.step(x), program.grad_norm, program.loss_scale))
        act(number)
    return steps, program.state_dict(), program.optimizer_state_dict()["state"]


def assert_changes_nothing(*args, **options):
    torch.testing.assert_close(train(True, *args, **options), train(False, *args, **options), **CLOSE, equal_nan=True)


def data(*rows):
    return [torch.randn(count, 4) for count in rows]


def scheduled(make):
    def between(program, optimizer):
        scheduler = make(optimizer)
        return lambda number: scheduler.step()

    return between


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp": 1}, {}),
        ({"dp": 2, "tp": 2}, {"zero": 1}),
        ({"dp": 3}, {"zero": 3, "recompute": "cheap"}),
        ({"dp": 2, "pp": 2}, {"microbatches": 2}),
    ],
    ids=str,
)
def test_a_replayed_step_matches_one_device(sizes, options, made):
    specs, strategy = SPECS if "tp" in sizes else None, ap.Strategy(cuda_graphs=True, **options)
    more = {"optimizer": adamw, "tolerance": CLOSE, "clip_norm": 0.1, "strategy": strategy, "device": "cpu"}
    assert_matches_one_device(net(), loss, [(x,) for x in data(*[6] * 5)], ap.Mesh(**sizes), specs, **more)
    (step,) = [graph for graph in made if graph.calls and "_fused_adamw_" in graph.names()]
    assert step.replays >= 2


def test_rates_draws_batches_and_buffers_change_at_each_step(made):
    between = scheduled(lambda optimizer: optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    assert_changes_nothing(net(nn.BatchNorm1d(8), nn.Dropout(0.5)), data(*[6] * 7), between=between, clip_norm=0.1)
    assert [graph.replays for graph in made] == [5]


def test_an_update_whose_other_settings_change_runs_between_the_graphs(made):
    between = scheduled(lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9))
    assert_changes_nothing(net(), data(*[6] * 8), between=between, strategy={"zero": 1}, clip_norm=0.1)
    assert made[-1].replays > 3 and not any("_fused_adamw_" in graph.names() for graph in made if graph.calls)


class Remembers(optim.Optimizer):
    """Keeps each gradient without a copy."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data -= 0.1 * (2 * param.grad - self.state[param].get("last", param.grad))
            self.state[param]["last"] = param.grad


@pytest.mark.parametrize("optimizer", [optim.RMSprop, Remembers, lambda p: optim.SGD(p, 0.1, momentum=0.9)])
def test_any_optimizer(optimizer, made):
    assert_changes_nothing(net(), data(*[6] * 6), ap.Mesh(tp=2), optimizer, specs=SPECS)
    assert made[-1].replays > 1


def test_fp16_skips_a_step_inside_the_graph(made):
    batches = data(*[6] * 8)
    batches[5][0, 0] = torch.inf
    assert_changes_nothing(net(), batches, precision="fp16")
    assert "_fused_adamw_" in made[-1].names() and made[-1].replays > 3


def test_each_size_that_recurs_has_a_graph_up_to_a_bound(made, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_RECORDINGS", 2)
    assert_changes_nothing(net(), data(2, 2, 3, 4, 5, 6, 3, 4, 5, 3, 4, 5))
    assert [graph.replays for graph in made if graph.calls] == [2, 2]


def test_sizes_without_a_graph_run_the_code_with_symbols(made, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_RECORDINGS", 1)
    monkeypatch.setattr(graphs, "_MOST_AWAITED", 2)
    strategy, given = ap.Strategy(cuda_graphs=True), [(x,) for x in data(6, 6, 6, 7, 8, 9, 10, 7, 7, 6)]
    options = {"tolerance": CLOSE, "strategy": strategy, "device": "cpu", "varying": {"batch.0": 0}}
    program = assert_matches_one_device(net(), loss, given, ap.Mesh(dp=2), **options)
    (entry,) = program._engine.compiler.cache.entries
    assert [graph.replays for graph in made if graph.calls] == [3]
    assert not any(plan._instances for plan in entry.plans.values())
    assert max(len(runner._replayers._by_sizes) for runner in entry.runners.values()) == 3


def test_state_that_is_replaced_is_recorded_again(made, tmp_path_factory):
    def between(program, optimizer):
        folder = tmp_path_factory.mktemp("run") / "checkpoint"
        return lambda number: program.save(folder) if number == 1 else program.load(folder) if number == 4 else None

    assert_changes_nothing(net(), data(*[6] * 10), between=between)
    assert made[0].calls is None and made[-1].replays > 1


@pytest.mark.parametrize("optimizer", [adamw, optim.RMSprop])
def test_an_optimizer_state_that_is_loaded_is_the_one_that_goes_on(optimizer, made):
    def between(program, optimizer):
        saved = []

        def act(number):
            saved.append(program.optimizer_state_dict())
            if number == 3:
                optimizer.load_state_dict(saved[0])

        return act

    assert_changes_nothing(net(), data(*[6] * 8), optimizer=optimizer, between=between)
    assert made[-1].replays > 1


def test_a_rate_may_be_a_tensor_of_one_element(made):
    assert_changes_nothing(net(), data(*[6] * 4), optimizer=lambda params: optim.Adam(params, torch.tensor([0.01])))
    assert "_fused_adam_" in made[-1].names()


def test_a_hook_on_all_optimizers_runs_at_every_step(made):
    calls, hooks = [], contextlib.ExitStack()

    def act(number):
        if number == 3:
            hooks.enter_context(register_optimizer_step_post_hook(lambda *_: calls.append(number)))

    with hooks:
        train(True, net(), data(*[6] * 9), ap.Mesh(dp=1), between=lambda *_: act)
    assert len(calls) == 5 and made[-1].replays > 1


def test_no_two_pools_share_a_stream(monkeypatch):
    class Graph:
        capture_begin = pool = lambda self, **_: None

    def stream_for(sharing):
        stream = cuda._stream("cuda", sharing)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
        return stream, cuda.begin(sharing)

    monkeypatch.setattr(cuda, "Graph", Graph)
    monkeypatch.setattr(cuda, "_streams", [])
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: SimpleNamespace(device=device, own=object()))
    (first, kept), (second, dropped) = stream_for(None), stream_for(None)
    assert first != second and stream_for(kept)[0] == first
    del dropped
    assert stream_for(None)[0] == second


def test_a_borrowed_tensor_may_change_in_place_or_move(made):
    model, scale = net(), torch.ones(4)
    program = parallelized(
        model, lambda m, x: m(x * scale).sum(), None, strategy=ap.Strategy(cuda_graphs=True), device="cpu"
    )
    plain = copy.deepcopy(model)
    for number, x in enumerate(data(*[3] * 9)):
        scale.data = scale + 1 if number > 3 else scale.add_(1)
        torch.testing.assert_close(program.evaluate(x), plain(x * scale).sum().detach())
    assert [graph.replays > 1 for graph in made] == [True, True]


def test_a_step_that_reads_the_device_is_refused_with_its_line(made):
    def sampled(model, x):
        out = model(x)
        return F.cross_entropy(out, torch.multinomial(out.detach().softmax(1), 1)[:, 0])

    program = parallelized(net(), sampled, None, strategy=ap.Strategy(cuda_graphs=True), device="cpu")
    assert program.evaluate(*data(3)).isfinite()
    with pytest.raises(ap.PlanError, match=r"(?s)multinomial draws.*test_graphs.py.*cuda_graphs=False"):
        program.value_and_grad(*data(3))


def test_a_capture_that_fails_is_an_error_and_changes_nothing(made, monkeypatch):
    model = net()
    options = {"optimizer": adamw(model.parameters()), "strategy": ap.Strategy(cuda_graphs=True), "device": "cpu"}
    program, (x,) = parallelized(model, loss, None, **options), data(3)
    monkeypatch.setattr(fake_graphs.Graph, "__torch_dispatch__", lambda *_, **__: torch.ones(2).item())
    with pytest.raises(ap.PlanError, match="cannot record this step"):
        for _ in range(5):
            before = program.state_dict()
            program.step(x)
    torch.testing.assert_close(program.state_dict(), before, rtol=0, atol=0)


def test_off_cuda_it_can_be_planned_but_not_run():
    program = parallelized(net(), loss, None, strategy=ap.Strategy(cuda_graphs=True), device="cpu", inputs=data(3))
    assert program.estimate().step_seconds > 0
    with pytest.raises(ap.PlanError, match="needs a CUDA device"):
        program.evaluate(*data(3))
    with pytest.raises(ap.SpecError, match="decentralized"):
        ap.Strategy(cuda_graphs=True, sync=ap.Decentralized())


def test_a_list_of_optimizers_runs_between_graphs(made):
    batches, weights = data(4, 4, 4, 4, 4), []
    for captures in (True, False):
        model = net()
        optimizers = [optim.Adafactor(model[0].parameters()), adamw(model[2:].parameters())]
        options = {"optimizer": optimizers, "strategy": ap.Strategy(cuda_graphs=captures), "clip_norm": 0.1}
        program = parallelized(model, loss, ap.Mesh(dp=2), device="cpu", **options)
        weights.append(([(program.step(x), program.grad_norm) for x in batches], program.state_dict()))
    assert len(made) == 3  # Each of the two ranks' updates ends one.
    torch.testing.assert_close(*weights, **CLOSE)
