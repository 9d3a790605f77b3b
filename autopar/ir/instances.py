"""From a graph whose sizes are symbols to the graph of one call."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from autopar.ir.graph import ShardedGraph
from autopar.ir.nodes import ancestors, copy_of, result_types, shape_of
from autopar.ir.records import has_val, map_records, placed, val_of
from autopar.layout.sizes import Size, Sizes, Values, example
from autopar.layout.substitution import Substitution, differs_by_part, sizes_in
from autopar.torch_private.symbolic import floor_div


def substitute(graph: ShardedGraph, substitution: Substitution) -> None:
    for nodes in filter(None, [graph.fx, graph.shorter]):
        _substitute_nodes(nodes, substitution)
    graph.input_layouts = substitution(graph.input_layouts)


def _substitute_nodes(graph: fx.Graph, substitution: Substitution) -> None:
    for node in graph.nodes:
        if (args := substitution(node.args)) is not node.args:
            node.args = args
        if node.kwargs:
            node.kwargs = substitution(node.kwargs)
        map_records(node, substitution)


def has_part_symbol(graph: ShardedGraph) -> bool:
    return graph.sizes is not None and graph.sizes.part is not None and graph.shorter is None


def depends_on_rows(graph: ShardedGraph, node: fx.Node) -> bool:
    """Whether unequal independent microbatches need different code for it, as for `arange(x.shape[0])`."""
    return has_part_symbol(graph) and differs_by_part((node.args, node.kwargs, val_of(node), placed(node)))


def write_out_parts(graph: ShardedGraph) -> None:
    """Give the graph the rows of the longer independent microbatches, and its `shorter` those of the others."""
    shorter = copy_of(graph.fx)
    _substitute_nodes(shorter, Substitution.in_part(graph.part_rows[-1]))
    substitute(graph, Substitution.in_part(graph.part_rows[0]))
    graph.shorter = shorter


def instance(graph: ShardedGraph, values: Values) -> ShardedGraph:
    """A copy with one call's sizes, at any point between the passes."""
    made = dataclasses.replace(graph.copy(), sizes=None)
    if has_part_symbol(graph):
        write_out_parts(made)
    substitute(made, Substitution.at(values))
    return made


def assume_whole_quotients(graph: ShardedGraph, sizes: Sizes) -> None:
    """A reshape of `n` to `[n // 4, 4]` holds only for multiples of 4, so `n` becomes `4 * (n // 4)` everywhere.

    One of `m` to `[n, m // n]`, as of passages by their queries, holds for as many to each as the example has.
    """
    divisors: dict[sympy.Symbol, int] = {}
    multiples: dict[sympy.Symbol, Any] = {}
    for node in graph.fx.find_nodes(op="call_function", target=torch.ops.aten.reshape.default):
        if math.prod(after := shape_of(node)) != math.prod(shape_of(node.all_input_nodes[0])):
            for size in sizes_in(after):
                for quotient in size.expr.atoms(floor_div):
                    whole, parts = quotient.args
                    if whole.is_Symbol and parts.is_Integer and sizes.of(whole).example % int(parts) == 0:
                        divisors[whole] = math.lcm(divisors.get(whole, 1), int(parts))
                    elif whole.is_Symbol and parts.is_Symbol and example(sizes.of(whole) % sizes.of(parts)) == 0:
                        multiples[whole] = example(sizes.of(quotient)) * parts
    multiples |= {symbol: parts * floor_div(symbol, parts) for symbol, parts in divisors.items()}
    for symbol in sorted(multiples, key=sizes.symbols.index):
        sizes.assume(sympy.Eq(symbol, multiples[symbol]))
    _replace(graph, sizes, multiples)


def assume_equal_parts(graph: ShardedGraph, sizes: Sizes) -> None:
    """The halves of `n` rows have `(n + 1) // 2` and `n // 2`. If the step pairs them, `n` is `2 * (n // 2)`.

    It does where torch needs them equal, or a `cat` joins them again. A symbol that must equal such a part, as
    the rows of another tensor, becomes that part.
    """
    equations = [says for says in sizes.guards.found if isinstance(says, sympy.Eq) and says.has(floor_div)]
    dims = _varying_dims(graph) if equations else {}
    pairs = [tuple(map(sizes.of, says.args)) for says in equations if all(sizes.of(side) in dims for side in says.args)]
    for node in graph.calls(torch.ops.aten.cat.default):
        rows = [size for part in node.args[0] if isinstance(size := shape_of(part)[0], Size)]
        pairs += itertools.pairwise(rows)
    known: dict[Any, Any] = {}
    for left, right in pairs:
        if left != right and left.example == right.example:
            found = _solved(sizes, sizes.of((left.expr - right.expr).xreplace(known)))
            for symbol, value in found.items():
                sizes.assume(sympy.Eq(symbol, value))
            _replace(graph, sizes, found)
            known = found | {symbol: value.xreplace(found) for symbol, value in known.items()}


