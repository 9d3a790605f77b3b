"""What an exported folder could not do as the program does. Every rank finds the same, without communication."""

from __future__ import annotations

from typing import Any

from torch import optim

from autopar import torch_private
from autopar.errors import PlanError, some
from autopar.export.describe import Exportable
from autopar.ir.kernels import KERNELS
from autopar.ir.records import origin_of
from autopar.rank.update.kinds import OptimizerList, check_steppable, loads_its_own_way, saves_its_own_way, step_hooks
from autopar.trace.prologue import Computing

_TORCHS_OWN = ("aten", "prims")


def check_exportable(step: Exportable) -> None:
    graph, traced = step.graph, step.traced
    if step.has_replicas:
        raise PlanError("decentralized training cannot be exported", fix="a Strategy without sync")
    if step.use != "train":
        raise PlanError("export needs a compiled step, and only evaluate has run", fix="program.compile(batch)")
    if step.device.type not in ("cpu", "cuda"):
        raise PlanError(f"a program for the device {step.device} cannot be exported", fix='device="cpu" or "cuda"')
    if graph.device.type != step.device.type:
        raise PlanError(
            f"this machine lacks the device {step.device}, so the step was traced for the CPU",
            fix='export on a machine that has one such device, or use device="cpu"',
        )
    if step.optimizer is not None:
        _check_optimizer(step.optimizer)
    elif step.scaling.loss_scale is not None:
        raise PlanError("fp16 without an optimizer cannot be exported", fix='optimizer=..., or precision="bf16"')
    if reason := traced.changes.reason or traced.guards.always:
        raise PlanError(
            f"the exported code would repeat the latest step, but {reason}",
            fix="keep what changes in a buffer, and draw with torch",
        )
    if failure := traced.prologue.failure:
        raise PlanError(
            f"the exported code would repeat the latest step, but {failure}", fix="test instead of catching"
        )
    if read := traced.hidden.read:
        raise PlanError(
            f"the exported code would keep the latest batch's {some(read)}",
            fix="pass it as a tensor, or as an argument of its own",
        )
    for node in graph.fx.nodes:
        _check_ops([node.target, *node.args], origin_of(node).source)
    for each in traced.prologue.steps.values():
        if isinstance(each, Computing):
            _check_ops([each.op, *each.args], traced.prologue.first_line)


def _check_optimizer(optimizer: optim.Optimizer) -> None:
    if isinstance(optimizer, OptimizerList):
        raise PlanError(
            "a list of optimizers cannot be exported", fix="one optimizer; or export without any, and use the gradients"
        )
    check_steppable(optimizer)
    kind = type(optimizer)
    if getattr(optim, kind.__name__, None) is not kind or kind is optim.Optimizer:
        raise PlanError(
            f"the optimizer {kind.__module__}.{kind.__qualname__} is not part of torch, so it cannot be exported",
            fix="a class of torch.optim; or export without an optimizer, and use the gradients",
        )
    if step_hooks(optimizer) or saves_its_own_way(optimizer) or loads_its_own_way(optimizer):
        kind_of_hooks = "step hooks" if step_hooks(optimizer) else "hooks for its state dict"
        raise PlanError(f"the optimizer has {kind_of_hooks}, which cannot be exported", fix="remove them before export")


def _check_ops(candidates: list[Any], line: str) -> None:
    """An op that writes its arguments or draws numbers is itself an argument."""
    for op in (each for each in candidates if isinstance(each, torch_private.OpOverload)):
        if op.namespace not in _TORCHS_OWN and op not in KERNELS:
            raise PlanError(
                f"the custom op {op.name()} is not part of torch, so it cannot be exported",
                at=line or None,
                fix="write it with torch's own ops, in a plain function or a torch.autograd.Function",
            )
