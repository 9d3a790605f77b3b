"""`program.gathered()`: lends the whole weights to the user's model, and takes them back with their changes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from autopar import torch_private
from autopar.errors import PlanError, SpecError, some
from autopar.ir.state import State
from autopar.rank.checksums import checksum, hash_of
from autopar.runtime.executors import Executor
from autopar.runtime.state.sharded_state import Holding, sharded_state

if TYPE_CHECKING:
    from autopar.program.engine import Engine


@dataclass
class _Loan:
    state: State
    holding: Holding | None
    type: tuple[torch.Size, torch.dtype]
    version: int
    checksum: int
    accumulator: object
    """Autograd's node for the weight, which keeps its hook only while something refers to it."""


@dataclass
class _Change:
    value: Tensor
    checksum: int
    is_certain: bool
    """Not if it was written, and may have got the values that it had."""


class Gathering:
    def __init__(self) -> None:
        self._depth = 0
        self._loans: list[_Loan] | None = None
        self._changes: dict[str, _Change] | None = None
        """This rank's, until it has compared them with the others'."""

    @property
    def is_open(self) -> bool:
        return self._loans is not None

    @property
    def is_idle(self) -> bool:
        return self._loans is None and self._changes is None

    @contextlib.contextmanager
    def block(self, engine: Engine) -> Iterator[None]:
        if self._depth == 0:
            engine.call("gathered", lambda: self._lend(engine))
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            reshaped = self._take_back(engine) if self._depth == 0 else []
        # After an exception, the other ranks may be anywhere. So that one compares at its next call, if it makes one.
        if self._depth == 0:
            self._compare(engine)
            _refuse_reshaped(reshaped)

    @contextlib.contextmanager
    def suspended(self, engine: Engine) -> Iterator[None]:
        """Wraps a call of the program, which needs the shards."""
        was_open, reshaped = self.is_open, self._take_back(engine)
        self._compare(engine)
        _refuse_reshaped(reshaped)
        yield
        if was_open:
            self._lend(engine)

    def _lend(self, engine: Engine) -> None:
        executor, loans = engine.connected(), []
        with engine.started("gathered()"):
            for state in engine.compiler.params.states():
                tensor, held = state.tensor, sharded_state(state.tensor)
                holding = held.holding
                if not held.is_taken and len(executor.comms) < executor.mesh.size:
                    first = held.whole(executor).to(tensor.device)
                    if not torch.equal(first, tensor):
                        held.assign(first)
                held.give_back(executor)
                marks = torch_private.version(tensor), checksum(tensor)
                loans.append(_Loan(state, holding, (tensor.shape, tensor.dtype), *marks, _without_backward(state)))
        self._loans = loans

    def _take_back(self, engine: Engine) -> list[str]:
        """It does not communicate. Returns the parameters that are no longer what the program was made for."""
        if self._loans is None:
            return []
        loans, self._loans, self._changes, reshaped = self._loans, None, {}, []
        states, lent = engine.compiler.params.states(), {id(loan.state.tensor) for loan in loans}
        by_name, present = {name: each for each in states for name in each.names}, {id(each.tensor) for each in states}
        with torch.inference_mode(False), torch.no_grad():
            for loan in loans:
                tensor, name, held = loan.state.tensor, loan.state.name, sharded_state(loan.state.tensor)
                if held.is_taken:  # By another program.
                    continue
                if not _is_back(loan, by_name.get(name), present, lent):
                    reshaped += [name] if isinstance(tensor, nn.Parameter) else []
                    continue
                now = checksum(tensor)
                if now != loan.checksum or torch_private.version(tensor) != loan.version:
                    self._changes[name] = _Change(tensor.detach(), now, now != loan.checksum)
                if loan.holding is not None:
                    held.take_again(loan.holding, name, name in self._changes)
        engine.compiler.params.claim()
        return reshaped

    def _compare(self, engine: Engine) -> None:
        """A change that only some ranks have made goes to all."""
        changes, self._changes = self._changes, None
        if changes is None:
            return
        executor, states = engine.connected(), engine.compiler.params.states()
        types = hash_of(repr([(state.name, tuple(state.tensor.shape)) for state in states]).encode())
        own = {name: [change.checksum, change.is_certain] for name, change in changes.items()}
        with executor.call("leaving gathered()"), torch.inference_mode(False), torch.no_grad():
            all_types, by_rank = zip(*executor.every_rank([types, own]))
            disputed = []
            for state in states if len(set(all_types)) == 1 else ():
                marks = {rank: each[state.name] for rank, each in enumerate(by_rank) if state.name in each}
                marks = {rank: mark for rank, mark in marks.items() if mark[1]} or marks
                values = {value for value, _ in marks.values()}
                if marks and (len(marks) < len(by_rank) or len(values) > 1):
                    _spread(state, changes.get(state.name), min(marks), executor)
                follows_first = engine.compiler.options.own_batch and not isinstance(state.tensor, nn.Parameter)
                disputed += [state.name] if len(values) > 1 and not follows_first else []
        fix = "make the same change on every rank, or make it on one rank alone"
        if len(set(all_types)) > 1:
            raise PlanError("inside gathered(), the ranks have given the model different tensors or shapes", fix=fix)
        if disputed:
            raise PlanError(
                f"inside gathered(), the ranks have changed {some(disputed)} in different ways",
                why="there is one model, which now has the first of those changes",
                fix=fix,
            )


def _spread(state: State, change: _Change | None, source: int, executor: Executor) -> None:
    own = change.value if change else torch.empty(state.tensor.shape, dtype=state.tensor.dtype, device="meta")
    sharded_state(state.tensor).assign(executor.from_rank(own, source))


def _is_back(loan: _Loan, heir: State | None, present: set[int], lent: set[int]) -> bool:
    """Whether the model has the tensor, with its old type. `heir` is what has its name now.

    The optimizer and the plans refer to the old tensor, so that takes the values of one that is put in its place.
    """
    old = loan.state.tensor
    if (old.shape, old.dtype) != loan.type or id(old) in present:
        return (old.shape, old.dtype) == loan.type
    if heir is None or id(new := heir.tensor) in lent or (new.shape, new.dtype) != loan.type:
        return False
    old.copy_(new).requires_grad_(new.requires_grad and isinstance(new, nn.Parameter))
    for table, key in heir.slots:
        table[key] = old
    heir.tensor = old
    return True


def _refuse_reshaped(names: list[str]) -> None:
    if names:
        raise SpecError(
            f"inside gathered(), {some(names)} got another shape, dtype or tie, or was removed",
            why="the plans and the optimizer's state are for the old parameters",
            fix="do that before parallelize or wrap; or make a new optimizer and a new program now",
        )


def _without_backward(state: State) -> object:
    def refuse(gradients: Any) -> NoReturn:
        raise PlanError(
            f'backward reaches "{name}" from a forward inside gathered(), where the model is a plain one',
            why="that gradient would be this rank's alone, and the update would miss it",
            fix="run that forward outside the block; or torch.autograd.grad for a gradient that no optimizer needs",
        )

    name = state.name
    if not (state.tensor.requires_grad and state.tensor.is_leaf):
        return None
    with torch.enable_grad():
        node = get_gradient_edge(state.tensor).node
    node.register_prehook(refuse)
    return node
