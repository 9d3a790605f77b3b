"""Which dims of a batch become symbols, and whether a later batch fits a trace that has them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autopar.errors import SpecError
from autopar.layout import Shape
from autopar.layout.sizes import Sizes
from autopar.rank.reading import could_be_symbol
from autopar.trace.batch import Batch, ReadSite, Template
from autopar.trace.specs import matches

Dim = tuple[int, int]
"""The number of a tensor in the batch, and one of its dims."""

_MOST_FIXINGS = 2
"""A dim whose value so many traces have needed stays a plain number."""
_MOST_UNUSED = 8
"""After so many traces with symbols in a row that served no second size, each size gets a plain one."""
_MOST_DISAGREEMENTS = 2
"""One may only mean that a rank still has its first, plain plan for these sizes. After so many, all sizes are plain."""


@dataclass
class _History:
    """Of calls that differ only in their tensors' shapes."""

    shapes: list[list[Shape]] = field(default_factory=list)
    """Of those that were compiled."""
    read: dict[ReadSite, set[Any]] = field(default_factory=dict)
    """Up to two of the numbers that Python has read there."""
    fixings: Counter[Dim | ReadSite] = field(default_factory=Counter)
    unused: int = 0
    disagreed: list[list[Shape]] = field(default_factory=list)
    """The shapes for which another rank had another plan than this one's with symbols."""


class Varying:
    def __init__(self, declared: Mapping[str, Any] | None) -> None:
        """`declared` is the user's `varying`. Without one, a dim varies once it has changed."""
        self._declared = None if declared is None else _checked(declared)
        self._histories: dict[Hashable, _History] = defaultdict(_History)
        self._is_first = True
        self.padded_like: str | None = None
        """If the batch has this tensor, dim 1 is expected to change in it, and in all that start with its two sizes."""

    def template(self, family: Hashable, batch: Batch, fixed_rows: bool) -> Template | None:
        """The shapes to trace `batch` with, if any dim is to be a symbol. Dims that were always equal share one."""
        history, shapes = self._histories[family], _shapes(batch)
        if not self.allows_symbols(family, batch):
            return None
        history.shapes.append(shapes)
        alike: dict[tuple[int, ...], list[Dim]] = defaultdict(list)
        for index, dim in self._dims(history, batch) if history.unused < _MOST_UNUSED else ():
            if shapes[index][dim] > 1 and history.fixings[index, dim] < _MOST_FIXINGS and not (fixed_rows and dim == 0):
                alike[tuple(each[index][dim] for each in history.shapes)].append((index, dim))
        reads = self._reads(history)
        if not (alike or any(len(seen) > 1 and any(map(could_be_symbol, seen)) for seen in reads.values())):
            return None
        history.unused += 1
        sizes, names = Sizes(), batch.names()
        traced: list[list[Any]] = [list(shape) for shape in shapes]
        for seen, dims in alike.items():
            index, dim = dims[0]
            symbol = sizes.symbol(_name(names[index][0], dim, sizes.names), seen[-1])
            for index, dim in dims:
                traced[index][dim] = symbol
        return Template(sizes, [tuple(shape) for shape in traced], read_before=reads)

    def note_read(self, family: Hashable, numbers: Mapping[ReadSite, Any], constants: Mapping[ReadSite, Any]) -> None:
        """Of `constants` only the first value counts, since a symbol would not follow their changes."""
        read = self._histories[family].read
        firsts = [(site, number) for site, number in constants.items() if site not in read]
        for site, number in (*numbers.items(), *firsts):
            if type(number) is int or could_be_symbol(number):
                read[site] = {*sorted({*read.get(site, ()), number})[-2:]}

    def note_disagreement(self, family: Hashable, shapes: list[Shape]) -> None:
        self._histories[family].disagreed.append(shapes)

    def allows_symbols(self, family: Hashable, batch: Batch) -> bool:
        disagreed = self._histories[family].disagreed
        return not disagreed or (len(disagreed) < _MOST_DISAGREEMENTS and _shapes(batch) not in disagreed)

    @property
    def is_off(self) -> bool:
        return self._declared == {}

    def note_reuse(self, family: Hashable) -> None:
        self._histories[family].unused = 0

    def note_fixed(self, family: Hashable, template: Template, symbols: Collection[int], for_good: bool) -> None:
        """A trace or a pass has needed the values of these symbols."""
        places: list[tuple[int, Dim | ReadSite]] = [*template.dims(), *template.read_symbols.items()]
        for number, dim in places:
            if number in symbols:
                self._histories[family].fixings[dim] += _MOST_FIXINGS if for_good else 1

    def _reads(self, history: _History) -> dict[ReadSite, set[Any]]:
        if self.is_off or history.unused >= _MOST_UNUSED:
            return {}
        return {site: seen for site, seen in history.read.items() if history.fixings[site] < _MOST_FIXINGS}

    def _dims(self, history: _History, batch: Batch) -> list[Dim]:
        if self.is_off:
            return []
        first, latest = history.shapes[0], history.shapes[-1]
        dims = [(index, dim) for index, shape in enumerate(latest) for dim in range(len(shape))]
        changed = {(i, dim) for i, dim in dims if any(each[i][dim] != first[i][dim] for each in history.shapes)}
        return sorted(changed | (self._declared_dims(batch) if self._declared else self._padded_dims(batch)))

    def _padded_dims(self, batch: Batch) -> set[Dim]:
        shapes = _shapes(batch)
        starts = [shape[:2] for shape, names in zip(shapes, batch.names()) if self.padded_like in names]
        return {(index, 1) for index, shape in enumerate(shapes) if len(shape) > 1 and shape[:2] in starts}

    def _declared_dims(self, batch: Batch) -> set[Dim]:
        found, names = set(), batch.names()
        for pattern, dims in (self._declared or {}).items():
            indices = [index for index, aliases in enumerate(names) if any(matches(pattern, name) for name in aliases)]
            if not indices and self._is_first:
                known = ", ".join(f'"{aliases[0]}"' for aliases in names[:8])
                raise SpecError(f'varying names "{pattern}", which is no tensor of the batch', batch=known)
            for index in indices:
                rank = batch.tensors[index].ndim
                if wrong := [dim for dim in dims if not -rank <= dim < rank]:
                    raise SpecError(f'varying names dim {wrong[0]} of "{names[index][0]}", which has {rank} dims')
                found |= {(index, dim % rank) for dim in dims}
        self._is_first = False
        return found


def _shapes(batch: Batch) -> list[Shape]:
    return [tuple(tensor.shape) for tensor in batch.tensors]


def _checked(declared: Any) -> dict[str, Sequence[int]]:
    fix = 'a dim or a tuple of dims for each name, as in {"input_ids": 1}'
    if not isinstance(declared, Mapping):
        raise SpecError(f"varying is {declared!r}", fix=fix)
    found: dict[str, Any] = {
        name: dims if isinstance(dims, tuple | list) else (dims,) for name, dims in declared.items()
    }
    for name, dims in found.items():
        if not isinstance(name, str) or any(type(dim) is not int for dim in dims):
            raise SpecError(f"varying has {name!r}: {declared[name]!r}", fix=fix)
    return found


def _name(tensor: str, dim: int, taken: Collection[str]) -> str:
    """As "input_ids__1". No value in a rank's code has two underscores in a row."""
    word = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in tensor)
    name = f"{word}__{dim}"
    return name if word[:1].isalpha() and name not in taken else f"size{len(taken)}_{name}"
