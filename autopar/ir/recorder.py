"""Records the ATen calls made on fake tensors as a functional torch.fx graph."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from autopar import torch_private
from autopar.errors import TraceError
from autopar.ir.aliases import Alias, View
from autopar.ir.graph import ShardedGraph
from autopar.ir.records import ONCE, Origin, attach, set_val, type_of, val_of
from autopar.ir.types import VaryingType, dense_strides, tensor_type
from autopar.layout.sizes import Size
from autopar.rank import kernels
from autopar.rank.kernels import listed
from autopar.torch_private.results import FakeResults
from autopar.torch_private.symbolic import expression_of
from autopar.tree import SYMBOLIC_NUMBERS

aten = torch.ops.aten

_PLAIN = (*SYMBOLIC_NUMBERS, torch.SymBool, bool, int, float, complex, str, torch.dtype, torch.device, torch.layout)
_DEVICE = torch.ops.prim.device.default
_SAME = {aten.alias.default, aten.detach.default}
_RESHAPES = {
    aten.view.default,
    aten._unsafe_view.default,
    aten._reshape_alias.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
}


class Recorder(torch_private.TorchDispatchMode):
    """Appends to `graph` while it is active inside its `fake_mode`.

    The graph has values, not memory: a write makes a new value, which every alias of the written tensor then reads.
    A call to an op in `rewrites` is recorded as what its rewrite calls, unless that returns NotImplemented.
    """

    def __init__(self, graph: ShardedGraph, rewrites: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.graph = graph
        self.fake_mode = graph.sizes.torch.fake_mode() if graph.sizes else torch_private.FakeTensorMode()
        self._results = FakeResults(self.fake_mode)
        self.origin = Origin()
        self.used_as_memory: set[fx.Node] = set()
        """The values that were written in place, or read by `as_strided`."""
        self.checks: Mapping[Any, Callable[..., None]] = {}
        """By op: what sees the arguments of each call first, unless a rewrite makes that call."""
        self._rewrites, self._open_rewrites = dict(rewrites), 0
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}

    def fake(self, value: fx.Node, strides: Sequence[int] | None = None) -> Tensor:
        """A new fake tensor that stands for `value`."""
        with torch.inference_mode(False), torch_private.no_modes(), self.fake_mode:
            val = val_of(value)
            shape, strides = self.for_torch((list(val.shape), list(strides or _strides_of(val))))
            tensor = torch.empty_strided(shape, strides, dtype=val.dtype, device=self.graph.device)
        self.bind(tensor, value)
        return tensor

    def bind(self, tensor: Tensor, value: fx.Node) -> None:
        self._aliases[id(tensor)] = (tensor, Alias(value, strides=self._for_graph(tensor.stride())))

    def relabel(self, tensor: Tensor, value: fx.Node) -> None:
        """Let `tensor` alone read `value`, which equals its present one, until either it or an alias is written."""
        same = View(aten.alias.default, (), {}, val_of(value))
        self._aliases[id(tensor)] = (tensor, Alias(value, base=(self.alias(tensor), same)))

    def forget_tensors(self) -> None:
        """Autograd's hooks and views refer to fake tensors from C++, where the collector cannot see a cycle."""
        self._aliases.clear()
        self.checks = {}

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._aliases

    def alias(self, tensor: Tensor) -> Alias:
        return self._aliases[id(tensor)][1]

    def read(self, tensor: Tensor) -> fx.Node:
        """The tensor's present value."""
        return self.alias(tensor).read(self)

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        with self.fake_mode, self.graph.sizes.torch.dispatching() if self.graph.sizes else contextlib.nullcontext():
            yield

    def _for_graph(self, tree: Any) -> Any:
        """With a `Size` for each of torch's symbolic numbers."""
        if (sizes := self.graph.sizes) is None:
            return tree
        return map_aggregate(
            tree, lambda item: sizes.of(expression_of(item)) if isinstance(item, SYMBOLIC_NUMBERS) else item
        )

    def for_torch(self, tree: Any) -> Any:
        if (sizes := self.graph.sizes) is None:
            return tree
        return map_aggregate(tree, lambda x: sizes.torch.number(x.expr, x.example) if isinstance(x, Size) else x)

    def _type_like(self, tensor: Tensor) -> Tensor:
        with torch_private.no_torch_function():  # A view's type is a meta tensor, which a trace would take for state.
            if tensor.layout != torch.strided:
                raise TraceError("sparse tensors cannot be traced", fix="use a dense tensor")
            return tensor_type(self._for_graph(tuple(tensor.shape)), tensor.dtype)

    def inline(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Record a call on values. Returns its result, with values in place of tensors."""
        args, kwargs = self.for_torch(fx.map_arg((args, kwargs), self.fake))
        with self.faking(), self:
            return self.values(function(*args, **kwargs))

    def add(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """Add one op on values. Returns a value for each tensor in `result`, the op's fake result."""
        args, kwargs = self._for_graph((args, kwargs))
        if isinstance(result, Tensor):
            node = self.graph.add(op, args, self._type_like(result), self.origin)
            if kwargs:
                node.kwargs = kwargs
            return node
        types = None if result is None else [None if item is None else self._type_like(item) for item in result]
        node = self.graph.add(op, args, types, self.origin)
        node.kwargs = kwargs
        return [
            None if item is None else self.graph.add(operator.getitem, (node, index), item, self.origin)
            for index, item in enumerate(types or ())
        ]

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """Add one op on fake tensors, and bind its fake `result`."""
        made = self.add(op, self.values(args), self.values(kwargs), result)
        for tensor, value in zip(listed(result), listed(made)):
            if tensor is not None:
                self.bind(tensor, value)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and isinstance(args[0], torch_private.FakeTensor):  # Autograd asks several times an op.
            return args[0].device
        kwargs = kwargs or {}
        return func(*args, **kwargs) if func.namespace in ("prim", "profiler") else self.dispatch(func, args, kwargs)

    def dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if composite := torch_private.composite_kernel(op):
            with self:
                return composite(*args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": self.graph.device}
        if op is aten.lift_fresh.default:
            return self.constant(args[0])
        if torch.Tag.inplace_view in op.tags:
            return self._change_view(op, args, kwargs)
        result = self._results.run(op, args, kwargs)
        if op in self.checks and not self._open_rewrites:
            with self:
                self.checks[op](*args, **kwargs)
        if op in self._rewrites and self._rewrite(op, args, kwargs, result):
            return result
        if torch_private.schema(op).is_mutable:
            self._write(op, args, kwargs, result)
        elif (op.is_view or op in _RESHAPES) and isinstance(result, Tensor):
            self._aliases[id(result)] = (result, self._view(op, args, kwargs, result))
        elif not op.is_view and all(isinstance(item, Tensor | None) for item in listed(result)):
            self.record(op, args, kwargs, result)
        elif not all(item is None or isinstance(item, _PLAIN) for item in listed(result)):
            raise TraceError(f"{op} returns something that a static graph cannot hold")
        return result

    def values(self, tree: Any) -> Any:
        return map_aggregate(tree, lambda item: self.read(item) if isinstance(item, Tensor) else item)

    def constant(self, tensor: Tensor) -> Tensor:
        if self.knows(tensor):
            return tensor
        name = f"constant_{len(self.graph.constants)}"
        with torch_private.no_modes():
            self.graph.constants[name] = tensor.detach().to(self.graph.device, copy=True)
        value = self.graph.fx.get_attr(name)
        return self.fake(attach(set_val(value, self._type_like(tensor)), self.origin, ONCE))

    def _store(self, tensor: Tensor, value: fx.Node) -> None:
        self.used_as_memory.add(self.alias(tensor).root.first_value)
        self.alias(tensor).write(value, self)

    def _rewrite(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
        rewrite = self._rewrites.pop(op)  # So that a rewrite may call the op that it wraps.
        self._open_rewrites += 1
        try:
            with self:
                rewritten = rewrite(*args, **kwargs)
        finally:
            self._rewrites[op] = rewrite
            self._open_rewrites -= 1
        if rewritten is NotImplemented:
            return False
        for tensor, source in zip(listed(result), listed(rewritten)):
            if tensor is None or tensor is source:
                continue
            assert (tensor.shape, tensor.dtype) == (source.shape, source.dtype), f"bad rewrite of {op}"
            if torch_private.schema(op).is_mutable and self.knows(tensor):
                self._store(tensor, self.read(source))
            elif op.is_view:
                self._aliases[id(tensor)] = (tensor, self.alias(source))
            else:
                self.bind(tensor, self.read(source))
        return True

    def _view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> Alias:
        base, result_type = self.alias(args[0]), self._type_like(result)
        if op in _SAME:
            return base
        if op is aten.as_strided.default:
            self.used_as_memory.add(base.root.first_value)
            strides, offset = self._for_graph((result.stride(), result.storage_offset()))
            return base.strided(result_type, strides, offset, self)
        if op in _RESHAPES:
            return base.view(View(aten.reshape.default, (list(result.shape),), {}, result_type), self)
        return base.view(View(op, args[1:], kwargs, result_type), self)

    def _change_view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """An op such as `squeeze_` changes no data: the tensor becomes a view of what it was."""
        if op is aten.set_.source_Tensor and args[0] is args[1]:  # As `register_parametrization` does.
            return args[0]
        functional = _functional_form(op)
        if functional is None or not functional.is_view:
            raise TraceError(f"{op} changes a tensor's storage", fix="make a new tensor of the size that you need")
        with self:
            view = functional(*args, **kwargs)
        self._aliases[id(args[0])] = (args[0], self.alias(view))
        return op(*args, **kwargs)

    def _write(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        flat = torch_private.flat_arguments(op, args, kwargs)
        formal = torch_private.arguments(op)
        written = [i for i, a in enumerate(formal) if a.alias_info and a.alias_info.is_write and flat[i] is not None]
        targets = [tensor for index in written for tensor in listed(flat[index])]
        functional = _functional_form(op)
        if functional is not None:
            outs = {argument.name for argument in formal if argument.is_out}
            with self:
                new = listed(functional(*args, **{name: v for name, v in kwargs.items() if name not in outs}))
                new = [value.to(target.dtype) for value, target in zip(new, targets)]
            values = [self.read(value) for value in new]
        elif any(isinstance(flat[index], list) for index in written):
            raise TraceError(f"{op} writes a list of tensors in place", fix="call it on one tensor at a time")
        else:
            returned = listed(result)
            values = self.add(kernels.on_copies, (op, written, *self.values(flat)), {}, targets + returned)
            for tensor, value in zip(returned, values[len(targets) :]):
                if tensor is not None and not self.knows(tensor):
                    self.bind(tensor, value)
        for target, value in zip(targets, values):
            if type_of(self.read(target)).shape == type_of(value).shape:
                self._store(target, value)
            else:  # An `out=` tensor was resized.
                self.bind(target, value)


@functools.cache
def _functional_form(op: Any) -> Any:
    """The op that returns what an in-place or `out=` op writes, or None."""

    def inputs(candidate: Any) -> list[tuple[str, bool]]:
        return [(str(a.type), a.kwarg_only) for a in torch_private.arguments(candidate) if not a.is_out]

    formal = torch_private.arguments(op)
    written = [argument for argument in formal if argument.alias_info and argument.alias_info.is_write]
    name = op.overloadpacket.__name__
    if not all(argument.is_out for argument in written):
        if written != formal[:1] or not name.endswith("_"):
            return None
        name = name.replace("__i", "__", 1) if name.startswith("__i") else name[:-1]
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for overload in packet.overloads() if packet else ():
        candidate = getattr(packet, overload)
        if not torch_private.schema(candidate).is_mutable and inputs(candidate) == inputs(op):
            return candidate
    return None


def _strides_of(val: Tensor) -> Sequence[int]:
    if not isinstance(val, VaryingType):
        return val.stride()
    return dense_strides(val.shape)
