"""A plan's traffic and memory as sympy formulas in the sizes of its axes.

The step is walked again with sizes that remember which axes divide them: a shard of 1 MiB on tp=4 is 4 MiB / tp.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, fx

from autopar.cost.clock import Simulator
from autopar.cost.step import stage_ranks, step_tape
from autopar.cost.tape import KINDS
from autopar.ir import ops
from autopar.ir.emitted import Collective
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, results
from autopar.ir.rank_program import RankProgram
from autopar.ir.records import Origin, attach, find, origin_of, placed, resharded, type_of, val_of
from autopar.ir.types import tensor_type
from autopar.layout import Cut, Layout
from autopar.layout.layout import Routed
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.rank import averaging
from autopar.rank.layouts import local_shape

if TYPE_CHECKING:
    from sympy import Expr

Axes = tuple[str, ...]
Emit = Callable[[ShardedGraph, int], RankProgram]


class Formulas(NamedTuple):
    traffic: Expr
    memory: dict[str, Expr]


class SymbolicBytes(int):
    """Bytes, with how many of them are divided by each set of axes."""

    terms: Mapping[Axes, int]

    @staticmethod
    def of(terms: Mapping[Axes, int]) -> SymbolicBytes:
        amount = SymbolicBytes(sum(terms.values()))
        amount.terms = terms
        return amount

    def __add__(self, other: int) -> SymbolicBytes:
        terms = Counter(self.terms)
        terms.update(_terms(other))
        return SymbolicBytes.of(terms)

    def __mul__(self, factor: int) -> SymbolicBytes:
        return SymbolicBytes.of({axes: size * factor for axes, size in self.terms.items()})

    def __floordiv__(self, divisor: int) -> SymbolicBytes:
        return SymbolicBytes.of({axes: size // divisor for axes, size in self.terms.items()})

    def __neg__(self) -> SymbolicBytes:
        return self * -1

    __radd__, __rmul__ = __add__, __mul__


def _terms(size: int) -> Mapping[Axes, int]:
    return size.terms if isinstance(size, SymbolicBytes) else {(): size}


def formulas(graph: ShardedGraph, emit: Emit) -> Formulas:
    """What stays fixed as the sizes vary: the stages, the layouts, the buckets, and the moment of the peak."""
    import sympy

    graph = graph.copy()
    for node in graph.fx.nodes:  # Emitted nodes keep the origin, so one of its own tells which node they stand for.
        attach(node, replace(origin_of(node)))
    tapes = {}
    for stage, rank in enumerate(stage_ranks(graph)):
        program = emit(graph, rank)
        tapes[stage] = step_tape(graph, program, rank, _Measure(graph, program, rank))
    sizes = dict(zip(graph.mesh.names, graph.mesh.shape))
    symbols = {name: size if name == PIPELINE_AXIS else sympy.Symbol(name) for name, size in sizes.items()}

    def formula(size: int) -> Expr:
        terms = _terms(size).items()
        return sympy.Add(*(int(n) * math.prod(sympy.Integer(sizes[a]) / symbols[a] for a in axes) for axes, n in terms))

    def sent(exchanges: bool) -> Expr:
        clocks = Simulator(graph, tapes, exchanges).run().values()
        return sympy.sympify(max(clocks, key=lambda clock: clock.sent(sizes)).sent(symbols, formula))

    interval = graph.strategy.sync.interval if graph.strategy.sync else 1
    traffic = sent(True) if interval == 1 else (sent(True) + (interval - 1) * sent(False)) / interval
    peak = max((tape.peak for tape in tapes.values()), key=sum)
    return Formulas(traffic, dict(zip(KINDS, map(formula, peak))))


class _Measure:
    """Finds the layout of an emitted tensor, by its type, among those of the nodes that make or use it."""

    def __init__(self, graph: ShardedGraph, program: RankProgram, rank: int) -> None:
        self._graph, self._at = graph, (*graph.mesh.coordinates(rank), *(0 for _ in graph.time_axes))
        self._local = functools.cache(self._local_type)
        self._shared = {id(origin_of(node)): node for node in graph.fx.nodes}
        self._transfers = [*map(self._typed, graph.calls(ops.transfer))]
        self._members: dict[fx.Node, list[SymbolicBytes]] = defaultdict(list)
        buckets = graph.calls(ops.bucket)
        reduced = [n for n in buckets if resharded(n).step.kind == "all_reduce" and graph.runs_on(n, self._at)]
        taken = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        for number, bucket in enumerate(sorted(reduced)):
            members = map(self._typed, operands(bucket))
            self._members[taken[f"bucket_{number}"]] = [SymbolicBytes.of({axes: val.nbytes}) for val, axes in members]
        for fill in program.graph.find_nodes(op="call_function", target=averaging.fill_bucket):
            for weight in fill.args[2]:
                val = type_of(weight)
                self._members[fill.args[1]].append(self(weight, tensor_type(tuple(val.shape), averaging.wide(val))))
        self._buckets = {id(val_of(node)): members for node, members in self._members.items()}

    def __call__(self, node: fx.Node, val: Tensor) -> SymbolicBytes:
        is_bucket = not find(node, Origin) and node.name.startswith("bucket")
        if members := self._members.get(node) or (is_bucket and self._buckets.get(id(val))):
            return SymbolicBytes.of({(): val.nbytes - int(sum(members))}) + sum(members)
        similar = None
        for each, axes in self._candidates(node, val is val_of(node)):
            if each.shape == val.shape:
                return SymbolicBytes.of({axes: val.nbytes})
            if similar is None and each.ndim == val.ndim:  # As for a shorter microbatch.
                similar = axes
        return SymbolicBytes.of({similar or (): val.nbytes})

    def _candidates(self, node: fx.Node, is_own: bool) -> Iterator[tuple[Tensor, Axes]]:
        """A value that a piece takes from a bundle has no origin, and a gathered one is made by its shard's user."""
        shared = self._shared.get(id(find(node, Origin)))
        yield from self._made(shared) if shared else self._transfers if find(node, Collective) else ()
        for user in node.users:
            if not (shared := self._shared.get(id(find(user, Origin)))):
                continue
            laid_out = (value for value in operands(shared) if placed(value).layout)
            found = [*map(self._typed, laid_out)] if is_own else self._made(shared)
            members = user.args[1] if find(user, Collective) and shared.target is ops.bucket else None
            yield from [found[members.index(node)]] if isinstance(members, list) and node in members else found

    def _made(self, node: fx.Node) -> list[tuple[Tensor, Axes]]:
        if val_of(node) is None:
            return []
        if node.target is ops.bucket:
            return [self._local(val, step.after) for val, step in zip(val_of(node), resharded(node).members)]
        return [self._typed(value) for _, value in results(node) if placed(value).layout]

    def _typed(self, value: fx.Node) -> tuple[Tensor, Axes]:
        return self._local(type_of(value), placed(value).layout)

    def _local_type(self, val: Any, layout: Layout) -> tuple[Tensor, Axes]:
        # ZeRO's groups keep their size as the axis grows, and so a shard of theirs does too.
        axes = tuple(name for name, cut in zip(self._graph.mesh.names, layout) if type(cut) in (Cut, Routed))
        return tensor_type(local_shape(val.shape, layout, self._at), val.dtype), axes
