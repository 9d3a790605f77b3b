"""Decides what of a LightningModule is compiled: each outermost call of a module that has state, or else a whole step.

The Python between those calls runs eagerly, so it may do anything. A pipeline or microbatches need the loss inside the
compiled code, so for them the step is one call.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autopar.errors import PlanError, TraceError
from autopar.layout.layout import whole
from autopar.lightning import postponed
from autopar.program.program import Program
from autopar.runtime.state.release import Released
from autopar.runtime.state.sharded_state import Sharded, own_shards, sharded_state
from autopar.torch_private import stand_ins
from autopar.trace import source
from autopar.trace.batch import signature_of
from autopar.trace.marks import runs_plainly


class _Returned(NamedTuple):
    """The loss stays where a plan looks for it."""

    first: Any
    others: dict[str, Any] | None
    calls: list[postponed.NotedCall]


class _Piece:
    """One function that is compiled."""

    # With no weak references, the program keeps the traces of all pieces, although they share their code.
    __slots__ = ("function", "is_planned", "name", "refusal", "signature")

    def __init__(self, name: str, function: Callable[..., Any], signature: inspect.Signature) -> None:
        self.name, self.function, self.signature = name, function, signature
        self.refusal: TraceError | None = None
        self.is_planned = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with postponed.noting() as calls:
            result = self.function(*args, **kwargs)
        if not calls:
            return result
        if type(result) is dict and "loss" in result:
            return _Returned(result["loss"], result | {"loss": None}, calls)
        return _Returned(result, None, calls)


class CompiledCalls:
    """Until `close`, calls of the modules go to the program of `root`."""

    def __init__(self, root: LightningModule, program: Program) -> None:
        self.program, self._root = program, root
        self._postponing = postponed.Postponing(root)
        self._has_begun = False
        """Until the first batch the module is a plain one, for its summary and for hooks that set its weights."""
        self._states = program._engine.compiler.params.states()
        step = functools.partial(_with_tensors_for_items, root.training_step)
        self._step = _Piece("training_step", step, signature_of(root.training_step))
        self._modules = [(name, module) for name, module in root.named_modules() if not name or _is_compiled(module)]
        for name, module in self._modules:
            piece = _Piece(f"self.{name}" if name else "forward", stand_ins.plain_call(module), signature_of(module))
            stand_ins.replace_call(module, functools.partial(self._call_module, piece))

    def close(self) -> None:
        for _, module in self._modules:
            stand_ins.replace_call(module, None)

    def take_weights(self) -> None:
        """With rank 0's values. A weight that only eager code uses would else stay each rank's own."""
        self._has_begun, engine = True, self.program._engine
        if any(table.get(key) is not each.tensor for each in self._states for table, key in each.slots):
            self._states = engine.compiler.params.states()  # A step has assigned a buffer anew.
        plain = [each for each in self._states if not isinstance(each.tensor, Released)]
        if not plain or engine.gathering.is_open:
            return
        executor = engine.connected()
        with engine.started("taking the weights"), torch.no_grad():
            for state in plain:
                held, layout = sharded_state(state.tensor), whole(executor.mesh)
                held.restore(Sharded(executor, layout, own_shards(held.whole(executor), layout, executor)), state.name)

    def training_step(self, batch: Any, *numbers: int) -> Any:
        """As one call. If it cannot be traced, a module that it calls may still return the loss."""
        # As a number, `batch_idx` would cost a compile for each batch.
        args = batch, *(torch.tensor(number, device="cpu") for number in numbers)
        try:
            return self._run(self._step, args, {}, lambda: self._root.training_step(batch, *numbers))
        except PlanError as error:
            if (refusal := self._step.refusal) is None:
                raise
            problem = f"a pipeline, microbatches and cuda_graphs need the whole training_step, but {refusal.message}"
            raise TraceError(problem, **refusal.details) from error

    def _call_module(self, piece: _Piece, /, *args: Any, **kwargs: Any) -> Any:
        if not self._has_begun or runs_plainly() or self.program._engine.gathering.is_open:
            return piece.function(*args, **kwargs)
        return self._run(piece, args, kwargs, lambda: piece.function(*args, **kwargs))

    def _run(self, piece: _Piece, args: tuple[Any, ...], kwargs: dict[str, Any], eagerly: Callable[[], Any]) -> Any:
        if piece.refusal is None:
            try:
                result = self._compiled(piece, args, kwargs)
            except TraceError as error:
                piece.refusal = error.with_traceback(None)
                problem = f"{piece.name} runs eagerly, and the modules that it calls are compiled one by one"
                source.warn(problem, why=error.message, at=error.details.get("at"), fix=error.details.get("fix"))
            else:
                if type(result) is not _Returned:
                    return result
                first, others, calls = result
                return postponed.make(calls, first if others is None else others | {"loss": first})
        return eagerly()

    def _compiled(self, piece: _Piece, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        engine = self.program._engine
        engine.loss, engine.signature = piece, piece.signature
        if not piece.is_planned:  # The planner lays out only the weights that it sees used.
            engine.compiler.awaits_planner, piece.is_planned = engine.compiler.options.strategy.auto, True
        with self._postponing():
            return self.program(*args, **kwargs)


def _is_compiled(module: nn.Module) -> bool:
    has_state = next(itertools.chain(module.parameters(), module.buffers()), None) is not None
    return has_state and not postponed.is_metric(module)


def _with_tensors_for_items(method: Callable[..., Any], /, *args: Any) -> Any:
    with _TensorsForItems():
        return method(*args)


class _TensorsForItems(TorchFunctionMode):
    """For `self.log("loss", loss.item())`: where a trace cannot know the number, it goes on with a 0-d tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except TraceError:
            if func is not Tensor.item:
                raise
            return args[0].detach().reshape(()).clone()
