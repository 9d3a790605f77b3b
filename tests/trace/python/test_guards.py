"""Guards fire on what the traced code read, and on nothing else."""

import collections
import copy
import dataclasses
import enum
import itertools
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

from autopar.trace.python import Watcher

X = torch.ones(2, 2)


def traced(fn, *args):
    with Watcher(fn) as watcher:
        fn(*args)
    return watcher.guards()


def script(source, **names):
    """The globals of a user's script."""
    names["__name__"] = "__main__"
    exec(compile(source, "train.py", "exec"), names)
    return names


@dataclasses.dataclass
class Config:
    scale: float = 1.0
    step: int = 0

    @property
    def doubled(self):
        return 2 * self.scale


class Slotted:
    __slots__ = ("scale", "step")

    def __init__(self):
        self.scale, self.step = 1.0, 0


class Forwarding:
    def __init__(self):
        self.inner = Config()

    def __getattr__(self, name):
        return getattr(self.inner, name)


class AttrDict(dict):
    __getattr__ = dict.get


class Mode(enum.Enum):
    SUM = 0
    MEAN = 1


def check(state, body, quiet, loud):
    """Trace `body`; the statement `quiet` must leave its guards valid, and `loud` must not."""
    source = "def helper(c): return c.scale\ndef get(): return s\ndef loss():\n    " + body.replace("\n", "\n    ")
    names = script(source, s=state, copy=copy, dataclasses=dataclasses, np=np, Config=Config)
    guards = traced(names["loss"])
    assert guards.changed() is None
    exec(quiet, names)
    assert guards.changed() is None
    exec(loud, names)
    assert guards.changed() is not None


@pytest.mark.parametrize("make", [Config, Slotted, lambda: types.SimpleNamespace(scale=1.0, step=0)])
@pytest.mark.parametrize(
    "body",
    [
        "return s.scale",
        "c = s\nreturn c.scale",
        "return helper(s)",
        "return get().scale",
        "return (s if s else None).scale",
        "return (s\n.scale)",
        "return [c.scale for c in [s]]",
        "return {'c': s}['c'].scale",
        "return getattr(s, 'scale', 0)",
        "name = 'sca' + str('le')\nreturn getattr(s, name)",
        "return getattr(s, f'sca{str(\"le\")}')",
        "if s.scale > 5:\n    print(s.step)",
        "s.step += 1\nreturn s.scale",
        "s.step = s.step + 1\nreturn s.scale",
        "s.step = 3\nreturn s.scale * s.step",
        "return Config().step + s.scale",
    ],
)
def test_attribute(make, body):
    check(make(), body, "s.step += 1; s.scale = float('1')", "s.scale = 2.0")


@pytest.mark.parametrize(
    "body",
    [
        "return s.doubled",
        "return vars(s)['scale']",
        "return s.__dict__['scale']",
        "return getattr(s, 'SCALE'.lower())",
        "return [getattr(s, name) for name in ['scale']]",
        "return dataclasses.asdict(s)",
        "return dataclasses.replace(s, step=1).scale",
        "return copy.copy(s).scale",
        "return copy.deepcopy(s).scale",
        "return s == Config()",
        "if s.step: s.scale = 5.0\nreturn s.scale",
        "s.scale = float(\n  helper(s))",
    ],
)
def test_attribute_read_indirectly(body):
    check(Config(), body, "", "s.scale = 2.0")


