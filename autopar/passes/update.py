"""Ends a step with the optimizer's update."""

from __future__ import annotations

import operator
from collections.abc import Collection

from torch import fx

from autopar.ir import ops
from autopar.ir.graph import Origin, ShardedGraph


def add_update(graph: ShardedGraph, optimized: Collection[str], elementwise: bool) -> ShardedGraph:
    """Hand the gradients of the `optimized` parameters to the optimizer instead of returning them.

    An elementwise optimizer steps each rank's shards in place. Any other gets whole tensors, and each rank keeps
    its part of the result.
    """
    results, gradients, written = graph.outputs
    graph.output.args, graph.gradient_names = ((results, [], written),), ()
    taken = [grad for grad in gradients if ops.state_of(grad).meta["input"].name in optimized]
    params = [ops.state_of(grad) for grad in taken]
    names = [param.meta["input"].name for param in params]
    origin = Origin(graph.output.meta["origin"].source, phase="update")
    with graph.fx.inserting_before(graph.output):
        if elementwise:
            graph.add(ops.update, (names, params, taken), None, origin)
        else:
            latest = {node.args[0]: node.args[1] for node in graph.fx.find_nodes(op="call_function", target=ops.write)}
            arguments = (names, [latest.get(param, param) for param in params], taken)
            types = [param.meta["val"] for param in params]
            stepped = graph.add(ops.update_whole, arguments, types or None, origin, purpose="this optimizer")
            for index, param in enumerate(params):
                _keep(graph, param, graph.add(operator.getitem, (stepped, index), types[index], origin))
    graph.remove_unused()
    return graph


def _keep(graph: ShardedGraph, param: fx.Node, value: fx.Node) -> None:
    origin = value.meta["origin"]
    graph.add(ops.write, (param, graph.add(ops.like, (value, param), param.meta["val"], origin)), None, origin)
