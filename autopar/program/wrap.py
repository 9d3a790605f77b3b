"""`wrap`: a module that runs as a program when it is called, for code that owns its loop."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from autopar.errors import SpecError
from autopar.ir.strategy import Strategy
from autopar.layout import Mesh
from autopar.layout.mesh import as_mesh, axis_size, fill_world
from autopar.program.api import make_program
from autopar.program.plain_weights import keep_alike
from autopar.program.program import Program
from autopar.runtime.control import job
from autopar.runtime.state.release import enter_loop
from autopar.torch_private import stand_ins
from autopar.trace import source
from autopar.trace.marks import runs_plainly

_M = TypeVar("_M", bound=nn.Module)


class WrappedCall:
    def __init__(self, module: nn.Module, program: Program) -> None:
        self.program, self._module = program, weakref.ref(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        is_plain = runs_plainly() or self.program._engine.gathering.is_open
        return (stand_ins.plain_call(module) if is_plain else self.program)(*args, **kwargs)


def wrap(module: _M, *, startup: Any = None, **options: Any) -> _M:
    """Make a module run on a mesh, with the meaning of `DistributedDataParallel`. Changes it in place, and returns it.

    Each data rank calls it with a batch of its own, of any shape, and gets that batch's results. Gradients are averaged
    over `dp`, and buffers follow the first data rank's. Ranks that share a data rank give the same batch.
    It takes the keywords of `parallelize`, and starts `torch.distributed`'s default group if there is none.
    """
    at = source.here()[0]
    if not isinstance(module, nn.Module):
        raise SpecError(f"wrap takes a module, not {type(module).__name__}", at=at, fix="ap.parallelize for a function")
    for name, inner in module.named_modules():
        if isinstance(stand_ins.replaced_call(inner), WrappedCall):
            what = f'"{name}" inside this module' if name else "this module"
            raise SpecError(f"{what} is wrapped already", at=at, fix="wrap only the outermost module, once")
    if isinstance(strategy := options.get("strategy"), Strategy) and strategy.sync:
        raise SpecError("ap.wrap averages gradients, which sync does not", at=at, fix="ap.parallelize, and its step")
    if stand_ins.replaced_call(module) is not None:
        raise SpecError("this module has been compiled by torch", at=at, fix="Strategy(inductor=True) instead")
    program = make_program(module, startup, module, True, **options)
    enter_loop([*module.parameters(), *module.buffers()], is_wrapped=True)
    stand_ins.replace_call(module, WrappedCall(module, program))
    program._engine.open_default_group()
    if program._engine.has_peers:
        program._engine.compiler.first_of = functools.partial(_first_of, weakref.ref(program._engine))
        keep_alike(program._engine)
    return module


def _first_of(engine: Callable[[], Any], value: Any) -> Any:
    executor = engine().connected()
    with executor.call("planning"):
        return executor.every_rank(value)[0]


def trainers_strategy(mesh: Mesh | None, specs: Mapping[str, Any] | None, strategy: Strategy) -> Strategy:
    """For a trainer's plug-in: with no specs, the planner fills an axis named tp."""
    if specs is not None or mesh is None or not isinstance(strategy, Strategy):
        return strategy
    is_open = axis_size(fill_world(as_mesh(mesh), job.world_size()), "tp") > 1
    return replace(strategy, auto=True) if is_open else strategy


def is_wrapped(module: nn.Module) -> bool:
    return isinstance(stand_ins.replaced_call(module), WrappedCall)


def program_of(module: nn.Module) -> Program:
    """The program of a wrapped module: to save and load it, and to inspect its plan."""
    call = stand_ins.replaced_call(module) if isinstance(module, nn.Module) else None
    if not isinstance(call, WrappedCall):
        raise SpecError(
            f"this {type(module).__name__} is not wrapped", at=source.here()[0], fix="ap.wrap(module) first"
        )
    return call.program
