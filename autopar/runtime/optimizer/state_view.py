"""`optimizer.state` while the ranks hold it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autopar.runtime.optimizer.sharded import ShardedOptimizer


class TakenState(MutableMapping[Any, Any]):
    """An entry is the one that the next step uses, so it can be changed. One that is in parts is an error."""

    def __init__(self, sharded: ShardedOptimizer) -> None:
        self._sharded = sharded

    def __getitem__(self, key: Any) -> Any:
        table, own_key = self._sharded.entry(key)
        return table.setdefault(own_key, {})

    def __setitem__(self, key: Any, value: Any) -> None:
        table, own_key = self._sharded.entry(key)
        table[own_key] = value

    def __delitem__(self, key: Any) -> None:
        table, own_key = self._sharded.entry(key)
        del table[own_key]

    def __contains__(self, key: Any) -> bool:
        table, own_key = self._sharded.entry(key)
        return own_key in table

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401  # Indexing would add the key.

    def pop(self, key: Any, *default: Any) -> Any:
        table, own_key = self._sharded.entry(key)
        return table.pop(own_key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        table, own_key = self._sharded.entry(key)
        return table.setdefault(own_key, default)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sharded.state_keys())

    def __len__(self) -> int:
        return len(self._sharded.state_keys())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())
