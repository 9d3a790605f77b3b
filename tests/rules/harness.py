"""Checks what rules, rewrites and lowerings promise, on samples such as "x(3, 4) @ x(4, 5)".

A sample is run eagerly and recorded, both with its backward pass. The two must agree, which checks the rewrites.
Then each recorded op is compiled alone, with every choice that its rule allows, and compared with the whole op.
"""

import contextlib
import functools
import itertools
import math
import operator

import torch
import torch.nn.functional as F
from torch import fx

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, results
from autopar.ir.recorder import listed
from autopar.ir.records import ONCE, Completed, FactorCut, Input, KeepPartial, Origin, attach, placed, set_val, val_of
from autopar.layout import Mesh, Owners, Partial
from autopar.passes.emit import emit
from autopar.passes.sharding.lower import lower
from autopar.passes.sharding.partition import partition_ops
from autopar.rank.shards import shard_of
from autopar.rules.facts import Facts, facts_of
from autopar.rules.lookup import Rulebook
from autopar.rules.rule import LOWERINGS
from autopar.trace.attention import scaled_dot_product_attention
from autopar.trace.batch import Batch, signature_of
from autopar.trace.reads import Reader
from autopar.trace.regions import Regions
from autopar.trace.tracer import Tracer

CPU = torch.device("cpu")
_SCOPE = {"torch": torch, "F": F, "aten": torch.ops.aten, "own": torch.ops.autopar, "inf": math.inf, "nan": math.nan}
_REDUCE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
_checked = {}


def x(*shape, dtype=torch.float64, holding=(), grad=True):
    """Normal values. `holding` replaces the first few."""
    tensor = torch.randn(shape, dtype=dtype)
    tensor.view(-1)[: len(holding)] = torch.tensor(holding, dtype=dtype)
    return tensor.requires_grad_(grad)


def ids(count, *shape, dtype=torch.int64, holding=()):
    tensor = torch.randint(count, shape, dtype=dtype)
    tensor.view(-1)[: len(holding)] = torch.tensor(holding, dtype=dtype)
    return tensor


def flags(*shape):
    return torch.rand(shape) < 0.6


def const(*shape, **options):
    return x(*shape, **options, grad=False)


_MAKERS = (x, ids, flags, const)


def assert_close(actual, expected, what, like=()):
    """To the rounding of the narrowest float type among these tensors and `like`."""
    dtypes = {each.dtype for each in (expected, *like) if each.is_floating_point() or each.is_complex()}
    tolerance = max((min(torch.finfo(dtype).eps * 200, 0.05) for dtype in dtypes), default=0) + 1e-11
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{what}: {actual} is not {expected}"
    assert torch.allclose(actual, expected, tolerance, tolerance, True), f"{what}: {actual} is not {expected}"


@contextlib.contextmanager
def _in_float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _with_gradients(sample, supply, sdpa):
    """The sample's results and its inputs' gradients. `supply(make)` gives each input."""
    inputs = []

    def given(maker, *args, **options):
        inputs.append(supply(lambda: maker(*args, **options)))
        return inputs[-1]

    makers = {maker.__name__: functools.partial(given, maker) for maker in _MAKERS}
    # An op that only accelerators have is sampled as "op(...) if tracing else what it computes".
    scope = {**_SCOPE, **makers, "sdpa": sdpa, "tracing": sdpa is scaled_dot_product_attention}
    outputs = [out for out in listed(eval(sample, scope)) if out is not None]
    tracked, trained = ([each for each in side if each.requires_grad] for side in (outputs, inputs))
    if not tracked:
        return outputs
    slopes = [given(const, *out.shape, dtype=out.dtype) for out in tracked]
    return outputs + [g for g in torch.autograd.grad(tracked, trained, slopes, allow_unused=True) if g is not None]


class _Noting(Tracer):
    def __init__(self, graph, covered):
        super().__init__(graph, Reader(graph, Batch(signature_of(lambda: None), (), {}), None), Regions([]))
        self._covered = covered

    def _rewrite(self, op, *rest):
        rewritten = super()._rewrite(op, *rest)
        if rewritten:
            self._covered.add(("rewrite", op))
        return rewritten


