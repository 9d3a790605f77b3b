"""The part of `plan.py` that says which sizes a step with symbols takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from autopar.export.describe import GeneralStep
from autopar.export.sources import literal
from autopar.layout.sizes import Values
from autopar.rank.standalone.folder import Description


def sizing_source(general: GeneralStep, description: Description) -> str:
    """Call it once all ranks' code is written, since that adds guards. A symbol's name has only letters of ours."""
    template, dims = general.template, general.template.dim_names
    names = [value.name for value in description.inputs if value.role == "batch"]
    places = {number: (names[index], dim) for number, (index, dim) in reversed([*template.dims()])}
    inputs = zip(description.inputs, general.graph.placeholders, strict=True)
    varying = [(value, node) for value, node in inputs if value.role in ("batch", "derived")]
    return "\n".join(
        [
            "SIZING = Sizing(",
            f"    dims={literal({name: places[number] for number, name in enumerate(dims)})},",
            f"    shapes=lambda {', '.join(dims)}: {literal(dict(zip(names, template.shapes, strict=True)))},",
            "    guards={",
            *_guard_lines(general),
            "    },",
            f"    layouts=lambda {', '.join(template.sizes.names)}: {{",
            *(f"        {literal((v.role, v.name))}: {literal(general.graph.stored(node))}," for v, node in varying),
            "    },",
            ")",
        ]
    )


def _guard_lines(general: GeneralStep) -> Iterator[str]:
    """Each is checked as soon as its symbols are known, since what is read later may depend on it."""
    sizes, dims = general.template.sizes, len(general.template.dim_names)
    by_count: dict[int, dict[str, str]] = defaultdict(dict)
    for says in (*sizes.guards.found, *sizes.rank_guards.found):
        if not isinstance(says, str):
            count = max([dims, *(sizes.symbols.index(symbol) + 1 for symbol in says.free_symbols)])
            by_count[count][sizes.in_words(says)] = sizes.in_words(says)
    if _unwritable(general):
        is_known = f"({', '.join(sizes.names)},) in {literal(_checked(general))}"
        by_count[len(sizes.names)]["the sizes are among those that the program had met"] = is_known
    for count, guards in sorted(by_count.items()):
        symbols = ", ".join(sizes.names[:count])
        yield f"        {count}: {{"
        yield from (f"            {literal(text)}: lambda {symbols}: {test}," for text, test in guards.items())
        yield "        },"


def limited_to(general: GeneralStep) -> str | None:
    if not (guards := _unwritable(general)):
        return None
    count = len(_checked(general))
    return f"the sizes of {count} calls or compiles so far, as only autopar can check for others that {guards[0]}"


def _unwritable(general: GeneralStep) -> list[str]:
    """The guards that compute a part of the graph, and so have words instead of a formula."""
    sizes = general.template.sizes
    return [says for says in (*sizes.guards.found, *sizes.rank_guards.found) if isinstance(says, str)]


def _checked(general: GeneralStep) -> list[Values]:
    guards = general.template.sizes.guards, general.template.sizes.rank_guards
    return sorted(values for values in general.seen if all(each.broken_by(values) is None for each in guards))
