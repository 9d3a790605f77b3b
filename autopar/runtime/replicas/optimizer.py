"""What an optimizer may not do when each replica steps a copy of it."""

from torch import optim

from autopar.errors import PlanError


def check_same_settings(first: optim.Optimizer, other: optim.Optimizer) -> None:
    """Replicas share the user's optimizer object. Between processes, the next call's description shows a difference."""
    for ours, theirs in zip([vars(first), *first.param_groups], [vars(other), *other.param_groups]):
        for key in (key for key, value in ours.items() if isinstance(value, int | float) and value != theirs.get(key)):
            raise PlanError(
                f"{type(first).__name__} sets {key} from the gradients, but the replicas share their settings",
                fix="keep it in the state of a parameter, as a tensor",
            )
