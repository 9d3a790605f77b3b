"""What the planner decides on: the factor classes that a spec can cut, with those of repeated layers as one."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import ROUTED
from autopar.ir.layers import folded
from autopar.ir.nodes import operands, shape_of
from autopar.ir.records import input_of, marked
from autopar.layout import ANY, DATA_AXIS, SEQUENCE_AXIS, Mesh
from autopar.layout.spec import Entry, UserSpec
from autopar.passes.sharding.factors import Factor, FactorClasses
from autopar.passes.sharding.lower import can_lower
from autopar.passes.sharding.sequence import Sequences
from autopar.passes.sharding.sites import Sites
from autopar.rules.experts import EXPERTS
from autopar.rules.lookup import Rulebook

Cuts = frozenset[tuple[int, str]]
"""A solution: which group each axis cuts."""
Options = tuple[int, ...]
"""The groups on which an op can be cut. On each axis it takes the first that the axis cuts."""

_MOST_UNFOLDED = 6


@dataclass(eq=False)
class Group:
    """Such as the heads of every layer."""

    factors: list[Factor]
    seeds: list[tuple[fx.Node, int]] = field(default_factory=list)
    """The dims of weights and batch tensors whose spec would cut it."""
    asked: frozenset[str] | None = None
    """The axes that cut it, if the user has said so."""
    has_rows: bool = False
    """Whether it is the batch's samples, which the data axis cuts by itself."""
    has_sequence: bool = False
    """Whether it is a sequence of the batch, which `cp` cuts by itself."""
    experts: int = 0
    """How many it has, if routed ops pick from it."""

    def is_cut_anyway(self, axis: str) -> bool:
        by_itself = {DATA_AXIS: self.has_rows, SEQUENCE_AXIS: self.has_sequence}
        return axis in (self.asked or ()) or by_itself.get(axis, False)

    @property
    def weights(self) -> set[fx.Node]:
        return {node for node, _ in self.seeds if input_of(node).role == "state"}

    @property
    def named(self) -> list[tuple[fx.Node, int]]:
        """The seeds that get a spec. Biases and the like follow."""
        weights = self.weights
        return [seed for seed in self.seeds if len(shape_of(seed[0])) > 1 or seed[0] not in weights] or self.seeds


