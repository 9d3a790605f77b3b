"""Asks modules that customise `load_state_dict` what they would load, without letting them write it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autopar.ir.state import State
from autopar.runtime.checkpoint.boxes import Stored
from autopar.torch_private import loading


def after_load_hooks(
    modules: Mapping[str, nn.Module], by_name: Mapping[str, State], values: Mapping[str, Any]
) -> dict[str, Any]:
    """`values` as the modules' hooks and overrides rename or change them, as `weight_norm` does with older keys."""
    values = dict(values)
    for name, module in modules.items():
        if not loading.customises_load(module):
            continue
        prefix = f"{name}." if name else ""
        # Extra state stays out, or the module would take it at once.
        own = {key: v for key, v in values.items() if key.startswith(prefix) and isinstance(v, Stored | Tensor)}
        own = {key: v for key, v in own.items() if not key.endswith("_extra_state")}
        seen = {key: value.mapped() if isinstance(value, Stored) else value for key, value in own.items()}
        originals = {id(tensor): (tensor, own[key]) for key, tensor in seen.items()}
        with warnings.catch_warnings(), torch.no_grad(), _Copies(by_name) as copies:
            warnings.filterwarnings("ignore", ".*to a meta parameter")
            loading.load_own_tensors(module, seen, prefix)
        for key in own:
            del values[key]
        for key, tensor in (seen | copies.made).items():
            if key not in by_name or tensor is not by_name[key].tensor:  # Batch norm hands in its own count.
                values[key] = originals.get(id(tensor), (None, tensor))[1]
    return values


class _Copies(TorchFunctionMode):
    def __init__(self, by_name: Mapping[str, State]) -> None:
        super().__init__()
        self._names = {id(state.tensor): name for name, state in reversed(list(by_name.items()))}
        self.made: dict[str, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and id(args[0]) in self._names:
            self.made[self._names[id(args[0])]] = args[1]
            return args[0]
        return func(*args, **(kwargs or {}))
