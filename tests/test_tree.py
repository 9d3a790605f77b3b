"""Each kind of container as a batch: nothing of the first batch may stay in the graph."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque

import numpy as np
import pytest
import torch

import autopar as ap
from autopar.tree import Tree
from tests.support import EXACT, Tensors, parallelized, randn


@dataclasses.dataclass
class Masked:
    x: torch.Tensor
    never_set: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.mask, self.total = self.x > 0, float(self.x.sum())


class Dotted(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class Scaled(list):
    def __init__(self, x):
        super().__init__([x])
        self._scale = float(x.sum())


class Pair(tuple):
    def __new__(cls, x):
        return super().__new__(cls, (x, x + 1))


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Ring:
    def __init__(self, x):
        self.x, self.next = x, self


class Encoded(UserDict):
    def __init__(self, x):
        super().__init__(x=x)
        self._encodings = [object()]


class Settings:
    def __init__(self, scale):
        self.scale = scale


def oldest_after_append(batch):
    batch = batch.copy()
    batch.append(batch[0] * 2)
    return batch[0]


def compiled(read):
    model = Tensors(w=randn(3))
    weight = copy.deepcopy(model.w)
    return weight, parallelized(model, lambda model, batch: (read(batch) @ model.w).sum(), ap.Mesh(dp=1))


@pytest.mark.parametrize(
    ("make", "read", "traces"),
    [
        (Masked, lambda batch: batch.x * batch.mask * batch.total, 2),
        (Dotted, lambda batch: batch.x + batch["x"], 1),
        (Scaled, lambda batch: batch[0] * batch._scale, 2),
        (Pair, lambda batch: batch[1], 1),
        (Slotted, lambda batch: batch.x, 1),
        (Ring, lambda batch: batch.next.x, 2),
        (Encoded, lambda batch: batch["x"], 1),
        (lambda x: deque([x], maxlen=1), oldest_after_append, 1),
    ],
)
def test_each_batch_is_read_anew(make, read, traces):
    weight, program = compiled(read)
    for batch in (make(randn(2, 3)), make(randn(2, 3))):
        torch.testing.assert_close(program.evaluate(batch), (read(batch) @ weight).sum(), **EXACT)
    assert program._engine.compiler.compiles == traces


@pytest.mark.parametrize("make", [Encoded, lambda x: OrderedDict(x=x)])
def test_a_private_object_counts_once_it_is_read(make):
    def read(batch):
        return batch["x"] * batch._settings.scale if hasattr(batch, "_settings") else batch["x"]

    (weight, program), first, other = compiled(read), Settings(2), Settings(3)
    for settings, scale, traces in [(None, 1, 1), (first, 2, 2), (first, 2, 2), (other, 3, 3), (other, 4, 4)]:
        batch = make(randn(2, 3))
        if settings:
            batch._settings, settings.scale = settings, scale
        torch.testing.assert_close(program.evaluate(batch), (read(batch) @ weight).sum(), **EXACT)
        assert program._engine.compiler.compiles == traces


def test_two_tensors_cannot_share_a_name():
    with pytest.raises(ap.SpecError, match=r'called "batch\.0\.a\.b"'):
        compiled(lambda batch: batch["a.b"])[1].evaluate({"a.b": randn(2, 3), "a": {"b": randn(2, 3)}})


def test_results_in_objects():
    program, x = compiled(lambda x: x)[1], randn(2, 3)
    torch.testing.assert_close(program.function(lambda x: Slotted(x + 1))(x).x, x + 1)
    with pytest.raises(ap.TraceError, match="links back"):
        program.function(Ring)(x)


def test_what_changes_a_value_changes_its_signature():
    data, array = bytearray(1), np.array([[0], None], dtype=object)
    values = [data, array, np.ma.array([1], fill_value=1), defaultdict(int)]
    before = [Tree(value).signature for value in values]
    data[0], array[0][0], values[2][0], values[3].default_factory = 1, 1, np.ma.masked, list
    assert all(Tree(value).signature != old for value, old in zip(values, before))
