"""The choice of cuts on one mesh, for all its axes together, as an integer program.

There is one binary for each group and axis. A term depends on what its one or two ops choose on every axis, so it has a
table over those outcomes, and one variable for each row. Constraints tie the rows to the binaries.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from autopar.cost.links import collective_cost
from autopar.errors import PlanError
from autopar.ir.cluster import Cluster
from autopar.layout import DATA_AXIS, SEQUENCE_AXIS, Mesh
from autopar.layout.mesh import axis_size
from autopar.planner.experts import Ties
from autopar.planner.groups import Cuts, Groups, Options
from autopar.planner.terms import PARTIAL, WHOLE, CostTerms, Move, Quantity, Trip

Scope = tuple[Options, ...]
Outcome = tuple[tuple[int, ...], ...]
"""For each axis, what each op of a scope chooses."""

_SHARD = -3
"""What a gradient is on `dp` and `cp` under ZeRO."""
_SHARDABLE = [Quantity.SHARDABLE_WEIGHTS, Quantity.SHARDABLE_TRAINED, Quantity.SHARDABLE_FIRST]
_TIE_BREAK = 1e-5
"""The cost of a cut, as a part of the step. Of equal plans, the plainest wins."""


class IntegerProgram:
    def __init__(
        self, groups: Groups, terms: CostTerms, mesh: Mesh, axes: Sequence[str], cluster: Cluster, ties: Ties
    ) -> None:
        self.axes, self._ties, self._cluster = axes, ties, cluster
        self._groups, self._sizes = groups, [mesh.shape[mesh.names.index(axis)] for axis in axes]
        self._link = functools.cache(lambda kind, names: collective_cost(kind, names, mesh, cluster))
        self._exposed_of_ring = max(1 - cluster.overlap, 1 / axis_size(mesh, SEQUENCE_AXIS))
        """Only about one turn of a ring has no compute beside it."""
        pairs = {(index, axis): group for index, group in enumerate(groups.all) for axis in axes}
        forced = {pair for pair, group in pairs.items() if group.is_cut_anyway(pair[1])}
        forced |= {pair for pair, group in pairs.items() if group.experts and pair[1] == ties.own_axis}
        self.forced: Cuts = frozenset(forced) | ties.implied(frozenset(forced))
        # An axis that has a sequence to cut is not tried for anything else but experts.
        closed = {axis for (_, axis), group in pairs.items() if axis == SEQUENCE_AXIS and group.has_sequence}
        undecided = (pair for pair, group in pairs.items() if group.asked is None and pair not in self.forced)
        undecided = (pair for pair in undecided if pair[1] != ties.own_axis and not ties.clashes(pair, self.forced))
        self.open = [pair for pair in undecided if pair[1] not in closed or pairs[pair].experts]
        needed = dict.fromkeys(ties.needs[pair] for pair in self.open if pair in ties.needs)
        self.followers = [pair for pair in needed if pair not in self.open and pair not in self.forced]
        """Cuts of tokens that no spec may ask for, as the user has written theirs. They come only with the experts'."""
        self.open += self.followers
        self._constraints = functools.cache(self._constraints_for)
        self._tables: dict[Scope, dict[Outcome, np.ndarray]] = {}
        for (options, carried), load in terms.loads.items():
            for outcome, row in self._table((options,)).items():
                row += self._divided(load, [group if group in carried else WHOLE for (group,) in outcome])
        for move, (size, count) in terms.moves.items():
            for outcome, row in self._table((move.maker, move.user)).items():
                latency, per_byte = self._moved(move, outcome)
                row[move.amount] += per_byte * size
                if move.amount == Quantity.REDUCTION:
                    row[Quantity.SCATTER] += self._moved(move, outcome, scatters=True)[1] * size
                else:
                    row[Quantity.PER_CALL] += latency * count
        for trip, (size, count) in terms.trips.items():
            for outcome, row in self._table((trip.options,)).items():
                latency, per_byte = self._travelled(trip, [group for (group,) in outcome])
                row[[Quantity.PER_CALL, trip.amount]] += latency * count, per_byte * size
        self._tables = {scope: table for scope, table in self._tables.items() if any(map(np.any, table.values()))}

    def amounts(self, cuts: Cuts) -> np.ndarray:
        by_axis = [{group for group, each in cuts if each == axis} for axis in self.axes]
        rows = (table[tuple(_choices(scope, cut) for cut in by_axis)] for scope, table in self._tables.items())
        return sum(rows, np.zeros(len(Quantity)))

    def solve(self, costs: np.ndarray, memory: np.ndarray, limit: float, barred: Cuts) -> Cuts | None:
        """The cuts for which the largest row of `costs @ amounts` is least, and all of `memory @ amounts` fit."""
        if not self.open:
            return self.forced
        free = [pair for pair in self.open if pair not in barred]
        rows, amounts = self._constraints(tuple(free))
        unit = max(1e-30, (costs @ self.amounts(self.forced)).max())
        rows = rows + [([*(amounts @ each / unit), -1], range(len(amounts) + 1), -math.inf, 0) for each in costs]
        if limit < math.inf:
            rows += [(amounts @ each / limit, range(len(amounts)), -math.inf, 1) for each in memory]
        solution = _minimised(rows, len(amounts) + 1, len(free))
        if solution is None:
            return None
        return self.forced | {pair for pair, value in zip(free, solution) if value > 0.5}

    def _constraints_for(self, free: Sequence[tuple[int, str]]) -> tuple[list[_Row], np.ndarray]:
        """Also returns the amounts that each variable stands for. The binaries, of the `free` cuts, come first."""
        binaries = {pair: column for column, pair in enumerate(free)}
        amounts = [np.zeros(len(Quantity))] * len(binaries)
        rows: list[_Row] = []
        closed = set(self.open) - set(free)
        barred = [{group for group, each in closed if each == axis} for axis in self.axes]
        for scope, table in self._tables.items():
            possible = [outcome for outcome in table if all(map(set.isdisjoint, barred, outcome))]
            columns = dict(zip(possible, itertools.count(len(amounts))))
            amounts += [table[outcome] for outcome in possible]
            rows.append(([1] * len(columns), [*columns.values()], 1, 1))
            for (side, options), (at, axis) in itertools.product(enumerate(scope), enumerate(self.axes)):
                for place, group in enumerate(options):
                    if (binary := binaries.get((group, axis))) is None:
                        continue
                    # The op takes a group only if that is cut; and if it is, that one or an earlier one.
                    taken = [column for outcome, column in columns.items() if outcome[at][side] == group]
                    early = [column for outcome, column in columns.items() if outcome[at][side] in options[: place + 1]]
                    rows.append(([1] * len(taken) + [-1], [*taken, binary], -math.inf, 0))
                    rows.append(([1] * len(early) + [-1], [*early, binary], 0, math.inf))
        for pair, column in binaries.items():
            if (tokens := self._ties.needs.get(pair)) in binaries:
                rows.append(([1, -1], [column, binaries[tokens]], -math.inf, 0))
            if pair in self.followers:
                leaders = [at for each, at in binaries.items() if self._ties.needs.get(each) == pair]
                rows.append(([1] + [-1] * len(leaders), [column, *leaders], -math.inf, 0))
            rivals = sorted(binaries[rival] for rival in self._ties.excludes.get(pair, ()) if rival in binaries)
            rows += [([1, 1], [column, rival], -math.inf, 1) for rival in rivals]
        return rows, np.array(amounts)

    def _table(self, scope: Scope) -> dict[Outcome, np.ndarray]:
        if scope not in self._tables:
            by_axis = [self._outcomes(scope, axis) for axis in self.axes]
            self._tables[scope] = {outcome: np.zeros(len(Quantity)) for outcome in itertools.product(*by_axis)}
        return self._tables[scope]

    def _outcomes(self, scope: Scope, axis: str) -> Iterable[tuple[int, ...]]:
        forced = {group for group, each in self.forced if each == axis}
        free = [[WHOLE, *(group for group in options if (group, axis) in self.open)] for options in scope]
        return dict.fromkeys(_choices(scope, forced | set(cut)) for cut in itertools.product(*free))

    def _share(self, placements: Sequence[int]) -> float:
        parts: dict[int, int] = defaultdict(lambda: 1)
        for group, size in zip(placements, self._sizes):
            parts[group] *= size
        shares = (self._groups.share(group, count) for group, count in parts.items() if group >= 0)
        return math.prod(shares) / parts.get(_SHARD, 1)

    def _divided(self, load: np.ndarray, placements: Sequence[int]) -> np.ndarray:
        divided = load * self._share(placements)
        experts = [group if group >= 0 and self._groups.all[group].experts else WHOLE for group in placements]
        divided[Quantity.PER_CALL] = load[Quantity.PER_CALL] + load[Quantity.PER_EXPERT] * self._share(experts)
        if any(group != WHOLE for group in experts):
            divided[[*_SHARDABLE, Quantity.SHARDABLE_CASTS]] *= self._still_shardable(placements)
        elif dict(zip(self.axes, placements)).get(DATA_AXIS, WHOLE) != WHOLE:
            divided[_SHARDABLE] = 0
        return divided

    def _still_shardable(self, placements: Sequence[int]) -> float:
        """What ZeRO saves on those of its axes that a weight leaves free, as a part of what it would save on all."""
        sizes = [each for each in zip(self.axes, self._sizes, placements) if each[0] in (DATA_AXIS, SEQUENCE_AXIS)]
        free = math.prod(size for _, size, group in sizes if group == WHOLE)
        return (1 - 1 / free) / (1 - 1 / math.prod(size for _, size, _ in sizes)) if sizes else 1

    def _travelled(self, trip: Trip, choices: Sequence[int]) -> tuple[float, float]:
        """As `_moved`, for one all-to-all over the axes that cut the experts. Rows that arrive are put in order."""
        experts = trip.options[0]
        if not (axes := tuple(axis for axis, group in zip(self.axes, choices) if group == experts)):
            return 0, 0
        latency, per_byte = self._link("all_to_all", axes)
        share = self._share([group if group == experts or group in trip.carried else WHOLE for group in choices])
        return latency, (per_byte + 2 / self._cluster.memory_bandwidth) * share

    def _moved(self, move: Move, outcome: Outcome, scatters: bool = False) -> tuple[float, float]:
        """The latency, and the seconds for each byte of the whole value, of the route that a reshard would take."""
        made, needed = dict(zip(move.maker, move.made)), dict(zip(move.user, move.needed))
        wanted = [needed.get(user, WHOLE) for _, user in outcome]
        if scatters:
            shards = [axis in (DATA_AXIS, SEQUENCE_AXIS) for axis in self.axes]
            wanted = [_SHARD if is_zeros and new == WHOLE else new for is_zeros, new in zip(shards, wanted)]
        held = [made.get(maker, WHOLE) for maker, _ in outcome]
        held = [new if old == WHOLE else old for old, new in zip(held, wanted)]  # Slicing a whole value is free.
        latency = per_byte = 0.0
        for kind in ("reduce_scatter", "all_reduce", "all_to_all", "all_gather"):
            moving = [at for at, (old, new) in enumerate(zip(held, wanted)) if old != new and _kind(old, new) == kind]
            calls = [moving] if moving and kind == "all_reduce" else [[at] for at in moving]
            for axes in calls:
                before, held = self._share(held), [wanted[at] if at in axes else old for at, old in enumerate(held)]
                if move.again and kind != "all_gather":
                    continue
                cost = self._link(kind, tuple(self.axes[at] for at in axes))
                exposed = self._exposed_of_ring if move.in_ring and self.axes[axes[0]] == SEQUENCE_AXIS else 1
                latency, per_byte = latency + cost[0], per_byte + cost[1] * exposed * max(before, self._share(held))
        return latency, per_byte


