"""Bad input gets the right error, in the user's names and with a fix, and leaves the model as it was."""

import copy
import warnings

import pytest
import torch
from torch import nn

import autopar as ap

TP = ap.Mesh(tp=2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4)

    def forward(self, x):
        self.hidden = self.norm(self.up(x))
        return self.down(self.hidden)


def run(model, loss=None, startup=None, **options):
    options.setdefault("optimizer", torch.optim.SGD(model.parameters(), 0.1))
    wrapped = loss or (lambda model, x: model(x).sum())
    ap.parallelize(lambda x: wrapped(model, x), startup, model, **options).step(torch.ones(4, 4))


def marked_twice(model):
    ap.shard_tensor(model.up.weight, TP, ("tp", None))
    run(model, specs={"up.*ght": (None, "tp")})


def marked_on_another_mesh(model):
    ap.shard_tensor(model.up.weight, TP, ("tp", None))
    run(model, mesh=ap.Mesh(tp=4))


def branch(model, x):
    y = model(x)
    return y.sum() if y.sum() > 0 else y.mean()


def spec(value, name="up.weight"):
    return lambda model: run(model, mesh=TP, specs={name: value})


CASES = {
    "unknown axis": (spec(("model", None)), ap.SpecError, ['"up.weight"', '"model"', "tp=2", '("tp", None)']),
    "repeated axis": (spec(("tp", "tp")), ap.SpecError, ['"up.weight"', "twice"]),
    "wrong length": (spec(("tp",), "*p.weight"), ap.SpecError, ['"up.weight"', '"*p.weight"', "[6, 4]"]),
    "spec is a string": (spec("tp"), ap.SpecError, ["not a tuple"]),
    "spec holds a number": (spec((0, None)), ap.SpecError, ["holds 0"]),
    "no match": (spec(("tp", None), "*.upp.weight"), ap.SpecError, ['"*.upp.weight"', 'try   "up.weight"']),
    "bad mark": (lambda m: ap.shard_tensor(m.up.weight, TP, ("dp", None)), ap.SpecError, ["test_errors.py:"]),
    "contradiction": (marked_twice, ap.SpecError, ['"up.weight"', "test_errors.py:", '"up.*ght"']),
    "two meshes": (marked_on_another_mesh, ap.SpecError, ["tp=2", "tp=4"]),
    "loss is no scalar": (lambda m: run(m, lambda m, x: m(x)), ap.TraceError, ["[4, 4]", ".mean()"]),
    "loss is a number": (lambda m: run(m, lambda m, x: 1.0), ap.TraceError, ["float"]),
    "loss is missing": (lambda m: run(m, lambda m, x: {"logits": m(x)}), ap.TraceError, ["logits"]),
    "loss is detached": (lambda m: run(m, lambda m, x: m(x).sum().detach()), ap.TraceError, ["any trained"]),
    "branch on data": (lambda m: run(m, branch), ap.TraceError, ["test_errors.py:", "torch.where"]),
    "item": (lambda m: run(m, lambda m, x: m(x).sum() / m(x).sum().item()), ap.TraceError, ["test_errors.py:"]),
    "mask": (lambda m: run(m, lambda m, x: m(x)[m(x) > 0].sum()), ap.TraceError, ["shape", "mask"]),
    "shapes": (lambda m: run(m, lambda m, x: (m(x) @ x[:3]).sum()), ap.TraceError, ["test_errors.py:", "eagerly"]),
    "backend": (lambda m: run(m, backend="mpi"), ap.LaunchError, ['"mpi"', '"local", "gloo", "nccl", "shm"']),
    "not launched": (lambda m: run(m, mesh=ap.Mesh(dp=2), backend="gloo"), ap.LaunchError, ["autopar run -n 2"]),
    "pipeline": (lambda m: run(m, mesh=ap.Mesh(pp=9)), ap.PlanError, ["pp=9", "only"]),
    "spec on pp": (lambda m: run(m, mesh=ap.Mesh(pp=2), specs={"*weight": ("pp", None)}), ap.SpecError, ["ap.stage"]),
    "microbatches": (lambda m: ap.Strategy(microbatches=0), ap.SpecError, ["microbatches is 0"]),
    "schedule": (lambda m: ap.Strategy(schedule="1F1B"), ap.SpecError, ['"1f1b"', '"zero_bubble"']),
    "pin": (lambda m: ap.stage(m, -1), ap.SpecError, ["from 0 up"]),
    "pinned tensor": (lambda m: ap.stage(torch.ones(1), 0), ap.SpecError, ["a module"]),
    "device": (lambda m: run(m, device="abacus"), ap.LaunchError, ["abacus"]),
    "no optimizer": (lambda m: run(m, optimizer=None), ap.PlanError, ["value_and_grad"]),
    "closure": (lambda m: run(m, optimizer=torch.optim.LBFGS(m.parameters())), ap.PlanError, ["closure"]),
    "other optimizer": (lambda m: run(m, optimizer=torch.optim.SGD(Net().parameters())), ap.SpecError, ["params"]),
    "startup kind": (lambda m: run(m, startup=3), ap.SpecError, ["int"]),
    "startup shape": (
        lambda m: run(m, startup={"up.bias": torch.zeros(6), "down.bias": torch.zeros(5)}),
        ap.CheckpointError,
        ['"down.bias"', "[5]", "[4]"],
    ),
    "not compiled": (lambda m: ap.parallelize(m, None, m).explain(), ap.PlanError, ["compile"]),
    "same name": (lambda m: ap.parallelize(m, None, [m.up, m.down]), ap.SpecError, ['"weight"']),
}


@pytest.mark.parametrize(("attempt", "error", "words"), CASES.values(), ids=CASES)
def test_bad_input(attempt, error, words):
    model = Net()
    before, attributes = copy.deepcopy(model.state_dict()), set(vars(model))
    with pytest.raises(error) as caught:
        attempt(model)
    assert all(word in str(caught.value) for word in [*words, "\n  try "]), str(caught.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert set(vars(model)) == attributes
    model(torch.ones(4, 4)).sum().backward()


def test_a_mesh_must_have_the_launched_size(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ap.LaunchError, match="4 ranks, but 2 processes"):
        run(Net(), mesh=ap.Mesh(dp=4))


def test_an_axis_that_nothing_uses_warns():
    with pytest.warns(ap.AutoparWarning, match='axis "tp"'):
        run(Net(), mesh=ap.Mesh(dp=2, tp=2))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(Net(), mesh=ap.Mesh(dp=2, tp=1))


def test_an_option_that_does_not_exist_is_not_ignored():
    with pytest.raises(TypeError):
        ap.Strategy(no_such_option=1)
