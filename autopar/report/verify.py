"""`verify`: runs a batch as planned and on one device, and tells rounding from a fault.

Rounding errors grow from op to op, and one flipped comparison can change everything after it. So each op that is cut is
checked alone: its result must equal the whole op's on the very same operands. How much rounding explains is measured,
by how far the whole op's result moves when its operands are perturbed in their last bits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from autopar.errors import with_details
from autopar.ir import ops
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import result_types
from autopar.ir.rank_program import Task
from autopar.ir.records import Input, Marked, amend, input_of, marked
from autopar.layout import Mesh
from autopar.layout.mesh import with_time
from autopar.passes.driver import CompiledStep
from autopar.report import rounding
from autopar.report.op_checker import OpChecker, Verification
from autopar.report.rounding import differences, epsilon, is_narrow, largest, norm, perturbed, widened
from autopar.runtime.executors import Executor
from autopar.runtime.inductor import as_it_runs
from autopar.runtime.state.sharded_state import own_shards
from autopar.trace.eager import StepValues

__all__ = ["Verification", "verify"]


def verify(
    plan: CompiledStep,
    traced: ShardedGraph,
    executor: Executor,
    values: Mapping[Input, Tensor],
    written: Sequence[Input],
    eagerly: Callable[[Mapping[Input, Tensor]], StepValues],
    result_count: int,
) -> Verification:
    """Check each op that the mesh cuts, and then all that `plan` gives against the user's own Python."""
    checker, fault = _check_ops(traced, executor, values)
    if fault is not None:
        return fault
    returned, shards = _run(plan, executor, values, lambda rank, *inputs: as_it_runs(rank, plan.graph).task(*inputs))
    graph = plan.graph
    gradients = zip(graph.gradient_names, graph.outputs[1], zip(*(each[1] for each in returned)))
    results = zip(graph.outputs[0][:result_count], zip(*(each[0] for each in returned)))
    stored = (node.args[0] for node in graph.calls(ops.write))
    planned = StepValues(
        [executor.whole(parts, graph.stored(result)) for result, parts in results],
        {name: executor.whole(parts, graph.stored(grad)) for name, grad, parts in gradients},
        {input_of(node): executor.whole(shards[node], graph.stored(node)) for node in stored}
        | dict(zip(written, returned[0][2])),
    )
    report = None
    if executor.process_rank == 0:
        eps = max(epsilon(val.dtype) for node in graph.fx.nodes for val in result_types(node) if val is not None)
        eager = eagerly(values)
        for moved in _rounded_otherwise(eagerly, values, eps):
            if verdict := _compare_ends(planned, eager, moved, eps, len(checker.subjects)):
                break
        if not verdict and graph.microbatches > 1 and not graph.strategy.independent_microbatches:
            # A rank of this process stands in for each microbatch, so that an op which cannot take their cut is named.
            sizes: dict[str, Any] = dict.fromkeys(graph.mesh.names, 1)
            alone = with_time(Mesh(**sizes), graph.microbatches)
            fault = _check_ops(_without_earlier_layouts(traced), Executor(alone, executor.device), values)[1]
        report = asdict(verdict if fault is None else fault)
    return Verification(**executor.every_rank(report)[0])


def _without_earlier_layouts(traced: ShardedGraph) -> ShardedGraph:
    """They are for the program's own mesh."""
    graph = traced.copy()
    for node in graph.placeholders:
        amend(node, Marked, earlier=None)
    return graph


def _check_ops(
    traced: ShardedGraph, executor: Executor, values: Mapping[Input, Tensor]
) -> tuple[OpChecker, Verification | None]:
    strategy = traced.strategy if executor.mesh == traced.mesh else replace(traced.strategy, zero_group=None)
    straight = replace(traced, mesh=executor.mesh, strategy=strategy, microbatches=1, shorter=None)
    probed = CompiledStep(straight, probed=True)
    # With independent microbatches, the graph is that of the first one alone.
    sliced = {input_of(node): marked(node).rows for node in traced.placeholders if marked(node).rows}
    first = {name: values[name][:rows] for name, rows in sliced.items()}
    checker = OpChecker(probed.graph)
    _run(probed, executor, {**values, **first}, checker.interpret)
    faults = [fault for faults in executor.every_rank(checker.first_fault()) for fault in faults]
    return checker, checker.report(*min(faults)) if faults else None


