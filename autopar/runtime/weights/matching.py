"""Finds which of the model's tensors each value of a file or a state dict is for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.errors import CheckpointError, some
from autopar.ir.state import State
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.checkpoint.contents import Contents, has_no_value
from autopar.runtime.weights import adapters, names
from autopar.runtime.weights.files import Weights, open_weights
from autopar.runtime.weights.hooks import after_load_hooks
from autopar.runtime.weights.pretrained import converted, is_pretrained

_SCALE = re.compile(r"scale|absmax|SCB|quant_state")


@dataclass
class Matched:
    """What one source has for the model."""

    tensors: dict[State, Tensor | Stored] = field(default_factory=dict)
    extra_states: dict[str, Any] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    kept: set[State] = field(default_factory=set)
    """The tensors that it names, but has no values for: those of the meta model's own state dict."""
    is_adapter: bool = False


class _Reading(NamedTuple):
    """One way to understand the keys: within a module, by one kind of names."""

    module: str
    table: names.Names
    values: Mapping[str, Any]
    fitting: int
    """How many of the source's keys it uses."""


def open_loads(source: Mapping[str, Any] | Path, module: str, contents: Contents) -> list[Matched]:
    """For the module of this name, or for all that the program owns. A folder may have a model and its adapter."""
    if isinstance(source, Mapping):
        _refuse_whole_names(source, module, contents)
        return (
            [_match(Weights(dict(source), is_file=False), module, contents, "startup's state dict")] if source else []
        )
    return [_match(weights, module, contents, f'"{source}"') for weights in open_weights(source)]


def _refuse_whole_names(source: Mapping[str, Any], module: str, contents: Contents) -> None:
    """A trainer's `{"model": state_dict}` looks like the startup of a child that is called "model" too."""
    by_name = contents.by_name()
    inside = names.under(module, by_name)
    outside = [key for key in source if key in by_name and not names.is_within(key, module)]
    if outside and not any(key in inside for key in source):
        problem = f'startup["{module}"] is for that module alone, but has keys of the whole model: {some(outside)}'
        raise CheckpointError(problem, fix="the state dict itself as startup")


def _match(weights: Weights, module: str, contents: Contents, whose: str) -> Matched:
    readings = list(_readings(weights, module, contents, whose))
    best = max(readings, key=lambda reading: reading.fitting)
    rivals = {reading.module for reading in readings if reading.fitting == best.fitting}
    if not best.fitting or (module not in rivals and any(_are_apart(best.module, other) for other in rivals)):
        raise _fills_nothing(weights, names.under(module, contents.by_name()), whose)
    load = Matched(is_adapter=weights.adapter is not None)
    keepers = names.under(best.module, {name: name for name in contents.keepers()})
    _refuse_scales(weights.values, [key for key in best.values if key not in best.table], whose)
    given: dict[State, str] = {}
    for key, value in best.values.items():
        is_optional = isinstance(value, Stored) and value in weights.optional
        if key in keepers:
            load.extra_states[keepers[key]] = value.whole() if isinstance(value, Stored) else value
        elif key not in best.table:
            load.unused += [] if is_optional else [f"{best.module}.{key}".removeprefix(".")]
        for state in best.table.get(key, ()):
            if (is_optional or weights.is_pretrained) and not (state.saved or has_no_value(state.tensor)):
                continue  # A non-persistent buffer follows from the model's settings.
            if isinstance(value, Tensor) and value.is_meta and state.tensor.is_meta and not weights.is_file:
                load.kept.add(state)
                continue
            _check_value(key, value, state, whose)
            if state in given and not _are_equal(value, load.tensors[state]):
                raise CheckpointError(
                    f'{whose} has different values for "{given[state]}" and "{key}", which are tied in this model',
                    fix="build the model untied, as with tie_word_embeddings=False",
                )
            load.tensors[state], given[state] = value, key
    if weights.adapter is not None:
        adapters.check_all_used(load.unused, whose)
    return load


