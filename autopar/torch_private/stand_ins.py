"""The private names with which a tensor or a module stands for what a program holds, in the user's autograd too."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor


def renew_accumulator(tensor: Tensor) -> None:
    """Later graphs get a new node for this leaf's gradient, without the old one's hooks. Another dtype does that."""
    if tensor.requires_grad:
        values = tensor.data
        tensor.data = values.new_empty(0, dtype=torch.float16 if values.dtype != torch.float16 else torch.float32)
        tensor.data = values


def pop_if_unused(table: dict[str, Any], key: str) -> Any:
    """Remove a tensor from the table, and return it if nothing else refers to it."""
    tensor, alone = table.pop(key), object()
    return tensor if sys.getrefcount(tensor) == sys.getrefcount(alone) and tensor._use_count() == 1 else None


def may_be_saved(tensor: Tensor) -> bool:
    """Whether anything refers to it in C++, besides its Python object and the node that accumulates its gradient."""
    return tensor._use_count() > 1 + tensor.requires_grad  # type: ignore[attr-defined]


def add_all(totals: list[Tensor], terms: list[Tensor]) -> None:
    torch._foreach_add_(totals, terms)


def keeps_graph() -> bool:
    """Inside backward: whether it was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_reach(node: Any) -> bool:
    """Inside backward: whether it needs this node, as `torch.autograd.grad` does only on the way to its inputs."""
    return torch._C._will_engine_execute_node(node)


def replace_call(module: torch.nn.Module, call: Any) -> None:
    """As `Module.compile` does: it takes the place of the hooks and `forward`, and a copy of the module lacks it."""
    module._compiled_call_impl = call


def replaced_call(module: torch.nn.Module) -> Any:
    return module._compiled_call_impl


def plain_call(module: torch.nn.Module) -> Any:
    return module._call_impl


def map_instances(kind: type, function: Any, item: Any) -> Any:
    return torch.utils._pytree.tree_map_only(kind, function, item)


def tensor_without_memory(kind: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if torch.is_inference_mode_enabled():  # It may outlive that mode, or become a view of a normal tensor.
        with torch.inference_mode(False):
            return tensor_without_memory(kind, shape, dtype, device)
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def view_without_memory(kind: type, like: Tensor, device: torch.device) -> Any:
    with torch.inference_mode(False):
        return Tensor._make_wrapper_subclass(
            kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )


def allow_in_foreach(kind: type[Tensor]) -> None:
    """Have torch's clipping give it lists of this class, and not one tensor at a time."""
    torch.utils._foreach_utils._foreach_supported_types.append(kind)


_LIBRARIES: list[Any] = []


def before_data_is_set(kind: type, prepare: Callable[[Any], Tensor]) -> None:
    """`plain.data = x` takes x's memory without asking its class. One of `kind` first gets that of `prepare(x)`."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: Tensor, source: Tensor) -> bool:
        if isinstance(source, kind) and not isinstance(target, kind):
            value = prepare(source)
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
                source.set_(value)  # type: ignore[call-overload]
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, source)

    _LIBRARIES.append(torch.library.Library("aten", "IMPL"))
    _LIBRARIES[-1].impl(op, is_compatible, "PythonTLSSnapshot")  # Only classes with a dispatch of their own have it.


def norms_of(tensors: list[Tensor], order: float) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, order)
