"""Cuts a chain into stages of nearly equal work, by dynamic programming."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_MEMORY_SLACK = 2.0
"""A stage may hold this many times the weights of the fullest stage under the cut that is best for memory."""

_WORK_SLACK = 1.03
"""The slowest stage may be this much slower than the best, for a cut that sends less."""


@dataclass
class ChainLink:
    floor: int = 0
    """The earliest stage that it may be on."""
    pin: int | None = None
    work: float = 0
    memory: float = 0
    bytes_in: float = 0
    """What a stage that started here would be sent."""
    may_start: bool = True


def balance(links: Sequence[ChainLink], count: int) -> list[int]:
    """The stage of each link. A stage stays empty only if the pins, or too few links, leave no other way."""
    if not links:
        return []
    work, memory = _spans([link.work for link in links]), _spans([link.memory for link in links])
    edges = np.array([*(link.may_start for link in links), True])
    for offset in (1, 0):
        valid = np.triu(np.outer(edges, edges), offset)
        allowed = [valid & (_spans([_is_barred(link, stage) for link in links]) == 0) for stage in range(count)]
        if (fullest := _best(memory, allowed, np.maximum)[0]) < np.inf:
            break
    allowed = [each & (memory <= fullest * _MEMORY_SLACK) for each in allowed]
    slowest = _best(work, allowed, np.maximum)[0]
    allowed = [each & (work <= slowest * _WORK_SLACK) for each in allowed]
    sent = np.array([*(link.bytes_in for link in links), 0])
    cost = sent / max(1, np.median(sent)) + (work / max(1, slowest)) ** 2 + (memory / max(1, fullest)) ** 2 / 10
    stops = _best(cost, allowed, np.add)[1]
    return np.searchsorted(stops, range(len(links)), side="right").tolist()


def _is_barred(link: ChainLink, stage: int) -> bool:
    return stage < link.floor or link.pin not in (None, stage)


def _spans(values: Sequence[float]) -> np.ndarray:
    """At [a, b], the sum of the values from a up to b."""
    sums = np.concatenate([[0.0], np.cumsum(values)])
    return sums[None, :] - sums[:, None]


def _best(cost: np.ndarray, allowed: list[np.ndarray], combine: Callable[..., np.ndarray]) -> tuple[float, list[int]]:
    """The least combined cost of one allowed span for each stage, and where those spans stop."""
    best, starts = np.where(np.arange(len(cost)) == 0, 0, np.inf), []
    for spans in allowed:
        options = np.where(spans, combine(best[:, None], cost), np.inf)
        best = options.min(0)
        starts.append(options.argmin(0))
    stops = [len(cost) - 1]
    for start in starts[:0:-1]:
        stops.insert(0, int(start[stops[0]]))
    return float(best[-1]), stops
