"""What a callable reaches, and under which names."""

import functools
import time

import torch
from torch import nn

from autopar.trace.python import Watcher, reach

TEACHER = nn.Linear(1, 1)


def distil(x):
    return TEACHER(x)


def paths(fn):
    return [path for path, _ in reach(fn).modules]


def test_closure_globals_helpers_and_defaults():
    nets, scale, shift = [nn.Sequential(nn.Linear(1, 1))], torch.ones(1), torch.ones(1)

    @torch.no_grad()
    def loss(x, offset=shift):
        return distil(nets[0](x)) * scale + offset

    found = reach(loss)
    assert sorted(paths(loss)) == ["TEACHER", "nets.0"]
    tensors = [scale, shift, nets[0][0].bias, TEACHER.weight, torch.ones(1)]
    assert [found.name_of(tensor) for tensor in tensors] == ["scale", "offset", "nets.0.0.bias", "TEACHER.weight", None]


def test_kinds_of_callable():
    class Trainer:
        def __init__(self):
            self.model = nn.Linear(1, 1)

        def __call__(self, x):
            return self.model(x)

    trainer = Trainer()
    assert paths(trainer) == paths(trainer.__call__) == ["self.model"]
    assert paths(trainer.model) == [""]
    assert reach(trainer.model).name_of(trainer.model.bias) == "bias"
    assert paths(functools.partial(lambda net, x: net(x), trainer.model)) == ["net"]
    assert paths(functools.lru_cache(distil)) == ["TEACHER"]


def test_no_user_code_runs():
    calls = []

    class Spy:
        def __getattribute__(self, name):
            calls.append(name)

        def __eq__(self, other):
            calls.append("==")

    class SpyList(list):
        def __iter__(self):
            calls.append("iter")

    held = [Spy(), SpyList([1])]

    def loss():
        return [*held]

    with Watcher(loss) as watcher:
        loss()
    held[0] = Spy()
    assert watcher.guards().changed() == "held.0 was replaced"
    assert not calls


def test_large_data_is_not_walked_but_what_is_read_from_it_is_guarded():
    numbers = list(range(1_000_000))
    samples = [[{"ids": [0] * 100} for _ in range(100)] for _ in range(500)]

    def loss():
        return samples[499][99]["ids"][0] if samples[0] is not None else numbers

    start = time.process_time()
    with Watcher(loss) as watcher:
        loss()
    assert time.process_time() - start < 2
    samples[499][99]["ids"][0] = 1
    assert watcher.guards().changed() == "samples.499.99.ids.0 changed from 0 to 1"
