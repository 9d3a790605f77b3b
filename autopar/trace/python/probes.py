"""What a step reads that is in no table: a class, a function's code, an array's bytes, a file, one of torch's flags."""

from __future__ import annotations

import hashlib
import io
import operator
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autopar import torch_private
from autopar.trace.python.places import MISSING
from autopar.trace.python.values import MAX_ARRAY_BYTES, is_a


class Probe(NamedTuple):
    """The trace holds while `read(subject)` gives `value`."""

    read: Callable[[Any], object]
    subject: object
    value: object
    path: str


CODE, DEFAULTS, KEYWORD_DEFAULTS = map(operator.attrgetter, ("__code__", "__defaults__", "__kwdefaults__"))


class Probes:
    def __init__(self) -> None:
        self.found: dict[tuple[object, ...], Probe] = {}

    def changed_array(self) -> str | None:
        arrays = (probe for probe in self.found.values() if is_a(probe.subject, np.ndarray))
        return next((probe.path for probe in arrays if probe.read(probe.subject) != probe.value), None)

    def add(self, read: Callable[[Any], object], subject: object, path: str, key: object = None) -> None:
        """Only the first read counts. `key` tells readers apart that are made anew each time."""
        identity = (read, id(subject)) if key is None else (key,)
        if identity not in self.found:
            self.found[identity] = Probe(read, subject, read(subject), path)

    def add_array(self, array: Any, path: str, index: object = None) -> None:
        """An index of integers guards only that part, so that one row of a dataset costs one row."""
        indices = index if type(index) is tuple else (index,)
        if is_a(array, np.ndarray) and all(type(each) is int for each in indices):
            self.add(lambda whole: _part(whole, indices), array, path, (id(array), indices))
        else:
            self.add(contents, array, path)

    def add_file(self, name: str) -> None:
        self.add(_file_stamp, os.path.abspath(name), f"the file {name}", os.path.abspath(name))

    def add_existence(self, name: str) -> None:
        self.add(os.path.exists, os.path.abspath(name), f"the existence of {name}", ("exists", os.path.abspath(name)))

    def add_cache(self, table: dict[Any, Any], path: str) -> None:
        """An `lru_cache` may grow, but a result that it has dropped would be computed anew."""
        held = list(table.items())
        self.add(lambda now: all(now.get(key, MISSING) is each for key, each in held), table, f"the cache of {path}")

    def add_variable(self, name: str) -> None:
        self.add(os.environ.get, name, f"the environment variable {name}", ("environ", name))

    def add_environment(self) -> None:
        self.add(dict, os.environ, "the environment")


def flag_probes() -> list[Probe]:
    """Torch's C code reads these, so all count as read."""
    return [Probe(operator.call, read, read(), f"torch's {name}") for name, read in torch_private.FLAGS.items()]


def form(array: Any) -> object:
    return (array.shape, array.dtype.str) if is_a(array, np.ndarray) else len(array)


def contents(array: Any) -> object:
    if not is_a(array, np.ndarray):
        return _short(bytes(array))
    plain = np.ascontiguousarray(array)
    data = plain.tobytes() if plain.dtype.hasobject or plain.nbytes <= MAX_ARRAY_BYTES else plain.view(np.uint8).data
    return form(array), _short(data)


def context_value(variable: Any) -> object:
    return variable.get(MISSING)


def local_values(local: Any) -> object:
    return dict(vars(local))


def _short(data: Any) -> bytes:
    return data if type(data) is bytes and len(data) <= MAX_ARRAY_BYTES else hashlib.sha256(data).digest()


def _part(array: Any, indices: tuple[Any, ...]) -> object:
    try:
        return contents(np.asarray(np.asarray(array)[indices]))
    except IndexError:
        return None


def _file_stamp(path: str) -> object:
    """A small file may be written twice within one tick of the file system's clock."""
    try:
        status = os.stat(path)
        if status.st_size > MAX_ARRAY_BYTES or not os.path.isfile(path):
            return status.st_ino, status.st_size, status.st_mtime_ns
        with io.FileIO(path) as file:
            return file.read()
    except OSError:
        return None
