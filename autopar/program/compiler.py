"""From a call's batch to its plan: traces and compiles once for each signature, and keeps the latest few."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import optim

from autopar import progress
from autopar.errors import PlanError
from autopar.export import GeneralStep
from autopar.ir.graph import Ending, ShardedGraph
from autopar.ir.instances import has_part_symbol, instance
from autopar.layout import Mesh
from autopar.layout.sizes import Size, Sizes, TooSpecific
from autopar.passes.driver import CompiledStep
from autopar.planner import Trial
from autopar.planner.recompute import Unit, with_recompute
from autopar.program import advice
from autopar.program.auto_plan import AutoPlanner
from autopar.program.cache import Cache
from autopar.program.compiled import Compiled, Key, properties_of
from autopar.program.ends import StepEnd, plan_key, refuse_strangers, update_of
from autopar.program.fit import MemoryFit
from autopar.program.kept_layouts import KeptLayouts
from autopar.program.varying import Varying
from autopar.rank.containers import dotted
from autopar.rank.update.kinds import check_steppable
from autopar.rank.update.scaling import Scaling
from autopar.runtime.allocator import no_garbage_collection
from autopar.trace.batch import Batch, ReadSite, Template
from autopar.trace.marks import pin_changes
from autopar.trace.params import Params
from autopar.trace.parts import independent_parts
from autopar.trace.python import Watcher
from autopar.trace.rows import Dealing
from autopar.trace.specs import Specs
from autopar.trace.step import trace_step
from autopar.trace.symbols import prepare_plain_trace
from autopar.trace.traced import Options, Traced, Use

WARN_AT_COMPILE = 9
_LOG = logging.getLogger("autopar")


class _NewTrace(NamedTuple):
    traced: Traced
    template: Template | None
    first: Trial | CompiledStep | None
    """The planner's choice or else the plan, if it took one to show that the symbols hold."""


