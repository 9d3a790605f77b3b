"""Keeps the cut on the time axis only where one microbatch can run after another."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from torch import fx

from autopar.cost.work import product_flops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, descendants, op_name, operands, result_types, results
from autopar.ir.records import (
    Choice,
    Completed,
    FactorCut,
    Input,
    KeepPartial,
    Origin,
    amend,
    completed,
    find,
    marked,
    origin_of,
    timing_of,
    type_of,
)
from autopar.ir.traits import view_source
from autopar.layout import Partial
from autopar.layout.sizes import example
from autopar.passes.sharding.sites import Edge, Sites
from autopar.rules.lookup import Rulebook

_MOSTLY = 2 / 3
"""Of the weights' arithmetic. A head that is as large as its encoder has at most 3/5, as inputs need no gradient."""


def cut_microbatches(graph: ShardedGraph) -> ShardedGraph:
    """Let no microbatch wait for a value of the whole batch, as ranks wait for a collective.

    Expects choices and stages. Afterwards what needs no weights, such as a count of tokens, runs first on the whole
    batch, and what is only reported runs last. If a gradient needs such a value for each sample, a sweep will make it
    first. One is enough, as what lies between two such values, like a contrastive loss, runs on the whole batch.
    """
    if graph.microbatches == 1 or graph.strategy.independent_microbatches:
        return graph
    time = _TimeAxis(graph)
    time.move_before_loop()
    time.move_between()
    time.move_after_loop()
    time.move_before_loop()
    for node, choice in time.choices.items():
        choices, axis = completed(node).choices, graph.time_axis
        amend(node, Completed, choices=(*choices[:axis], choice, *choices[axis + 1 :]))
    return graph


def _never_recompute(nodes: Iterable[fx.Node]) -> None:
    """Backward must not make a total once more."""
    for node in nodes:
        for each in {node, *(value for _, value in results(node))}:
            amend(each, Origin, region=0)


