"""Draws autopar's speed-ups as an SVG bar chart, from the file that the step benchmark's --json wrote."""

import argparse
import math
import statistics
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.contenders import ROWS, STRATEGIES
from benchmarks.results import Results, results_file

WIDTH, LEFT, RIGHT, TOP, BOTTOM = 640, 200, 50, 62, 26
BAR, GROUP = 15, 46
# An image cannot know its page's theme, so each colour has a contrast of over 3 with both white and near-black.
TEXT = "#767e88"
SERIES = {"-matmul": ("the same matmul kernel", "#2f81f7"), "": ("autopar's default kernel (oneDNN on AMD)", TEXT)}
JOBS = {"dp": "Data parallel", "tp": "Tensor parallel", "zero1": "ZeRO 1", "zero3": "ZeRO 3", "pp": "Pipeline"}


def mean_speed_ups(results: Results) -> dict[str, dict[str, float]]:
    """By strategy and series."""
    means: dict[str, dict[str, float]] = {}
    for name in STRATEGIES:
        for suffix in SERIES:
            if ratios := results.speed_ups(name + suffix, *ROWS[name].peers):
                means.setdefault(name, {})[suffix] = statistics.geometric_mean(ratios)
    return means


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(content)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" rx="2" fill="{colour}"/>'


def chart(means: dict[str, dict[str, float]], sizes: int) -> str:
    most = max(1, *(mean for bars in means.values() for mean in bars.values()))
    unit, bottom = (WIDTH - LEFT - RIGHT) / most, TOP + GROUP * len(means)
    title = "Speed-up of a training step over PyTorch's own tool"
    parts = [f"<title>{title}</title>", text(0, 16, title, 'font-size="15" font-weight="600"')]
    parts.append(text(0, 40, f"2 CPU ranks, mean of {sizes} size{'s' * (sizes > 1)}"))
    drawn = [series for suffix, series in SERIES.items() if any(suffix in bars for bars in means.values())]
    for index, (label, colour) in enumerate(drawn):
        parts += [box(LEFT + 165 * index, 30, 11, 11, colour), text(LEFT + 165 * index + 16, 40, label)]
    for tick in range(math.floor(most) + 1):
        parts.append(text(LEFT + tick * unit, bottom + 16, f"{tick}×", 'text-anchor="middle"'))
    for index, (name, bars) in enumerate(means.items()):
        top, (peer,) = TOP + GROUP * index, ROWS[name].peers
        parts += [text(0, top + 12, JOBS[name], 'font-weight="600"'), text(0, top + 28, f"over {ROWS[peer].tool}")]
        for place, (suffix, mean) in enumerate(bars.items()):
            y = top + place * (BAR + 2)
            parts.append(box(LEFT, y, mean * unit, BAR, SERIES[suffix][1]))
            parts.append(text(LEFT + max(mean, 1) * unit + 6, y + 12, f"{mean:.2f}×"))
    parts.append(f'<path d="M{LEFT + unit:.1f} {TOP - 8}V{bottom}" stroke="{TEXT}" stroke-dasharray="3 3"/>')
    size = f'width="{WIDTH}" height="{bottom + BOTTOM}" viewBox="0 0 {WIDTH} {bottom + BOTTOM}"'
    style = f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="12" fill="{TEXT}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=results_file, metavar="RESULTS.json")
    parser.add_argument("output", type=Path, metavar="CHART.svg")
    args = parser.parse_args()
    if not (means := mean_speed_ups(args.results)):
        parser.error("the results have no row of autopar's together with its peer at every size")
    args.output.write_text(chart(means, len(args.results.sizes)), encoding="utf-8")


if __name__ == "__main__":
    main()