class Compiler:
    def __init__(
        self, params: Params, specs: Specs, options: Options, optimizer: optim.Optimizer | None, scaling: Scaling
    ) -> None:
        self.params, self.specs = params, specs
        self.options, self.optimizer, self.scaling = options, optimizer, scaling
        self.awaits_planner = options.strategy.auto
        """The layouts that it chooses for the first step hold for later ones too."""
        self.first_of: Callable[[Any], Any] | None = None
        """Where ranks plan for batches of their own: from each one's value to the first one's."""
        self.cache = Cache()
        self.varying = Varying(None)
        self.compiles = 0
        self._is_alone = False
        self._read_otherwise: dict[ReadSite, Any] = {}
        """The numbers of the present call for which earlier traces do not hold."""
        self._why_plain: str | None = None
        """Why the latest attempt with symbols failed."""
        self.layouts, self._dealing = KeptLayouts(), Dealing()
        self._in_turn: set[Hashable] = set()
        """The families whose unequal microbatches share no trace, since the ranks' plans with symbols differed."""
        self._traces: Counter[tuple[int, Use]] = Counter()
        self._pin_changes = pin_changes()

    @property
    def mesh(self) -> Mesh:
        return self.specs.mesh or self.specs.default_mesh

    def trace(self, function: Callable[..., Any], batch: Batch, use: Use) -> Compiled:
        entries = self.cache.entries
        if self._pin_changes != pin_changes():
            self._pin_changes = pin_changes()
            if entries:
                advice.warn_of_late_pins(entries[0].traced.graph, self.params.named_modules())
        kind = self.options.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        with_grad = use != "train" and torch.is_grad_enabled()
        signature = batch.tree.signature, batch.firsts
        key = Key(
            use, batch.of_all is None, with_grad, batch.awaits_backward, autocast, torch.get_default_dtype(), *signature
        )
        if not self._is_alone:
            self._share_inspected(function, key, batch)
        change = doubted = None
        self._read_otherwise.clear()
        for entry, compiled in self._candidates(function, key, batch):
            stale = compiled if isinstance(compiled, str) else compiled.stale(batch)
            if isinstance(compiled, Compiled) and stale is None:
                if (stale := compiled.traced.changes.doubt()) is None:
                    entries.insert(0, entries.pop(entries.index(entry)))
                    if len(entry.by_sizes) > 1:
                        self.varying.note_reuse((id(function), entry.key))
                    return compiled
                doubted = doubted or compiled
            change = change or stale
        if use != "function" and (batch.of_all or independent_parts(self.options.strategy, batch) > 1):
            self._dealing.check(batch.of_all or batch)
        change = change or _difference(function, key, entries)
        progress.because(change)
        self.varying.note_read(family := (id(function), key.family), self._read_otherwise, {})
        traced, template, first = self._traced(function, key, batch)
        self.varying.note_read(family, traced.prologue.numbers, traced.prologue.constants)
        if doubted is not None:
            traced.changes.settle(doubted.traced.changes)
        compiled = Compiled(
            function,
            use,
            key.family if template else key,
            traced,
            properties_of(traced),
            batch.tree.objects,
            template=template,
            inspected_at=key if self._is_alone else None,
        )
        if isinstance(first, Trial):
            self._adopt(compiled, first)
        elif first is not None:
            self._keep(compiled, plan_key(self._usual_end(traced, use)), first)
        self.compiles += 1
        if not self.cache.add(compiled):
            self._count_trace(compiled, change)
        return compiled.add_sizes(key, batch, template.sizes.examples) if template else compiled

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Wraps compiles that the job's other processes may not make, which must not decide which dims vary later."""
        shared, self.varying, self._is_alone = self.varying, copy.deepcopy(self.varying), True
        try:
            yield
        finally:
            self.varying, self._is_alone = shared, False

    def _share_inspected(self, function: Callable[..., Any], key: Key, batch: Batch) -> None:
        """A trace that was made `alone` serves a call only if the other processes now make the very same."""
        entries = self.cache.entries
        for entry in [each for each in entries if each.inspected_at and each.function is function]:
            if entry.key not in (key, key.family):
                continue
            if any(each.traced.prologue for each in entries if each.function is function):
                entries.remove(entry)  # What they make depends on the values that this call reads.
                continue
            varying = copy.deepcopy(self.varying)
            template = self._template(varying, function, key, batch)
            others = (each for _, each in self._candidates(function, key, batch) if isinstance(each, Compiled))
            is_new = all((each.general or each).inspected_at for each in others)
            if is_new and entry.inspected_at == key and _symbols_in(template) == _symbols_in(entry.template):
                self.varying, entry.inspected_at = varying, None
                varying.note_read((id(function), key.family), {}, entry.traced.prologue.constants)
                if entry.template:
                    varying.note_fixed((id(function), key.family), entry.template, entry.template.sizes.fixed(), False)
            else:
                entries.remove(entry)

    def _template(self, varying: Varying, function: Callable[..., Any], key: Key, batch: Batch) -> Template | None:
        strategy = self.options.strategy
        fixed_rows = bool(strategy.sync) or strategy.independent_microbatches
        template = varying.template((id(function), key.family), batch, fixed_rows)
        return template if self._may_try_symbols(function) else None

    def _may_try_symbols(self, function: Callable[..., Any]) -> bool:
        """A step that cannot be taken back, as when it draws from Python's generator, must not be traced twice."""
        others = (entry.traced for entry in self.cache.entries if entry.function is function)
        can_retry = not any(traced.guards.always or traced.changes.are_spent for traced in others)
        return can_retry and not self.awaits_planner and not self.varying.is_off

    def _candidates(
        self, function: Callable[..., Any], key: Key, batch: Batch
    ) -> Iterator[tuple[Compiled, Compiled | str]]:
        """The cache's entries that may serve a call: first those for just its sizes, then those with symbols."""
        entries = [entry for entry in self.cache.entries if entry.function is function]
        for entry in entries:
            if entry.key == key and entry.template is None:
                yield entry, self._after_reading(entry, key, batch) if entry.traced.prologue else entry
        for entry in sorted(entries, key=lambda each: len(each.recomputed)):
            if entry.template and ((key, ()) in entry.by_sizes or entry.key == key.family):
                if not self.varying.allows_symbols((id(function), entry.key), batch):
                    return
                reads = entry.traced.prologue
                yield entry, self._after_reading(entry, key, batch) if reads else entry.sized(key, batch)

    def _after_reading(self, entry: Compiled, key: Key, batch: Batch) -> Compiled | str:
        if isinstance(found := entry.reading(key, batch), Compiled):
            return found
        self._read_otherwise.update(found.numbers)
        return found.words

    def _traced(self, function: Callable[..., Any], key: Key, batch: Batch) -> _NewTrace:
        """With symbols for the dims that vary, if the step takes them, and then with the planner's choice if any."""
        family = id(function), key.family
        if template := self._template(self.varying, function, key, batch):
            if template.dim_names and (found := self._in_one_loop(function, key, batch, template.anew())):
                return found
            runs: list[Watcher] = []
            try:
                traced = self._trace(function, batch, key.use, template, runs)
                chosen = self._choose(traced, key.use) if self._is_open(key.use) else None
            except Exception as error:  # If the step itself is at fault, the plain trace says so, in plain sizes.
                if not (isinstance(error, PlanError) and self._is_open(key.use)):  # Smaller batches may yet fit.
                    self._give_up_symbols(family, template, error)
                prepare_plain_trace(runs, error)
            else:
                self.varying.note_fixed(family, template, template.sizes.fixed(), for_good=False)
                return _NewTrace(traced, template, chosen)
        found = self._in_one_loop(function, key, batch, None)
        return found or _NewTrace(self._trace(function, batch, key.use, None, None), None, None)

    def _in_one_loop(
        self, function: Callable[..., Any], key: Key, batch: Batch, template: Template | None
    ) -> _NewTrace | None:
        """One trace for unequal independent microbatches, with a symbol for their rows, if it holds for all of them.

        The passes may yet assume what only some meet. So they run now, while the parts can still be traced in turn.
        """
        family, parts = (id(function), key.family), independent_parts(self.options.strategy, batch)
        shorter, remainder = divmod(batch.rows, parts)
        if key.use == "function" or not remainder or shorter < 2:
            return None
        if family in self._in_turn or not self._may_try_symbols(function):
            return None
        part, runs = (template.sizes if template else Sizes()).part_symbol(shorter + 1), list[Watcher]()
        try:
            traced = self._trace(function, batch, key.use, template, runs, part)
            if self._is_open(key.use):
                first: Trial | CompiledStep = self._choose(traced, key.use)
            else:
                self.layouts.pin(traced)
                with no_garbage_collection():
                    first = self._compile(traced.graph, traced, self._usual_end(traced, key.use))
        except Exception as error:  # If the step itself is at fault, the next trace says so.
            _LOG.debug("tracing unequal microbatches in turn", exc_info=error)
            prepare_plain_trace(runs, error)
            return None
        if template:
            self.varying.note_fixed(family, template, template.sizes.fixed(), for_good=False)
        return _NewTrace(traced, template, first)

    def _usual_end(self, traced: Traced, use: Use) -> StepEnd:
        return traced.graph.ending or (self.optimizer if use == "train" else None)

    def _trace(
        self,
        function: Callable[..., Any],
        batch: Batch,
        use: Use,
        template: Template | None,
        runs: list[Watcher] | None,
        part: Size | None = None,
    ) -> Traced:
        with no_garbage_collection(), _without_anomaly_checks():
            traced = trace_step(function, self.params, batch, self.options, use, template, runs, part)
        self.specs.apply(traced, is_loss=use != "function")
        return traced

    def _give_up_symbols(self, family: Hashable, template: Template, error: Exception) -> None:
        _LOG.debug("compiling with plain sizes instead of symbols", exc_info=error)
        named = error.symbols if isinstance(error, TooSpecific) else ()
        self.varying.note_fixed(family, template, named or range(len(template.sizes.symbols)), for_good=bool(named))
        self._why_plain = str(error).partition("\n")[0]

    def keep_to_plain_sizes(self, compiled: Compiled) -> None:
        """For calls like this one, since the ranks' plans with symbols differ. Those without do not."""
        self._in_turn.add((id(compiled.function), compiled.key.family))
        self.cache.entries = [
            each
            for each in self.cache.entries
            if each.function is not compiled.function or not has_part_symbol(each.traced.graph)
        ]
        if (general := compiled.general) and general.template:
            shapes = compiled.substitution(general.template.shapes)
            self.varying.note_disagreement((id(general.function), general.key), shapes)
            self._why_plain = "the step uses a size or reads the batch on some ranks only"

    def general_plan(self, compiled: Compiled, end: StepEnd) -> CompiledStep | None:
        """The plan with symbols, if there is one and it holds for this call's sizes."""
        if (general := compiled.general) is None or (template := general.template) is None:
            return None
        if (key := plan_key(end)) not in general.plans and not template.is_spent:
            self.layouts.pin(general.traced)
            try:
                with no_garbage_collection():
                    plan = self._compile(general.traced.graph, general.traced, end, general.recomputed)
            except Exception as error:
                self._give_up_symbols((id(general.function), general.key), template, error)
                template.is_spent = True
            else:
                self._keep(general, key, plan)
        holds = key in general.plans and template.sizes.guards.broken_by(compiled.values) is None
        return general.plans[key] if holds else None

    def general_step(self, compiled: Compiled) -> GeneralStep | None:
        """What an export needs of a training step with symbols. One that returns a size is exported for this call's."""
        general, plan = compiled.general, compiled.use == "train" and self.general_plan(compiled, self.optimizer)
        if not (general and general.template and plan) or general.traced.numbers:
            return None
        seen = [each.values for each in general.by_sizes.values()]
        return GeneralStep(plan.graph, general.template, seen)

    def plan_to_run(self, compiled: Compiled, end: StepEnd) -> CompiledStep:
        """With its symbols, if it holds for the call. All ranks choose alike."""
        if (key := plan_key(end)) not in compiled.to_run:
            if isinstance(end, optim.Optimizer):
                check_steppable(end)
                refuse_strangers(end, compiled.traced.states)
            compiled.to_run[key] = self.general_plan(compiled, end) or self.plan(compiled, end)
        return compiled.to_run[key]

    def plan(self, compiled: Compiled, end: StepEnd) -> CompiledStep:
        """It has no symbols."""
        key, traced = plan_key(end), compiled.traced
        if key in compiled.plans:
            return compiled.plans[key]
        if compiled.general is not None:
            if general := self.general_plan(compiled, end):
                return general.at(compiled.values)
            self.layouts.pin(traced)
            self._keep(compiled, key, self._compile(compiled.graph, traced, end, compiled.recomputed))
            return compiled.plans[key]
        if self._is_open(compiled.use) and not compiled.plans:
            self._adopt(compiled, self._choose(traced, compiled.use))
        if key not in compiled.plans:  # The planner's own plan may be the one that is asked for.
            self.layouts.pin(traced)
            with no_garbage_collection():
                plan = self._compile(traced.graph, traced, end, compiled.recomputed)
            self._keep(compiled, key, plan)
        return compiled.plans[key]

    def _compile(
        self, graph: ShardedGraph, traced: Traced, end: StepEnd, recomputed: Sequence[Unit] = ()
    ) -> CompiledStep:
        graph = with_recompute(graph, recomputed)
        if isinstance(end, Ending):
            return CompiledStep(replace(graph, ending=end))
        return CompiledStep(graph, update_of(end, traced, self.scaling))

    def auto_planner(self, traced: Traced, use: Use) -> AutoPlanner:
        """It judges a training step together with its update."""
        return AutoPlanner(
            traced, self.specs, update_of(self.optimizer if use == "train" else None, traced, self.scaling)
        )

    def _is_open(self, use: Use) -> bool:
        """Whether the planner has anything to choose or to check."""
        strategy = self.options.strategy
        return use != "function" and (
            strategy.auto or strategy.memory_limit is not None or strategy.recompute == "auto"
        )

    def _choose(self, traced: Traced, use: Use) -> Trial:
        self.layouts.pin(traced)
        traced.graph.strategy = replace(traced.graph.strategy, zero=self.options.strategy.zero)
        planner = self.auto_planner(traced, use)
        found = planner.choose(layouts_too=self.awaits_planner)
        is_joint = self.awaits_planner and not self._is_alone
        found = planner.follow(found, self.first_of) if is_joint and self.first_of else found
        return planner.for_any_batch(found) if use == "train" else found

    def _adopt(self, compiled: Compiled, found: Trial) -> None:
        self.options = replace(self.options, strategy=replace(self.options.strategy, zero=found.choice.strategy.zero))
        self.awaits_planner = False
        assert found.plan is not None
        compiled.recomputed = found.choice.recomputed
        compiled.fit = MemoryFit(found.plan) if compiled.template else None
        self._keep(compiled, plan_key(self.optimizer if compiled.use == "train" else None), found.plan)

    def _keep(self, compiled: Compiled, key: Hashable, plan: CompiledStep) -> None:
        """The loss decides where the weights that it uses live. Another function may use too little of the model."""
        if compiled.use != "function":
            if self.layouts.is_empty:
                graph = instance(plan.graph, plan.graph.sizes.examples) if plan.graph.sizes else plan.graph
                advice.warn_of_idle_axes(graph)
                advice.warn_of_empty_ranks(graph)
                advice.warn_of_few_rows(graph)
                advice.warn_of_kept_sorts(graph)
            self.layouts.remember(plan.graph)
        compiled.plans[key] = plan

    def _count_trace(self, new: Compiled, change: str) -> None:
        known = {id(each.function) for each in self.cache.entries}  # A dropped function's id may become another's.
        self._traces = Counter({key: count for key, count in self._traces.items() if key[0] in known})
        self._traces[id(new.function), new.use] += 1
        if self._traces[id(new.function), new.use] == WARN_AT_COMPILE:
            advice.warn_of_recompiles(WARN_AT_COMPILE, change, self._why_plain)


def _difference(function: Callable[..., Any], key: Key, entries: Sequence[Compiled]) -> str:
    """Why no entry of the cache has a call's key."""
    earlier = next((entry.key for entry in entries if entry.function is function and entry.use == key.use), None)
    if earlier is None:
        return "the call is the first of its kind"
    differing = [path for path, described in key.signature if (path, described) not in earlier.signature]
    return f"the argument {dotted(differing[0])} changed" if differing else "the function changed"


def _symbols_in(template: Template | None) -> list[object]:
    return [*template.dims()] if template else []


def _without_anomaly_checks() -> contextlib.AbstractContextManager[object]:
    """They read values, which a trace lacks. The engine makes them before each step."""
    return torch.autograd.set_detect_anomaly(False) if torch.is_anomaly_enabled() else contextlib.nullcontext()
