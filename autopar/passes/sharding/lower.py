"""Replaces an op by simpler ones that can take a cut: its own lowering or, with no rule, torch's decomposition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from autopar import torch_private
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import result_types, results
from autopar.ir.recorder import Recorder
from autopar.ir.records import NodeRecord, attach, find, origin_of, val_of
from autopar.passes.simplify import simplify_ops
from autopar.rank.kernels import listed
from autopar.rules.facts import runs_whole
from autopar.rules.lookup import rule_for
from autopar.rules.rule import LOWERINGS, REWRITES


class _Unlowerable(NodeRecord):
    """Lowering this op was tried, and did not help."""


def _definition(node: fx.Node) -> Callable[..., Any] | None:
    if node.op != "call_function" or find(node, _Unlowerable) or val_of(node) is None:
        return None
    return LOWERINGS[node.target] if _has_lowering(node) else torch_private.decompositions().get(node.target)


def _has_lowering(node: fx.Node) -> bool:
    """A lowering holds only for the calls that the op's rule covers."""
    return node.target in LOWERINGS and not runs_whole(node)


def can_lower(node: fx.Node) -> bool:
    return _definition(node) is not None


def lower(graph: ShardedGraph, nodes: Sequence[fx.Node]) -> None:
    """Replace each of `nodes`, or else note that it must run whole."""
    recorder = Recorder(graph, REWRITES)
    for node in nodes:
        recorder.origin, before = origin_of(node), node.prev
        with graph.fx.inserting_before(node):
            values = _record(recorder, node)
        if values is None or (not _has_lowering(node) and not _all_have_rules(before, node)):
            attach(node, _Unlowerable())
            continue
        for position, old in results(node):
            old.replace_all_uses_with(values[position])
    simplify_ops(graph)


def _record(recorder: Recorder, node: fx.Node) -> list[fx.Node] | None:
    definition = _definition(node)
    assert definition is not None

    def typed(*args: Any, **kwargs: Any) -> Any:
        made = definition(*args, **kwargs)
        if made is NotImplemented:
            return None
        return [
            None if like is None else value.to(like.dtype).reshape(recorder.for_torch(list(like.shape)))
            for value, like in zip(listed(made), result_types(node))
        ]

    try:
        return recorder.inline(typed, *node.args, **node.kwargs)
    except Exception:
        if _has_lowering(node) or recorder.graph.sizes:  # With plain sizes it may work.
            raise
        return None  # Torch's decomposition does not cover this call, so the op itself runs.


def _all_have_rules(before: fx.Node, after: fx.Node) -> bool:
    """Whether a decomposition helps: every op in it has a rule or can be decomposed further."""
    node = before.next
    while node is not after:
        is_op = torch_private.schema(node.target) is not None
        if is_op and (node.target is after.target or not (rule_for(node.target) or can_lower(node))):
            return False
        node = node.next
    return True
