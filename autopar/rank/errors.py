"""The errors and the warning that users see. Each says what, where, why and what to do."""

from __future__ import annotations

from collections.abc import Sequence

_LONGEST_LINE = 700
_MOST_LINES = 20


class AutoparError(Exception):
    """Base of every error that autopar raises.

    Keyword arguments become aligned lines under the message, and `fix` is shown as "try":

        SpecError: "up.weight" names the axis "model", which this mesh lacks
          at    train.py:31
          try   ("tp", None)
    """

    _may_hold_traceback = False

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(_shortened(message, all_lines=self._may_hold_traceback) + with_details("", **details))
        self.message, self.details = message, details


class SpecError(AutoparError):
    """A mesh, spec, pattern or other argument is wrong."""


class TraceError(AutoparError):
    """The step cannot be captured as one static graph."""


class PlanError(AutoparError):
    """The step was captured, but cannot run as asked."""

    def __init__(self, message: str, *, refused: object = None, **details: object) -> None:
        super().__init__(message, **details)
        self.refused = refused
        """For the planner: "stages", where other cuts would be refused these too."""


class LaunchError(AutoparError):
    """The processes, devices or backend do not fit the job."""


class RankError(AutoparError):
    """A peer failed, left or fell out of step."""

    _may_hold_traceback = True


class CheckpointError(AutoparError):
    """Stored values cannot be read, or do not fit the model."""


class AutoparWarning(UserWarning):
    """The result is right, but something is probably slower or other than intended."""


def with_details(message: str, **details: object) -> str:
    """The message, then one aligned line for each detail that is not None. A huge value loses its middle."""
    shown = {"try" if label == "fix" else label: text for label, text in details.items() if text is not None}
    width = max([5, *map(len, shown)])
    return "\n".join(map(_shortened, [message, *(f"  {label:<{width}} {text}" for label, text in shown.items())]))


def _shortened(text: str, all_lines: bool = False) -> str:
    """Both ends stay, since a message names the field before a value and may say what is wrong after it."""
    lines = text.split("\n")
    if len(lines) > _MOST_LINES and not all_lines:
        lines[4:-2] = [f"[{len(lines) - 6:,} more lines]"]
    return "\n".join(
        line if len(line) <= _LONGEST_LINE else f"{line[:240]} [{len(line) - 360:,} more characters] {line[-120:]}"
        for line in lines
    )


def some(names: Sequence[object]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(f'"{name}"' for name in names[:8]) + more
