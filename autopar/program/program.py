"""`Program`: what `parallelize` returns."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.utils.data import DataLoader, IterableDataset

from autopar.cost.estimate import Estimate
from autopar.errors import PlanError, SpecError
from autopar.export import Exportable, export
from autopar.ir.emitted import Collective
from autopar.ir.records import KEY, input_of, type_of
from autopar.layout import Mesh, Shape
from autopar.layout.spec import UserSpec, spec_of
from autopar.passes.driver import CompiledStep
from autopar.passes.emit import emit_startup
from autopar.program.agreement import Prepared
from autopar.program.engine import Engine
from autopar.program.ordinary import OrdinaryLoop
from autopar.program.own_batch import check_same_batch
from autopar.program.replicas import check_replica
from autopar.rank.layouts import local_shape
from autopar.rank.update.kinds import OptimizerList, members_of
from autopar.report.explain import explain
from autopar.report.fallbacks import Fallback, fallbacks
from autopar.report.page import notebook_html, write_report
from autopar.report.verify import Verification, verify
from autopar.runtime import checkpoint
from autopar.runtime.allocator import no_garbage_collection
from autopar.runtime.checkpoint.contents import has_no_value
from autopar.runtime.control.preemption import DEFAULT_SIGNALS
from autopar.runtime.data.indexed import IndexedLoader
from autopar.runtime.data.loader import ShardedLoader
from autopar.runtime.data.parts import check_padding, data_position
from autopar.runtime.data.stream.loader import StreamLoader
from autopar.runtime.optimizer import sharded_optimizer
from autopar.runtime.state.sharded_state import sharded_state
from autopar.runtime.weights.saving import save_weights
from autopar.trace.batch import signature_of
from autopar.trace.eager import run_eagerly
from autopar.trace.source import nearest_names

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _running(method: Callable[Concatenate[Program, _P], _R]) -> Callable[Concatenate[Program, _P], _R]:
    """For a method that uses the state. Signals take effect before or after it."""

    @functools.wraps(method)
    def call(self: Program, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return self._engine.call(method.__name__, lambda: method(self, *args, **kwargs))

    return call


class Program:
    """A compiled training step, and the state that it owns. Make one with `parallelize`.

    Every rank calls the running methods with the same arguments: the whole batch, as the loss takes it. Results are
    whole tensors, the same on every rank. The inspecting methods work for any rank, from any process.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._loop = engine, OrdinaryLoop(engine)

    @property
    def mesh(self) -> Mesh:
        """The mesh that the program runs on, with every size filled in."""
        return self._engine.compiler.mesh

    @property
    def compiles(self) -> int:
        """How many times it has compiled a step. Sizes that a compile with symbols serves add none."""
        return self._engine.compiler.compiles

    @property
    def grad_norm(self) -> Tensor | None:
        """The latest step's global gradient norm, before clipping. It is measured only with `clip_norm` or fp16."""
        return self._engine.scaling.grad_norm

    @property
    def loss_scale(self) -> float | None:
        """With fp16: what the next step multiplies the loss by. It halves after an overflow."""
        return self._engine.scaling.loss_scale

    # Running

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the loss returns, for an ordinary loop: `backward` adds to the weights' gradients, which stay sharded.

        Under `torch.no_grad()` it is `evaluate`.
        """
        # All ranks must agree to stop, and one of them alone may call a wrapped module for a sample.
        may_stop = torch.is_grad_enabled() or not self._engine.compiler.options.own_batch
        return self._engine.call("forward", lambda: self._loop.forward(args, kwargs), may_stop)

    @_running
    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Forward, backward and the optimizer's update. Returns what the loss returns."""
        engine = self._engine
        if engine.optimizer is None:
            raise PlanError("step needs an optimizer", fix="parallelize(..., optimizer=...), or value_and_grad(batch)")
        return engine.run("step", "train", engine.loss, engine.batch(args, kwargs), engine.optimizer)[0]

    @_running
    def value_and_grad(self, /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor | None]]:
        """What the loss returns, and each trained parameter's whole gradient: None if the loss does not use it."""
        return self._engine.run("value_and_grad", "train", self._engine.loss, self._engine.batch(args, kwargs))

    @_running
    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The forward pass alone, in the modules' present train or eval mode."""
        return self._engine.run("evaluate", "evaluate", self._engine.loss, self._engine.batch(args, kwargs))[0]

    def function(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Compile another function on the same state: a prediction, a metric, or an update in place.

        It runs without gradients, unless it takes one itself, with `torch.autograd.grad`.

        Call what this returns as you would call `fn`, on every rank.
        """
        if not callable(fn):
            raise SpecError(f"function takes a callable, not {type(fn).__name__}", fix="program.function(predict)")
        engine, signature, name = self._engine, signature_of(fn), getattr(fn, "__name__", type(fn).__name__)

        @functools.wraps(fn, updated=())
        def compiled(*args: Any, **kwargs: Any) -> Any:
            return engine.call(
                "function", lambda: engine.run(name, "function", fn, engine.batch(args, kwargs, signature))[0]
            )

        return compiled

    @_running
    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Run the batch as planned and on one device, changing nothing.

        The report is true if the two agree to rounding. Otherwise it names the first operation that differs, and its
        line. Every rank holds the whole model meanwhile.
        """
        batch = self._engine.batch(args, kwargs)
        if is_apart := self._engine.compiler.options.own_batch and self.data_size > 1:
            check_same_batch(self._engine.connected(), batch.tensors)

        def prepare() -> Prepared:
            compiled = self._engine.trace("train", self._engine.loss, batch)
            return [compiled], [self._engine.compiler.plan(compiled, None)]

        with self._engine.calling("verify", batch, prepare) as ([compiled], [plan]), torch.inference_mode(False):
            traced, executor = compiled.traced, self._engine.connected()
            values = self._engine.whole_inputs(traced, batch)
            if is_apart:  # Each data rank has draws of its own.
                values[KEY] = executor.from_rank(values[KEY], 0)
            eagerly = functools.partial(run_eagerly, self._engine.loss, traced, plan.graph, batch)
            return verify(plan, compiled.graph, executor, values, traced.written, eagerly, len(traced.result.paths))

    @_running
    def state_dict(self, rank: int | None = None, replica: int | None = None) -> dict[str, Tensor]:
        """Whole CPU copies of the parameters and buffers, for the plain model's `load_state_dict`.

        With `rank`, only that rank receives them, and the others get an empty dict. In a decentralized run they are the
        replicas' average, or those of one `replica`.
        """
        check_replica(replica, self._engine.replicas)
        executor, wholes = self._engine.connected(), {}
        keep = executor.receives(rank)
        which = "" if replica is None else f", replica={replica}"
        with self._engine.started(f"state_dict(rank={rank}{which})"):
            for state in (state for state in self._engine.compiler.params.states() if state.saved):
                value = sharded_state(state.tensor).sharded(executor).whole(replica)
                wholes[id(state.tensor)] = value.cpu() if keep else None
        return self._engine.compiler.params.state_dict(wholes) if keep else {}

    @_running
    def optimizer_state_dict(self, rank: int | None = None) -> Any:
        """The optimizer's state as whole CPU tensors, for the plain optimizer's `load_state_dict`; a list for a list.

        With `rank`, only that rank receives it, and the others get an empty dict.
        """
        given, executor = self._engine.optimizer, self._engine.connected()
        if given is None:
            raise PlanError("this program has no optimizer", fix="optimizer=..., or the optimizer's own state_dict()")
        keep, users = executor.receives(rank), members_of(given)
        with self._engine.started(f"optimizer_state_dict(rank={rank})"):
            states = [sharded_optimizer(user).plain_state(user, keep) for user in users]
        made = [sharded_optimizer(user).state_dict(user, state) if keep else {} for user, state in zip(users, states)]
        return made if isinstance(given, OptimizerList) else made[0]

    @_running
    def gather(self, rank: int | None = None) -> None:
        """Put whole, current weights back into the model, on every rank or on one.

        The next call takes them from there, changes included, and releases them again.
        """
        executor = self._engine.connected()
        executor.receives(rank)
        with self._engine.started(f"gather(rank={rank})"):
            for state in self._engine.compiler.params.states():
                sharded_state(state.tensor).give_back(executor, rank)

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the model has its whole, current weights, and a wrapped one runs eagerly. Every rank enters it.

        Changes are kept, whether every rank makes the same or one makes them alone. It may be nested.
        """
        return self._engine.gathering.block(self._engine)

    @_running
    def save_weights(
        self, folder: str | os.PathLike[str], module: nn.Module | str | None = None, trained_only: bool = False
    ) -> None:
        """Write the state dict, or that of one `module` among `params`, as safetensors. Every rank calls this.

        No rank holds more than one file's tensors. A transformers model also gets its config. `trained_only` leaves out
        what is frozen, and makes a peft model's folder an adapter.
        """
        executor, params = self._engine.connected(), self._engine.compiler.params
        model = params.module(module)
        with checkpoint.calling(executor, "save_weights", folder) as path, torch.no_grad():
            self._engine.start()
            values = params.state_dict({}) if model is None else model.state_dict(keep_vars=True)
            save_weights(path, model, values, params.states(), trained_only, executor)

    @_running
    def save(self, path: str | os.PathLike[str], extra: Any = None) -> None:
        """Write all state, the optimizer's and the random state too, to the folder `path`. Each rank writes its part.

        An earlier checkpoint there is replaced atomically. `extra` is rank 0's, and may hold plain values and tensors.
        """
        self._engine.save(path, extra)

    def save_on_signal(
        self, path: str | os.PathLike[str], extra: Any = None, signals: Iterable[int] = DEFAULT_SIGNALS
    ) -> None:
        """When any rank gets one of `signals`, all finish the same step. Their next call saves, and exits.

        It raises `SystemExit(128 + number)`. Drawing a batch from a sharded loader counts as a call. `extra` is as for
        `save`, or a function that returns it. Every rank calls this.
        """
        self._engine.calls.save_on_signal(self._engine, path, extra, signals)

    @_running
    def load(self, path: str | os.PathLike[str]) -> Any:
        """Go on from a checkpoint that was saved on any mesh, and return its `extra`. This takes the place of startup.

        After a `CheckpointError`, the program is as it was.
        """
        return self._engine.load(path)

    # Data

    @property
    def data_rank(self) -> int:
        """Which part of each batch this process reads. Tensor-parallel peers have the same one."""
        return self._engine.data_position()[0]

    @property
    def data_size(self) -> int:
        """In how many parts a batch is read: the size of `dp`, or 1 when this process holds all ranks."""
        return self._engine.data_position()[1]

    def shard_loader(
        self, loader: DataLoader[Any], pad: Any = None, pad_side: str = "right", by_rows: bool | None = None
    ) -> ShardedLoader:
        """Wrap a `DataLoader` of global batches. The loss gets the batches that one device would get.

        A rank loads only its own samples with torch's default collator, or if `by_rows` says that the collator treats
        each sample alone, up to `pad`. The first batch is then checked against the whole one.
        `pad` and `pad_side` are as for `local`. The result has `state_dict` and `load_state_dict`.
        For a wrapped module, each data rank collates its own samples, and gets plain tensors.
        """
        engine = self._engine
        kind = StreamLoader if isinstance(getattr(loader, "dataset", None), IterableDataset) else IndexedLoader
        padding, own_batch = check_padding(pad, pad_side), engine.compiler.options.own_batch
        return kind(loader, engine.connected, engine.calls.fetching, padding, by_rows, own_batch)

    # Inspecting

    def compile(self, /, *args: Any, **kwargs: Any) -> Program:
        """Compile the step for a batch like this one, which may be on the meta device. Returns the program."""
        engine = self._engine
        with engine.compiler.alone() if engine.has_peers else contextlib.nullcontext():
            engine.compile(engine.batch(args, kwargs))
        return self

    def graph(self, rank: int) -> fx.GraphModule:
        """The step that `rank` runs; without an optimizer, as far as the gradients. Print its `code`."""
        plan = self._plan("graph", rank)
        with no_garbage_collection():
            return plan.rank(rank).module()

    def startup_graph(self, rank: int) -> fx.GraphModule:
        """Which part of each parameter and buffer `rank` takes at startup."""
        return emit_startup(self._plan("startup_graph").graph, rank)

    def spec(self, name: str) -> UserSpec:
        """The completed spec of a parameter, buffer or batch tensor."""
        graph, node = self._plan("spec").graph, self._placeholder(name)
        return spec_of(graph.input_layouts[input_of(node)], type_of(node).ndim, graph.mesh)

    def local_shape(self, name: str, rank: int) -> Shape | None:
        """The shape of a parameter, buffer or batch tensor as `rank` stores it, or None if it is on another stage."""
        graph, described = self._plan("local_shape", rank).graph, input_of(self._placeholder(name))
        node, at = (
            next(each for each in graph.placeholders if input_of(each) == described),
            graph.mesh.coordinates(rank),
        )
        return torch.Size(local_shape(type_of(node).shape, graph.stored(node), at)) if graph.runs_on(node, at) else None

    def collectives(self, rank: int) -> list[Collective]:
        """One record for each collective that `rank` calls in a step, in order."""
        return list(self._plan("collectives", rank).rank(rank).collectives)

    def fallbacks(self) -> list[Fallback]:
        """The ops that run replicated for want of a rule, with the bytes gathered for each.

        An op that torch can decompose, or that no cut reaches, is not among them.
        """
        return fallbacks(self._plan("fallbacks").graph)

    def explain(self) -> str:
        """The plan as a short text: each tensor's spec and each collective, with where they come from."""
        plan = self._plan("explain")
        return explain(plan.graph, plan.rank)

    def estimate(self) -> Estimate:
        """The predicted `step_seconds`, `peak_bytes` and `comm_bytes` of the worst rank, on the strategy's cluster."""
        return self._plan("estimate").estimate

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as one HTML page that needs no other file."""
        write_report(path, functools.partial(self._plan, "report"))

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write each rank's step as Python source, with a driver that trains with torch alone."""
        engine, graph = self._engine, self._plan("export", 0).graph
        latest = engine.inspected[0]
        key, traced = latest.key, latest.traced
        if graph.own_batch or key.awaits_backward:
            fix = "ap.parallelize with the loss" if graph.own_batch else "program.compile(batch) first"
            raise PlanError("export writes a whole step, and the latest call was the ordinary loop's", fix=fix)

        def start() -> dict[str, Any]:
            if engine.awaits_startup or not any(has_no_value(state.tensor) for state in traced.states):
                engine.start()
            return engine.scalars()

        call = key.use, engine.signature, key.signature, key.firsts, key.default_dtype
        training = engine.optimizer, engine.scaling, bool(engine.replicas)
        general = engine.compiler.general_step(latest)
        step = Exportable(graph, traced, *call, engine.device, *training, general, latest.numbers, latest.values)
        export(folder, step, engine.connected, start)

    def _repr_html_(self) -> str | None:
        return notebook_html(functools.partial(self._plan, "a notebook")) if self._engine.inspected else None

    def __repr__(self) -> str:
        return f"<autopar.Program on {self.mesh!r}>"

    def _plan(self, method: str, rank: int | None = None) -> CompiledStep:
        engine = self._engine
        if not engine.inspected:
            raise PlanError(f"{method} needs a compiled step", fix="program.compile(batch), or inputs= in parallelize")
        replica = data_position(self.mesh, rank)[0] if len(engine.inspected) > 1 else 0
        compiled = engine.inspected[replica]
        return engine.compiler.plan(compiled, engine.end_of(compiled))

    def _placeholder(self, name: str) -> fx.Node:
        names = self._engine.inspected[0].traced.names
        for node, aliases in names.items():
            if name in aliases:
                return node
        known = [alias for aliases in names.values() for alias in aliases]
        raise SpecError(f'there is no tensor called "{name}"', fix=nearest_names(str(name), known))
