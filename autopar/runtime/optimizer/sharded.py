"""Holds the state of the user's optimizer, on the ranks of this process."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from autopar import torch_private
from autopar.errors import AutoparError, PlanError
from autopar.layout import Cut
from autopar.layout.layout import is_apart, whole
from autopar.rank.layouts import local_shape
from autopar.rank.update import blank
from autopar.rank.update.kinds import OwnHook, misfit, parameters_of
from autopar.rank.update.scaling import Scaling
from autopar.runtime.executors import Executor
from autopar.runtime.optimizer.ranks import RankOptimizer, WholeOptimizer
from autopar.runtime.optimizer.state_view import TakenState
from autopar.runtime.replicas.optimizer import check_same_settings
from autopar.runtime.state.aliases import replaced
from autopar.runtime.state.shard_tensor import ShardTensor
from autopar.runtime.state.sharded_state import Arrangement, Sharded, own_shards, place_of


class ShardedOptimizer:
    """The state of one user's optimizer, on the ranks of this process. Programs that share the optimizer share this."""

    def __init__(self, user: optim.Optimizer) -> None:
        self._sent: list[dict[str, Any]] = []
        self.take_state(user)
        self._shown: dict[Any, Any] | None = None
        """The state that the user's optimizer has during its `state_dict`."""
        user.register_state_dict_pre_hook(OwnHook(self._show), prepend=True)
        user.register_state_dict_post_hook(OwnHook(self._hide))

    def take_state(self, user: optim.Optimizer) -> None:
        """Go on from the state that the user's optimizer has: at first, and after its `load_state_dict`."""
        self.ranks: list[RankOptimizer] = []
        self._places: dict[int, Arrangement] = {}
        self._executors: dict[int, Executor] = {}
        self._types: dict[int, tuple[torch.Size, torch.dtype]] = {}
        self._arranged_for: object = None
        state: dict[Any, Any] = user.state
        self._unsharded: dict[int, dict[str, Any]] = {id(p): v for p, v in state.items() if isinstance(p, Tensor)}
        self._common = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
        self._params = {id(param): param for param in state if isinstance(param, Tensor)}
        self._agreed: set[int] = set()
        """Unsharded entries that are known to be equal on all ranks, though only some may have looked at them."""
        user.state = TakenState(self)  # type: ignore[assignment]

    def give_back(self, user: optim.Optimizer) -> None:
        """Make `user.state` a plain one, with whole tensors. Every rank calls this."""
        state = self._as_plain(None)
        self.ranks, self._places, self._unsharded = [], {}, {}
        user.state = state

    def holds(self, param: Tensor) -> bool:
        """Whether its state is with the ranks."""
        key = id(param)
        return key in self._places or any(isinstance(v, Sharded) for v in self._unsharded.get(key, {}).values())

    def entry(self, key: Any) -> tuple[dict[Any, Any], Any]:
        """The table that has what `user.state` has under this key, and its key there."""
        is_alone = len(set(self.ranks)) == 1
        if not isinstance(key, Tensor):
            if is_alone or not self.ranks:
                return self.ranks[0].inner.state if self.ranks else self._common, key
        elif (place := self._places.get(id(key))) is not None:
            if is_alone and not any(place.layout):
                return self.ranks[0].inner.state, self.ranks[0].stand_ins[id(key)]
        else:
            self._params[id(key)], state = key, self._unsharded.get(id(key), {})
            parts = {name: value for name, value in state.items() if isinstance(value, Sharded)}
            if not any(any(value.layout) for value in parts.values()):
                state.update({name: value.shards[0] for name, value in parts.items()})
                self._agreed.update([id(key)] if parts else [])
                return self._unsharded, id(key)
        raise AutoparError(
            "this part of the optimizer's state is spread over the ranks of an autopar program",
            fix="optimizer.state_dict() or program.optimizer_state_dict() on every rank to read it,"
            " and optimizer.load_state_dict(...) to set it",
        )

    def state_keys(self) -> list[Any]:
        return [*(param for key, param in self._params.items() if self.held_state(key)), *self.common_state()]

    def _as_plain(self, gathered_on: str | None) -> defaultdict[Any, Any]:
        """It has the ranks' own tensors where those are whole. If any is cut, every rank must call this."""
        held = {param: state for key, param in self._params.items() if (state := self.held_state(key))}
        cut = [v for state in held.values() for v in state.values() if isinstance(v, Sharded) and any(v.layout)]

        def plain(value: Any) -> Any:
            if not isinstance(value, Sharded):
                return value
            return value.whole().to(gathered_on) if any(value.layout) else value.shards[0]

        with cut[0].executor.call("gathering the optimizer's state") if cut else contextlib.nullcontext():
            for param, state in held.items():
                if any(isinstance(value, Sharded) for value in state.values()):
                    held[param] = {name: plain(value) for name, value in state.items()}
        return defaultdict(dict, held | self.common_state())

    def _show(self, user: optim.Optimizer) -> None:
        if isinstance(user.state, TakenState):
            user.state = self._shown = self._as_plain("cpu")

    def _hide(self, user: optim.Optimizer, state_dict: object) -> None:
        if user.state is self._shown:
            user.state, self._shown = TakenState(self), None  # type: ignore[assignment]

    def arrange(
        self,
        user: optim.Optimizer,
        executor: Executor,
        params: Mapping[str, tuple[Tensor, Arrangement]],
        elementwise: bool,
    ) -> None:
        """Get ready to step these named parameters, held in these places."""
        if self._arranged_for is params:
            return
        for name, (param, _) in params.items():
            self._check_type(name, param)
            if key := misfit(user, self._unsharded.get(id(param), {}), param):
                raise PlanError(
                    f'the optimizer\'s {key} for "{name}" has not its shape, {list(param.shape)}',
                    fix="load the state of an optimizer with the same parameters, in the same order",
                )
        held = list(params.values())
        # It may count on a parameter's position in its group, so it gets those with no gradient too.
        if held and not elementwise:
            held = [(param, _uncut(held[0][1], executor)) for param in parameters_of(user)]
        elif not elementwise:
            held = [(param, place_of(executor, whole(executor.mesh))) for param in parameters_of(user)]
        moved = any(self._places.get(id(param), place) is not place for param, place in held)
        was_whole = any(isinstance(rank, WholeOptimizer) for rank in self.ranks)
        if moved or len(self.ranks) != len(executor.comms) or was_whole == elementwise:
            self._unsharded |= {
                key: (self._copy_of_state if was_whole else self.held_state)(key) for key in self._places
            }
            self._common = self.common_state()
            if elementwise:
                self.ranks = [RankOptimizer(user, executor.confirm) for _ in executor.comms]
            else:
                replicas = [comm.replica if held and is_apart(held[0][1].layout) else 0 for comm in executor.comms]
                shared = {each: WholeOptimizer(user, executor, count) for each, count in Counter(replicas).items()}
                self.ranks = [shared[each] for each in replicas]
            for index, rank in enumerate(dict.fromkeys(self.ranks)):
                rank.inner.state.update(copy.deepcopy(self._common) if index else self._common)
            self._places = {}
        for param, place in held:
            if id(param) not in self._places:
                self._adopt(param, place, executor)
        for rank, comm in zip(self.ranks, executor.comms):
            rank.by_name, rank.empty = {name: rank.stand_ins[id(param)] for name, (param, _) in params.items()}, {}
            rank.confirm = executor.confirm
            for name, (param, place) in params.items() if elementwise else ():
                if 0 in (shape := local_shape(param.shape, place.layout, comm.coordinates)):
                    rank.empty[name] = (torch.empty(shape, dtype=param.dtype, device=executor.device),) * 2
        self._arranged_for = params

    def before_step(self, user: optim.Optimizer, scaling: Scaling, key: int) -> None:
        """Read the groups' present settings. `key` is that of the step's random draws."""
        scaling.grad_norm = None  # It stays so if the step has no gradients.
        self._sent = [{key: v for key, v in group.items() if key != "params"} for group in user.param_groups]
        for rank in dict.fromkeys(self.ranks):
            rank.follow(user)
            rank.scaling, rank.key = scaling, key
            known = rank.stand_ins
            rank.inner.param_groups = [
                {**settings, "params": [known[id(param)] for param in group["params"] if id(param) in known]}
                for group, settings in zip(user.param_groups, self._sent)
            ]

    def after_step(self, user: optim.Optimizer) -> None:
        """Some optimizers keep values of their own in the groups, or in attributes such as a count of steps."""
        if isinstance(first := self.ranks[0], WholeOptimizer):
            for other in (other for other in self.ranks if other is not first):
                check_same_settings(first.inner, other.inner)
            if all(other is first for other in self.ranks):  # Replicas each keep their own.
                first.hand_back(user)
        for group, sent, stepped in zip(user.param_groups, self._sent, self.ranks[0].inner.param_groups):
            group.update({key: v for key, v in stepped.items() if key != "params" and v is not sent.get(key, ...)})
        vars(user).update({key: v for key, v in vars(self.ranks[0].inner).items() if isinstance(v, int | float | str)})
        for failure in (rank.failure for rank in self.ranks if rank.failure is not None):
            raise failure
        torch_private.count_as_stepped(user)

    def plain_state(self, user: optim.Optimizer, keep: bool = True) -> dict[Any, Any]:
        """A copy of `user.state` as one device would have it, on the CPU. Every rank calls this."""
        states: dict[Any, Any] = {}
        for param in parameters_of(user):
            if (state := self.whole_state(id(param))) and keep:
                states[param] = {key: v.cpu() if isinstance(v, Tensor) else v for key, v in state.items()}
        return states | copy.deepcopy(self.common_state())

    def state_dict(self, user: optim.Optimizer, state: Mapping[Any, Any]) -> dict[str, Any]:
        """What the optimizer's own method and hooks make of a `plain_state`. It shares only that state's tensors."""
        with self.lending(user, state):
            made = user.state_dict()
        return copy.deepcopy(made, {id(each): each for each in state.values()})

    @contextlib.contextmanager
    def lending(self, user: optim.Optimizer, state: Mapping[Any, Any]) -> Iterator[None]:
        """Inside, the user's optimizer has this state."""
        taken, user.state = user.state, defaultdict(dict, state)
        try:
            yield
        finally:
            user.state = taken

    def common_state(self) -> dict[Any, Any]:
        """What the optimizer keeps in its `state` under keys that are not parameters, such as a count of steps."""
        state: dict[Any, Any] = self.ranks[0].inner.state if self.ranks else self._common
        return {key: value for key, value in state.items() if not isinstance(key, Tensor)}

    def whole_state(self, key: int) -> dict[str, Any]:
        """The state of the parameter with this id, as the plain optimizer would have it."""
        state = self.storable_state(key)
        return {name: v.whole() if isinstance(v, Sharded) else copy.deepcopy(v) for name, v in state.items()}

    def storable_state(self, key: int) -> dict[str, Any]:
        """What the user's code has made of released weights, as SAM's `p.data.clone()`, is gathered by all ranks."""
        return {name: replaced(value, _gathered) for name, value in self.held_state(key).items()}

    def held_state(self, key: int) -> dict[str, Any]:
        """The same without copies: each tensor that is held in shards is a `Sharded`."""
        if key not in self._places:
            state = self._unsharded.get(key, {})
            # Adagrad makes its state at once, even for a model on the meta device.
            return {} if any(isinstance(value, Tensor) and value.is_meta for value in state.values()) else state
        states = [rank.inner.state.get(rank.stand_ins[key], {}) for rank in self.ranks]
        place, executor = self._places[key], self._executors[key]
        uncut = _uncut(place, executor).layout
        return {
            name: Sharded(executor, place.layout if value.ndim else uncut, [state[name] for state in states])
            if _is_per_element(value) or (isinstance(value, Tensor) and is_apart(uncut))
            else value
            for name, value in states[0].items()
        }

    def _copy_of_state(self, key: int) -> dict[str, Any]:
        """Ranks that have shared their state must not go on to step the same memory. Replicas keep their own."""

        def copied(value: Any) -> Any:
            if isinstance(value, Sharded) and is_apart(value.layout):
                return Sharded(value.executor, value.layout, [shard.clone() for shard in value.shards])
            return value.whole() if isinstance(value, Sharded) else copy.deepcopy(value)

        return {name: copied(value) for name, value in self.held_state(key).items()}

    def _check_type(self, name: str, param: Tensor) -> None:
        """The fused kernels trust that the state has its parameter's size."""
        now = param.shape, param.dtype
        if self._types.setdefault(id(param), now) != now:
            if any(rank.inner.state.get(rank.stand_ins.get(id(param), param)) for rank in self.ranks):
                raise PlanError(
                    f'"{name}" has another shape or dtype than its optimizer state',
                    fix="make a new optimizer, and parallelize again",
                )
            self._types[id(param)] = now

    def _adopt(self, param: Tensor, place: Arrangement, executor: Executor) -> None:
        state = self.storable_state(id(param))
        self._unsharded.pop(id(param), None)
        self._places[id(param)], self._executors[id(param)], self._params[id(param)] = place, executor, param
        is_agreed = id(param) in self._agreed
        values: dict[str, Sequence[Any]] = {
            name: value.laid_out(place if value.shape else _uncut(place, executor), executor)
            if isinstance(value, Sharded)
            else own_shards(value if is_agreed else executor.from_rank(value, 0), place.layout, executor)
            if _is_per_element(value)
            else [_moved(value, executor.device) for _ in self.ranks]
            for name, value in state.items()
        }
        for rank, index in {rank: index for index, rank in enumerate(self.ranks)}.items():
            stand_in = torch.nn.Parameter(blank(param, executor.device), param.requires_grad)
            rank.stand_ins[id(param)] = stand_in
            if state:
                rank.inner.state[stand_in] = {name: each[index] for name, each in values.items()}


def _uncut(place: Arrangement, executor: Executor) -> Arrangement:
    return place_of(executor, tuple(None if isinstance(each, Cut) else each for each in place.layout))


def _gathered(value: Tensor) -> Tensor:
    return value.plain() if isinstance(value, ShardTensor) else value


def _is_per_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


_SHARDED: weakref.WeakKeyDictionary[optim.Optimizer, ShardedOptimizer] = weakref.WeakKeyDictionary()


def sharded_optimizer(user: optim.Optimizer) -> ShardedOptimizer:
    """Take over the optimizer's state, if no program has yet."""
    if user not in _SHARDED:
        _SHARDED[user] = ShardedOptimizer(user)
    elif not isinstance(user.state, TakenState):
        _SHARDED[user].take_state(user)
    return _SHARDED[user]
