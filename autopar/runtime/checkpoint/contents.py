"""What a program has that a checkpoint keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from autopar import torch_private
from autopar.ir.state import State
from autopar.layout import Layout, Mesh
from autopar.runtime.checkpoint.boxes import dealt
from autopar.runtime.checkpoint.outside import OutsideState
from autopar.runtime.optimizer.attached import Attached
from autopar.runtime.state.sharded_state import sharded_state


@dataclass
class Contents:
    states: Sequence[State]
    modules: Sequence[tuple[str, nn.Module]]
    """The outermost ones, each with its prefix."""
    optimizers: Attached
    layouts: Mapping[str, Layout]
    """Where the plan, if there is one yet, wants the tensors that it uses."""
    stepped_layouts: Mapping[str, Layout]
    """Where it wants their optimizer state."""
    replicas: int | None = None
    """How many keep weights of their own, in a decentralized run."""
    outside: OutsideState | None = None
    reached: Callable[[], Mapping[str, Tensor]] = dict
    """Gives the other tensors that the loss can be seen to reach without running it, by name."""

    def layout(self, state: State, mesh: Mesh) -> Layout:
        """The layout to read a tensor into."""
        held = sharded_state(state.tensor).layout_on(mesh)
        return self.layouts.get(state.name) or held or dealt(tuple(state.tensor.shape), mesh)

    def keepers(self) -> dict[str, nn.Module]:
        """The modules that have extra state, by its name in a state dict."""
        return {name: module for name, module in self._walk() if module is not None}

    def names(self) -> list[str]:
        """The keys of the model's state dict, in order. A module's extra state follows its own tensors."""
        places = {name: (position, 0) for state in self.states for name, position in state.saved.items()}
        latest = 0
        for name, keeper in self._walk():
            if keeper is not None:
                places.setdefault(name, (latest, 1))
            elif name in places:
                latest = places[name][0]
        return sorted(places, key=places.__getitem__)

    def by_name(self) -> dict[str, State]:
        return {name: state for state in self.states for name in state.names}

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        return (
            pair for prefix, root in self.modules for pair in root.named_modules(prefix=prefix, remove_duplicate=False)
        )

    def _walk(self) -> Iterator[tuple[str, nn.Module | None]]:
        for path, module in self.named_modules():
            start = f"{path}." if path else ""
            yield from ((start + key, None) for _, key, _ in torch_private.own_tensors(module))
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                yield start + torch_private.EXTRA_STATE, module


def has_no_value(tensor: Tensor) -> bool:
    return tensor.is_meta and not sharded_state(tensor).is_taken
