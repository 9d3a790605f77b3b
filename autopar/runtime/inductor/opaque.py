"""Ops that Inductor calls as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("autopar_inductor", "DEF")


def opaque(name: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function as `torch.ops.autopar_inductor.<name>`. Its results must be contiguous."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _library.define(name + torch.library.infer_schema(function, mutates_args=()))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"autopar_inductor::{name}", fake, lib=_library)
        return function

    return register
