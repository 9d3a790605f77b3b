"""`shard_tensor`, `shard_op` and `stage`: how users say where a tensor or a module lives."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.errors import SpecError
from autopar.ir.graph import Pin
from autopar.layout import Mesh, Spec
from autopar.layout.mesh import as_mesh
from autopar.layout.spec import parse_spec
from autopar.trace import source
from autopar.tree import Tree

_T = TypeVar("_T", bound=Tensor)
_M = TypeVar("_M", bound=nn.Module)
_PIN = "_autopar_stage"
_pin_changes = 0


@dataclass(frozen=True)
class Mark:
    mesh: Mesh
    spec: Spec


class Marker(Protocol):
    def mark(self, tensor: Tensor, mark: Mark) -> None: ...
    def is_recomputing(self) -> bool: ...
    def listed_values(self, tensor: Tensor, plain: bool = False) -> list[Any]: ...


TRACING: contextvars.ContextVar[Marker | None] = contextvars.ContextVar("tracing", default=None)
_PLAINLY = contextvars.ContextVar("plainly", default=False)


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Inside, the user's code runs on whole tensors, as it would without autopar."""
    token = _PLAINLY.set(True)
    try:
        yield
    finally:
        _PLAINLY.reset(token)


def runs_plainly() -> bool:
    """Whether a wrapped module is an ordinary one just now."""
    return TRACING.get() is not None or _PLAINLY.get()


_MARKS = WeakIdKeyDictionary()


def marks_of(tensor: Tensor) -> list[Mark]:
    """The marks that a real tensor was given outside any trace."""
    return _MARKS.get(tensor, [])


def shard_tensor(t: _T, mesh: Mesh, spec: Sequence[Any]) -> _T:
    """Say which mesh axes cut each dim of `t`, and return `t`.

    `spec` has one entry for each dim: None (whole), an axis name, a tuple of names (major first), or `ANY`.
    `t` is a parameter, a buffer, an example input or, inside the loss, an argument or activation.
    Outside autopar a mark has no effect, so the model still runs eagerly.
    """
    mark = _checked(t, mesh, spec, source.here()[0])
    if (tracer := TRACING.get()) is not None:
        tracer.mark(t, mark)
    elif not _repeats(mark, marks_of(t)):
        # A mark on another mesh replaces the old ones, as when a notebook cell is edited and run again.
        _MARKS[t] = [*(old for old in marks_of(t) if old.mesh == mark.mesh), mark]
    return t


def shard_op(
    fn: Callable[..., Any], mesh: Mesh, in_specs: Sequence[Any] | None = None, out_specs: Sequence[Any] | None = None
) -> Callable[..., Any]:
    """Wrap `fn` so that its arguments and results are laid out as given.

    `in_specs` has a spec for each positional argument and `out_specs` one for each result; None leaves one open.
    A single argument's or result's spec may be given on its own.
    """
    mesh, origin = as_mesh(mesh), source.here()[0]
    if not callable(fn):
        raise SpecError(f"shard_op wraps a callable, not {type(fn).__name__}", at=origin, fix="ap.shard_tensor")

    def marked(values: Sequence[Any], specs: Sequence[Any] | None, what: str) -> list[Any]:
        tracer = TRACING.get()
        if specs is None or tracer is None:
            return list(values)
        if len(values) == 1 and not _is_list_of_specs(specs, values[0]):
            specs = [specs]
        if len(specs) != len(values):
            raise SpecError(f"shard_op has {len(specs)} specs for {len(values)} {what}", at=origin, fix="one for each")
        laid_out = list(values)
        for index, spec in enumerate(specs):
            if spec is not None:
                mark = _checked(values[index], mesh, spec, origin)
                laid_out[index] = values[index].view_as(values[index])  # The tensor keeps its layout elsewhere.
                tracer.mark(laid_out[index], mark)
        return laid_out

    @functools.wraps(fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = fn(*marked(args, in_specs, "positional arguments"), **kwargs)
        if out_specs is None or TRACING.get() is None:
            return result
        tree = Tree(result)
        return tree.rebuild(marked(tree.tensors, out_specs, "results"))

    return wrapper


def stage(module: _M, index: int) -> _M:
    """Pin `module`, and all inside it that has no pin of its own, to a pipeline stage. Returns the module.

    The rest of the model is balanced around the pins. When interleaved, stage `index` is on rank `index % pp`.
    Without a pipeline a pin has no effect.
    """
    origin = source.here()[0]
    if not isinstance(module, nn.Module):
        raise SpecError(f"stage takes a module, not {type(module).__name__}", at=origin, fix="ap.stage(model.head, 1)")
    if isinstance(index, bool) or not isinstance(index, Integral) or index < 0:
        raise SpecError(f"the stage is {index!r}", at=origin, fix="a whole number from 0 up")
    vars(module)[_PIN] = (int(index), origin)  # Plain values, so that the model can be pickled without autopar.
    global _pin_changes
    _pin_changes += 1
    return module


def pin_changes() -> int:
    """How often `stage` has been called. Until this changes, a program need not look at the modules again."""
    return _pin_changes


def pin_of(module: nn.Module) -> Pin | None:
    return Pin(*vars(module)[_PIN]) if _PIN in vars(module) else None


def _is_list_of_specs(specs: Sequence[Any], only: Any) -> bool:
    if len(specs) != 1:
        return False
    return specs[0] is None or (isinstance(specs[0], tuple | list) and len(specs[0]) == getattr(only, "ndim", -1))


def _repeats(mark: Mark, earlier: list[Mark]) -> bool:
    return any((old.mesh, old.spec.dims) == (mark.mesh, mark.spec.dims) for old in earlier)


def _checked(tensor: Any, mesh: Any, spec: Any, origin: str) -> Mark:
    if not isinstance(tensor, Tensor):
        raise SpecError(f"only a tensor can be marked, not {type(tensor).__name__}", at=origin, fix="layer.weight")
    with torch_private.no_torch_function():
        shape = tuple(tensor.shape)
    return Mark(as_mesh(mesh), parse_spec(spec, shape, as_mesh(mesh), name="the marked tensor", origin=origin))
