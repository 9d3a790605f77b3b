"""Applies transformers' own conversions to a file's keys and values, one tensor at a time and only when it is read."""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import CheckpointError
from autopar.runtime.checkpoint.agreement import summary
from autopar.runtime.checkpoint.boxes import Stored
from autopar.runtime.weights.files import as_stored

_FORMERLY_SAVED = r"rotary_emb\.inv_freq$|(^|\.)position_ids$"
"""`from_pretrained` passes over these buffers in every model."""
_Source = tuple[str, str, Stored]
"""A key of the file, the converter's pattern that it matches, and its value."""


def is_pretrained(module: nn.Module) -> bool:
    """A model of transformers 5 or later. Nothing is imported for a program that has none."""
    models = sys.modules.get("transformers.modeling_utils")
    return "transformers.core_model_loading" in sys.modules and isinstance(
        module, getattr(models, "PreTrainedModel", ())
    )


def converted(model: Any, values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """`values` by the `names` that `from_pretrained` would load them into. Keys that it ignores are left out."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings: Any = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters: Any = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    known, found = dict.fromkeys(names, True), dict[str, Any]()
    sources: dict[str, list[_Source]] = defaultdict(list)
    for key in sorted(values, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and key in known:
            name, pattern = loading.rename_source_key(key, [], [], model.base_model_prefix, known)
        if name in known and pattern is not None and isinstance(values[key], Stored):
            sources[name].append((key, pattern, values[key]))
        elif name in known and name not in found:
            found[name] = values[key]
        elif not is_ignored(key, [*(model._keys_to_ignore_on_load_unexpected or ()), _FORMERLY_SAVED]):
            found[key] = values[key]
    for name, given in sources.items():
        convert = functools.partial(_convert, model, by_pattern[given[0][1]], name, given)
        for target, like in convert(lambda value: torch.empty(value.shape, dtype=value.dtype, device="meta")).items():
            found[target] = as_stored(like, functools.partial(_read, convert, target))
    return found


def without_ties(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the names that `from_pretrained` ties to others."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    return {
        name: each
        for name, each in tensors.items()
        if tied.get(name) == name or tensors.get(tied.get(name, "")) is not each
    }


def settings(model: Any) -> dict[str, str]:
    """The text of the files that `save_pretrained` puts beside the weights."""
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    texts = {"config.json": config.to_json_string()}
    if model.can_generate():
        texts["generation_config.json"] = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
    return texts


def as_it_loads(model: Any, tensors: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """A tensor keeps its own name, unless `from_pretrained` would take that for an older format's and convert it."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    renamings: Any = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters: Any = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    known, misread = dict.fromkeys(names, True), {}
    for key, tensor in tensors.items():
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name in known and (name != key or pattern is not None):
            misread[key] = tensor
    reverted = loading.revert_weight_conversion(model, misread) if misread else {}
    kept = {key: tensor for key, tensor in tensors.items() if key not in misread}
    return kept | {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in reverted.items()}


def is_ignored(key: str, patterns: Collection[str] | None) -> bool:
    return any(re.search(pattern, key) for pattern in patterns or ())


def _read(convert: Callable[..., dict[str, Tensor]], target: str) -> Tensor:
    return convert(Stored.whole)[target]


def _convert(
    model: Any, converter: Any, name: str, sources: Sequence[_Source], read: Callable[[Stored], Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern, value in sources:
        converter.add_tensor(name, key, pattern, functools.partial(read, value))
    try:
        made = converter.convert(name, model=model, config=model.config)
    except (RuntimeError, ValueError, KeyError, IndexError) as error:
        problem = f'transformers cannot make "{name}" from {len(sources)} saved tensors, such as "{sources[0][0]}"'
        raise CheckpointError(problem, why=summary(error), fix="all files of a model with the same config") from error
    return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}
