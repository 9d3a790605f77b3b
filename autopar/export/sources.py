"""The Python files of an exported folder. Users' names appear in them only as string literals and comments."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx

from autopar.errors import PlanError
from autopar.export.excerpt import Excerpt, parsed
from autopar.export.standalone import train
from autopar.export.standalone.description import Description, Result, Value
from autopar.ir import averaging
from autopar.ir.printer import python_source
from autopar.ir.rank_program import RankProgram
from autopar.layout import Cut, GroupCut, Owners

SUPPORT = "rank_support"
_IN_PLAN = (Cut, Description, GroupCut, Owners, Result, Value)
_NUMBERS = ("inf", "nan")
_WIDTH = 120


@functools.cache
def support_source() -> str:
    """The same for every program, so that one process can use several exported folders."""
    wanted = [(each.__module__, each.__name__) for each in (*_helpers().values(), *_IN_PLAN)]
    excerpt = Excerpt([*wanted, *parsed(train.__name__).own.values()])
    return f'"""What the ranks\' code and train.py call, copied from autopar\'s own source."""\n\n{excerpt.source()}'


def driver_source() -> str:
    module = parsed(train.__name__)
    imports = [
        "sys.path.append(str(Path(__file__).resolve().parent))  # So that this works from any folder.",
        _from_support(module.own, "  # noqa: E402"),
    ]
    return "\n".join([*module.lines[: min(module.own_lines)], *imports, *module.lines[max(module.own_lines) + 1 :], ""])


def plan_source(description: Description) -> str:
    fields = [f"    {name}={_listing(value)}," for name, value in vars(description).items()]
    body = "\n".join(["PLAN = Description(", *fields, ")"])
    title = '"""The mesh, and the inputs and results of the step. `Description` explains each field."""'
    return f"{title}\n\nimport torch\n\n{_from_support(each.__name__ for each in _IN_PLAN)}\n\n{body}\n"


def rank_sources(program: RankProgram, rank: int) -> Iterator[tuple[str, str]]:
    """The names and texts of a rank's files: its step, and one for each piece of its loop."""
    buckets = [(bucket.numel, bucket.dtype) for bucket in program.buckets]
    facts = [
        "# Which of the plan's inputs follow `optimizer`; the buffers that follow those; and the files of `self`.",
        *(
            textwrap.fill(f"{name} = {literal(value)}", _WIDTH, subsequent_indent=" " * 4, break_long_words=False)
            for name, value in {"INPUTS": program.inputs, "BUCKETS": buckets, "PIECES": [*program.pieces]}.items()
        ),
    ]
    yield f"rank_{rank}.py", _module(program, f"The step of rank {rank}.") + "\n\n" + "\n".join(facts) + "\n"
    for name, piece in program.pieces.items():
        yield f"rank_{rank}_{name}.py", _module(piece, f"One piece of the loop over microbatches of rank {rank}.")


def literal(value: Any) -> str:
    """Source that gives `value`. A subclass is written as its base, so that no `repr` of the user's is ever run."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(key)}: {literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, _IN_PLAN):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return f"{type(value).__name__}({', '.join(map(literal, fields))})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{float(value)}')"
    for kind in (type(None), bool, int, float, str, bytes, torch.dtype):
        if isinstance(value, kind):
            return kind.__repr__(value)  # type: ignore[call-arg]
    raise PlanError(f"a value of the type {type(value).__name__} cannot be exported", fix="numbers and strings as keys")


def _listing(value: Any) -> str:
    """One item on each line, if all do not fit on one."""
    if len(text := literal(value)) < _WIDTH - 20 or not isinstance(value, dict | list):
        return text
    items = (
        [literal({key: item})[1:-1] for key, item in value.items()] if isinstance(value, dict) else map(literal, value)
    )
    return "".join([text[0], *(f"\n        {item}," for item in items), f"\n    {text[-1]}"])


def _module(program: RankProgram, title: str) -> str:
    for node in program.graph.nodes:  # Each rank has its own GPU, whichever this process traced for.
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _without_index)
    code = python_source(program.graph)[0]
    words = set(re.findall(r"(?<![\w.])\w+", re.sub(r"(?m)^ *#.*", "", code)))
    numbers, helpers = [name for name in _NUMBERS if name in words], words & _helpers().keys()
    head = [
        f'"""{title}"""',
        f"from math import {', '.join(numbers)}" * bool(numbers),
        "import torch",
        _from_support(helpers) * bool(helpers),
        "aten = torch.ops.aten",
    ]
    return "\n\n".join(filter(None, head)) + "\n" + code


def _without_index(value: Any) -> Any:
    return torch.device(value.type) if isinstance(value, torch.device) else value


@functools.cache
def _helpers() -> dict[str, Any]:
    """What a rank's code may call, but for decentralized training."""
    scope = python_source(fx.Graph())[1]
    homes = {name: getattr(each, "__module__", "") or "" for name, each in scope.items()}
    return {
        name: scope[name] for name, home in homes.items() if home.startswith("autopar.") and home != averaging.__name__
    }


def _from_support(names: Iterable[str], remark: str = "") -> str:
    listed = ", ".join(sorted(names))
    if len(line := f"from {SUPPORT} import {listed}{remark}") <= _WIDTH:
        return line
    return f"from {SUPPORT} import ({remark}\n{textwrap.indent(textwrap.fill(listed, _WIDTH - 5), ' ' * 4)},\n)"
