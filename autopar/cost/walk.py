"""Follows the values of a rank's graph as its printed code would, and writes what each line costs on a tape."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from autopar.cost.attention import ATTENTION, attention_work
from autopar.cost.compute import Load, op_load
from autopar.cost.fusion import Fused, fuse
from autopar.cost.strides import Strides
from autopar.cost.tape import ACTIVATIONS, BUFFERS, WEIGHTS, Block, Bytes, Flight, Tape, TapeValue
from autopar.ir.emitted import emitted
from autopar.ir.graph import ShardedGraph
from autopar.ir.printer import INLINED
from autopar.ir.rank_program import RankProgram
from autopar.ir.records import Origin, find, val_of
from autopar.ir.runs import destination
from autopar.ir.traits import is_view

Measure = Callable[[fx.Node, Tensor], Bytes]
"""The size of a tensor that a node makes."""
Handler = Callable[["Walk", fx.Node], Any]

HANDLERS: dict[Any, Handler] = {}
"""For what a rank's code calls beside ATen's ops."""


def handles(*targets: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(targets, handler))
        return handler

    return register


@dataclass
class Rank:
    """What the walks of one rank's step and of its pieces share."""

    graph: ShardedGraph
    program: RankProgram
    coordinates: Sequence[int]
    measure: Measure
    strides: Strides = field(default_factory=Strides)
    loads: dict[Any, Load] = field(default_factory=dict)
    fused: dict[fx.Node, Fused] = field(default_factory=dict)
    totals: dict[str, tuple[Bytes, int]] = field(default_factory=dict)
    """The size and kind of what the loop keeps under each name."""

    def __post_init__(self) -> None:
        self.cluster = self.graph.strategy.machines
        for program in (self.program, *self.program.pieces.values()) if self.graph.strategy.inductor else ():
            self.fused |= fuse(program.graph)


