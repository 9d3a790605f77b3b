"""Makes the user's own `optimizer.step()` step the weights that programs hold.

It works through torch's step hooks, as nothing else reaches an optimizer that autopar was never given, or sees a call
through a scheduler's or a trainer's wrapper. A hook cannot keep the optimizer's code from running, but it can give it
another `self`. So there are three routes:

- One of torch's elementwise classes is stepped on the shards. Its own code then gets only the plain parameters.
- An optimizer that wraps another, as SAM does, is left alone. The inner one's step comes here.
- Any other runs its own code on whole weights and gradients, which go back into shards around each call of a closure.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from autopar import torch_private
from autopar.errors import PlanError
from autopar.program.tails import Tails
from autopar.rank.update.kinds import OwnHook, inner_optimizers, is_elementwise_kind, parameters_of
from autopar.runtime.optimizer import sharded_optimizer
from autopar.runtime.optimizer.ranks import RankState
from autopar.runtime.optimizer.whole_weights import WholeWeights
from autopar.runtime.state.gradient import drop_gradients, gradient_of
from autopar.runtime.state.sharded_state import sharded_state

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_PROGRAMS: weakref.WeakValueDictionary[int, Tails] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_OWNERS: weakref.WeakKeyDictionary[optim.Optimizer, tuple[object, list[int]]] = weakref.WeakKeyDictionary()
"""The numbers of the programs that have some of an optimizer's parameters, after what that was found for."""


def serve_optimizers(tails: Tails) -> None:
    """From now on, any optimizer steps this program's weights."""
    if (number := next(_NUMBERS)) == 0:
        register_optimizer_step_pre_hook(OwnHook(_before_any_step))
    _PROGRAMS[number] = tails


def _owners(optimizer: optim.Optimizer, params: Sequence[Tensor]) -> list[Tails]:
    key = [*_PROGRAMS.keys(), *map(id, params)]
    if (known := _OWNERS.get(optimizer)) is None or known[0] != key:
        ids = set(map(id, params))
        known = _OWNERS[optimizer] = key, [number for number, tails in _PROGRAMS.items() if tails.has_any_of(ids)]
    return [tails for number in known[1] if (tails := _PROGRAMS.get(number)) is not None]


def _before_any_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    """The user's hooks come first, so that they see the gradients, and may change them."""
    if "state" in vars(optimizer) and not isinstance(optimizer.state, RankState):
        if torch_private.renew_step_hooks(optimizer) or not _owners(optimizer, parameters_of(optimizer)):
            return
        torch_private.add_innermost_step_hooks(optimizer, OwnHook(_before_step), OwnHook(_after_step))
        if type(optimizer).zero_grad is optim.Optimizer.zero_grad:
            vars(optimizer).setdefault("zero_grad", functools.partial(_zero_grad, weakref.ref(optimizer)))


class _Keywords(dict[str, Any]):
    """Torch hands these from the hook before a step to the one after it."""

    owners: Sequence[Tails] = ()
    whole: WholeWeights | None = None


