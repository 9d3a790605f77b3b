"""The part of `plan.py` that says which sizes a step with symbols takes."""

from __future__ import annotations

from dataclasses import replace

from autopar.export.describe import GeneralStep
from autopar.export.sources import literal
from autopar.layout.sizes import Values
from autopar.rank.standalone.folder import Description


def sizing_source(general: GeneralStep, description: Description) -> str:
    """Call it once all ranks' code is written, since that adds guards. A symbol's name has only letters of ours."""
    graph, template, sizes = general.graph, general.template, general.template.sizes
    names = [value.name for value in description.inputs if value.role == "batch"]
    shapes = dict(zip(names, template.shapes, strict=True))
    batch = [
        replace(value, shape=shapes[value.name], layout=graph.stored(node))
        for value, node in zip(description.inputs, graph.placeholders, strict=True)
        if value.role == "batch"
    ]
    places = {number: (names[index], dim) for number, (index, dim) in reversed([*template.dims()])}
    symbols = ", ".join(sizes.names)
    said = (*sizes.guards.found, *sizes.rank_guards.found)
    guards = {(text := sizes.in_words(says)): text for says in said if not isinstance(says, str)}
    if _unwritable(general):
        guards["the sizes are among those that the program had met"] = f"({symbols},) in {literal(_checked(general))}"
    return "\n".join(
        [
            "SIZING = Sizing(",
            f"    dims={literal({name: places[number] for number, name in enumerate(sizes.names)})},",
            "    guards={",
            *(f"        {literal(text)}: lambda {symbols}: {test}," for text, test in guards.items()),
            "    },",
            f"    batch=lambda {symbols}: [",
            *(f"        {literal(value)}," for value in batch),
            "    ],",
            ")",
        ]
    )


def limited_to(general: GeneralStep) -> str | None:
    if not (guards := _unwritable(general)):
        return None
    count = len(_checked(general))
    return f"the sizes of {count} calls or compiles so far, as only autopar can check for others that {guards[0]}"


def _unwritable(general: GeneralStep) -> list[str]:
    """The guards that compute a part of the graph, and so have words instead of a formula."""
    sizes = general.template.sizes
    reads = [f"Python reads the same at {general.read_at}"] if general.read_at else []
    return reads + [says for says in (*sizes.guards.found, *sizes.rank_guards.found) if isinstance(says, str)]


def _checked(general: GeneralStep) -> list[Values]:
    guards = general.template.sizes.guards, general.template.sizes.rank_guards
    return sorted(values for values in general.seen if all(each.broken_by(values) is None for each in guards))
