"""JSON that people also edit by hand."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from autopar import limits
from autopar.errors import SpecError
from autopar.ir.units import size
from autopar.rank.writing import write_whole


def read_json(path: str | os.PathLike[str], what: str) -> dict[str, Any]:
    """The object in a file, in UTF-8, 16 or 32, with or without a byte-order mark. `what` is such as "cluster"."""
    if not isinstance(path, str | os.PathLike):
        raise SpecError(f"the {what} file is {path!r}", fix=f'a path, such as "{what}.json"')

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise SpecError(f'the {what} file has the field "{key}" twice', at=path, fix="keep one")
            found[key] = value
        return found

    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(limits.JSON_BYTES + 1)
        if len(content) > limits.JSON_BYTES:
            problem = f"the {what} file is larger than {size(limits.JSON_BYTES)}, the most that autopar reads"
            raise SpecError(problem, at=path, fix="check that this is the right file")
        data = json.loads(content, object_pairs_hook=without_repeats, parse_float=_number)
    except OSError as error:
        raise SpecError(f"the {what} file cannot be read", at=path, why=error.strerror) from None
    except json.JSONDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1][max(0, error.colno - 60) : error.colno + 40]
        raise SpecError(
            f"the {what} file is not JSON" if error.doc.strip() else f"the {what} file is empty",
            at=f"{path}:{error.lineno}",
            line=line.strip() or None,
            why=error.msg,
            fix="straight double quotes around names and text, no comments, and no comma after the last field",
        ) from None
    except UnicodeDecodeError as error:
        raise SpecError(f"the {what} file is not Unicode text", at=path, why=error, fix="save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SpecError(f"the {what} file is not JSON", at=path, why=error) from None
    if not isinstance(data, dict):
        raise SpecError(f"the {what} file holds {type(data).__name__}", at=path, fix='one object: {"version": 1, ...}')
    return data


def _number(text: str) -> float:
    """JSON has one kind of number, and some tools write 2 as 2.0."""
    return int(number) if (number := float(text)).is_integer() else number


def write_json(path: str | os.PathLike[str], data: Mapping[str, Any]) -> None:
    text = json.dumps(data, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    target = Path(path).expanduser().resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_whole(target, text)
    except OSError as error:
        raise SpecError("the file cannot be written", at=path, why=error.strerror) from None


def check_fields(data: object, known: Collection[str], where: str, required: Collection[str] = ()) -> None:
    """`data` must be an object with only the `known` fields. `where` names it, as in "plan.json: cluster"."""
    if not isinstance(data, Mapping):
        raise SpecError(f"{where} is {data!r}", fix=f"an object with the fields {', '.join(known)}")
    for key in data:
        if key not in known:
            nearest = difflib.get_close_matches(str(key)[:100].lower(), known, n=1)
            raise SpecError(f'{where} has the unknown field "{key}"', fix=", ".join(f'"{n}"' for n in nearest or known))
    for key in required:
        if key not in data:
            raise SpecError(f'{where} lacks the field "{key}"')
