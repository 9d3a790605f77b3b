"""Makes a plan check itself, for `verify`."""

from __future__ import annotations

from autopar.ir import ops
from autopar.ir.emitted import Probed
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import ROUTED
from autopar.ir.nodes import has_routed_rows, operands, results
from autopar.ir.records import ONCE, FactorCut, KeepPartial, Placed, attach, choices_of, origin_of
from autopar.layout.layout import whole


def insert_probes(graph: ShardedGraph) -> ShardedGraph:
    """After each op that is cut, hand its whole operands and results to a probe.

    Expects layouts. Afterwards, if the graph is `probed`, each such op has a number and a probe. One that passes a
    partial sum on is left out: its terms may be far larger than their sum, so whole values say nothing about its
    rounding. So are routed ops and the rows on their way, which have no whole form.
    """
    for number, node in enumerate(list(graph.ops()) if graph.probed else ()):
        kinds = set(map(type, choices_of(node)))
        if node.op != "call_function" or FactorCut not in kinds or KeepPartial in kinds:
            continue
        if node.target in (ops.mark, ops.like, *ROUTED) or has_routed_rows(node) or not (made := dict(results(node))):
            continue
        attach(node, Probed(number))
        needs = (whole(graph.mesh),) * (len(operands(node)) + len(made))
        with graph.fx.inserting_before(max(made.values()).next):
            graph.add(ops.probe, (number, operands(node), made), None, origin_of(node), ONCE, Placed((), needs))
    return graph
