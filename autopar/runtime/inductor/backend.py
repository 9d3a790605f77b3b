"""What Inductor is given for each op, and the call that compiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar.errors import LaunchError
from autopar.ir.emitted import emitted
from autopar.ir.kernels import KERNELS, own
from autopar.layout.sizes import Sizes
from autopar.rank import kernels
from autopar.rank.kernels import onednn_mm
from autopar.rank.kernels.blockwise import MaskFunction
from autopar.runtime.inductor.attention import IN_BLOCKS
from autopar.runtime.inductor.indices import CHECKED
from autopar.runtime.inductor.opaque import opaque
from autopar.torch_private import inductor
from autopar.torch_private.symbolic import Symbols

_OPTIONS = {"emulate_precision_casts": True, "assert_indirect_indexing": True}
"""Without the first, `x.half().float()` would be `x`, and a value's rounding would depend on where its run ends."""


def check_compiler(device: torch.device) -> None:
    if device.type == "cpu" and not inductor.has_cpp_compiler():
        raise LaunchError(
            "inductor=True needs a C++ compiler, and none was found",
            fix="install g++, or name a compiler in the environment variable CXX; or Strategy(inductor=False)",
        )


def compile_function(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Code for tensors with the shapes and strides of `inputs`. It takes a list of them, which it empties."""
    return inductor.inductor_compile(function, inputs, _OPTIONS)


def compile_for_all_sizes(
    function: Callable[..., Sequence[Tensor]],
    examples: Sequence[int],
    like: Sequence[Tensor],
    places: Callable[[Sequence[Any]], Sequence[tuple[Sequence[Any], Sequence[Any]]]],
) -> tuple[Callable[[list[Any]], Sequence[Tensor]], Callable[[Sequence[int]], bool]]:
    """Code that takes some numbers and then tensors, and a test of whether it holds for other numbers.

    `places` gives each tensor's shape and strides from the numbers.
    """
    sizes = Sizes(Symbols(shares=False))
    symbols = [sizes.symbol(f"size{at}", example) for at, example in enumerate(examples)]
    numbers, mode = [sizes.torch.number(each.expr, each.example) for each in symbols], sizes.torch.fake_mode()
    with mode, sizes.torch.dispatching():
        inputs = [
            torch.empty_strided(*place, dtype=x.dtype, device=x.device) for x, place in zip(like, places(numbers))
        ]
    code = inductor.compile_on_fakes(function, [*numbers, *inputs], mode, _OPTIONS)
    sizes.adopt_torchs_guards()
    guards = sizes.guards
    return code, lambda values: guards.broken_by(tuple(values)) is None


def traceable(node: fx.Node) -> Callable[..., Any]:
    """The function to record for a node."""
    op: Any = node.target
    if emitted(node).onednn:
        return lambda *args: torch.ops.autopar_inductor.product(*args[-2:], args[0] if len(args) == 3 else None)
    if op in IN_BLOCKS and not MaskFunction(**node.kwargs).is_plain:  # type: ignore[arg-type]
        return IN_BLOCKS[op]
    return _random_bits if op is own.random_bits.default else CHECKED.get(op) or KERNELS.get(op, op)


@opaque("product", lambda a, b, bias: a.new_empty(a.shape[0], b.shape[1]))
def _product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    return onednn_mm(a, b, bias).contiguous()


def _fake_line_hashes(key: Tensor, draw: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return key.new_empty([*(index.shape[0] for index in indices[:-1]), 1]), key.new_empty(indices[-1].shape)


@opaque("line_hashes", _fake_line_hashes)
def _line_hashes(key: Tensor, draw: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return kernels.line_hashes(key, int(draw), indices)


def _random_bits(key: Tensor, draw: Any, indices: Sequence[Tensor]) -> Tensor:
    """`kernels.random_bits` with no signed overflow, which C++ leaves undefined. With indices, `draw` is a tensor."""
    if not indices:
        return torch.ops.autopar.random_bits(key, draw, indices)
    rows, columns = torch.ops.autopar_inductor.line_hashes(key, draw, indices)
    low = 2**32 - 1
    bits = (((rows ^ columns) & low) * 0x7FEB352D) & low
    bits = ((bits ^ (bits >> 15)) + (rows >> 32)) & low
    bits = (bits * ((columns >> 32) | 1)) & low
    return ((bits ^ 2**31) - 2**31).to(torch.int32)
