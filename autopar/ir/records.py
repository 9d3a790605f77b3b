"""What is known about a node: one typed record for each stage of the compiler.

    record      on                       made by               read by
    a type      every node               the trace             `type_of`, or `val_of` if it may be a list or None
    Origin      every node               the trace             `origin_of`
    Timing      every shared node        the trace             `timing_of`; it is `ONCE` until `place_stages`
    Input       placeholders             the trace             `input_of`
    Marked      placeholders and marks   the trace             `marked`
    Facts       ops of the trace         a `Rulebook`          `facts_of`, in `rules/facts.py`
    Completed   ops of the trace         `complete_cuts`       `completed`
    Placed      every shared node        `partition_ops`       `placed`
    Resharded   slices and collectives   `insert_reshards`     `resharded`
    Carried     totals and their terms   `find_loops`          `carried_on`
    Loop        loops                    `insert_loops`        `require`
    Emitted     nodes of a rank's graph  `emit`                `emitted`, in `ir/emitted.py`

A reader raises where its record is missing, so no pass can skip a node by accident; `find` is for a record that only
some nodes have. Records are frozen, since copies of a node share them. No other file touches `node.meta`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from torch import Tensor
from torch.fx import Node

from autopar.ir.reasons import Reason
from autopar.ir.timetable import OUTSIDE_LOOP, Part, Piece
from autopar.layout import GroupCut, Layout, Mesh, Owners, Spec
from autopar.layout.mesh import Subaxis

Phase = Literal["forward", "backward", "update"]
Role = Literal["batch", "state", "borrowed", "number", "incoming", "gradient"]
StepKind = Literal["slice", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send", "broadcast"]


class NodeRecord:
    """A node has at most one of each subclass."""

    key: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.key = cls.__name__.lower()


_R = TypeVar("_R", bound=NodeRecord)


def attach(node: Node, *records: NodeRecord) -> Node:
    for record in records:
        node.meta[record.key] = record
    return node


def detach(node: Node, kind: type[NodeRecord]) -> None:
    node.meta.pop(kind.key, None)


def find(node: Node, kind: type[_R]) -> _R | None:
    return node.meta.get(kind.key)


def require(node: Node, kind: type[_R]) -> _R:
    assert kind.key in node.meta, f"{node} has no {kind.__name__} record"
    return node.meta[kind.key]


def amend(node: Node, kind: type[NodeRecord], **changes: Any) -> None:
    """Change some fields of a node's record. `Marked` and `Emitted` start out empty."""
    attach(node, replace(node.meta.get(kind.key) or kind(), **changes))  # type: ignore[type-var]


def copy_records(source: Node, target: Node) -> None:
    target.meta.update(source.meta)


def map_records(node: Node, change: Callable[[Any], Any]) -> None:
    """Also changes its type."""
    node.meta = {key: change(value) for key, value in node.meta.items()}


def val_of(node: Node) -> Any:
    """A meta tensor for a value, a list of them for an op with several results, and None for one that has none."""
    return node.meta.get("val")


def type_of(value: Node) -> Tensor:
    """A meta tensor with the value's dtype and shape: the global one in the shared graph, the local one in a rank's."""
    return value.meta["val"]


def has_val(node: Node) -> bool:
    return "val" in node.meta


def set_val(node: Node, val: Any) -> Node:
    node.meta["val"] = val  # Under fx's own key, where users' tools look for it.
    return node


@dataclass(frozen=True)
class Origin(NodeRecord):
    """Where an op comes from. A backward op has the line, module and position of its forward op."""

    source: str = ""
    module: str = ""
    phase: Phase = "forward"
    region: int = 0
    """The number of the recomputed region that it is in, if any."""
    again: bool = False
    """Whether this is a forward op that backward runs again."""
    position: int = 0
    """Counts the traced calls."""


def origin_of(node: Node) -> Origin:
    return node.meta["origin"]


@dataclass(frozen=True)
class Loop(NodeRecord):
    axis: int
    """A time axis, whose coordinates are the trips."""
    trips: int
    number: int
    """Tells the loops of a step apart."""
    outer: Loop | None

    def contains(self, node: Node) -> bool:
        return self in timing_of(node).loops


@dataclass(frozen=True)
class Carried(NodeRecord):
    axis: int
    """The time axis of the loop over which an `accumulate` and its `total` run."""


def carried_on(node: Node) -> int:
    return node.meta["carried"].axis


@dataclass(frozen=True)
class Timing(NodeRecord):
    """On which stage an op runs, and with which microbatches. Equal for ops that run together."""

    stage: int | None = None
    """None: it runs on all stages."""
    part: Part = "before"
    last: bool = False
    """Whether it is in a piece of the loop, but runs only with that piece's last microbatch."""
    loop: Loop | None = None
    """After `insert_loops`: the innermost loop that it is in."""

    @property
    def loops(self) -> list[Loop]:
        found = [self.loop] if self.loop else []
        while found and found[-1].outer:
            found.append(found[-1].outer)
        return found

    @property
    def piece(self) -> Piece:
        return Piece(self.part, self.stage or 0)

    @property
    def repeats(self) -> bool:
        return self.part not in OUTSIDE_LOOP and not self.last

    def awaited(self) -> Timing:
        """Of the wait for a collective with this timing."""
        return Timing(self.stage, "between" if self.part == "sweep" else "after") if self.last else self


ONCE = Timing()


