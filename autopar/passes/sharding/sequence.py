"""Finds the sequence, which the axis `cp` cuts: what attention runs along, or else dim 1 of the batch."""

from __future__ import annotations

import functools

from networkx.utils import UnionFind
from torch import fx

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.nodes import operands, shape_of
from autopar.ir.records import Marked, amend, marked, origin_of
from autopar.layout import DATA_AXIS, SEQUENCE_AXIS, Spec
from autopar.passes.sharding.factors import Factor, FactorClasses
from autopar.passes.sharding.sites import Sites

_ORIGIN = "the sequence axis"


class Sequences:
    """A step may have several, as an encoder and a decoder do. One that is shifted, padded or joined stays the same."""

    def __init__(self, graph: ShardedGraph, sites: Sites, classes: FactorClasses) -> None:
        self._sites, self._classes, self._linked = sites, classes, UnionFind()
        self._batch = graph.inputs("batch")
        for node in sites.nodes:
            facts = sites.facts[node]
            for part, (whole, _) in facts.rule.windows.items():
                if facts.sizes[part] not in (0, 1):
                    self._linked.union(self._of(node, part), self._of(node, whole))
        attentions = graph.calls(own.attention.default)
        self.queries = {node: dim[0] for node in attentions if (dim := sites.facts[node].operands[0][2])}
        """For each attention, its factor for the queries' positions."""
        self._attended = {self._of(node, name) for node, name in self.queries.items()}
        keys = {self._of(node, dim[0]) for node in attentions if (dim := sites.facts[node].operands[1][2])}
        self._along = self._attended | keys
        """Also what is only ever keys, as a memory that no encoder has read."""
        self._causal = {self._of(node, name) for node, name in self.queries.items() if _may_be_causal(node)}

    def is_causal(self, node: fx.Node, name: str) -> bool:
        """Whether attention has more to do for this factor's later positions."""
        return self._of(node, name) in self._causal

    def is_sequence(self, node: fx.Node, name: str) -> bool:
        return self._of(node, name) in self._all

    def leads_to_queries(self, node: fx.Node) -> bool:
        """Whether this is a batch tensor whose spec asks for the cut that attention's queries would get anyway."""
        dim, spec = self.dims.get(node), marked(node).spec
        if dim is None or spec is None or (spec.dims[dim] or ())[:1] != (SEQUENCE_AXIS,):
            return False
        return any(self._of(each, f"d{at}") in self._attended for each, at in self.dims.items())

    @functools.cached_property
    def dims(self) -> dict[fx.Node, int]:
        """Of the batch tensors that have one. If the user's spec for one names `cp`, that says what the sequence is."""
        named = {self._of(node, f"d{dim}") for node in self._batch if (dim := _named_dim(node)) is not None}
        found = {}
        for node in self._batch:
            dims = [dim for dim in _long_dims(node) if self._of(node, f"d{dim}") in (named or self._along)]
            if dims:
                found[node] = dims[0]
        # Without attention, or where no op shows how a tensor relates to it, the usual order of dims has to do.
        lengths = {shape_of(node)[dim] for node, dim in found.items()}
        for node in () if named else self._batch:
            if node not in found and 1 in _long_dims(node) and (not lengths or shape_of(node)[1] in lengths):
                found.update({} if self._of(node, "d1") in self._features else {node: 1})
        return found

    @property
    def is_kept_whole(self) -> bool:
        """Whether the user's specs leave `cp` no sequence of the batch."""
        return bool(self.dims) and not any(_is_open(n, dim) or _named_dim(n) == dim for n, dim in self.dims.items())

    def cut_batch(self) -> None:
        """Add `cp` to the specs that leave their sequence open."""
        for node, dim in self.dims.items():
            spec = marked(node).spec or Spec((None,) * len(shape_of(node)), "")
            if _is_open(node, dim) and spec.dim_of(SEQUENCE_AXIS) is None:
                axes = sorted((SEQUENCE_AXIS, *(spec.dims[dim] or ())), key=lambda axis: axis != DATA_AXIS)
                origin = " and ".join(filter(None, [spec.origin, _ORIGIN]))
                amend(node, Marked, spec=Spec((*spec.dims[:dim], tuple(axes), *spec.dims[dim + 1 :]), origin))

    def _of(self, node: fx.Node, name: str) -> Factor:
        return self._linked[self._classes.factor(node, name).leaves()[0]]

    @functools.cached_property
    def _all(self) -> set[Factor]:
        return self._attended | {self._of(node, f"d{dim}") for node, dim in self.dims.items()}

    @functools.cached_property
    def _features(self) -> set[Factor]:
        """The dims of the weights that the batch is multiplied with or looked up in: widths, channels and classes."""
        from_batch, found = set(self._batch), set[Factor]()
        for node in self._sites.nodes:
            inputs, facts = self._sites.inputs[node], self._sites.facts[node]
            if origin_of(node).phase != "forward" or from_batch.isdisjoint(edge.source for edge in inputs):
                continue
            from_batch.add(node)
            kept = {name for dims in facts.results for dim in dims for name in dim}
            for edge, dims in zip(inputs, facts.operands):
                names = {name for dim in dims for name in dim}
                if edge.source not in from_batch and names - kept - facts.whole - facts.rule.windows.keys():
                    found.update(self._of(node, name) for name in names)
        return found


def _may_be_causal(attention: fx.Node) -> bool:
    """Also if it has no band, but a mask that differs between queries."""
    masks = [shape for shape in map(shape_of, operands(attention)[3:]) if len(shape) == 4]
    names = [each.name for each in torch_private.arguments(attention.target)]
    given = dict(zip(names, attention.args)) | attention.kwargs
    return given.get("highest") is not None or any(shape[2] != 1 for shape in masks)


def _long_dims(node: fx.Node) -> list[int]:
    return [dim for dim, size in enumerate(shape_of(node)) if size not in (0, 1)]


def _named_dim(node: fx.Node) -> int | None:
    asked = marked(node).asked
    return asked.dim_of(SEQUENCE_AXIS) if asked else None


def _is_open(node: fx.Node, dim: int) -> bool:
    asked = marked(node).asked
    return asked is None or asked.dims[dim] is None
