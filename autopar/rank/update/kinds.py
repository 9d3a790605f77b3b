"""What autopar knows about an optimizer's class and settings."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from .. import torch_private
from ..errors import PlanError, SpecError

_ON_DEVICE = (optim.Adam, optim.AdamW, optim.SGD)
"""Their fused kernels can read the rate, and whether to skip the step, from tensors."""
_FUSED = (*_ON_DEVICE, optim.Adagrad)
_ELEMENTWISE = (*_FUSED, optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop)
_FUSED_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum")


class OptimizerList(optim.Optimizer):
    """What `optimizer=[...]` becomes: it has the groups of all of its members, and no state of its own."""

    def __init__(self, members: Sequence[optim.Optimizer]) -> None:
        self.members = list(members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]


def members_of(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    return optimizer.members if isinstance(optimizer, OptimizerList) else [optimizer]


def check_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, optim.Optimizer):
        raise SpecError(f"optimizer is {type(optimizer).__name__}", fix="torch.optim.AdamW(model.parameters())")
    if isinstance(optimizer, optim.SparseAdam):
        raise PlanError("SparseAdam needs sparse gradients", fix="another optimizer, such as AdamW")
    if isinstance(optimizer, OptimizerList):
        _check_members(optimizer.members)


def _check_members(members: Sequence[optim.Optimizer]) -> None:
    if not members:
        raise SpecError("optimizer is an empty list", fix="optimizer=None")
    holders: dict[int, int] = {}
    for index, member in enumerate(members):
        check_optimizer(member)
        for param in parameters_of(member):
            if (first := holders.setdefault(id(param), index)) != index:
                raise SpecError(
                    f"the optimizers {first} and {index} both have a parameter of shape {list(param.shape)}",
                    fix="give each parameter to one of them; a tied weight counts once",
                )


def check_steppable(optimizer: optim.Optimizer) -> None:
    """Whether a compiled step can end with it."""
    check_optimizer(optimizer)
    for member in members_of(optimizer):
        _check_steppable(member)


def _check_steppable(optimizer: optim.Optimizer) -> None:
    name, loop = type(optimizer).__name__, "the ordinary loop: program(batch).backward() and optimizer.step()"
    if "state" not in vars(optimizer) or inner_optimizers(optimizer):
        raise PlanError(f"{name} wraps another optimizer", fix=f"pass that one; or use {loop}")
    replaced = vars(optimizer).get("step")
    if replaced and getattr(getattr(replaced, "__code__", None), "co_filename", "") != optim.lr_scheduler.__file__:
        raise PlanError("the optimizer's step was replaced on the object", fix=f"a subclass, a step hook, or {loop}")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise PlanError(f"{name} needs a closure", fix="optimizer.step(closure), which calls program(batch).backward()")


def inner_optimizers(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    """Those that it wraps, as SAM and Lookahead do."""
    if isinstance(optimizer, OptimizerList):
        return optimizer.members
    return [value for value in vars(optimizer).values() if isinstance(value, optim.Optimizer)]


def is_elementwise_kind(optimizer: optim.Optimizer) -> bool:
    """Whether a shard's update depends only on that shard. A subclass may do anything."""
    return type(optimizer) in _ELEMENTWISE


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """The same inside a compiled step, where its hooks run too."""
    return is_elementwise_kind(optimizer) and not step_hooks(optimizer)


def parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def misfit(optimizer: optim.Optimizer, state: Mapping[Any, Any], param: Tensor) -> str | None:
    """The key of a tensor in `state` that has not the parameter's shape. A fused kernel would write past its end."""
    held = {key: state.get(key) for key in _FUSED_STATE if type(optimizer) in _FUSED}
    return next((key for key, v in held.items() if v is not None and getattr(v, "shape", None) != param.shape), None)


