"""Gives the user's tensors their first values, as the `startup` argument says."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.errors import AutoparWarning, CheckpointError, SpecError, some
from autopar.ir.state import State
from autopar.runtime import allocator
from autopar.runtime.checkpoint.agreement import agreed
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.contents import Contents, has_no_value
from autopar.runtime.checkpoint.loading import set_extra_states
from autopar.runtime.checkpoint.weights import model_names, open_weights
from autopar.runtime.executors import Executor
from autopar.runtime.holding import Sharded, holding_of, own_shards
from autopar.runtime.paging import Pager, needs_paging
from autopar.runtime.release import refill

Source = Callable[[], object] | Mapping[str, Tensor] | Path

_UNSET_BYTE, _UNSET_RUN = 0xA5, 16


@dataclass
class _Load:
    """What one source has for the model."""

    tensors: dict[State, Tensor | Stored] = field(default_factory=dict)
    extra_states: dict[str, Any] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)


def parse_startup(startup: Any) -> list[Source]:
    """The sources of first values, later ones winning."""
    sources = [each for each in (startup if isinstance(startup, list | tuple) else [startup]) if each is not None]
    for source in sources:
        is_data = isinstance(source, Mapping | str | os.PathLike) and source != ""
        if isinstance(source, torch.nn.Module) or not (callable(source) or is_data):
            raise SpecError(
                f"startup is {'an empty path' if isinstance(source, str) else type(source).__name__}",
                fix="None, a function that initialises the tensors in place, a state dict, a path, or a list of these",
            )
        if callable(source):
            try:
                inspect.signature(source).bind()
            except TypeError:
                raise SpecError("the startup function needs arguments", fix="lambda: initialise(model)") from None
            except ValueError:
                pass  # Some builtins have no signature.
    return [Path(os.fsdecode(each)).absolute() if isinstance(each, str | os.PathLike) else each for each in sources]


def run_startup(sources: Sequence[Source], contents: Contents, executor: Executor) -> None:
    """Leave every first value in shards, or in the user's own tensor, from where a program takes rank 0's.

    A function needs whole tensors, which for a large meta model are on disk. What comes after the last function goes
    straight into shards.
    """
    states, loads = contents.states, list[_Load]()
    # The sources before this index fill whole tensors; `final` has what the later ones give.
    called = max((index + 1 for index, source in enumerate(sources) if callable(source)), default=0)
    final: dict[State, Tensor | Stored] = {}
    empty = [state for state in states if has_no_value(state.tensor)]
    paged = empty if needs_paging(empty) else []

    def prepare() -> tuple[str, bool]:
        loads.extend(_open(source, contents) for source in sources)
        final.update(pair for load in loads[called:] for pair in load.tensors.items())
        if not called:
            _refuse_unset([state for state in empty if state not in final])
        plan = [(index, isinstance(final[state], Stored)) for index, state in enumerate(states) if state in final]
        return hashlib.sha256(repr(plan).encode()).hexdigest(), bool(paged)

    plans, are_paged = zip(*agreed(executor, "startup", prepare))
    # Ranks may differ in their sources, as when only rank 0 has read a state dict. Each then fills its own tensors.
    if len(set(plans)) > 1:
        called, final = len(sources), {}
    if unused := [key for load in loads for key in load.unused]:
        warnings.warn(f"startup has values that the model does not use: {some(unused)}", AutoparWarning, stacklevel=2)
    shards = _read_shards(final, contents, executor)
    with contextlib.closing(Pager(paged if called else [])) as pager:
        if called:
            _fill_whole(sources[:called], loads, states, final, executor, pager)
        extra_states = {name: value for load in loads for name, value in load.extra_states.items()}
        set_extra_states(contents.keepers(), extra_states, executor, "startup")
        for state, value in shards.items():
            holding_of(state.tensor).restore(value, state.name)
        if any(are_paged):
            _keep_shards(contents, executor)


def _keep_shards(contents: Contents, executor: Executor) -> None:
    """One tensor at a time, and also those that no program may ever ask for, which would keep the file."""
    for state in contents.states:
        if not (holding := holding_of(state.tensor)).is_taken:
            whole, layout = executor.from_rank(state.tensor.detach(), 0), contents.layout(state, executor.mesh)
            holding.restore(Sharded(executor, layout, own_shards(whole, layout, executor)), state.name)
            del whole
            if state.tensor.nbytes >= 2**20:
                allocator.trim()


def _read_shards(
    values: Mapping[State, Tensor | Stored], contents: Contents, executor: Executor
) -> dict[State, Sharded]:
    layouts = {state: contents.layout(state, executor.mesh) for state in contents.states if state in values}
    shards = {}

    def read_files() -> None:
        for state, layout in layouts.items():
            if isinstance(value := values[state], Stored):
                shards[state] = value.sharded(layout, executor, state.tensor.dtype)

    agreed(executor, "startup", read_files)
    for state, layout in layouts.items():
        if isinstance(value := values[state], Tensor):
            whole = executor.from_rank(value.detach().to(state.tensor.dtype), 0)
            shards[state] = Sharded(executor, layout, own_shards(whole, layout, executor))
    return shards


def _fill_whole(
    sources: Sequence[Source],
    loads: Sequence[_Load],
    states: Sequence[State],
    replaced: Mapping[State, object],
    executor: Executor,
    pager: Pager,
) -> None:
    empty = [state for state in states if has_no_value(state.tensor)]
    needed = [state for state in empty if state not in replaced]
    # A function that only has to compute buffers, such as rotary tables, leaves the weights' pages untouched.
    marks_all = any(state.saved for state in needed)
    for state in states:
        holding_of(state.tensor).give_back(executor)
    try:
        with pager, torch.no_grad():
            for state in empty:
                refill(state.tensor, torch.empty(state.tensor.shape, dtype=state.tensor.dtype, device="cpu"))
                if marks_all or state not in replaced:
                    _mark_unset(state.tensor)
            pager.flush()
            for source, load in zip(sources, loads):
                if callable(source):
                    _call(source, states)
                for state, value in load.tensors.items():
                    state.tensor.copy_(value.whole() if isinstance(value, Stored) else value)
            _refuse_unset([state for state in needed if _is_unset(state.tensor)])
    except BaseException:
        for state in empty:
            meta = torch.empty_like(state.tensor, device="meta", requires_grad=state.tensor.requires_grad)
            torch_private.swap_contents(state.tensor, meta)
        raise


def _open(source: Source, contents: Contents) -> _Load:
    if isinstance(source, Mapping):
        return _match(source, contents, "startup's")
    if not isinstance(source, Path):
        return _Load()
    values, buffers, written = open_weights(source)
    by_name, stored = contents.by_name(), values | buffers
    names = model_names(stored, {*by_name, *contents.keepers()})
    # Non-persistent buffers follow from the model's settings, so they are only taken where that leaves them no value.
    wanted = {name for name, state in by_name.items() if state.saved or has_no_value(state.tensor)}
    spare = {key for key in buffers if key not in written and names[key] not in wanted}
    values = {names[key]: value for key, value in stored.items() if key not in spare}
    return _match(values, contents, f'in "{source}",')


def _match(values: Mapping[str, Any], contents: Contents, whose: str) -> _Load:
    load, by_name, keepers = _Load(), contents.by_name(), contents.keepers()
    for name, value in values.items():
        if name in keepers:
            load.extra_states[name] = value.whole() if isinstance(value, Stored) else value
        elif (state := by_name.get(name)) is None:
            load.unused.append(name)
        elif not isinstance(value, Stored) and (not isinstance(value, Tensor) or value.is_meta):
            raise CheckpointError(f'{whose} "{name}" is not a tensor with values', fix="a state dict of real tensors")
        elif value.shape != state.tensor.shape:
            raise CheckpointError(
                f'{whose} "{name}" is {list(value.shape)}, but the model\'s is {list(state.tensor.shape)}',
                fix="the state dict of a model with the same sizes",
            )
        else:
            load.tensors[state] = value
    return load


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


def _mark_unset(tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        tensor.data.view(-1).view(torch.uint8).fill_(_UNSET_BYTE)  # Through `.data`, so that it counts as no write.


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    marked = (tensor.reshape(-1, 1).view(torch.uint8) == _UNSET_BYTE).all(1)
    if tensor.itemsize > 2 or tensor.dtype == torch.bool:
        return bool(marked.any())
    # The mark is an ordinary value of a narrow integer, such as a quantised weight, so only a long run of it counts.
    if marked.all():
        return bool(marked.any()) and not torch_private.version(tensor)
    return len(marked) >= _UNSET_RUN and bool(marked.unfold(0, _UNSET_RUN, _UNSET_RUN).all(1).any())


def _refuse_unset(states: Sequence[State]) -> None:
    if states:
        raise CheckpointError(
            f"startup leaves tensors of the meta device with no value: {some([state.name for state in states])}",
            fix="set them in a startup function or state dict; startup=[function, state_dict] does both",
        )
