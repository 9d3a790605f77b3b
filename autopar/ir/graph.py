"""The one graph that all ranks share: a functional torch.fx graph on global shapes.

An op with several results is followed by one `getitem` node for each result in use. A *value* is a node that
stands for one tensor. `ir/records.py` has what passes know about each node.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Graph, Node

from autopar import torch_private
from autopar.ir import ops
from autopar.ir.nodes import (
    copy_of,
    op_name,
    operands,
    ring_of,
    shape_of,
)
from autopar.ir.records import (
    ONCE,
    Input,
    NodeRecord,
    Origin,
    Role,
    Timing,
    attach,
    input_of,
    marked,
    origin_of,
    placed,
    resharded,
    set_val,
    timing_of,
    val_of,
)
from autopar.ir.strategy import Strategy
from autopar.ir.timetable import Timetable
from autopar.ir.traits import is_collective
from autopar.layout import Cut, Layout, Mesh, Owners
from autopar.layout.layout import with_placement
from autopar.layout.mesh import DATA_AXIS, PIPELINE_AXIS, SEQUENCE_AXIS, with_time
from autopar.layout.sizes import Sizes


class Pin(NamedTuple):
    """What `ap.stage` said about a module, and where."""

    stage: int
    source: str


@dataclass(frozen=True)
class Update:
    """What the step must know of the optimizer that ends it."""

    names: Collection[str]
    """Of the parameters that the optimizer has."""
    elementwise: Collection[str]
    """Those of `names` that can be stepped in parts."""
    needs_norm: bool
    trained: Collection[str] = ()
    """Those of `names` that require a gradient."""
    state: Mapping[str, int] = field(default_factory=dict)
    """How many tensors of each one's size the optimizer keeps."""


class Ending(NamedTuple):
    """What a plan for the ordinary loop does about backward, which the user's autograd starts."""

    results: frozenset[int]
    """The results that get a gradient."""
    defers: bool = False
    """Whether each data rank keeps its own term of a gradient, where the strategy allows, to be reduced later."""


class LogitBlocks(NamedTuple):
    """A head that runs in blocks of tokens. Its sizes are the first rank's, in the example's first microbatch."""

    origin: Origin
    tokens: int
    classes: int
    trips: int
    times: int
    """How often the step computes each logit."""
    also_whole: bool
    """Whether the logits exist whole all the same, as when the step returns them."""


