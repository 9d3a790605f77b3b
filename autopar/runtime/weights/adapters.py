"""Refuses what would give a peft model other numbers than peft's own loading does."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from autopar.errors import CheckpointError, some
from autopar.ir.layers import layer_of
from autopar.ir.state import State
from autopar.runtime.checkpoint.contents import Contents
from autopar.runtime.weights.names import is_within

_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora", "use_dora")
_RANDOM_STARTS = (True, False, "gaussian", "orthogonal", "eva")
"""The values of `init_lora_weights` that neither read nor change the base's weights."""
_FROM_THE_BASE = re.compile(r"lora_magnitude|trainable_tokens|ln_tuning")
_AS_SAVED = "peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))"


class AdaptedLayer(NamedTuple):
    name: str
    base: set[State]
    adapter: set[State]


def adapted_layers(contents: Contents) -> Iterator[AdaptedLayer]:
    by_id = {id(state.tensor): state for state in contents.states}
    for name, module in contents.named_modules():
        if hasattr(type(module), "adapter_layer_names") and hasattr(module, "base_layer"):
            inner = module.get_submodule("base_layer")
            base, every = ({by_id[id(p)] for p in each.parameters()} for each in (inner, module))
            yield AdaptedLayer(name, base, every - base)


def check_settings(saved: Mapping[str, Any], config: Any, whose: str) -> None:
    for key in _SETTINGS:
        if key in saved and saved[key] != getattr(config, key, saved[key]):
            raise CheckpointError(
                f"the adapter in {whose} was trained with {key}={saved[key]}, but the model has {getattr(config, key)}",
                fix=_AS_SAVED,
            )


def check_all_used(unused: Collection[str], whose: str) -> None:
    """Outside the layers, an unused key is the head of another task."""
    if lost := [key for key in unused if layer_of(key)]:
        raise CheckpointError(f"the adapter in {whose} has parts that the model lacks: {some(lost)}", fix=_AS_SAVED)


def check_derived(contents: Contents, given: Collection[Collection[State]], filled: set[State]) -> None:
    """DoRA starts from the norms of the base's weights, and PiSSA also takes its share out of them.

    Both happen when peft wraps the model, so a base that comes later does not fit. `given` is what each source has.
    """
    starts = {
        name: start
        for name, module in contents.named_modules()
        for config in vars(module).get("peft_config", {}).values()
        if (start := getattr(config, "init_lora_weights", True)) not in _RANDOM_STARTS
    }
    for layer in adapted_layers(contents):
        bases = [each for each in given if any(state in each for state in layer.base)]
        left = sorted(state.name for state in layer.adapter - filled if bases and _FROM_THE_BASE.search(state.name))
        causes = [f"it has no value for {some(left)}"] if left else []
        if any(layer.adapter.isdisjoint(each) for each in bases):
            causes += [f"init_lora_weights={start!r}" for name, start in starts.items() if is_within(layer.name, name)]
        if causes:
            raise CheckpointError(
                f'startup replaces the weight of "{layer.name}", from which peft has computed its adapter',
                why=causes[0],
                fix="load the base with from_pretrained before get_peft_model, and leave it out of startup",
            )
