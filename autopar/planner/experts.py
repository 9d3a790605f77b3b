"""What the planner knows of mixtures of experts: which cuts go together, and which rows travel."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, fx

from autopar.ir.kernels import ROUTED, own
from autopar.ir.nodes import operands
from autopar.ir.records import origin_of, type_of
from autopar.layout import DATA_AXIS, SEQUENCE_AXIS, Mesh
from autopar.layout.mesh import axis_size
from autopar.passes.sharding.sites import Sites
from autopar.planner.groups import Cuts, Groups
from autopar.rules.experts import ROWS

Pair = tuple[int, str]
"""A group, and an axis that cuts it."""


class Ties:
    """An axis that cuts experts also cuts their tokens, as completion would have it, and nothing within an expert."""

    def __init__(
        self, groups: Groups, mesh: Mesh, axes: list[str], rows: int, has_own_rows: bool, own_axis: str | None
    ) -> None:
        """If the step `has_own_rows`, `rows` are those of one data rank, which has a whole model."""
        self.own_axis = own_axis
        """One that is there to cut the experts, and no other weights."""
        self.needs: dict[Pair, Pair] = {}
        self.excludes: dict[Pair, set[Pair]] = defaultdict(set)
        self._barred = {(index, DATA_AXIS) for index, group in enumerate(groups.all) if group.experts and has_own_rows}
        kinds = {tuple(groups.with_experts[node].items()) for node in groups.with_experts}
        for (experts, _), *others in sorted(kinds):
            tokens = [group for group, name in others if name == ROWS]
            for axis in axes:
                self.excludes[experts, axis] |= {(group, axis) for group, name in others if name != ROWS}
                # By samples if every rank gets one, or else by positions.
                ranks = math.prod(axis_size(mesh, each) for each in ({axis} if has_own_rows else {DATA_AXIS, axis}))
                by_samples = axis == DATA_AXIS or (axis != SEQUENCE_AXIS and rows >= ranks)
                free = [group for group in tokens if not groups.all[group].weights]
                if free and not any(groups.all[group].is_cut_anyway(axis) for group in tokens):
                    wanted = (group for group in free if groups.all[group].has_rows == by_samples)
                    self.needs[experts, axis] = next(wanted, free[0]), axis

    def implied(self, cuts: Cuts) -> Cuts:
        """The cuts of tokens that follow from those of experts, and so need no spec."""
        return frozenset(self.needs[pair] for pair in cuts if pair in self.needs)

    def clashes(self, pair: Pair, cuts: Cuts) -> bool:
        excludes = self.excludes
        is_excluded = pair in self._barred or any(pair in excludes.get(each, ()) for each in cuts)
        return is_excluded or not cuts.isdisjoint(excludes.get(pair, ()))

    def kept(self, cuts: Cuts) -> Cuts:
        """The nearest cuts that keep these ties."""
        return (cuts | self.implied(cuts)).difference(*(self.excludes.get(pair, ()) for pair in cuts))


class Travel(NamedTuple):
    """Rows that enter or leave their experts' order."""

    op: fx.Node
    is_result: bool
    """Or else they are the op's first operand."""

    @property
    def value(self) -> Tensor:
        return type_of(self.op if self.is_result else operands(self.op)[0])


def travels(sites: Sites) -> Iterator[Travel]:
    """In each layer's forward and backward: to the first of its products, and from the last."""
    layers: dict[tuple[fx.Node, str], list[fx.Node]] = defaultdict(list)
    for node in sites.nodes:
        if node.target is own.routed_mm.default:
            layers[operands(node)[-1], origin_of(node).phase].append(node)
    for products in layers.values():
        yield from (Travel(products[0], False), Travel(products[-1], True))


def summed_share(sites: Sites, node: fx.Node) -> float:
    """How far a routed product's partial sum shrinks before it is reduced, as a token's rows are added up first."""
    size = least = type_of(node).numel()
    reached, phase = [node], origin_of(node).phase
    for each in reached:
        for edge in sites.uses[each]:
            user, facts = edge.user, sites.facts[edge.user]
            is_linear = any(edge.operand in group for group in facts.linear)
            if is_linear and user.target not in ROUTED and origin_of(user).phase == phase and user not in reached:
                if type_of(user).numel() >= size:
                    reached.append(user)
                elif not facts.rule.windows:
                    least = min(least, type_of(user).numel())
    return least / size if size else 1
