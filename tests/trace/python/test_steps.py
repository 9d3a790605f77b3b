"""Scripts that change Python's state in and between steps give plain PyTorch's losses, and leave its state."""

import numpy as np
import pytest
import torch

import autopar as ap
from tests.support import EXACT, sgd
from tests.trace.python.test_guards import script, traced

START = """
import configparser, ctypes, functools, io, itertools, logging, os, queue, threading, types, weakref
import numpy as np, torch
torch.manual_seed(0)
m = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 1)).double()
log, cfg = {}, type("Config", (), {"k": 1})()
def prepare(x): pass
"""


def run(setup, body, between, parallel):
    """`body` may set the factor `k`. Returns each step's loss and log, and the weights."""
    lines = ["print('ran')", "k = 1", *body.split("; "), "return m(x).square().mean() * k"]
    names = script(START + setup + "\ndef loss(x):\n    " + "\n    ".join(lines))
    model, loss, seen = names["m"], names["loss"], []
    optimizer = sgd(model.parameters())
    program = ap.parallelize(loss, None, model, optimizer=optimizer) if parallel else None
    for names["i"] in range(4):
        names["prepare"](x := torch.arange(12.0).double().view(4, 3).sin())
        if program:
            value = program.step(x)
        else:
            optimizer.zero_grad()
            (value := loss(x)).backward()
            optimizer.step()
        seen.append((pytest.approx(value.item()), repr(names["log"])))
        exec(between, names)
    return seen, (program or model).state_dict()


AT_1 = "if i == 1: "
CASES = {
    # A store that changes nothing in the traced call.
    "update": ("log['a'] = 1", "log.update(a=1)", "log['a'] = 2", 2),
    "update beside": ("log['i'] = -1", "log.update(a=1)", "log['i'] = i\nif i == 2: log['a'] = 2", 3),
    "computed key": ("log['a0'] = 1", "log[f'a{0}'] = 1", "log['a0'] = 2", 2),
    "setattr": ("cfg.a, log = 1, vars(cfg)", "setattr(cfg, 'a', 1)", "cfg.a = 2", 2),
    "setattr beside": ("cfg.a = cfg.i = 1", "setattr(cfg, 'a', 1)", "cfg.i = i", 1),
    "after a branch": ("log['a'] = 1", "log['a'] = 1 if len(x) else 0", "log['a'] = 2", 2),
    "into a list": ("log = [1]", "log[0] = 1 if len(x) else 0", "log[0] = 2", 2),
    "deleted again": ("", "log['a'] = 1; del log['a']", "log['a'] = 2", 2),
    "on a weight": ("", "m[0].bias.a = 1", "log[i], m[0].bias.a = m[0].bias.a, 2", 1),
    # Logs.
    "setdefault": ("", "log.setdefault('a', []).append(m(x).detach().sum())", "", 2),
    "get and add": ("", "log['a'] = log.get('a', 0) + 1", "", 2),
    "order": ("", "log.update(a=m(x).detach().sum(), b=1)", "", 1),
    "in": ("", "k = 1 + ('a' in log)", "log[i] = 1\nif i == 1: log['a'] = 0", 2),
    "in a list": ("s = [0, 0]", "k = 1 + (1 in s)", AT_1 + "s[0] = 1", 2),
    "logger": ("s = logging.getLogger('a')", "s.debug('a')", "s.info('b')", 1),
    "lock": ("s, log['a'] = threading.Lock(), 0", "with s: log['a'] += 1", "", 1),
    # A batch tensor's attributes.
    "attribute": ("def prepare(x): x.k, x.i = 2 + i // 2, i", "k = getattr(x, 'k', 1)", "", 2),
    "late attribute": ("def prepare(x):\n    if i > 1: x.k = 2", "k = getattr(x, 'k', 1)", "", 2),
    "tensor attribute": ("def prepare(x): x.k = torch.tensor(i)", "k = x.k", "", 4),
    # State that no line of the user's holds.
    "event": ("s = threading.Event()", "k = 1 + s.is_set()", AT_1 + "s.set()", 2),
    "ctypes": ("s = ctypes.c_double(1)", "k = s.value", AT_1 + "s.value = 2", 2),
    "ini": ("s = configparser.ConfigParser({'k': 1})", "k = s.getint('DEFAULT', 'k')", "s['DEFAULT']['k'] = '2'", 2),
    "bit generator": ("s = np.random.PCG64(0)", "k = np.random.Generator(s).random()", "", 4),
    "stream": ("s = io.StringIO('1234')", "k = int(s.read(1))", "", 4),
    "queue": ("s = queue.SimpleQueue()\ns.put(1)", "k = s.get()", "s.put(i + 2)", 4),
    "bound next": ("s = itertools.count(1).__next__", "k = s()", "", 4),
    "view": ("log['k'], s = 1, types.MappingProxyType(log)", "k = s['k']", AT_1 + "log['k'] = 2", 2),
    "weak reference": ("s = weakref.ref(cfg)", "k = s().k", AT_1 + "cfg.k = 2", 2),
    "weak proxy": ("s = weakref.proxy(cfg)", "k = s.k", AT_1 + "cfg.k = 2", 2),
    "cached object": ("s = functools.lru_cache(lambda: type(cfg)())\ns()", "k = s().k", AT_1 + "s().k = 2", 2),
    "cleared cache": ("s = functools.cache(lambda: cfg.k)\ns()", "k = s()", AT_1 + "cfg.k = 2; s.cache_clear()", 2),
    "globals": ("s = 1", "k = globals()['s']", AT_1 + "s = 2", 2),
    "file": ("", "k = 1 + os.path.exists('flag')", AT_1 + "open('flag', 'w').close()\nif i == 3: os.remove('flag')", 2),
    # Weights that the step freezes or unfreezes.
    "freezing": ("", "if cfg.k == 2: m[0].requires_grad_(False)", "cfg.k = 2 - i", 4),
    "unfreezing": ("m[0].requires_grad_(False)", "if cfg.k == 2: m[0].requires_grad_()", "cfg.k = 2 - i", 4),
}


@pytest.mark.parametrize(("setup", "body", "between", "traces"), CASES.values(), ids=CASES)
def test_as_plain_pytorch(setup, body, between, traces, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected, weights = run(setup, body, between, parallel=False)
    capsys.readouterr()
    found, found_weights = run(setup, body, between, parallel=True)
    assert [(value.expected, log) for value, log in found] == expected
    torch.testing.assert_close(found_weights, weights, **EXACT)
    assert capsys.readouterr().out.count("ran") <= traces + ("setdefault" in body)


def test_verify_sees_a_batch_tensors_attribute():
    model, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    x.k = 2
    assert ap.parallelize(lambda x: model(x).mean() * x.k, None, model).verify(x)


def test_an_extensions_object_that_cannot_be_read_compiles_each_call():
    class Sealed(np.random.PCG64):
        def __reduce__(self):
            raise TypeError

    source = Sealed()
    assert "only compiled code can see" in traced(lambda: source.random_raw()).changed()


def test_what_a_module_hashes_is_not_read_by_listing_the_parameters():
    class Counter(torch.nn.Module):
        count = 0

        def __hash__(self):
            return hash((id(self), self.count))

    model = torch.nn.ModuleList([torch.nn.Linear(3, 2), Counter()])
    program = ap.parallelize(lambda: sum(each.sum() for each in model.parameters()), None, model)
    for model[1].count in range(3):
        program.evaluate()
    assert program.compiles <= 2
