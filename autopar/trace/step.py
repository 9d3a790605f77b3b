"""Traces one call of the user's function, and its backward."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from autopar.errors import AutoparError, TraceError
from autopar.ir.graph import Ending, ShardedGraph
from autopar.ir.nodes import descendants
from autopar.ir.overlaps import refuse_overlaps
from autopar.ir.parts import part_sizes
from autopar.ir.records import Input, input_of
from autopar.layout import Mesh
from autopar.layout.sizes import Size, TooSpecific
from autopar.layout.substitution import differs_by_part
from autopar.torch_private import checkpoints
from autopar.trace import source
from autopar.trace.backward import Backward, with_history_like
from autopar.trace.batch import Batch, Template
from autopar.trace.carried import CarriedTensors, differentiable_stores, is_small
from autopar.trace.causal import simplify_attention
from autopar.trace.counters import written_entries
from autopar.trace.ending import add_outputs, checked_result, loss_in, name_borrowed, name_modules
from autopar.trace.functions import has_sparse_gradient, intercepting
from autopar.trace.hidden import HiddenReads
from autopar.trace.marks import TRACING, marks_of
from autopar.trace.own_gradients import GradientUse, noticing_gradients, taking_back, with_gradients_if_taken
from autopar.trace.params import Params
from autopar.trace.parts import independent_parts, loss_index, run_in_parts
from autopar.trace.prologue import AwaitsStartup
from autopar.trace.python import Watcher, take_back
from autopar.trace.reads import Reader, check_symbols
from autopar.trace.regions import Regions, matching_modules
from autopar.trace.rows import DealtRows, undealt_rows
from autopar.trace.symbols import kept_numbers, settle_sizes, with_symbols
from autopar.trace.traced import Options, Traced, Use
from autopar.trace.tracer import Tracer
from autopar.tree import Tree


def trace_step(
    function: Callable[..., Any],
    params: Params,
    batch: Batch,
    options: Options,
    use: Use,
    template: Template | None = None,
    runs: list[Watcher] | None = None,
    part: Size | None = None,
) -> Traced:
    """Record `function` on fake tensors. The user's objects are left as they were, whatever happens.

    With a `template`, its symbols stand for the batch's sizes, and `part` for the rows of unequal independent
    microbatches. That raises `TooSpecific` if the step cannot take them.
    Each run of the user's code is added to `runs`.
    """
    with contextlib.ExitStack() as ending:
        once = functools.partial(_trace_once, function, params, batch, options, use, template, part, ending, runs)

        def trace_again(left: Collection[Tensor]) -> CarriedTensors:
            derived = batch.derived
            _, second = once(left=left)
            batch.derived = derived
            take_back(second.watcher)
            return second

        may_record = use == "function" and torch.is_grad_enabled()
        once, (traced, carried) = with_gradients_if_taken(once) if may_record else (once, once())
        differs = bool(traced.changes.reason) or (traced.reads_each_part and not traced.guards.always)
        if part is not None:
            _check_one_trace_serves(traced, part, differs)
        if traced.graph.microbatches > 1 and differs and not traced.changes.are_spent:
            once = functools.partial(once, in_turn=True)  # Each part finds another state, or reads other values.
            traced, carried = once()
        # A step that draws from Python's generator, or changes an array, must not run twice for one call.
        can_repeat = not (traced.guards.always or traced.changes.are_spent)
        if traced.graph.microbatches > 1 and not can_repeat:
            raise TraceError(
                f"independent microbatches repeat one trace, but {traced.guards.always or traced.changes.reason}",
                at=carried.source,
                fix="draw with torch, and keep what changes in a buffer",
            )
        carried.check(trace_again if can_repeat else None)
    check_symbols(traced.prologue, template)
    return traced


def _check_one_trace_serves(traced: Traced, part: Size, differs: bool) -> None:
    """For unequal parts."""
    if differs:
        raise TooSpecific(traced.changes.reason or "Python reads what differs between the parts")
    if differs_by_part([size for _, size in traced.numbers.values()]):
        raise TooSpecific("the step stores or returns the number of a part's rows")
    if (broken := part.sizes.broken_by_parts()) is not None:
        raise TooSpecific(f"the step needs {broken}")


def _trace_once(
    function: Callable[..., Any],
    params: Params,
    batch: Batch,
    options: Options,
    use: Use,
    template: Template | None,
    part: Size | None,
    ending: contextlib.ExitStack,
    runs: list[Watcher] | None,
    left: Collection[Tensor] = (),
    in_turn: bool = False,
    gradient_use: GradientUse = "none",
) -> tuple[Traced, CarriedTensors]:
    options = _options_for(use, batch, options)
    regions = Regions(matching_modules(options.strategy.recompute_patterns, params.named_modules()))
    sizes = template.sizes if template else None if part is None else part.sizes
    graph = ShardedGraph(fx.Graph(), Mesh(dp=1), options.device, options.strategy, sizes=sizes)
    graph.own_batch = options.own_batch
    reader = Reader(graph, batch, template)
    tracer = Tracer(graph, reader, regions, [module for _, module in params.modules], left)
    ending.callback(tracer.expire)

    # Parts share one trace, which the graph repeats. Unequal ones that lack a symbol are traced one after another.
    parts = independent_parts(options.strategy, batch)
    graph.microbatches = 1 if (batch.rows % parts and part is None) or in_turn else parts
    graph.part_rows = part_sizes(batch.rows, parts) if graph.microbatches > 1 else ()

    states = params.states()
    owned = {tracer.state(state.tensor, Input(state.name, "state")): state for state in states}
    chosen = [node for node, state in owned.items() if state.chosen]
    trained = [node for node in chosen if tracer.stand_ins[node].requires_grad]
    weights = (node for node, state in owned.items() if node in trained or isinstance(state.tensor, nn.Parameter))
    graph.parameters = frozenset(input_of(node) for node in weights)
    given = _batch_placeholders(tracer, batch, template, part)
    names: dict[fx.Node, Sequence[str]] = {node: state.names for node, state in owned.items()}
    names.update(zip(given, batch.names()))

    hidden = HiddenReads(batch.tree)
    roots = [*(module for _, module in params.modules), *batch.tree.objects, *hidden.objects]
    watcher = Watcher(function, roots, is_traced=tracer.has_met)
    tracer.quietly = watcher.paused
    if runs is not None:
        runs.append(watcher)
    backward = Backward(tracer, chosen, given, options.precision)
    dealt = [node for node, tensor in given.items() if (batch.of_all or batch).has_rows(tensor)]
    if parts > 1 or batch.of_all:
        tracer.checks = DealtRows(tracer, dealt, given).checks()
    unequal_parts, results = parts // graph.microbatches, list[fx.Node]()
    stored_starts: dict[int, tuple[Tensor, fx.Node]] = {}  # By provisional positions, after those of the results.
    rebased: dict[int, int] = {}

    def run(index: int, tensors: list[Tensor], share: float) -> Any:
        tracer.begin_part(index)
        with watcher.paused():
            if is_linked := batch.awaits_backward and parts == 1:
                tensors = list(map(with_history_like, tensors, given.values()))
            histories = [each.grad_fn for each in tensors]
        with options.autocast():
            returned = batch.call(function, tensors)
        with watcher.paused():
            needs_loss = use == "train" and (parts > 1 or not batch.awaits_backward)
            loss = loss_in(returned, function) if needs_loss else None
            made = checked_result(returned, function).tensors
            results[:] = [tracer.read(tracer.swap(tensor)) for tensor in made]
            starts = {at: each for at, each in enumerate(made) if parts == 1 or at == loss_index(returned, made)}
            if is_linked:
                changed = [at for at, each in enumerate(tensors) if each.grad_fn is not histories[at]]
                rebased.update(zip(changed, itertools.count(len(made))))
                others = [*map(tensors.__getitem__, changed), *differentiable_stores(watcher, tracer)]
                stored = dict(enumerate(others, len(made)))
                stored_starts.update({at: (each, tracer.read(each)) for at, each in stored.items()})
                starts |= stored
            share = share / graph.microbatches if part is None else tracer.for_torch(part) / batch.rows
        if batch.awaits_backward:
            backward.add_incoming(tracer.swap(starts), share)
        elif loss is not None:
            backward.add(tracer.swap(loss), share)
        return returned

    with_grad = gradient_use == "recorded" or use == "train" or (use == "evaluate" and torch.is_grad_enabled())
    with (
        _explaining(undealt_rows(batch) if parts > 1 or batch.of_all else {}),
        _repeatable(watcher),
        taking_back(watcher),
        with_symbols(graph, watcher),
        hidden.watching(),
        _tracing(tracer, watcher),
        torch.set_grad_enabled(with_grad),
        noticing_gradients(gradient_use),
    ):
        returned = run_in_parts(batch, [tracer.stand_ins[node] for node in given], unequal_parts, run)
        with watcher.paused():
            result = Tree(returned)
            graph.loss_index = loss_index(returned, result.tensors)
            if unequal_parts > 1:
                results[:] = map(tracer.read, result.tensors)
        gradients = backward.gradients()
        with watcher.paused():
            outside = backward.outside_gradients(dealt)
    if unequal_parts > 1 and not in_turn:
        problem = f"{batch.rows} rows make {parts} unequal independent microbatches, which do not overlap here"
        fix = "a batch that divides, or x.shape[0] for len(x) and at least two rows of each part for each data rank"
        source.warn(problem, fix=fix)

    kept = kept_numbers(graph, watcher, returned)
    hidden.keep_attributes(batch.tree, watcher.tensor_names)
    carried = CarriedTensors(tracer, watcher, source.definition(function))
    carried.refuse_attached(tracer.real.values() if use == "train" else ())
    # The step may freeze or unfreeze weights, which then stay so.
    flipped = [
        node for node, state in owned.items() if tracer.stand_ins[node].requires_grad != state.tensor.requires_grad
    ]
    trained = [node for node in chosen if node in flipped or tracer.stand_ins[node].requires_grad]
    entries = written_entries(watcher, carried.cached, sets_up=bool(flipped))
    stores, next_values = carried.stores(), carried.next_values
    reader.refuse_trained_state(next_values)
    for node in flipped:
        stores.changes.add(functools.partial(owned[node].tensor.requires_grad_, tracer.stand_ins[node].requires_grad))
    names.update({node: [input_of(node).name] for node in tracer.derived.values()})
    name_borrowed(tracer, watcher, names)
    if batch.awaits_backward:
        carried.refuse_history(tracer.stand_ins)
    name_modules(tracer, [*params.modules, *watcher.modules])
    backward.refuse_repeated_hooks(regions.reentrant)
    sparse = [input_of(node).name for node in gradients if has_sparse_gradient(tracer.stand_ins[node])]
    changing = {input_of(node) for node in (*trained, *next_values)}
    refuse_overlaps({input_of(node): state.tensor for node, state in owned.items()}, changing)
    unstored = {id(each): value for each, value in stored_starts.values() if id(each) not in carried.small}
    last = {key: at for at, key in enumerate([*unstored, *carried.small], len(results) + len(outside))}
    final = {at: last[id(each)] for at, (each, _) in stored_starts.items()}
    graph.is_linear = tracer.backward_is_torchs
    graph.incoming = {final.get(index, index): input_of(node) for index, node in backward.incoming.items()}
    if batch.awaits_backward:  # Until autograd says otherwise.
        graph.ending = Ending(frozenset({graph.loss_index} & graph.incoming.keys() or graph.incoming))  # type: ignore[arg-type]
    late = descendants(backward.incoming.values()) if carried.small or next_values else set()
    further = [*outside.values(), *unstored.values(), *carried.small.values()]
    large = {value for value in carried.small.values() if graph.own_batch and value not in late and not is_small(value)}
    graph.written = add_outputs(
        graph, results, further, large - {*outside.values()}, gradients, next_values, carried.source
    )
    settle_sizes(graph, carried)
    prologue, batch.derived = reader.finish()
    simplify_attention(graph)
    marks = [(node, mark) for node, tensor in (tracer.real | given).items() for mark in marks_of(tensor)]
    tracer.forget_tensors()
    traced = Traced(
        graph=graph,
        states=states,
        tensors={input_of(node): tensor for node, tensor in tracer.real.items()},
        batch=[input_of(node) for node in given],
        names=names,
        marks=marks + tracer.marks,
        result=result,
        trained=[input_of(node).name for node in trained],
        written=graph.written,
        entries=entries,
        receivers=[input_of(node) for node in outside],
        rebased={index: final[at] for index, at in rebased.items()},
        late_stores=[last[key] for key, value in carried.small.items() if value in late],
        late_writes=[input_of(node) for node, value in next_values.items() if value in late],
        sparse=sparse,
        guards=watcher.guards(reader.probes),
        hidden=hidden,
        changes=stores.changes,
        stores=stores,
        memory_use=(memory_use := tracer.reads_batch_memory()),
        memory_orders=batch.memory_orders(memory_use),
        options=options,
        roots=roots,
        numbers={id(each): (each, tracer.size_of(each)) for each in (*kept, *stores.changes.amounts)},
        prologue=prologue,
        derived=[input_of(node) for node in tracer.derived.values()],
        reads_each_part=reader.differs_between_parts(next_values),
        is_linear=tracer.backward_is_torchs and late.isdisjoint(carried.small.values()),
    )
    if sizes and memory_use == "strides" and not batch.is_fresh():
        raise TooSpecific("the step depends on the strides of the batch")
    return traced, carried


def _options_for(use: Use, batch: Batch, options: Options) -> Options:
    """Independent microbatches are for the loss alone, and `sync` for a replica's part of a batch."""
    independent = options.strategy.independent_microbatches and use != "function"
    sync = options.strategy.sync if batch.of_all else None
    return replace(options, strategy=replace(options.strategy, independent_microbatches=independent, sync=sync))