class _TimeAxis:
    def __init__(self, graph: ShardedGraph) -> None:
        self._graph, self._sites = graph, Sites(graph, Rulebook())
        self.choices: dict[fx.Node, Choice] = {
            node: None if node.op == "placeholder" else completed(node).choices[graph.time_axis]
            for node in self._sites.nodes
        }
        self._weighted: set[fx.Node] = set()
        for node in self._sites.nodes:
            follows = any(edge.source in self._weighted for edge in self._sites.inputs[node])
            if follows or find(node, Input) in graph.parameters:
                self._weighted.add(node)
        self._awaited: set[fx.Node] = set()
        """What microbatches wait for, and so may read totals."""

    def move_before_loop(self) -> None:
        while True:
            self._stop_sums()
            before = dict(self.choices)
            for node in reversed(self._sites.nodes):
                if node not in self._weighted and any(map(self._needs_all, self._sites.uses[node])):
                    self.choices[node] = None
            if self.choices == before:
                return

    def move_between(self) -> None:
        """Uncut the middle: what lies between two values of the whole batch that microbatches wait for.

        With `scores = a @ gathered(b).T`, each row of `b` has a gradient that is a total over the rows of `a`. So the
        scores and their backward are the middle, and a sweep need only make `a` and `b`. It has no backward.
        """
        sites, for_gradients = self._sites, ancestors(self._graph.outputs[1])
        awaited = self._upstream(node for node in sites.nodes if node in for_gradients and self._is_cut(node))
        if not (waits := self._waits(awaited)):
            return
        backward = [node for node in self._weighted if self.choices[node] and origin_of(node).phase != "forward"]
        readers = {edge.user for edge in waits}
        between = self._upstream(edge.source for edge in waits) & descendants([*backward, *readers])
        middle = {node for node in between if self.choices[node]}
        whole = middle | {node for node in descendants(readers | middle) & awaited if not self.choices[node]}
        if self._weights_flops(whole) > _MOSTLY * self._weights_flops(sites.nodes):
            self._graph.coupling = self._coupling(waits, whole)
        self.choices.update(dict.fromkeys(middle))
        if not self._graph.own_batch:  # Data ranks must finish gradients in one order, whatever their own sizes are.
            self._extend(middle, readers)
        self.move_before_loop()
        self._awaited = awaited
        _never_recompute(whole | middle | {edge.user for edge in self._waits(awaited)})

    def _waits(self, users: set[fx.Node]) -> list[Edge]:
        edges = (edge for node in self._sites.nodes if node in users for edge in self._sites.inputs[node])
        return list(filter(self._needs_all, edges))

    def _extend(self, middle: set[fx.Node], readers: set[fx.Node]) -> None:
        """Also uncut what only shrinks the middle's values, so the loop holds embeddings' gradients, not scores."""
        sites = self._sites
        edges = (edge for node in middle | readers for edge in sites.inputs[node])
        gathered = {view_source(operands(edge.user)[edge.operand]) for edge in edges if self._needs_all(edge)}
        for node in sites.nodes:
            pairs = list(zip(sites.inputs[node], operands(node)))
            sizes = [example(type_of(value).numel()) for edge, value in pairs if edge.source in middle]
            if not (sizes and self._is_cut(node)) or self._weights_flops([node]):
                continue
            rows = [value for edge, value in pairs if edge.source in self._weighted and self.choices[edge.source]]
            made = sum(example(val.numel()) for val in result_types(node) if val is not None)
            if made <= max(sizes) and gathered.issuperset(map(view_source, rows)):
                self.choices[node] = None
                middle.add(node)

    def move_after_loop(self) -> None:
        late: set[fx.Node] = set()
        for node in self._sites.nodes:
            edges = () if node in self._awaited else self._sites.inputs[node]
            if any(edge.source in late or self._needs_all(edge) for edge in edges):
                late.add(node)
                self.choices[node] = None

    def _is_cut(self, node: fx.Node) -> bool:
        return isinstance(self.choices[node], FactorCut)

    def _upstream(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        return ancestors(nodes, lambda node: [edge.source for edge in self._sites.inputs[node]])

    def _weights_flops(self, nodes: Iterable[fx.Node]) -> int:
        """Of the products of samples with weights, which are what microbatches are for."""
        own = self._from_batch.intersection(nodes)
        return sum(product_flops(node) for node in own if not self._from_batch.issuperset(self._weights_of(node)))

    def _weights_of(self, node: fx.Node) -> list[fx.Node]:
        return [edge.source for edge in self._sites.inputs[node] if edge.source in self._weighted]

    @functools.cached_property
    def _from_batch(self) -> set[fx.Node]:
        return descendants(self._graph.inputs("batch"))

    def _needs_all(self, edge: Edge) -> bool:
        return self._sites.given(edge, self.choices) not in (None, self._sites.wanted(edge, self.choices))

    def _stop_sums(self) -> None:
        """A sum stays partial only within a stage, so a tied weight's gradient is sent once and not for each term."""
        for node, choice in self.choices.items():
            for index in choice.operands if isinstance(choice, KeepPartial) else ():
                edge = self._sites.inputs[node][index]
                is_near = timing_of(edge.source).stage in (None, timing_of(node).stage)
                if not is_near or self._sites.given(edge, self.choices) != Partial():
                    self.choices[node] = None

    def _coupling(self, waits: list[Edge], whole: set[fx.Node]) -> dict[str, str]:
        """Names the first wait that makes a weight's product run on the whole batch."""
        causes = self._upstream(node for node in whole if self._weights_flops([node]))
        edge = next((edge for edge in waits if edge.user in causes), waits[0])
        is_total = isinstance(self._sites.given(edge, self.choices), Partial)
        origin, op = origin_of(edge.user), op_name(edge.user.target)
        need = "a total over the whole batch" if is_total else "the values of other samples"
        why = f"{op} needs {need}, and samples are taken to lie along dim 0, or along the dim that dp cuts"
        if self._sites.facts[edge.user].fallback:
            why = f"{op} has no sharding rule, so it needs the whole batch; ap.register_rule can give it one"
        fix = "microbatches=1, or independent_microbatches=True to treat each microbatch as its own batch"
        if any(marked(node).selects for node in ancestors([edge.user])):
            why = "what a mask selects, as in hidden[labels != -100], no longer lies with its samples"
            fix = f"keep the shape, and use cross_entropy's ignore_index or (x * mask).sum() / mask.sum(); or {fix}"
        at = " ".join(filter(None, [origin.source, origin.module and f"in {origin.module}"]))
        return {"at": at, "why": why, "fix": fix}