@pytest.mark.parametrize(
    ("state", "body", "quiet", "loud"),
    [
        ({"a": 1, "n": 0}, "return s['a']", "s['n'] = 5", "s['a'] = 1.0"),
        ({"a": 1, "n": 0}, "s['n'] += 1\nreturn s['a']", "s['n'] = 5", "s['a'] = True"),
        ({"a": 1, "n": 0}, "s[str('n')] += 1\nreturn s['a']", "s['n'] = 5", "del s['a']"),
        ({"a": 1}, "k = 'a'\nreturn s[k]", "s['n'] = 5", "s['a'] = 2"),
        ({"a": 1}, "return s.get('b', 0)", "s['a'] = 5", "s['b'] = 2"),
        ({"a": 1}, "return dict(**s)", "s = {'a': 1}", "s['b'] = 2"),
        ({"a": 1, "b": 1}, "return list(s.items())", "", "s['a'] = s.pop('a')"),
        ({"a": [1, [2]]}, "return str(s)", "s['a'][1] = [2]", "s['a'][1].append(3)"),
        ({"log": [], "a": 1}, "s['log'].append(1)\nreturn s['a']", "s['log'].append(7)", "s['a'] = 2"),
        ({"log": []}, "if s['log'] is not None:\n    s['log'].append(1)", "s['log'].append(2)", "s['log'] = None"),
        ([1, 2], "return s[0]", "s[1] = 3", "s.clear()"),
        ([1, 2], "return s[-1]", "", "s.append(3)"),
        ([1, 2], "return len(s)", "s[0] = 5", "s.append(3)"),
        ([Config()], "return sum(c.scale for c in s)", "s[0].step = 1", "s[0].scale = 2.0"),
        ([Config()], "return s[len(s) - 1].scale", "s[0].step = 1", "s[0].scale = 2.0"),
        ((1, [2]), "a, b = s", "s = (1, [2])", "s[1][0] = 3"),
        ({1, 2}, "return 1 in s", "s = {2, 1}", "s.remove(1)"),
        (collections.deque([1]), "return sum(s)", "", "s.append(1)"),
        (AttrDict(a=1, n=0), "return s.a", "s['n'] = 1", "s['a'] = 2"),
        (float("nan"), "return s", "s = float('nan')", "s = 0.0"),
        (0.0, "return s", "s = float('0')", "s = -0.0"),
        (Mode.SUM, "return s.value", "", "s = type(s).MEAN"),
        (np.float32(1), "return s", "s = np.float32(1)", "s = np.float64(1)"),
        (np.ones(3), "return s.sum()", "s = np.ones(3)", "s[0] = 2"),
        (np.ones(3), "return s[1]", "", "s[1] = 2"),
        (Config(), "return s.scale", "s = Config()", "s.scale = 2.0"),
        (Config(), "return hasattr(s, 'extra')", "s.other = 1", "s.extra = 1"),
        (Config(), "return getattr(get(), 'extra', 0)", "s.other = 1", "s.extra = 1"),
        (Config(), "return helper(s)", "get = None", "helper = lambda c: 0"),
        (Config(), "return getattr(s, f'extra{1}', 0)", "s.step = 1", "s.extra1 = 1"),
        (Config(), "return s.__dict__.get('scale')", "s.step = 1", "s.scale = 2.0"),
        (Forwarding(), "return s.scale", "s.inner.step = 1", "s.inner.scale = 2.0"),
        (X, "return s.sum()", "", "s = s.clone()"),
    ],
)
def test_value(state, body, quiet, loud):
    check(state, body, quiet, loud)


def test_closure_read_by_a_nested_function():
    scale, calls = 1.0, 0

    def loss():
        nonlocal calls
        calls += 1
        return (lambda: scale)()

    guards = traced(loss)
    assert (guards.changed(), calls) == (None, 1)
    scale = 2.0
    assert guards.changed() == "scale changed from 1.0 to 2.0"


@pytest.mark.parametrize(
    "body",
    ["settings.SCALE", "settings.scale()", "import settings as s\n    s.SCALE", "from settings import SCALE"],
)
def test_another_file(body, monkeypatch):
    settings = types.ModuleType("settings")
    exec("SCALE = 1.0\nSTEP = 0\ndef scale(): return SCALE", vars(settings))
    monkeypatch.setitem(sys.modules, "settings", settings)
    guards = traced(script(f"import settings\ndef loss():\n    {body}")["loss"])
    settings.STEP = 1
    assert guards.changed() is None
    settings.SCALE = 2.0
    assert guards.changed() == "settings.SCALE changed from 1.0 to 2.0"


