"""Random draws as functions of the step's key, the draw's number and each element's global index.

They are then the same on every mesh, and a rank computes only those of its shard.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar import torch_private
from autopar.errors import TraceError

aten = torch.ops.aten


class Draws:
    """Rewrites for torch's random ops. `identify` gives a tensor's present value a name."""

    def __init__(
        self,
        key: Callable[[], Tensor],
        identify: Callable[[Tensor], Hashable],
        reordered: Callable[[int, list[Tensor]], list[Tensor]] = lambda number, indices: indices,
    ) -> None:
        """`reordered` may change the indices along each dim of the draw with some number."""
        self._key, self._identify, self._reordered = key, identify, reordered
        self._in_unit_interval: set[Hashable] = set()
        self._count = 0

    def restart(self) -> None:
        """Number the draws anew, for another key."""
        self._count = 0

    def next_number(self) -> int:
        self._count += 1
        return self._count

    def rewrites(self) -> dict[Any, Callable[..., Any]]:
        def sized(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return lambda size, dtype=None, **_: draw(size, dtype or torch.get_default_dtype())

        def like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return lambda x, dtype=None, **_: draw(x.shape, dtype or x.dtype)

        def normal_(x: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
            return self.normal(x.shape, x.dtype) * std + mean

        def normal(mean: Tensor | float, std: Tensor | float = 1, **_: Any) -> Tensor:
            shape = torch.broadcast_shapes(*(getattr(each, "shape", ()) for each in (mean, std)))
            dtype = next(each.dtype for each in (mean, std) if isinstance(each, Tensor))
            return (self.normal(shape, dtype) * std + mean).to(dtype)

        def uniform_(x: Tensor, low: float = 0, high: float = 1, **_: Any) -> Tensor:
            return self.uniform(x.shape, x.dtype) * (high - low) + low

        def bernoulli(x: Tensor, p: Tensor | float = 0.5, **_: Any) -> Tensor:
            return self.chance(x.shape, p).to(x.dtype)

        def exponential_(x: Tensor, rate: float = 1, **_: Any) -> Tensor:
            return (self.uniform(x.shape, torch.promote_types(x.dtype, torch.float32)).log() / -rate).to(x.dtype)

        def randint(low: int, high: int, size: Sequence[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
            wide = (self.bits(size).long() << 32) + self.bits(size)
            return (wide % (high - low) + low).to(dtype or torch.int64)

        table: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys([aten.rand.default, aten.rand.generator], sized(self.uniform)),
            **dict.fromkeys([aten.randn.default, aten.randn.generator], sized(self.normal)),
            **dict.fromkeys([aten.bernoulli.p, aten.bernoulli_.float, aten.bernoulli_.Tensor], bernoulli),
            **dict.fromkeys([aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor], normal),
            aten.bernoulli.default: lambda p, **_: bernoulli(p, p),
            aten.rand_like.default: like(self.uniform),
            aten.randn_like.default: like(self.normal),
            aten.normal_.default: normal_,
            aten.exponential_.default: exponential_,
            aten.randint.low: randint,
            aten.randint.default: functools.partial(randint, 0),
            aten.uniform_.default: uniform_,
            aten.native_dropout.default: self.dropout,
        }
        tests = {aten.lt: operator.lt, aten.le: operator.le, aten.gt: operator.gt, aten.ge: operator.ge}
        return table | {packet.Scalar: self._certain(test) for packet, test in tests.items()}

    def bits(self, shape: Sequence[int]) -> Tensor:
        key, number = self._key(), self.next_number()
        indices = [torch.arange(size, device=key.device) for size in shape]
        return torch.ops.autopar.random_bits(key, number, self._reordered(number, indices))

    def uniform(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Strictly between 0 and 1."""
        if dtype.is_complex:
            return torch.complex(self.uniform(shape, dtype.to_real()), self.uniform(shape, dtype.to_real()))
        kept = min(32, round(-math.log2(torch.finfo(dtype).eps)))
        drawn = (((self.bits(shape) >> (32 - kept)).to(dtype) + 0.5) * 2.0**-kept) + 0.5
        self._in_unit_interval.add(self._identify(drawn))
        return drawn

    def normal(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if dtype.is_complex:
            return torch.complex(self.normal(shape, dtype.to_real()), self.normal(shape, dtype.to_real())) * 0.5**0.5
        uniform = self.uniform(shape, torch.promote_types(dtype, torch.float32))
        return (torch.erfinv(uniform * 2 - 1) * math.sqrt(2)).to(dtype)

    def chance(self, shape: Sequence[int], p: Tensor | float) -> Tensor:
        """True with probability `p`."""
        if isinstance(p, Tensor):
            return self.uniform(shape, torch.promote_types(p.dtype, torch.float32)) < p
        bits, limit = self.bits(shape), round(p * 2**32) - 2**31
        return bits < limit if limit < 2**31 else torch.ones_like(bits, dtype=torch.bool)

    def dropout(self, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        if train is False:
            return x.clone(), torch.ones_like(x, dtype=torch.bool)
        kept = self.chance(x.shape, 1 - p)
        return aten.native_dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0), kept  # x * kept * scale, at once.

    def _certain(self, test: Callable[[float, float], bool]) -> Callable[..., Any]:
        """Layer drop branches on `rand([]) < rate`. With a rate of 0 that does not depend on the draw."""

        def compare(x: Tensor, limit: Any) -> Any:
            if self._identify(x) not in self._in_unit_interval or 0 < limit < 1:
                return NotImplemented
            return torch.full_like(x, test(0.5, limit), dtype=torch.bool)

        return compare


def refuse_generator(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if any(isinstance(value, torch.Generator) for value in torch_private.flat_arguments(op, args, kwargs)):
        raise TraceError(
            "a draw from your own torch.Generator cannot be traced",
            fix="leave the generator out, or draw outside the loss and pass the tensor in",
        )
