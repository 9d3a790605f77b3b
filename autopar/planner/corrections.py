"""Corrects the forecast by what the compiled plans have shown."""

from __future__ import annotations

import math
from collections.abc import Hashable

from autopar.planner.space import Candidate

_STEP = 1.02
"""Corrected limits are rounded to powers of this."""
_CLOSE_KINDS = 2
"""This many of `_kinds` have the same mesh, cuts and ZeRO stage."""
_MOST_WARY = 1.3
"""A figure that is further from its forecast says more about that plan than about the others."""


class Corrections:
    """A candidate is taken to be as far from its forecast as the most similar one that was compiled."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seconds: dict[Hashable, float] = {}
        """Like the figures below, these are ratios of an estimate to its forecast."""
        self._common_seconds = 1.0
        self._peaks: dict[Hashable, float] = {}
        self._all_peaks: list[float] = []
        self._any_fits = False

    def learn(self, candidate: Candidate, recomputed: float, seconds: float, peak: int) -> None:
        forecast_seconds, forecast_peak = candidate.at(recomputed)
        ratio, kinds = seconds / max(1e-12, forecast_seconds), _kinds(candidate)
        self._common_seconds = min(ratio, self._common_seconds if self._seconds else _MOST_WARY)
        self._seconds.update({kind: min(ratio, self._seconds.get(kind, ratio)) for kind in kinds})
        self._all_peaks.append(max(1, peak) / max(1, forecast_peak))
        self._any_fits |= peak <= self._limit
        # After a miss, aim a little lower than would just have fitted.
        ratio = self._all_peaks[-1] * (1 if peak <= self._limit else 1.005)
        self._peaks.update({kind: min(ratio, self._peaks.get(kind, ratio)) for kind in kinds[_CLOSE_KINDS:]})
        self._peaks.update(dict.fromkeys(kinds[:_CLOSE_KINDS], ratio))

    def seconds(self, candidate: Candidate) -> float:
        """With as much recompute as it needs. What it only partly shares with a slow plan takes half the blame."""
        seconds, common = candidate.at(candidate.needs(self.limit(candidate)))[0], self._common_seconds
        for place, kind in enumerate(_kinds(candidate)):
            if kind in self._seconds:
                ratio = self._seconds[kind]
                return seconds * (ratio if place < _CLOSE_KINDS else math.sqrt(ratio * common))
        return seconds * common

    def least_seconds(self, candidate: Candidate) -> float:
        """With the benefit of every doubt."""
        return candidate.at(candidate.needs(self.limit(candidate)))[0] * self._common_seconds

    def limit(self, candidate: Candidate) -> float:
        """What its forecast must stay within, for its estimate to fit."""
        known = (self._limit / self._peaks[kind] for kind in _kinds(candidate) if kind in self._peaks)
        return next(known, None) or self.common_limit()

    def common_limit(self) -> float:
        """Be wary until something fits, and then hopeful. Rounding lets the solver's answers serve again."""
        ratios = self._all_peaks or [1]
        ratio = min(ratios) * 0.97 if self._any_fits else min(ratios[-1], _MOST_WARY) * _STEP ** len(self._all_peaks)
        return self._limit / _STEP ** math.ceil(math.log(ratio, _STEP))


def _kinds(candidate: Candidate) -> list[Hashable]:
    """The families that it belongs to, the narrowest first."""
    space, cuts, setting = candidate.space, candidate.cuts, candidate.setting
    regime = setting.zero, setting.microbatches > 1
    return [(space, cuts, setting), (space, cuts, regime), (space, cuts), (cuts, regime), (space, regime)]
