"""A rule bound to one call's shapes: what follows from cutting each of its factors."""

from __future__ import annotations

import copy
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from autopar.ir.records import Choice, FactorCut, KeepPartial, NodeRecord, PairCut, RoutedCut, find, require
from autopar.layout import Cut, Owners, Partial, Placement
from autopar.layout.layout import Routed
from autopar.rules.rule import Call, Rule

Dim = tuple[str, ...]
Dims = tuple[Dim, ...]


Placements = tuple[tuple[Placement, ...], tuple[Placement, ...]]


class Facts(NodeRecord):
    """The factors of every operand and result of a call. Raises ValueError if the rule does not fit the shapes."""

    def __init__(self, rule: Rule, call: Call, *, fallback: bool = False) -> None:
        self.fallback = fallback
        """Whether the op has no rule, and so runs whole."""
        left, right = _sides(rule.notation)
        entries = [*_parse(left, call.inputs, "i"), *_parse(right, call.outputs, "o")]
        tensors = [*call.inputs, *call.outputs]
        self.sizes = _solve_sizes(entries, tensors, dict(rule.sizes))
        self.rule = rule = _without_empty_reductions(rule, self.sizes)
        ranged = {*rule.sizes, *rule.windows, *(factor for factor, _ in rule.windows.values())}
        kept = {name for name, size in self.sizes.items() if size != 1 or name in ranged}
        bound = [self._bind(entry, tensor, kept) for entry, tensor in zip(entries, tensors)]
        present = [index for index, tensor in enumerate(call.inputs) if tensor is not None]
        self.operands: tuple[Dims, ...] = tuple(bound[index] for index in present)
        self.results: tuple[Dims, ...] = tuple(bound[len(call.inputs) :])
        self.whole = {*rule.whole, *(name for name in self.sizes if name.startswith("_"))}
        for entry in bound:
            names = [name for dim in entry for name in dim]
            self.whole.update(name for name in names if names.count(name) > 1)
        groups = [*((index,) for index in rule.linear_in), *([tuple(rule.additive)] if rule.additive else [])]
        self.linear = [tuple(map(present.index, group)) for group in groups if set(group) <= set(present)]
        self._placements: dict[Choice, Placements] = {}
        self._factor_cuts: dict[tuple[Dim, Owners], FactorCut | None] = {}

    def placements(self, choice: Choice) -> Placements:
        """What the operands must be, and what the results then are, on an axis where the op makes this choice."""
        known = self._placements.get(choice)
        if known is None:
            known = self._placements[choice] = self._derive(choice)
        return known

    def substituted(self, substitution: Callable[[Any], Any]) -> Facts:
        """The same factors, with other sizes for their symbols."""
        made, rule = copy.copy(self), self.rule
        made.sizes, made._placements, made._factor_cuts = substitution(self.sizes), {}, {}
        resize = rule.resize and (lambda local: substitution(rule.resize(local)))  # type: ignore[misc]
        made.rule = replace(rule, sizes=substitution(rule.sizes), windows=substitution(rule.windows), resize=resize)
        return made

    def factor_cut(self, dims: Dims, cut: Cut) -> FactorCut | None:
        """The cut of one factor that amounts to `cut` on a tensor with these dims, if the op allows one."""
        if (key := (dims[cut.dim], cut.owners)) not in self._factor_cuts:
            self._factor_cuts[key] = self._factor_cut(*key)
        return self._factor_cuts[key]

    def _factor_cut(self, dim: Dim, of_dim: Owners) -> FactorCut | None:
        for factor in dim:
            owners = of_dim.factor(*self._around(dim, factor))
            if owners is not None and factor not in self.whole:
                return _shared(FactorCut(factor, owners))
        return None

    def window(self, name: str) -> tuple[str, int, int]:
        factor, start = self.rule.windows[name]
        return factor, start, start + self.sizes[name]

    def owners_of(self, factor: str, choice: Choice) -> Owners | None:
        """How `choice` cuts a factor or window."""
        if not isinstance(choice, FactorCut):
            return None
        if isinstance(choice, PairCut) and factor == choice.passed.factor:
            return choice.passed.owners
        if factor in self.rule.windows:
            factor, start, stop = self.window(factor)
            return choice.owners.window(start, stop) if factor == choice.factor else None
        return choice.owners if factor == choice.factor else None

    def _derive(self, choice: Choice) -> Placements:
        if isinstance(choice, KeepPartial):
            needs = tuple(Partial() if index in choice.operands else None for index in range(len(self.operands)))
            return needs, (Partial(),) * len(self.results)
        reduced = None if choice is None else Partial(self.rule.reduce)
        return (
            tuple(self._cut(dims, choice) for dims in self.operands),
            tuple(self._cut(dims, choice) or reduced for dims in self.results),
        )

    def _cut(self, dims: Dims, choice: Choice) -> Cut | None:
        for index, dim in enumerate(dims):
            for factor in dim:
                if isinstance(choice, RoutedCut) and factor == choice.factor:
                    return Routed(index, choice.owners, choice.passed.owners)
                if (owners := self.owners_of(factor, choice)) is not None:
                    return _shared(Cut(index, owners.embed(*self._around(dim, factor))))
        return None

    def _around(self, dim: Dim, factor: str) -> tuple[int, int]:
        sizes, at = [self.sizes[name] for name in dim], dim.index(factor)
        return math.prod(sizes[:at]), math.prod(sizes[at + 1 :])

    def _bind(self, entry: Dims, tensor: Tensor | None, kept: set[str]) -> Dims:
        bound = []
        for dim, size in zip(entry, () if tensor is None else tensor.shape):
            product = math.prod(self.sizes[name] for name in dim)
            if size not in (1, product):
                raise ValueError(f'"{" ".join(dim)}" is {product} long in one place and {size} in another')
            bound.append(tuple(name for name in dim if name in kept) if size == product else ())
        return tuple(bound)


