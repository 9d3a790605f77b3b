"""Brings one plan within the memory limit by recompute, or says what fills the memory."""

from __future__ import annotations

from dataclasses import replace

from autopar.errors import PlanError
from autopar.ir.graph import ShardedGraph
from autopar.ir.strategy import Strategy
from autopar.ir.units import size
from autopar.planner.choice import Build, Choice, Trial, compiled
from autopar.planner.recompute import CHEAP_OPS, Units


def fit_memory(traced: ShardedGraph, choice: Choice, build: Build) -> Trial:
    """The plan as chosen if it fits the limit, or else with the least recompute that does, if that is allowed."""
    strategy, limit = traced.strategy, traced.strategy.memory_bytes
    none = compiled(choice, build)
    if none.estimate.peak_bytes <= limit:
        return none
    units = [CHEAP_OPS, *Units(traced).all] if strategy.recompute == "auto" else []
    most = compiled(replace(choice, recomputed=units), build) if units else none
    if most.estimate.peak_bytes > limit:
        raise too_large(min(none, most, key=lambda found: found.estimate.peak_bytes), strategy)
    return with_least_recompute(most, none, build, limit)


def with_least_recompute(fitting: Trial, none: Trial | None, build: Build, limit: int, proves: bool = True) -> Trial:
    """After the cheap ops, recompute only as many layers as the limit needs. `none` is the plan with neither, if known.

    Unless it `proves` that one layer fewer is too few, it trusts what a layer has saved so far.
    """
    units, best, saving = fitting.choice.recomputed, fitting, fitting.saving
    low, misses = -1, 0  # `low` layers are known to be too few, and `high` to be enough.
    if none is not None:
        low, saving = 0, (none.estimate.peak_bytes - best.estimate.peak_bytes) / max(1, len(units))
    while (high := len(best.choice.recomputed)) - low > 1:
        # The peak falls about evenly with each layer, until something else sets it. Then halving is surer.
        spare = int((limit - best.estimate.peak_bytes) / saving) if saving > 0 and misses < 2 else (high - low) // 2
        if not (spare or proves):
            break
        count = min(max(high - spare, low + 1), high - 1)
        found = compiled(replace(fitting.choice, recomputed=units[:count]), build)
        saving = (found.estimate.peak_bytes - best.estimate.peak_bytes) / (high - count)
        if found.estimate.peak_bytes <= limit:
            best, misses = found, misses + (not spare)
        else:
            low, misses = count, misses + 1
    return best


def too_large(least: Trial, strategy: Strategy) -> PlanError:
    choice, parts = least.choice, sorted(least.estimate.memory.items(), key=lambda part: -part[1])
    limit = f"the {size(strategy.memory_bytes)} of a device of the cluster {strategy.machines.name}"
    limit = limit if strategy.memory_limit is None else f"memory_limit, {size(strategy.memory_bytes)}"
    settings = [f"zero={choice.strategy.zero}", f"microbatches={choice.strategy.microbatches}"]
    cures = [] if strategy.auto else ["auto=True"]
    cures += ['recompute="auto"'] if strategy.recompute is None else []
    cures += ["more ranks", "a smaller batch or more microbatches", "a higher limit"]
    return PlanError(
        f"no plan fits {limit}: the least memory found is {size(least.estimate.peak_bytes)}",
        plan=", ".join([str(choice.mesh), *settings, f"{len(choice.recomputed[1:])} layers recomputed"]),
        memory=", ".join(f"{kind} {size(count)}" for kind, count in parts if count),
        fix=", ".join(cures),
    )
