"""Writes a model's weights as safetensors. Rank 0 gathers and writes one file's tensors at a time."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from autopar import torch_private
from autopar.errors import AutoparWarning, CheckpointError, some
from autopar.ir.state import State
from autopar.rank.checksums import hash_of
from autopar.rank.writing import check_free, replacing, replacing_together
from autopar.runtime.checkpoint.agreement import agreed
from autopar.runtime.executors import Executor
from autopar.runtime.state.shard_tensor import ShardTensor
from autopar.runtime.state.sharded_state import sharded_state
from autopar.runtime.weights import pretrained
from autopar.runtime.weights.names import active_adapter, uncompiled

FILE_BYTES = 32 << 20, 4 << 30
"""Within these bounds, a file has an eighth of the model."""
_ADAPTER = "adapter_model.safetensors"
_RIVALS = ("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*", "adapter_model.*")
"""What a loader would read in place of a model's files, or on top of them."""


@dataclass
class _Selection:
    tensors: dict[str, Tensor]
    settings: dict[str, str] = field(default_factory=dict)
    """The text of the files that a library needs to open the folder."""
    is_adapter: bool = False
    pretrained: Any = None

    @property
    def writer(self) -> str:
        """An adapter may lie beside its base, which it must not replace."""
        return "save_weights-of-an-adapter" if self.is_adapter else "save_weights"


def save_weights(
    folder: Path,
    model: nn.Module | None,
    values: Mapping[str, Any],
    states: Sequence[State],
    trained_only: bool,
    executor: Executor,
) -> None:
    """`values` is a state dict of the user's own tensors, and `model` its module if it has just one."""
    selection = _select(model, values, states, trained_only)
    files, owned = _files(selection), {id(state.tensor) for state in states}
    step = functools.partial(agreed, executor, f'saving weights to "{folder}"')
    is_writer, places = executor.receives(0), dict[str, str]()
    if len(set(step(lambda: hash_of(repr(files).encode())))) > 1:
        raise CheckpointError("the ranks would save different tensors", fix="the same arguments on every rank")
    with contextlib.ExitStack() as stack:
        drafts: list[Path] = []

        def begin() -> None:
            rivals = ("adapter_model.*",) if selection.is_adapter else _RIVALS
            present = sorted(file.name for pattern in rivals for file in folder.glob(pattern))
            check_free(folder, present, selection.writer)
            drafts.append(stack.enter_context(replacing_together(folder, selection.writer)))

        def write(file: str, tensors: dict[str, Tensor]) -> None:
            if selection.pretrained is not None:
                tensors = pretrained.as_it_loads(selection.pretrained, tensors, selection.tensors)
            places.update(dict.fromkeys(tensors, file))
            with replacing(drafts[0] / file) as draft:
                save_file(tensors, draft, metadata={"format": "pt"})

        def finish() -> None:
            texts = {name: text for name, text in selection.settings.items() if _is_free(folder, name, selection)}
            if len(files) > 1:
                total = sum(tensor.nbytes for tensor in selection.tensors.values())
                index = {"metadata": {"total_size": total}, "weight_map": places}
                texts["model.safetensors.index.json"] = json.dumps(index, indent=2) + "\n"
            for name, text in texts.items():
                (drafts[0] / name).write_bytes(text.encode())
            stack.close()

        step(begin if is_writer else list)
        for file, names in files.items():
            tensors = {}
            for name in names:
                tensor = selection.tensors[name]
                whole = sharded_state(tensor).sharded(executor).whole() if id(tensor) in owned else _computed(tensor)
                if is_writer:
                    tensors[name] = whole.detach().cpu().contiguous()
            step(functools.partial(write, file, tensors) if is_writer else list)
        step(finish if is_writer else list)


def _computed(tensor: Tensor) -> Tensor:
    """What a state dict's hook has made, maybe from shards."""
    return (tensor.plain().as_subclass(Tensor) if isinstance(tensor, ShardTensor) else tensor).clone()


def _is_free(folder: Path, name: str, selection: _Selection) -> bool:
    """Settings that the user has put there stay."""
    try:
        check_free(folder, [name], selection.writer)
    except CheckpointError:
        return False
    return True


def _select(model: Any, values: Mapping[str, Any], states: Sequence[State], trained_only: bool) -> _Selection:
    tensors = {uncompiled(name): value for name, value in values.items() if isinstance(value, Tensor)}
    if left := [name for name, value in values.items() if not (trained_only or isinstance(value, Tensor))]:
        warnings.warn(f"safetensors holds only tensors, so {some(left)} is left out", AutoparWarning, stacklevel=2)
    if trained_only:
        fixed = {id(state.tensor) for state in states if not _is_trained(state)}
        trained = {name: tensor for name, tensor in tensors.items() if id(tensor) not in fixed}
        selection = _adapter(model, tensors, trained) if getattr(model, "peft_config", None) else _Selection(trained)
    elif model is not None and pretrained.is_pretrained(model):
        selection = _Selection(pretrained.without_ties(model, tensors), pretrained.settings(model), pretrained=model)
    else:
        selection = _Selection(tensors)  # A strict `load_state_dict` wants every name, so each alias gets a copy.
    if not selection.tensors:
        raise CheckpointError(f"the module has no {'trained ' * trained_only}tensors to save")
    return selection


def _is_trained(state: State) -> bool:
    """Also a buffer that steps have changed, as the model would not come back without it."""
    return (state.chosen and state.tensor.requires_grad) or sharded_state(state.tensor).has_changed


def _adapter(model: Any, tensors: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> _Selection:
    """As peft saves it, with whatever else is trained."""
    peft, adapter = sys.modules["peft"], active_adapter(model)
    with torch_private.no_subclass_function():  # It makes state dicts of its own, for their keys.
        saved = peft.get_peft_model_state_dict(model, dict(tensors), adapter, save_embedding_layers=False)
    known = set(map(id, saved.values()))
    if not known <= set(map(id, tensors.values())):
        fix = "with program.gathered(): model.save_pretrained(folder)"
        raise CheckpointError("peft computes this kind of adapter's file from the whole weights", fix=fix)
    others = [f".{name}." for name in model.peft_config]
    saved |= {
        name: tensor
        for name, tensor in trained.items()
        if id(tensor) not in known and not any(other in f"{name}." for other in others)
    }
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    config = model.peft_config[adapter].to_dict() | {"inference_mode": True}
    text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
    return _Selection({prefix + name: each for name, each in saved.items()}, {"adapter_config.json": text}, True)


def _files(selection: _Selection) -> dict[str, list[str]]:
    if selection.is_adapter:
        return {_ADAPTER: list(selection.tensors)}
    sizes = {name: tensor.nbytes for name, tensor in selection.tensors.items()}
    limit = min(max(sum(sizes.values()) // 8, FILE_BYTES[0]), FILE_BYTES[1])
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if not groups or size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{number:05}-of-{len(groups):05}.safetensors": names for number, names in enumerate(groups, 1)}
