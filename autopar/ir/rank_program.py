"""What one rank runs."""

from __future__ import annotations

import functools
import linecache
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.ir.emitted import Collective
from autopar.ir.nodes import copy_of
from autopar.ir.printer import python_source
from autopar.ir.records import has_val, set_val, val_of
from autopar.rank.collectives import Task


class Bucket(NamedTuple):
    """A buffer that a rank's program is handed at every step."""

    number: int
    axes: tuple[str, ...]
    numel: int
    dtype: torch.dtype


@dataclass(eq=False)
class RankProgram:
    """Takes (comm, optimizer, *inputs, *buckets), and returns (results, gradients, borrowed tensors' new values).

    A replica's step takes its number and its ring after the optimizer.
    With microbatches it calls `pieces`, which are programs too, with arguments of their own.
    """

    graph: fx.Graph
    constants: dict[str, Tensor]
    buckets: list[Bucket] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    """Which of the shared graph's placeholders it takes: all but the weights of other stages."""
    pieces: dict[str, RankProgram] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)
    """The value of each symbol, which its caller sets. Its pieces have the same list."""

    def module(self) -> fx.GraphModule:
        """A copy for the user to read."""
        graph = copy_of(self.graph)
        for node in graph.nodes:
            if not has_val(node):
                set_val(node, fx.map_arg(node.args[0], lambda value: val_of(value)) if node.args else None)
        torch_private.use_printer(graph, python_source)
        pieces = {name: piece.module() for name, piece in self.pieces.items()}
        return fx.GraphModule({**self.constants, **pieces}, graph, "RankModule")

    @functools.cached_property
    def task(self) -> Callable[..., Task]:
        """The module's own code with a `yield` for each wait, so that one process can take turns between ranks."""
        source, scope = python_source(self.graph, yielding=True)
        filename = f"<autopar step {id(scope):x}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), scope)
        weakref.finalize(scope["forward"], linecache.cache.pop, filename, None)
        pieces = {name: piece.task for name, piece in self.pieces.items()}
        return functools.partial(scope["forward"], SimpleNamespace(**self.constants, **pieces, sizes=self.sizes))
