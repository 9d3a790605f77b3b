"""Checks each op that is cut alone: its result must equal the whole op's on the very same operands."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from autopar.errors import with_details
from autopar.ir import ops
from autopar.ir.emitted import Probed
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import nodes_freeing
from autopar.ir.rank_program import RankProgram, Task
from autopar.ir.records import FactorCut, completed, find, origin_of, require, val_of
from autopar.rank import collectives
from autopar.rank.kernels import listed
from autopar.rank.ring import RINGS
from autopar.report.rounding import PERTURBATIONS, SLACK, differences, epsilon, is_narrow, largest, perturbed, widened
from autopar.rules.facts import facts_of

_SLACK_16_BITS = 2
"""`SLACK` times their rounding is as large as the value. What a kernel loses is measured in float32 instead."""


@dataclass(frozen=True)
class Verification:
    """True if the program agrees with one device. Otherwise `op` is the first operation that differs."""

    summary: str
    op: str | None = None
    source: str | None = None
    module: str | None = None
    phase: str | None = None

    def __bool__(self) -> bool:
        return self.op is None

    def __repr__(self) -> str:
        return self.summary


class OpChecker:
    def __init__(self, graph: ShardedGraph) -> None:
        self.subjects = {require(node, Probed).number: node for node in graph.fx.nodes if find(node, Probed)}
        self._mesh, self._device = graph.mesh, graph.device
        self._faults: dict[int, str] = {}

    def first_fault(self) -> list[tuple[int, str]]:
        return sorted(self._faults.items())[:1]

    def report(self, number: int, problem: str) -> Verification:
        node = self.subjects[number]
        origin, op, facts = origin_of(node), str(node.target), facts_of(node)
        choices = zip(completed(node).choices, self._mesh.names)
        cuts = [f"{cut.factor}@{axis}" for cut, axis in choices if isinstance(cut, FactorCut)]
        summary = with_details(
            f"{op} differs from one device: {problem}",
            at=" ".join(filter(None, [origin.source, origin.module and f"in {origin.module}", f"({origin.phase})"])),
            rule=f'"{facts.rule.notation}", cut on {", ".join(cuts)}',
            fix="if the rule is yours, write _ for each dim on a part of which the op cannot work",
        )
        return Verification(summary, op, origin.source, origin.module, origin.phase)

    def interpret(self, program: RankProgram, comm: Any, *inputs: Any) -> Task:
        """Run a rank's graph node by node, so that an op which a wrong rule breaks is noted and the run goes on."""
        values: dict[fx.Node, Any] = dict(zip(program.graph.find_nodes(op="placeholder"), (comm, *inputs)))
        for node in nodes_freeing(program.graph, values):
            args: Any = fx.map_arg(node.args, values.__getitem__)
            if node.op == "get_attr":
                values[node] = program.constants[str(node.target)]
            elif node.target is collectives.wait:
                values[node] = yield args[0]
            elif node.target in RINGS:
                values[node] = yield from node.target(*args, **node.kwargs)
            elif node.target is ops.probe:
                # Every rank has the whole values, so they take turns.
                if args[0] % self._mesh.size == comm.rank:
                    self._probe(*args)
            elif node.op == "call_function":
                values[node] = self._call(node, args, fx.map_arg(node.kwargs, values.__getitem__))

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
        if not find(node, Probed):
            return node.target(*args, **kwargs)
        expected = listed(val_of(node))
        try:
            made = node.target(*args, **kwargs)
            shapes = [(a.shape, b.shape) for a, b in zip(listed(made), expected) if a is not None and b is not None]
            if (wrong := next((pair for pair in shapes if pair[0] != pair[1]), None)) is None:
                return made
            problem = f"on a shard it gives the shape {list(wrong[0])}, not {list(wrong[1])}"
        except Exception as error:
            problem = f"on a shard it raises {type(error).__name__}: {error}"
        self._faults[require(node, Probed).number] = problem
        zeros = [None if val is None else torch.zeros_like(val, device=self._device) for val in expected]
        return zeros[0] if isinstance(val_of(node), Tensor) else zeros

    def _probe(self, number: int, operands: list[Tensor], results: Mapping[int, Tensor]) -> None:
        node = self.subjects[number]

        def whole_op(values: Iterator[Tensor]) -> list[Tensor]:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(values).contiguous())
            return listed(node.target(*args, **kwargs))

        if self._faults and min(self._faults) <= number:
            return
        expected = whole_op(iter(operands))
        for position, actual in results.items():
            difference, eps = largest(differences(actual, expected[position])), epsilon(actual.dtype)
            slack = _SLACK_16_BITS if is_narrow(actual) else SLACK
            least = slack * eps * largest(expected[position].nan_to_num(0, 0, 0))
            if difference > least and is_narrow(actual):
                with contextlib.suppress(Exception):  # A custom kernel may take one dtype only.
                    wide = whole_op(map(widened, operands))[position]
                    least += 2 * slack * largest(differences(wide, expected[position]).nan_to_num(0, 0, 0))
            allowed = least
            for seed in range(PERTURBATIONS if eps else 0):
                if difference > allowed:
                    moved = whole_op(perturbed(value, epsilon(value.dtype), seed) for value in operands)[position]
                    noise = largest(differences(moved, expected[position]).nan_to_num(0, 0, 0))
                    allowed = max(allowed, least + slack * noise + _summing_error(actual, operands))
            if difference > allowed:
                self._faults[number] = f"by up to {difference:.3g}, where rounding explains {allowed:.2g}"


def _summing_error(result: Tensor, operands: Sequence[Tensor]) -> float:
    """A long sum rounds at every term, which perturbing the terms does not show."""
    terms = max(value.numel() for value in operands) / max(1, result.numel()) if operands else 1
    eps = epsilon(result.dtype)
    return min(eps * math.sqrt(terms), 0.01) * largest(result.nan_to_num(0, 0, 0))
