"""One call's arguments, under the names that `loss` gives them."""

from __future__ import annotations

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from autopar import torch_private
from autopar.errors import SpecError, TraceError
from autopar.ir.types import dense_strides
from autopar.layout import Shape
from autopar.layout.sizes import Size, Sizes, TooSpecific, Values
from autopar.layout.substitution import Substitution
from autopar.rank.containers import dotted
from autopar.rank.reading import could_be_symbol
from autopar.tree import Tree

MemoryUse = Literal["strides", "order"]
"""What a step depends on: where each element of the batch is, or only the order of its dims in memory."""
Readable = int | Tensor
"""The number of a tensor in the batch, or one of the user's other tensors."""


class ReadSite(NamedTuple):
    """One number that a step's Python reads from a tensor."""

    line: str
    op: str
    repeat: int
    """Which of that line's reads it is."""
    position: int


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # A builtin.
        return inspect.signature(lambda *args, **kwargs: None)


class Batch:
    """Passing an argument by position or by keyword makes no difference here."""

    def __init__(self, signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self._bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise SpecError(f"the batch does not fit the function: {error}", takes=signature) from None
        self._keywords = set(kwargs)
        self.tree = Tree(self._bound.arguments)
        self.tensors = self.tree.tensors
        self.values: Sequence[Any] = self.tensors
        """What a run reads for each of `tensors`, which a trace needs only for their types."""
        self.rows = _rows(self.tensors)
        """The length of the first tensor that has one."""
        self.firsts = _firsts(self.tensors)
        """For each tensor: where it is first passed. The function gets one object for all those places."""
        self.of_all: Batch | None = None
        """If this is one replica's part: the batch that the user passed."""
        self.replica: int | None = None
        self._dealt: Sequence[range | None] = ()
        self.fetch: Callable[[Batch, Readable, int | None], Tensor] = as_given
        """Gives an input's whole value, or that of a replica. A program knows where those are."""
        self.gathered: dict[int, Tensor] = {}
        """By the id of one of `values`: all ranks' parts of it, once Python has read it."""
        self.derived: Sequence[Tensor] = ()
        """The further inputs that the prologue of its trace has computed."""
        self.awaits_backward = False
        """Whether the results go to the user's autograd, which may bring a gradient for any of them."""

    def whole(self, source: Readable) -> Tensor:
        value = self.fetch(self.of_all or self, source, self.replica)
        rows = self._dealt[source] if self._dealt and isinstance(source, int) else None
        return value if rows is None else value[rows.start : rows.stop]

    def replace(self, tensors: list[Tensor], values: Sequence[Any]) -> None:
        self._bound.arguments = self.tree.rebuild(tensors)
        self.tree = Tree(self._bound.arguments)
        self.tensors, self.values, self.rows = self.tree.tensors, values, _rows(tensors)
        self.firsts = self.of_all.firsts if self.of_all else _firsts(values)

    def for_replica(self, replica: int, rows: Sequence[range | None]) -> Batch:
        """These rows of each tensor, or for None all of it."""
        part = copy.copy(self)
        part._bound, part.of_all = inspect.BoundArguments(self._bound.signature, self._bound.arguments), self
        part.replica, part._dealt = replica, rows
        tensors = [t if each is None else t[each.start : each.stop] for t, each in zip(self.tensors, rows)]
        part.replace(tensors, tensors)
        return part

    def memory_orders(self, use: MemoryUse | None) -> list[tuple[object, ...]]:
        if use is None:
            return []
        if use == "order":
            orders = [sorted(enumerate(x.stride()), key=lambda each: -each[1]) for x in self.tensors]
            return [tuple(dim for dim, _ in order) for order in orders]
        return [(tensor.stride(), tensor.storage_offset() > 0) for tensor in self.tensors]

    def is_fresh(self) -> bool:
        """Whether its tensors lie in memory as new ones do, so that their strides follow from their shapes."""
        dense = [(dense_strides(x.shape), False) for x in self.tensors]
        return self.memory_orders("strides") == dense

    def names(self) -> list[tuple[str, ...]]:
        """For each tensor, the names that it answers to. One from `**batch` is "ids", and also "batch.ids"."""
        parameters = self._bound.signature.parameters
        names: list[tuple[str, ...]] = [
            (dotted(path[1:]), dotted(path))
            if parameters[path[0]].kind is inspect.Parameter.VAR_KEYWORD
            else (dotted(path),)
            for path in self.tree.paths
        ]
        first_names = [aliases[0] for aliases in names]
        if len(set(first_names)) < len(names):
            shared = Counter(first_names).most_common(1)[0][0]
            raise SpecError(f'two tensors of the batch are called "{shared}"', fix="another key for one of them")
        return names

    def call(self, function: Callable[..., Any], tensors: list[Tensor]) -> Any:
        """Call `function` as the user did, with other tensors."""
        bound = inspect.BoundArguments(self._bound.signature, self.tree.rebuild([tensors[i] for i in self.firsts]))
        # A decorator may look for an argument among the keywords, so those that came as keywords stay so.
        named = {
            name: bound.arguments.pop(name)
            for name, parameter in self._bound.signature.parameters.items()
            if name in self._keywords and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        }
        return function(*bound.args, **named, **bound.kwargs)

    def has_rows(self, tensor: Tensor) -> bool:
        return tensor.ndim > 0 and len(tensor) == self.rows


def as_given(batch: Batch, source: Readable, replica: int | None) -> Tensor:
    return with_values(batch.values[source] if isinstance(source, int) else source)


def with_values(tensor: Tensor) -> Tensor:
    if tensor.is_meta or isinstance(tensor, torch_private.FakeTensor):
        raise TraceError(
            "Python reads a tensor's value, but that follows from a tensor on the meta device, which has none",
            fix="compile with a real batch, and real buffers or a startup",
        )
    return tensor.detach()


def strides_like(tensor: Tensor, shape: Shape) -> Sequence[int]:
    """The tensor's own or, where its shape has symbols, dense ones in the same order."""
    if not any(isinstance(size, Size) for size in shape):
        return tensor.stride()
    order = sorted(range(len(shape)), key=lambda dim: -tensor.stride()[dim])
    in_order = dense_strides([shape[dim] for dim in order])
    return [in_order[order.index(dim)] for dim in range(len(shape))]


def _firsts(values: Sequence[object]) -> tuple[int, ...]:
    seen: dict[int, int] = {}
    return tuple(seen.setdefault(id(value), index) for index, value in enumerate(values))


def _rows(tensors: Sequence[Tensor]) -> int:
    return next((tensor.shape[0] for tensor in tensors if tensor.ndim), 0)


@dataclass
class Template:
    """The shapes of a batch's tensors, with symbols for the dims that vary."""

    sizes: Sizes
    shapes: list[Shape]
    is_spent: bool = False
    """Whether new sizes are better off with another trace, in which fewer dims vary."""
    read_before: Mapping[ReadSite, set[Any]] = field(default_factory=dict)
    """Some of the numbers that earlier calls had where a symbol may stand."""
    read_symbols: dict[int, ReadSite] = field(default_factory=dict)
    """By their numbers, which follow those of the dims."""

    @property
    def dim_names(self) -> list[str]:
        """Of the symbols that stand for dims of the batch."""
        return [name for number, name in enumerate(self.sizes.names) if number not in self.read_symbols]

    def anew(self) -> Template:
        """With symbols of its own, of which nothing is assumed."""
        sizes = Sizes()
        symbols: Any = tuple(map(sizes.symbol, self.dim_names, self.sizes.examples))
        return Template(sizes, Substitution.at(symbols)(self.shapes), read_before=self.read_before)

    def size_of_read(self, site: ReadSite, number: Any) -> Any:
        """A symbol for a number that has changed, if one can stand for it. Otherwise the number."""
        if not (could_be_symbol(number) and self.read_before.get(site, set()) - {number}):
            return number
        for at in (at for at, each in self.read_symbols.items() if each == site):
            if self.sizes.examples[at] != number:
                raise TooSpecific("the step reads other values when it is traced again")
            return self.sizes.of(self.sizes.symbols[at])
        self.read_symbols[at := len(self.sizes.symbols)] = site
        return self.sizes.symbol(f"read{at}__value", number)

    def dims(self) -> Iterator[tuple[int, tuple[int, int]]]:
        """The number of a symbol, and the tensor and dim that it stands for."""
        for index, shape in enumerate(self.shapes):
            for dim, size in enumerate(shape):
                if isinstance(size, Size):
                    yield self.sizes.symbols.index(size.expr), (index, dim)

    def values_of(self, batch: Batch) -> Values | None:
        """None if a fixed dim differs, or two dims of one symbol do."""
        found = {number: batch.tensors[index].shape[dim] for number, (index, dim) in self.dims()}
        values = tuple(found[number] for number in range(len(found)))
        shapes = Substitution.at(values)(self.shapes)
        return values if shapes == [tuple(tensor.shape) for tensor in batch.tensors] else None
