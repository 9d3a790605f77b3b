"""Inductor's private names. It takes seconds to import, so each function imports what it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, OSError):
        return False
    return True


def inductor_compile(
    function: Callable[..., Sequence[Tensor]], like: Sequence[Tensor], options: dict[str, Any]
) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """Compile without Dynamo, so with no guards and no way back to eager. The code empties the list that it takes."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)  # Inductor's cache on disk needs a ShapeEnv.
    with mode:  # New tensors, as the code must not depend on which inputs share memory in this call.
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in like]
    return compile_on_fakes(function, inputs, mode, options)


def compile_on_fakes(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], mode: FakeTensorMode, options: dict[str, Any]
) -> Callable[[list[Any]], Sequence[Tensor]]:
    """What the code assumes of symbols is left in the ShapeEnv of `mode`, also if it comes from the cache on disk."""
    from torch._guards import TracingContext, tracing
    from torch.fx.experimental.proxy_tensor import make_fx

    kind: Any = "symbolic" if any(isinstance(each, torch.SymInt) for each in inputs) else "fake"
    with tracing(TracingContext(mode)):
        return compile_module(make_fx(function, tracing_mode=kind)(*inputs), inputs, options)


def compile_module(
    module: torch.fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]
) -> Callable[[list[Any]], Sequence[Tensor]]:
    from torch._dynamo.utils import GmWrapper
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    with config.patch(options):
        return compile_fx(GmWrapper(module, list), inputs)  # type: ignore[arg-type, return-value]
