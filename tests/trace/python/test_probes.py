"""Guards on what is in no table of the user's: packages, arrays, classes, files, the environment and torch's flags."""

import array
import contextvars
import dis
import functools
import gc
import operator
import os
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar as ap
from autopar.trace.python import instructions
from tests.trace.python.test_guards import Config, X, check, script, traced


def package(source):
    module = types.ModuleType("package")
    module.__file__ = "/somewhere/site-packages/package.py"
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def tagged():
    tensor = torch.ones(2)
    tensor.scale = 1
    return tensor


def local():
    values = threading.local()
    values.scale = 1
    return values


CLOSURE = """
def make(k):
    def put(v):
        nonlocal k
        k = v
    return lambda: k, put
f, put = make(1)
"""


@pytest.mark.parametrize(
    ("make", "body", "quiet", "loud"),
    [
        (lambda: package("G = [1]\nH = []\ndef f(): return sum(G)"), "s.f()", "s.H.append(1)", "s.G.append(2)"),
        (lambda: package("G = {}\ndef f(): return len(G)"), "s.f()", "", "s.G[1] = 2"),
        (lambda: package(CLOSURE), "s.f()", "s.put(1)", "s.put(2)"),
        (lambda: package("def f(k=1): return k"), "s.f()", "", "s.f.__defaults__ = (2,)"),
        (lambda: functools.partial(dict, a=1), "s()", "s.keywords['a'] = 1", "s.keywords['b'] = 1"),
        (lambda: functools.partial(sum, [1]), "s()", "", "s.args[0].append(1)"),
        (lambda: {"a": 1}.get, "s('a')", "", "s.__self__['a'] = 2"),
        (lambda: bytearray(2), "s[0]", "", "s[0] = 1"),
        (lambda: array.array("d", [1]), "sum(s)", "", "s[0] = 2"),
        (lambda: np.ones(100_000), "s.sum()", "s[5] = 1", "s[70_000] = 2"),
        (lambda: np.ones((9, 100_000)), "s[3]", "s[4] = 2", "s[3, 70_000] = 2"),
        (lambda: np.ones(100_000), "len(s) + s.shape[0]", "s[4] = 2", "s = np.ones(5)"),
        (lambda: [[0] * 30_000 for _ in range(3)], "sum(map(sum, s))", "", "s[2][-1] = 1"),
        (Config, "s.scale", "", "s.__class__ = type('Other', (Config,), {})"),
        (Config, "helper(s)", "", "helper.__code__ = (lambda c: 0).__code__"),
        (lambda: lambda *, k=1: k, "s()", "", "s.__kwdefaults__['k'] = 2"),
        (lambda: type("F", (), {"__call__": lambda self: 1})(), "s()", "", "type(s).__call__ = lambda self: 2"),
        (lambda: (operator.attrgetter("scale"), Config()), "s[0](s[1])", "", "s[1].scale = 2.0"),
        (Config, "match s:\n    case Config(scale=1.0): pass", "", "s.scale = 2.0"),
        (tagged, "s.scale", "s.other = 1", "s.scale = 2"),
        (lambda: [tagged()], "for t in s:\n    getattr(t, 'extra', 1)", "", "s[0].extra = 2"),
        (lambda: contextvars.ContextVar("v", default=1), "s.get()", "", "s.set(2)"),
        (local, "s.scale", "", "s.scale = 2"),
    ],
)
def test_a_change_is_seen(make, body, quiet, loud):
    check(make(), body, quiet, loud)


@pytest.mark.parametrize("read", ["os.getenv('GAIN')", "'GAIN' in os.environ", "dict(os.environ)"])
def test_environment(read, monkeypatch):
    guards = traced(script(f"def loss(): return {read}", os=os)["loss"])
    assert guards.changed() is None
    monkeypatch.setenv("GAIN", "secret")
    assert "environment" in guards.changed() and "secret" not in guards.changed()


@pytest.mark.parametrize("read", [lambda path: path.read_text(), lambda path: open(path).close()])
def test_file(read, tmp_path):
    (path := tmp_path / "gain").write_text("1")
    guards = traced(read, path)
    assert guards.changed() is None
    path.write_text("2")
    assert guards.changed() == f"the file {path} changed"


def test_torchs_flags_hooks_and_functions(monkeypatch):
    guards = traced(nn.ReLU(), X)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 2):
        assert "global forward_hooks" in guards.changed()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert "attention changed" in guards.changed()
    assert guards.changed() is None
    monkeypatch.setattr(F, "relu", F.gelu)
    assert guards.changed() == "torch.nn.functional.relu was replaced"


def test_a_value_from_another_thread_is_fetched_at_each_call():
    with ThreadPoolExecutor(1) as pool:
        assert "another thread" in traced(lambda: pool.submit(int).result()).changed()


def test_guards_keep_only_what_was_read():
    names = script("def loss(): return scale", scale=1, other=nn.ReLU())
    guards, other = traced(names["loss"]), weakref.ref(names.pop("other"))
    gc.collect()
    assert other() is None and guards.changed() is None


def test_every_opcode_is_known_and_another_is_refused(monkeypatch):
    internal = {"CACHE", "RESERVED", "INTERPRETER_EXIT", "ENTER_EXECUTOR", "EXIT_INIT_CHECK"}
    real = {name for name, code in dis.opmap.items() if code < 256 and not name.startswith("INSTRUMENTED")}
    assert real - internal <= instructions.KNOWN
    monkeypatch.setattr(instructions, "KNOWN", instructions.KNOWN - {"UNARY_INVERT"})
    with pytest.raises(ap.TraceError, match="UNARY_INVERT"):
        traced(lambda n: ~n, 1)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * 2)


def test_a_trace_leaves_other_threads_alone():
    def work():
        torch.manual_seed(7)
        q = torch.rand(1, 2, 3, 4, requires_grad=True)
        doubled = torch.utils.checkpoint.checkpoint(Doubled.apply, q, use_reentrant=False)
        return torch.autograd.grad(F.scaled_dot_product_attention(q, q, doubled).sum(), q)[0]

    model, found = nn.Linear(2, 2), []

    def loss(x):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(lambda: work().tolist()).result())
        return model(x).sum()

    ap.parallelize(loss, None, model).evaluate(X)
    assert found == [work().tolist()]
