"""Gives the user's tensors their first values, as the `startup` argument says."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.errors import AutoparWarning, CheckpointError, SpecError
from autopar.ir.state import State
from autopar.runtime.executors import Executor
from autopar.runtime.holding import holding_of
from autopar.runtime.release import refill
from autopar.trace.batch import signature_of

Source = Callable[[], object] | Mapping[str, Tensor]

_UNSET_BYTE = 0xA5


def parse_startup(startup: Any) -> list[Source]:
    """The sources of first values, later ones winning."""
    sources = [each for each in (startup if isinstance(startup, list | tuple) else [startup]) if each is not None]
    for source in sources:
        if isinstance(source, torch.nn.Module) or not (callable(source) or isinstance(source, Mapping)):
            raise SpecError(
                f"startup is {type(source).__name__}",
                fix="None, a function that initialises the tensors in place, a state dict, or a list of these",
            )
        if callable(source):
            try:
                signature_of(source).bind()
            except TypeError:
                raise SpecError("the startup function needs arguments", fix="lambda: initialise(model)") from None
    return sources


def run_startup(sources: Sequence[Source], states: Sequence[State], executor: Executor) -> None:
    """Leave every first value in the user's own tensor, from where a program takes rank 0's."""
    loads = [_match(source, states) if isinstance(source, Mapping) else {} for source in sources]
    with torch_private.no_torch_function():
        empty = [state for state in states if state.tensor.is_meta]
    if not any(map(callable, sources)):
        _refuse_unset([state for state in empty if not any(state in load for load in loads)])
    for state in states if sources else ():
        holding_of(state.tensor).give_back(executor)
    for state in empty:
        refill(state.tensor, _unset_like(state.tensor))
    try:
        for source, load in zip(sources, loads):
            with torch.no_grad():
                if callable(source):
                    _call(source, states)
                for state, value in load.items():
                    state.tensor.copy_(value)
        _refuse_unset([state for state in empty if _is_unset(state.tensor)])
    except BaseException:
        for state in empty:
            meta = torch.empty_like(state.tensor, device="meta", requires_grad=state.tensor.requires_grad)
            torch_private.swap_contents(state.tensor, meta)
        raise


def _match(values: Mapping[str, Tensor], states: Sequence[State]) -> dict[State, Tensor]:
    by_name = {name: state for state in states for name in state.names}
    if unused := [key for key in values if key not in by_name]:
        warnings.warn(f"startup has values that the model does not use: {_some(unused)}", AutoparWarning, stacklevel=2)
    found = {}
    for name, value in values.items():
        if (state := by_name.get(name)) is None:
            continue
        if not isinstance(value, Tensor) or value.is_meta:
            raise CheckpointError(
                f'startup\'s "{name}" is not a tensor with values', fix="a state dict of real tensors"
            )
        if value.shape != state.tensor.shape:
            raise CheckpointError(
                f"startup's \"{name}\" is {list(value.shape)}, but the model's is {list(state.tensor.shape)}",
                fix="the state dict of a model with the same sizes",
            )
        found[state] = value
    return found


def _call(function: Callable[[], object], states: Sequence[State]) -> None:
    types = [(state.tensor.shape, state.tensor.dtype) for state in states]
    if isinstance(function(), Mapping):
        message = "the startup function returned a mapping, which is ignored; to load a state dict, pass it as startup"
        warnings.warn(message, AutoparWarning, stacklevel=2)
    _adopt_replacements(states)
    for state, before in zip(states, types):
        if (state.tensor.shape, state.tensor.dtype) != before:
            raise SpecError(f'startup changes the shape or dtype of "{state.name}"', fix="do that before parallelize")


def _adopt_replacements(states: Sequence[State]) -> None:
    """A startup function may assign a new tensor, but the optimizer and the plan refer to the old one."""
    for state in states:
        for table, key in state.slots:
            new = table.get(key)
            if new is state.tensor:
                continue
            if any(new is other.tensor for other in states) or getattr(new, "shape", None) != state.tensor.shape:
                raise SpecError(f'startup ties, removes or reshapes "{state.name}"', fix="do that before parallelize")
            state.tensor.copy_(new)  # type: ignore[arg-type]
            table[key] = state.tensor


def _unset_like(tensor: Tensor) -> Tensor:
    unset = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if tensor.is_floating_point() or tensor.is_complex():
        return unset.fill_(torch.nan)
    unset.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)
    return unset


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool((tensor.reshape(-1, 1).view(torch.uint8) == _UNSET_BYTE).all(1).any()) and tensor.dtype != torch.uint8


def _refuse_unset(states: Sequence[State]) -> None:
    if states:
        raise CheckpointError(
            f"startup leaves tensors of the meta device with no value: {_some([state.name for state in states])}",
            fix="set them in a startup function or state dict; startup=[function, state_dict] does both",
        )


def _some(names: Sequence[object]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(f'"{name}"' for name in names[:8]) + more
