"""Chooses what the user left open: cuts, the ZeRO stage and recompute on one mesh, or the mesh and the rest too."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from autopar import progress
from autopar.ir.graph import ShardedGraph
from autopar.ir.strategy import Strategy
from autopar.layout import DATA_AXIS, SEQUENCE_AXIS, Mesh
from autopar.layout.mesh import PIPELINE_AXIS, axis_size, batch_axes
from autopar.planner.choice import Build, Choice, Trial
from autopar.planner.forecast import Setting
from autopar.planner.groups import Cuts
from autopar.planner.limit import fit_memory, with_least_recompute
from autopar.planner.search import MOST_TRIES, Search
from autopar.planner.space import AMPLE_TOKENS, FEWEST_TOKENS, Candidate, SearchSpace, StepSummary

__all__ = ["Choice", "Trial", "choose_layouts", "fit_memory", "meshes_of", "search_meshes"]

EXPERT_AXIS = "ep"
"""Of the meshes that the planner proposes. On a user's mesh no name means this."""
_NODES_TO_COMPILE = 10_000
"""A small step gets more tries than a large one, for which the forecast is closer anyway."""
_PLANS_WANTED = 5
_MESHES_TO_SOLVE = 12
"""Of a mixture, which has far more of them than other models. The rest offer only their usual plans."""
_MOST_MICROBATCHES, _MOST_ACTIONS = 256, 2048
"""Of a stage, and of all stages together: each is a line to write and to cost."""


def choose_layouts(simple: ShardedGraph, state_copies: float, build: Build) -> Trial:
    """The fastest plan found on a `simplified` graph's mesh that fits its strategy's limit."""
    strategy, mesh = simple.strategy, simple.mesh
    step = StepSummary(simple, strategy.machines, state_copies)
    is_zero_open = not (strategy.zero or strategy.sync) and batch_axes(mesh)
    zeros = range(4) if is_zero_open else [strategy.zero]
    settings = [Setting(zero, strategy.microbatches, strategy.schedule) for zero in zeros]
    space = SearchSpace(step, mesh, settings, strategy.recompute == "auto", has_replicas=strategy.sync is not None)
    search = Search(step, strategy, build, _budget(step, least=2))

    def more(near: Candidate, limit: float) -> list[Candidate]:
        return space.neighbours(near.cuts) + space.best(limit, [near.setting])

    limit = strategy.memory_bytes
    best = search.run(space.usual() + space.best(limit, plain=True) + space.best(limit), more, count=1)[0]
    return with_least_recompute(best, None, build, limit)


