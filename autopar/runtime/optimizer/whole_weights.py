"""Makes an optimizer's weights and gradients plain tensors, while its own code runs on them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.rank.shards import shard_of
from autopar.runtime.executors import Executor
from autopar.runtime.state.gradient import Gradient, gradient_of, set_gradient
from autopar.runtime.state.sharded_state import Sharded, place_of, sharded_state


class WholeWeights:
    """If that code raises, they stay as `program.gather()` leaves them, with their gradients."""

    def __init__(self, weights: Sequence[Tensor], executor: Executor) -> None:
        self._weights, self._executor = weights, executor
        self._values: list[tuple[Tensor, str, Sharded]] = []
        self._gradients: list[tuple[Tensor, Gradient]] = []
        self._hides_gradients = False
        self._generators: list[Tensor] = []

    def lend(self, hides_gradients: bool) -> None:
        """Every rank calls this, and then `take_back`."""
        gradients = [(weight, each) for weight in self._weights if (each := gradient_of(weight)) is not None]
        values = [gradient.value() for _, gradient in gradients]
        with self._executor.call("gathering for optimizer.step"), torch.inference_mode(False), torch.no_grad():
            for weight, _ in gradients:
                set_gradient(weight, None)
            for weight in self._weights:
                if (name := vars(weight).get("_autopar_name")) is not None:
                    state = sharded_state(weight)
                    self._values.append((weight, name, held := state.sharded(self._executor)))
                    state.give_back(held.executor)
            for (weight, _), value in () if hides_gradients else zip(gradients, values):
                weight.grad = value.whole().to(weight.device)
        self._gradients, self._hides_gradients = gradients, hides_gradients
        self._generators = _generator_states(self._executor.device)

    def take_back(self) -> None:
        """With all changes. If the code has drawn random numbers, which may differ by rank, rank 0's weights count."""
        values, gradients, self._values, self._gradients = self._values, self._gradients, [], []
        if not (values or gradients):
            return
        has_drawn = not all(map(torch.equal, self._generators, _generator_states(self._executor.device)))
        what = "optimizer.step, which has drawn random numbers" if has_drawn else "optimizer.step"
        with self._executor.call(what), torch.inference_mode(False), torch.no_grad():
            for weight, gradient in gradients:
                if weight.grad is not None:
                    _copy(gradient.value(), weight.grad)
                elif not self._hides_gradients:
                    continue
                weight.grad = None
                self._gradients.append((weight, gradient))
            for weight, name, held in values:
                if not (state := sharded_state(weight)).is_taken:
                    _copy(held, held.executor.from_rank(weight.detach(), 0) if has_drawn else weight.detach())
                    state.restore(held, name)
                    state.written(place_of(held.executor, held.layout))
            while self._gradients:
                set_gradient(*self._gradients.pop())


def _copy(into: Sharded, whole: Tensor) -> None:
    for comm, shard in zip(into.executor.comms, into.shards):
        shard.copy_(shard_of(whole, into.layout, comm.coordinates))


def _generator_states(device: torch.device) -> list[Tensor]:
    others = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *others]