@functools.cache
def check(sample):
    """Returns what the sample covers, as pairs such as ("rule", op). An op that ran whole is ("fallback", op)."""
    covered, inputs = set(), []
    with _in_float64():
        torch.manual_seed(0)
        eager = _with_gradients(
            sample, lambda make: inputs.append(make()) or inputs[-1], F.scaled_dot_product_attention
        )
        graph = ShardedGraph(fx.Graph(), Mesh(a=1), CPU)
        tracer = _Noting(graph, covered)
        fakes = iter([tracer.stand_ins[tracer.placeholder(tensor, None)] for tensor in inputs])
        with tracer.fake_mode, tracer, torch_private.replaying_views():
            recorded = _with_gradients(sample, lambda make: next(fakes), scaled_dot_product_attention)
        graph.fx.output(([tracer.read(tensor) for tensor in recorded], [], [])).meta["val"] = None
        with torch.no_grad():
            _check_graph(graph, [tensor.detach() for tensor in inputs], eager, covered, "as recorded")
    return frozenset(covered)


def assert_promises_hold(sample):
    fallbacks = sorted(str(op) for kind, op in check(sample) if kind == "fallback")
    assert not fallbacks, f"{fallbacks} ran whole in the sample's forward or backward, for want of a rule"


def evaluate(graph, inputs):
    """Every node's whole value."""
    values = dict(zip(graph.placeholders, inputs))
    for node in graph.fx.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "call_function":
            values[node] = node.target(*args, **kwargs)
        elif node.op == "get_attr":
            values[node] = graph.constants[node.target]
    return values


def _check_graph(graph, inputs, expected, covered, what):
    graph.remove_unused()
    values = evaluate(graph, inputs)
    for position, (value, wanted) in enumerate(zip(graph.outputs[0], expected, strict=True)):
        assert_close(values[value], wanted, f"result {position} {what}", inputs)
    for node in graph.ops():
        if node.op == "call_function":
            given = [values[value] for value in operands(node)]
            key = (node.target, repr(fx.map_arg((node.args, node.kwargs), lambda v: _signature(values[v]))))
            key += tuple(position for position, _ in results(node))
            if key not in _checked:
                _checked[key] = _check_op(node, given, [values[value] for _, value in results(node)])
            covered |= _checked[key]


def _signature(tensor):
    """Ordinary floats are all alike, so such a call is checked once for all samples."""
    ordinary = tensor.is_floating_point() and tensor.isfinite().all()
    return tuple(tensor.shape), tensor.dtype, ordinary or tensor.tolist()


def alone(node, mesh):
    """A graph of just this op, and the op in it."""
    graph = ShardedGraph(fx.Graph(), mesh, CPU)
    numbers = itertools.count()

    def placeholder(value):
        made = graph.fx.placeholder(f"x{next(numbers)}")
        return attach(set_val(made, val_of(value)), Origin(), ONCE, Input(made.name, "batch"))

    args, kwargs = fx.map_arg((node.args, node.kwargs), placeholder)
    op = graph.add(node.target, args, val_of(node), Origin())
    op.kwargs = kwargs
    used = [
        op if value is node else graph.add(operator.getitem, (op, position), val_of(value), Origin())
        for position, value in results(node)
    ]
    attach(graph.fx.output((used, [], [])), Origin(), ONCE)
    return graph, op


def _check_op(node, given, expected):
    facts = Rulebook()(node)
    if facts.fallback:
        return {("fallback", node.target)}
    covered = {("rule", node.target)}
    for choices in _choices(facts, given, expected):
        _check_choices(node, choices, given, expected)
    if facts.rule.lowered:
        assert node.target in LOWERINGS, f"{node.target} has lowered factors but no lowering"
        graph, op = alone(node, Mesh(a=1))
        lower(graph, [op])
        _check_graph(graph, given, expected, covered, f"of {node.target} lowered")
        covered.add(("lowering", node.target))
    return covered