class Groups:
    """In the order in which completion lets them claim an op, so an op is cut on the first that an axis cuts."""

    def __init__(self, graph: ShardedGraph) -> None:
        self.sites = Sites(graph, Rulebook())
        self._classes = FactorClasses(self.sites)
        self.sequences = Sequences(graph, self.sites, self._classes).dims
        """The dim that `cp` cuts of each batch tensor that has one."""
        routed = (node for node in self.sites.nodes if node.target in ROUTED)
        self._picks = {node: self._classes.factor(node, EXPERTS).leaves()[0] for node in routed}
        """The class of each routed op's experts."""
        found = _fold(self._with_experts_joined(self._seeded(graph)))
        self.all = sorted(found, key=lambda group: (not group.weights, group.factors[0].carriers))
        self._index = {factor: index for index, group in enumerate(self.all) for factor in group.factors}
        self._join_windows()
        self.options = {node: self._options(node) for node in self.sites.nodes}
        self.with_experts = {
            node: {index: EXPERTS} | {group: name for group, name in self.options[node].items() if group != index}
            for node, factor in self._picks.items()
            if (index := self._index.get(factor)) is not None
        }
        """The options of routed ops as their weights see them, with the experts first. Rows see the others alone."""
        self.share, self._stranded_on_axis = functools.cache(self._share), functools.cache(self._stranded)
        self._cut_off = functools.cache(self._is_cut_off)

    def stranded(self, cuts: Cuts) -> Cuts:
        """The cuts that cannot spread from their specs to most of their ops, because others claim the way there.

        So it is with the sequence, where the same axis cuts the vocabulary of both the embedding and the head.
        """
        by_axis = {axis: frozenset(index for index, each in cuts if each == axis) for _, axis in cuts}
        return frozenset((index, axis) for axis, cut in by_axis.items() for index in self._stranded_on_axis(cut))

    def _stranded(self, cut: frozenset[int]) -> list[int]:
        if len(cut) < 2:
            return []
        claimed: dict[int | None, list[Options]] = defaultdict(list)
        for options in self._by_options:
            claimed[next(filter(cut.__contains__, options), None)].append(options)
        open_cuts = (index for index in cut if self.all[index].asked is None and not self.all[index].experts)
        return [index for index in open_cuts if self._cut_off(index, tuple(claimed[index]))]

    @functools.cached_property
    def _by_options(self) -> dict[Options, list[fx.Node]]:
        found = defaultdict(list)
        for node, options in self.options.items():
            found[tuple(options)].append(node)
        return found

    @functools.cached_property
    def _neighbours(self) -> dict[fx.Node, set[fx.Node]]:
        inputs, uses = self.sites.inputs, self.sites.uses
        return {node: {*(e.source for e in inputs[node]), *(e.user for e in uses[node])} for node in self.sites.nodes}

    def _is_cut_off(self, index: int, kinds: tuple[Options, ...]) -> bool:
        """Whether a group's specs reach less than half of the ops that it claims: those with these options."""
        claimed = {node for options in kinds for node in self._by_options[options]}
        queue = [node for node, _ in self.all[index].named if node in claimed]
        left = claimed.difference(queue)
        for node in queue:
            near = self._neighbours[node] & left
            left -= near
            queue += near
        return 2 * len(left) > len(claimed)

    def _options(self, node: fx.Node) -> dict[int, str]:
        """The groups on which an op can be cut, in order, each with the op's own factor."""
        facts, found = self.sites.facts[node], dict[int, str]()
        for name in dict.fromkeys([*(name for dims in facts.results for dim in dims for name in dim), *facts.sizes]):
            name = facts.rule.windows.get(name, (name,))[0]
            if name not in facts.whole and (name not in facts.rule.lowered or can_lower(node)):
                for leaf in self._classes.factor(node, name).tree():
                    if leaf in self._index:
                        found.setdefault(self._index[leaf], name)
        return dict(sorted(found.items()))

    def specs(self, cuts: Cuts, mesh: Mesh) -> dict[str, UserSpec]:
        """The fewest specs from which completion finds these cuts. They leave the user's own dims open."""
        entries: dict[fx.Node, dict[int, tuple[str, ...]]] = defaultdict(dict)
        order = sorted(mesh.names, key=lambda name: (name != DATA_AXIS, name != SEQUENCE_AXIS))
        for index, group in enumerate(self.all):
            for node, dim in group.named:
                asked = spec.dims if (spec := marked(node).asked) else [None] * len(shape_of(node))
                taken = {axis for axes in (*asked, *entries[node].values()) for axis in axes or ()}
                taken |= {SEQUENCE_AXIS} if group.has_sequence and node not in self.sequences else set()
                axes = tuple(axis for axis in order if (index, axis) in cuts and axis not in taken)
                if axes and asked[dim] is None:
                    entries[node][dim] = axes
        specs = {}
        for node, dims in entries.items():
            implied = [(0, (DATA_AXIS,)), (self.sequences.get(node), (SEQUENCE_AXIS,))]
            if any(input_of(node).role != "batch" or each not in implied for each in dims.items()):
                specs[input_of(node).name] = tuple(_entry(node, dim, dims) for dim in range(len(shape_of(node))))
        return specs

    def _share(self, index: int, parts: int) -> float:
        """The most that one rank holds. With few units, it is more than 1 / parts."""
        node, dim = self.all[index].seeds[0]
        owners = self._classes.deal(node, f"d{dim}", [parts])[1][0]
        return owners.count(0) / owners.size

    def _seeded(self, graph: ShardedGraph) -> list[Group]:
        by_class: dict[Factor, Group] = {}
        batch = [node for node in graph.inputs("batch") if shape_of(node)]
        weights = [node for node in graph.parameter_nodes if node.users]
        for node in [*weights, *batch, *graph.calls(ops.mark)]:
            spec = marked(node).asked
            for dim, size in enumerate(shape_of(node) if all(shape_of(node)) else ()):
                factor, asked = self._classes.deal(node, f"d{dim}", [2])[0], spec.dims[dim] if spec else None
                if size > 1 and node.op == "placeholder":
                    group = by_class.setdefault(factor, Group([factor]))
                    group.seeds.append((node, dim))
                    is_open = asked is None and not (spec and spec.dim_of(DATA_AXIS))
                    group.has_rows |= node in batch and is_open and (dim, size) == (0, shape_of(batch[0])[0])
                    group.has_sequence |= asked is None and self.sequences.get(node) == dim
                # A mark that leaves an activation whole says nothing about the weights.
                if factor in by_class and asked is not None and (asked or node.op == "placeholder"):
                    by_class[factor].asked = (by_class[factor].asked or frozenset()) | frozenset(asked)
        return list(by_class.values())

    def _with_experts_joined(self, groups: list[Group]) -> list[Group]:
        """Weights that the same ids pick from share no factor, but completion cuts them alike."""
        group_of = {group.factors[0]: group for group in groups}
        layers: dict[Hashable, Group] = {}
        for node, factor in self._picks.items():
            if group := group_of.get(factor):
                group.experts = self.sites.facts[node].sizes[EXPERTS]
                first = group_of[layers.setdefault((operands(node)[-1], group.experts), group).factors[0]]
                if first is not group:
                    first.factors += group.factors
                    first.seeds += group.seeds
                    first.asked = first.asked if group.asked is None else group.asked | (first.asked or frozenset())
                    group_of |= dict.fromkeys(group.factors, first)
        return list(dict.fromkeys(group_of.values()))

    def _join_windows(self) -> None:
        """A cut passes through a shift, such as that of the labels, although the two lengths are two classes."""
        for node in [*self.sites.nodes, *reversed(self.sites.nodes)]:
            for name, (whole, _) in self.sites.facts[node].rule.windows.items():
                pair = [self._classes.factor(node, each).leaves()[0] for each in (name, whole)]
                known = [self._index[factor] for factor in pair if factor in self._index]
                if len(known) == 1 and not self._classes.has_sections(node, whole):
                    self._index.update(dict.fromkeys(pair, known[0]))


def _fold(groups: list[Group]) -> list[Group]:
    """Two classes of one weight stay apart, so a stack of equal layers can still be cut by columns and rows in turn."""
    if len(groups) <= _MOST_UNFOLDED:
        return groups
    alike: dict[Hashable, list[tuple[Group, set[fx.Node]]]] = defaultdict(list)
    for group in groups:
        names = frozenset((folded(input_of(node).name), shape_of(node), dim) for node, dim in group.seeds)
        known, weights = alike[names, group.asked, group.has_rows, group.has_sequence], group.weights
        if match := next((each for each in known if each[1].isdisjoint(weights)), None):
            match[0].factors += group.factors
            match[0].seeds += group.seeds
            match[1].update(weights)
        else:
            known.append((group, weights))
    return [group for known in alike.values() for group, _ in known]


def _entry(node: fx.Node, dim: int, chosen: dict[int, tuple[str, ...]]) -> Entry:
    if axes := chosen.get(dim):
        return axes if len(axes) > 1 else axes[0]
    is_users = (asked := marked(node).asked) is not None and asked.dims[dim] is not None
    return ANY if is_users or (input_of(node).role, dim) == ("batch", 0) else None