def _readings(weights: Weights, root: str, contents: Contents, whose: str) -> Iterator[_Reading]:
    """The first of equally fitting ones counts."""
    inner = {name: each for name, each in contents.named_modules() if names.is_within(name, root)}
    by_name = names.under(root, contents.by_name())
    values = {key if key in by_name else names.uncompiled(key): value for key, value in weights.values.items()}

    def reading(module: str, table: names.Names, given: Mapping[str, Any]) -> _Reading:
        known = {*table, *names.under(module, contents.keepers())}
        given = names.with_prefix(given, known)
        is_any = any(key in known for key in given)
        return _Reading(module, table, given, is_any * (len(values) - sum(key not in known for key in given)))

    def pretrained() -> Iterator[_Reading]:
        for name, model in names.outermost(inner, is_pretrained):
            table = names.unwrapped_names(names.under(name, contents.by_name()))
            yield reading(name, table, converted(model, values, table))
            if (prefixed := names.with_prefix(values, table)) is not values:  # Such as DDP's, before an older name.
                yield reading(name, table, converted(model, prefixed, table))

    if weights.is_pretrained:
        yield from pretrained()
    within = {name.removeprefix(root).removeprefix("."): module for name, module in inner.items()}
    own_names = names.own_names(by_name)
    hooked = values if weights.has_own_names else after_load_hooks(within, by_name, values)
    if not weights.has_own_names and (prefixed := names.with_prefix(hooked, own_names)) is not hooked:
        hooked = after_load_hooks(within, by_name, prefixed)  # Only now do the modules find their keys.
    yield (own := reading(root, own_names, hooked))
    if own.fitting == len(values) and not weights.is_pretrained:
        return
    yield reading(root, names.unwrapped_names(by_name), values)
    for name, model in names.outermost(inner, lambda module: getattr(module, "peft_config", None)):
        if weights.adapter is not None:
            adapters.check_settings(weights.adapter, model.peft_config[names.active_adapter(model)], whose)
        yield reading(name, names.adapter_names(model, names.under(name, contents.by_name())), values)
    if not weights.is_pretrained:
        yield from pretrained()


def _are_apart(first: str, second: str) -> bool:
    return not (names.is_within(first, second) or names.is_within(second, first))


def _fills_nothing(weights: Weights, by_name: Mapping[str, State], whose: str) -> CheckpointError:
    fix = 'the weights of this model; for one module among several, startup={"teacher": path}'
    return CheckpointError(
        f"{whose} fills nothing in the model, or fits several of its modules",
        keys=some(list(weights.values)) or "none",
        model=some(list(by_name)) or "no tensors",
        fix="peft.get_peft_model(model, config) first" if weights.adapter is not None else fix,
    )


def _refuse_scales(values: Mapping[str, Any], unused: list[str], whose: str) -> None:
    scales = [key for key in unused if _SCALE.search(key)]
    dtypes = (value.dtype for value in values.values() if isinstance(value, Stored | Tensor))
    if scales and any(dtype == torch.int32 or (dtype.itemsize == 1 and dtype != torch.bool) for dtype in dtypes):
        raise CheckpointError(
            f"{whose} has quantized weights, with scales that the model does not use: {some(scales)}",
            fix="the model's weights in 16 or 32 bits: dequantize and save them first",
        )


def _check_value(key: str, value: Any, state: State, whose: str) -> None:
    if not isinstance(value, Stored) and (not isinstance(value, Tensor) or value.is_meta):
        raise CheckpointError(f'in {whose}, "{key}" is not a tensor with values', fix="a state dict of real tensors")
    saved, wanted = list(value.shape), list(state.tensor.shape)
    if saved == wanted:
        return
    fix = "the weights of a model with the same sizes"
    if len(saved) == len(wanted) > 0 and saved[1:] == wanted[1:]:
        fix += (
            "; for a resized vocabulary, load the model at the saved size, call resize_token_embeddings, and save it"
            " again; for a new head, leave its keys out or give it another name"
        )
    raise CheckpointError(f'in {whose}, "{key}" is {saved}, but the model\'s is {wanted}', fix=fix)


def _are_equal(first: Tensor | Stored, second: Tensor | Stored) -> bool:
    if first is second:
        return True
    a, b = (each.mapped() if isinstance(each, Stored) else each.detach() for each in (first, second))
    return a.is_set_to(b) or bool(torch.isclose(a, b.to(a), rtol=0, atol=0, equal_nan=True).all())
