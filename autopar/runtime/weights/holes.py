"""Tells a new head or adapter, which may keep its start values, from a hole in what a source was meant to fill."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from autopar.errors import CheckpointError, some
from autopar.ir.layers import folded, layer_of
from autopar.ir.state import State
from autopar.runtime.checkpoint.contents import Contents
from autopar.runtime.weights.names import outermost, under
from autopar.runtime.weights.pretrained import is_ignored, is_pretrained

_MEANT = "if that is meant, startup=[model.state_dict(), weights]"


def check_filled(contents: Contents, scopes: Collection[str], filled: set[State], unused: Sequence[str]) -> list[str]:
    """Returns the names of what stays new within the modules `scopes`."""
    inside = {state for scope in scopes for state in under(scope, contents.by_name()).values()}
    inside -= filled | _optional(contents)
    missing = [state for state in contents.states if state in inside and state.saved]
    owners = {_owner(name) for state in filled for name in state.saved if len(state.names) == 1}
    alike = {(folded(name), state.tensor.shape) for state in filled for name in state.saved}
    renamed = {layer_of(_owner(key)) for key in unused} - {""}
    for problem, holes in {
        "fills a module in part": [state for state in missing if _owner(state.name) in owners],
        "leaves a gap in a stack of like blocks": [s for s in missing if (folded(s.name), s.tensor.shape) in alike],
        "has other keys than the model for its layers": [s for s in missing if layer_of(_owner(s.name)) in renamed],
    }.items():
        if holes:
            lacking = some([state.name for state in holes])
            raise CheckpointError(f"startup {problem}: it lacks {lacking}", unused=some(unused) or None, fix=_MEANT)
    return [state.name for state in missing]


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _optional(contents: Contents) -> set[State]:
    """What torch and transformers do without, as older files lack it."""
    by_name = contents.by_name()
    found = {state for name, state in by_name.items() if name.rpartition(".")[2] == "num_batches_tracked"}
    for prefix, model in outermost(dict(contents.named_modules()), is_pretrained):
        patterns = model._keys_to_ignore_on_load_missing
        found |= {state for name, state in under(prefix, by_name).items() if is_ignored(name, patterns)}
    return found
