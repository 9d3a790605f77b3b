"""A weight's gradient between backward and the update, as the ranks hold it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from autopar import torch_private
from autopar.runtime.state.sharded_state import Arrangement, Sharded

_KEY = "_autopar_gradient"


class Gradient:
    """The sum of two parts, of which either may be missing: what is reduced, and each data rank's own term."""

    def __init__(self, name: str, place: Arrangement, stored: Arrangement, reduce: Callable[[Gradient], None]) -> None:
        self.name, self.place = name, place
        self.stored = stored
        """Where the weight itself is, and with it the terms."""
        self.reduced: Sharded | None = None
        self.terms: Sharded | None = None
        self.reduce = reduce
        """Moves `terms` into `reduced`, for this and all other gradients of its program. Every rank must call it."""

    def value(self) -> Sharded:
        """Its shards may be changed in place. Another backward may replace the items of their list."""
        if self.terms is not None:
            self.reduce(self)
        assert self.reduced is not None
        return self.reduced


def gradient_of(weight: Tensor) -> Gradient | None:
    return vars(weight).get(_KEY)


def set_gradient(weight: Tensor, gradient: Gradient | None) -> None:
    if gradient is None:
        vars(weight).pop(_KEY, None)
    else:
        vars(weight)[_KEY] = gradient


def add_to(gradients: Sequence[Gradient], values: Sequence[Sharded], are_terms: Sequence[bool]) -> None:
    """A first value is kept as it is, and not copied."""
    totals: list[Tensor] = []
    added: list[Tensor] = []
    for gradient, value, is_term in zip(gradients, values, are_terms):
        if (total := gradient.terms if is_term else gradient.reduced) is not None:
            totals += total.shards
            added += value.shards
        elif is_term:
            gradient.terms = value
        else:
            gradient.reduced = value
    if totals:
        torch_private.add_all(totals, added)