def _cuts(size):
    """On 3 ranks: as even as can be, uneven with an empty shard, and interleaved out of order."""
    runs = [[(2, min(size, 1)), (0, max(0, size - 1))], [((2 * index + 1) % 3, 1) for index in range(size)]]
    return list(dict.fromkeys([Owners.deal(size, [3])[0], *map(Owners.of, runs)]))


def _choices(facts, given, expected):
    """Each choice on one axis, and each pair on two."""
    present = {name for dims in (*facts.operands, *facts.results) for dim in dims for name in dim}
    factors = sorted(present - facts.whole - {*facts.rule.lowered, *facts.rule.windows})
    # A sum does not distribute over a product with an infinity, and only exact types are left partial.
    finite = all(tensor.isfinite().all() for tensor in (*given, *expected))
    partial = [KeepPartial(group) for group in facts.linear if finite and all(_can_be_partial(given[i]) for i in group)]
    yield from ((choice,) for choice in partial)
    for factor in factors:
        yield from ((FactorCut(factor, owners),) for owners in _cuts(facts.sizes[factor]))
    for first, second in itertools.combinations_with_replacement(factors, 2):
        alternating = Owners.of((index % 2, 1) for index in range(facts.sizes[second]))
        yield FactorCut(first, Owners.deal(facts.sizes[first], [2])[0]), FactorCut(second, alternating)
    for choice, factor in itertools.product(partial, factors):
        yield choice, FactorCut(factor, Owners.deal(facts.sizes[factor], [2])[0])


def _can_be_partial(tensor):
    return tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.int64


def _check_choices(node, choices, given, expected):
    mesh = Mesh(a=3) if len(choices) == 1 else Mesh(a=2, b=2)
    graph, op = alone(node, mesh)
    attach(op, facts_of(node), Completed(choices))
    needs = zip(*(facts_of(op).placements(choice)[0] for choice in choices))
    for value, need in zip(graph.placeholders, needs):
        attach(value, _Given(need), Completed(range(len(choices))))
    partition_ops(graph)
    places = [mesh.coordinates(rank) for rank in range(mesh.size)]
    shards = [_shards(tensor, placed(value).layout, mesh) for tensor, value in zip(given, graph.placeholders)]
    made = [_run(emit(graph, rank), [each[rank] for each in shards]) for rank in range(mesh.size)]
    for position, (value, whole) in enumerate(zip(graph.outputs[0], expected)):
        layout, totals = placed(value).layout, {}
        reduce = _REDUCE[next((each.op for each in layout if isinstance(each, Partial)), "sum")]
        for at, outputs in zip(places, made):
            at = tuple(0 if isinstance(each, Partial) else index for each, index in zip(layout, at))
            totals[at] = reduce(totals[at], outputs[position]) if at in totals else outputs[position]
        for at, total in totals.items():
            what = f"result {position} of {node.target} under {choices} at {at}"
            assert_close(total, shard_of(whole, layout, at), what, given)


class _Given:
    """The facts of an input that arrives in `layout`. Its choice on an axis is that axis's number."""

    key = Facts.key

    def __init__(self, layout):
        self._layout = layout

    def placements(self, axis):
        return (), (self._layout[axis],)


def _shards(tensor, layout, mesh):
    terms = [tensor] * mesh.shape[0]
    if isinstance(layout[0], Partial):
        others = [(torch.randn(tensor.shape) * (1 if tensor.is_floating_point() else 9)).to(tensor) for _ in terms[1:]]
        terms = [tensor - sum(others), *others]
    return [shard_of(terms[at[0]], layout, at) for at in map(mesh.coordinates, range(mesh.size))]


def _run(program, inputs):
    """Run a rank's emitted source, which has no collective to wait for."""
    try:
        next(program.task(None, None, *inputs))
    except StopIteration as stop:
        return stop.value[0]
    raise AssertionError("an op alone needs no collective")
