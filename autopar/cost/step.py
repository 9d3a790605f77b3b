"""The tape of a rank's whole step: its inputs, its update, and its loop, whose pieces are walked once for all calls."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from autopar.cost import experts, ring  # noqa: F401  They register handlers.
from autopar.cost.compute import Load, product_load, update_load
from autopar.cost.messages import mark_gradient, replica_spreads
from autopar.cost.tape import (
    ACTIVATIONS,
    BUFFERS,
    GRADIENTS,
    OPTIMIZER_STATE,
    WEIGHTS,
    Block,
    Bytes,
    Tape,
    TapeEvent,
    TapeValue,
)
from autopar.cost.walk import Measure, Rank, Walk, handles
from autopar.ir.graph import ShardedGraph
from autopar.ir.rank_program import RankProgram
from autopar.ir.records import has_val, input_of, origin_of, type_of, val_of
from autopar.ir.types import tensor_type
from autopar.layout.mesh import PIPELINE_AXIS
from autopar.rank import averaging, collectives, loop
from autopar.rank.recipe import Recipe


def stage_ranks(graph: ShardedGraph) -> tuple[int, ...]:
    """One rank of each stage: the first on the other axes, which has the largest shards."""
    return graph.mesh.groups([PIPELINE_AXIS] if graph.pipeline_size > 1 else [])[0]


def step_tape(graph: ShardedGraph, program: RankProgram, rank: int, measure: Measure | None = None) -> Tape:
    """Of a step after the first, when the optimizer has its state."""
    walk = _StepWalk(Rank(graph, program, graph.mesh.coordinates(rank), measure or (lambda _, val: val.nbytes)))
    walk.take_inputs()
    _, gradients, _ = walk.run(program.graph)
    for gradient in gradients:
        mark_gradient(gradient)
    walk.hold(walk.lingering)
    for node, line in walk.last_calls.items():
        for value in walk.values[node]:
            if isinstance(value, TapeValue):
                value.block.last = max(value.block.last, line)
    return walk.tape


@dataclass(frozen=True, eq=False)
class Bundle:
    """Values on their way to a piece. Equal bundles are one object, whichever microbatch they belong to."""

    blocks: tuple[tuple[Bytes | None, int], ...]
    """The size and kind of each. None: a bundle that is used later has this block too, and frees it."""
    values: tuple[tuple[int, Tensor], ...]

    def opened(self, walk: Walk) -> list[TapeValue]:
        blocks = [Block(0, k, None, stays=True) if size is None else walk.adopt(size, k) for size, k in self.blocks]
        return [TapeValue(blocks[index], tensor) for index, tensor in self.values]


class _StepWalk(Walk):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.last_calls: dict[fx.Node, int] = {}
        """For each bundle that all microbatches share, the last line that uses it."""
        self._bundles: dict[Any, Bundle] = {}
        self._pieces: dict[Any, tuple[Tape, list[Any]]] = {}

    def take_inputs(self) -> None:
        graph, program = self.rank.graph, self.rank.program
        nodes, shared = program.graph.find_nodes(op="placeholder"), graph.placeholders
        self.values.update(dict.fromkeys(nodes))
        tensors = [node for node in nodes if has_val(node)]
        for node, index in zip(tensors, program.inputs):
            kind = WEIGHTS if input_of(shared[index]).role in ("state", "borrowed") else ACTIVATIONS
            self._take(node, kind)
        fills = program.graph.find_nodes(op="call_function", target=averaging.fill_bucket)
        side_buffers = {node.args[1] for node in fills}
        for node in tensors[len(program.inputs) :]:
            self._take(node, BUFFERS if node in side_buffers else GRADIENTS)
        if fills and graph.strategy.sync and graph.strategy.sync.precision == "uint8":
            hosts, local = replica_spreads(self)[1]
            ring = 3 * sum(self.values[node].block.size for node in tensors if node in side_buffers)
            self.allocate(ring * (hosts * local > 1), BUFFERS, stays=True)
        self.launch(self.rank.cluster.call_seconds)

    def _take(self, node: fx.Node, kind: int) -> None:
        self.values[node] = value = self.new(node, val_of(node), kind)
        value.block.stays = True
        self.launch(self.rank.cluster.op_seconds)

    @functools.cached_property
    def _call_counts(self) -> Counter[Any]:
        return Counter(node.target for node in self.rank.program.graph.nodes if node.op == "call_module")

    def call(self, node: Any) -> list[Any]:
        piece, shared = self.rank.program.pieces[node.target].graph, node.args[3]
        given = [self.read(each) for each in node.args[4:]]
        given = [each if isinstance(each, Bundle) else self._handed_over(each) for each in given]
        takers = {item.args[1]: next(iter(item.users), item) for item in node.users}
        order = tuple(sorted(takers, key=takers.__getitem__, reverse=True))
        self.spend(Load(2))
        if self._call_counts[node.target] == 1:
            # What the last microbatch starts is awaited after the loop, so it must be on the step's own tape.
            returned = self._run_piece(self, piece, self.values[shared], given)
            self.last_calls[shared] = self.line
            kept = [index for index in order if takers[index].target is loop.drain]
            return self._sorted_out(returned, order, kept)
        self.last_calls[shared] = self.line
        key = node.target, self._starts_totals(piece), order, *given
        if key not in self._pieces:
            walk = Walk(self.rank)
            lent = [
                walk.borrowed(v.tensor, v.block.kind) if isinstance(v, TapeValue) else v for v in self.values[shared]
            ]
            self._pieces[key] = walk.tape, self._sorted_out(self._run_piece(walk, piece, lent, given), order, [])
        tape, bundles = self._pieces[key]
        self.tape.events.append(TapeEvent(self.line, call=tape))
        return bundles

    def _run_piece(self, walk: Walk, piece: fx.Graph, shared: list[Any], given: list[Bundle]) -> list[Any]:
        walk.values.update(zip(piece.find_nodes(op="placeholder"), [None, None, None, shared, *given]))
        return walk.run(piece)

    def _starts_totals(self, piece: fx.Graph) -> bool:
        if piece not in self._pieces:
            adds = (node for node in piece.nodes if node.target in (loop.accumulate, loop.accumulate_product))
            self._pieces[piece] = Tape(), [node.args[1] for node in adds][:1]
        return any(name not in self.rank.totals for name in self._pieces[piece][1])

    def _sorted_out(self, returned: list[Any], order: Sequence[int], kept: Sequence[int]) -> list[Any]:
        """A block that several bundles have goes with the one that is used last."""
        bundles = [list(values) for values in returned]
        spared = {value.block for index in kept for value in bundles[index] if isinstance(value, TapeValue)}
        handed = {index: self._handed_over(bundles[index], spared) for index in order if index not in kept}
        return [handed.get(index, values) for index, values in enumerate(bundles)]

    def _handed_over(self, values: Sequence[TapeValue], spared: Any = ()) -> Bundle:
        blocks = {block: index for index, block in enumerate(dict.fromkeys(value.block for value in values))}
        sizes = tuple((None if block.stays or block in spared else block.size, block.kind) for block in blocks)
        for block in blocks:
            block.stays |= block not in spared
        key = sizes, tuple((blocks[value.block], id(value.tensor)) for value in values)
        return self._bundles.setdefault(key, Bundle(sizes, tuple((blocks[v.block], v.tensor) for v in values)))


@handles("call_module")
def _call(walk: Any, node: Any) -> list[Any]:
    if node.graph is walk.rank.program.graph and walk.rank.graph.microbatches > 1:
        return walk.call(node)
    # One trip of an inner loop is walked in place. Its totals start anew each time that the loop runs.
    body, (_, trip, _, shared) = walk.rank.program.pieces[node.target].graph, node.args
    for each in body.nodes if trip == 0 else ():
        if each.target in (loop.accumulate, loop.accumulate_product):
            walk.rank.totals.pop(each.args[1], None)
    outer = walk.values
    walk.values = dict(zip(body.find_nodes(op="placeholder"), [None, None, None, walk.read(shared)]))
    walk.run(body)
    walk.values = outer
    walk.read(shared)
    return []


@handles(loop.bundle, loop.drain)
def _bundle(walk: Walk, node: Any) -> list[Any]:
    if not isinstance(node.args[0], fx.Node):
        return [each and walk.read(each) for each in node.args[0]]
    given = walk.values[node.args[0]]
    return given.opened(walk) if isinstance(given, Bundle) else given


@handles(loop.new_totals, loop.carry)
def _nothing(walk: Walk, node: fx.Node) -> None:
    for each in node.all_input_nodes:
        walk.read(each)


@handles(loop.carried)
def _carried(walk: Walk, node: fx.Node) -> TapeValue:
    return walk.read(node.args[2])


@handles(loop.accumulate, loop.accumulate_product)
def _accumulate(walk: Walk, node: Any) -> None:
    name, terms = node.args[1], [walk.read(each) for each in node.args[2:]]
    is_first, val = name not in walk.rank.totals, terms[0].tensor
    kind = GRADIENTS if origin_of(node).phase == "backward" else ACTIVATIONS
    if len(terms) == 2:
        walk.spend(product_load(val, terms[1].tensor))
        val = tensor_type((val.shape[0], terms[1].tensor.shape[1]), val.dtype)
        size = walk.rank.measure(node, val)
    else:
        size = walk.rank.measure(node.args[2], val) * (2 if val.is_floating_point() and val.itemsize == 2 else 1)
    if "out" in node.kwargs:
        walk.read(node.kwargs["out"])
        size = 0
    block = terms[0].block
    is_kept = is_first and len(terms) == 1 and block.size == size and val.is_contiguous()
    if is_kept and block.first is not None and not block.stays:
        block.kind, block.stays = kind, True
    elif is_first:
        walk.allocate(size, kind, stays=True)
    if len(terms) == 1:
        walk.spend(Load(1, 0 if is_kept else (3 - is_first) * val.nbytes))
    walk.rank.totals[name] = size, kind


@handles(loop.total)
def _total(walk: Walk, node: Any) -> TapeValue:
    val = val_of(node)
    size, kind = walk.rank.totals.get(node.args[1], (0, ACTIVATIONS))
    block = walk.adopt(size, kind)
    return walk.copy(node, val, kind) if val.is_floating_point() and val.itemsize < 4 else TapeValue(block, val)


@handles(loop.collect)
def _collect(walk: Walk, node: Any) -> None:
    value = walk.read(node.args[2])
    if value.block.first is not None and not value.block.stays and value.block.size == value.tensor.nbytes:
        value.block.kind, value.block.stays = ACTIVATIONS, True
    else:
        walk.allocate(walk.rank.measure(node.args[2], value.tensor), ACTIVATIONS, stays=True)


@handles(loop.collected)
def _collected(walk: Walk, node: fx.Node) -> TapeValue:
    whole = walk.copy(node, val_of(node), ACTIVATIONS)
    walk.adopt(whole.block.size, ACTIVATIONS)
    return whole


@handles(collectives.sum_of_squares)
def _sum_of_squares(walk: Walk, node: Any) -> TapeValue:
    tensors = [walk.read(each).tensor for each in node.args[0]]
    walk.spend(Load(len(tensors) + 3, sum(tensor.nbytes for tensor in tensors)))
    return walk.new(node, val_of(node), ACTIVATIONS)


@handles(Recipe)
def _recipe(walk: Walk, node: fx.Node) -> TapeValue:
    walk.lingering += [walk.read(each).block for each in node.all_input_nodes]
    return walk.borrowed(val_of(node), ACTIVATIONS)


@handles(collectives.pause)
def _pause(walk: Walk, node: Any) -> list[TapeValue]:
    fx.map_arg(node.args, walk.read)
    return [walk.new(node, val, ACTIVATIONS) for val in val_of(node)]


@handles(collectives.optimizer_step)
def _update(walk: Walk, node: Any) -> None:
    scales, update = len(node.args) > 2, walk.rank.graph.update
    assert update is not None
    for name, (param, grad) in node.args[1].items():
        copies, tensor = update.state.get(name, 0), walk.read(param).tensor
        mark_gradient(walk.read(grad))
        mark_gradient(walk.dense(grad))
        walk.spend(update_load(tensor, copies, scales))
        state = walk.allocate(copies * walk.rank.measure(param, type_of(param)), OPTIMIZER_STATE, stays=True)
        state.first = 0
