"""An exported rank's optimizer: an ordinary one of `torch.optim`, over stand-ins for the rank's shards."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..errors import CheckpointError
from ..layouts import local_shape
from ..update.kinds import misfit, step_fused
from ..update.scaling import Scaling
from .comm import Connection
from .description import Description


class Updater:
    """The `optimizer` that a rank's code takes."""

    def __init__(self, plan: Description, comm: Connection, scaling: Scaling, saved: Mapping[str, Any]) -> None:
        """`saved` is the plain optimizer's state dict."""
        self._comm, self._scaling = comm, scaling
        values = {value.name: value for value in plan.inputs if value.role == "state"}
        self._layouts = [plan.stepped[name] if name else () for name in plan.optimized]
        wholes = [
            torch.empty(
                values[name].shape if name else (0, 0), dtype=values[name].dtype if name else None, device="meta"
            )
            for name in plan.optimized
        ]
        self._params = [
            torch.empty(local_shape(whole.shape, layout, comm.coordinates), dtype=whole.dtype, device=comm.device)
            for whole, layout in zip(wholes, self._layouts)
        ]
        self._by_name = {name: param for name, param in zip(plan.optimized, self._params) if name}
        if [index for group in saved["param_groups"] for index in group["params"]] != list(range(len(wholes))):
            raise CheckpointError("the optimizer's state is for other parameters", fix="the files of this export")
        groups = [{**group, "params": [self._params[i] for i in group["params"]]} for group in saved["param_groups"]]
        self.optimizer: torch.optim.Optimizer = getattr(torch.optim, plan.optimizer or "")(groups, **plan.defaults)
        for index, state in saved["state"].items():
            if key := misfit(self.optimizer, state, wholes[index]):
                problem = f'the optimizer\'s {key} for "{plan.optimized[index]}" has another shape'
                raise CheckpointError(problem, fix="the files of this export")
            self.optimizer.state[self._params[index]] = {
                key: comm.shard(item, self._layouts[index] if item.ndim else (), copy=True)
                if isinstance(item, Tensor)
                else item
                for key, item in state.items()
            }
        # With updates for other stages' parameters too, every rank's state has the same keys and counts.
        self._empty = [self._by_name[name] for name in plan.trained if not self._by_name[name].numel()]
        self._forget(self._params)

    def step(self, updates: Mapping[str, tuple[Tensor, Tensor]], squared_norm: Tensor | None) -> None:
        torch_private.count_as_stepped(self.optimizer)
        # The fused kernels assume that a gradient is laid out as its parameter is.
        grads = [grad.contiguous() for _, grad in updates.values()]
        overflow = None if squared_norm is None else self._scaling.apply(grads, squared_norm)
        stand_ins = [self._by_name[name] for name in updates]
        for stand_in in self._empty:
            stand_in.grad = torch.empty_like(stand_in)
        for stand_in, (param, _), grad in zip(stand_ins, updates.values(), grads):
            stand_in.data, stand_in.grad = param, grad
        try:
            step_fused(self.optimizer, overflow)
        finally:
            self._forget([*stand_ins, *self._empty])

    def state_dict(self, keep: bool) -> dict[str, Any]:
        """As the plain optimizer would have it. Ranks that do not `keep` it only take part."""
        own, states = self.optimizer.state_dict(), {}
        for index, state in sorted(own["state"].items()):
            whole = {
                key: self._comm.whole(item, self._layouts[index] if item.ndim else ()).cpu()
                if isinstance(item, Tensor)
                else item
                for key, item in state.items()
            }
            if keep and whole:
                states[index] = whole
        return {"state": states, "param_groups": copy.deepcopy(own["param_groups"])} if keep else {}

    def _forget(self, stand_ins: list[Tensor]) -> None:
        """What the step gathered for the optimizer must not stay alive."""
        for stand_in in (each for each in stand_ins if each.numel() or each.grad is not None):
            stand_in.data, stand_in.grad = stand_in.new_empty(()).expand(stand_in.shape), None
