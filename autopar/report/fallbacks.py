"""Lists the ops that run replicated for want of a rule."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import operands, results
from autopar.ir.records import origin_of, resharded, type_of
from autopar.ir.traits import is_slice, is_view
from autopar.rank import kernels
from autopar.rules.facts import runs_whole


@dataclass(frozen=True)
class Fallback:
    """An op that every rank computes in full. `bytes` is the size of the operands that are gathered for it."""

    op: str
    bytes: int
    phase: str
    source: str
    module: str


def fallbacks(graph: ShardedGraph) -> list[Fallback]:
    """Only an op next to a cut value counts: any other would run whole with a rule too."""
    found = []
    for node in graph.ops():
        if not runs_whole(node):
            continue
        gathered = {value for value in operands(node) if _was_gathered(value)}
        if gathered or any(is_slice(user) for _, value in results(node) for user in value.users):
            origin, size = origin_of(node), sum(type_of(value).nbytes for value in gathered)
            found.append(Fallback(_name(node), size, origin.phase, origin.source, origin.module))
    return found


def fallback_groups(graph: ShardedGraph) -> dict[tuple[str, str], list[int]]:
    """The bytes of each call, by op and source line."""
    groups: dict[tuple[str, str], list[int]] = {}
    for record in fallbacks(graph):
        groups.setdefault((record.op, record.source), []).append(record.bytes)
    return groups


def _was_gathered(value: fx.Node) -> bool:
    """Also through the views and casts that completion moved a gather above."""
    while value.op == "call_function" and value.target is not ops.wait and len(value.all_input_nodes) == 1:
        if len(value.users) > 1 and not is_view(value):
            return False
        value = value.all_input_nodes[0]
    return value.target is ops.wait and resharded(operands(value)[0]).step.kind == "all_gather"


def _name(node: fx.Node) -> str:
    wrappers = (kernels.on_copies, kernels.seeded)
    return str(next(op for op in (node.target, *node.args) if callable(op) and op not in wrappers))
