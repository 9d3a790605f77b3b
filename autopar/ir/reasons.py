"""Why a collective is there, as data. Only `in_words` makes text of it, and nothing reads that text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from autopar.layout.mesh import Subaxis


@dataclass(frozen=True)
class NeedsTotal:
    user: str
    maker: str | None
    """The op that gives a partial result; None if each of ZeRO's groups has one."""
    op: str = "sum"
    scattered: bool = False


@dataclass(frozen=True)
class NeedsLayout:
    user: str
    dim: int
    whole: bool
    """Whether the dim must be whole, or else cut."""


@dataclass(frozen=True)
class NoRule:
    user: str


@dataclass(frozen=True)
class GatherAgain:
    """Backward's own gather of an activation."""


@dataclass(frozen=True)
class KeysGoRound:
    with_gradients: bool


Way = Literal["counts", "there", "back"]


@dataclass(frozen=True)
class RowsTravel:
    way: Way
    gradients: bool


@dataclass(frozen=True)
class SameBits:
    """Each rank has computed its own copy of a value that outlives the step."""


@dataclass(frozen=True)
class OnOtherStage:
    user: str
    tensor: str | None
    """Its name, if it is an input."""
    source: int
    stage: int | None


@dataclass(frozen=True)
class BetweenPieces:
    gradients: bool
    source: int
    stage: int


@dataclass(frozen=True)
class GatherBucket:
    count: int
    only_weights: bool


@dataclass(frozen=True)
class SumBucket:
    gradients: int
    others: int


@dataclass(frozen=True)
class Exchange:
    """A part of the averaging between replicas."""

    what: str
    interval: int = 1
    leader_only: bool = False


_OfOneValue = NeedsTotal | NeedsLayout | NoRule | GatherAgain | SameBits | OnOtherStage
Reason = _OfOneValue | KeysGoRound | RowsTravel | BetweenPieces | GatherBucket | SumBucket | Exchange


def is_bucket(reason: Reason | None) -> bool:
    """A bucket serves many ops, so the module and line of any one of them would mislead."""
    return isinstance(reason, GatherBucket | SumBucket)


def in_words(reason: Reason | None, half: Subaxis | None = None) -> str:
    """`half` says that the collective stays within ZeRO's groups, or goes across them."""
    return scope_of(half) + _sentence(reason)


def scope_of(half: Subaxis | None) -> str:
    return f"{'across' if half.across else 'within'} groups of {half.group}: " if half else ""


def _sentence(reason: Reason | None) -> str:
    match reason:
        case NeedsTotal(user, None):
            return f"each group has a partial sum; {user} needs the total"
        case NeedsTotal(user, maker, op, scattered):
            return f"{maker} gives a partial {op}; {user} needs {'its part of ' if scattered else ''}the total"
        case NeedsLayout(user, dim, whole):
            return f"{user} needs dim {dim} whole" if whole else f"{user} needs another cut, on dim {dim}"
        case NoRule(user):
            return f"{user} has no sharding rule"
        case GatherAgain():
            return "gathers again what forward has kept cut"
        case KeysGoRound(with_gradients):
            back = ", and their gradients go back" if with_gradients else ""
            return f"keys and values go round the ranks, a block at a time{back}"
        case RowsTravel("counts"):
            return "tells each rank how many tokens its experts get"
        case RowsTravel(way, gradients):
            where = "go to the ranks that have their experts" if way == "there" else "come back from their experts"
            return f"tokens' gradients {where}" if gradients else f"tokens {where}"
        case SameBits():
            return "each rank has computed its own copy, and all must have the same bits"
        case OnOtherStage(user, tensor, source, stage):
            what = "a value" if tensor is None else f'"{tensor}"'
            return f"{user} needs {what} from stage {source} on {'every stage' if stage is None else f'stage {stage}'}"
        case BetweenPieces(gradients, source, stage):
            return f"{'gradients' if gradients else 'activations'} from stage {source} to stage {stage}"
        case GatherBucket(count, only_weights):
            return f"gathers {_counted(count, 'weight' if only_weights else 'value')} in one bucket"
        case SumBucket(gradients, others):
            parts = [_counted(n, noun) for n, noun in [(gradients, "gradient"), (others, "other value")] if n]
            return f"sums {' and '.join(parts)} in one bucket"
        case Exchange(what, interval, leader_only):
            who = ", if this rank leads its host" if leader_only else ""
            return f"{what}{who}, once in {interval} steps" if interval > 1 else f"{what}{who}"
    return ""


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
