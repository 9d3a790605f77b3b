"""The errors and the warning that users see. Each says what, where, why and what to do."""

from __future__ import annotations

from collections.abc import Sequence


class AutoparError(Exception):
    """Base of every error that autopar raises.

    Keyword arguments become aligned lines under the message, and `fix` is shown as "try":

        SpecError: "up.weight" names the axis "model", which this mesh lacks
          at    train.py:31
          try   ("tp", None)
    """

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(with_details(message, **details))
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
        """For the planner: "microbatches" or "stages", where other cuts would be refused these too."""


class LaunchError(AutoparError):
    """The processes, devices or backend do not fit the job."""


class RankError(AutoparError):
    """A peer failed, left or fell out of step."""


class CheckpointError(AutoparError):
    """Stored values cannot be read, or do not fit the model."""


class AutoparWarning(UserWarning):
    """The result is right, but something is probably slower or other than intended."""


def with_details(message: str, **details: object) -> str:
    """The message, then one aligned line for each detail that is not None."""
    shown = {"try" if label == "fix" else label: text for label, text in details.items() if text is not None}
    width = max([5, *map(len, shown)])
    return "\n".join([message, *(f"  {label:<{width}} {text}" for label, text in shown.items())])


def some(names: Sequence[object]) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(f'"{name}"' for name in names[:8]) + more
