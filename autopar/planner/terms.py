"""Sums up a step by what each cost depends on, with no mesh. Repeated layers add to the same few terms."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from torch import Tensor, fx

from autopar.cost.attention import ATTENTION
from autopar.cost.experts import calls_for_experts
from autopar.cost.work import product_flops
from autopar.ir import ops
from autopar.ir.cluster import Cluster
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import ROUTED, own
from autopar.ir.nodes import ancestors, descendants, operands, producer, result_types, results
from autopar.ir.records import input_of, origin_of, type_of, val_of
from autopar.ir.traits import is_view, only_rearranges
from autopar.passes.memory.gathers import LEAST_SAVED_BYTES
from autopar.passes.memory.heads import find_heads
from autopar.passes.pipeline.depths import Depth, OpDepths
from autopar.planner.experts import summed_share, travels
from autopar.planner.groups import Groups, Options
from autopar.planner.recompute import Units
from autopar.rules.experts import EXPERTS
from autopar.rules.facts import Dims

WHOLE, PARTIAL = -1, -2
"""What a value is on an axis, if it is not cut on a group."""


class Quantity(enum.IntEnum):
    """Seconds, and then bytes, of one rank that ran all stages on the whole batch."""

    FORWARD = 0
    BACKWARD = enum.auto()
    PER_CALL = enum.auto()
    """What each microbatch pays again: the latencies of ops and of collectives."""
    PER_EXPERT = enum.auto()
    """What is added to that where each expert takes a call of its own. A rank pays for those that it has."""
    REDUCTION = enum.auto()
    """Of the gradients, which backward does not wait for."""
    SCATTER = enum.auto()
    """The same under ZeRO, where the data axis scatters them first."""
    HEAVIEST = enum.auto()
    """Of the longest run of ops that one stage must have, such as an output head with the loss."""
    WEIGHTS = enum.auto()
    SHARDABLE_WEIGHTS = enum.auto()
    TRAINED = enum.auto()
    SHARDABLE_TRAINED = enum.auto()
    SHARDABLE_FIRST = enum.auto()
    """Of the first trained weight to be used. Its gradient comes last, so no compute hides its traffic."""
    CASTS = enum.auto()
    """What forward keeps that comes from weights alone, and so does not shrink with the microbatch."""
    SHARDABLE_CASTS = enum.auto()
    SAVED = enum.auto()
    """What else it keeps for backward."""
    KEPT = enum.auto()
    """What it keeps if all layers are recomputed."""
    PASSING = enum.auto()
    """What backward needs on top of that."""
    LOGITS = enum.auto()
    """In place of those three: what a large head would take if it did not run in blocks."""


class Move(NamedTuple):
    """A value and one kind of use. `made` and `needed` have an entry for each of the two ops' options."""

    maker: Options
    made: tuple[int, ...]
    user: Options
    needed: tuple[int, ...]
    amount: Quantity
    again: bool = False
    """Whether this is backward's repeat of a move in forward, of which only the gathers run."""
    in_ring: bool = False
    """Whether these are an attention's keys or values, or their gradients, which on `cp` move beside its compute."""


class Trip(NamedTuple):
    """Rows that go to their experts, or back."""

    options: Options
    """Of a routed op, with the experts first."""
    carried: frozenset[int]
    """Those of them that divide the rows' bytes."""
    amount: Quantity