_Row = tuple[Iterable[float], Sequence[int], float, float]
"""Coefficients, their columns, and the bounds of the sum."""


def _choices(scope: Scope, cut: set[int]) -> tuple[int, ...]:
    return tuple(next((group for group in options if group in cut), WHOLE) for options in scope)


def _kind(old: int, new: int) -> str:
    if old == PARTIAL:
        return "all_reduce" if new == WHOLE else "reduce_scatter"
    return "all_gather" if new == WHOLE else "all_to_all"


def _minimised(rows: Sequence[_Row], columns: int, binaries: int) -> list[float] | None:
    """Minimise the last variable. With one thread and no time limit, every rank finds the same solution."""
    import highspy  # Most programs never plan, and every rank's start would pay for it.

    solver = highspy.Highs()
    options: dict[str, bool | float | str] = {
        "output_flag": False,
        "threads": 1,
        "mip_rel_gap": 1e-6,
        "presolve": "off",
        "mip_heuristic_run_feasibility_jump": False,  # It takes a fixed time, which is most of a small program's.
        # With so few binaries, branching ends sooner than these do.
        "mip_heuristic_effort": 0.0,
        "mip_heuristic_run_rins": False,
        "mip_heuristic_run_rens": False,
        "mip_heuristic_run_root_reduced_cost": False,
    }
    for option, value in options.items():
        solver.setOptionValue(option, value)
    solver.addVars(columns, np.zeros(columns), np.array([1.0] * (columns - 1) + [math.inf]))
    for column in range(binaries):
        solver.changeColIntegrality(column, highspy.HighsVarType.kInteger)
        solver.changeColCost(column, _TIE_BREAK)
    solver.changeColCost(columns - 1, 1.0)
    values, indices, lower, upper = zip(*rows)
    starts = np.cumsum([0, *map(len, indices)], dtype=np.int32)
    at = np.fromiter(itertools.chain.from_iterable(indices), np.int32)
    coefficients = np.fromiter(itertools.chain.from_iterable(values), np.float64)
    solver.addRows(len(rows), np.array(lower, float), np.array(upper, float), len(at), starts[:-1], at, coefficients)

    def run() -> None:
        solver.run()
        highspy.Highs.resetGlobalScheduler(True)

    # HiGHS keeps a scheduler for each calling thread, and then refuses any other number of threads there.
    with ThreadPoolExecutor(1) as own_thread:
        own_thread.submit(run).result()
    status, known = solver.getModelStatus(), highspy.HighsModelStatus
    if status in (known.kInfeasible, known.kUnboundedOrInfeasible):
        return None
    if status != known.kOptimal:
        raise PlanError(f"the planner's solver, HiGHS, ended with {status.name}", fix="give the specs yourself")
    return list(solver.getSolution().col_value)
