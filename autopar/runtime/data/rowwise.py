"""Which ops are known to give, on one rank's rows, those rows of their result on the whole batch."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
"""They may fold other dims into dim 0 and back, as `linear` does."""
FILLS = {"new_zeros", "new_ones", "new_full", "new_empty"}
_BY_ELEMENT = {
    *("_to_copy", "_pin_memory", "clone", "copy", "alias", "detach", "fill", "zero", "masked_fill", "floor_divide"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "where", "gelu", "hardswish", "__iand_", "__ior_"),
}
_ALONG_DIMS = {
    *("slice", "select", "squeeze", "unsqueeze", "transpose", "unfold", "split", "split_with_sizes", "unbind", "cat"),
    *("stack", "flip", "roll", "gather", "scatter", "scatter_add", "cumsum", "cumprod", "cummax", "cummin", "sort"),
    *("topk", "median", "_softmax", "_safe_softmax", "_log_softmax", "glu", "_fft_r2c", "_fft_c2c", "_fft_c2r"),
}
_ROWS_ARGUMENT = {
    **dict.fromkeys(("convolution", "native_group_norm", "native_layer_norm", "native_batch_norm"), "input"),
    **dict.fromkeys(("cudnn_batch_norm", "_native_batch_norm_legit_no_training"), "input"),
    **dict.fromkeys(("mm", "mv", "bucketize", "constant_pad_nd", "permute", "expand", "repeat"), "self"),
    **{"addmm": "mat1", "embedding": "indices", "isin": "elements"},
}
"""The one argument that may have rows. The others are weights or tables."""
_OVER_LAST_DIMS = re.compile(r"(?:pool|pad|upsample)\w*?(\d)d")
_DRAWS = torch.Tag.nondeterministic_seeded
_TO_THE_END = 2**62

HasRows = Callable[[Any], bool]


def goes_by_rows(name: str, tags: Sequence[Any], given: Mapping[str, Any], has_rows: HasRows) -> bool:
    """Provided that the result has as many rows. `given` has the op's arguments by name."""
    tensors = tensors_in(given)
    parts = [tensor for tensor in tensors if has_rows(tensor)]
    first, ndim = parts[0], max(tensor.ndim for tensor in tensors)
    if name in RESHAPES or name in FILLS:
        return True
    if name in ("index", "index_put", "_index_put_impl"):
        return _indexes_by_rows(given, has_rows)
    if name == "index_select":
        return len(parts) == 1 and (first is given["index"]) == (given["dim"] % given["self"].ndim == 0)
    if over_last := _OVER_LAST_DIMS.search(name):
        return len(tensors) == 1 and first.ndim > int(over_last[1])
    if name in _ROWS_ARGUMENT:
        is_alone = len(parts) == 1 and first is given.get(_ROWS_ARGUMENT[name])
        return is_alone and _leaves_dim_0(name, given, first.ndim)
    if name == "bmm" or name.startswith("_scaled_dot_product") or (name in ("tril", "triu") and ndim > 2):
        is_known = not given.get("dropout_p")
    elif name in _ALONG_DIMS or torch.Tag.reduction in tags:
        is_known = _along_other_dims(name, given, first)
    else:
        is_known = name in _BY_ELEMENT or (torch.Tag.pointwise in tags and _DRAWS not in tags)
    return is_known and all(_lines_up(tensor, len(first), ndim, has_rows) for tensor in tensors)


def ends_dim_0(index: Any, ndim: int) -> bool:
    """As `x[:8, 1:]` does. Torch runs no op for that slice on a rank that has no more rows."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if first is Ellipsis:
        return sum(each is not None for each in rest) == ndim and ends_dim_0(tuple(rest), ndim)
    return isinstance(first, slice) and first.stop is not None


def tensors_in(values: Any) -> list[Tensor]:
    found: list[Any] = []
    torch.fx.node.map_aggregate(values, found.append)
    return [each for each in found if isinstance(each, Tensor)]


def _lines_up(tensor: Tensor, count: int, ndim: int, has_rows: HasRows) -> bool:
    """Whether it has these rows, or is the same for every row, as `torch.ones(len(x), 1)` is."""
    if has_rows(tensor):
        return tensor.ndim == ndim and len(tensor) == count
    return tensor.ndim < ndim or len(tensor) <= 1 or (type(tensor) is Tensor and bool((tensor == tensor[:1]).all()))


def _along_other_dims(name: str, given: Mapping[str, Any], first: Tensor) -> bool:
    if name == "slice" and not given["start"] and given["step"] == 1 and (given["end"] or 0) > _TO_THE_END:
        return True
    if name == "squeeze" and "dim" not in given:
        return len(first) != 1
    named = [given[key] for key in ("dim", "dims", "dim0", "dim1", "dimension") if given.get(key) is not None]
    dims = [dim for each in named for dim in (each if isinstance(each, Sequence) else [each])]
    return bool(dims) and all(dim % (first.ndim + (name in ("stack", "unsqueeze"))) for dim in dims)


def _leaves_dim_0(name: str, given: Mapping[str, Any], ndim: int) -> bool:
    if name == "permute":
        return given["dims"][0] % ndim == 0
    if name in ("expand", "repeat"):
        return len(given.get("size") or given["repeats"]) == ndim
    if name == "constant_pad_nd":
        return not any(given["pad"][2 * ndim - 2 :])
    return len(given.get("normalized_shape", ())) < ndim and not given.get("training")


def _indexes_by_rows(given: Mapping[str, Any], has_rows: HasRows) -> bool:
    """`table[x]`, `x[:, columns]`, `x[torch.arange(len(x)), last]`, and `x[x == 0] = -100`."""
    tensor, values, lead = given["self"], given.get("values"), given["indices"][0]
    indices = {dim: index for dim, index in enumerate(given["indices"]) if index is not None}
    is_one_value = values is not None and values.numel() == 1 and not has_rows(values)
    if has_rows(lead) and lead.dtype == torch.bool:
        return is_one_value and len(indices) == 1 and _lines_up(tensor, len(lead), tensor.ndim, has_rows)
    if values is not None and not (is_one_value and has_rows(tensor)):
        return False
    if lead is None:  # Indices that are not neighbours put their dim first.
        return max(indices) - min(indices) < len(indices) and not any(map(has_rows, indices.values()))
    if has_rows(tensor) and (has_rows(lead) or lead.flatten().tolist() != list(range(len(tensor)))):
        return False
    others = list(indices.values())[1:]
    fit = all(each.ndim <= lead.ndim and _lines_up(each, len(lead), lead.ndim, has_rows) for each in others)
    return fit and (has_rows(tensor) or has_rows(lead))
