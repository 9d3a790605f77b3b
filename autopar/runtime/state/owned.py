"""What the user's code gets, and may do, where it uses a released weight."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.errors import AutoparError, PlanError
from autopar.layout import DATA_AXIS
from autopar.layout.mesh import axis_size
from autopar.runtime.state.aliases import OwnShards, Store
from autopar.runtime.state.gradient import HANDLE, Gradient, GradientTensor, add_to, gradient_of, set_gradient
from autopar.runtime.state.shard_tensor import ShardTensor, check_like, sharded_copy
from autopar.runtime.state.sharded import Arrangement, Sharded
from autopar.torch_private import stand_ins

if TYPE_CHECKING:
    from autopar.runtime.state.sharded_state import ShardedState

NAME, STATE, TYPE, STORE = "_autopar_name", "_autopar_state", "_autopar_type", "_autopar_store"
"""Keys in a released tensor's `vars`."""
UPDATING = contextvars.ContextVar("updating", default=False)


@contextlib.contextmanager
def updating() -> Iterator[None]:
    """An optimizer that looked at the model's own parameters would find no gradients, and silently skip them."""
    token = UPDATING.set(True)
    try:
        yield
    finally:
        UPDATING.reset(token)


@dataclass
class InLoop:
    """Said of a weight whose program runs in the ordinary loop, where `.grad` means what it does on one device."""

    is_wrapped: bool
    gradient_place: Arrangement | None = None
    """Where backward last put its gradient."""


IN_LOOP = WeakIdKeyDictionary()


def stale(name: str) -> AutoparError:
    return AutoparError(
        f'"{name}" is owned by an autopar program, so the model\'s own copy has no values',
        fix="program.evaluate(...) or program.state_dict(); or program.gather() to put the weights back",
    )


class WeightStore(Store):
    """Follows a weight, in shards or not, until the weight gets other `.data`."""

    is_weight = True

    def __init__(self, weight: Tensor) -> None:
        self._weight, self.name = weight, vars(weight)[NAME]
        self._state: ShardedState = vars(weight)[STATE]
        self.left: OwnShards | None = None
        """The old value, after that."""

    @property
    def place(self) -> Arrangement | None:  # type: ignore[override]
        return self.left.place if self.left else self._held()[0] if NAME in vars(self._weight) else None

    def read(self) -> Sharded:
        return self.left.read() if self.left else self._held()[1]

    def write(self) -> Sharded:
        return self.left.read() if self.left else self._state.for_eager_write()

    def whole(self) -> Tensor:
        if self.left:
            return self.left.whole()
        return super().whole() if self.place else self._weight.detach()

    def become_plain(self, device: torch.device) -> None:
        if self.left:
            self.left.become_plain(device)

    def _held(self) -> tuple[Arrangement, Sharded]:
        if (held := self._state.for_eager_use()) is None or UPDATING.get():
            raise stale(self.name)
        return held


def store_of(weight: Tensor) -> WeightStore:
    own = vars(weight)
    if (store := own[STORE]() if STORE in own else None) is None:
        own[STORE] = weakref.ref(store := WeightStore(weight))
    return store


def alias_of(weight: Tensor) -> ShardTensor:
    made = stand_ins.tensor_without_memory(ShardTensor, *vars(weight)[TYPE])
    made.store = store_of(weight)
    return made


class Tracked(torch.autograd.Function):
    """A weight, for an op that autograd records. The weight's accumulation hook takes the gradient from there."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        made = alias_of(weight)
        made.is_tracked = True
        return made

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.plain() if isinstance(gradient, ShardTensor) else gradient


def refuse_plain_call(weight: Tensor) -> None:
    """Every rank would run the whole model, and gather each weight for it. Only a wrapped module's parts may."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code is not torch_private.MODULE_CALL:
        frame = frame.f_back
    if frame is not None and not (weight in IN_LOOP and IN_LOOP[weight].is_wrapped):
        raise stale(vars(weight)[NAME])


def set_data(weight: Tensor, value: Tensor) -> None:
    """The value is copied. What has stood for the weight so far keeps the old one, as in `old = p.data; p.data = x`."""
    own = vars(weight)
    earlier = own[STORE]() if STORE in own else None
    if isinstance(value, ShardTensor) and value.store is earlier and not value.viewed:
        return
    check_like(weight, value, own[NAME])
    if value.device not in (weight.device, store_of(weight).read().executor.device):
        raise stale(own[NAME])
    old = earlier and OwnShards(earlier.name, earlier.read().copied())
    with torch.no_grad():
        alias_of(weight).copy_(value)
    if earlier:
        earlier.left = old
        del own[STORE]


def set_own_gradient(weight: Tensor, value: Tensor) -> None:
    """`weight.grad = value`, in the ordinary loop. The value is copied, unless it has been this weight's `.grad`."""
    if isinstance(value, GradientTensor) and value.weight() is weight:
        set_gradient(weight, value.store)
        vars(weight)[HANDLE] = value
        return
    check_like(weight, value, f"{vars(weight)[NAME]}.grad")
    made = _new_gradient(weight)
    made.reduced = sharded_copy(value, made.place, store_of(weight).read().executor, made)
    set_gradient(weight, made)


def add_own_gradient(weight: Tensor, value: Tensor) -> None:
    """What the user's own autograd has computed. A wrapped module's weight gets the data ranks' mean, as under DDP."""
    name, executor = vars(weight)[NAME], store_of(weight).read().executor
    with torch_private.no_torch_function():
        if torch_private.gradient_hooks(weight):
            raise PlanError(
                f'"{name}" has a hook and a gradient from outside the program, so the hook would see each part alone',
                fix="use the weight only inside the module or the loss; or change `.grad` after backward instead",
            )
    if (gradient := gradient_of(weight)) is None:
        gradient = _new_gradient(weight)
    value = value.plain() if isinstance(value, ShardTensor) else value
    if IN_LOOP[weight].is_wrapped and axis_size(executor.mesh, DATA_AXIS) > 1:
        with executor.call(f'averaging the gradient of "{name}" from outside the module'):
            value = executor.merged([value], (None,) * len(executor.mesh.names))[1][0]
    with torch.no_grad():
        add_to([gradient], [sharded_copy(value, gradient.place, executor, gradient)], [False])
    if gradient_of(weight) is None:
        set_gradient(weight, gradient)


def _new_gradient(weight: Tensor) -> Gradient:
    if (old := gradient_of(weight)) is not None:
        return Gradient(old.name, old.place, old.stored, old.reduce)
    stored, usual = store_of(weight).place, IN_LOOP[weight].gradient_place
    assert stored is not None
    return Gradient(vars(weight)[NAME], usual if usual and usual.mesh == stored.mesh else stored, stored, None)