def _batch_placeholders(
    tracer: Tracer, batch: Batch, template: Template | None, part: Size | None
) -> dict[fx.Node, Tensor]:
    """One for each tensor of the batch, with the tensor that the user passed and may have marked."""
    given, repeats = {}, tracer.graph.microbatches
    part_rows: Any = batch.rows // repeats if part is None else part
    shapes = template.shapes if template else [tuple(tensor.shape) for tensor in batch.tensors]
    for tensor, passed, aliases, shape in zip(batch.tensors, (batch.of_all or batch).tensors, batch.names(), shapes):
        rows = part_rows if repeats > 1 and batch.has_rows(tensor) else None
        given[node := tracer.placeholder(tensor, Input(aliases[0], "batch"), rows, shape)] = passed
        tracer.reader.note_input(node, len(given) - 1, tracer.stand_ins[node])
        if rows is None:  # A slice has no Python attributes.
            own = vars(tracer.stand_ins[node])
            own.update({name: each for name, each in vars(tensor).items() if name not in own})
    return given


@contextlib.contextmanager
def _tracing(tracer: Tracer, watcher: Watcher) -> Iterator[None]:
    if TRACING.get() is not None:
        raise TraceError("a program was called inside a traced function", fix="call the model itself there")
    token = TRACING.set(tracer)
    try:
        with (
            torch.inference_mode(False),
            checkpoints.without_saving_hooks(),
            tracer.faking(),
            tracer,
            intercepting(tracer.swap),
            tracer.watching_strides(),
            watcher,
        ):
            yield
    finally:
        TRACING.reset(token)
        torch.clear_autocast_cache()


@contextlib.contextmanager
def _repeatable(watcher: Watcher) -> Iterator[None]:
    """A trace that needs values which startup has yet to load is made again after that."""
    try:
        yield
    except AwaitsStartup as error:
        take_back(watcher)
        if watcher.volatile:
            raise TraceError(
                f"Python reads a tensor that startup has not loaded yet, after {watcher.volatile}",
                **source.blame(error),
                fix="call program.state_dict() before the first step, which runs startup",
            ) from None
        raise


@contextlib.contextmanager
def _explaining(cause: dict[str, str]) -> Iterator[None]:
    """Every failure becomes a `TraceError` with the user's line. `cause` has a likely one, and its fix."""
    try:
        yield
    except TraceError as error:
        located = TraceError(error.message, **({} if "at" in error.details else source.blame(error)), **error.details)
        raise located.with_traceback(error.__traceback__) from None
    except (AutoparError, TooSpecific):
        raise
    except Exception as error:
        first_line = (str(error).strip().splitlines() or [""])[0]
        fix = "run the function eagerly on this batch; if that works, use ops that need no tensor's values here"
        problem = f"tracing failed with {type(error).__name__}: {first_line}"
        raise TraceError(problem, **source.blame(error), **(cause or {"fix": fix})) from error
