"""Writes a rank's graph as Python that a person can read. The same text is what runs."""

from __future__ import annotations

import keyword
import math
import operator
import re
import textwrap
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from autopar import torch_private
from autopar.ir.emitted import Collective, emitted
from autopar.ir.kernels import KERNELS, VENDOR_KERNELS
from autopar.ir.records import Origin, find, type_of, val_of
from autopar.ir.traits import CALLS_WITH_EFFECTS, in_place_twin
from autopar.layout import Owners
from autopar.layout.sizes import Size
from autopar.layout.substitution import has_symbols
from autopar.rank import averaging, collectives, kernels, loop, routing
from autopar.rank.kernels import experts, onednn_mm
from autopar.rank.recipe import Recipe
from autopar.rank.ring import RINGS
from autopar.rank.shards import take

aten = torch.ops.aten

_OPERATORS = {aten.add.Tensor: "+", aten.sub.Tensor: "-", aten.mul.Tensor: "*", aten.div.Tensor: "/"}
_OPERATORS |= {aten.mul.Scalar: "*", aten.div.Scalar: "/", aten.mm.default: "@"}
_VIEWS = [aten.t.default, aten.transpose.int, aten.permute.default, aten.reshape.default, aten.expand.default]
_METHODS = {
    *_VIEWS,
    *(packet.default for packet in (aten.clone, aten.contiguous, aten.copy_, aten.neg, aten.exp, aten.log)),
    *(packet.default for packet in (aten.tanh, aten.rsqrt, aten.sin, aten.cos, aten.sum, aten.amax, aten.relu)),
    *(packet.Scalar for packet in (aten.eq, aten.ne, aten.lt, aten.gt, aten.le, aten.ge, aten.masked_fill)),
    aten.sum.dim_IntList,
    aten.mean.dim,
    aten.pow.Tensor_Scalar,
    aten.select.int,
}
_FUNCTIONS = {
    *(packet.default for packet in (aten.addmm, aten.bmm, aten.cat, aten.full, aten.arange, aten.embedding)),
    *(packet.out for packet in (aten.mm, aten.bmm, aten.add, aten.mul)),
    aten.sum.IntList_out,
    aten.native_layer_norm.default,
    aten.where.self,
}
INLINED = {*_VIEWS, aten.slice.Tensor, aten.contiguous.default}
_KERNELS = KERNELS | VENDOR_KERNELS
HELPERS = [
    *(Recipe, collectives.finish, routing.rows_of, experts.Sorting, experts.sort_rows, experts.unsort_rows),
    *(experts.grouped_mm, experts.grouped_outer, experts.grouped_rows, experts.grouped_sum),
    *(collectives.sum_of_squares, collectives.slot, take, Owners, kernels.on_copies, kernels.seeded, onednn_mm),
    *(loop.bundle, loop.new_totals, loop.carried, averaging.round_at, *CALLS_WITH_EFFECTS, *_KERNELS.values()),
]
_SCOPE = {"torch": torch, "aten": aten, "inf": math.inf, "nan": math.nan, "math": math} | {
    each.__name__: each for each in HELPERS
}
_WIDTH = 116
_UP_TO_COMMA = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,'"])*(?:, ?|$)""")
RESERVED = {*_SCOPE, *keyword.kwlist, "self", "comm", "optimizer", "forward", "complex", "totals", "microbatch"}
"""Names that a value must not take."""


def python_source(graph: fx.Graph, yielding: bool = False) -> tuple[str, dict[str, Any]]:
    """The source of `forward`, and the globals that it needs."""
    return _SourceWriter(graph, yielding).source(), dict(_SCOPE)


def value_text(value: Any) -> str:
    """An op's argument that is no node."""
    return _SourceWriter(fx.Graph(), yielding=False)._text(value)


def op_text(op: Any) -> str:
    return value_text(_KERNELS.get(op, op))


