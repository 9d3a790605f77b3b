"""The steps of `load_state_dict` for one module."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.module import _IncompatibleKeys

_PLAIN = (nn.Module._load_from_state_dict, _NormBase._load_from_state_dict)


def customises_load(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks) or type(module)._load_from_state_dict not in _PLAIN


def load_own_tensors(module: nn.Module, values: dict[str, Any], prefix: str) -> None:
    """Runs the hooks that come before, which may change `values`, also for the module's children."""
    module._load_from_state_dict(values, prefix, {"version": module._version}, False, [], [], [])


def has_hooks_after_load(module: nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def run_hooks_after_load(module: nn.Module) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, _IncompatibleKeys([], []))
