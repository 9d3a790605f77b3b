"""What an exported `prologue` works with. It repeats what the step's Python read, on whole tensors on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..errors import SpecError
from ..reading import could_be_symbol, is_same_number, numbers_in
from .batch import BatchForm

_FIX = "export again, after a step on such a batch; or use torch.where for a branch, and mask instead of selecting"


class ReadChecker:
    def __init__(self, form: BatchForm, whole: Callable[[str, str], Tensor]) -> None:
        self._form, self.sizes = form, form.sizes
        self.whole = whole
        """Gives an input by its role and name."""

    def expect(self, result: Any, line: str, traced: Sequence[Any]) -> list[Any]:
        """Check that Python would read at `line` what it did. Returns the numbers at the symbols, which are None."""
        numbers, known = numbers_in(result), len(self.sizes)
        if len(numbers) != len(traced):
            raise _other_read(line, f"{len(traced)} values", f"{len(numbers)}")
        for old, new in zip(traced, numbers):
            if old is not None:
                if not is_same_number(old, new):
                    raise _other_read(line, repr(old), repr(new))
                continue
            if not could_be_symbol(new):
                raise _other_read(line, "more than 1" if type(new) is int else "a finite number but 0", repr(new))
            self.sizes.append(new)
            if broken := self._form.broken_guard():
                raise _other_read(line, f"a number with which {broken}", repr(new))
        return self.sizes[known:]


def _other_read(line: str, old: str, new: str) -> SpecError:
    return SpecError(f"the exported code holds only if Python reads {old}, but it reads {new}", at=line, fix=_FIX)
