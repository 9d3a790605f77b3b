"""Traced tensors are reported, and taken out of the user's objects."""

import functools
import types

import pytest
import torch
from torch import nn

from autopar.trace.python import MISSING, Watcher, take_back

H = torch.ones(2)


def watched(fn):
    with Watcher(fn, is_traced=lambda tensor: tensor is H) as watcher:
        fn(H)
    return watcher


def summary(watcher):
    return [(write.path, write.was_read, write.is_buffer) for write in watcher.tensor_writes]


def test_pure_store_is_undone_and_the_counter_beside_it_is_not():
    class Net(nn.Module):
        calls = 0

        def forward(self, h):
            self.calls += 1
            self.last = h

    net = Net()
    watcher = watched(net)
    assert summary(watcher) == [("last", False, False)]
    assert watcher.tensor_writes[0].old is MISSING and watcher.tensor_writes[0].new is H
    assert not hasattr(net, "last") and net.calls == 1
    assert watcher.guards().changed() is None


def test_buffers():
    class Net(nn.Module):
        def forward(self, h):
            self.mean = h if self.mean.ndim else None
            self.register_buffer("table", h, persistent=False)

    net, mean = Net(), torch.zeros(2)
    net.register_buffer("mean", mean)
    watcher = watched(net)
    assert summary(watcher) == [("mean", True, True), ("table", False, True)]
    assert watcher.tensor_writes[0].old is mean and net.mean is mean
    take_back(watcher)
    assert not hasattr(net, "table") and not net._non_persistent_buffers_set
    assert watcher.guards().changed() is None


def test_hooks_containers_and_cells():
    model, outputs, by_name, last = nn.Identity(), [0], {}, None
    state = types.SimpleNamespace(pair=(1, 2))
    model.register_forward_hook(lambda module, args, out: outputs.append(out))

    def loss(h):
        nonlocal last
        last = model(h)
        by_name[type(model).__name__] = h
        state.pair = (0, {"h": h})

    watcher = watched(loss)
    paths = ["by_name.Identity", "last", "outputs.1", "state.pair.1.h"]
    assert sorted(summary(watcher)) == [(path, False, False) for path in paths]
    assert (outputs, by_name, last, state.pair) == ([0], {}, None, (1, 2))
    assert watcher.guards().changed() is None


def test_global():
    names = {}
    exec("def loss(h):\n    global last\n    last = h", names)
    assert summary(watched(names["loss"])) == [("last", False, False)]
    assert "last" not in names


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.size, self.step = None, 0, 0

    def forward(self, h):
        step = self.step + 1
        self.step = step
        if self.size < len(h):
            self.size = max(self.size, len(h))
            self.table = h
        return self.table


def test_a_cache_is_gated_by_its_size():
    net = Cached()
    watcher = watched(net)
    (write,) = watcher.tensor_writes
    assert watcher.writes.is_gated(write) and not write.was_read and net.table is None


def test_lru_cache_keeps_no_traced_tensor():
    table, other = functools.lru_cache(lambda n: H), functools.lru_cache(lambda n: n)
    watched(lambda h: (table(1), other(1)))
    assert (table.cache_info().currsize, other.cache_info().currsize) == (0, 1)


def test_failed_trace_leaves_the_model_as_it_was():
    net = Cached()
    net.log = []

    def loss(h):
        net.eval()(h)
        net.log.append(1)
        net.extra = nn.ReLU()
        raise ValueError

    with pytest.raises(ValueError):
        watched(loss)
    assert (net.training, net.table, net.size, net.step, net.log) == (True, None, 0, 0, [])
    assert not hasattr(net, "extra")
