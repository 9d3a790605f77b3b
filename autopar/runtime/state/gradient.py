"""A weight's gradient between backward and the update, as the ranks hold it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from autopar import torch_private
from autopar.errors import PlanError
from autopar.runtime.state.aliases import OwnShards, Store
from autopar.runtime.state.shard_tensor import ShardTensor
from autopar.runtime.state.sharded import Arrangement, Sharded, place_of
from autopar.torch_private import stand_ins

_KEY = "_autopar_gradient"
HANDLE = "_autopar_grad"
"""The key in a released weight's `vars` of its `.grad`, once that has been asked for."""
_SPARE = "_autopar_spare_grad"
"""The key of an earlier one that nobody has kept. Making new ones would be a fifth of the time that clipping takes."""
_WEIGHTS: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""Those that have ever had a gradient, in the same order on all ranks."""


class Gradient(Store):
    """The sum of two parts, of which either may be missing: what is reduced, and each data rank's own term."""

    place: Arrangement

    def __init__(
        self, name: str, place: Arrangement, stored: Arrangement, reduce: Callable[[Gradient], None] | None
    ) -> None:
        self.name, self.place = name, place
        self.stored = stored
        """Where the weight itself is, and with it the terms."""
        self.reduced: Sharded | None = None
        self.terms: Sharded | None = None
        self.reduce = reduce
        """Moves `terms` into `reduced`, for this and all other gradients of its program. Every rank must call it."""
        self.norms = {}

    def value(self) -> Sharded:
        """Its shards may be changed in place. Another backward may replace the items of their list."""
        value, self.norms = self.read(), {}
        return value

    write = value

    def read(self) -> Sharded:
        if self.terms is not None:
            assert self.reduce is not None
            self.reduce(self)
        assert self.reduced is not None
        return self.reduced

    def siblings(self) -> list[Gradient]:
        others = (each for weight in _WEIGHTS.values() if (each := gradient_of(weight)) and each is not self)
        return [each for each in others if self.reduce and each.reduce == self.reduce and any(each.place.layout)]


class GradientTensor(ShardTensor):
    """A weight's `.grad`."""

    store: Gradient
    weight: Callable[[], Tensor | None]

    def rebind(self, store: OwnShards) -> None:
        old, weight = self.store, self.weight()
        self.store = Gradient(old.name, old.place, old.stored, old.reduce)
        self.store.reduced = store.read()
        if weight is not None and vars(weight).get(_KEY) is old:
            vars(weight)[_KEY] = self.store


stand_ins.allow_in_foreach(GradientTensor)


def gradient_of(weight: Tensor) -> Gradient | None:
    """While the weight is not released, its own `.grad` may stand for one."""
    own = vars(weight)
    if "_autopar_name" in own:
        return own.get(_KEY)
    grad = weight.grad if weight.is_leaf else None
    return grad.store if isinstance(grad, GradientTensor) and grad.weight() is weight else None


def set_gradient(weight: Tensor, gradient: Gradient | None) -> None:
    own = vars(weight)
    if HANDLE in own and (spare := stand_ins.pop_if_unused(own, HANDLE)) is not None:
        del spare.store
        own[_SPARE] = spare
    if "_autopar_name" not in own:
        like = weight.shape, weight.dtype, weight.device
        weight.grad = None if gradient is None else _new_handle(weight, gradient, *like)
    elif gradient is None:
        own.pop(_KEY, None)
    else:
        own[_KEY] = gradient
        if "_autopar_listed" not in own:
            own["_autopar_listed"], _WEIGHTS[id(weight)] = True, weight


def forget(weight: Tensor) -> None:
    """Leave nothing in a tensor that is no longer released."""
    set_gradient(weight, None)
    for key in (_SPARE, "_autopar_listed"):
        vars(weight).pop(key, None)


def handle_of(weight: Tensor) -> GradientTensor | None:
    own = vars(weight)
    if (handle := own.get(HANDLE)) is None and (gradient := own.get(_KEY)) is not None:
        if (handle := own.pop(_SPARE, None)) is None:
            handle = _new_handle(weight, gradient, *own["_autopar_type"])
        own[HANDLE], handle.store = handle, gradient
    return handle


def _new_handle(weight: Tensor, gradient: Gradient, *like: Any) -> GradientTensor:
    handle = stand_ins.tensor_without_memory(GradientTensor, *like)
    handle.store, handle.weight = gradient, weakref.ref(weight)
    return handle


def gradient_in(
    weight: Tensor, name: str, place: Arrangement, stored: Arrangement, reduce: Callable[[Gradient], None]
) -> Gradient:
    """The gradient that a program's backward adds to. One that the user or another program has left moves there."""
    if (gradient := gradient_of(weight)) is None:
        if "_autopar_name" not in vars(weight) and weight.grad is not None:
            raise PlanError(
                f'"{name}" was gathered after this forward, and has got a gradient of its own since',
                fix="call backward before program.gather()",
            )
        set_gradient(weight, gradient := Gradient(name, place, stored, reduce))
    elif gradient.place is not place or gradient.stored is not stored or gradient.reduce != reduce:
        gradient.value()  # Its terms are the other program's to reduce.
        gradient.name, gradient.place, gradient.stored, gradient.reduce = name, place, stored, reduce
    return gradient


def drop_gradients(weights: Iterable[Tensor]) -> None:
    with torch_private.no_torch_function():
        for weight in weights:
            if (own := vars(weight)).pop(_KEY, None) is None:
                weight.grad = None
            own.pop(HANDLE, None)


def add_to(gradients: Sequence[Gradient], values: Sequence[Sharded], are_terms: Sequence[bool]) -> None:
    """A first value is kept as it is, and not copied."""
    totals: list[Tensor] = []
    added: list[Tensor] = []
    for gradient, value, is_term in zip(gradients, values, are_terms):
        if gradient.reduced is not None:
            gradient.norms = {}
            _move(gradient, value)
        if (total := gradient.terms if is_term else gradient.reduced) is not None:
            totals += total.shards
            added += value.shards
        elif is_term:
            gradient.terms = value
        else:
            gradient.reduced = value
    if totals:
        stand_ins.add_all(totals, added)


def _move(gradient: Gradient, beside: Sharded) -> None:
    old, layout = gradient.reduced, gradient.place.layout
    assert old is not None
    is_there = old.executor is beside.executor and old.layout is layout
    if not is_there and place_of(old.executor, old.layout) is not gradient.place:
        gradient.reduced = Sharded(beside.executor, layout, old.laid_out(gradient.place, beside.executor))
