"""Guards the Python attributes of a batch's tensors, and its containers', such as a `BatchEncoding`'s `_encodings`.

Many are new in each batch and never read. So they are no part of its signature, and count only once a trace reads them.
"""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from autopar import torch_private
from autopar.rank.containers import dotted
from autopar.trace.python.authors import Author, origin_of_file
from autopar.tree import Tree


class HiddenReads:
    """What one trace has read of `Tree.hidden`."""

    def __init__(self, batch: Tree) -> None:
        self._trees = {path: Tree(value) for path, (_, value) in batch.hidden.items()}
        self._kinds = {kind for kind, _ in batch.hidden.values()}
        self._attributes = [Tree(dict(vars(tensor))) for tensor in batch.tensors]
        self._asked: list[str] | None = []
        """The names that the step has asked tensors for; None for any."""
        self._present: list[tuple[Any, ...]] = []

    @property
    def objects(self) -> list[object]:
        return [each for tree in (*self._trees.values(), *self._attributes) for each in tree.objects]

    @property
    def read(self) -> list[str]:
        return [dotted(path) for path in (*self._trees, *self._present)]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps the trace. Afterwards only what it has read is kept."""
        names: set[str] = set()
        with contextlib.ExitStack() as stack:
            for kind in self._kinds:
                try:
                    stack.enter_context(torch_private.patched(kind, "__getattribute__", _noting(kind, names)))
                except TypeError:  # A built-in class cannot be watched.
                    names.update(path[-1] for path in self._trees)
            yield
        self._trees = {path: tree for path, tree in self._trees.items() if {path[-1], "__dict__"} & names}

    def keep_attributes(self, batch: Tree, asked: Collection[object]) -> None:
        names = sorted(name for name in asked if isinstance(name, str))
        self._asked = names if len(names) == len(asked) and "__dict__" not in names else None
        self._attributes = [Tree(self._asked_of(tensor)) for tensor in batch.tensors]
        self._present = [(*path, name) for path, x in zip(batch.paths, batch.tensors) for name in self._asked_of(x)]

    def _asked_of(self, tensor: Tensor) -> dict[str, Any]:
        return {name: each for name, each in vars(tensor).items() if self._asked is None or name in self._asked}

    def changed(self, batch: Tree) -> str | None:
        """Expects a batch with the signature of the traced one."""
        for path, tree in self._trees.items():
            if Tree(batch.hidden[path][1]).signature != tree.signature:
                return f"the argument {dotted(path)} changed"
        for path, tensor, old in zip(batch.paths, batch.tensors, self._attributes):
            if vars(tensor) or len(old.signature) > 1:
                new = Tree(self._asked_of(tensor))
                if new.signature != old.signature or any(map(operator.is_not, new.tensors, old.tensors)):
                    return f"an attribute of the argument {dotted(path)} changed"
        return None


def _noting(kind: Any, names: set[str]) -> Any:
    original = kind.__getattribute__

    def get(container: object, name: str) -> Any:
        if name != "__dict__" or origin_of_file(sys._getframe(1).f_code.co_filename) is not Author.CORE:
            names.add(name)  # Copying a container is no read, but the user's `vars(batch)` is.
        return original(container, name)

    return get