class CostTerms:
    def __init__(self, graph: ShardedGraph, groups: Groups, units: Units, cluster: Cluster, has_stages: bool) -> None:
        self.loads: dict[tuple[Options, frozenset[int]], np.ndarray] = defaultdict(lambda: np.zeros(len(Quantity)))
        """By an op's options, and those of them that divide the amounts."""
        self.moves: dict[Move, np.ndarray] = defaultdict(lambda: np.zeros(2))
        """Their bytes and their number."""
        self.trips: dict[Trip, np.ndarray] = defaultdict(lambda: np.zeros(2))
        """The same."""
        self._sites, self._units, self._cluster = groups.sites, units, cluster
        self._options, self._with_experts = groups.options, groups.with_experts
        self._weighted = descendants(graph.parameter_nodes)
        """What depends on a parameter."""
        self._stored: set[fx.Node] = set()
        """The inputs and their views, which forward does not have to keep."""
        self._heaviest = _heaviest_depth(graph) if has_stages else set()
        self._batched = descendants(node for node in graph.placeholders if input_of(node).role != "state")
        """What depends on the batch."""
        trained = set(graph.gradient_names)
        for node in self._sites.nodes:
            if node.op == "placeholder" or (is_view(node) and self._sites.inputs[node][0].source in self._stored):
                self._stored.add(node)
            if node.op == "placeholder" and input_of(node).role == "state":
                self._add_weight(node, input_of(node) in graph.parameters, input_of(node).name in trained)
            elif node.op == "call_function" and node.target not in (ops.mark, ops.like):
                self._add_op(node)
        if weights := [node for node in graph.placeholders if input_of(node).name in trained and node.users]:
            first = min(weights, key=lambda node: (min(node.users), node))
            self._load(first, None)[Quantity.SHARDABLE_FIRST] += type_of(first).nbytes
        heads = {head: head.tokens / head.block(graph, head.classes)[1] for head in find_heads(graph)}
        self.logit_blocks = max([1.0, *heads.values()])
        """How many times the batch has the fewest tokens for which a head runs in blocks."""
        self._logits = {value for head, blocks in heads.items() if blocks >= 1 for value in head.wide_values()}
        self._add_saved()
        self._add_moves()
        self._add_trips()

    def _load(self, node: fx.Node, dims: Dims | None) -> np.ndarray:
        """The amounts that shrink as a tensor with these dims does or, for None, as the op's work does."""
        options = self._seen(node, dims)
        carried = options if dims is None else (g for g in self._placed(node, dims, WHOLE) if g != WHOLE)
        return self.loads[tuple(options), frozenset(carried)]

    def _seen(self, node: fx.Node, dims: Dims | None) -> dict[int, str]:
        """An op's options, as they bear on its work or on a tensor with these dims."""
        if node in self._with_experts and (dims is None or dims[:1] == ((EXPERTS,),)):
            return self._with_experts[node]
        return self._options[node]

    def _placed(self, node: fx.Node, dims: Dims, otherwise: int) -> tuple[int, ...]:
        windows = self._sites.facts[node].rule.windows
        names = {windows.get(name, (name,))[0] for dim in dims for name in dim}
        return tuple(group if name in names else otherwise for group, name in self._seen(node, dims).items())

    def _add_weight(self, node: fx.Node, is_parameter: bool, is_trained: bool) -> None:
        load, size = self._load(node, None), type_of(node).nbytes
        load[Quantity.WEIGHTS] += size
        load[Quantity.SHARDABLE_WEIGHTS] += size * is_parameter
        load[[Quantity.TRAINED, Quantity.SHARDABLE_TRAINED]] += size * is_trained

    def _add_op(self, node: fx.Node) -> None:
        facts, cluster, origin = self._sites.facts[node], self._cluster, origin_of(node)
        load = self._load(node, None)
        load[Quantity.PER_CALL] += cluster.op_seconds
        if is_view(node):
            return
        if node.target in ROUTED and product_flops(node):
            weights = type_of(operands(node)[1] if node.target is own.routed_mm.default else node)
            load[Quantity.PER_EXPERT] += calls_for_experts(weights, cluster) * cluster.op_seconds
        phases = [Quantity.BACKWARD] if origin.phase != "forward" or origin.region else []
        phases += [Quantity.FORWARD] if origin.phase == "forward" else []
        values = [type_of(value) for value in operands(node)]
        for phase in [*phases, Quantity.HEAVIEST] if node in self._heaviest else phases:
            load[phase] += flops / cluster.flops(values[0].dtype) if (flops := product_flops(node)) else 0
            if flops and cluster.asynchronous:  # It moves its tensors while it multiplies.
                continue
            for val, dims in zip([*values, *result_types(node)], [*facts.operands, *facts.results]):
                self._load(node, dims)[phase] += 0 if val is None else val.nbytes / cluster.memory_bandwidth
        options = self._options[node]
        statistics = tuple(PARTIAL if name in facts.rule.lowered else WHOLE for name in options.values())
        if PARTIAL in statistics and not facts.linear and not product_flops(node):  # Such as a softmax's maximum.
            self.moves[Move(tuple(options), statistics, (), (), phases[-1])] += (0, 2)

    def _add_saved(self) -> None:
        owners: dict[fx.Node, fx.Node] = {}  # For each value of forward, the one whose memory it uses.
        saved, kept = set(), set()
        for node in self._sites.nodes:
            if origin_of(node).phase != "forward" or node in self._stored:
                continue
            for _, value in results(node):
                owner = owners[value] = owners.get(operands(node)[0], value) if is_view(node) else value
                made = origin_of(owner)
                for user in (origin_of(user) for user in value.users):
                    needed = user.phase == "backward" or bool(user.region)
                    if needed and not (made.region and made.region == user.region):
                        saved.add(owner)
                    unit = self._units.index(user.module)
                    if (needed and unit is None) or unit not in (None, self._units.index(made.module)):
                        kept.add(owner)
        tensors = [value for value in owners if owners[value] is value and isinstance(val_of(value), Tensor)]
        batched = (value for value in tensors if producer(value)[0] in self._batched)
        largest = max(batched, key=lambda value: type_of(value).nbytes, default=None)
        for value in tensors:
            node, position = producer(value)
            load, size = self._load(node, self._sites.facts[node].results[position]), type_of(value).nbytes
            if value in self._logits:
                load[Quantity.LOGITS] += size * ((value in saved) + 2 * (value is largest))
            elif node in self._batched:
                shares = value in saved, value in kept, 2 * (value is largest)
                load[[Quantity.SAVED, Quantity.KEPT, Quantity.PASSING]] += np.multiply(shares, size)
            else:
                load[[Quantity.CASTS, Quantity.SHARDABLE_CASTS]] += size * (value in saved)

    def _add_moves(self) -> None:
        sites, found = self._sites, []
        for node in (node for node in sites.nodes if node in self._weighted):
            end = self._end_of_sum(node)
            is_gradient = end.target is ops.like and origin_of(end).phase == "backward"
            by_use: dict[tuple[int, tuple[int, ...], bool], Move] = {}
            for edge in sites.uses[node]:
                given, taken = sites.facts[node].results[edge.result], sites.facts[edge.user].operands[edge.operand]
                maker, made = tuple(self._seen(node, given)), self._placed(node, given, PARTIAL)
                user, needed = tuple(self._seen(edge.user, taken)), self._placed(edge.user, taken, WHOLE)
                phase = Quantity.FORWARD if origin_of(edge.user).phase == "forward" else Quantity.BACKWARD
                if (maker, made) != (user, needed):
                    in_ring = _is_key(edge.user, edge.operand) or (
                        node.target is own.attention_backward.default and edge.result > 0
                    )
                    move = Move(
                        maker, made, user, needed, Quantity.REDUCTION if is_gradient else phase, in_ring=in_ring
                    )
                    first = by_use.setdefault((edge.result, user + needed, False), move)
                    if first.amount == Quantity.FORWARD and self._is_gathered_again(node, edge.result, edge.user):
                        by_use[edge.result, user + needed, True] = move._replace(amount=Quantity.BACKWARD, again=True)
            part = summed_share(sites, node) if node.target is own.routed_mm.default else 1
            found += [(move, result_types(node)[result], part, end) for (result, *_), move in by_use.items()]
        terms = Counter((move, end) for move, *_, end in found)
        for move, val, part, end in found:
            size = 0 if val is None else val.nbytes * part
            if val is not None and move.amount == Quantity.REDUCTION:  # It is reduced after its cast to more precision.
                size = max(size, val.numel() * type_of(end).itemsize)
            self.moves[move] += np.array([size, 1]) / terms[move, end]

    def _add_trips(self) -> None:
        for travel in travels(self._sites):
            node, facts, size = travel.op, self._sites.facts[travel.op], travel.value.nbytes
            dims, origin = facts.results[0] if travel.is_result else facts.operands[0], origin_of(node)
            phases = [Quantity.FORWARD] if origin.phase == "forward" else []
            phases += [Quantity.BACKWARD] if origin.phase != "forward" or origin.region else []
            carried = frozenset(self._placed(node, dims, WHOLE)) - {WHOLE}
            for phase in phases:
                self._load(node, dims)[phase] += 2 * size / self._cluster.memory_bandwidth  # To sort them.
                if node in self._with_experts:
                    self.trips[Trip(tuple(self._with_experts[node]), carried, phase)] += (size, 1)

    def _is_gathered_again(self, node: fx.Node, result: int, user: fx.Node) -> bool:
        """Whether a result is a large activation that backward reads by way of this user."""
        val = result_types(node)[result]
        if node not in self._batched or val is None or val.nbytes < LEAST_SAVED_BYTES:
            return False
        readers = ancestors([user], lambda each: each.users if only_rearranges(each) else ())
        return any(origin_of(each).phase == "backward" for each in readers)

    def _end_of_sum(self, node: fx.Node) -> fx.Node:
        """Terms that are only added up, as the gradients from q, k and v, share one reduction."""
        while len(uses := self._sites.uses[node]) == 1:
            node, facts = uses[0].user, self._sites.facts[uses[0].user]
            if not (only_rearranges(node) or facts.rule.additive):
                break
        return node


def _is_key(node: fx.Node, operand: int) -> bool:
    return node.target in ATTENTION and operand - (node.target is not own.attention.default) in (1, 2)


def _heaviest_depth(graph: ShardedGraph) -> set[fx.Node]:
    depths, flops = OpDepths(graph).of, Counter[Depth]()
    for node, depth in depths.items():
        flops[depth] += product_flops(node)
    heaviest = max(flops, key=flops.__getitem__, default=None)
    return {node for node, depth in depths.items() if depth == heaviest}