@pytest.mark.parametrize("read", ["self.scale", "Net.scale", "type(self).scale", "self.__class__.scale"])
def test_class_attribute(read):
    names = script(f"class Net(nn.Module):\n    scale = 1.0\n    def forward(self): return {read}", nn=nn)
    guards = traced(names["Net"]())
    assert guards.changed() is None
    names["Net"].scale = 2.0
    assert guards.changed() == "Net.scale changed from 1.0 to 2.0"


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ("model.eval()", "model.1.training changed from True to False"),
        ("model[1].p = 0.1", "model.1.p changed from 0.5 to 0.1"),
        ("model[0] = nn.Linear(2, 2)", "model.0 was replaced"),
        ("model[0].bias = nn.Parameter(model[0].bias)", "model.0.bias was replaced"),
        ("model.append(nn.ReLU())", "model.2 was added"),
        ("del model[1]", "model."),
        ("model[0].forward = abs", "model.0.forward was added"),
        ("model[0].register_forward_hook(print)", "model.0._forward_hooks"),
        ("hook.remove()", "model._forward_pre_hooks"),
        ("model = nn.ReLU()", "model was replaced"),
    ],
)
def test_module(change, text):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    hook = model.register_forward_pre_hook(lambda module, args: None)
    names = script("def loss(x): return model(x)", model=model, nn=nn, hook=hook)
    guards = traced(names["loss"], X)
    assert guards.changed() is None
    exec(change, names)
    assert text in guards.changed()


def test_counter_that_is_read_compiles_again():
    state = Config()

    def loss():
        state.step += 1
        return min(1, state.step / 10)

    assert traced(loss).changed() == "state.step changed from 0 to 1"


def test_set_and_restore_settles():
    model = nn.Dropout()

    def loss():
        model.eval()
        model(X)
        model.train()

    assert traced(loss).changed() is None


def test_scratch_attribute_survives_a_second_trace():
    class Net(nn.Module):
        def forward(self, x):
            self.rows = x.size(0)
            return x.view(self.rows, -1)

    net = Net()
    all_guards = [traced(net, x) for x in (X, X, X[:1])]
    assert [guards.changed() for guards in all_guards] == [None] * 3


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("random.random()", "Python's random"),
        ("random.choice([1, 2])", "Python's random"),
        ("np.random.rand()", "numpy's global generator"),
        ("own.random()", "own"),
        ("rng.normal()", "rng"),
    ],
)
def test_random_draw(body, name):
    names = script(f"def loss():\n    {body}", random=random, np=np, own=random.Random(0), rng=np.random.default_rng(0))
    with Watcher(names["loss"]) as watcher:
        names["loss"]()
    assert watcher.drew_random == f"{name} at train.py:2"
    assert name in watcher.guards().changed()


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("time.time()", "clock"),
        ("now()", "clock"),
        ("import datetime; datetime.datetime.now()", "clock"),
        ("next(counter)", "iterator counter"),
        ("next(stream)", "iterator stream"),
    ],
)
def test_clock_and_iterators(body, text):
    body = body.replace("; ", "\n    ")
    names = script(f"def loss():\n    {body}", time=time, now=time.monotonic, counter=itertools.count())
    names["stream"] = (n for n in range(9))
    assert text in traced(names["loss"]).changed()


def test_logging_and_own_iterators_are_not_state():
    source = """
import logging, random, sys, warnings
log, out = logging.getLogger("train"), sys.stderr
def loss():
    log.debug("step")
    print(end="", file=out)
    numbers = iter([1, 2])
    return next(numbers) + random.Random(0).random()
"""
    assert traced(script(source)["loss"]).changed() is None
