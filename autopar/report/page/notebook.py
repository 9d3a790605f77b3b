"""The summary as a fragment for a notebook. It has inline styles only, and takes its colours from the notebook's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from html import escape

from autopar.passes.driver import CompiledStep
from autopar.report.folding import collective_groups, tensor_groups, tensor_table
from autopar.report.page.summary import summary_data

_MOST_ROWS = 40
_MUTED = "opacity:.7;font-size:12px"
_BOX = "border:1px solid #8884;border-radius:8px;padding:6px 12px"
_CELL = "text-align:left;padding:2px 14px 2px 0;font-size:12px"


def notebook_html(plan_of: Callable[[int], CompiledStep]) -> str:
    plan, summary = plan_of(0), summary_data(plan_of)
    figures = [
        _tag("div", _BOX, _text(each["title"], _MUTED), _text(each["value"], "font-size:18px;font-weight:600"))
        for each in summary["figures"]
    ]
    header, tensors = tensor_table(plan.graph, tensor_groups(plan.graph))
    records = plan.rank(0).collectives
    calls = [
        (g.phase, f"{len(g.records)} × {g.kind}@{g.axes}", g.sizes, g.source, g.reason)
        for g in collective_groups(records)
    ]
    parts = [
        _text(f"autopar.Program on {summary['mesh']}", "font-weight:600"),
        _text(" · ".join(summary["facts"]), _MUTED),
        _tag("div", "display:flex;flex-wrap:wrap;gap:8px;margin:8px 0", *figures),
        *(_text(text, _MUTED) for text in [summary["note"], summary["experts"], *summary["warnings"]] if text),
        _table("Specs", header, tensors),
        _table(f"Collectives of rank 0: {len(records)}", ("phase", "calls", "each", "line", "why"), calls),
        _text('program.report("plan.html") shows the tiles, the graph, the code and the timelines.', _MUTED),
    ]
    # MathJax would typeset what lies between two dollar signs in a name.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    cells = [[_text(cell, _CELL, "th") for cell in header]]
    cells += [[_text(cell, _CELL, "td") for cell in row] for row in rows[:_MOST_ROWS]]
    table = f"<table>{''.join('<tr>' + ''.join(row) + '</tr>' for row in cells)}</table>"
    rest = _text(f"and {len(rows) - _MOST_ROWS} more", _MUTED) if len(rows) > _MOST_ROWS else ""
    return _tag("details", "margin:4px 0", _text(title, "cursor:pointer;display:list-item", "summary"), table, rest)


def _text(text: str, style: str, name: str = "div") -> str:
    return _tag(name, style, escape(text))


def _tag(name: str, style: str, *markup: str) -> str:
    return f'<{name} style="{style}">{"".join(markup)}</{name}>'