class Walk:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.tape, self.line = rank, Tape(), -1
        self.values: dict[fx.Node, Any] = {}
        self.lingering: list[Block] = []
        self.begin_line(None)

    def begin_line(self, origin: Origin | None) -> None:
        self.line += 1
        self.tape.seconds.append(0.0)
        self.tape.origins.append(origin)

    def run(self, graph: fx.Graph) -> Any:
        """Expects the placeholders' values. Returns what the graph does."""
        for node in graph.nodes:
            if node.op == "output":
                self.begin_line(self.tape.origins[-1])
                return fx.map_arg(node.args[0], self.read)
            if node.op == "get_attr":
                self.values[node] = self.borrowed(val_of(node), BUFFERS)
            elif node.target is operator.getitem:
                self.values[node] = self.values[node.args[0]][node.args[1]]
            elif node.op != "placeholder" and not (node.target in INLINED and len(node.users) == 1):
                self.begin_line(find(node, Origin))
                self.values[node] = self._evaluate(node)

    def read(self, node: Any) -> Any:
        """A node's value, which so lives until this line. A view with one use is only made here, as in the code."""
        if node not in self.values:
            self.values[node] = self._evaluate(node)
        value = self.values[node]
        if type(value) is TapeValue:
            value.block.last = self.line
        elif type(value) is list:
            self.hold(each.block for each in value if type(each) is TapeValue)
        elif type(value) is Flight:
            self.hold(value.held)
        return value

    def hold(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.last = self.line

    def spend(self, load: Load) -> None:
        cluster = self.rank.cluster
        self.tape.seconds[-1] += load.seconds(cluster)
        if cluster.asynchronous and not self.rank.graph.strategy.cuda_graphs:
            self.launch(load.calls * cluster.op_seconds)

    def launch(self, seconds: float) -> None:
        """Time that the host takes."""
        if self.rank.cluster.asynchronous:
            self.tape.launch_seconds += seconds
        else:
            self.tape.seconds[-1] += seconds

    def allocate(self, size: Bytes, kind: int, stays: bool = False) -> Block:
        self.tape.blocks.append(block := Block(size, kind, self.line, self.line, stays))
        return block

    def adopt(self, size: Bytes, kind: int) -> Block:
        """Memory that another tape has allocated, and that this one frees."""
        self.tape.blocks.append(block := Block(size, kind, None, self.line))
        return block

    def borrowed(self, tensor: Tensor, kind: int) -> TapeValue:
        return TapeValue(Block(0, kind, None, stays=True), tensor)

    def new(self, node: fx.Node, val: Tensor, kind: int) -> TapeValue:
        return TapeValue(self.allocate(self.rank.measure(node, val), kind), val)

    def copy(self, node: fx.Node, val: Tensor, kind: int) -> TapeValue:
        self.spend(Load(1, 2 * val.nbytes))
        return self.new(node, val, kind)

    def dense(self, node: Any) -> TapeValue:
        """A node's value, or a contiguous copy of it."""
        value = self.read(node)
        return value if value.tensor.is_contiguous() else self.copy(node, val_of(node), kind_of([value]))

    def _evaluate(self, node: fx.Node) -> Any:
        if node.target in ATTENTION and (size := attention_work(node, self.rank.cluster.asynchronous).working_bytes):
            self.allocate(size, ACTIVATIONS)
        if node in self.rank.fused:
            return self._fused(node, self.rank.fused[node])
        if handler := HANDLERS.get(node.op if node.op == "call_module" else node.target):
            return handler(self, node)
        return self._view(node) if is_view(node) else self._compute(node)

    def _view(self, node: fx.Node) -> Any:
        value, val = self.read(node.args[0]), val_of(node)
        is_plain = len(node.all_input_nodes) == 1 and not node.kwargs
        made = self.rank.strides.viewed(node.target, value.tensor, node.args[1:]) if is_plain else val
        if made is None and isinstance(val, Tensor):
            return self.copy(node, val, kind_of([value]))
        self.spend(Load(0 if self.rank.graph.strategy.inductor else _VIEW_SHARE))
        if isinstance(made, Tensor):
            return TapeValue(value.block, made)
        return [TapeValue(value.block, each) for each in made or val]

    def _fused(self, node: fx.Node, fused: Fused) -> Any:
        """A result that is not stored takes no memory, but what it is computed from lives until its last use."""
        values = [value for value in map(self.read, node.all_input_nodes) if value is not None]
        for value in fused.reads:
            self.read(value)
        self.spend(fused.load)
        if (target := destination(node)) is not None:
            return self.read(target)
        val, kind = val_of(node), kind_of(values)

        def result(index: int, each: Tensor) -> TapeValue:
            if is_view(node):
                return TapeValue(values[0].block, each)
            return self.new(node, each, kind) if index in fused.stored else self.borrowed(each, kind)

        return result(0, val) if isinstance(val, Tensor) else [result(*each) for each in enumerate(val)]

    def _compute(self, node: fx.Node) -> Any:
        out, val, rank = node.kwargs.get("out"), val_of(node), self.rank
        read = (self.read(each) for each in node.all_input_nodes if each is not out)
        values = [value for value in read if value is not None]  # A piece's microbatch is a plain number.
        tensors = [value.tensor for value in values]
        vals = [val] if isinstance(val, Tensor) else val or []
        key = node.target, node.target in ATTENTION and repr(node.kwargs), *map(id, tensors), *map(id, vals)
        if key not in rank.loads:
            arguments: list[fx.Node] = []
            fx.map_arg(node.args, arguments.append)
            given = [self.values[each].tensor for each in arguments if self.values[each] is not None]
            rank.loads[key] = op_load(node, given, rank.cluster)
        self.spend(rank.loads[key])
        if out is not None:
            return self.read(out)
        if emitted(node).in_place:
            widens = any(x.is_floating_point() and x.dtype != val.dtype and x.shape == val.shape for x in tensors)
            if widens and not rank.cluster.asynchronous:  # A CPU's kernel makes a wide copy after all.
                self.copy(node, val, ACTIVATIONS)
            return self.read(node.args[0])
        kind = kind_of(values)

        def result(each: Tensor) -> TapeValue:
            return TapeValue(self.new(node, each, kind).block, rank.strides.computed(node.target, each, tensors))

        made = [None if each is None else result(each) for each in vals]
        return made[0] if isinstance(val, Tensor) else made


_VIEW_SHARE = 0.5
"""A view costs this much of an op's overhead, as it allocates and launches nothing."""


def kind_of(operands: Sequence[TapeValue]) -> int:
    """What is made from weights alone, such as a copy in another dtype, is no activation."""
    for value in operands:
        if value.block.kind not in (WEIGHTS, BUFFERS):
            return ACTIVATIONS
    return BUFFERS if operands else ACTIVATIONS


@handles(torch.ops.aten.copy_.default)
def _copy_into(walk: Walk, node: fx.Node) -> TapeValue:
    target, _ = map(walk.read, node.args[:2])
    walk.spend(Load(1, 2 * target.tensor.nbytes))
    return target
