"""Python values as `torch.save` bytes that load without running any code."""

from __future__ import annotations

import io
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from autopar.errors import CheckpointError


def to_bytes(value: object) -> bytes:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def to_checked_bytes(value: object, name: str) -> bytes:
    """Refuses now what loading would refuse days later."""
    value = _without_numpy_scalars(value)
    if (data := _loadable(value)) is not None:
        return data
    name, culprit = _culprit(value, name, set())
    raise CheckpointError(
        f"{name} is of the type {type(culprit).__name__}, which cannot be loaded without running code",
        fix="numbers, strings, None and tensors, in lists, tuples, sets and dicts; for an object, its state_dict()",
    )


def is_table(table: object, kind: Any) -> bool:
    return isinstance(table, dict) and all(isinstance(key, str) and isinstance(v, kind) for key, v in table.items())


def _without_numpy_scalars(value: Any) -> Any:
    """A schedule that calls `np.cos` leaves one as the learning rate."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy_scalars, value))
    if type(value) in (dict, OrderedDict):
        plain = value.copy()
        plain.update({key: _without_numpy_scalars(each) for key, each in value.items()})
        if type(value) is OrderedDict:
            vars(plain).update(vars(value))  # A module's state dict keeps its versions there.
        return plain
    return value


def _loadable(value: object) -> bytes | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from_bytes(data := to_bytes(value))
    except MemoryError:
        raise
    except Exception:
        return None
    return data


def _culprit(value: Any, name: str, seen: set[int]) -> tuple[str, object]:
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    for key, each in items:
        if id(each) not in seen and _loadable(each) is None:
            return _culprit(each, f"{name}[{key!r}]".replace("'", '"'), seen | {id(value)})
    return name, value
