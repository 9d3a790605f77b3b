"""Finds which dims are made of the same factors, with no mesh. This gives a spec's dim its meaning."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import fx

from autopar.ir.nodes import ancestors, descendants, sample_dim, shape_of
from autopar.ir.records import input_of, origin_of
from autopar.layout import Owners
from autopar.layout.sizes import example
from autopar.passes.sharding.sites import Sites
from autopar.rules.facts import Facts


@dataclass(eq=False, slots=True)
class Factor:
    """A class of factors in a union-find. One that a view has split stands for its two parts."""

    size: int
    same_as: Factor | None = None
    parts: tuple[Factor, Factor] | None = None
    needed_whole: bool = False
    sections: list[Factor] = field(default_factory=list)
    """The ranges that slices or a `cat` tile it with, such as a fused weight's q, k and v."""
    carriers: int = 0
    """How many values have it."""
    of_rows: bool = False
    """Whether it is a factor of a batch tensor's rows, a section of one, or has one as a section."""
    within_sample: bool = False
    """Whether the step combines its rows while it keeps others apart, as it does a query's passages."""

    def root(self) -> Factor:
        root = self
        while root.same_as:
            root = root.same_as
        if root is not self:
            self.same_as = root
        return root

    def leaves(self) -> list[Factor]:
        root = self.root()
        return [leaf for part in root.parts for leaf in part.leaves()] if root.parts else [root]

    def tree(self) -> Iterator[Factor]:
        """Its leaves, and those of their sections."""
        for leaf in self.leaves():
            yield leaf
            for section in leaf.sections:
                yield from section.tree()


Ranges = dict[tuple[int, int], Factor]
"""What slices take of a factor, or a `cat` builds it from, by start and stop."""