def _solved(sizes: Sizes, gap: Size | int) -> dict[Any, Any]:
    """What to put for symbols so that the gap between two sizes is 0. It holds for the example."""
    if not isinstance(gap, Size):
        return {}
    for quotient in sorted(gap.expr.atoms(floor_div), key=str):
        symbols, parts = [*quotient.free_symbols], quotient.args[1]
        if len(symbols) > 1 or not parts.is_Integer or example(sizes.of(whole := symbols[0])) % int(parts):
            continue
        found = {whole: parts * (part := floor_div(whole, parts))}
        if (rest := sizes.of(gap.expr.xreplace(found))) == 0:
            return found
        for other in (each for each in sizes.symbols if each != whole):
            if rest in (sizes.of(other - part), sizes.of(part - other)):
                return found | {other: part}
    return {}


def _varying_dims(graph: ShardedGraph) -> dict[Size, None]:
    types = (each for node in graph.fx.nodes if has_val(node) for each in result_types(node) if each is not None)
    return dict.fromkeys(size for each in types for size in each.shape if isinstance(size, Size))


def assume_single_elements(graph: ShardedGraph, sizes: Sizes) -> None:
    """Torch has squeezed and broadcast a dim such as `n // 4` where the example's is 1, so the passes must see a 1."""
    known = {}
    for size in _varying_dims(graph):
        _, term = size.expr.as_coeff_Add()
        _, quotient = term.as_coeff_Mul()
        if size.example == 1 and isinstance(quotient, floor_div):
            sizes.assume(sympy.Eq(size.expr, 1))
            known[quotient] = sympy.Integer(example(sizes.of(quotient)))
    _replace(graph, sizes, known)


def _replace(graph: ShardedGraph, sizes: Sizes, equals: Mapping[Any, Any]) -> None:
    if equals:
        substitute(graph, Substitution(lambda size: sizes.of(size.expr.xreplace(equals))))


def answer(
    graph: ShardedGraph, nodes: Sequence[fx.Node], question: Callable[..., Hashable], *sizes: Any, says: str
) -> Any:
    """`question(graph, nodes, *sizes)`, which may compute the nodes, as they follow from constants and sizes alone.

    With symbols it is asked of the example. If it finds anything, other sizes must give the same answer.
    """
    if graph.sizes is None:
        return question(graph, nodes, *sizes)
    needed = sorted(ancestors(nodes))
    if (key := (question, _spelling(needed, nodes), repr(sizes))) in graph.sizes.answers:
        return graph.sizes.answers[key]
    part, copies = dataclasses.replace(graph, fx=fx.Graph()), dict[fx.Node, fx.Node]()
    for node in needed:
        copies[node] = part.fx.node_copy(node, copies.__getitem__)
    part.fx.output([copies[node] for node in nodes])

    @functools.lru_cache(maxsize=2)  # The guards are checked for the trace, and again for each of its plans.
    def ask(values: Values) -> Hashable:
        made = instance(part, values)
        found = question(made, made.output.args[0], *Substitution.at(values)(sizes))
        if made.shorter and found is not None:
            made.fx, shorter = made.shorter, Substitution.in_part(made.part_rows[-1])(sizes)
            return found if question(made, made.output.args[0], *Substitution.at(values)(shorter)) == found else None
        return found

    if (expected := ask(graph.sizes.examples)) is not None:
        graph.sizes.assume(f"{says} ({len(graph.sizes.guards.found)})", lambda values: ask(values) == expected)
    graph.sizes.answers[key] = expected
    return expected


def _spelling(needed: Sequence[fx.Node], results: Sequence[fx.Node]) -> Hashable:
    """Equal for parts of a graph that compute the same, as each layer's copy of a mask does."""
    numbers = {node: f"%{number}" for number, node in enumerate(needed)}
    inputs = [node for node in needed if node.op == "placeholder"]
    calls = [(node.target, repr(fx.map_arg((node.args, node.kwargs), numbers.get))) for node in needed]
    return *inputs, *calls, *map(numbers.get, results)
