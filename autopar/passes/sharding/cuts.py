"""Spreads one axis's cuts from the user's specs through the graph, one class of factors at a time."""

from __future__ import annotations

import operator
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from torch import fx

from autopar.ir import ops
from autopar.ir.nodes import operands, result_types
from autopar.ir.records import Choice, FactorCut, input_of, marked, origin_of, type_of
from autopar.ir.traits import is_view
from autopar.layout import SEQUENCE_AXIS, Cut, Mesh, Owners, Partial
from autopar.layout.mesh import axis_size
from autopar.layout.sizes import example
from autopar.layout.substitution import Substitution
from autopar.passes.sharding.factors import Factor, FactorClasses
from autopar.passes.sharding.lower import can_lower
from autopar.passes.sharding.sequence import Sequences
from autopar.passes.sharding.settle import communication, settle
from autopar.passes.sharding.sites import Sites
from autopar.rules.facts import Dims


class AxisPlan:
    """The cuts on one axis. An op keeps the first cut that reaches it; one that none reaches runs whole."""

    def __init__(
        self, sites: Sites, classes: FactorClasses, sequences: Sequences | None, mesh: Mesh, axis: int
    ) -> None:
        """`sequences` are given if the mesh has the axis that cuts them."""
        self._sites, self._classes, self._sequences, self._mesh, self._axis = sites, classes, sequences, mesh, axis
        self._name = mesh.names[axis]
        self.choices: dict[fx.Node, Choice] = {}
        self.fixed: set[fx.Node] = set()
        self.reasons: dict[fx.Node, str] = {}
        self._blocked: set[fx.Node] = set()
        self._shifted: list[fx.Node] = []
        self._nestings: dict[Sequence[str], None] = {}
        """The axes with which specs have this one share a dim, as dp and time share the rows."""
        self._is_time = axis >= sites.time_axis
        by_class, inherited = self._apply_specs()
        # Heads and the FFN claim their matmuls before the sequence or the hidden size, which far more values carry.
        # In time the first tensor's samples go before any tensor that is only as long as the batch by chance.
        order = list(by_class) if self._is_time else sorted(by_class, key=lambda f: f.carriers)
        groups = [sorted(by_class[factor], key=self._idle_ranks) for factor in _samples_first(order)]
        near = [self._spread([seed for seed in seeds if _is_weight(seed)], through_views_only=True) for seeds in groups]
        mine = sequences if self._name == SEQUENCE_AXIS else None
        for seeds, claimed in zip(groups, near):
            if mine and all(map(mine.leads_to_queries, seeds)):
                self._cut_queries(mine)
            self._spread_class(seeds, claimed)
        self._spread(inherited)
        if mine and not mine.is_kept_whole:
            self._cut_queries(mine)
        self.finish()

    @property
    def ranks(self) -> int:
        return self._mesh.shape[self._axis]

    def insist(self, node: fx.Node, choice: FactorCut, reason: str) -> None:
        """Change an op's choice for good, and spread it. `finish` must follow."""
        self._fix(node, choice, reason)
        self._spread([node])

    def finish(self) -> None:
        while self._shifted:
            # Of `logits[:, :-1]` and `labels[:, 1:]`, the smaller is the one to be moved.
            self._shifted.remove(largest := max(self._shifted, key=_elements))
            self._spread([largest])
        for node in self._sites.settled:
            if node.target is ops.like:
                self._fix(node, self.choices.get(ops.state_of(node)))

    def to_lower(self) -> list[fx.Node]:
        """The ops that can take their cut only in a lowered form."""
        cut = [node for node in self.choices if self._is_lowered(node)]
        return cut + [node for node in self._blocked if node not in self.choices]

    def _apply_specs(self) -> tuple[dict[Factor, list[fx.Node]], list[fx.Node]]:
        """Fix what the user or an earlier compile decided. Returns the nodes so cut: by class, and the latter's."""
        by_class: dict[Factor, list[fx.Node]] = defaultdict(list)
        inherited = []
        for node in self._sites.settled:
            spec, earlier = marked(node).spec, marked(node).earlier
            if spec and (dim := spec.dim_of(self._name)) is not None:
                factor, owners = self._deal(node, f"d{dim}", spec.dims[dim] or ())
                self._fix(node, FactorCut(f"d{dim}", owners), spec.origin)
                by_class[factor].append(node)
                self._nestings[spec.dims[dim] or ()] = None
            elif self._is_time:  # A spec says nothing about time, but state and results are the whole step's.
                if _is_weight(node) or (node.target is ops.mark and next(iter(node.users)).op == "output"):
                    self._fix(node, None)
            elif spec and None not in spec.dims:
                self._fix(node, None)
            if earlier and not self._is_time:
                cut, reason = earlier.layout[self._axis], earlier.reasons[self._axis]
                inherited += [node] if cut and node not in self.fixed else []
                choice = FactorCut(f"d{cut.dim}", cut.owners) if isinstance(cut, Cut) else None
                self._fix(node, choice, self.reasons.get(node, reason))
            if node.target is ops.like and ops.state_of(node) in self.fixed and not self.choices[ops.state_of(node)]:
                self._fix(node, None)
        return by_class, inherited

    def _deal(self, node: fx.Node, name: str, axes: Sequence[str]) -> tuple[Factor, Owners]:
        """This axis's part in cutting a factor by `axes`. A zigzag gives each rank early and late causal queries."""
        zigzags = self._sequences and SEQUENCE_AXIS in axes and self._sequences.is_causal(node, name)
        parts = [axis_size(self._mesh, axis) for axis in axes]
        factor, dealt = self._classes.deal(node, name, parts, axes.index(SEQUENCE_AXIS) if zigzags else None)
        return factor, dealt[axes.index(self._name)]

    def _cut_queries(self, sequences: Sequences) -> None:
        """Spread from attention itself, so that a mask is cut as the queries are, and not as the batch's padding is.

        This also reaches what the batch's cut does not: an image's patches, or text after a `cat` with those.
        """
        for node, name in sequences.queries.items():
            if node not in self.choices:
                self.choices[node] = FactorCut(name, self._deal(node, name, [self._name])[1])
                self.reasons[node] = "the sequence axis"
                self._spread([node])

    def _fix(self, node: fx.Node, choice: Choice, reason: str | None = None) -> None:
        self.choices[node] = choice
        self.fixed.add(node)
        if reason:
            self.reasons[node] = reason

    def _idle_ranks(self, node: fx.Node) -> int:
        choice = self.choices[node]
        return -len({owner for owner, _ in choice.owners.runs}) if isinstance(choice, FactorCut) else 0

    def _spread_class(self, seeds: list[fx.Node], near: list[fx.Node]) -> None:
        claimed = []
        for idle in dict.fromkeys(map(self._idle_ranks, seeds)):
            start = [node for node in seeds + near if self._idle_ranks(node) == idle]
            claimed += self._spread(start)
        claimed += self._spread(near)
        if all(map(_is_weight, seeds)) and self._is_residual_stream(claimed):
            everywhere = dict(self.choices)
            for node in claimed:
                del self.choices[node]
            if self._cost(everywhere) <= self._cost(dict(self.choices)):
                self.choices = everywhere

    def _is_residual_stream(self, claimed: list[fx.Node]) -> bool:
        """Whether the forward pass both normalises over this class and contracts it again and again."""
        contractions = statistics = 0
        for node in claimed:
            needs, made = self._sites.facts[node].placements(self.choices[node])
            if origin_of(node).phase == "forward" and any(isinstance(result, Partial) for result in made):
                # A look-up's indices are cut too, but that does not make it a contraction.
                cut = [need for need, x in zip(needs, operands(node)) if need and type_of(x).is_floating_point()]
                contracts = isinstance(made[0], Partial) and len(cut) > 1
                contractions, statistics = contractions + contracts, statistics + (not contracts)
        return contractions > 1 and statistics > 0

    def _cost(self, choices: dict[fx.Node, Choice]) -> int:
        settled = dict(choices)
        settle(self._sites, settled, self.fixed)
        return communication(self._sites, settled)

    def _is_lowered(self, node: fx.Node) -> bool:
        choice = self.choices[node]
        return isinstance(choice, FactorCut) and choice.factor in self._sites.facts[node].rule.lowered

    def _spread(self, start: Sequence[fx.Node], through_views_only: bool = False) -> list[fx.Node]:
        """Offer the cuts of these ops to their neighbours, both ways, breadth first. Returns the ops that took one."""
        claimed: list[fx.Node] = []
        queue = deque(start)
        undecided: dict[fx.Node, dict[FactorCut, str]] = defaultdict(dict)

        def claim(node: fx.Node, choice: FactorCut, reason: str) -> None:
            self.choices[node], self.reasons[node] = choice, reason
            claimed.append(node)
            undecided.pop(node, None)
            if not through_views_only or is_view(node) or node.target is ops.like:
                (self._shifted if self._shifts(node, choice) else queue).append(node)

        while queue or undecided:
            if not queue:
                claim(*self._break_tie(undecided))
                continue
            node = queue.popleft()
            for neighbour, dims, cut in self._offers(node) if node in self.choices else ():
                if choice := self._accept(neighbour, dims, cut):
                    if not through_views_only and self._is_ambiguous(neighbour, dims, choice):
                        undecided[neighbour].setdefault(choice, self.reasons[node])
                    else:
                        claim(neighbour, choice, self.reasons[node])
        return claimed

    def _is_ambiguous(self, node: fx.Node, dims: Dims, choice: FactorCut) -> bool:
        """Whether the op has the cut's class twice, as `q @ k.mT` has the sequence, and the offer comes with one.

        Such an op waits to follow a value that has both, so that all those large values are cut alike.
        """
        facts = self._sites.facts[node]
        if operator.countOf(facts.sizes.values(), facts.sizes[choice.factor]) == 1:
            return False
        twins = self._classes.twins(node, choice.factor) - facts.whole - facts.rule.windows.keys()
        return bool(twins) and twins.isdisjoint(name for dim in dims for name in dim)

    def _break_tie(self, undecided: dict[fx.Node, dict[FactorCut, str]]) -> tuple[fx.Node, FactorCut, str]:
        """The first op with several offers takes the cut of its result's rows: the queries, not the keys."""
        node = min([node for node, offers in undecided.items() if len(offers) > 1] or undecided)
        order = [name for dims in self._sites.facts[node].results for dim in dims for name in dim]
        choice = min(undecided[node], key=lambda cut: [*order, cut.factor].index(cut.factor))
        return node, choice, undecided[node][choice]

    def _shifts(self, node: fx.Node, choice: FactorCut) -> bool:
        """Whether the op makes a lopsided cut of an even one, as `labels[:, 1:]` does. Such a cut spreads last."""
        windows = self._sites.facts[node].rule.windows
        is_windowed = bool(windows) and any(factor == choice.factor for factor, _ in windows.values())
        return is_windowed and not self._classes.has_sections(node, choice.factor)

    def _offers(self, node: fx.Node) -> Iterator[tuple[fx.Node, Dims, Cut]]:
        """To the neighbours that have no choice yet."""
        sites = self._sites
        needs, made = sites.facts[node].placements(self.choices[node])
        for edge in sites.uses[node]:
            if edge.user not in self.choices and isinstance(cut := made[edge.result], Cut):
                yield edge.user, sites.facts[edge.user].operands[edge.operand], cut
        for edge, need in zip(sites.inputs[node], needs):
            if edge.source not in self.choices and isinstance(need, Cut):
                yield edge.source, sites.facts[edge.source].results[edge.result], need

    def _accept(self, node: fx.Node, dims: Dims, cut: Cut) -> FactorCut | None:
        facts, spec = self._sites.facts[node], marked(node).spec
        if spec and spec.dims[cut.dim] is not None and not self._is_time:
            return None
        choice = facts.factor_cut(dims, cut)
        if choice is None:
            if (facts.fallback or " ".join(dims[cut.dim]) in facts.rule.lowered) and can_lower(node):
                self._blocked.add(node)
            return None
        if self._name == SEQUENCE_AXIS and self._sequences and _is_weight(node):
            # A table of positions stays whole, so that it serves every length.
            return None if self._sequences.is_sequence(node, choice.factor) else choice
        if choice.factor in facts.rule.windows:
            # A window says only part of its factor's cut. Take the factor's own, if that agrees with it.
            factor, start, stop = facts.window(choice.factor)
            cuts = self._cuts_around(node, factor, choice.owners)
            return next((FactorCut(factor, each) for each in cuts if _agrees(each, start, stop, choice.owners)), None)
        return None if choice.factor in facts.rule.lowered and not can_lower(node) else choice

    def _cuts_around(self, node: fx.Node, name: str, window: Owners) -> Iterator[Owners]:
        """The cuts that a factor may have, one of whose windows is cut so. Equal sections can all be cut as that."""
        for axes in dict.fromkeys([*self._nestings, (self._name,)]):
            yield self._deal(node, name, axes)[1]
        if count := self._classes.repeats(node, name, window.size):
            yield window.embed(count, 1)


def _samples_first(classes: list[Factor]) -> list[Factor]:
    """Where all queries meet all passages, the queries claim the scores. Other classes keep their places."""
    rows = iter(sorted((each for each in classes if each.of_rows), key=lambda each: each.within_sample))
    return [next(rows) if each.of_rows else each for each in classes]


def _agrees(owners: Owners, start: int, stop: int, part: Owners) -> bool:
    """The example is asked first: a window with symbols notes guards, which would tie the plan to a few lengths."""
    cases = Substitution(example)((owners, start, stop, part)), (owners, start, stop, part)
    return all(whole.window(begin, end) == given for whole, begin, end, given in cases)


def _elements(node: fx.Node) -> int:
    return sum(example(val.numel()) for val in result_types(node) if val is not None)


def _is_weight(node: fx.Node) -> bool:
    return node.op == "placeholder" and input_of(node).role not in ("batch", "incoming")
