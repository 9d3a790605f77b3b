"""The names by which a file may know the model's tensors."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from autopar.ir.state import State

Names = Mapping[str, list[State]]
"""What each name fills."""

INNER = ("_orig_mod", "_checkpoint_wrapped_module", "base_layer", "original_module", "token_adapter")
"""What wrappers call the module inside them."""
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(INNER)}|modules_to_save\.[^.]+)\.")


def uncompiled(key: str) -> str:
    """`torch.compile` puts a module inside another."""
    return _COMPILED.sub("", key)


def own_names(by_name: Mapping[str, State]) -> Names:
    return {change(name): [state] for change in (uncompiled, str) for name, state in by_name.items()}


def unwrapped_names(by_name: Mapping[str, State]) -> Names:
    """As before any wrapper was added. A module that peft trains in full has a copy, and both start alike."""
    found: dict[str, list[State]] = defaultdict(list)
    for name, state in by_name.items():
        found[_WRAPPERS.sub("", name)].append(state)
    return dict(found)


def adapter_names(model: Any, by_name: Mapping[str, State]) -> Names:
    """As peft saves the active adapter of `model`, whose tensors are `by_name`."""
    tensors = {name: state.tensor for name, state in by_name.items()}
    saved = sys.modules["peft"].get_peft_model_state_dict(
        model, tensors, active_adapter(model), save_embedding_layers=False
    )
    by_id = {id(state.tensor): state for state in by_name.values()}
    renamed = {uncompiled(key): [by_id[id(tensor)]] for key, tensor in saved.items() if id(tensor) in by_id}
    return {**own_names(by_name), **renamed}


def active_adapter(model: Any) -> str:
    active = getattr(model, "active_adapter", None)
    return active if isinstance(active, str) else next(iter(model.peft_config))


def is_within(name: str, module: str) -> bool:
    """Whether it names that module or a part of it. The empty name is that of the whole."""
    return not module or f"{name}.".startswith(f"{module}.")


def under(prefix: str, by_name: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of one module, by their names within it."""
    start = f"{prefix}." if prefix else ""
    return {name.removeprefix(start): each for name, each in by_name.items() if name.startswith(start)}


def outermost(modules: Mapping[str, nn.Module], wanted: Any) -> Iterator[tuple[str, Any]]:
    """The modules for which `wanted` holds, but not those inside one."""
    found: list[str] = []
    for name, module in modules.items():
        if wanted(module) and not any(is_within(name, outer) for outer in found):
            found.append(name)
            yield name, module


def with_prefix(values: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """If no key is among `names`, add or drop the one prefix that makes most of them so. Else it returns `values`.

    A base model's file has "h.0.attn.weight" where the model with a head has "transformer.h.0.attn.weight".
    """
    if any(key in names for key in values):
        return values
    votes = Counter((prefix, True) for name in names for prefix, rest in _splits(name) if rest in values)
    votes.update((prefix, False) for key in values for prefix, rest in _splits(key) if rest in names)
    most = max(votes.values(), default=0)
    winners = [change for change, count in votes.items() if count == most]
    if len(winners) != 1 or 2 * most <= min(len(values), len(names)):
        return values
    prefix, adds = winners[0]
    # Unused keys too, so that they show in which of the model's layers they are.
    return {prefix + key if adds else key.removeprefix(prefix): value for key, value in values.items()}


def _splits(name: str) -> list[tuple[str, str]]:
    return [(name[: at + 1], name[at + 1 :]) for at, letter in enumerate(name) if letter == "."]
