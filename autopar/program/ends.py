"""How a plan ends, and what it must know of the optimizer that ends it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch import optim

from autopar.errors import PlanError, SpecError
from autopar.ir.graph import Ending, Update
from autopar.ir.state import State
from autopar.rank.update.kinds import is_elementwise, members_of, parameters_of
from autopar.rank.update.scaling import Scaling
from autopar.runtime.optimizer.state_size import state_copies
from autopar.trace.traced import Traced

StepEnd = optim.Optimizer | Ending | None
"""A plan ends with an optimizer's update, in the user's autograd, or else with whole gradients."""


def _check_sparse(optimizer: optim.Optimizer, names: Sequence[str]) -> None:
    """Those of torch's optimizers that take a sparse gradient do with it what they do with the dense one."""
    if names and not type(optimizer).step.__module__.startswith("torch.optim."):
        raise PlanError(
            f'the gradient of "{names[0]}" is sparse, but {type(optimizer).__name__} would get a dense one',
            why="an optimizer may leave alone the rows that a sparse gradient lacks",
            fix="sparse=False if it treats both alike, or a class of torch.optim",
        )


def plan_key(end: StepEnd) -> Hashable:
    if not isinstance(end, optim.Optimizer):
        return end
    return tuple((is_elementwise(member), *map(id, parameters_of(member))) for member in members_of(end))


def refuse_strangers(optimizer: optim.Optimizer, states: Sequence[State]) -> None:
    by_id = {id(state.tensor): state for state in states}
    chosen = {id(state.tensor) for state in states if state.chosen}
    strangers = [param for param in parameters_of(optimizer) if param.requires_grad and id(param) not in chosen]
    if strangers:
        known = by_id.get(id(strangers[0]))
        which = f'"{known.name}"' if known else f"of shape {list(strangers[0].shape)}"
        raise SpecError(
            f"the optimizer has a parameter, {which}, that is not among params",
            fix="build the optimizer from the same parameters, or add that one to params",
        )


def optimized_names(optimizer: optim.Optimizer, states: Sequence[State]) -> set[str]:
    by_id = {id(state.tensor): state for state in states}
    return {by_id[id(param)].name for param in parameters_of(optimizer) if id(param) in by_id}


def update_of(optimizer: optim.Optimizer | None, traced: Traced, scaling: Scaling) -> Update | None:
    if optimizer is None:
        return None
    names, elementwise = set[str](), set[str]()
    for member in members_of(optimizer):
        names |= (own := optimized_names(member, traced.states))
        elementwise |= own if is_elementwise(member) else set()
        _check_sparse(member, sorted(own.intersection(traced.sparse)))
    state = {k: v for member in members_of(optimizer) for k, v in state_copies(member, traced.states).items()}
    return Update(names, elementwise, scaling.needs_norm, names.intersection(traced.trained), state)