class _SourceWriter:
    def __init__(self, graph: fx.Graph, yielding: bool) -> None:
        self._graph, self._yielding = graph, yielding
        self._cuts: dict[Owners, str] = {}
        self._symbols: dict[int, str] = {}
        self._last_read: dict[fx.Node, int] = {}
        self._statement = 0

    def source(self) -> str:
        statements = [node for node in self._graph.nodes if self._is_statement(node)]
        texts = []
        for self._statement, node in enumerate(statements):
            texts.append(self._write(node))
        freed = defaultdict(list)
        for value, index in self._last_read.items():
            freed[index].append(value.name)
        lines, heading = [], None
        for index, (node, text) in enumerate(zip(statements, texts)):
            origin = find(node, Origin)
            if origin and heading != (origin.phase, origin.module, origin.again):
                heading = (origin.phase, origin.module, origin.again)
                phase = "recompute" if origin.again else origin.phase
                lines += ["", _comment(f"{phase}: {origin.module or 'the step'}  {origin.source}")]
            if record := find(node, Collective):
                lines.append(_comment(record.reason))
            if node.op == "call_module":
                lines += ["", _comment(emitted(node).title)]
                heading = None
            lines += _fitted(text, [] if node.op == "output" else freed[index])
        if self._yielding:
            lines.append("yield  # Never reached: it makes a step with no wait a generator too.")
        inputs = ", ".join(["self", *(node.name for node in self._graph.find_nodes(op="placeholder"))])
        head = textwrap.fill(f"def forward({inputs}):", _WIDTH, subsequent_indent=" " * 8, break_long_words=False)
        cuts = [f"{name} = {owners!r}" for owners, name in self._cuts.items() if not has_symbols(owners)]
        varying = [
            f"{name} = Owners.of({self._text(owners.runs)}, {self._text(owners.repeat)})"
            for owners, name in self._cuts.items()
            if has_symbols(owners)
        ]
        lines[:0] = [*(f"{name} = self.sizes[{at}]" for at, name in sorted(self._symbols.items())), *varying]
        return "\n".join([*cuts, "", head, textwrap.indent("\n".join(lines).lstrip("\n"), " " * 4), ""])

    def _is_statement(self, node: fx.Node) -> bool:
        if node.op in ("placeholder", "get_attr"):
            return False
        return not (self._is_unpacked(node) or (node.target in INLINED and len(node.users) == 1))

    def _is_unpacked(self, node: fx.Node) -> bool:
        return node.target is operator.getitem

    def _write(self, node: fx.Node) -> str:
        if node.op == "output":
            return f"return {self._text(node.args[0])}"
        call = self._call(node)
        if not node.users:
            return call
        if not isinstance(val_of(node), list):
            return f"{node.name} = {call}"
        names = {user.args[1]: user.name for user in node.users}
        unpacked = [names.get(index, "_") for index in range(len(val_of(node)))]
        targets = ", ".join(unpacked)
        return f"{targets} = {call}" if len(unpacked) > 1 and len(targets) < _WIDTH / 2 else f"[{targets}] = {call}"

    def _call(self, node: fx.Node) -> str:
        op: Any = node.target
        args = [self._text(arg) for arg in node.args]
        named = [f"{key}={self._text(value)}" for key, value in node.kwargs.items()]
        on_tensor = bool(args) and isinstance(node.args[0], fx.Node)
        if node.op == "call_module":
            return f"{'yield from ' if self._yielding else ''}self.{op}({', '.join(args)})"
        if node.op == "call_method":
            return f"{args[0]}.{op}({', '.join(args[1:])})"
        if op is loop.bundle and on_tensor:
            return args[0]
        if op is collectives.wait and self._yielding:
            return f"yield {args[0]}"
        if op is collectives.pause and self._yielding:
            return f"yield pause({', '.join(args)})"
        if op in RINGS:
            task = f"{op.__name__}({', '.join(args + named)})"
            return f"yield from {task}" if self._yielding else f"finish({task})"
        if emitted(node).onednn:
            return f"onednn_mm({', '.join(args[-2:] + args[:-2] + named)})"
        if emitted(node).in_place:
            if op in _OPERATORS or op in _METHODS:
                return f"{args[0]}.{op.overloadpacket.__name__}_({', '.join(args[1:] + named)})"
            return f"{in_place_twin(op)}({', '.join(args + named)})"
        if op in _OPERATORS and on_tensor and not named:
            return f" {_OPERATORS[op]} ".join(args)
        if op is aten.slice.Tensor:
            return args[0] + self._subscript(node)
        if op is aten._to_copy.default and set(node.kwargs) - {"device"} == {"dtype"}:
            return f"{args[0]}.to({node.kwargs['dtype']})"
        if op in _METHODS and on_tensor:
            spread = args[1][1:-1] if op in _VIEWS and len(args) == 2 and node.args[1] else None
            return f"{args[0]}.{op.overloadpacket.__name__}({spread or ', '.join(args[1:] + named)})"
        if op in _FUNCTIONS:
            return f"torch.{op.overloadpacket.__name__}({', '.join(args + named)})"
        return f"{self._text(_KERNELS.get(op, op))}({', '.join(args + named)})"

    def _text(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self._value(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self._text, value))}{',' * (len(value) == 1)})"
        if isinstance(value, dict):
            return "".join(["{", *(f"\n    {key!r}: {self._text(item)}," for key, item in value.items()), "\n}"])
        if isinstance(value, Size):
            self._symbols |= {number: value.sizes.names[number] for number in value.symbols}
            return repr(value)
        if isinstance(value, Owners):
            return self._cuts.setdefault(value, f"CUT__{len(self._cuts)}")
        if isinstance(value, torch_private.OpOverload):
            return str(value) if value.namespace == "aten" else f"torch.ops.{value}"
        if isinstance(value, torch.device):
            return repr(str(value))
        if isinstance(value, complex):
            return f"complex({value.real!r}, {value.imag!r})"
        if callable(value):
            return value.__name__
        assert isinstance(value, int | float | str | torch.dtype | torch.memory_format | torch.layout | None), value
        return repr(value)

    def _subscript(self, node: fx.Node) -> str:
        _, dim, start, stop, step = torch_private.flat_arguments(node.target, node.args, {})
        is_open = stop is None or (isinstance(stop, int) and stop >= 2**62)
        bounds = ["" if start in (None, 0) else self._text(start), "" if is_open else self._text(stop)]
        bounds += [] if step == 1 else [self._text(step)]
        return f"[{':, ' * (dim % type_of(node).ndim)}{':'.join(bounds)}]"

    def _value(self, node: fx.Node) -> str:
        if node.op == "get_attr":
            return f"self.{node.target}"
        if node.op == "call_function" and not self._is_statement(node) and not self._is_unpacked(node):
            return self._call(node)
        if node.op != "placeholder":
            self._last_read[node] = self._statement
        return node.name


