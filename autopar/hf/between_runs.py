"""Between a trainer's runs its model is a plain one, as under DDP. One rank alone may save, merge or sample it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from autopar.program.wrap import WrappedCall
from autopar.runtime.state.release import Released
from autopar.torch_private import stand_ins


class _PlainCall(WrappedCall):
    """It runs eagerly, and `program_of` still finds the program."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return stand_ins.plain_call(self._module())(*args, **kwargs)  # type: ignore[arg-type]


def is_between_runs(model: nn.Module) -> bool:
    """Not if a method of its program has taken the weights again."""
    is_plain = isinstance(stand_ins.replaced_call(model), _PlainCall)
    return is_plain and not any(isinstance(each, Released) for each in (*model.parameters(), *model.buffers()))


def take_over(model: nn.Module) -> nn.Module:
    """Let go of earlier trainers' programs, as for DPO after SFT. peft may have put such a model inside this one."""
    for module in model.modules():
        if is_between_runs(module):
            stand_ins.replace_call(module, None)
    return model


class Runs:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._call, self._depth = model, stand_ins.replaced_call(model), 0

    def put_on_mesh(self) -> None:
        stand_ins.replace_call(self._model, self._call)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """After an exception the other ranks may be anywhere, so the weights stay where they are."""
        self.put_on_mesh()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        program = self._call.program
        if self._depth == 0 and not program._engine.gathering.is_open and self._all_have_room():
            program.gather()
            stand_ins.replace_call(self._model, _PlainCall(self._model, program))

    def _all_have_room(self) -> bool:
        """To run out of memory now would lose what was trained, before the script can save it."""
        engine = self._call.program._engine
        if engine.device.type != "cuda":
            return True
        torch.cuda.empty_cache()
        sizes = [each.nbytes for each in self._model.parameters()]
        has_room = sum(sizes) + 2 * max(sizes, default=0) < torch.cuda.mem_get_info(engine.device)[0]
        with engine.started("the end of a run"):
            return all(engine.connected().every_rank(has_room))