def search_meshes(step: StepSummary, strategy: Strategy, meshes: Sequence[Mesh], build: Build) -> list[Trial]:
    """Plans that fit and keep every rank busy, the fastest first."""
    limit, found = strategy.memory_bytes, dict[SearchSpace, list[Candidate]]()
    for number, mesh in enumerate(meshes):
        progress.note(f"forecasting mesh {number + 1} of {len(meshes)}: {mesh}")
        own = EXPERT_AXIS if len(meshes) > 1 and EXPERT_AXIS in mesh.names else None
        settings = list(_settings(step, mesh, own))
        space = SearchSpace(step, mesh, settings, recomputes=True, has_replicas=False, expert_axis=own)
        found[space] = space.usual()

    def sound(candidates: list[Candidate]) -> list[Candidate]:
        return [each for each in candidates if each.setting.microbatches <= most_microbatches(each.space, each.cuts)]

    @functools.cache
    def most_microbatches(space: SearchSpace, cuts: Cuts) -> int:
        """No more than a rank has rows; 0 rules the cuts out."""
        is_ruled_out = space.idle_axes(cuts) or (len(meshes) > 1 and space.only_renames(cuts))
        return 0 if is_ruled_out else -(-step.rows // space.row_parts(cuts))

    def more(near: Candidate, limit: float) -> list[Candidate]:
        return sound(near.space.neighbours(near.cuts) + near.space.best(limit, [near.setting], plain=True))

    def promise(space: SearchSpace) -> tuple[float, float]:
        figures = ((max(1, min(each.bytes) / limit), each.at(each.needs(limit))[0]) for each in sound(found[space]))
        return min(figures, default=(math.inf, math.inf))

    solved = sorted(found, key=promise)[:_MESHES_TO_SOLVE] if step.experts else list(found)
    for number, space in enumerate(solved):
        progress.note(f"solving mesh {number + 1} of {len(solved)}: {space.mesh}")
        found[space] += space.best(limit, _far_apart(space), plain=True)
    pool = [each for candidates in found.values() for each in candidates]
    search = Search(step, strategy, build, _budget(step, least=_PLANS_WANTED))
    best, *others = search.run(sound(pool) or pool, more, _PLANS_WANTED)
    ranked = [with_least_recompute(best, None, build, limit, proves=False), *others[: _PLANS_WANTED - 1]]
    return sorted(ranked, key=lambda found: found.estimate.step_seconds)


def _far_apart(space: SearchSpace) -> list[Setting]:
    """The best cuts depend little on the setting, so a mesh is solved for only two."""
    settings, stages = space.settings, axis_size(space.mesh, PIPELINE_AXIS)
    usual = min(settings, key=lambda s: (abs(s.microbatches - (4 * stages if stages > 1 else 1)), abs(s.zero - 1)))
    return [usual, max(settings, key=lambda s: (s.zero, -abs(s.microbatches - usual.microbatches)))]


def meshes_of(world_size: int, step: StepSummary, limit: float = math.inf) -> list[Mesh]:
    """Tensor parallelism is innermost, where links are fastest, and spans two hosts at most. Experts come next."""
    divisors = [count for count in range(1, world_size + 1) if world_size % count == 0]
    meshes, (state, row) = [], step.least_bytes()
    for stages in (count for count in divisors if count <= max(1, len(step.units.all))):
        for width in (count for count in divisors if (world_size // stages) % count == 0):
            ranks = world_size // stages // width
            if width <= 2 * step.cluster.devices_per_host or ranks >= step.rows:
                for parts in _sequence_parts(step, ranks, row / width, limit - state / world_size):
                    for holders in _expert_parts(step, ranks // parts, width):
                        sizes = {PIPELINE_AXIS: stages, DATA_AXIS: ranks // parts // holders, SEQUENCE_AXIS: parts}
                        sizes |= {EXPERT_AXIS: holders, "tp": width}
                        used: dict[str, Any] = {name: size for name, size in sizes.items() if size > 1}
                        meshes.append(Mesh(**used) if used else Mesh(dp=1))
    return meshes


def _expert_parts(step: StepSummary, ranks: int, width: int) -> list[int]:
    """The sizes for the experts' own axis among the data `ranks`: to fill a host, or to leave a rank about one expert.

    If it would take all of them, `dp` can cut the experts itself.
    """
    possible = [count for count in range(1, min(ranks, max(1, step.experts)) + 1) if ranks % count == 0]
    near = max(count for count in possible if count == 1 or count * width <= step.cluster.devices_per_host)
    return sorted({1} | {near, possible[-1]} - {ranks})


def _sequence_parts(step: StepSummary, ranks: int, row_bytes: float, room: float) -> list[int]:
    """The sizes for `cp` among `ranks`. Dealing rows costs less, so it takes what they leave, or a row needs."""
    possible = [count for count in range(1, ranks + 1) if not ranks % count and count * FEWEST_TOKENS <= step.length]
    if len(possible) < 2:
        return [1]
    busy = next((count for count in possible if ranks // count <= step.rows), possible[-1])
    parts = {busy} if busy * AMPLE_TOKENS <= step.length else {1, busy}
    if 0 < room < row_bytes / busy:  # The forecast is rough, so the next size is tried too.
        parts.update([count for count in possible if row_bytes / count <= room][:2] or possible[-1:])
    return sorted(parts)


def _settings(step: StepSummary, mesh: Mesh, expert_axis: str | None) -> Iterator[Setting]:
    stages = axis_size(mesh, PIPELINE_AXIS)
    replicas = axis_size(mesh, DATA_AXIS) * (axis_size(mesh, expert_axis) if expert_axis else 1)
    schedules = ["1f1b"]
    if stages > 1:
        schedules += ["zero_bubble", "interleaved"] if len(step.units.all) >= 2 * stages else ["zero_bubble"]
        schedules += ["gpipe"] if step.swept else []  # It alone computes no forward twice.
    for zero in range(4 if batch_axes(mesh) else 1):
        for count in _microbatch_counts(-(-step.rows // replicas), min(_MOST_MICROBATCHES, _MOST_ACTIONS // stages)):
            yield from (Setting(zero, count, schedule) for schedule in (schedules if count > 1 else schedules[:1]))


def _microbatch_counts(rows: int, most: int) -> list[int]:
    """About one for each doubling, and a divisor of the rows where one is near."""
    divisors = [count for count in range(1, max(1, most) + 1) if rows % count == 0]
    counts = {1}
    for power in (2**exponent for exponent in range(1, most.bit_length())):
        nearest = min(divisors, key=lambda count: abs(math.log(count / power)))
        counts.add(nearest if abs(math.log2(nearest / power)) <= 0.5 else max(1, min(power, rows)))
    return sorted(counts)


def _budget(step: StepSummary, least: int) -> int:
    return min(MOST_TRIES, max(least, _NODES_TO_COMPILE // step.size))
