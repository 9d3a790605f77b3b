"""Cuts the step into the stages of a pipeline."""

from __future__ import annotations

from collections import defaultdict

from torch import fx

from autopar.cost.work import share, work
from autopar.errors import PlanError
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import shape_of
from autopar.ir.records import Timing, attach, input_of, marked, timing_of, type_of, val_of
from autopar.passes.pipeline.balance import ChainLink, balance
from autopar.passes.pipeline.depths import Depth, OpDepths


def place_stages(graph: ShardedGraph) -> ShardedGraph:
    """Give each op that needs a weight its stage, and each weight the stage that first uses it.

    Expects choices. Afterwards an op's backward is on the op's stage. What is left with no stage is cheap and needs no
    weights, and runs wherever it is needed; or it is a result or a state that all stages have.
    """
    if graph.pipeline_size == 1 or graph.probed:
        return graph
    depths = OpDepths(graph)
    chain = _chain(graph, depths)
    stages = dict(zip(chain, _cut(graph, depths, list(chain.values()))))
    for node, depth in depths.of.items():
        _place(node, stages[depth])
    _place_state(graph, {weight: stages[depth] for weight, depth in depths.first_uses.items()})
    return graph


def _place(node: fx.Node, stage: int | None) -> None:
    attach(node, Timing(stage))


def _chain(graph: ShardedGraph, depths: OpDepths) -> dict[Depth, ChainLink]:
    chain = {depth: ChainLink(depth.floor, depths.pins.get(depth)) for depth in sorted(set(depths.of.values()))}
    links, index = list(chain.values()), {depth: at for at, depth in enumerate(chain)}
    for node, depth in depths.of.items():
        chain[depth].work += work(node, graph)
        if node in depths.forward and hasattr(val := val_of(node), "nbytes"):
            last = max((depths.of[user] for user in node.users if user in depths.forward), default=depth)
            for link in links[index[depth] + 1 : index[last] + 1]:
                link.bytes_in += val.nbytes
    for weight, depth in depths.first_uses.items():
        chain[depth].memory += type_of(weight).nbytes * share(weight, graph)
    for first, last in depths.inseparable:
        for link in links[index[first] + 1 : index[last] + 1]:
            link.may_start = False
    return chain


def _cut(graph: ShardedGraph, depths: OpDepths, links: list[ChainLink]) -> list[int]:
    ranks, interleaved = graph.pipeline_size, graph.strategy.schedule == "interleaved"
    for module, pin in graph.pins.items():
        if pin.stage >= ranks and not interleaved:
            raise PlanError(
                f'"{module}" is pinned to stage {pin.stage}, but the last stage is {ranks - 1}',
                at=pin.source,
                fix='a lower index, a larger pp, or schedule="interleaved" for several stages on each rank',
            )
    highest = max([0, *(pin.stage for pin in graph.pins.values()), *depths.pins.values()])
    count = ranks * max(1 + interleaved, highest // ranks + 1)
    most = sum(link.may_start for link in links)
    if most < count and graph.gradient_names and not depths.pins:
        how = f"pp={ranks} with {count // ranks} stages on each rank" if interleaved else f"pp={ranks}"
        raise PlanError(
            f"{how} needs {count} stages, but this step can be cut into only {most}",
            refused="stages",
            why="each stage starts at an op that uses a weight" + _carrying(graph),
            fix='a smaller pp, or schedule="1f1b"' if interleaved else "a smaller pp",
        )
    return balance(links, count)


def _carrying(graph: ShardedGraph) -> str:
    names = [f'"{input_of(state).name}"' for state in graph.carried()]
    return f", and none between the read and the write of a state such as {names[0]}" if names else ""


def _place_state(graph: ShardedGraph, first_uses: dict[fx.Node, int]) -> None:
    """A buffer that several stages read, such as a rotary table, is held by all. So is a tensor with no dims."""
    readers: dict[fx.Node, set[int | None]] = defaultdict(set)
    for node in reversed(graph.fx.nodes):
        stage = timing_of(node).stage
        for value in node.all_input_nodes:
            readers[value] |= readers[node] if stage is None else {stage}
    for node in graph.placeholders:
        described, shape = input_of(node), shape_of(node)
        if earlier := marked(node).earlier:
            _place(node, earlier.stage)
        elif described.role == "state" and shape and all(shape):
            only = next(iter(readers[node])) if len(readers[node]) == 1 else None
            _place(node, first_uses.get(node) if described in graph.parameters else only)
    for node in graph.fx.nodes:
        if node.target in (ops.like, ops.write):
            state = ops.state_of(node) if node.target is ops.like else node.args[0]
            _place(node, timing_of(state).stage)
