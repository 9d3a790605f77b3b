"""The Python files of an exported folder. Users' names appear in them only as string literals and comments."""

from __future__ import annotations

import dataclasses
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import fx

from autopar.errors import PlanError
from autopar.ir.printer import HELPERS, python_source
from autopar.ir.rank_program import RankProgram
from autopar.layout import Cut, GroupCut, Owners
from autopar.layout.sizes import Size
from autopar.layout.substitution import has_symbols
from autopar.rank.standalone.folder import Description, Result, Sizing, Value

SUPPORT = "rank_support"
_HOME, _RANK = "autopar.rank", Path(__file__).parents[1] / "rank"
_IN_PLAN = (Cut, Description, GroupCut, Owners, Result, Value)
_NUMBERS = ("inf", "nan")
_WIDTH = 120


def driver_sources() -> dict[str, str]:
    """By path: `train.py` and a copy of `rank/`. All programs have the same, so one process can use several."""
    paths = sorted(_RANK.rglob("*.py"))
    sources = {f"{SUPPORT}/{path.relative_to(_RANK).as_posix()}": path.read_text(encoding="utf-8") for path in paths}
    head, first, rest = Path(__file__).with_name("train.py").read_text(encoding="utf-8").partition(f"from {_HOME}")
    findable = "sys.path.append(str(Path(__file__).resolve().parent))  # So that this works from any folder.\n"
    return {"train.py": head + findable + (first + rest).replace(f"from {_HOME}", f"from {SUPPORT}"), **sources}


def plan_source(description: Description, sizing: str, has_prologue: bool) -> str:
    fields = [f"    {name}={_listing(value)}," for name, value in vars(description).items()]
    body = "\n".join(["PLAN = Description(", *fields, ")"])
    title = '"""The mesh, and the inputs and results of the step. `Description` explains each field."""'
    imports = _imports([*_IN_PLAN, Sizing] if sizing else _IN_PLAN)
    parts = [title, "import math" if sizing else "", "import torch", imports, body, sizing]
    parts += ["READS = True  # See prologue.py."] if has_prologue else []
    return "\n\n".join(filter(None, parts)) + "\n"


def rank_sources(program: RankProgram, rank: int) -> Iterator[tuple[str, str]]:
    """The names and texts of a rank's files: its step, and one for each piece of its loops, the inner ones included."""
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
        yield f"rank_{rank}_{name}.py", _module(piece, f"One piece of a loop of rank {rank}.")


def literal(value: Any) -> str:
    """Source that gives `value`. A subclass is written as its base, so that no `repr` of the user's is ever run."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(key)}: {literal(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, Size):
        return repr(value)
    if isinstance(value, Owners) and has_symbols(value):
        return f"Owners.of({literal(value.runs)}, {literal(value.repeat)})"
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
    return module_source(python_source(program.graph)[0], title)


def module_source(code: str, title: str, helpers: Iterable[Any] = ()) -> str:
    """`code` after the imports that it needs. It may use these `helpers` of `rank/` too."""
    words = set(re.findall(r"(?<![\w.])\w+", re.sub(r"(?m)^ *#.*", "", code)))
    numbers = [name for name in _NUMBERS if name in words]
    head = [
        f'"""{title}"""',
        "import math" if "math" in words else "",
        f"from math import {', '.join(numbers)}" if numbers else "",
        "import torch",
        _imports(each for each in (*HELPERS, *helpers) if each.__name__ in words),
        "aten = torch.ops.aten",
    ]
    return "\n\n".join(filter(None, head)) + "\n" + code


def _without_index(value: Any) -> Any:
    return torch.device(value.type) if isinstance(value, torch.device) else value


def _imports(values: Iterable[Any]) -> str:
    """The lines that import these functions and classes from the copy of `rank/`."""
    by_module = defaultdict(list)
    for value in values:
        by_module[SUPPORT + value.__module__.removeprefix(_HOME)].append(value.__name__)
    return "\n".join(f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(by_module.items()))