def _unify(first: Sequence[Factor], second: Sequence[Factor]) -> None:
    """Equate two products, outermost factor first. Stops where they do not nest, as 6x4 and 4x6."""
    left = [factor for factor in reversed(first) if factor.size != 1]
    right = [factor for factor in reversed(second) if factor.size != 1]
    while left and right:
        a, b = left.pop().root(), right.pop().root()
        if example(a.size) < example(b.size):
            a, b, left, right = b, a, right, left
        if a is b:
            continue
        if not b.size:
            return
        if a.parts or b.parts:
            left += a.parts[::-1] if a.parts else [a]
            right += b.parts[::-1] if b.parts else [b]
        elif a.size == b.size:
            a.same_as = b
        elif a.size % b.size != 0:
            return
        else:
            a.parts = (b, Factor(a.size // b.size))
            left.append(a.parts[1])


class _OwnFactors(dict[str, Factor]):
    """Of one op, by name. Each starts a class of its own when it is first asked for."""

    __slots__ = ("sizes",)

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes

    def __missing__(self, name: str) -> Factor:
        return self.setdefault(name, Factor(self.sizes[name]))


class FactorClasses:
    """Llama's query rows come out as [kv, group, d], and GPT-2's fused columns as three sections of [heads, d]."""

    def __init__(self, sites: Sites) -> None:
        self._factors: dict[fx.Node, _OwnFactors] = {}
        for node in sites.nodes:
            self._factors[node] = self._joined(sites, node)
        self._find_samples(sites, _tiled(self._ranges(sites), self._batch_rows(sites)))
        carried, whole = list[Factor](), set[Factor]()
        for node, own in self._factors.items():
            facts = sites.facts[node]
            # A ramp is made whole and sliced for free, and an op with no rule is gathered for however it is cut.
            if facts.whole and facts.operands and not facts.fallback:
                whole.update(own[name] for name in facts.whole if name in facts.sizes)
            carried += [own[name] for dims in facts.results for dim in dims for name in dim]
        for factor in whole:
            for leaf in factor.leaves():
                leaf.needed_whole = True
        for factor, count in Counter(carried).items():
            for leaf in factor.leaves():
                leaf.carriers += count

    def _joined(self, sites: Sites, node: fx.Node) -> _OwnFactors:
        """An op's factors, in the classes of its operands'."""
        facts = sites.facts[node]
        own = _OwnFactors(facts.sizes)
        for edge, dims in zip(sites.inputs[node], facts.operands):
            theirs = self._factors[edge.source]
            for made, used in zip(sites.facts[edge.source].results[edge.result], dims):
                if len(made) == len(used) == 1:  # Most dims just pass on, and need no factor of their own.
                    given = theirs[made[0]].root()
                    is_same = not given.parts and given.size == facts.sizes[used[0]] and example(given.size) > 1
                    if is_same and own.setdefault(used[0], given) is given:
                        continue
                if made and used:
                    _unify([own[name] for name in used], [theirs[name] for name in made])
        return own

    def deal(
        self, node: fx.Node, name: str, parts: Sequence[int], zigzag: int | None = None
    ) -> tuple[Factor, list[Owners]]:
        """Cut one of an op's factors over nested axes of these sizes. Also returns the class that is cut."""
        factor = self._factors[node][name]
        outermost = factor.leaves()[0]
        dealt = Owners.deal(outermost.size, parts, zigzag)
        plain = outermost, [owners.embed(1, factor.size // max(1, outermost.size)) for owners in dealt]
        return (_deal(factor, parts) if zigzag is None else None) or plain

    def factor(self, node: fx.Node, name: str) -> Factor:
        return self._factors[node][name]

    def twins(self, node: fx.Node, name: str) -> set[str]:
        """The op's other factors of the same class, as the keys' positions are to the queries'."""
        own = self._factors[node]
        root = own[name].root()
        return {other for other in own.sizes if other != name and own[other].root() is root}

    def has_sections(self, node: fx.Node, name: str) -> bool:
        return bool(self._factors[node][name].root().sections)

    def repeats(self, node: fx.Node, name: str, part: int) -> int | None:
        """How many sections the factor has, if all have this size."""
        sections = self._factors[node][name].root().sections
        return len(sections) if sections and all(each.size == part for each in sections) else None

    def samples(self, node: fx.Node) -> int:
        """Into how many parts a batch tensor's rows can go. Rows that belong together count once."""
        return _samples(self._factors[node][f"d{sample_dim(node)}"])

    def _ranges(self, sites: Sites) -> dict[Factor, Ranges]:
        ranges: dict[Factor, Ranges] = defaultdict(dict)
        for node in sites.nodes:
            facts, own = sites.facts[node], self._factors[node]
            for name in facts.rule.windows:
                whole, start, stop = facts.window(name)
                if 0 < stop - start < own[whole].size:
                    _unify([ranges[own[whole].root()].setdefault((start, stop), own[name])], [own[name]])
                elif stop > start:
                    _unify([own[whole]], [own[name]])
        return ranges

    def _batch_rows(self, sites: Sites) -> list[Factor]:
        batch = [node for node in sites.settled if node.op == "placeholder" and input_of(node).role == "batch"]
        given = [self._factors[node][f"d{sample_dim(node)}"] for node in batch if shape_of(node)]
        return [factor for factor in given if example(factor.size) > 1]

    def _find_samples(self, sites: Sites, rows: set[Factor]) -> None:
        """Rows may be [2, pairs] or [queries, passages]. The samples are the factor that outlasts the others.

        Rewards that are compared in groups, or a metric, bind no rows: they can run before or after the microbatches.
        """
        for leaf in rows:
            leaf.of_rows = True
        if len(rows) < 2:
            return
        results, gradients, _ = sites.graph.outputs
        binding = descendants(sites.graph.parameter_nodes) & ancestors(gradients or results)
        for node in sites.nodes:
            if node in binding and node.op == "call_function" and origin_of(node).phase == "forward":
                for leaf in _combined_rows(sites.facts[node], self._factors[node]):
                    leaf.within_sample = True


def _combined_rows(facts: Facts, own: _OwnFactors) -> list[Factor]:
    """Those that an op reduces, picks from or pairs with themselves, if it keeps other rows apart."""
    kept = {name for dims in facts.results for dim in dims for name in dim} - {*facts.whole, *facts.rule.lowered}
    names = kept.union(name for dims in facts.operands for dim in dims for name in dim)
    for window, (whole, _) in facts.rule.windows.items():
        names.discard(window)
        kept = kept - {whole} if facts.sizes[window] == 1 else kept | {whole}
        names.add(whole)
    found = {(name, leaf) for name in names for leaf in own[name].tree() if leaf.of_rows}
    counts = Counter(leaf for _, leaf in found)
    apart = {leaf for name, leaf in found if name in kept and counts[leaf] == 1}
    return [leaf for leaf in counts if leaf not in apart] if apart else []


def _tiled(ranges: dict[Factor, Ranges], given: list[Factor]) -> set[Factor]:
    """Give the factors their sections. Returns those that are then `of_rows`, for these rows of the batch."""
    rows = {leaf for factor in given for leaf in factor.leaves()}
    for factor in [factor for factor in ranges if factor.root().parts]:
        for (start, _), picked in list(ranges[factor].items()):
            _range_of_parts(factor, start, picked, rows, ranges)
            rows = {leaf for each in given for leaf in each.leaves()}
    for factor, found in ranges.items():
        _tile(factor, found)
    rows = {leaf for factor in given for leaf in factor.tree()}
    joined = (factor.root() for factor in ranges if not factor.root().parts)
    return rows | {factor for factor in joined if not rows.isdisjoint(factor.tree())}


def _tile(factor: Factor, ranges: Ranges) -> None:
    """Give the factor its shortest ranges as sections, if those tile it and each other range is some of them."""
    bounds = sorted({bound for each in ranges for bound in each}, key=example)
    shortest = list(itertools.pairwise(bounds))
    if [bounds[0], bounds[-1]] != [0, factor.size] or not ranges.keys() >= set(shortest):
        return
    for (start, stop), tiled in [((0, factor.size), factor), *ranges.items()]:
        if len(within := shortest[bounds.index(start) : bounds.index(stop)]) > 1:
            tiled.root().sections = [ranges[each] for each in within]


def _range_of_parts(
    factor: Factor, start: int, picked: Factor, rows: set[Factor], ranges: dict[Factor, Ranges]
) -> None:
    """Of rows that a view has split, a range is one of an outer part. Half of [2, n] is the n at one index."""
    leaves, is_given = factor.leaves(), not rows.isdisjoint(picked.leaves())
    for index in range(1, len(leaves)):
        size = math.prod(leaf.size for leaf in leaves[index:])
        if start % size != 0 or picked.size % size != 0:
            continue
        if picked.size == size and (is_given or not rows.isdisjoint(leaves[index:])):
            _unify(leaves[index:], [picked])
            for outer in leaves[:index]:
                outer.root().within_sample = True
        elif is_given and index == 1:
            bounds = start // size, (start + picked.size) // size
            _unify([ranges[leaves[0]].setdefault(bounds, Factor(picked.size // size)), *leaves[1:]], [picked])
        return


def _can_cut(leaves: list[Factor]) -> Iterator[int]:
    """The places of those that no op needs whole. Of the rows only the samples count, and those in any case."""
    rows = [leaf for leaf in leaves if leaf.of_rows]
    samples = min(rows, key=lambda leaf: (leaf.within_sample, leaf.needed_whole), default=None)
    for index, leaf in enumerate(leaves):
        is_picked = leaf.within_sample and samples is not None
        if example(leaf.size) > 1 and (leaf is samples or not (leaf.of_rows or leaf.needed_whole or is_picked)):
            yield index


def _samples(factor: Factor) -> int:
    leaves = factor.leaves()
    for index in _can_cut(leaves):
        if (sections := leaves[index].sections) and all(example(each.size) > 1 for each in sections):
            return max(map(_samples, sections), key=example)
        inner = itertools.takewhile(lambda leaf: _can_span(leaf) and not leaf.within_sample, leaves[index + 1 :])
        return math.prod(leaf.size for leaf in (leaves[index], *inner))
    return factor.size


def _can_span(inner: Factor) -> bool:
    return not (inner.needed_whole or inner.sections)


def _deal(factor: Factor, parts: Sequence[int]) -> tuple[Factor, list[Owners]] | None:
    """Cut the outermost part of `factor` that can be cut, whether or not it divides."""
    leaves = factor.leaves()
    for index in _can_cut(leaves):
        leaf = leaves[index]
        units, outer = leaf.size, math.prod(before.size for before in leaves[:index])
        if leaf.sections:
            sections = [dealt for section in leaf.sections if (dealt := _deal(section, parts))]
            if len(sections) < len(leaf.sections):
                continue
            chosen, per_axis = sections[0][0], [Owners.join(each) for each in zip(*(o for _, o in sections))]
        else:
            # With more ranks than units, as with few key-value heads, the cut spans the next factors too.
            # A sample's rows part only where the major axis would have idle ranks, and so never in time.
            for inner in itertools.takewhile(_can_span, leaves[index + 1 :]):
                if example(units) >= math.prod(parts[:1] if inner.within_sample else parts):
                    break
                units *= inner.size
            if leaf.of_rows and 2 * example(units) <= parts[0] and all(map(_can_span, leaves[:index])):
                units, outer = units * outer, 1  # Rows of [2, pairs], with half of the ranks idle.
            chosen, per_axis = leaf, Owners.deal(units, parts)
        return chosen, [owners.embed(outer, factor.size // (outer * units)) for owners in per_axis]
    return None
