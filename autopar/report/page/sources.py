"""The lines of the user's files that the page links to."""

from __future__ import annotations

import ast
import functools
import linecache
from typing import Any

_MOST_LINES = 20
_LONGEST_LINE = 400


class Sources:
    """Numbers each place, such as "train.py:31", and keeps its statement. A secret may stand beside that."""

    def __init__(self) -> None:
        self.excerpts: list[dict[str, Any]] = []
        self._numbers: dict[str, int] = {}
        self._statements = functools.cache(_statements)

    def number(self, source: str) -> int | None:
        if source and source not in self._numbers:
            self._numbers[source] = len(self.excerpts)
            self.excerpts.append(self._excerpt(source))
        return self._numbers.get(source)

    def _excerpt(self, source: str) -> dict[str, Any]:
        filename, _, digits = source.rpartition(":")
        line = int(digits) if digits.isdecimal() else 0
        around = [span for span in self._statements(filename) if line in span and len(span) <= _MOST_LINES]
        span = min(around, key=len, default=range(line, line + 1))
        # linecache knows a notebook's cells, and finds an installed package's short file name on sys.path.
        lines = [linecache.getline(filename, number).rstrip()[:_LONGEST_LINE] for number in span]
        return {"place": source, "line": line, "first": span.start, "lines": lines if any(lines) else []}


def _statements(filename: str) -> list[range]:
    """The lines of each statement that holds no others. One with a lambda is more than the step runs."""
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return []
    simple = (
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr)
    )
    plain = (node for node in simple if not any(isinstance(inner, ast.Lambda) for inner in ast.walk(node)))
    return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in plain]
