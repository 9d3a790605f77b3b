"""The tables of the GPU benchmark, and its targets beside what was measured."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks.gpu.rows import CONTENDERS, WORKLOADS, Outcome, Row
from benchmarks.tables import markdown

Outcomes = Mapping[Row, Outcome]
MIB = 2**20
LOSS_TOLERANCE = 0.05
PLAIN, COMPILED = ("autopar", "autopar-graphs"), ("inductor", "inductor-graphs")
PEERS = ("compile", "compile-graphs")


def check_losses(outcomes: Outcomes) -> None:
    """Fail the rows that train another model than eager PyTorch. One rank of a job has no meaningful loss."""
    for row, outcome in outcomes.items():
        eager = outcomes.get(Row(row.workload, "eager"))
        if eager and not (eager.failure or outcome.failure or WORKLOADS[row.workload].mesh_axis):
            allowed = LOSS_TOLERANCE * eager.losses[0]
            if not all(abs(ours - theirs) <= allowed for ours, theirs in zip(outcome.losses, eager.losses)):
                outcome.failure = f"its losses are {outcome.losses}, and eager PyTorch's {eager.losses}"


def fastest(outcomes: Outcomes, workload: str, contenders: tuple[str, ...]) -> Outcome | None:
    found = (outcomes.get(Row(workload, name)) for name in contenders)
    return min((each for each in found if each and not each.failure), key=lambda each: each.step_seconds, default=None)


def label(row: Row) -> str:
    contender = CONTENDERS[row.contender]
    return contender.label if contender.is_autopar else WORKLOADS[row.workload].tool + contender.label


def rows_table(outcomes: Outcomes) -> str:
    lines = [
        ["workload", "row", "step ms", "over eager", "peak MiB", "first call s", "estimate() ms", "estimate() MiB"]
    ]
    for row, each in outcomes.items():
        if each.failure:
            lines.append([row.workload, label(row), "failed", *[""] * 5])
            continue
        eager, seconds, peak = fastest(outcomes, row.workload, ("eager",)), each.predicted_seconds, each.predicted_bytes
        cells = [
            f"{each.step_seconds * 1e3:.2f}",
            f"{eager.step_seconds / each.step_seconds:.2f}×" if eager else "",
            f"{each.peak_bytes / MIB:.1f}",
            f"{each.first_seconds:.1f}{'' if each.is_cold else ' (cached)'}",
            f"{seconds * 1e3:.2f} ({seconds / each.step_seconds - 1:+.0%})" if seconds else "",
            f"{peak / MIB:.1f} ({peak / each.tensor_bytes - 1:+.0%})" if peak else "",
        ]
        lines.append([row.workload, label(row), *cells])
    return markdown(lines)


class Target(NamedTuple):
    text: str
    bound: float
    is_least: bool
    figures: dict[str, float | None]
    """By workload. None: a row that it needs has failed, or was not run."""
    is_mean: bool = False

    def line(self) -> list[str]:
        known = {name: value for name, value in self.figures.items() if value is not None}
        worst = statistics.geometric_mean if self.is_mean else min if self.is_least else max
        figure = worst(known.values()) if known else None
        misses = figure is not None and (figure < self.bound if self.is_least else figure > self.bound)
        is_complete = len(known) == len(self.figures)
        verdict = "MISSED" if misses and (is_complete or not self.is_mean) else "met" if is_complete else "incomplete"
        shown = ", ".join(f"{name} {'?' if value is None else f'{value:.2f}'}" for name, value in self.figures.items())
        bound = f"{'at least' if self.is_least else 'at most'} {self.bound:.2f}"
        return [self.text, bound, "" if figure is None else f"{figure:.3f}", verdict, shown]


def targets(outcomes: Outcomes) -> list[Target]:
    """Each side counts with its fastest setting."""

    def ratios(names: list[str], above: tuple[str, ...], below: tuple[str, ...], field: str) -> dict[str, float | None]:
        pairs = {name: (fastest(outcomes, name, above), fastest(outcomes, name, below)) for name in names}
        return {name: getattr(a, field) / getattr(b, field) if a and b else None for name, (a, b) in pairs.items()}

    def errors(predicted: str, measured: str) -> dict[str, float | None]:
        found: dict[str, list[float]] = {name: [] for name in (*whole, *large)}
        for row, each in outcomes.items():
            if row.workload in found and not each.failure and getattr(each, predicted):
                found[row.workload].append(abs(getattr(each, predicted) / getattr(each, measured) - 1))
        return {name: max(each, default=None) for name, each in found.items()}

    whole = [name for name, each in WORKLOADS.items() if not each.mesh_axis]
    large = [name for name, each in WORKLOADS.items() if each.mesh_axis]
    paired = [name for name in large if WORKLOADS[name].has_peers]
    plain, compiled = ratios(whole, ("eager",), PLAIN, "step_seconds"), ratios(whole, PEERS, COMPILED, "step_seconds")
    memory, ranks = ratios(whole, COMPILED, PEERS, "peak_bytes"), ratios(paired, PEERS, COMPILED, "step_seconds")
    return [
        Target("without Inductor: speed over eager", 1, True, plain),
        Target("with Inductor: speed over torch.compile, geometric mean", 1.05, True, compiled, is_mean=True),
        Target("with Inductor: speed over torch.compile, each workload", 0.97, True, compiled),
        Target("with Inductor: peak over torch.compile's", 1, False, memory),
        Target("one rank: speed over compiled FSDP2 and DTensor", 1.1, True, ranks),
        Target("estimate(): error in time", 0.15, False, errors("predicted_seconds", "step_seconds")),
        Target(
            "estimate(): error in peak, without cuBLAS's workspace",
            0.15,
            False,
            errors("predicted_bytes", "tensor_bytes"),
        ),
    ]


def report(outcomes: Outcomes, tiny: bool) -> str:
    machine = next((each.machine for each in outcomes.values() if each.machine), "no machine")
    heading = ["target", "bound", "measured", "verdict", "by workload"]
    workloads = dict.fromkeys(row.workload for row in outcomes)
    sections = {
        f"On {machine}": rows_table(outcomes),
        "Workloads": "\n".join(f"- {name}: {WORKLOADS[name].title}" for name in workloads),
        "Failed": "\n".join(f"- {row}: {each.failure}" for row, each in outcomes.items() if each.failure),
        "Targets, which mean nothing at these tiny sizes" if tiny else "Targets, with each side's fastest setting": (
            markdown([heading, *(target.line() for target in targets(outcomes))])
        ),
    }
    return "\n\n".join(f"{title}:\n\n{body}" for title, body in sections.items() if body)
