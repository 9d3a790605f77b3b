"""What the planner chooses, and what compiling that shows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from autopar.cost.estimate import Estimate
from autopar.ir.strategy import Strategy
from autopar.layout import Mesh
from autopar.layout.spec import UserSpec
from autopar.passes.driver import CompiledStep
from autopar.planner.recompute import Unit


@dataclass(frozen=True)
class Choice:
    """All that the planner adds to what the user said."""

    mesh: Mesh
    strategy: Strategy
    specs: Mapping[str, UserSpec]
    recomputed: Sequence[Unit] = ()


Build = Callable[[Choice], CompiledStep]


@dataclass(frozen=True)
class Trial:
    choice: Choice
    estimate: Estimate
    plan: CompiledStep | None
    """Only the best is kept, as a large model's takes much memory."""
    saving: float = 0
    """The bytes that one more recomputed layer saves, by the forecast."""
    extras: int = 0
    """As for its `Candidate`."""


def compiled(choice: Choice, build: Build) -> Trial:
    plan = build(choice)
    return Trial(choice, plan.estimate, plan)
