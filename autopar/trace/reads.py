"""Gives a traced step the values that its Python reads, and notes in a prologue how to get them again."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from autopar import torch_private
from autopar.errors import TraceError
from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, op_name
from autopar.ir.records import KEY, Input, find, marked
from autopar.layout.sizes import Size, TooSpecific
from autopar.layout.substitution import differs_by_part, has_symbols
from autopar.rank.reading import numbers_in, plain_list
from autopar.trace.batch import Batch, Readable, ReadSite, Template
from autopar.trace.prologue import (
    Computing,
    Constant,
    Expected,
    Fetching,
    Prologue,
    Slot,
    Step,
    evaluate,
    outside_autograd,
)
from autopar.trace.python.probes import Probe
from autopar.trace.python.stored import DELIVERED

_MOST_NUMBERS = 32
"""A read of more, such as a long list, makes no symbols."""
_STATIC_FORMS = {
    torch.ops.aten.repeat_interleave: "pass output_size=, the sum of the repeats",
    torch.ops.aten.linalg_lstsq: "torch.linalg.pinv(a) @ b",
    torch.ops.aten.bincount: "pass a minlength that is above every id",
}
_STATIC_BRANCH = "torch.where(condition, a, b) for a branch; return the tensor to read its value"


class Reader:
    def __init__(self, graph: ShardedGraph, batch: Batch, template: Template | None) -> None:
        self._graph, self._batch, self._template = graph, batch, template
        self._sources: dict[fx.Node, Readable] = {}
        self._trained: dict[fx.Node, Tensor] = {}
        self._prologue = Prologue()
        self._slots: dict[fx.Node, Slot] = {}
        self._by_call: dict[tuple[object, str], Slot] = {}
        self._results: dict[Slot, Any] = {}
        self._seen: dict[Slot, list[Any]] = {}
        self._fixed: set[Slot] = set()
        """The steps that give the same in every call."""
        self._places: Counter[tuple[str, str]] = Counter()
        self._counts_rows = False
        """Whether a read depends on how many rows an unequal independent microbatch has."""
        self.lines: dict[fx.Node, str] = {}
        """The inputs that Python has read, and where it first did."""
        self.probes: list[Probe] = []
        """Of the caches among those, which count as constants."""

    def note_input(self, node: fx.Node, source: Readable, stand_in: Tensor) -> None:
        self._sources[node] = source
        if isinstance(source, Tensor):
            self._trained[node] = stand_in

    def obstacle(self, values: Any) -> str | None:
        """Why Python may not read these nodes."""
        nodes: list[fx.Node] = []
        fx.map_arg(values, nodes.append)
        for node in sorted(self._new_ancestors(nodes)):
            if node.op == "placeholder" and (node not in self._sources or self._is_trained(node)):
                described = find(node, Input)
                if described == KEY:
                    return "a random draw"
                return f'the trained weight "{described.name}"' if node in self._sources and described else "a gradient"
        return None

    def read(self, op: Any, values: Any, line: str) -> tuple[Slot, Any, list[Any]]:
        """The slot and result of a call on nodes, and its numbers, with a symbol for each that varies."""
        try:
            with torch_private.no_modes(), outside_autograd():
                slot = self._computed(op, *self._as_slots(values, line))
        except Exception as error:  # The step may catch it, and take a branch that no guard describes.
            self._prologue.failure = f"the read at {line} failed with {type(error).__name__}"
            raise
        if slot not in self._seen:
            self._seen[slot] = self._see(slot, (line, op_name(op)), op is plain_list)
        return slot, self._results[slot], self._seen[slot]

    def is_fixed(self, slot: Slot) -> bool:
        return slot in self._fixed

    def derive(self, node: fx.Node, slot: Slot, index: int | None) -> None:
        """Let a new placeholder be a result of a read, or one of several."""
        self._slots[node] = slot if index is None else self._computed(operator.getitem, (slot, index), {})
        self._prologue.derived.append(self._slots[node])

    def refuse_trained_state(self, next_values: Mapping[fx.Node, fx.Node]) -> None:
        """Such as a batch norm's running mean, which holds what the weights gave in earlier steps."""
        for node, line in self.lines.items():
            if isinstance(self._sources[node], Tensor) and (cause := self.obstacle(next_values.get(node))):
                raise TraceError(
                    "Python reads a tensor's value, but the step sets that tensor for the next step",
                    at=line,
                    why=f"what it stores there depends on {cause}",
                    fix=_STATIC_BRANCH,
                )

    def differs_between_parts(self, changed: Collection[fx.Node]) -> bool:
        """Whether each independent microbatch has to read for itself."""
        return self._counts_rows or any(marked(node).rows or node in changed for node in self.lines)

    def finish(self) -> tuple[Prologue, list[Tensor]]:
        """The prologue, without what only constants needed, and the inputs that it gives this call's graph."""
        prologue, results, self._results = self._prologue, self._results, {}
        needed = {*prologue.expected, *prologue.derived}
        for slot, step in reversed(prologue.steps.items()):
            if slot in needed and isinstance(step, Computing):
                needed.update(_slots_in((step.args, step.kwargs)))
        prologue.steps = {slot: step for slot, step in prologue.steps.items() if slot in needed}
        if prologue and self._template:
            self._add_guards(self._template)
        return prologue, [results[slot] for slot in prologue.derived]

    def _add_guards(self, template: Template) -> None:
        sizes, lines = template.sizes, {number: site.line for number, site in template.read_symbols.items()}
        for says, holds in sizes.guards.found.items():
            if isinstance(says, sympy.Basic) and (used := sorted(map(sizes.symbols.index, says.free_symbols))):
                words = f"the sizes of the batch no longer meet {sizes.in_words(says)}"
                if used[-1] in lines:
                    words = f"the value that Python reads at {lines[used[-1]]} no longer meets {sizes.in_words(says)}"
                self._prologue.guards.setdefault(used[-1] + 1, []).append((holds, words))

    def _is_trained(self, node: fx.Node) -> bool:
        with torch_private.no_torch_function():
            source = self._sources[node]
            return isinstance(source, Tensor) and (source.requires_grad or self._trained[node].requires_grad)

    def _new_ancestors(self, nodes: Sequence[fx.Node]) -> set[fx.Node]:
        found = ancestors(nodes, lambda node: () if node in self._slots else node.all_input_nodes)
        return {node for node in found if node not in self._slots}

    def _as_slots(self, values: Any, line: str) -> Any:
        nodes: list[fx.Node] = []
        fx.map_arg(values, nodes.append)
        for node in sorted(self._new_ancestors(nodes)):
            if node.op == "placeholder":
                self._slots[node] = self._fetched(node, line)
            elif node.op == "get_attr":
                constant = self._graph.constants[str(node.target)].cpu()
                self._slots[node] = self._added(Constant(constant), is_fixed=True)
            else:
                self._slots[node] = self._computed(node.target, *self._as_slots((node.args, node.kwargs), line))
        slots: dict[fx.Node, Any] = self._slots
        return fx.map_arg(values, slots.__getitem__)

    def _fetched(self, node: fx.Node, line: str) -> Slot:
        source = self._sources[node]
        if isinstance(source, Tensor) and not find(node, Input) and DELIVERED.get(source) == "cache":
            self.probes.append(Probe(torch_private.version, source, torch_private.version(source), "a cached tensor"))
            return self._added(Constant(source), is_fixed=True)
        self.lines[node], slot = line, self._added(Fetching(source), is_fixed=False)
        return (
            self._computed(torch.ops.aten.narrow.default, (slot, 0, 0, rows), {})
            if (rows := marked(node).rows)
            else slot
        )

    def _computed(self, op: Any, args: Any, kwargs: Any) -> Slot:
        """Equal calls are one step, so `x[labels != -100]` and `y[labels != -100]` have one size."""
        if (key := (op, repr((args, kwargs)))) not in self._by_call:
            is_fixed = self._fixed.issuperset(_slots_in((args, kwargs))) and not has_symbols((*args, *kwargs.values()))
            self._counts_rows |= differs_by_part((args, kwargs))
            self._by_call[key] = self._added(Computing(op, args, kwargs), is_fixed)
        return self._by_call[key]

    def _added(self, step: Step, is_fixed: bool) -> Slot:
        slot, sizes = Slot(len(self._prologue.steps)), self._graph.sizes
        self._results[slot] = evaluate(step, self._results, self._batch, sizes.examples if sizes else ())
        self._prologue.steps[slot] = step
        if is_fixed:
            self._fixed.add(slot)
        return slot

    def _see(self, slot: Slot, place: tuple[str, str], plain: bool) -> list[Any]:
        numbers, prologue = numbers_in(self._results[slot]), self._prologue
        self._places[place] += 1
        plain |= self._graph.strategy.inductor and any(isinstance(each, float) for each in numbers)  # It takes ints.
        count = 0 if plain or len(numbers) > _MOST_NUMBERS else len(numbers)
        sites = [ReadSite(*place, self._places[place], at) for at in range(count)]
        if slot in self._fixed:
            prologue.constants.update(zip(sites, numbers))
            return numbers
        prologue.numbers.update(zip(sites, numbers))
        if sites and self._template:
            numbers = list(map(self._template.size_of_read, sites, numbers))
        prologue.expected[slot] = Expected(place[0], numbers, sites)
        return numbers


