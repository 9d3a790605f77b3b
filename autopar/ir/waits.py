"""Which calls of a rank's code make the host wait for a GPU. A step with one cannot be captured as a CUDA graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from autopar import torch_private
from autopar.ir.nodes import op_name
from autopar.ir.records import val_of
from autopar.rank import kernels, routing
from autopar.rank.kernels import experts

aten = torch.ops.aten

_ALWAYS = {
    "reads the lengths from the device": "ctc ctc_loss ctc_loss_backward cudnn_ctc_loss",
    "reads from the device whether it has succeeded": "linalg_check_errors linalg_eigh linalg_svd linalg_eig "
    "linalg_eigvals linalg_pinv linalg_lstsq cholesky cholesky_inverse",
    "reads a count from the device": "mode linalg_matrix_exp segment_reduce",
}
"""By name, as not every version of torch has every op."""
_REASONS = {name: reason for reason, names in _ALWAYS.items() for name in names.split()}
_INDEXING = {aten.index, aten.index_put, aten._index_put_impl}


def reads_device(node: fx.Node) -> str | None:
    """Why this node of a rank's graph needs the host in every step, as in "ctc reads the lengths from the device"."""
    op: Any = node.target
    args, kwargs = node.args, dict(node.kwargs)
    if op is kernels.seeded:
        drawing = args[3] if args[0] is kernels.on_copies else args[0]
        return f"{op_name(drawing)} draws from a generator that the host seeds"
    if op is routing.route:
        return "the host must read how many tokens each rank's experts get, to size their all-to-all"
    if op in (experts.grouped_mm, experts.grouped_outer):
        return _reads_groups(node)
    if op is kernels.on_copies:
        op, args = args[0], args[2:]
    if node.op != "call_function" or torch_private.schema(op) is None:
        return None
    names = (argument.name for argument in torch_private.arguments(op))
    given = fx.map_arg(torch_private.flat_arguments(op, args, kwargs), lambda value: val_of(value))
    reason = _reason(op, dict(zip(names, given)))
    return reason and f"{op_name(op)} {reason}"


def _reads_groups(node: fx.Node) -> str | None:
    weights: Any = node.args[1] if node.target is experts.grouped_mm else node
    dtype, shape = val_of(weights).dtype, val_of(weights).shape
    if experts.is_one_kernel(dtype, torch.device("cuda"), shape):
        return None
    return (
        f"the host must read how many tokens each expert gets, as no one kernel multiplies {dtype} {list(shape)} here"
    )


def way_around(node: fx.Node) -> str:
    """What to do about a node that `reads_device`."""
    if node.target is routing.route:
        return "specs that leave the experts' dim 0 whole (zero=3 still shards their weights)"
    if node.target in (experts.grouped_mm, experts.grouped_outer):
        return (
            "fewer than 1,024 experts with weights in bfloat16 (autocast leaves grouped_mm's alone) "
            "and sides that are multiples of 8 on each rank, on an H100 or B200"
        )
    return "compute that outside the loss and pass it in"


def _reason(op: Any, given: dict[str, Any]) -> str | None:
    packet = op.overloadpacket
    if op.namespace in ("aten", "autopar") and op_name(op) in _REASONS:
        return _REASONS[op_name(op)]
    if packet in _INDEXING:
        by_mask = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in given["indices"])
        return "counts the elements of a mask" if by_mask else None
    if packet is aten.repeat_interleave:  # The trace accepts it only with its size.
        return None
    if torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags:
        return "reads its result from the device"
    if torch.Tag.cudagraph_unsafe in op.tags:
        return "is tagged as unsafe to capture"
    reads = (
        (packet is aten.histc and given["min"] == given["max"])
        or op is aten.nanmedian.default
        or (packet is aten.searchsorted and given["sorter"] is not None)
        or (packet in (aten.linspace, aten.logspace) and "Tensor" in op.__name__)
        or (op is aten.isin.Tensor_Tensor and _sorts_to_search(given))
    )
    return "reads values from the device" if reads else None


def _sorts_to_search(given: dict[str, Any]) -> bool:
    """With more than a few values to look for, torch's `isin` first finds the unique ones."""
    return given["test_elements"].numel() >= int(10 * given["elements"].numel() ** 0.145) and not given["assume_unique"]
