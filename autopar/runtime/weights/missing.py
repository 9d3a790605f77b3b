"""Tells a new head or adapter, which may keep its start values, from a hole in what a source was meant to fill."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import sys
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor, nn

from autopar.errors import CheckpointError, some
from autopar.ir.layers import folded, layer_of
from autopar.ir.state import State
from autopar.runtime.checkpoint.contents import Contents
from autopar.runtime.weights.adapters import adapted_layers, check_derived
from autopar.runtime.weights.matching import Matched
from autopar.runtime.weights.names import INNER, is_within, outermost, under
from autopar.runtime.weights.pretrained import is_ignored, is_pretrained

_MEANT = "if that is meant, startup=[model.state_dict(), weights]"


def check_filled(
    contents: Contents, scopes: Collection[str], loads: Sequence[Matched], written: set[State]
) -> list[str]:
    """Returns the names of what stays new within the modules `scopes`. Functions have set what is `written`."""
    filled = written.union(*(load.tensors for load in loads), *(load.kept for load in loads))
    unused = [key for load in loads for key in load.unused]
    check_derived(contents, [load.tensors for load in loads], filled)
    inside = {state for scope in scopes for state in under(scope, contents.by_name()).values()}
    inside -= filled | _optional(contents)
    missing = [state for state in contents.states if state in inside and state.saved]
    if not missing:
        return []
    # A tied weight says nothing about its other module, and an adapter's file nothing about the base.
    telling = {state for load in loads if not load.is_adapter for state in load.tensors if len(state.names) == 1}
    owners = {_owner(name) for state in filled for name in state.saved if len(state.names) == 1}
    for problem, holes in {
        "fills a module in part": [state for state in missing if _owner(state.name) in owners],
        "leaves a gap in a stack of like blocks": _gaps(contents, missing, filled),
        "has other keys than the model for its layers": _renamed(contents, missing, unused),
        "leaves a hole in the model's body": _in_a_body(contents, missing, telling),
    }.items():
        if holes:
            lacking = some([state.name for state in holes])
            raise CheckpointError(f"startup {problem}: it lacks {lacking}", unused=some(unused) or None, fix=_MEANT)
    return [state.name for state in missing]


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _gaps(contents: Contents, missing: Sequence[State], filled: set[State]) -> list[State]:
    """Another block has this tensor at the same shape, or blocks before and after it have it at any."""
    alike = {(folded(name), state.tensor.shape) for state in filled for name in state.saved}
    places = {state: place for place, state in enumerate(contents.states)}
    in_order = [(folded(state.name), place) for state, place in places.items() if state in filled]
    first, last = dict(reversed(in_order)), dict(in_order)

    def is_gap(state: State) -> bool:
        name = folded(state.name)
        return (name, state.tensor.shape) in alike or (name in first and first[name] < places[state] < last[name])

    return list(filter(is_gap, missing))


def _renamed(contents: Contents, missing: Sequence[State], unused: Sequence[str]) -> list[State]:
    """Those with an unused key in their layer; for peft's tensors, in the module that they adapt."""
    adapted = {state: layer.name for layer in adapted_layers(contents) for state in layer.adapter}
    around = {name for key in unused for name in itertools.accumulate(key.split(".")[:-1], "{}.{}".format)}
    return [state for state in missing if adapted.get(state, layer_of(_owner(state.name))) in around]


def _in_a_body(contents: Contents, missing: Sequence[State], given: set[State]) -> list[State]:
    """The parts that a library's class always builds are saved together. In a user's class, any may be an adapter."""
    modules = dict(contents.named_modules())
    models = [name for name, module in modules.items() if is_pretrained(module)]
    # What is around the innermost models of transformers is heads and projectors.
    bodies = [name for name in models if not any(other != name and is_within(other, name) for other in models)]
    given_ids, expected = {id(state.tensor) for state in given}, set[int]()
    for name, module in modules.items():
        is_body = type(module).__module__.startswith("torch.nn.") or any(is_within(name, body) for body in bodies)
        parts = set(map(id, _fixed_parameters(module))) if is_body and _always_built(type(module)) else set()
        if not parts.isdisjoint(given_ids):
            expected |= parts
    return [state for state in missing if id(state.tensor) in expected]


def _fixed_parameters(module: nn.Module) -> Iterator[Tensor]:
    built = _always_built(type(module))
    for name, parameter in module.named_parameters(recurse=False):
        if name in built or (built and name == "weight"):  # Norms and convolutions make theirs in an `if`.
            yield parameter
    for name, child in module.named_children():
        if name in built or name in INNER or name.isdigit():
            yield from _fixed_parameters(child)


def _always_built(kind: type) -> set[str]:
    """The attributes that torch's or transformers' own classes set in `__init__`, outside any `if`."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith(("torch.nn.", "transformers.models.")))
    statements = (each for base in bases for each in _constructors(base.__module__).get(base.__name__, ()))
    plain = (each for each in statements if isinstance(each, ast.Assign) and not isinstance(each.value, ast.IfExp))
    return {target.attr for each in plain for target in each.targets if isinstance(target, ast.Attribute)}


@functools.cache
def _constructors(module: str) -> dict[str, list[ast.stmt]]:
    """From the source, since decorators replace `__init__`, and building a model again might download a part."""
    try:
        tree = ast.parse(inspect.getsource(sys.modules[module]))
    except (OSError, TypeError, KeyError):
        return {}
    methods = ((kind.name, each) for kind in tree.body if isinstance(kind, ast.ClassDef) for each in kind.body)
    return {name: each.body for name, each in methods if isinstance(each, ast.FunctionDef) and each.name == "__init__"}


def _optional(contents: Contents) -> set[State]:
    """What torch and transformers do without, as older files lack it."""
    by_name = contents.by_name()
    found = {state for name, state in by_name.items() if name.rpartition(".")[2] == "num_batches_tracked"}
    for prefix, model in outermost(dict(contents.named_modules()), is_pretrained):
        patterns = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
        found |= {state for name, state in under(prefix, by_name).items() if is_ignored(name, patterns)}
    return found