def timing_of(node: Node) -> Timing:
    return node.meta["timing"]


@dataclass(frozen=True)
class Input(NodeRecord):
    """A placeholder's tensor: part of the batch, state that the program owns, a tensor that it only borrows from
    the user at each call, or a number from the runtime: the key of the random draws, or the loss scale.

    In the ordinary loop also the gradient that autograd brings for a result, or a weight's gradient that is handed over
    to be reduced or stepped.
    """

    name: str
    role: Role


KEY = Input("key", "number")
LOSS_SCALE = Input("loss_scale", "number")


def input_of(placeholder: Node) -> Input:
    return placeholder.meta["input"]


class Earlier(NamedTuple):
    """Where an earlier compile has put a weight."""

    layout: Layout
    reasons: tuple[str | None, ...]
    """For each axis: the spec that its cut came from."""
    stage: int | None
    """None: on all stages."""


@dataclass(frozen=True)
class Marked(NodeRecord):
    """What is settled about a placeholder or a mark before completion begins."""

    asked: Spec | None = None
    """The user's spec."""
    spec: Spec | None = None
    """That, with what the planner, the data axis and microbatches add."""
    earlier: Earlier | None = None
    rows: int | None = None
    """In the batch of an independent microbatch: it stands for each run of so many rows of a longer tensor."""
    purpose: str = ""
    """What to call the node in a collective's reason."""
    selects: bool = False
    """Whether the prologue computes it, with a row for each element that a mask selects."""


_UNMARKED = Marked()


def marked(node: Node) -> Marked:
    return node.meta.get("marked", _UNMARKED)


@dataclass(frozen=True)
class FactorCut:
    """Each rank runs the op on its part of a factor."""

    factor: str
    owners: Owners


@dataclass(frozen=True)
class PairCut(FactorCut):
    """The op needs all of a second factor, which stays cut all the same."""

    passed: FactorCut


class RingCut(PairCut):
    """The second factor's parts go round the ranks."""


class RoutedCut(PairCut):
    """The first factor is rows, which have gone from their `owners` to the ranks that have their experts."""


@dataclass(frozen=True)
class KeepPartial:
    """Each rank runs the op on its terms of these operands, and the results stay partial sums."""

    operands: tuple[int, ...]


Choice = FactorCut | KeepPartial | None
"""What an op does on one mesh axis. None: every rank computes all of it."""


@dataclass(frozen=True)
class Completed(NodeRecord):
    choices: tuple[Choice, ...]
    """For each of the graph's axes."""
    reasons: tuple[str | None, ...] = ()
    """For each axis of the mesh: the spec that its choice came from."""


def completed(node: Node) -> Completed:
    return node.meta["completed"]


def choices_of(node: Node) -> tuple[Choice, ...]:
    """Empty for a node that completion never saw: a `getitem`, or what a later pass has added."""
    record = node.meta.get("completed")
    return record.choices if record else ()


@dataclass(frozen=True)
class Placed(NodeRecord):
    layout: Layout
    """Of a value. Empty for an op with no result, or with several."""
    needs: tuple[Layout, ...]
    """For each operand, the layout that it must have. Empty for the few ops that take any."""

    @staticmethod
    def alike(layout: Layout, operands: int = 1) -> Placed:
        """Of an op whose result is laid out as all its operands are."""
        return Placed(layout, (layout,) * operands)


NO_VALUE = Placed((), ())


def placed(node: Node) -> Placed:
    try:
        return node.meta["placed"]
    except KeyError:
        raise AssertionError(f"{node} has no Placed record, which every node needs from partition_ops on") from None


@dataclass(frozen=True)
class LayoutStep:
    """One change of layout. An all-reduce may span any axes, and a gather or a scatter of one dim `dp` and `cp`."""

    kind: StepKind
    axes: tuple[int, ...]
    before: Layout
    after: Layout
    reason: Reason | None = None

    def subaxis(self, mesh: Mesh) -> Subaxis | None:
        """The half of its axis that it runs on, if it stays within ZeRO's groups or goes across them."""
        for axis in self.axes:
            for cut in (self.before[axis], self.after[axis]):
                if isinstance(cut, GroupCut):
                    return Subaxis(mesh.names[axis], cut.group, across=self.kind == "all_reduce")
        return None

    def peers(self, mesh: Mesh) -> tuple[str, ...]:
        """The names of the axes along which its ranks differ, as `Mesh.groups` takes them."""
        half, names = self.subaxis(mesh), (mesh.names[axis] for axis in self.axes)
        return tuple(str(half) if half and name == half.axis else name for name in names)


@dataclass(frozen=True)
class Resharded(NodeRecord):
    step: LayoutStep
    """The one collective or slice that this is."""
    members: tuple[LayoutStep, ...] = ()
    """Of a bucket: the step of each of its values."""
    turn: int | None = None
    """Of a gather of ZeRO stage 3: which use of a layer it is for."""
    sender: int | None = None
    """Of a send: the stage that has the value."""


def resharded(node: Node) -> Resharded:
    return node.meta["resharded"]


def turn_of(node: Node) -> int | None:
    record = node.meta.get("resharded")
    return record.turn if record else None


@dataclass(frozen=True)
class DrawnUnsorted(NodeRecord):
    """A draw for sorted rows, as by dropout in an expert. Each row gets the numbers of its place before the sort."""

    dim: int
    sort: str
    """The sort's line."""
