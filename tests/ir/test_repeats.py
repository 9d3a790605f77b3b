"""A repeated op takes its result from the first such call, and must not differ from it in anything."""

import contextlib

import pytest
import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.instances import answer
from autopar.ir.recorder import Recorder
from autopar.ir.records import Origin, set_val
from autopar.ir.types import tensor_type
from autopar.layout import Mesh
from autopar.layout.sizes import Sizes
from autopar.rules.rule import REWRITES
from autopar.torch_private import FakeTensorMode
from autopar.torch_private.results import FakeResults

aten = torch.ops.aten

CALLS = {
    "product": lambda x: x @ x.t(),
    "strides of the operand": lambda x: (x.t() * 2, x.t().contiguous() * 2),
    "kinds of number": lambda x: (x.long() * 1, x.long() * 1.0, x.bool() * True, x.bool() * 1),
    "offsets": lambda x: (x[:, 1:3].t(), x[:, 2:4].t(), x[1]),
    "several views": lambda x: x.split(2, 1),
    "several results": lambda x: x.max(1),
    "another dtype": lambda x: x.view(torch.int32),
    "no view of a view": lambda x: aten._unsafe_view(x, [-1]),
    "conjugates": lambda x: (torch.complex(x, x).conj().t(), torch.complex(x, x).t()),
    "detached": lambda x: (x.detach(), x.data, torch.nn.Parameter(x.detach(), requires_grad=False)),
    "zeros": lambda x: aten._efficientzerotensor([2, 3]),
    "keywords": lambda x: (x.sum(dtype=torch.float64), x.sum(), torch.div(x.long(), 2, rounding_mode="floor")),
    "one operand twice": lambda x: (torch.cat([x, x]), torch.cat([x, x.relu()]), x.expand(2, -1, -1)),
}


def empty_graph(has_symbols):
    graph = ShardedGraph(fx.Graph(), Mesh(dp=1), torch.device("cpu"), sizes=Sizes() if has_symbols else None)
    return graph, graph.sizes.symbol("rows", 6) if has_symbols else 6


@contextlib.contextmanager
def recording(has_symbols):
    graph, rows = empty_graph(has_symbols)
    recorder = Recorder(graph, REWRITES)
    inputs = [recorder.fake(set_val(graph.fx.placeholder("x"), tensor_type((rows, 4), torch.float32))) for _ in "xy"]
    with recorder.faking(), recorder:
        yield graph, inputs


def described(results, x):
    def plain(numbers):
        return [number if type(number) is int else number.node.hint for number in numbers]

    return [
        (
            plain([*each.shape, *each.stride(), each.storage_offset()]),
            (each.dtype, each.device, each.is_conj(), each._is_zerotensor()),
            (each.requires_grad, type(each.grad_fn), each._base is x, torch._C._is_alias_of(each, x)),
        )
        for each in (results if isinstance(results, tuple) else [results])
    ]


@pytest.mark.parametrize("has_symbols", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_repeated_call_gives_what_real_tensors_do(name, has_symbols):
    real = torch.randn(6, 4, requires_grad=True)
    expected = described(CALLS[name](real), real)
    with recording(has_symbols) as (graph, inputs):
        found = [(CALLS[name](x.requires_grad_()), x) for x in inputs]
    assert [described(*each) for each in found] == [expected, expected]
    assert not has_symbols or not graph.sizes.fixed()


@pytest.mark.parametrize("has_symbols", [False, True])
def test_a_repeated_call_skips_torchs_dispatch_and_has_its_own_memory(has_symbols, monkeypatch):
    with recording(has_symbols) as (_, (x, y)):
        first = (x @ x.t()).relu()
        with monkeypatch.context() as patch:
            patch.setattr(FakeTensorMode, "_cached_dispatch_impl", None)
            second = (y @ y.t()).relu()
    assert not torch._C._is_alias_of(first, second)


def test_a_call_that_has_not_been_through_autograd_goes_through_it_each_time():
    with FakeTensorMode() as mode:
        x, results = torch.empty(6, 4, requires_grad=True), FakeResults(mode)
        assert not any(results.run(aten.detach.default, (x,), {}).requires_grad for _ in range(2))


def test_a_repeated_call_follows_the_default_dtype():
    with recording(False) as (_, (x, y)):
        first = x.long() / 2
        torch.set_default_dtype(torch.float64)
        try:
            second = y.long() / 2
        finally:
            torch.set_default_dtype(torch.float32)
    assert (first.dtype, second.dtype) == (torch.float32, torch.float64)


def test_a_comparison_that_torch_first_made_without_a_guard_still_leaves_one():
    with recording(True) as (graph, (x, y)):
        with x.fake_mode.shape_env.suppress_guards():
            assert (x.shape[0] < 10).node.guard_bool("", 0)
        assert (y.shape[0] < 10).node.guard_bool("", 0)
    graph.sizes.adopt_torchs_guards()
    assert graph.sizes.guards.broken_by((9,)) is None
    assert graph.sizes.guards.broken_by((10,)) is not None


def test_a_question_is_asked_once_of_each_size_and_each_distinct_part():
    (graph, rows), asked = empty_graph(True), []

    def question(graph, nodes):
        asked.append(nodes[0].args)
        return nodes[0].args[1] < 8

    for start in (0, 0, 1):
        node = graph.add(aten.arange.start, (start, rows), tensor_type((rows - start,), torch.int64), Origin())
        assert answer(graph, [node], question, says="it is short")
    guards = graph.sizes.guards
    assert guards.broken_by((7,)) is guards.broken_by((7,)) is None
    assert asked == [(0, 6), (1, 6), (0, 7), (1, 7)]
    graph.sizes.assume("it is even", lambda values: values[0] % 2 == 0)
    assert guards.broken_by((7,)) == "it is even"
    assert guards.broken_by((8,)).startswith("it is short")
