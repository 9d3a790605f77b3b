"""Puts the data, styles and scripts into one file."""

from __future__ import annotations

import base64
import hashlib
import json
import os
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from autopar.errors import SpecError
from autopar.passes.driver import CompiledStep
from autopar.rank.writing import write_whole
from autopar.report.page.charts import memory_data, pipeline_data
from autopar.report.page.modules import module_tree
from autopar.report.page.ranks import offered_ranks, ranks_data
from autopar.report.page.sources import Sources
from autopar.report.page.summary import summary_data
from autopar.report.page.tensors import mesh_data, tensors_data

_SCRIPTS = ("dom", "rank", "summary", "tiles", "charts", "collectives", "graph", "diff", "code", "main")
_EXAMPLE = 'report("plan.html")'


def write_report(path: str | os.PathLike[str], plan_of: Callable[[int], CompiledStep]) -> None:
    """`plan_of` gives the plan that a rank runs. The file appears whole or not at all, so every rank may write it."""
    target = _checked(path)
    page = _page(_data(plan_of))
    try:
        write_whole(target, page)
    except OSError as error:
        raise _cannot_write(path, error.strerror or str(error)) from None


def _checked(path: str | os.PathLike[str]) -> Path:
    """Fails before the page is built, which takes seconds for a large model."""
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str) or "\0" in text:
        raise SpecError(f"report takes the path of a file, not {path!r}", fix=_EXAMPLE)
    target = os.path.realpath(os.path.expanduser(text))
    if os.path.isdir(target) or text.endswith(("/", os.sep)):
        raise _cannot_write(path, "it names a folder", f'report("{os.path.join(text, "plan.html")}")')
    if os.path.exists(target) and not os.path.isfile(target):
        raise _cannot_write(path, "it is not a regular file")
    if not os.path.isdir(folder := os.path.dirname(target)):
        raise _cannot_write(path, f'there is no folder "{folder}"', "make the folder first")
    return Path(target)


def _cannot_write(path: str | os.PathLike[str], why: str, fix: str = _EXAMPLE) -> SpecError:
    return SpecError(f'the report cannot be written to "{os.fspath(path)}"', why=why, fix=fix)


def _data(plan_of: Callable[[int], CompiledStep]) -> dict[str, Any]:
    plan, sources, ranks = plan_of(0), Sources(), offered_ranks(plan_of)
    return {
        "summary": summary_data(plan_of),
        "mesh": mesh_data(plan.graph),
        "tensors": tensors_data(plan_of),
        "memory": memory_data(plan_of, ranks),
        "pipeline": pipeline_data(plan),
        "modules": module_tree(plan.graph, sources),
        **ranks_data(plan_of, ranks, sources),
        "sources": sources.excerpts,
    }


def _page(data: dict[str, Any]) -> str:
    style, script = _asset("page.css"), "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'",
        style=style,
        script=script,
        # Only "<" can end a script element, or start a comment in one.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
