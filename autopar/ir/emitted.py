"""The records of a rank's graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor
from torch.fx import Node

from autopar.ir.reasons import Reason, in_words
from autopar.ir.records import NodeRecord, Origin, Phase, find
from autopar.layout.mesh import Subaxis


@dataclass(frozen=True)
class Probed(NodeRecord):
    """In a plan for `verify`, and in its ranks' graphs: the number under which an op is checked."""

    number: int


@dataclass(frozen=True)
class Collective(NodeRecord):
    """One call that communicates. `bytes` is the size of the larger of its input and its result on this rank.

    For a "ring" it is the size of the rank's own block.
    """

    kind: str
    axes: tuple[str, ...]
    bytes: int
    phase: Phase
    source: str
    reason: str
    module: str
    # For the report alone. They are no fields, since users compare, print and unpack those.
    cause: ClassVar[Reason | None] = None
    """What `reason` says, as data."""
    half: ClassVar[Subaxis | None] = None
    """If it stays within ZeRO's groups, or goes across them."""

    @staticmethod
    def of(
        kind: str, axes: tuple[str, ...], size: int, origin: Origin, cause: Reason | None, half: Subaxis | None = None
    ) -> Collective:
        made = Collective(kind, axes, size, origin.phase, origin.source, in_words(cause, half), origin.module)
        vars(made).update(cause=cause, half=half)
        return made


@dataclass(frozen=True)
class Emitted(NodeRecord):
    """How a rank's code prints or runs a node. The start of a collective also has a `Collective`."""

    title: str = ""
    """Of the call of a piece."""
    onednn: bool = False
    """Whether a product goes to oneDNN."""
    in_place: bool = False
    """Whether a pointwise op writes over its first operand."""
    owns_memory: bool = False
    """Whether nothing else holds the memory that one of autopar's own calls returns."""
    routed: Literal["some", "all"] | None = None
    """Which of its tensors have routed rows, of which their types show the number to expect."""
    constant: Tensor | None = None
    """A value that the hand-over to Inductor has made for a `get_attr`."""


_PLAIN = Emitted()


def emitted(node: Node) -> Emitted:
    return find(node, Emitted) or _PLAIN
