"""Where parts of a batch run as batches of their own, each tensor that is as long as the batch is dealt with its rows.

One that is so long only by chance, such as a list of images or a table, shows by how the step reads it: not row beside
row, but at places that other tensors of the batch choose.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx

from autopar.errors import PlanError
from autopar.ir.nodes import ancestors
from autopar.ir.records import input_of
from autopar.trace import source
from autopar.trace.batch import Batch
from autopar.trace.checks import check_when_run
from autopar.trace.tracer import Tracer

aten = torch.ops.aten

_WHY = "every tensor that is as long as the batch is dealt with its rows"
_FIX = "a padded row for each sample; tensor[None], which each part gets whole; or a strategy with no such parts"


class DealtRows:
    def __init__(self, tracer: Tracer, dealt: Collection[fx.Node], batch: Collection[fx.Node]) -> None:
        self._tracer, self._dealt, self._batch = tracer, set(dealt), set(batch)

    def checks(self) -> dict[Any, Callable[..., None]]:
        def along(table: Tensor, dim: int, index: Tensor, **_: Any) -> None:
            self._look_up(table, index if dim in (0, -table.ndim) else None)

        return {
            aten.masked_scatter.default: self._masked_scatter,
            aten.index_select.default: along,
            aten.gather.default: along,
            aten.index.Tensor: lambda table, indices: self._look_up(table, indices[0]),
            aten.embedding.default: lambda table, index, *_, **__: self._look_up(table, index),
            aten.take.default: self._look_up,
            aten.bucketize.Tensor: lambda x, edges, **_: self._look_up(edges, x),
            aten.searchsorted.Tensor: lambda edges, x, **_: self._look_up(edges, x if edges.ndim == 1 else None),
            aten.isin.Tensor_Tensor: lambda x, table, **_: self._look_up(table, x),
        }

    def _makers(self, tensor: Tensor) -> set[fx.Node]:
        return ancestors([self._tracer.read(tensor)])

    def _look_up(self, table: Tensor, index: Tensor | None) -> None:
        if index is None or self._tracer.is_backward or not (tables := self._makers(table) & self._dealt):
            return
        makers = self._makers(index)
        counts_rows = any(getattr(node.target, "overloadpacket", None) is aten.arange for node in makers)
        if (choosing := makers & self._dealt) and not choosing & tables and not counts_rows:
            raise PlanError(
                f"{_names(choosing)} picks rows of {_names(tables)}, but each part of the batch has only some of those",
                at=source.here()[0],
                why=_WHY,
                fix=_FIX,
            )

    def _masked_scatter(self, x: Tensor, mask: Tensor, values: Tensor) -> None:
        """If each part uses all of its own values, it takes those that the whole batch would give it."""
        if not self._tracer.is_backward and (tables := self._makers(values) & self._batch) - self._makers(mask):
            used = torch.broadcast_tensors(x.detach(), mask)[1].sum()
            problem = (
                f"a part of the batch does not use exactly its own rows of {_names(tables)}, at {source.here()[0]}"
            )
            check_when_run(used == values.numel(), PlanError, problem, why=_WHY, fix=_FIX)


def undealt_rows(batch: Batch) -> dict[str, str]:
    """Why a step may fail on a part of the batch: a tensor has several rows for each of the first's, or the reverse."""
    whole = batch.of_all or batch
    for tensor, (name, *_) in zip(whole.tensors, whole.names()):
        fewer, more = sorted([len(tensor) if tensor.ndim else 0, whole.rows])
        if 1 < fewer < more and more % fewer == 0:
            return {
                "why": f'each part of the batch has some of its {whole.rows} rows, but all {len(tensor)} of "{name}"',
                "fix": "a dim for each sample's rows, as [samples, rows, ...]; or a strategy with no such parts",
            }
    return {}


class Dealing:
    """A tensor that is as long as the batch in only some calls, as a table may be in the last, has no such rows."""

    def __init__(self) -> None:
        self._dealt: dict[str, bool] = {}

    def check(self, batch: Batch) -> None:
        for tensor, (name, *_) in zip(batch.tensors, batch.names()):
            if tensor.ndim and len(tensor) > 1:
                is_dealt = batch.has_rows(tensor)
                if self._dealt.setdefault(name, is_dealt) != is_dealt:
                    before = "not so" if is_dealt else "so"
                    raise PlanError(
                        f'"{name}" is as long as the batch only by chance: it was {before} before',
                        why=_WHY,
                        fix=_FIX,
                    )


def _names(placeholders: Collection[fx.Node]) -> str:
    return " and ".join(sorted(f'"{input_of(node).name}"' for node in placeholders))
