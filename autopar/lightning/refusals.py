"""The trainer's options that autopar cannot honour."""

from __future__ import annotations

from collections.abc import Iterator

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.plugins.precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision

from autopar.errors import SpecError
from autopar.ir.strategy import Strategy
from autopar.torch_private import stand_ins


def refuse_options(trainer: Trainer, strategy: Strategy, data_ranks: int) -> None:
    for option, why, fix in _unsupported(trainer, strategy, data_ranks):
        raise SpecError(f"{option} cannot be used with AutoparStrategy", why=why, fix=fix)


def _unsupported(trainer: Trainer, strategy: Strategy, data_ranks: int) -> Iterator[tuple[str, str, str]]:
    if not isinstance(strategy, Strategy):
        yield f"strategy={strategy!r}", "it is not autopar's", "ap.Strategy(...)"
    if strategy.sync:
        yield "Strategy(sync=...)", "Lightning averages gradients, which sync does not", "ap.parallelize, and its step"
    if (kind := trainer.strategy.root_device.type) not in ("cpu", "cuda"):
        yield f"the accelerator {kind}", "autopar runs on CPUs and CUDA", 'accelerator="cpu"'
    plugin = type(trainer.precision_plugin)
    if plugin is not Precision and not issubclass(plugin, DoublePrecision | HalfPrecision | MixedPrecision):
        yield plugin.__name__, "it may replace layers, or the backward pass", 'precision="bf16-mixed"'
    if trainer.strategy._layer_sync is not None and data_ranks > 1:  # type: ignore[attr-defined]
        yield "sync_batchnorm", "each data rank runs its forward alone", "GroupNorm; or ap.parallelize, which is exact"
    if trainer.lightning_module._compiler_ctx is not None:
        yield "torch.compile", "autopar traces the module itself", "Strategy(inductor=True)"
    for name, module in trainer.lightning_module.named_modules():
        if stand_ins.replaced_call(module) is not None or "_orig_mod" in dict(module.named_children()):
            yield f'the compiled or wrapped module "{name}"', "autopar traces it itself", "Strategy(inductor=True)"
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ModelPruning):
            yield "ModelPruning", "it replaces parameters during the run", "prune between two calls of fit"
