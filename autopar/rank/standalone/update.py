"""An exported rank's optimizer: an ordinary one of `torch.optim`, made from the plain optimizer's state dict."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..layouts import Layout, local_shape
from ..update import RankUpdate, blank
from ..update.kinds import misfit
from ..update.scaling import Scaling
from .comm import Connection
from .folder import Description


class StandaloneUpdate(RankUpdate):
    def __init__(self, plan: Description, comm: Connection, scaling: Scaling, saved: Mapping[str, Any]) -> None:
        """`saved` is the plain optimizer's state dict."""
        self._comm, self._layouts = comm, [plan.stepped[name] if name else () for name in plan.optimized]
        types = {value.name: (value.shape, value.dtype) for value in plan.inputs if value.role == "state"}
        known = [types[name] if name else ((0, 0), torch.float32) for name in plan.optimized]
        wholes = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in known]
        params = [
            torch.empty(local_shape(whole.shape, layout, comm.coordinates), dtype=whole.dtype, device=comm.device)
            for whole, layout in zip(wholes, self._layouts)
        ]
        if [index for group in saved["param_groups"] for index in group["params"]] != list(range(len(wholes))):
            raise CheckpointError("the optimizer's state is for other parameters", fix="the files of this export")
        groups = [{**group, "params": [params[i] for i in group["params"]]} for group in saved["param_groups"]]
        super().__init__(getattr(torch.optim, plan.optimizer or "")(groups, **plan.defaults), scaling)
        for index, state in saved["state"].items():
            if key := misfit(self.inner, state, wholes[index]):
                problem = f'the optimizer\'s {key} for "{plan.optimized[index]}" has another shape'
                raise CheckpointError(problem, fix="the files of this export")
            self.inner.state[params[index]] = self._converted(index, state, functools.partial(comm.shard, copy=True))
        self.by_name = {name: param for name, param in zip(plan.optimized, params) if name}
        for name in (name for name in plan.trained if not self.by_name[name].numel()):
            self.empty[name] = (torch.empty_like(self.by_name[name]),) * 2
        self.forget()

    def forget(self) -> None:
        """What a step has gathered for the optimizer must not stay alive."""
        for stand_in in self.by_name.values():
            stand_in.data = blank(stand_in, stand_in.device)

    def state_dict(self, keep: bool) -> dict[str, Any]:
        """As the plain optimizer would have it. Ranks that do not `keep` it only take part."""
        own, states = self.inner.state_dict(), {}
        for index, state in sorted(own["state"].items()):
            whole = self._converted(index, state, lambda shard, layout: self._comm.whole(shard, layout).cpu())
            if keep and whole:
                states[index] = whole
        return {"state": states, "param_groups": copy.deepcopy(own["param_groups"])} if keep else {}

    def _converted(self, index: int, state: Mapping[str, Any], convert: Callable[[Tensor, Layout], Tensor]) -> Any:
        """A parameter's state, whose tensors are laid out as it is unless they are scalars."""
        return {
            key: convert(item, self._layouts[index] if item.ndim else ()) if isinstance(item, Tensor) else item
            for key, item in state.items()
        }
