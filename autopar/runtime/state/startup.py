"""Gives the user's tensors their first values, as the `startup` argument says."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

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
from autopar.runtime.executors import Executor
from autopar.runtime.state.paging import Pager, needs_paging
from autopar.runtime.state.release import refill
from autopar.runtime.state.sharded_state import Sharded, own_shards, sharded_state
from autopar.runtime.weights import Matched, check_filled, open_loads
from autopar.runtime.weights.names import is_within
from autopar.torch_private import loading

_UNSET_BYTE, _UNSET_RUN = 0xA5, 16
_FORMS = "None, a function that initialises the tensors in place, a state dict, a path, or a list of these"


class Source(NamedTuple):
    given: Callable[[], object] | Mapping[str, Any] | Path
    module: str = ""
    """The name of the module that it is for, if not for all."""


def parse_startup(startup: Any, modules: Collection[str], module: str = "") -> list[Source]:
    """The sources of first values, later ones winning. `modules` are the names that may have a startup of their own."""
    if startup is None or isinstance(startup, list | tuple):
        return [source for each in startup or () for source in parse_startup(each, modules, module)]
    if isinstance(startup, str | os.PathLike) and startup != "":
        return [Source(Path(os.fsdecode(startup)).expanduser().absolute(), module)]
    if isinstance(startup, Mapping) and not module and _is_by_module(startup, modules):
        return [source for name, each in startup.items() for source in parse_startup(each, modules, name)]
    if isinstance(startup, torch.nn.Module) or not (callable(startup) or isinstance(startup, Mapping)):
        raise SpecError(f"startup is {'an empty path' if startup == '' else type(startup).__name__}", fix=_FORMS)
    if callable(startup):
        try:
            inspect.signature(startup).bind()
        except TypeError:
            raise SpecError("the startup function needs arguments", fix="lambda: initialise(model)") from None
        except ValueError:
            pass  # Some builtins have no signature.
    return [Source(startup, module)]


def _is_by_module(startup: Mapping[str, Any], modules: Collection[str]) -> bool:
    if any(isinstance(value, Tensor) or str(key).endswith(torch_private.EXTRA_STATE) for key, value in startup.items()):
        return False
    for name in (name for name in startup if not name or name not in modules):
        fix = f"a state dict, or one of {some([each for each in modules if each and '.' not in each])}"
        raise SpecError(f"startup has the key {name!r}, which is no module among params, and no tensor", fix=fix)
    return bool(startup)


@dataclass
class _Filled:
    """What the sources have given so far."""

    contents: Contents
    loads: list[Matched] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)
    from_files: set[State] = field(default_factory=set)
    by_functions: list[set[State]] = field(default_factory=list)
    note: str = ""
    """What to warn of, after `check`."""

    def open(self, source: Source) -> list[Matched]:
        loads = [] if callable(source.given) else open_loads(source.given, source.module, self.contents)
        self.loads += loads
        self.modules.update([source.module] if loads else [])
        self.from_files.update(state for load in loads for state in load.tensors if isinstance(source.given, Path))
        return loads

    def check(self) -> None:
        """Refuse a hole. A function that sets all weights cannot vouch for a file."""
        vouched = {state for each in self.by_functions if each.isdisjoint(self.from_files) for state in each}
        written = {state.name for each in self.by_functions for state in each}
        new = [name for name in check_filled(self.contents, self.modules, self.loads, vouched) if name not in written]
        unused = [key for load in self.loads for key in load.unused]
        notes = [f"has values that the model does not use: {some(unused)}"] if unused else []
        notes += [f"has no values for {some(new)}, which stay as they were built"] if new else []
        self.note = "; and it ".join(notes)


def run_startup(sources: Sequence[Source], contents: Contents, executor: Executor) -> None:
    """Leave every first value in shards, or in the user's own tensor, from where a program takes rank 0's.

    A function needs whole tensors, which for a large meta model are on disk. What comes after the last function goes
    straight into shards.
    """
    states, filled, loads = contents.states, _Filled(contents), list[list[Matched]]()
    sources = [*sources, *_hooks_after_load(sources, contents)]
    # The sources before this index fill whole tensors; `final` has what the later ones give.
    called = max((index + 1 for index, source in enumerate(sources) if callable(source.given)), default=0)
    final: dict[State, Tensor | Stored] = {}
    empty = [state for state in states if has_no_value(state.tensor)]
    paged = empty if needs_paging(empty) else []

    def prepare() -> tuple[str, bool]:
        loads.extend(map(filled.open, sources))
        final.update(pair for each in loads[called:] for load in each for pair in load.tensors.items())
        if not called:
            filled.check()
            _refuse_unset([state for state in empty if state not in final])
        plan = [(index, isinstance(final[state], Stored)) for index, state in enumerate(states) if state in final]
        return hashlib.sha256(repr(plan).encode()).hexdigest(), bool(paged)

    plans, are_paged = zip(*agreed(executor, "startup", prepare))
    # Ranks may differ in their sources, as when only rank 0 has read a state dict. Each then fills its own tensors.
    if len(set(plans)) > 1:
        called, final = len(sources), {}
    shards = _read_shards(final, contents, executor)
    with contextlib.closing(Pager(paged if called else [])) as pager:
        if called:
            _fill_whole(sources[:called], loads, filled, final, executor, pager)
        if filled.note:
            warnings.warn(f"startup {filled.note}", AutoparWarning, stacklevel=2)
        extra_states = {name: value for load in filled.loads for name, value in load.extra_states.items()}
        set_extra_states(contents.keepers(), extra_states, executor, "startup")
        for state, value in shards.items():
            sharded_state(state.tensor).restore(value, state.name)
        if any(are_paged):
            _keep_shards(contents, executor)


def _hooks_after_load(sources: Sequence[Source], contents: Contents) -> list[Source]:
    """They may compute from the weights, so they run as functions do. Children's come before their parent's."""
    roots = [source.module for source in sources if not callable(source.given)]
    modules = [each for name, each in contents.named_modules() if any(is_within(name, root) for root in roots)]
    hooked = filter(loading.has_hooks_after_load, reversed(modules))
    return [Source(functools.partial(loading.run_hooks_after_load, module)) for module in hooked]


def _keep_shards(contents: Contents, executor: Executor) -> None:
    """One tensor at a time, and also those that no program may ever ask for, which would keep the file."""
    for state in contents.states:
        if not (held := sharded_state(state.tensor)).is_taken:
            whole, layout = executor.from_rank(state.tensor.detach(), 0), contents.layout(state, executor.mesh)
            held.restore(Sharded(executor, layout, own_shards(whole, layout, executor)), state.name)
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
    loads: Sequence[Sequence[Matched]],
    filled: _Filled,
    replaced: Mapping[State, object],
    executor: Executor,
    pager: Pager,
) -> None:
    states = filled.contents.states
    empty = [state for state in states if has_no_value(state.tensor)]
    needed = [state for state in empty if state not in replaced]
    # A function that only has to compute buffers, such as rotary tables, leaves the weights' pages untouched.
    marks_all = any(state.saved for state in needed)
    for state in states:
        sharded_state(state.tensor).give_back(executor)
    try:
        with pager, torch.no_grad():
            for state in empty:
                refill(state.tensor, torch.empty(state.tensor.shape, dtype=state.tensor.dtype, device="cpu"))
                if marks_all or state not in replaced:
                    _mark_unset(state.tensor)
            pager.flush()
            for source, opened in zip(sources, loads):
                returned = _call(source.given, filled) if callable(source.given) else None
                if isinstance(returned, Mapping | str | os.PathLike):
                    names = dict(filled.contents.named_modules())
                    opened = [
                        load for each in parse_startup(returned, names, source.module) for load in filled.open(each)
                    ]
                for state, value in (pair for load in opened for pair in load.tensors.items()):
                    state.tensor.copy_(value.whole() if isinstance(value, Stored) else value)
            filled.check()
            _refuse_unset([state for state in needed if _is_unset(state.tensor)])
    except BaseException:
        for state in empty:
            meta = torch.empty_like(state.tensor, device="meta", requires_grad=state.tensor.requires_grad)
            torch_private.swap_contents(state.tensor, meta)
        raise


def _call(function: Callable[[], object], filled: _Filled) -> object:
    states = filled.contents.states
    types = [(state.tensor.shape, state.tensor.dtype) for state in states]
    versions = [torch_private.version(state.tensor) for state in states]
    returned = function()
    _adopt_replacements(states)
    for state, before in zip(states, types):
        if (state.tensor.shape, state.tensor.dtype) != before:
            raise SpecError(f'startup changes the shape or dtype of "{state.name}"', fix="do that before parallelize")
    filled.by_functions.append(
        {state for state, old in zip(states, versions) if torch_private.version(state.tensor) != old}
    )
    return returned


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
