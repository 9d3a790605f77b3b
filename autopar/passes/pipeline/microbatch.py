"""Keeps the cut on the time axis only where one microbatch can run after another."""

from __future__ import annotations

from torch import fx

from autopar.errors import PlanError
from autopar.ir.graph import ShardedGraph, ancestors, op_name
from autopar.ir.records import (
    Choice,
    Completed,
    FactorCut,
    Input,
    KeepPartial,
    amend,
    completed,
    find,
    marked,
    origin_of,
    timing_of,
)
from autopar.layout import Partial
from autopar.passes.sharding.sites import Edge, Sites
from autopar.rules.lookup import Rulebook


def cut_microbatches(graph: ShardedGraph) -> ShardedGraph:
    """Let no microbatch wait for a value of the whole batch, as ranks wait for a collective.

    Expects choices and stages. Afterwards what needs no weights, such as a count of tokens, runs first on the whole
    batch, and what is only reported runs last. If a gradient needs such a value for each sample, the step couples its
    samples.
    """
    if graph.microbatches == 1 or graph.strategy.independent_microbatches:
        return graph
    time = _TimeAxis(graph)
    time.move_before_loop()
    time.move_after_loop()
    time.move_before_loop()
    for node, choice in time.choices.items():
        choices, axis = completed(node).choices, graph.time_axis
        amend(node, Completed, choices=(*choices[:axis], choice, *choices[axis + 1 :]))
    return graph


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

    def move_before_loop(self) -> None:
        while True:
            self._stop_sums()
            before = dict(self.choices)
            for node in reversed(self._sites.nodes):
                if node not in self._weighted and any(map(self._needs_all, self._sites.uses[node])):
                    self.choices[node] = None
            if self.choices == before:
                return

    def move_after_loop(self) -> None:
        causes: dict[fx.Node, Edge] = {}
        for_gradients = ancestors(self._graph.outputs[1])
        for node in self._sites.nodes:
            inputs = self._sites.inputs[node]
            found = [causes[edge.source] for edge in inputs if edge.source in causes] or [
                *filter(self._needs_all, inputs)
            ]
            if found:
                if isinstance(self.choices[node], FactorCut) and node in for_gradients:
                    raise self._coupled(found[0])
                causes[node], self.choices[node] = found[0], None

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

    def _coupled(self, edge: Edge) -> PlanError:
        is_total = isinstance(self._sites.given(edge, self.choices), Partial)
        origin, op = origin_of(edge.user), op_name(edge.user.target)
        need = "a total over the whole batch" if is_total else "the values of other samples"
        why = f"{op} needs {need}, and each sample's gradient depends on that"
        if self._sites.facts[edge.user].fallback:
            why = f"{op} has no sharding rule, so it needs the whole batch; ap.register_rule can give it one"
        fix = "microbatches=1, or independent_microbatches=True to treat each microbatch as its own batch"
        if any(marked(node).selects for node in ancestors([edge.user])):
            why = "what a mask selects, as in hidden[labels != -100], no longer lies with its samples"
            fix = f"keep the shape, and use cross_entropy's ignore_index or (x * mask).sum() / mask.sum(); or {fix}"
        return PlanError(
            "the step couples the samples of a batch, so microbatches would change its result",
            at=" ".join(filter(None, [origin.source, origin.module and f"in {origin.module}"])),
            refused="microbatches",
            why=why,
            samples="are taken to lie along dim 0 of the batch, or along the dim that dp cuts",
            fix=fix,
        )
