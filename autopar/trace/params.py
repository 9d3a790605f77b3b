"""Turns the `params` argument into named tensors."""

from __future__ import annotations

import gc
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from autopar import torch_private
from autopar.errors import SpecError, some
from autopar.ir.state import State
from autopar.trace.python.reach import reach

_USAGE = "a module, model.parameters(), or a dict of name to tensor or module"
_CLAIMED = WeakIdKeyDictionary()


def is_claimed(tensor: Tensor) -> bool:
    """Whether it is among the `params` of some program, which computes its gradients and saves it."""
    return tensor in _CLAIMED


class Params:
    """The modules and tensors that a program owns, each under a prefix."""

    def __init__(self, params: Any, loss: Callable[..., Any]) -> None:
        self._chosen: set[int] | None = None
        if isinstance(params, nn.Module):
            self.roots: list[tuple[str, nn.Module | Tensor]] = [("", params)]
        elif isinstance(params, Mapping):
            self.roots = [(str(key), _checked(value)) for key, value in params.items()]
        elif isinstance(params, Iterable) and not isinstance(params, str):
            items = [params] if isinstance(params, Tensor) else list(params)
            if not items and isinstance(params, Iterator):
                raise SpecError("params is an empty or used-up iterator", fix="the model, or model.parameters() anew")
            if all(isinstance(item, tuple) and len(item) == 2 for item in items):  # model.named_parameters()
                items = [tensor for _, tensor in items]
            self._from_items([_checked(item) for item in items], loss)
        else:
            raise SpecError(f"params is {type(params).__name__}", fix=_USAGE)
        self.states()

    @property
    def modules(self) -> list[tuple[str, nn.Module]]:
        return [(prefix, root) for prefix, root in self.roots if isinstance(root, nn.Module)]

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        return (pair for prefix, root in self.modules for pair in root.named_modules(prefix=prefix))

    def module(self, wanted: nn.Module | str | None) -> nn.Module | None:
        """One of the modules, given as itself or by its name. None stands for the whole, if that is one module."""
        by_name = {
            name: each for prefix, root in self.modules for name, each in root.named_modules(None, prefix, False)
        }
        if wanted is None:
            return by_name.get("") if len(self.roots) == 1 else None
        if isinstance(wanted, str) and wanted in by_name:
            return by_name[wanted]
        if isinstance(wanted, nn.Module) and any(wanted is each for each in by_name.values()):
            return wanted
        what = f'"{wanted}"' if isinstance(wanted, str) else f"this {type(wanted).__name__}"
        outer = [name for name in by_name if name and "." not in name]
        raise SpecError(f"{what} is no module among params", fix=f"one of {some(outer)}" if outer else "module=None")

    def claim(self) -> None:
        _CLAIMED.update({state.tensor: True for state in self.states()})

    def states(self) -> list[State]:
        """Every parameter and buffer as the modules hold them now, in state dict order. Tied ones come once."""
        by_tensor: dict[int, State] = {}
        by_name: dict[str, Tensor] = {}

        def add(name: str, tensor: Tensor, saved: bool, slot: tuple[dict[str, Any], str] | None) -> None:
            if by_name.setdefault(name, tensor) is not tensor:
                raise SpecError(f'two tensors are called "{name}"', fix='params={"encoder": encoder, "head": head}')
            if nn.parameter.is_lazy(tensor):
                raise SpecError(f'"{name}" belongs to a lazy module', fix="run the model once before parallelize")
            chosen = self._chosen is None or id(tensor) in self._chosen
            state = by_tensor.setdefault(id(tensor), State(tensor, chosen))
            state.add_name(name, len(by_name) if saved else None, slot)

        for prefix, root in self.roots:
            if isinstance(root, Tensor):
                add(prefix, root, True, None)
                continue
            for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
                for table, key, saved in torch_private.own_tensors(module):
                    add(f"{path}.{key}" if path else key, table[key], saved, (table, key))
        return list(by_tensor.values())

    def state_dict(self, values: Mapping[int, Any]) -> dict[str, Any]:
        """The modules' own state dicts, extra state and all, with `values` in place of the tensors of these ids."""
        saved: Any = OrderedDict()
        saved._metadata = OrderedDict()  # `load_state_dict` looks for the modules' versions there.
        for prefix, root in self.roots:
            if isinstance(root, Tensor):
                saved[prefix] = root
            else:
                root.state_dict(destination=saved, prefix=prefix and f"{prefix}.", keep_vars=True)
        saved.update({name: values.get(id(value), value) for name, value in saved.items()})
        return saved

    def _from_items(self, items: list[nn.Module | Tensor], loss: Callable[..., Any]) -> None:
        """Find the modules that own these tensors, since those give them their names."""
        given = [item for item in items if isinstance(item, nn.Module)]
        tensors = [item for item in items if isinstance(item, Tensor)]
        self._chosen = {*map(id, tensors), *(index for module in given for index in _tensor_ids(module))}
        reached = reach(loss)
        unnamed = {id(tensor): tensor for tensor in tensors}
        owners = given + _owners([module for _, module in reached.modules if module not in given], unnamed)
        if any(isinstance(tensor, nn.Parameter) and not reached.name_of(tensor) for tensor in unnamed.values()):
            owners += _owners([item for item in gc.get_objects() if issubclass(type(item), nn.Module)], unnamed)
        self.roots = [("", module) for module in owners]
        position = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.roots += [(reached.name_of(t) or f"params.{position[key]}", t) for key, t in unnamed.items()]


def _owners(modules: list[nn.Module], unnamed: dict[int, Tensor]) -> list[nn.Module]:
    """The outermost of `modules` that hold any of `unnamed`. Removes the tensors that they hold."""
    holding = [(module, held) for module in modules if (held := _tensor_ids(module)) & unnamed.keys()]
    owners = []
    for module, held in sorted(holding, key=lambda pair: -sum(1 for _ in pair[0].modules())):
        if held & unnamed.keys():
            owners.append(module)
            for key in held:
                unnamed.pop(key, None)
    return [module for module, _ in holding if module in owners]


def _tensor_ids(module: nn.Module) -> set[int]:
    if "_modules" not in vars(module):  # Its constructor failed.
        return set()
    return {id(table[key]) for inner in module.modules() for table, key, _ in torch_private.own_tensors(inner)}


def _checked(item: Any) -> nn.Module | Tensor:
    if not isinstance(item, nn.Module | Tensor):
        raise SpecError(f"params holds {type(item).__name__}, which is no tensor or module", fix=_USAGE)
    return item
