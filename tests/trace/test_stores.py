"""After each step, what it has stored holds one device's value, or raises when it is used."""

import copy
import pickle
import threading
from collections import Counter, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import autopar as ap
from tests.support import EXACT, randn, sgd

Pair = namedtuple("Pair", "rows mean")


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def logging(model):
    log = SimpleNamespace(seen=0, left=9.5, rows=None, kinds=Counter(a=0), sizes=[], latest=deque(maxlen=2), outs=[])
    log.grads, log.cleared, log.slots = {}, [], [None, 0]
    model[0].register_forward_hook(lambda module, args, out: log.outs.append(out.detach()))
    model[2].register_full_backward_hook(lambda module, ins, outs: log.grads.update(out=outs[0]))
    model[0].weight.register_hook(lambda grad: log.grads.update(weight=grad))

    def loss(x):
        log.seen += len(x)
        log.left = log.left - 0.5
        log.rows = len(x)
        log.kinds["a"] += 1
        log.sizes.append([len(x)])
        y = model(x)
        log.latest.append(y.detach().max())
        log.cleared.clear()
        log.cleared.append(y.detach().min())
        log.slots[0] = y.detach().sum()
        log.slots[1] += 2
        log.pair = {"pair": Pair(len(x), y.detach().mean(0))}
        return y.square().mean()

    return loss, log


@pytest.mark.parametrize(
    ("mesh", "strategy"),
    [
        (ap.Mesh(dp=2, tp=2), ap.Strategy(zero=3)),
        (ap.Mesh(pp=2), ap.Strategy(microbatches=2)),
    ],
)
def test_logs_and_counters_follow_the_steps(mesh, strategy):
    plain, model = new_model(), new_model()
    (plain_loss, expected), (loss, log), plain_optimizer = logging(plain), logging(model), sgd(plain.parameters())
    options = {"mesh": mesh, "strategy": strategy, "specs": {"0.weight": ("tp", None)} if "tp" in mesh.names else None}
    program = ap.parallelize(loss, None, model, optimizer=sgd(model.parameters()), inputs=(randn(4, 4),), **options)
    assert program.verify(randn(4, 4)) and log.seen == 0 and not log.sizes
    for rows in (4, 4, 6, 4, 4):
        x = randn(rows, 4)
        plain_optimizer.zero_grad()
        plain_loss(x).backward()
        program.step(x)
        torch.testing.assert_close(vars(log), vars(expected), **EXACT)
        plain_optimizer.step()
    assert program._engine.compiler.compiles == 2


def test_a_new_log_gets_the_next_entries():
    model, state = new_model(), SimpleNamespace(log=[])

    def loss(x):
        state.log.append(len(x))
        return model(x).sum()

    program = ap.parallelize(loss, None, model, inputs=(randn(2, 4),))
    for _ in range(2):
        state.log = []
        program.value_and_grad(randn(2, 4))
        assert state.log == [2]


@pytest.mark.parametrize(
    "body", ["s.n *= 2", "s.n += 1\n    if s.n > 3: s.n = 0", "s.n += 1\n    s.n = 7", "s.n = 2\n    s.n += 1"]
)
def test_other_changes_of_a_number(body):
    found = []
    for is_plain in (True, False):
        names = {"s": SimpleNamespace(n=1), "model": new_model()}
        exec(f"def loss(x):\n    {body}\n    return model(x).sum()", names)
        run = names["loss"] if is_plain else ap.parallelize(names["loss"], None, names["model"]).evaluate
        found.append([(run(randn(2, 4)), names["s"].n)[1] for _ in range(4)])
    assert found[0] == found[1]


def test_a_delay_line():
    def make(model):
        line = deque(torch.ones(2, 5, 4, dtype=torch.float64), maxlen=2)

        def loss(x):
            value = model(x - line[0]).sum()
            line.append(x)
            return value

        return loss

    plain, program = make(new_model()), ap.parallelize(make(model := new_model()), None, model)
    for x in randn(4, 5, 4):
        torch.testing.assert_close(program.evaluate(x), plain(x).detach(), **EXACT)


def test_each_independent_microbatch_counts():
    model, state = new_model(), SimpleNamespace(calls=0, weighs=False)

    def loss(x):
        state.calls += 1
        return model(x).mean() * (state.calls if state.weighs else 1)

    program = ap.parallelize(loss, None, model, strategy=ap.Strategy(microbatches=2, independent_microbatches=True))
    program.evaluate(x := randn(4, 4))
    assert state.calls == 2
    state.weighs, plain = True, new_model()
    torch.testing.assert_close(program.evaluate(x), (plain(x[:2]).mean() * 3 + plain(x[2:]).mean() * 4) / 2, **EXACT)
    assert state.calls == 4


def test_training_does_not_read_a_stored_tensor_without_its_history():
    model = new_model()

    def generate(x):
        model.fake = model(x)
        return model.fake.sum()

    ap.parallelize(generate, None, model).value_and_grad(x := randn(2, 4))
    with pytest.raises(ap.TraceError, match=r"model\.fake, whose history"):
        ap.parallelize(lambda x: (model.fake * model(x)).sum(), None, model).value_and_grad(x)


def test_a_change_by_another_thread_is_neither_undone_nor_repeated():
    model, state, ask, done = new_model(), SimpleNamespace(loaded=0, scale=2), threading.Event(), threading.Event()

    def load():
        ask.wait()
        state.loaded += 1
        done.set()

    def loss(x):
        ask.set()
        done.wait()
        return model(x).sum() * state.scale

    with ThreadPoolExecutor(1) as pool:
        pool.submit(load)
        program = ap.parallelize(loss, None, model, inputs=(randn(2, 4),))
    assert state.loaded == 1
    state.loaded = 5
    program.value_and_grad(randn(2, 4))
    assert state.loaded == 5


def test_a_large_or_hidden_tensor_raises_on_use():
    model = new_model()

    def loss(x):
        model.out = model(x)
        total = model.out.sum()
        hidden.append(lambda: total)
        return total

    hidden = []
    ap.parallelize(loss, None, model).evaluate(randn(2000, 4))
    assert model.out.shape == (2000, 3) and "not kept" in repr(model.out)
    for tensor in (model.out, copy.deepcopy(model.out), pickle.loads(pickle.dumps(model.out)), hidden[0]()):
        for use in (torch.sum, float, lambda each: each.tolist(), lambda each: torch.cat([randn(1, 3), each])):
            with pytest.raises(ap.TraceError, match="not kept"):
                use(tensor)


@pytest.mark.parametrize("ask", [lambda x: x.is_contiguous(), lambda x: (x * 2).stride(0) > 1])
def test_python_sees_each_batchs_own_strides(ask):
    model, plain = new_model(), new_model()
    program = ap.parallelize(lambda x: model(x).sum() * (2 if ask(x) else 3), None, model, mesh=ap.Mesh(dp=2))
    for x in (randn(4, 4), randn(4, 4).T):
        torch.testing.assert_close(program.evaluate(x), plain(x).sum() * (2 if ask(x) else 3), **EXACT)
