"""Fits the batch's specs to its samples, where the step shows that those are not just the first tensor's rows."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch import fx

from autopar.cost.work import elements, product_flops
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import descendants, sample_dim, shape_of
from autopar.ir.parts import filled_parts
from autopar.ir.records import Marked, amend, input_of, marked, origin_of
from autopar.layout import DATA_AXIS, Spec
from autopar.layout.mesh import TIME_AXIS, axis_size
from autopar.layout.sizes import example
from autopar.passes.sharding.factors import Factor, FactorClasses
from autopar.passes.sharding.sites import Sites
from autopar.rules.facts import Dims

_SHALLOWEST = 4
"""Other rows that pass so many times fewer weights than the samples do are a table, which is cheaper to keep whole."""


def cut_samples(graph: ShardedGraph, sites: Sites, classes: FactorClasses) -> None:
    """Have no more microbatches than samples, and cut the rows of a second encoder as those of the first."""
    batch = [node for node in graph.inputs("batch") if shape_of(node)]
    if not (cut := [node for node in batch if _batch_axes(node)]):
        return
    first = cut[0]
    if graph.microbatches > 1 and TIME_AXIS in _row_axes(first):
        ranks = math.prod(axis_size(graph.axes, axis) for axis in _row_axes(first) if axis != TIME_AXIS)
        graph.microbatches = filled_parts(classes.samples(first), ranks, graph.microbatches)
        for node in cut if graph.microbatches == 1 else ():
            _set_row_axes(node, [axis for axis in _row_axes(node) if axis != TIME_AXIS])
    rows = shape_of(first)[sample_dim(first)]
    others = [node for node in batch if _is_open(node) and shape_of(node)[0] != rows and example(shape_of(node)[0]) > 1]
    if others and _batch_axes(first):
        towers = _Towers(sites, classes, [node for node in cut if node not in others])
        for node in others:
            if encoder := towers.encoder_of(node, first):
                in_time = towers.is_worth_a_sweep(encoder, graph.microbatches)
                wanted = [axis for axis in _batch_axes(first) if in_time or axis != TIME_AXIS]
                _set_row_axes(node, list(dict.fromkeys([*_row_axes(node), *wanted])))


def _row_axes(node: fx.Node) -> tuple[str, ...]:
    return (spec.dims[sample_dim(node)] or ()) if (spec := marked(node).spec) else ()


def _batch_axes(node: fx.Node) -> list[str]:
    return [axis for axis in _row_axes(node) if axis in (DATA_AXIS, TIME_AXIS)]


def _set_row_axes(node: fx.Node, axes: list[str]) -> None:
    spec, dim = marked(node).spec or Spec((None,) * len(shape_of(node)), "the data axis"), sample_dim(node)
    asked = marked(node).asked
    entry = tuple(axes) or (asked.dims[dim] if asked else None)
    amend(node, Marked, spec=Spec((*spec.dims[:dim], entry, *spec.dims[dim + 1 :]), spec.origin))


def _is_open(node: fx.Node) -> bool:
    """Whether a spec leaves dim 0 to autopar, or has dp cut it."""
    spec = marked(node).spec
    is_free = spec is None or spec.dims[0] is None or DATA_AXIS in spec.dims[0]
    return is_free and not sample_dim(node) and not marked(node).selects


class _Towers:
    """The ways through the forward pass of the rows that are cut, and of other rows.

    Passages that each query is scored against share no factor with the queries, so no cut would spread to them.
    """

    def __init__(self, sites: Sites, classes: FactorClasses, cut: list[fx.Node]) -> None:
        self._sites, self._classes = sites, classes
        self._ignores_sizes = sites.graph.own_batch and axis_size(sites.graph.mesh, DATA_AXIS) > 1
        """Wrapped data ranks compile apart, and must finish gradients in one order whatever their own sizes are."""
        self._samples = {leaf for node in cut for leaf in classes.factor(node, f"d{sample_dim(node)}").tree()}
        self._forward = [n for n in sites.nodes if n.op == "call_function" and origin_of(n).phase == "forward"]
        self._from_samples = set(cut)
        self._state = {n: {n} for n in sites.nodes if n.op == "placeholder" and input_of(n).role == "state"}
        """For what is made of state alone: of which."""
        for node in self._forward:
            sources = [edge.source for edge in sites.inputs[node]]
            if not self._from_samples.isdisjoint(sources):
                self._from_samples.add(node)
            elif sources and all(source in self._state for source in sources):
                self._state[node] = set().union(*(self._state[source] for source in sources))
        self._weights = self._read_by(self._from_samples)

    def encoder_of(self, tensor: fx.Node, first: fx.Node) -> set[fx.Node]:
        """The ops that treat each of its rows alone, if those meet the samples only as every row meets every other.

        There are none for a table, for rows that join the samples on their way through the model, as positions do, or
        for rows that the samples' cut reaches anyway.
        """
        rows, encoder = set(self._classes.factor(tensor, "d0").tree()), set[fx.Node]()
        if not rows.isdisjoint(self._samples):
            return set()
        own = {tensor}
        for node in self._forward:
            facts = self._sites.facts[node]
            given = [dims for edge, dims in zip(self._sites.inputs[node], facts.operands) if edge.source in own]
            if not given:
                continue
            names = {name for dims in given for name in self._among(node, dims, rows)}
            kept = {name for dims in facts.results for dim in dims for name in dim}
            if not names.isdisjoint(facts.whole | kept.intersection(facts.rule.lowered)):
                return set()
            if node not in self._from_samples:
                own.add(node)
                encoder.update([node] if names else [])
                continue
            # They meet as rows against rows, or as two losses.
            has_samples = any(self._among(node, dims, self._samples) for dims in facts.results)
            if not names <= kept or bool(names) != has_samples or self._leads_to_layer(node):
                return set()
        fewer, more = sorted(example(shape_of(node)[sample_dim(node)]) for node in (tensor, first))
        weights = self._read_by(encoder)
        is_related = self._ignores_sizes or (fewer and more % fewer == 0) or not weights.isdisjoint(self._weights)
        return encoder if is_related and _SHALLOWEST * len(weights) > len(self._weights) else set()

    def is_worth_a_sweep(self, encoder: set[fx.Node], microbatches: int) -> bool:
        """An encoder that is not cut in time runs before the loop, and no microbatch has to wait for it.

        That is better if backward needs none of its values, or if they are fewer than one microbatch's.
        """
        is_trained = any(user.target is ops.like for weight in self._read_by(encoder) for user in weight.users)
        is_large = microbatches * sum(map(elements, encoder)) > sum(map(elements, self._from_samples))
        return is_trained and (is_large or self._ignores_sizes)

    def _leads_to_layer(self, node: fx.Node) -> bool:
        """Whether it leads to a product with a weight. Scores may still meet a temperature or a bias."""
        return bool(self._read_by(filter(product_flops, descendants([node]) & self._from_samples)))

    def _among(self, node: fx.Node, dims: Dims, leaves: set[Factor]) -> set[str]:
        return {name for dim in dims for name in dim if not leaves.isdisjoint(self._classes.factor(node, name).tree())}

    def _read_by(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        sources = (edge.source for node in nodes for edge in self._sites.inputs[node])
        return {weight for source in sources for weight in self._state.get(source, ())}