@dataclass
class ShardedGraph:
    """The graph and what holds for all of it."""

    fx: fx.Graph
    mesh: Mesh
    device: torch.device
    strategy: Strategy = field(default_factory=Strategy)
    constants: dict[str, Tensor] = field(default_factory=dict)
    parameters: frozenset[Input] = frozenset()
    """The placeholders of state that are no buffers."""
    gradient_names: Sequence[str] = ()
    """The parameter of each gradient in the output."""
    loss_index: int | None = None
    """Which of the results is the loss."""
    input_layouts: dict[Input, Layout] = field(default_factory=dict)
    """After completion. Unlike the nodes' layouts, these include cuts by axes of size 1."""
    written: Sequence[Input] = ()
    """The batch and borrowed tensors that the step changes, in the order of the output."""
    pins: dict[str, Pin] = field(default_factory=dict)
    """By the module's name."""
    microbatches: int = 1
    """As many as the strategy asks for, if the batch has the rows."""
    coupling: Mapping[str, str] | None = None
    """If most of the model runs on the whole batch all the same: where, why and the fix, as a warning's details."""
    part_rows: Sequence[int] = ()
    """Of each microbatch, if they are independent and repeat this graph."""
    shorter: Graph | None = None
    """Where those differ, once no symbol stands for them: the same nodes, with the sizes of the shorter ones."""
    sizes: Sizes | None = None
    """The symbols in its shapes, if it serves calls of different sizes."""
    inner_trips: tuple[int, ...] = ()
    """The sizes of further time axes. Ops that are cut on one run in a loop, within those of the axes before it."""
    logit_blocks: tuple[LogitBlocks, ...] = ()
    timetable: Timetable | None = None
    update: Update | None = None
    """Without one, the step returns its gradients."""
    probed: bool = False
    """Whether this is a plan for `verify`, which has no stages."""
    own_batch: bool = False
    """Whether this is one data rank's step on a batch of its own, as under `ap.wrap`."""
    incoming: Mapping[int, Input] = field(default_factory=dict)
    """In the ordinary loop: the placeholder of each result's gradient, by the result's position."""
    is_linear: bool = False
    """Whether backward is torch's own, with no hook or `Function`, and so linear in the incoming gradients."""
    ending: Ending | None = None
    unreached: frozenset[int] = frozenset()
    """The results that backward would compute, but does not reach from those of `ending`. They are zeros."""
    deferred: Mapping[str, Layout] = field(default_factory=dict)
    """The gradients of which each data rank returns its own term, and how each is stored once it is reduced."""

    @property
    def pauses(self) -> bool:
        """Whether ranks stop after forward, for the incoming gradients. A loop or a CUDA graph cannot, and guesses."""
        is_straight = self.microbatches == self.pipeline_size == 1 and not self.strategy.cuda_graphs
        return is_straight and bool(self.incoming) and self.update is None and not self.probed

    @property
    def keeps_sweep(self) -> bool:
        """Whether a sweep is forward itself, and no copy of it. GPipe holds all microbatches anyway."""
        return self.pipeline_size > 1 and self.strategy.schedule == "gpipe"

    @property
    def has_own_rows(self) -> bool:
        """Whether the data ranks compute apart, so that nothing is cut on their axis."""
        return self.own_batch or self.strategy.sync is not None

    @property
    def axes(self) -> Mesh:
        """What a layout has an entry for: the mesh's axes and, if there are loops, the time axes."""
        return with_time(self.mesh, self.microbatches, self.inner_trips)

    @property
    def time_axis(self) -> int:
        """The first after the mesh's: that of the microbatches."""
        return len(self.mesh.names)

    @property
    def time_axes(self) -> range:
        return range(self.time_axis, len(self.axes.names))

    @property
    def pipeline_axis(self) -> int:
        return self.mesh.names.index(PIPELINE_AXIS)

    @property
    def pipeline_size(self) -> int:
        return self.mesh.shape[self.pipeline_axis] if PIPELINE_AXIS in self.mesh.names else 1

    @property
    def replicas(self) -> int:
        """How many take this step, each on its own weights and rows. Nothing is cut on the data axis then."""
        return self.mesh.shape[self.mesh.names.index(DATA_AXIS)] if self.strategy.sync else 1

    @property
    def replica_axes(self) -> tuple[str, ...]:
        """Along which the ranks of one replica differ."""
        return tuple(name for name, size in zip(self.mesh.names, self.mesh.shape) if name != DATA_AXIS and size > 1)

    @property
    def token_axes(self) -> set[int]:
        """`cp` and those that cut experts. How they cut a wrapped module's batch depends on its rows and length."""
        routes = filter(is_collective, self.calls(ops.route))
        named = {at for at, name in enumerate(self.mesh.names) if name == SEQUENCE_AXIS and self.mesh.shape[at] > 1}
        return named.union(*(resharded(node).step.axes for node in routes))

    def coordinate_of(self, stage: int) -> int:
        return stage % self.pipeline_size

    def runs_on(self, node: Node, coordinates: Sequence[int]) -> bool:
        """Whether the rank at `coordinates` takes part in an op, or holds a placeholder."""
        stage = timing_of(node).stage
        if stage is None:
            return True
        started = operands(node)[0] if node.target is ops.wait else node
        sender = resharded(started).sender if started.target is ops.send else None
        return coordinates[self.pipeline_axis] in (self.coordinate_of(s) for s in (stage, sender) if s is not None)

    def stored(self, value: Node) -> Layout:
        """How the runtime holds a state or gradient. To be on one stage is to be cut with a single owner."""
        layout, stage = placed(value).layout[: self.time_axis], timing_of(value).stage
        if stage is None:
            return layout
        owners = Owners(((self.coordinate_of(stage), shape_of(value)[0]),))
        return with_placement(layout, self.pipeline_axis, Cut(0, owners))

    def carried(self) -> dict[Node, Node]:
        """With independent microbatches: the placeholders that each changes for the next, and their next values."""
        if self.microbatches == 1 or not self.strategy.independent_microbatches:
            return {}
        inputs = {input_of(node): node for node in self.placeholders}
        found = dict(zip(map(inputs.__getitem__, self.written), self.outputs[2]))
        found |= (node.args for node in self.calls(ops.write))
        return {node: value for node, value in found.items() if not marked(node).rows}

    def is_shorter(self, microbatch: int) -> bool:
        return self.shorter is not None and self.part_rows[microbatch] < self.part_rows[0]

    def collective_axes(self) -> set[tuple[str, ...]]:
        """Every set of axes on which some rank communicates."""
        named = {resharded(node).step.peers(self.mesh) for node in self.fx.nodes if is_collective(node)}
        named |= {(SEQUENCE_AXIS,)} if any(map(ring_of, self.fx.nodes)) else set()
        named |= {(PIPELINE_AXIS,)} if self.pipeline_size > 1 else set()
        if self.own_batch and self.token_axes:  # Another data rank's longer rows may need these.
            named |= {(self.mesh.names[axis],) for axis in self.token_axes}
            named |= {tuple(name for name in self.replica_axes if name != PIPELINE_AXIS)}
        return named | ({(DATA_AXIS,), self.replica_axes} - {()} if self.replicas > 1 else set())

    def sort_pieces(self) -> None:
        """Put the pieces in order, and keep the order within each."""
        if self.microbatches > 1 or self.pauses:
            body = [node for node in self.fx.nodes if node.op not in ("placeholder", "output")]
            for node in sorted(body, key=lambda node: timing_of(node).piece.order):
                self.output.prepend(node)

    @property
    def placeholders(self) -> list[Node]:
        return list(self.fx.find_nodes(op="placeholder"))

    def inputs(self, role: Role) -> list[Node]:
        """The placeholders with this `Input.role`."""
        return [node for node in self.placeholders if input_of(node).role == role]

    @property
    def parameter_nodes(self) -> list[Node]:
        return [node for node in self.placeholders if input_of(node) in self.parameters]

    def calls(self, target: Any) -> list[Any]:
        """The nodes that call this op, in order. Their type is left open, as only the op says what `args` holds."""
        return self.fx.find_nodes(op="call_function", target=target)

    @property
    def output(self) -> Node:
        return self.fx.output_node()

    @property
    def outputs(self) -> tuple[list[Node], list[Node], list[Node]]:
        """The results, the gradients, and the new values of the batch and borrowed tensors that the step writes."""
        return self.output.args[0]  # type: ignore[return-value]

    def ops(self) -> Iterator[Node]:
        """Every node but the `getitem`s, in order."""
        return (node for node in self.fx.nodes if node.target is not operator.getitem)

    def add(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        val: Any,
        origin: Origin,
        timing: Timing = ONCE,
        *records: NodeRecord,
    ) -> Node:
        """Make a node at the graph's insertion point, which is after the output unless `fx.inserting_before` moves it.

        Once there are layouts, `records` must have a `Placed`. From `find_loops` on, `ONCE` is outside the loop.
        """
        node = torch_private.create_node(self.fx, "call_function", target, op_name(target), tuple(args), {})
        return attach(set_val(node, val), origin, timing, *records)

    def add_beside(self, model: Node, target: Callable[..., Any], args: Sequence[Any], *records: NodeRecord) -> Node:
        """Make a node with the type, origin and timing of `model`, unless `records` has others."""
        return self.add(target, args, val_of(model), origin_of(model), timing_of(model), *records)

    def copy(self) -> ShardedGraph:
        made = replace(self, fx=copy_of(self.fx), shorter=self.shorter and copy_of(self.shorter))
        return replace(made, constants=dict(self.constants), input_layouts=dict(self.input_layouts))

    def remove_unused(self) -> None:
        """Erase what the output does not need. Placeholders stay, and so do ops that exist only for their effect."""
        for node in reversed(self.fx.nodes):
            if not node.users and node.op in ("call_function", "get_attr") and val_of(node) is not None:
                self.fx.erase_node(node)
