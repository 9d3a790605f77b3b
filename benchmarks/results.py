"""Prints the tables of a step benchmark again, from the file that its --json wrote."""

import argparse
import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.contenders import ROWS, STRATEGIES
from benchmarks.tables import markdown

TARGETS = {"dp": 1.15, "tp": 2.0, "zero1": 1.5, "zero3": 1.8, "pp": 1.25}
LIMIT_TARGET = 1.08
LIMITED_ROWS = ("dp-matmul", "zero1-matmul", "pp-matmul")

Timings = dict[str, list[float]]
"""For each row, the seconds of a step in each round."""


@dataclass
class Results:
    timings: dict[str, Timings] = field(default_factory=dict)
    """By workload, as are the failures."""
    failures: dict[str, dict[str, str]] = field(default_factory=dict)
    """The reason for each row that failed."""
    notes: list[str] = field(default_factory=list)

    @staticmethod
    def read(path: str | Path) -> "Results":
        return Results(**json.loads(Path(path).read_text()))

    def write(self, path: Path) -> None:
        """An interrupted run leaves the last whole file."""
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)

    @property
    def sizes(self) -> dict[str, Timings]:
        """The timings of the example GPT."""
        return {name: timings for name, timings in self.timings.items() if name[0].isdecimal() and timings}

    def speed_ups(self, row: str, peer: str) -> list[float]:
        """At each size, or nothing if one is missing: a mean over the others would not be the same figure."""
        ratios = [speed_up(timings, row, [peer]) for timings in self.sizes.values()]
        return ratios if all(ratios) else []


def results_file(path: str) -> Results:
    try:
        return Results.read(path)
    except (OSError, ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{path} is not what benchmarks.step_time --json writes: {error}") from None


def speed_up(timings: Timings, row: str, peers: Sequence[str]) -> float | None:
    # A peer that was left out might have been the fastest.
    if not peers or any(name not in timings for name in (row, *peers)):
        return None
    return min(statistics.median(timings[peer]) for peer in peers) / statistics.median(timings[row])


def cell(name: str, timings: Timings) -> str:
    if name not in timings:
        return ""
    text, ratio = f"{statistics.median(timings[name]) * 1e3:.1f} ms", speed_up(timings, name, ROWS[name].peers)
    return f"{text} ({ratio:.2f}×)" if ratio else text


def times_table(results: Results) -> str:
    lines = [["width/batch/sequence", *results.timings]]
    for name, row in ROWS.items():
        cells = (
            "failed" if name in results.failures.get(workload, {}) else cell(name, timings)
            for workload, timings in results.timings.items()
        )
        lines.append([row.label, *cells])
    return markdown(lines)


def mean_and_least(results: Results, row: str, peer: str) -> str:
    ratios = results.speed_ups(row, peer)
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""


def headline_table(results: Results) -> str:
    """With the same matmul kernel on both sides."""
    lines = [["strategy", "target", "over PyTorch's tool", "over it under torch.compile"]]
    for name, label in STRATEGIES.items():
        (peer,) = ROWS[name].peers
        cells = [mean_and_least(results, f"{name}-matmul", each) for each in (peer, f"{peer}-compiled")]
        if any(cells):
            lines.append([label, f"{TARGETS[name]:.2f}", *cells])
    return markdown(lines)


def default_kernel_table(results: Results) -> str:
    variants = {"": "autopar", "-gloo": "gloo alone", "-inductor": "with Inductor"}
    lines = [["strategy", *variants.values(), "over JAX"]]
    for name, label in STRATEGIES.items():
        cells = [mean_and_least(results, name + suffix, *ROWS[name].peers) for suffix in variants]
        lines.append([label, *cells, mean_and_least(results, name, f"{name}-jax")])
    return markdown(lines)


def limits_table(results: Results) -> str:
    lines = [["width/batch/sequence", *results.sizes]]
    for name in LIMITED_ROWS:
        ratios = (speed_up(timings, name, ["dp-limit"]) for timings in results.sizes.values())
        lines.append([ROWS[name].label, *(f"{1 / ratio:.2f}" if ratio else "" for ratio in ratios)])
    return markdown(lines)


def report(results: Results) -> str:
    failures = [
        f"- {ROWS[name].label}, at {workload}: {reason}"
        for workload, reasons in results.failures.items()
        for name, reason in reasons.items()
    ]
    sections = {
        f"autopar's speed-up with the same matmul kernel, at {', '.join(results.sizes)}: geometric mean (least)": (
            headline_table(results)
        ),
        "The same with autopar's default kernel, which on AMD processors is a faster one": default_kernel_table(
            results
        ),
        "Median time of a step, and the speed-up over PyTorch's tool for the same job": times_table(results),
        "Failed": "\n".join(failures),
        "Left out": "\n".join(f"- {note}" for note in results.notes),
        f"Time relative to dp with no communication (target but for pp: {LIMIT_TARGET} or less at the larger sizes)": (
            limits_table(results)
        ),
    }
    return "\n\n".join(f"{heading}:\n\n{body}" for heading, body in sections.items() if body)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=results_file, metavar="FILE")
    print(report(parser.parse_args().results))