@functools.lru_cache(maxsize=4096)
def _shared(cut: Any) -> Any:
    """One object for equal cuts, so that comparing two layouts mostly ends at their identity."""
    return cut


def facts_of(node: fx.Node) -> Facts:
    return require(node, Facts)


def runs_whole(node: fx.Node) -> bool:
    """Whether the op has been found to have no rule."""
    return (facts := find(node, Facts)) is not None and facts.fallback


def _without_empty_reductions(rule: Rule, sizes: dict[str, int]) -> Rule:
    """Only the op itself knows its value over no elements, where a maximum or a mean has none."""
    empty = [name for name, size in sizes.items() if not size and (name in rule.lowered or rule.reduce != "sum")]
    if not empty:
        return rule
    return replace(rule, whole=[*rule.whole, *empty], lowered=[name for name in rule.lowered if name not in empty])


def _sides(notation: str) -> list[str]:
    sides = notation.split("->")
    if len(sides) != 2:
        raise ValueError('it needs exactly one "->"')
    return sides


def _parse(side: str, tensors: Sequence[Tensor | None], label: str) -> list[Dims]:
    """The dims of each tensor. Those of "..." are named from the back, as they broadcast, and each "_" apart."""
    texts = side.split(",") if tensors or side.strip() else []
    if len(texts) != len(tensors):
        raise ValueError(f'"{side.strip()}" describes {len(texts)} tensors, but there are {len(tensors)}')
    entries = []
    for index, (text, tensor) in enumerate(zip(texts, tensors)):
        entry = [tuple(token.strip("()").split()) for token in re.findall(r"\([^()]*\)|[^\s()]+", text)]
        if tensor is not None and ("...",) in entry:
            at, count = entry.index(("...",)), tensor.ndim - len(entry) + 1
            entry[at : at + 1] = [(f".{back}",) for back in range(count, 0, -1)]
        if tensor is not None and len(entry) != tensor.ndim:
            raise ValueError(f'"{text.strip()}" does not fit a tensor of shape {list(tensor.shape)}')
        named = ((f"_{label}{index}.{at}",) if dim == ("_",) else dim for at, dim in enumerate(entry))
        entries.append(() if tensor is None else tuple(named))
    return entries


def _solve_sizes(entries: list[Dims], tensors: list[Tensor | None], sizes: dict[str, int]) -> dict[str, int]:
    sized = [pair for entry, tensor in zip(entries, tensors) if tensor is not None for pair in zip(entry, tensor.shape)]
    for dim, size in sized:
        if len(dim) == 1 and sizes.get(dim[0], 1) == 1:
            sizes[dim[0]] = size
    # A dim of size 1 may only broadcast, so it comes last. The second round uses the sizes that the first found.
    products = sorted((pair for pair in sized if len(pair[0]) > 1), key=lambda pair: pair[1] == 1)
    for dim, size in products * 2:
        unknown = [name for name in dim if name not in sizes]
        if len(unknown) == 1:
            sizes[unknown[0]] = size // max(1, math.prod(sizes[name] for name in dim if name in sizes))
    if missing := sorted({name for dim, _ in products for name in dim} - set(sizes)):
        raise ValueError(f"the shapes do not give the size of {missing[0]}")
    return sizes