def _before_step(optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    params = parameters_of(optimizer)
    if not (owners := _owners(optimizer, params)):
        return None
    for tails in owners:
        tails.engine.attached.refuse_if_unread(optimizer)
    arguments, keywords = list(args), _Keywords(kwargs)
    keywords.owners = owners
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    closure = closure if callable(closure) and not isinstance(closure, nn.Module) else None

    def replace_closure(other: Callable[..., Any]) -> None:
        if len(arguments) > 1:
            arguments[1] = other
        else:
            keywords["closure"] = other

    if inner_optimizers(optimizer):
        return args, keywords
    if closure is not None and is_elementwise_kind(optimizer):
        with torch.enable_grad():
            loss = closure()
        replace_closure(lambda: loss)
        closure = None
    with torch_private.no_torch_function():
        plain = [param for param in params if gradient_of(param) is None and param.grad is not None]
    if closure is None and not plain:
        _refuse_idle_step(owners)
    overflows = _clip(optimizer, owners)
    if closure is None and overflows:
        arguments[0] = _with_only(optimizer, ())
    elif is_elementwise_kind(optimizer) and not any(_is_in_parts(optimizer, param) for param in plain):
        for tails in owners:
            tails.step(optimizer, params)
        arguments[0] = _with_only(optimizer, plain)
    elif closure is not None or plain or any(gradient_of(param) is not None for param in params):
        keywords.whole = whole = _lend(optimizer, params, owners, overflows)
        if closure is not None:
            replace_closure(functools.partial(_run_closure, closure, optimizer, owners, whole))
    return tuple(arguments), keywords


def _after_step(optimizer: optim.Optimizer, args: Any, keywords: dict[str, Any]) -> None:
    if isinstance(keywords, _Keywords):
        if keywords.whole is not None:
            keywords.owners[-1].engine.call("optimizer.step", keywords.whole.take_back)
        for tails in keywords.owners:
            tails.after_update(optimizer)


def _refuse_idle_step(owners: Sequence[Tails]) -> None:
    if any(tails.engine.has_trained for tails in owners) and not any(tails.is_used for tails in owners):
        raise PlanError(
            "optimizer.step() would find no gradient: the autopar program that owns its weights has left none",
            fix="program.step(batch) alone, which has stepped the optimizer=; or program(batch).backward() first",
        )


def _clip(optimizer: optim.Optimizer, owners: Sequence[Tails]) -> bool:
    """Returns whether fp16 has overflowed, in any of the programs."""
    overflows = [tails.clip(optimizer) for tails in owners]
    return any(overflows)


def _is_in_parts(optimizer: optim.Optimizer, param: Tensor) -> bool:
    return sharded_state(param).is_taken or sharded_optimizer(optimizer).holds(param)


def _with_only(optimizer: optim.Optimizer, params: Sequence[Tensor]) -> optim.Optimizer:
    """An optimizer with the same settings and state."""
    other, kept = object.__new__(type(optimizer)), set(map(id, params))
    vars(other).update(vars(optimizer))
    other.param_groups = [
        group | {"params": [param for param in group["params"] if id(param) in kept] if kept else []}
        for group in (optimizer.param_groups if kept or not is_elementwise_kind(optimizer) else ())
    ]
    return other


def _lend(optimizer: optim.Optimizer, params: Sequence[Tensor], owners: Sequence[Tails], hides: bool) -> WholeWeights:
    engine = owners[-1].engine
    trained = [param for param in params if param.requires_grad or gradient_of(param) is not None]
    whole = WholeWeights(trained, engine.connected())

    def lend() -> None:
        sharded_optimizer(optimizer).give_back(optimizer)
        whole.lend(hides)

    engine.call("optimizer.step", lend)
    return whole


def _run_closure(
    closure: Callable[..., Any],
    optimizer: optim.Optimizer,
    owners: Sequence[Tails],
    whole: WholeWeights,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    engine = owners[-1].engine
    engine.call("optimizer.step", whole.take_back)
    loss = closure(*args, **kwargs)
    engine.call("optimizer.step", functools.partial(whole.lend, _clip(optimizer, owners)))
    if isinstance(optimizer, optim.LBFGS) and engine.compiler.options.own_batch and engine.data_position()[1] > 1:
        # It decides by the loss, which must be the one that the averaged gradients belong to.
        losses = engine.connected().every_rank(float(loss.detach() if isinstance(loss, Tensor) else loss))
        mean = sum(losses) / len(losses)
        return loss.new_tensor(mean) if isinstance(loss, Tensor) else mean
    return loss


def _zero_grad(reference: Callable[[], Any], set_to_none: bool = True) -> None:
    """Torch's own would first make a tensor for each `.grad`."""
    if set_to_none:
        drop_gradients(parameters_of(reference()))
    else:
        optim.Optimizer.zero_grad(reference(), False)
