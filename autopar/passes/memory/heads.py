"""Finds a step's heads by their sizes, and the ops around each that work token by token.

A *head* is a product that widens each token to many classes, which forward then only reduces. An MLP's first product
is none, since another product reads its result. Nor is one for queries, keys and values, whose parts all go on.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autopar.cost.work import product_flops
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, producer, results, shape_of
from autopar.ir.records import FactorCut, choices_of, origin_of, placed, timing_of, type_of
from autopar.ir.traits import traits
from autopar.layout import Cut, Owners, Shape
from autopar.layout.sizes import Size, example
from autopar.layout.substitution import Substitution
from autopar.passes.sharding.lower import can_lower, lower
from autopar.rank.layouts import local_shape
from autopar.rules.facts import Dims, facts_of
from autopar.rules.lookup import Rulebook

aten = torch.ops.aten

_FEWEST_CLASSES = 4096
_FEWEST_LOGITS = 2**24
"""On one rank at a time. Below either, blocks are used only if the strategy asks for them."""
_FEWEST_ROWS_ON_CPU, _MOST_ROWS = 64, 2048
"""Each block reads the weight and adds to its gradient. A GPU needs the most rows to hide that behind the products."""

Cuts = dict[fx.Node, FactorCut]


@dataclass(frozen=True)
class Head:
    """Its sizes are the example's."""

    product: fx.Node
    tokens: int
    hidden: int
    classes: int

    def is_wide(self, value: fx.Node) -> bool:
        """Whether a value that has the tokens is about as large as the logits, as half of their rows still are."""
        return example(type_of(value).numel()) > self.tokens * max(self.hidden, self.classes // 8)

    def block(self, graph: ShardedGraph, own_classes: int) -> tuple[int, int]:
        """The tokens of a block, and the fewest for which a rank with so many of the classes uses blocks."""
        strategy = graph.strategy
        if rows := strategy.logit_block:
            return rows, rows + 1
        on_cpu = graph.device.type == "cpu" and not (strategy.cluster and strategy.cluster.asynchronous)
        rows = min(max(self.hidden // 4, _FEWEST_ROWS_ON_CPU), _MOST_ROWS) if on_cpu else _MOST_ROWS
        # With fewer tokens than hidden units, the total of the weight's gradient costs more than the blocks save.
        return rows, max(2 * rows, self.hidden, _FEWEST_LOGITS // max(1, own_classes))

    def is_reduced(self) -> bool:
        """Whether no product reads the logits, and the narrow values made from them are together much smaller."""
        readers = list(self.readers())
        narrow = [value for node in readers for _, value in results(node) if not self.is_wide(value)]
        left = sum(size for value in narrow if (size := example(type_of(value).numel())) > self.tokens)
        return 3 * left < self.tokens * self.classes and not any(map(product_flops, readers))

    def wide_values(self) -> list[fx.Node]:
        """Of forward."""
        return [value for node in (self.product, *self.readers()) for _, value in results(node) if self.is_wide(value)]

    def readers(self) -> Iterator[fx.Node]:
        """The ops of forward that read the logits, or what is as wide and made from them."""
        seen, waiting = {self.product}, deque([self.product])
        while waiting:
            for _, value in results(waiting.popleft()):
                for user in value.users if self.is_wide(value) else ():
                    if user not in seen and origin_of(user).phase == "forward":
                        seen.add(user)
                        waiting.append(user)
                        yield user


def find_heads(graph: ShardedGraph) -> list[Head]:
    if (asked := graph.strategy.logit_block) == 0 or graph.probed:
        return []
    found = []
    for node in (node for op in (aten.mm, aten.addmm, aten.bmm) for node in graph.calls(op.default)):
        *rows, classes = map(example, shape_of(node))
        if classes >= (2 if asked else _FEWEST_CLASSES) and origin_of(node).phase == "forward":
            head = Head(node, math.prod(rows), example(shape_of(operands(node)[-1])[-2]), classes)
            if classes >= 2 * head.hidden and head.tokens > 1 and head.is_reduced():
                found.append(head)
    return sorted(found, key=lambda head: head.product)


def lower_for_blocks(graph: ShardedGraph) -> ShardedGraph:
    """Define in simpler ops what could not take a part of a large head's tokens.

    Expects no layouts yet. Afterwards such a head has no mean over its tokens, and no op that only lacks a rule:
        mean(logits)   becomes   div(sum(logits), count)
    """
    rulebook = Rulebook()

    def is_in_the_way(head: Head, node: fx.Node) -> bool:
        facts = rulebook(node)
        others = [example(facts.sizes.get(name, 1)) not in (1, head.classes) for name in facts.rule.lowered]
        return (facts.fallback or any(others)) and can_lower(node)

    for head in find_heads(graph):
        if graph.strategy.logit_block or graph.own_batch or head.tokens * head.classes >= _FEWEST_LOGITS:
            users = {user for value in head.wide_values() for user in value.users if not traits(user).sink}
            if nodes := [node for node in sorted(users) if not product_flops(node) and is_in_the_way(head, node)]:
                lower(graph, nodes)
    return graph


class TokenCut:
    """One way to cut a head's tokens into blocks, spread over all ops that make or read a wide value."""

    def __init__(self, graph: ShardedGraph, head: Head, value: fx.Node, dim: int, trips: int) -> None:
        self._graph, self.head, self.trips = graph, head, trips
        self._owners = _blocks_of(value, dim, trips)
        self.cuts: Cuts = {}
        node, position = producer(value)
        waiting = deque([(node, facts_of(node).results[position], Cut(dim, self._owners))])
        while waiting:
            node, dims, cut = waiting.popleft()
            if node not in self.cuts and (choice := self.taken(node, dims, cut)):
                self.cuts[node] = choice
                waiting += self._offers(node)

    def taken(self, node: fx.Node, dims: Dims, cut: Cut) -> FactorCut | None:
        """How an op runs on the blocks of one of its tensors, if it can do so in the head's loop."""
        kind, facts, product = traits(node), facts_of(node), self.head.product
        if node.op != "call_function" or kind.random or (kind.impure and node.target is not ops.mark):
            return None
        if timing_of(node).stage not in (None, timing_of(product).stage) or self._graph.output in node.users:
            return None
        if self._in_microbatches(node) != self._in_microbatches(product):
            return None
        choice = facts.factor_cut(dims, cut)
        if choice is not None and choice.factor in facts.rule.windows:  # As the gradient of `logits[:, :-1]` has.
            factor, start, stop = facts.window(choice.factor)
            fits = facts.sizes[factor] == self._owners.size and self._owners.window(start, stop) == choice.owners
            return FactorCut(factor, self._owners) if fits else None
        return None if choice is None or choice.factor in facts.rule.lowered else choice

    def _in_microbatches(self, node: fx.Node) -> bool:
        return self._graph.microbatches > 1 and isinstance(choices_of(node)[self._graph.time_axis], FactorCut)

    def _offers(self, node: fx.Node) -> Iterator[tuple[fx.Node, Dims, Cut]]:
        for _, value in results(node):
            for user in value.users if self.is_wide(value) else ():
                if choices_of(user):
                    yield user, facts_of(user).operands[operands(user).index(value)], self.made(value)
        if origin_of(node).phase == "forward" and product_flops(node):  # Another head, as a teacher has.
            return
        for value, need in zip(operands(node), facts_of(node).placements(self.cuts[node])[0]):
            source, position = producer(value)
            if isinstance(need, Cut) and self.head.is_wide(value) and choices_of(source):
                yield source, facts_of(source).results[position], need

    def made(self, value: fx.Node) -> Any:
        """What a value is in the loop that makes it. None if none does."""
        node, position = producer(value)
        return facts_of(node).placements(self.cuts[node])[1][position] if node in self.cuts else None

    def is_wide(self, value: fx.Node) -> bool:
        """Whether it is made in blocks, and too large to leave its loop."""
        if not (isinstance(self.made(value), Cut) and self.head.is_wide(value)):
            return False
        return value.target not in (aten.mm.default, aten.bmm.default) or origin_of(value).phase == "forward"

    def needed_whole(self) -> list[fx.Node]:
        """The wide values that some op cannot take in their blocks."""

        def takes_blocks(user: fx.Node, value: fx.Node) -> bool:
            needs = facts_of(user).placements(self.cuts[user])[0] if user in self.cuts else ()
            return bool(needs) and all(need == self.made(value) for x, need in zip(operands(user), needs) if x is value)

        values = [value for node in self.cuts for _, value in results(node) if self.is_wide(value)]
        return [value for value in values if not all(takes_blocks(user, value) for user in value.users)]


def best_cut(graph: ShardedGraph, head: Head, trips: int) -> TokenCut | None:
    """Along the longest dim of `[batch, length]` that leaves nothing whole, or else along their product."""
    count, classes = type_of(head.product).numel(), shape_of(head.product)[-1]
    views = [node for node in head.readers() if node.target is aten.reshape.default]
    views = [node for node in views if type_of(node).numel() == count and shape_of(node)[-1] == classes]
    found = []
    for value in [*sorted(views, key=lambda node: -len(shape_of(node)))[:1], head.product]:
        lengths = held_shape(value)[:-1]
        for dim in sorted(range(len(lengths)), key=lambda dim: -lengths[dim]):
            most = lengths[dim]
            if isinstance(shape_of(value)[dim], Size):  # The last block takes the remainder, which must stay small.
                most = min(most, math.isqrt(2 * most))
            if most > 1 and head.product in (cut := TokenCut(graph, head, value, dim, min(trips, most))).cuts:
                if not cut.needed_whole():
                    return cut
                found.append(cut)
    return min(found, key=lambda cut: len(cut.needed_whole()), default=None)


def held_shape(value: fx.Node) -> Shape:
    """On the first rank, in the example's first microbatch."""
    shape, layout = Substitution(example)((shape_of(value), placed(value).layout))
    return local_shape(shape, layout, [0] * len(layout))


def _blocks_of(value: fx.Node, dim: int, trips: int) -> Owners:
    """Each rank's and each microbatch's share of the dim is dealt over all trips."""
    cuts = [cut.owners for cut in placed(value).layout if isinstance(cut, Cut) and cut.dim == dim]
    whole = Owners.of([(0, shape_of(value)[dim])])
    finest = max([whole, *cuts], key=lambda owners: len(owners.runs) * example(owners.repeat))
    runs: list[tuple[int, int]] = []
    for _, length in finest.runs:
        if isinstance(length, Size):  # All but the last are equal, and so share their code.
            runs += enumerate([*[length // trips] * (trips - 1), length - length // trips * (trips - 1)])
        else:
            runs += Owners.deal(length, [trips])[0].runs
    return Owners.of(runs, finest.repeat)
