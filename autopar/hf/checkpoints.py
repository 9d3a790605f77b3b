"""A trainer's checkpoints keep its format, with whole tensors, so any mesh or the plain trainer resumes them."""

from __future__ import annotations

import json
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn

from autopar.errors import CheckpointError
from autopar.hf.between_runs import is_between_runs
from autopar.program.program import Program
from autopar.runtime.optimizer import sharded_optimizer

if TYPE_CHECKING:
    Trainer = Any
else:
    Trainer = object

DRAWS_FILE, VERSION = "autopar_draws.json", 1


class _OptimizerState:
    """Stands for the optimizer while the trainer writes its state."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def state_dict(self) -> dict[str, Any]:
        return self._state


class Checkpointing(Trainer):
    """Mixed into a `Trainer`. It calls each of these on every process."""

    _program: Program
    optimizer: Any

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if is_between_runs(self.model):
            return super()._save(output_dir, state_dict)
        adapters = getattr(self.model, "peft_config", {})
        if any(config.is_prompt_learning for config in adapters.values()):
            with self._program.gathered():  # Saving these runs their encoder.
                return super()._save(output_dir, state_dict)
        if state_dict is None:
            receiver = None if self.args.save_on_each_node else 0
            state_dict = self._without_base(adapters) if adapters else self._program.state_dict(receiver)
        super()._save(output_dir, state_dict)

    def _without_base(self, adapters: Collection[str]) -> dict[str, Tensor]:
        """All that peft may save. The frozen matrices that it never does are most of a model, and need no gathering."""
        engine, found = self._program._engine, {}
        getters = ("get_input_embeddings", "get_output_embeddings")
        embeddings = [getattr(self.model, name)() for name in getters if hasattr(self.model, name)]
        kept = {id(weight) for module in embeddings if module is not None for weight in module.parameters()}
        with engine.started("save_model"):
            for name, tensor in self.model.state_dict(keep_vars=True).items():
                is_frozen_matrix = isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and not tensor.requires_grad
                if not is_frozen_matrix or id(tensor) in kept or any(part in adapters for part in name.split(".")):
                    found[name] = engine.whole(tensor).cpu()
        return found

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer = self.optimizer
        own = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
        engine, sharded = self._program._engine, sharded_optimizer(own)
        with engine.started("saving the optimizer"):
            state = sharded.plain_state(own, keep=self.args.should_save)
        self.optimizer = _OptimizerState(sharded.state_dict(own, state) if self.args.should_save else {})
        try:
            super()._save_optimizer_and_scheduler(output_dir)
        finally:
            self.optimizer = optimizer

    def _save_rng_state(self, output_dir: str) -> None:
        """One file for each data rank, as under DDP; and one for the draws of compiled code."""
        if self.accelerator.is_first_sharer:
            with self.accelerator.showing_data_ranks(self.args):
                super()._save_rng_state(output_dir)
        if self.args.should_save:
            scalars = self._program._engine.scalars()
            saved = {"version": VERSION, "seed": scalars["seed"], "draws": scalars["draws"]}
            Path(output_dir, DRAWS_FILE).write_text(json.dumps(saved))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        with self.accelerator.showing_data_ranks(self.args):
            super()._load_rng_state(checkpoint)
        if checkpoint is not None and (path := Path(checkpoint, DRAWS_FILE)).exists():
            self._program._engine.set_draws(*read_draws(path))

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._program.gathered():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with self._program.gathered():
            super()._load_best_model()


def read_draws(path: Path) -> tuple[int, int]:
    """The seed, and how many calls have drawn."""
    try:
        saved = json.loads(path.read_text())
        if saved["version"] != VERSION:
            raise CheckpointError(f"{path} has version {saved['version']!r}", fix="a newer autopar")
        return int(saved["seed"]), int(saved["draws"])
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{path} is damaged", fix="delete it, to go on with other random draws") from error
