"""When each rank of a pipeline runs which piece of the step, on which microbatch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Part = Literal["before", "sweep", "between", "forward", "backward", "weights", "after"]
"""Only a step whose microbatches wait for a total has a "sweep", which makes it, and a part "between", which reads it.
Only the zero-bubble schedule takes the gradients of the weights out of "backward"."""
OUTSIDE_LOOP: tuple[Part, ...] = ("before", "between", "after")
"""These run once in a step, and the others for each microbatch."""
_PLACES = {"before": 0, "sweep": 1, "between": 2, "forward": 3, "backward": 4, "weights": 4, "after": 5}


class Piece(NamedTuple):
    """One part of one stage. Stage `s` runs at the coordinate `s % pp`, so a rank may have several."""

    part: Part
    stage: int

    @property
    def order(self) -> tuple[int, ...]:
        """A value only ever goes to a piece that comes later."""
        place = _PLACES[self.part]
        if self.part in ("backward", "weights"):
            return place, -self.stage, self.part == "weights"
        return (place,) if self.part in OUTSIDE_LOOP else (place, self.stage)


class Action(NamedTuple):
    piece: Piece
    microbatch: int


class LoopEvent(NamedTuple):
    """One line of a rank's loop: run an action, or do something about a message from `action` to the piece `to`."""

    kind: Literal["run", "send", "recv", "sent", "between"]
    action: Action
    to: Piece | None = None


BETWEEN = LoopEvent("between", Action(Piece("between", 0), 0))
"""After the sweep, all ranks leave the loop together for that part."""


@dataclass(frozen=True)
class Timetable:
    events: Sequence[Sequence[LoopEvent]]
    """For each coordinate of the pipeline axis, in order."""
    spans: Mapping[Action, tuple[float, float]]
    """When each action would start and end if work took a unit of time and messages none."""

    @property
    def length(self) -> float:
        return max((end for _, end in self.spans.values()), default=0)

    def actions(self, coordinate: int) -> list[Action]:
        return [event.action for event in self.events[coordinate] if event.kind == "run"]