def _fuses(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> bool | None:
    """The `fused` that a group steps with: the fused kernel where it is right, unless the settings ask for another.

    The group's parameters have the gradients that they are about to step with.
    """
    asked = group.get("fused")
    stepped = [param for param in group["params"] if param.grad is not None]
    if isinstance(optimizer, optim.SGD):
        if any(param.is_cpu and param.itemsize < 4 for param in stepped):
            return asked and False  # Torch's kernel skips most elements of such a tensor, without an error.
        if len({optimizer.state.get(param, {}).get("momentum_buffer") is None for param in stepped}) > 1:
            return asked  # It needs a momentum buffer for all of a group's parameters, or for none.
    is_open = asked is None and not any(group.get(key) for key in ("foreach", "differentiable", "capturable"))
    is_open &= type(optimizer) in _FUSED
    if isinstance(optimizer, optim.Adagrad):  # Torch 2.11 refuses to fuse it on a GPU.
        is_open &= all(param.is_cpu for param in stepped)
    return True if is_open and all(_fuses_alike(param, optimizer.state.get(param, {})) for param in stepped) else asked


def _fuses_alike(param: Tensor, state: Mapping[str, Any]) -> bool:
    """Whether a fused kernel takes this tensor, and does what the plain one does, which in fp16 underflows."""
    # Adagrad makes its state at once, so a model that was converted later has it in another dtype.
    fits = state.get("sum", param).dtype == param.dtype
    return fits and param.dtype in (torch.float32, torch.float64, torch.bfloat16) and (param.is_cpu or param.is_cuda)


def step_fused(optimizer: optim.Optimizer, overflow: Tensor | None = None) -> bool:
    """One step unless `overflow`, with each group's `fused` as `_fuses` says.

    Returns whether the next one will need nothing from the host but its settings.
    """
    groups = [group for group in optimizer.param_groups if "fused" in group] if isinstance(optimizer, _FUSED) else []
    asked = [group["fused"] for group in groups]
    try:
        for group in groups:
            group["fused"] = _fuses(optimizer, group)
        if type(optimizer) is optim.Adagrad and not (overflow is not None and overflow):
            _start_sums(optimizer)
        _place_counts(optimizer)
        _restride_empty(optimizer, groups)
        is_fused = type(optimizer) in _ON_DEVICE and not step_hooks(optimizer) and all(g["fused"] for g in groups)
        if overflow is not None and is_fused and _has_state(optimizer):
            vars(optimizer)["found_inf"] = overflow.float()  # The fused kernel then changes nothing.
        elif overflow is not None and overflow:
            return False
        optimizer.step()
        return is_fused
    finally:
        vars(optimizer).pop("found_inf", None)
        for group, setting in zip(groups, asked):
            group["fused"] = setting


def _has_state(optimizer: optim.Optimizer) -> bool:
    """A first step makes it, which a skipped one must not."""
    keeping = (param for group in optimizer.param_groups if group.get("momentum") != 0 for param in group["params"])
    return all(optimizer.state.get(param) for param in keeping if param.grad is not None)


def _start_sums(optimizer: optim.Adagrad) -> None:
    """In torch 2.11 only its constructor makes the state, which has no values for a model on the meta device."""
    first = optimizer.defaults["initial_accumulator_value"]
    for param in parameters_of(optimizer):
        if param.grad is not None and not optimizer.state.get(param):
            total = torch.full_like(param, complex(first, first) if param.is_complex() else first)
            optimizer.state[param] = {"step": torch.zeros((), dtype=torch.float32, device="cpu"), "sum": total}


def _place_counts(optimizer: optim.Optimizer) -> None:
    """A fused kernel needs the count of steps on the device. Others read it on the host, which must not wait for it."""
    if not isinstance(optimizer, _ELEMENTWISE) or isinstance(optimizer, optim.ASGD):
        return
    for group in optimizer.param_groups:
        is_on_device = group.get("fused") or group.get("capturable")
        for param in group["params"] if group["params"] and not group["params"][0].is_cpu else ():
            state = optimizer.state.get(param, {})
            for key in ("step", "mu_product"):
                if isinstance(count := state.get(key), Tensor) and count.is_cpu == bool(is_on_device):
                    state[key] = count.to(param.device if is_on_device else "cpu")


def _restride_empty(optimizer: optim.Optimizer, groups: Sequence[Mapping[str, Any]]) -> None:
    """An empty shard is contiguous whatever its strides, but CUDA's fused kernels refuse any that differ."""
    for param in (param for group in groups for param in group["params"] if not param.numel()):
        if param.grad is not None:
            param.grad = param.new_empty_strided(param.shape, param.stride())
            state = optimizer.state.get(param, {})
            for key in (key for key in _FUSED_STATE if state.get(key) is not None):
                state[key] = state[key].as_strided(param.shape, param.stride())


def step_hooks(optimizer: optim.Optimizer) -> list[Any]:
    return _hooks(optimizer, "step") + global_step_hooks()


def global_step_hooks() -> list[Any]:
    return [hook for hook in torch_private.global_step_hooks() if not isinstance(hook, OwnHook)]


def saves_its_own_way(optimizer: optim.Optimizer) -> bool:
    return _is_customised(optimizer, "state_dict")


def loads_its_own_way(optimizer: optim.Optimizer) -> bool:
    return _is_customised(optimizer, "load_state_dict")


def _is_customised(optimizer: optim.Optimizer, method: str) -> bool:
    is_torchs = getattr(getattr(optimizer, method), "__func__", None) is getattr(optim.Optimizer, method)
    return not is_torchs or bool(_hooks(optimizer, method))


def _hooks(optimizer: optim.Optimizer, method: str) -> list[Any]:
    names = torch_private.optimizer_hook_tables(optimizer)
    tables = [getattr(optimizer, name) for name in names if f"optimizer_{method}_" in name]
    return [hook for table in tables for hook in table.values() if not isinstance(hook, OwnHook)]


@dataclass
class OwnHook:
    """Tells autopar's hooks on an optimizer from the user's."""

    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)