def refusal(op: Any, gives_shape: bool, cause: str | None, experts: str | None = None) -> TraceError:
    why = {"why": f"they depend on {cause}; only what follows from the batch and buffers may be read"} if cause else {}
    other = {"or": experts} if experts else {}
    if gives_shape:
        keep_shape = "keep the shape and mask instead: (x * mask).sum() / mask.sum() for x[mask].mean()"
        return TraceError(
            f"the shape of {op.overloadpacket.__name__}'s result depends on a tensor's values",
            **why,
            fix=_STATIC_FORMS.get(op.overloadpacket, keep_shape),
            **other,
        )
    problem = "Python reads a tensor's values, as in `if x.sum() > 0` or `x.item()`, that are not known before the step"
    return TraceError(problem, **why, fix=_STATIC_BRANCH, **other)


def check_symbols(prologue: Prologue, template: Template | None) -> None:
    """A step may be traced twice with one template, and read other things the second time."""
    if template and template.read_symbols:
        given = [each.expr for read in prologue.expected.values() for each in read.numbers if isinstance(each, Size)]
        if given != template.sizes.symbols[-len(template.read_symbols) :]:
            raise TooSpecific("the step reads other values when it is traced again")


def _slots_in(tree: Any) -> list[Slot]:
    found: list[Slot] = []
    fx.node.map_aggregate(tree, lambda item: found.append(item) if isinstance(item, Slot) else None)
    return found
