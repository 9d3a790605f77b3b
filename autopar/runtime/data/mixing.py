"""Which calls on one rank's rows give something other than those rows of the call on the whole batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_ALONG_A_DIM = {
    *("flip", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "softmax", "log_softmax", "softmin", "sort"),
    *("argsort", "index_select", "gather", "scatter", "scatter_add", "narrow", "select", "unbind", "cat", "concat"),
    *("stack", "sum", "nansum", "mean", "nanmean", "prod", "std", "var", "std_mean", "var_mean", "median", "mode"),
    *("max", "min", "amax", "amin", "argmax", "argmin", "all", "any", "logsumexp", "index_fill", "index_copy"),
}
"""Their second argument is the dim, if it is a number."""
_ALWAYS = {"flipud", "t", "T", "H", "unique", "unique_consecutive", "msort", "nonzero"}
_DRAWS = {
    *("rand_like", "randn_like", "randint_like", "bernoulli", "normal", "uniform", "random", "poisson", "multinomial"),
    *("exponential", "gumbel_softmax"),
}
"""Ranks with one seed would draw the same numbers for different samples."""


def takes_only_the_type(name: str, args: Sequence[Any], part: Tensor) -> bool:
    return name.startswith("new") or (name in ("to", "type_as") and args[0] is not part)


def mixes_rows(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], part: Tensor) -> bool:
    """Even if the result has as many rows as `part`, the first of the call's tensors that holds a rank's rows."""
    if name in ("__getitem__", "__setitem__"):
        return args[0] is part and not _takes_every_row(args[1], part, type(part) if name == "__setitem__" else ())
    name = name.removesuffix("_")
    if name.startswith("dropout") or name == "batch_norm":
        return bool(kwargs.get("training", True))
    dims = kwargs.get("dim", kwargs.get("dims", kwargs.get("axis")))
    if name == "roll":
        dims = args[2] if len(args) > 2 else 0 if dims is None else dims
    elif name in ("transpose", "swapaxes"):
        dims = args[1:]
    elif name in ("mT", "mH"):
        dims = -2
    elif name == "permute":
        order = dims or (args[1] if isinstance(args[1], Sequence) else args[1:])
        return order[0] not in (0, -part.ndim)
    elif name in _ALONG_A_DIM and dims is None and len(args) > 1:
        dims = args[1:] if name == "flip" and isinstance(args[1], int) else args[1]
    first = (0, -part.ndim - int(name in ("stack", "unsqueeze")))
    is_along_rows = any(type(dim) is int and dim in first for dim in (dims if isinstance(dims, Sequence) else [dims]))
    return is_along_rows or name in _ALWAYS or name in _DRAWS


def _takes_every_row(index: Any, part: Tensor, mask_type: Any) -> bool:
    """A mask with the same rows picks the same places for a write as in the whole batch."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if first is Ellipsis:
        return sum(each is not None for each in rest) < part.ndim or _takes_every_row(tuple(rest), part, mask_type)
    if isinstance(first, Tensor) and first.dtype == torch.bool:
        return isinstance(first, mask_type)
    if type(first) is Tensor:  # As in `x[torch.arange(len(x)), last]`.
        return first.flatten().tolist() == list(range(len(part)))
    return isinstance(first, slice) and first.start in (None, 0) and first.stop is None and first.step in (None, 1)
