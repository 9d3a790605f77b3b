"""The state that a loader's samplers, dataset and collator keep: generators, counters and shuffled lists."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Real
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopar.errors import CheckpointError, some

AS_SAVED = "build the loader as the saved run did"
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_GLOBAL = [getattr(each, "__self__", each) for each in (torch.default_generator, random.seed, np.random.get_state)]
_DEEPEST, _WIDEST = 6, 64


def random_state() -> list[Any]:
    """Of torch's, Python's and numpy's global generators, as values that a checkpoint can hold."""
    legacy: Any = np.random.get_state()
    return [torch.get_rng_state(), random.getstate(), (legacy[0], torch.from_numpy(legacy[1].view("i4")), *legacy[2:])]


def set_random_state(state: list[Any]) -> None:
    of_torch, (version, words, gauss), (kind, keys, *rest) = state
    torch.set_rng_state(of_torch)
    random.setstate((version, tuple(words), gauss))
    np.random.set_state((kind, keys.numpy().view("u4"), *rest))


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    before = random_state()
    try:
        yield
    finally:
        set_random_state(before)


def reachable(roots: Mapping[str, Any], without: object = None) -> dict[str, Any]:
    """Objects by their path, through attributes, closures and containers too short to be the data itself."""
    found, seen, queue = {}, {id(without)}, deque((path, root, 0) for path, root in roots.items())
    while queue:
        path, item, depth = queue.popleft()
        if id(item) in seen or isinstance(item, Real | str | Tensor | np.ndarray | type | ModuleType | None):
            continue
        seen.add(id(item))
        found[path] = item
        if depth < _DEEPEST:
            queue += ((f"{path}.{key}", child, depth + 1) for key, child in _children(item).items())
    return found


def _children(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, list | tuple | dict):
        return {} if len(item) > _WIDEST else item if isinstance(item, dict) else dict(enumerate(item))
    if isinstance(item, functools.partial):
        return {"func": item.func, "args": item.args, "keywords": item.keywords}
    if isinstance(item, MethodType):
        return {"self": item.__self__}
    if isinstance(item, FunctionType):
        named = {name: item.__globals__.get(name) for name in item.__code__.co_names}
        for name, cell in zip(item.__code__.co_freevars, item.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                named[name] = cell.cell_contents
        return {name: value for name, value in named.items() if isinstance(value, _GENERATORS)}
    return getattr(item, "__dict__", {})


def generators_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    own = {path: each for path, each in objects.items() if not any(each is known for known in _GLOBAL)}
    return {path: g for path, g in own.items() if isinstance(g, _GENERATORS) and type(g) is not random.SystemRandom}


def loading_objects(dataset: Any, collate: Any) -> dict[str, Any]:
    return reachable({"dataset": dataset, "collate_fn": collate})


def states_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {path: state_of(generator) for path, generator in generators_of(objects).items()}


def integers_of(objects: Mapping[str, Any]) -> dict[str, int]:
    attributes = ((path, getattr(holder, "__dict__", {})) for path, holder in objects.items())
    return {f"{path}.{name}": value for path, own in attributes for name, value in own.items() if type(value) is int}


def restore(objects: Mapping[str, Any], states: Mapping[str, Any], numbers: Mapping[str, Any]) -> None:
    """Give the generators among `objects` their saved `states`, and attributes their `numbers`."""
    generators = generators_of(objects)
    attributes = [*(states.keys() - generators.keys()), *numbers]
    if unknown := [key for key in attributes if not hasattr(objects.get(key.rpartition(".")[0]), "__dict__")]:
        raise CheckpointError(f"the state is that of another loader: this one lacks {some(unknown)}", fix=AS_SAVED)
    for path, saved in states.items():
        if path not in generators:  # Its holder makes it on first use.
            holder, _, name = path.rpartition(".")
            generators[path] = vars(objects[holder])[name] = new_generator(saved)
        set_state(generators[path], saved)
    set_numbers(objects, numbers)


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    return _listed(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def new_generator(state: Any) -> Any:
    """One of the kind that has such a state."""
    if isinstance(state, Tensor):
        return torch.Generator()
    if not isinstance(state, dict):
        return random.Random()
    bits = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]()
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(each) for key, each in value.items()}
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


def as_bytes(value: Any) -> bytes:
    """Equal for equal states."""
    return pickle.dumps(_listed(value))


def numbers_of(objects: Mapping[str, Any], without: object) -> dict[str, Any]:
    """Copies of the attributes that are a number, an array of indices, or nested lists of numbers."""
    return {
        f"{path}.{name}": torch.tensor(value) if isinstance(value, np.ndarray) else pickle.loads(pickle.dumps(value))
        for path, holder in objects.items()
        if not isinstance(holder, _GENERATORS)
        for name, value in getattr(holder, "__dict__", {}).items()
        if value is not without and _holds_numbers(value)
    }


def set_numbers(objects: Mapping[str, Any], numbers: Mapping[str, Any]) -> None:
    for key, value in numbers.items():
        path, _, name = key.rpartition(".")
        own = vars(objects[path])
        value = pickle.loads(pickle.dumps(value))
        own[name] = np.asarray(_listed(value), own[name].dtype) if isinstance(own.get(name), np.ndarray) else value


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim <= 2 and value.dtype.kind == "i" and all(stride >= 0 for stride in value.strides)
    if isinstance(value, Tensor):
        return value.ndim <= 2 and value.dtype == torch.int64 and value.is_cpu
    return isinstance(value, int | float) or _is_nested_numbers(value)


def _is_nested_numbers(value: Any) -> bool:
    if type(value) not in (list, dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    kinds = set(map(type, items))
    return all(map(_is_nested_numbers, items)) if kinds == {list} else kinds <= {int, float, np.int64}
