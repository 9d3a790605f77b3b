"""What a stream and its collator keep from one epoch to the next, and when a stream's own state can be trusted."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from autopar.runtime.data import own_state

_SCALARS, _LONGEST_LIST = {bool, int, float, str}, 2**16
_EXACT_IN_DATASETS = {
    *("ExamplesIterable", "ArrowExamplesIterable", "RebatchedArrowExamplesIterable", "FormattedExamplesIterable"),
    *("SelectColumnsIterable", "SkipExamplesIterable", "TakeExamplesIterable"),
}
"""The state of any other step leaves something out: a shuffle buffer, or what a mapped function remembers."""


class StreamMemory:
    """Generators, counters and shuffled lists. An attribute that was none at first may be a handle or a cache's key."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._dataset, self._collate = dataset, collate
        self._holders = set(objects := self._objects())
        self._at_first = {"states": own_state.states_of(objects), "numbers": _numbers(objects)}

    def _objects(self) -> dict[str, Any]:
        return own_state.loading_objects(self._dataset, self._collate)

    def now(self) -> dict[str, Any]:
        objects = self._objects()
        states = own_state.states_of(objects).items()
        return {
            "states": {path: each for path, each in states if path.rpartition(".")[0] in self._holders},
            "numbers": {key: each for key, each in _numbers(objects).items() if key in self._at_first["numbers"]},
        }

    def changes(self) -> dict[str, Any]:
        """Only these are saved: the rest are settings, which the resumed script gives."""
        return {
            kind: {key: each for key, each in values.items() if not _equal(each, self._at_first[kind].get(key))}
            for kind, values in self.now().items()
        }

    def go_back_to(self, changes: Mapping[str, Any]) -> None:
        """Also undoes the changes that came later."""
        undone = {
            kind: {key: self._at_first[kind][key] for key in values if key in self._at_first[kind]}
            for kind, values in self.changes().items()
        }
        self.restore({kind: values | changes[kind] for kind, values in undone.items()})

    def restore(self, saved: Mapping[str, Any]) -> None:
        own_state.restore(self._objects(), saved["states"], saved["numbers"])


def _equal(first: Any, second: Any) -> bool:
    return own_state.as_bytes(first) == own_state.as_bytes(second)


def _numbers(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{path}.{name}": copy.copy(value)
        for path, holder in objects.items()
        for name, value in getattr(holder, "__dict__", {}).items()
        if type(value) in (bool, int, float)
        or (type(value) is list and len(value) <= _LONGEST_LIST and _SCALARS.issuperset(map(type, value)))
    }


def has_exact_state(dataset: Any) -> bool:
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return False
    steps = (step for each in _of_datasets(dataset) for step in _steps(getattr(each, "_ex_iterable", None)))
    return all(type(step).__name__ in _EXACT_IN_DATASETS for step in steps)


def forget_loaded_state(dataset: Any) -> None:
    """`datasets` would start from it again in each later epoch that has no `set_epoch`."""
    for each in _of_datasets(dataset):
        each.load_state_dict(None)


def _of_datasets(dataset: Any) -> list[Any]:
    """Hugging Face's streams, also within one of the user's."""
    return [
        each
        for each in own_state.reachable({"": dataset}).values()
        if any(
            (kind.__module__, kind.__name__) == ("datasets.iterable_dataset", "IterableDataset")
            for kind in type(each).__mro__
        )
    ]


def _steps(step: Any) -> Iterator[Any]:
    yield step
    if hasattr(step, "ex_iterable"):
        yield from _steps(step.ex_iterable)
