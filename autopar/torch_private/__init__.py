"""The private torch names that autopar uses. Those of a rank's code are in `rank/torch_private.py`."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx
from torch._ops import OpOverload as OpOverload
from torch._prims_common import suggest_memory_format as suggest_memory_format
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from autopar.rank.torch_private import arguments as arguments
from autopar.rank.torch_private import count_as_stepped as count_as_stepped
from autopar.rank.torch_private import no_modes as no_modes
from autopar.rank.torch_private import optimizer_hook_tables as optimizer_hook_tables
from autopar.rank.torch_private import schema as schema

pack_padded, pad_packed = torch._pack_padded_sequence, torch._pad_packed_sequence
DATA_DEPENDENT_VALUE = DataDependentOutputException
DATA_DEPENDENT_SHAPE = DynamicOutputShapeException
MODULE_CALL = torch.nn.Module._call_impl.__code__

FLAGS: dict[str, Callable[[], object]] = {
    "deterministic algorithms": torch._C._get_deterministic_algorithms,
    "matmul precision": functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul"),
    "CPU matmul precision": functools.partial(torch._C._get_fp32_precision_getter, "mkldnn", "matmul"),
    "convolution precision": functools.partial(torch._C._get_fp32_precision_getter, "cuda", "conv"),
    "cudnn.benchmark": torch._C._get_cudnn_benchmark,
    "cudnn.deterministic": torch._C._get_cudnn_deterministic,
    "flash attention": torch._C._get_flash_sdp_enabled,
    "efficient attention": torch._C._get_mem_efficient_sdp_enabled,
    "math attention": torch._C._get_math_sdp_enabled,
    "cuDNN attention": torch._C._get_cudnn_sdp_enabled,
    "fast path of attention": torch.backends.mha.get_fastpath_enabled,
    "autocast dtype of the CPU": functools.partial(torch.get_autocast_dtype, "cpu"),
    "autocast dtype of CUDA": functools.partial(torch.get_autocast_dtype, "cuda"),
}
"""The process's settings that a trace may depend on."""

no_torch_function = torch._C.DisableTorchFunction
no_subclass_function = torch._C.DisableTorchFunctionSubclass
has_function_mode = torch._C._is_torch_function_mode_enabled
TORCHS_GRAD: Any = vars(torch._C.TensorBase)["grad"]
"""The descriptor behind a plain tensor's `.grad`."""
disabled_torch_function: Any = torch._C._disabled_torch_function_impl


# Operators


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def overloads_of(op: Any) -> list[Any]:
    """What `op` stands for: an overload, a packet such as `torch.ops.aten.add`, or a `torch.library.custom_op`."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    op = getattr(op, "_opoverload", op)
    return [op] if isinstance(op, OpOverload) else []


@functools.cache
def aten_name(op: Any) -> str:
    """Such as "add_", for any overload. It is empty for another library's op."""
    return op.overloadpacket.__name__ if op.namespace == "aten" else ""