def _fitted(statement: str, freed: list[str]) -> list[str]:
    """A statement and the values that it is the last to read, in lines that fit."""
    deletion = f"del {', '.join(freed)}"
    if not freed or len(statement) + len(deletion) + 3 <= _WIDTH:
        return _wrapped(f"{statement};  {deletion}" if freed else statement)
    return _wrapped(statement) + [
        f"del {names.rstrip(',')}" for names in textwrap.wrap(deletion[4:], _WIDTH - 4, break_long_words=False)
    ]


def _wrapped(statement: str) -> list[str]:
    """Break a long statement after commas, but never inside a string. Only a short list of targets has no brackets."""
    if len(statement) <= _WIDTH or "\n" in statement:
        return [statement]
    lines = [""]
    for piece in _UP_TO_COMMA.findall(statement):
        is_inside = len(lines) > 1 or "(" in lines[0] or "[" in lines[0]
        if is_inside and piece and len(lines[-1]) + len(piece.rstrip()) > _WIDTH:
            lines[-1:] = [lines[-1].rstrip(), " " * 4]
        lines[-1] += piece
    return lines


def _comment(text: str) -> str:
    """Users' names are only ever text: nothing in them can end the line."""
    return "# " + "".join(letter if letter.isprintable() else "?" for letter in text).rstrip()
