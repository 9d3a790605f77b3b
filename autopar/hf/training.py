"""What a trainer does otherwise on a mesh, apart from saving and loading."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from accelerate.data_loader import DataLoaderDispatcher
from transformers import default_data_collator

from autopar.hf.between_runs import Runs, take_over
from autopar.hf.refusals import check_options, has_loss_outside
from autopar.hf.trl_losses import StandIns, ThroughItsLoss, is_plain_sft
from autopar.hf.two_passes import InTwoPasses
from autopar.layout.mesh import PIPELINE_AXIS, axis_size
from autopar.program.program import Program
from autopar.program.wrap import program_of, wrap
from autopar.torch_private import stand_ins

if TYPE_CHECKING:
    Trainer = Any
else:
    Trainer = object


class Training(Trainer):
    """Mixed into a `Trainer`, before its own class, so that it also surrounds what a subclass overrides."""

    def start_on(self, program: Program, options: Mapping[str, Any]) -> None:
        self._program, self._stand_ins = program, StandIns(self)
        self._is_plain_sft = is_plain_sft(self)
        strategy = options["strategy"]
        runs_ahead = axis_size(program.mesh, PIPELINE_AXIS) > 1 or strategy.microbatches > 1 or strategy.cuda_graphs
        if runs_ahead and has_loss_outside(self):
            stand_ins.replace_call(self.model, InTwoPasses(self.model, program, self._stand_ins.in_place))
        self._runs = Runs(self.model)
        programs, reference = [program], getattr(self, "ref_model", None)
        is_cut = program.mesh.size > program.data_size or strategy.zero == 3
        # A whole reference model needs no compile. One that follows the trained model is changed by eager code.
        if reference is not None and is_cut and not getattr(self.args, "sync_ref_model", False):
            programs.append(program_of(wrap(take_over(reference), **options)))
        for each in programs if self.data_collator is not default_data_collator else ():
            each._engine.compiler.varying.padded_like = "input_ids"

    def train(self, *args: Any, **kwargs: Any) -> Any:
        check_options(self)
        with self._runs.running():
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        check_options(self)
        generates = getattr(self.args, "predict_with_generate", False)
        with self._runs.running(), self._program.gathered() if generates else contextlib.nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    def compute_loss(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._runs.put_on_mesh()  # A script may call `training_step` itself.
        with self._stand_ins.in_place():
            return super().compute_loss(ThroughItsLoss(model) if self._is_plain_sft else model, *args, **kwargs)

    def compute_ref_log_probs(self, *args: Any, **kwargs: Any) -> Any:
        with self._stand_ins.in_place():
            return super().compute_ref_log_probs(*args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        with self.accelerator.showing_data_ranks(args):
            return super().get_total_train_batch_size(args)

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().get_resumed_dataloader(*args, **kwargs)
        if isinstance(loader, DataLoaderDispatcher) and self.accelerator.sharers > 1:
            self.accelerator.dispatch_to_data_ranks(loader)
        return loader

    def store_flos(self) -> None:
        self.current_flos /= self.accelerator.sharers
        super().store_flos()

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Samplers and the workers' seeds go by `args`."""
        with self.accelerator.showing_data_ranks(self.args):
            return super()._get_dataloader(*args, **kwargs)