def flat_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """One value for each argument of the schema, defaults included."""
    rest = arguments(op)[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


@functools.cache
def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The op's definition in other ops, if that is all it has."""
    keys, has_kernel = torch._C.DispatchKey, torch._C._dispatch_has_kernel_for_dispatch_key
    if op.name().startswith("aten::_foreach_") and has_kernel(op.name(), keys.CompositeExplicitAutograd):
        return functools.partial(op._op_dk, keys.CompositeExplicitAutograd)  # A loop over the tensors.
    if not torch._C._dispatch_has_kernel(op.name()) or not has_kernel(op.name(), keys.CompositeImplicitAutograd):
        return None
    if op is torch.ops.aten._fused_rms_norm.default:  # A GPU has a kernel for it.
        return None
    if has_kernel(op.name(), keys.CPU) or has_kernel(op.name(), keys.CompositeExplicitAutograd):
        return None
    return functools.partial(op._op_dk, keys.CompositeImplicitAutograd)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Torch's definitions of ATen ops in core ATen ops."""
    from torch._decomp import _core_aten_decompositions_post_autograd

    return dict(_core_aten_decompositions_post_autograd())


# Autograd


def latest_autograd_number() -> int:
    """The sequence number of the autograd node made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """The sequence number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def replaying_views() -> contextlib.AbstractContextManager[Any]:
    """Make autograd repeat a view's own op after an in-place write, not `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensor: Tensor) -> bool:
    """Of the user's."""
    return any(hook not in _OWN_HOOKS for hook in (tensor._post_accumulate_grad_hooks or {}).values())


_OWN_HOOKS: list[Callable[[Tensor], None]] = []


def own_accumulation_hook(hook: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    _OWN_HOOKS.append(hook)
    return hook


def trim_fake_cache() -> None:
    """torch remembers the result of every op on every fake shape, without a limit."""
    if len(FakeTensorMode.cache) > 2048:
        FakeTensorMode.cache_clear()


def version(tensor: Tensor) -> int:
    """A number that every in-place write raises."""
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    missing = object()
    before = vars(owner).get(name, missing)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is missing else setattr(owner, name, before)


class _Override:
    """Stands in a module for one of its functions, which only the threads that ask for it see replaced."""

    lock = threading.Lock()

    def __init__(self, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.original = original
        self.by_thread: dict[int, list[Callable[..., Any]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.by_thread.get(threading.get_ident()) or [self.original])[-1](*args, **kwargs)


@contextlib.contextmanager
def overridden(owner: Any, name: str, function: Callable[..., Any], inherited: Any = None) -> Iterator[None]:
    """Replace a module's function for this thread alone; or a class method, which others find in `inherited`."""
    thread, is_class = threading.get_ident(), isinstance(owner, type)
    with _Override.lock:
        if (override := _OVERRIDES.get((owner, name), (None,))[0]) is None:
            override, undo = _Override(inherited if is_class else getattr(owner, name)), contextlib.ExitStack()
            undo.enter_context(patched(owner, name, classmethod(override) if is_class else override))
            _OVERRIDES[owner, name] = override, undo
        override.by_thread.setdefault(thread, []).append(function)
    try:
        yield
    finally:
        with _Override.lock:
            override.by_thread[thread].pop()
            if not any(override.by_thread.values()):
                _OVERRIDES.pop((owner, name))[1].close()


_OVERRIDES: dict[tuple[Any, str], tuple[_Override, contextlib.ExitStack]] = {}


def quiet_fake_tensors() -> contextlib.AbstractContextManager[None]:
    """Torch 2.14 logs a traceback of its own before it raises for a wrong shape."""
    return patched(logging.getLogger(FakeTensorMode.__module__), "disabled", True)


@contextlib.contextmanager
def custom_function_arguments(convert: Callable[[Any], Any]) -> Iterator[None]:
    """Pass the arguments of every `Function.apply` through `convert`.

    Up to torch 2.13 `apply` is Python that calls its base class, so this also sees one that was bound long ago.
    """
    is_python = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    base = torch.autograd.function._SingleLevelFunction if is_python else torch.autograd.Function

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is torch.utils.checkpoint.CheckpointFunction:
            return args[0](*args[2:])
        return super(base, cls).apply(*convert(args), **convert(kwargs))

    def inherited(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return super(base, cls).apply(*args, **kwargs)

    with overridden(base, "apply", apply, inherited):
        yield


def inlined_checkpoints() -> contextlib.AbstractContextManager[None]:
    """Make the non-reentrant `checkpoint` a plain call. `custom_function_arguments` does so for the other form."""

    def nothing_around(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    name = "_checkpoint_without_reentrant_generator"
    newer = f"{name}_impl"  # From torch 2.14.
    home = torch.utils.checkpoint
    return overridden(home, newer if hasattr(home, newer) else name, nothing_around)


def batch_sizes_anywhere() -> contextlib.AbstractContextManager[None]:
    """Let a `PackedSequence` have its batch sizes on any device, as a trace has only one."""
    rnn = torch.nn.utils.rnn

    def fields(data: Any, batch_sizes: Any = None, order: Any = None, back: Any = None) -> tuple[Any, ...]:
        if batch_sizes is None:
            data, batch_sizes = data
        return data, batch_sizes, order, rnn.invert_permutation(order) if back is None else back

    return overridden(rnn, "_packed_sequence_init_args", fields)


def is_transformed(tensor: Tensor) -> bool:
    """Whether this is a wrapper made by `vmap` or another function transform."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@contextlib.contextmanager
def without_vendor_kernels() -> Iterator[None]:
    """Make batch norm and recurrent layers trace to the same ops on every device."""
    before = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before[0])
        torch._C._set_mkldnn_enabled(before[1])


def without_data(kind: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """A tensor of a subclass that handles every op itself."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Exchange two tensors' data, devices and autograd state. Unlike `swap_tensors`, it allows weak references."""
    torch._C._swap_tensor_impl(first, second)


CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Exchange two equally large storages' memory, under every tensor and view that uses them."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def checkpoint_location(file: str, offset: int, length: int) -> object:
    """What torch.distributed.checkpoint's reader needs to find an item's bytes."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


# Modules and optimizers


EXTRA_STATE = torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX


def global_module_hooks() -> dict[str, dict[int, Any]]:
    """The tables of the hooks that run around every module."""
    names = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
    return {f"global {name}": getattr(torch.nn.modules.module, f"_global_{name}") for name in names}


def own_tensors(module: torch.nn.Module) -> Iterator[tuple[dict[str, Any], str, bool]]:
    """For each parameter and buffer of this module alone: its table, its key, and whether a state dict has it."""
    for key, parameter in module._parameters.items():
        if parameter is not None:
            yield module._parameters, key, True
    for key, buffer in module._buffers.items():
        if buffer is not None:
            yield module._buffers, key, key not in module._non_persistent_buffers_set


def has_global_step_hooks(but: type) -> bool:
    """Whether something runs around the step of every optimizer."""
    hooks = (*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values())
    return not all(isinstance(hook, but) for hook in hooks)


_INNERMOST = -1
"""Torch numbers its hooks from 0."""


def add_innermost_step_hooks(optimizer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """A global hook may call this, and they then run in the same step."""
    optimizer._optimizer_step_pre_hooks[_INNERMOST] = before
    optimizer._optimizer_step_post_hooks[_INNERMOST] = after
    renew_step_hooks(optimizer)


def renew_step_hooks(optimizer: Any) -> bool:
    """Keep those inside any that were added since. Returns whether it has them."""
    if has_them := _INNERMOST in optimizer._optimizer_step_pre_hooks:
        optimizer._optimizer_step_pre_hooks.move_to_end(_INNERMOST)
        optimizer._optimizer_step_post_hooks.move_to_end(_INNERMOST, last=False)
    return has_them


def step_without_hooks(optimizer: torch.optim.Optimizer) -> Callable[[], Any]:
    step: Any = type(optimizer).step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step.__get__(optimizer)


# torch.fx


def create_node(graph: fx.Graph, op: str, target: Any, name: str, args: Any, kwargs: Any) -> fx.Node:
    """As `Graph.create_node`, which spends half its time on a search of the arguments for torch's symbolic numbers."""
    node = fx.Node(graph, graph._graph_namespace.create_name(name, None), op, target, args, kwargs)
    graph._graph_namespace.associate_name_with_obj(node.name, node)
    graph._insert(node)
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def map_arguments(node: fx.Node, change: Callable[[fx.Node], Any]) -> tuple[Any, Any]:
    """As `fx.map_arg` over a node's `args` and `kwargs`, without its wrappers. Passes call it for every node."""
    kwargs = node._kwargs
    return torch._C._fx_map_arg(node._args, change), kwargs and torch._C._fx_map_arg(kwargs, change)


def set_arguments(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """As assigning `args` and `kwargs`, each of which also files the node anew in its graph's index of targets."""
    node._update_args_kwargs(args, kwargs)


def use_printer(graph: fx.Graph, printer: Callable[[fx.Graph], tuple[str, dict[str, Any]]]) -> None:
    """Have `printer` write a graph's source and name its globals."""

    class Printer(fx.graph.CodeGen):
        def _gen_python_code(self, nodes: Any, *args: Any, **kwargs: Any) -> fx.graph.PythonCode:
            return fx.graph.PythonCode(*printer(nodes.graph), None)

    graph.set_codegen(Printer())
