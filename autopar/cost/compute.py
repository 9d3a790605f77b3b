"""How long one op takes on one device, from its local shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autopar.cost.attention import ATTENTION, attention_work
from autopar.cost.work import product_flops
from autopar.ir.cluster import Cluster
from autopar.ir.nodes import op_name, result_types
from autopar.ir.records import type_of

PICKS = {"embedding", "index", "index_select", "gather", "lookup", "pick", "index_along", "nll_loss_forward"}
"""These read only as much of their first operand as they write."""
_FUNCTIONS = {
    **dict.fromkeys(("exp", "log", "log1p", "expm1", "tanh", "sigmoid", "erf", "sin", "cos", "silu", "elu"), 1),
    **dict.fromkeys(("gelu", "softmax", "safe_softmax", "log_softmax", "logsumexp", "softplus", "mish"), 1),
    **dict.fromkeys(("silu_backward", "elu_backward", "softplus_backward", "log_softmax_backward_data"), 1),
    **dict.fromkeys(("gelu_backward", "mish_backward"), 2),
}
"""How many times an op evaluates a function such as `exp` for each element."""
_PASSES = {"random_bits": 8, "native_layer_norm_backward": 2, "native_batch_norm_backward": 2, "native_batch_norm": 2}
"""Ops that go over their tensors more than once."""
_KERNELS = {"random_bits": 60, "lookup": 12, "lookup_backward": 14, "pick": 12, "place": 14, "overwrite": 14}
_KERNELS |= {"row_hashes": 60, "column_hashes": 36}
"""Our own ops that are made of several of torch's."""
_UPDATED_TOGETHER = 10
"""About how many parameters there are for each kernel of a fused update."""


class Load(NamedTuple):
    """What a device does for one statement."""

    calls: float = 1
    """How many ops the host runs."""
    moved: float = 0
    """Bytes read and written."""
    flops: float = 0
    dtype: torch.dtype = torch.float32
    attention_flops: float = 0
    convolution_flops: float = 0
    functions: float = 0
    kernels: float | None = None
    """How many it launches. By default one for each call, unless they are views, which move nothing."""

    def seconds(self, cluster: Cluster) -> float:
        """Of the device. One that runs beside its host also computes while it moves data."""
        flops = self.flops + self.attention_flops / cluster.attention_efficiency
        flops += self.convolution_flops / cluster.convolution_efficiency
        moving, multiplying = self.moved / cluster.memory_bandwidth, flops and flops / cluster.flops(self.dtype)
        evaluating = self.functions / cluster.function_rate
        if not cluster.asynchronous:
            return self.calls * cluster.op_seconds + moving + multiplying + evaluating
        kernels = (self.calls if self.moved else 0) if self.kernels is None else self.kernels
        return kernels * cluster.kernel_seconds + max(moving, multiplying) + evaluating


def function_count(node: fx.Node) -> int:
    """How often an op evaluates a function such as `exp`."""
    if not (times := _FUNCTIONS.get(op_name(node.target), 0)):
        return 0
    return times * max(type_of(each).numel() for each in (node, *node.all_input_nodes))


def op_load(node: fx.Node, operands: Sequence[Tensor], cluster: Cluster) -> Load:
    """Of an op of a rank's graph that is no view. `operands` have their real strides."""
    name, made = op_name(node.target), [val for val in result_types(node) if val is not None]
    written, read = sum(val.nbytes for val in made), [_stored_bytes(each) for each in operands]
    if name in PICKS and read:
        read[0] = min(read[0], written)
    if name == "nll_loss_backward":
        read = []
    load = Load(_KERNELS.get(name, 1), (written + sum(read)) * _PASSES.get(name, 1), functions=function_count(node))
    if name == "random_bits" and cluster.asynchronous:  # One kernel hashes each dim's indices, and one joins them.
        return Load(5 + made[0].ndim, written)
    if name.endswith("_hashes") and cluster.asynchronous:
        return Load(3 + made[0].ndim, written)
    if not (flops := product_flops(node)):
        return load
    if "convolution" in name:
        return load._replace(convolution_flops=flops, dtype=operands[0].dtype)
    if node.target not in ATTENTION:
        return load._replace(flops=flops, dtype=operands[0].dtype)
    work = attention_work(node, cluster.asynchronous)
    load = load._replace(calls=load.calls + work.calls, moved=load.moved + work.moved)
    return load._replace(attention_flops=flops * work.share, dtype=operands[0].dtype)


def product_load(a: Tensor, b: Tensor) -> Load:
    """Of adding `a @ b` to a total."""
    moved = a.nbytes + b.nbytes + 2 * a.shape[0] * b.shape[1] * a.itemsize
    return Load(1, moved, 2 * a.numel() * b.shape[1], a.dtype)


def update_load(param: Tensor, copies: int, scales: bool) -> Load:
    """A fused update reads the gradient, and reads and writes the parameter and its state."""
    moved = param.nbytes * (3 + 2 * copies + 2 * scales)
    return Load(2 + copies, moved, functions=param.numel() * (copies > 1), kernels=1 / _UPDATED_TOGETHER)


def _stored_bytes(tensor: Any) -> int:
    """An expanded dim is read from memory once."""
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride()) if stride) * tensor.itemsize