def _rounded_otherwise(
    eagerly: Callable[[Mapping[Input, Tensor]], StepValues], values: Mapping[Input, Tensor], eps: float
) -> Iterator[StepValues]:
    for seed in range(rounding.PERTURBATIONS):
        yield eagerly({name: perturbed(value, eps, seed) for name, value in values.items()})
    if any(map(is_narrow, values.values())):
        # A long sum in 16 bits stops growing, on one device sooner than on shards.
        with contextlib.suppress(Exception):  # The code may take one dtype only.
            yield eagerly({name: widened(value) for name, value in values.items()})


def _run(
    plan: CompiledStep, executor: Executor, values: Mapping[Input, Tensor], start: Callable[..., Task]
) -> tuple[list[Any], dict[Any, list[Tensor]]]:
    """Run a plan on copies of `values`. Returns what each rank returned, and the shards of each placeholder."""
    programs = [plan.rank(comm.rank) for comm in executor.comms]
    graph = plan.graph
    executor.open(graph.collective_axes())
    shards = {n: own_shards(values[input_of(n)], graph.stored(n), executor) for n in graph.placeholders}
    inputs = list(shards.values())
    tasks = [
        start(
            program, comm, None, *(inputs[taken][index] for taken in program.inputs), *map(comm.bucket, program.buckets)
        )
        for index, (comm, program) in enumerate(zip(executor.comms, programs))
    ]
    with torch.no_grad(), torch.autocast(executor.device.type, enabled=False):
        return executor.run(tasks), shards


def _compare_ends(planned: StepValues, eager: StepValues, noisy: StepValues, eps: float, checked: int) -> Verification:
    """A wide net for what checking single ops cannot see: Python that the trace has missed."""

    def labelled(computed: StepValues) -> dict[str, Tensor]:
        inputs = {f'the new value of "{name.name}"': computed.inputs[name] for name in planned.inputs}
        gradients = {f'the gradient of "{name}"': grad for name, grad in computed.gradients.items()}
        return {f"result {index}": value for index, value in enumerate(computed.results)} | gradients | inputs

    ours, theirs, moved = labelled(planned), labelled(eager), labelled(noisy)
    for label in theirs | ours:
        if label not in ours or label not in theirs or ours[label].shape != theirs[label].shape:
            problem = "is missing or has another shape"
        else:
            size, difference = norm(theirs[label]), differences(ours[label], theirs[label]).norm().item()
            noise = norm(differences(moved[label], theirs[label])) if label in moved else 0
            close_calls = not epsilon(ours[label].dtype) and _few_differ(ours[label], theirs[label])
            if close_calls or difference <= rounding.SLACK * noise + eps ** (1 / 3) * size:
                continue
            problem = f"differs by {difference:.3g}, beside a size of {size:.3g}"
        summary = with_details(
            f"every op that is cut agrees with the whole op, but {label} {problem} when the Python itself runs",
            fix="look for state that the step reads but that a trace cannot see, and then call parallelize again",
        )
        return Verification(summary, label)
    worst = max((largest(differences(ours[label], theirs[label])) for label in ours), default=0)
    nans = [label for label, value in theirs.items() if value.isnan().any()]
    more = f" and {len(nans) - 3} more" if len(nans) > 3 else ""
    caution = f" But both have NaNs in {', '.join(nans[:3])}{more}, and those show nothing." if nans else ""
    return Verification(
        f"The program agrees with one device: {checked} ops that are cut, and {len(ours)} results, gradients and"
        f" buffers, which differ by at most {worst:.2g}.{caution}"
    )


def _few_differ(first: Tensor, second: Tensor) -> bool:
    """Whether integers differ in so few places that close calls, such as an argmax's, explain it."""
    return bool((first != second).double().mean() < 0.02)
