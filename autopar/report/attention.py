"""What structure each attention's mask has, and how it runs."""

from __future__ import annotations

from collections import Counter
from typing import Any

from autopar.cost.ring import CutKeys, Way
from autopar.ir.graph import ShardedGraph
from autopar.ir.kernels import own
from autopar.ir.layers import folded
from autopar.ir.nodes import shape_of
from autopar.ir.records import find, origin_of
from autopar.ir.units import duration
from autopar.rank.kernels.blockwise import MaskFunction, tiling_on
from autopar.rank.kernels.formulas import operands_of
from autopar.report.sweep import run_twice

_WAYS: dict[Way, str] = {"ring": "keys in a ring", "heads": "heads exchanged", "gather": "keys gathered"}


def attention_lines(graph: ShardedGraph) -> list[str]:
    twice = run_twice(graph)
    calls = (node for node in graph.calls(own.attention.default) if not (origin_of(node).again or node in twice))
    groups = Counter((folded(origin_of(n).module) or "the step", _described(graph, n), why_keys(n)) for n in calls)
    lines = []
    for (module, text, keys), count in groups.items():
        lines += [f"  {count} x {module}: {text}", *([f"      {keys}"] if keys else [])]
    return ["", "Attention:", *lines] if lines else []


def ways_of(graph: ShardedGraph) -> list[str]:
    """How the attentions meet their keys, in a few words each."""
    records = (find(node, CutKeys) for node in graph.calls(own.attention.default))
    return [*dict.fromkeys(_WAYS[record.way] for record in records if record)]


def why_keys(node: Any) -> str:
    """Empty unless `cp` cuts this attention's keys."""
    if (record := find(node, CutKeys)) is None:
        return ""
    others = [f"{duration(seconds)} with {_WAYS[way]}" for way, seconds in record.seconds.items() if way != record.way]
    why = f", against {' and '.join(others)}" if others else ""
    why += "" if "heads" in record.seconds else "; too few heads to exchange, or a dense mask"
    return f"{_WAYS[record.way]}: predicted {duration(record.seconds[record.way])}{why}"


def _described(graph: ShardedGraph, node: Any) -> str:
    mask, parts = MaskFunction(**node.kwargs), []
    if mask.highest == 0:
        parts.append("causal" if mask.lowest is None else f"causal in a window of {1 - mask.lowest}")
    elif mask.lowest is not None or mask.highest is not None:
        limits = (mask.lowest, "key - query", mask.highest)
        parts.append(" <= ".join(str(each) for each in limits if each is not None))
    for says, formula in (("score becomes", mask.score), ("where", mask.visible), ("plus", mask.bias)):
        if formula:
            shapes = [f"x{number} {list(shape_of(node.args[-1][number]))}" for number in operands_of(formula)]
            parts.append(f"{says} {formula} ({', '.join(shapes)})" if shapes else f"{says} {formula}")
    parts += [f"dropout {mask.dropout:g}"] if mask.kept else []
    beyond = "" if mask.has_scores else f" beyond {tiling_on(graph.device).longest} tokens"
    return f"{', '.join(parts) or 'no mask'}; {'fused' if mask.is_plain else f'in blocks{beyond}'}"
