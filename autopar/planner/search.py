"""Compiles the most promising candidates. The forecast only orders them; each plan's own estimate decides."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from autopar import progress
from autopar.errors import PlanError
from autopar.ir.strategy import Strategy
from autopar.layout.mesh import PIPELINE_AXIS, axis_size
from autopar.planner.choice import Build, Choice, Trial, compiled
from autopar.planner.corrections import Corrections
from autopar.planner.limit import too_large
from autopar.planner.recompute import CHEAP_OPS
from autopar.planner.space import Candidate, SearchSpace, StepSummary

_MARGIN = 1.2
"""A candidate is not worth compiling if its forecast is this much slower than the best so far."""
MOST_TRIES = 20
_EXTRA_TRIES = 4
"""Beyond the budget: while nothing fits, or the best so far is much slower than the next forecast."""
_MOST_REFUSALS = 12
_PRICE_OF_AN_EXTRA = 0.005
"""The part of a step that each of a plan's `extras` must save. Less than that is far inside the cost model's error."""


class Search:
    """Its budget counts compiles and not seconds, so that every rank finds the same plans."""

    def __init__(self, step: StepSummary, strategy: Strategy, build: Build, budget: int) -> None:
        self._step, self._strategy, self._build, self._budget = step, strategy, build, budget
        self._limit, self._corrections = strategy.memory_bytes, Corrections(strategy.memory_bytes)
        self._tried: dict[Hashable, Trial | None] = {}
        """None for a plan that was refused."""
        self._fitting: list[Trial] = []
        """The fastest first."""
        self._visits = Counter[tuple[SearchSpace, int]]()
        """How many plans were compiled for each mesh and ZeRO stage."""
        self._refusal: PlanError | None = None
        self._refused: set[_Demand] = set()
        self._done: set[Candidate] = set()

    def run(
        self, pool: list[Candidate], more: Callable[[Candidate, float], list[Candidate]], count: int
    ) -> list[Trial]:
        """Try for `count` plans that fit. `more` gives new candidates near one, and for a corrected limit."""
        hopeless = 0
        while candidate := min(filter(self._is_waiting, pool), key=self._order, default=None):
            is_hopeless = self._overflow(candidate) > _MARGIN
            hopeless += is_hopeless
            gives_up = hopeless > _EXTRA_TRIES and any(self._tried.values())
            if gives_up or not self._goes_on(candidate, is_hopeless, count):
                break
            self._visit(candidate)
            pool += more(candidate, self._corrections.common_limit())
        self._try_usual([each for each in pool if each.is_usual])
        if not self._fitting:
            tried = [found for found in self._tried.values() if found]
            if not tried and self._refusal:
                raise self._refusal
            raise too_large(min(tried, key=lambda found: found.estimate.peak_bytes), self._strategy)
        return self._fitting

    def _goes_on(self, candidate: Candidate, is_hopeless: bool, count: int) -> bool:
        extra = sum(found is not None for found in self._tried.values()) - self._budget
        if not self._fitting:
            return extra < _EXTRA_TRIES and len(self._tried) < self._budget + _MOST_REFUSALS
        promise = math.inf if is_hopeless else self._corrections.seconds(candidate) / self._best_seconds
        if extra >= 0 or len(self._tried) >= self._budget + _MOST_REFUSALS:
            return len(self._tried) < self._budget + _EXTRA_TRIES and promise * _MARGIN < 1
        return len(self._fitting) < count or promise <= _MARGIN

    def _try_usual(self, usual: list[Candidate]) -> None:
        """Beyond the budget, so that no plan that a person would write first is better than the result."""
        # A small step is quick to compile and hard to forecast, so a plan is tried even if it looks twice as slow.
        margin = 1 + (self._budget / MOST_TRIES) ** 2
        for candidate in sorted(usual, key=self._order):
            may_win = not self._fitting or self._corrections.least_seconds(candidate) < self._best_seconds * margin
            overflow = min(self._overflow(candidate), min(candidate.bytes) / self._limit)
            may_fit = overflow <= max(_MARGIN, margin**0.5)
            if self._is_waiting(candidate) and may_win and may_fit:
                self._visit(candidate)

    @property
    def _best_seconds(self) -> float:
        return max(1e-12, self._fitting[0].estimate.step_seconds)

    def _is_waiting(self, candidate: Candidate) -> bool:
        return candidate not in self._done and self._refused.isdisjoint(_demands(candidate))

    def _overflow(self, candidate: Candidate) -> float:
        """The least memory that it is expected to need, as a multiple of the limit."""
        return min(candidate.bytes) / self._corrections.limit(candidate)

    def _order(self, candidate: Candidate) -> tuple[float, float]:
        # What differs from the plans tried so far has more to teach.
        doubt = candidate.doubt * (1 + 0.02 * self._visits[candidate.space, candidate.setting.zero])
        return max(1, self._overflow(candidate)), self._corrections.seconds(candidate) * doubt

    def _visit(self, candidate: Candidate) -> None:
        """A candidate that does not fit comes up again, if more recompute may help."""
        share = candidate.needs(self._corrections.limit(candidate))
        found = self._try(candidate, math.ceil(share * len(self._step.units.all)))
        may_shrink = share < 1 and candidate.bytes[1] < candidate.bytes[0]
        if found is None or found.estimate.peak_bytes <= self._limit or not may_shrink:
            self._done.add(candidate)

    def _give_up(self, candidate: Candidate, kind: object) -> None:
        if self._strategy.microbatches == 1:  # Otherwise they are the user's, and other cuts may yet allow them.
            self._refused.update(demand for demand in _demands(candidate) if demand.kind == kind)

    def _try(self, candidate: Candidate, recomputed: int) -> Trial | None:
        """Returns None if there was nothing new to learn."""
        setting, mesh, units = candidate.setting, candidate.space.mesh, self._step.units.all
        specs = candidate.space.specs(candidate.cuts)
        if (key := (mesh, setting, *specs.items(), recomputed)) in self._tried:
            return None
        self._tried[key] = None
        self._visits[candidate.space, setting.zero] += 1
        strategy = replace(self._strategy, **vars(setting))
        try:
            repeated = [CHEAP_OPS, *units[:recomputed]] if recomputed else []
            with progress.task(f"plan {len(self._tried)} of about {self._budget}, {mesh}"):
                found = compiled(Choice(mesh, strategy, specs, repeated), self._build)
        except PlanError as error:
            self._refusal = self._refusal or error
            self._give_up(candidate, error.refused)
            return None
        if found.plan and found.plan.graph.coupling and self._strategy.microbatches == 1:
            self._give_up(candidate, "microbatches")
            return None
        estimate = found.estimate
        saving = (candidate.bytes[0] - candidate.bytes[1]) / max(1, len(units))
        found = replace(found, saving=saving, extras=candidate.extras)
        self._corrections.learn(candidate, recomputed / max(1, len(units)), estimate.step_seconds, estimate.peak_bytes)
        self._tried[key] = replace(found, plan=None)
        if estimate.peak_bytes <= self._limit:
            self._fitting = _ranked([*self._fitting, found])
        return found


def _ranked(plans: list[Trial]) -> list[Trial]:
    """The best, and then the distinct slower ones. A plan that is barely faster than a simpler one is dropped."""
    best = min(plans, key=lambda found: found.estimate.step_seconds * (1 + _PRICE_OF_AN_EXTRA * found.extras))
    distinct = {best.estimate: best}
    for found in sorted(plans, key=lambda found: found.estimate.step_seconds):
        if found.estimate.step_seconds >= best.estimate.step_seconds:
            distinct.setdefault(found.estimate, replace(found, plan=None))
    return list(distinct.values())


class _Demand(NamedTuple):
    """What a step may refuse, or gain nothing from, whatever the cuts are."""

    kind: str
    """Either "microbatches", or as in `PlanError.refused`."""
    stages: int = 0


def _demands(candidate: Candidate) -> Iterator[_Demand]:
    if candidate.setting.microbatches > 1:
        yield _Demand("microbatches")
    if (stages := axis_size(candidate.space.mesh, PIPELINE_AXIS) * candidate.setting.stages_per_rank) > 1:
        yield _Demand("stages", stages)
