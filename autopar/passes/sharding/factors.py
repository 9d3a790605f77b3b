"""Finds which dims are made of the same factors, with no mesh. This gives a spec's dim its meaning."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import fx

from autopar.layout import Owners
from autopar.layout.sizes import example, examples
from autopar.passes.sharding.sites import Sites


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
        self._find_sections(sites)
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

    def _find_sections(self, sites: Sites) -> None:
        ranges: dict[Factor, dict[tuple[int, int], Factor]] = defaultdict(dict)
        for node in sites.nodes:
            facts, own = sites.facts[node], self._factors[node]
            for name in facts.rule.windows:
                whole, start, stop = facts.window(name)
                if 0 < stop - start < own[whole].size:
                    _unify([ranges[own[whole].root()].setdefault((start, stop), own[name])], [own[name]])
                elif stop > start:
                    _unify([own[whole]], [own[name]])
        for factor, found in ranges.items():
            bounds = sorted(found, key=examples)
            if [start for start, _ in bounds] + [factor.size] == [0] + [stop for _, stop in bounds]:
                factor.root().sections = [found[bound] for bound in bounds]


def _deal(factor: Factor, parts: Sequence[int]) -> tuple[Factor, list[Owners]] | None:
    """Cut the outermost part of `factor` that no op needs whole, whether or not it divides."""
    leaves = factor.leaves()
    for index, leaf in enumerate(leaves):
        if leaf.needed_whole or example(leaf.size) < 2:
            continue
        units = leaf.size
        if leaf.sections:
            sections = [dealt for section in leaf.sections if (dealt := _deal(section, parts))]
            if len(sections) < len(leaf.sections):
                continue
            chosen, per_axis = sections[0][0], [Owners.join(each) for each in zip(*(o for _, o in sections))]
        else:
            # With more ranks than units, as with few key-value heads, the cut spans the next factors too.
            for inner in leaves[index + 1 :]:
                if example(units) >= math.prod(parts) or inner.needed_whole or inner.sections:
                    break
                units *= inner.size
            chosen, per_axis = leaf, Owners.deal(units, parts)
        outer = math.prod(before.size for before in leaves[:index])
        return chosen, [owners.embed(outer, factor.size // (outer * units)) for owners in per_axis]
    return None
