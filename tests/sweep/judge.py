"""Runs one entry's samples through the public API under each cut, and compares them with eager PyTorch."""

import random
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import autopar as ap
from tests.sweep.samples import samples_of, weighted_sum, widest, without_reseeding

SHARDED, GATHERED, REFUSED, WRONG = VERDICTS = (
    "stays sharded",
    "correct by gathering",
    "refused with a clear error",
    "wrong or crashed",
)
NOT_RUN = "no sample runs eagerly on a CPU, in this form and dtype"


@dataclass
class Outcome:
    """What came of one entry."""

    name: str
    runs: int = 0
    """The cuts that gave eager's results."""
    sharded: bool = False
    refusals: set = field(default_factory=set)
    faults: list = field(default_factory=list)
    fallbacks: set = field(default_factory=set)
    samples: Counter = field(default_factory=Counter)

    @property
    def verdict(self):
        """One fault outweighs any number of right results."""
        if self.faults:
            return WRONG
        if self.runs:
            return SHARDED if self.sharded else GATHERED
        return REFUSED if self.refusals else NOT_RUN


class Cut(NamedTuple):
    tensor: str | None
    dim: int
    ranks: int


WHOLE = Cut(None, 0, 1)


def cuts_of(sample):
    """Each dim of each tensor, on the fewest ranks that divide it and the fewest that do not.

    Dims of 0, 1 and 2 so leave a shard empty.
    """
    cuts = []
    for name, tensor in sample.tensors.items():
        for dim, size in enumerate(tensor.shape):
            even = [ranks for ranks in range(2, 8) if size % ranks == 0]
            uneven = [ranks for ranks in range(2, 8) if size % ranks]
            cuts += [Cut(name, dim, ranks) for ranks in even[:1] + uneven[:1]]
    return cuts or [Cut(None, 0, 2)]


def judge(name, settings):
    outcome, chooser = Outcome(name), random.Random(f"{name} {settings.seed}")
    with warnings.catch_warnings(), without_reseeding():
        warnings.simplefilter("ignore")
        for sample in samples_of(name, settings):
            done = outcome.samples["run"]
            if done == settings.samples + settings.more:
                break
            if settings.form == "inplace" and sample.broadcasts_input:
                outcome.samples["left out: the result does not fit in place"] += 1
                continue
            try:
                trial = _Trial(sample, settings.seed)
            except Exception:
                outcome.samples["left out: eager raises"] += 1
                continue
            outcome.samples.update(["run", *["of those, random: compared with one rank"] * trial.is_random])
            cuts = cuts_of(sample)
            _try_cuts(trial, cuts if done < settings.samples else [chooser.choice(cuts)], outcome)
    return outcome


def _try_cuts(trial, cuts, outcome):
    for cut in cuts:
        try:
            outcome.fallbacks |= {each.op for each in trial.check(cut).fallbacks()}
            outcome.sharded = outcome.sharded or trial.stays_sharded(cut)
            outcome.runs += 1
        except Exception as error:
            if _is_clear(error):
                outcome.refusals.add(error.message)
            else:
                outcome.faults.append(f"{trial.sample} under {cut}\n{''.join(traceback.format_exception(error))}")
            return


def _is_clear(error):
    """An error that only passes on another one may hide a fault of ours, so it does not count as a refusal."""
    located = isinstance(error, ap.AutoparError) and {"at", "fix"} <= error.details.keys()
    return located and not error.message.startswith("tracing failed with")


class _Trial:
    """A sample, and what eager PyTorch makes of it."""

    def __init__(self, sample, seed):
        self.sample, self._seed = sample, seed
        model, before = sample.model(), torch.manual_seed(seed).get_state()
        results, parts = sample.run(model)
        self.is_random = not torch.equal(before, torch.get_rng_state())
        self._weights = [torch.randn(part.shape, dtype=widest(part)) for part in parts]
        if parts:
            weighted_sum([part.to_dense() for part in parts], self._weights).backward()
        gradients = {name: param.grad for name, param in model.named_parameters()} if parts else {}
        self._eager = {"results": results, "gradients": gradients, "state": dict(model.state_dict())}
        self._one_rank = None

    def check(self, cut):
        if self.is_random and self._one_rank is None:
            self._one_rank = self._run(WHOLE)[1]
            assert _types(self._one_rank["results"]) == _types(self._eager["results"]), "not eager's shapes and dtypes"
        program, actual = self._run(cut)
        expected = self._one_rank or self._eager
        tolerance = _tolerance([*self.sample.tensors.values(), *expected["results"]])
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_layout=False)
        return program

    def stays_sharded(self, cut):
        """Whether forward and backward read a true part of the cut tensor, and need no all-gather and no fallback.

        This is asked of a step that returns only the loss, since any other result is gathered for the user.
        """
        tensor = self.sample.tensors.get(cut.tensor)
        if tensor is None or not tensor.numel() or tensor.shape[cut.dim] < 2:
            return False
        program = self._program(cut, with_results=False)
        self._call(program)
        read = any(node.name == cut.tensor and node.users for node in program.graph(0).graph.nodes)
        gathers = any(record.kind == "all_gather" for record in program.collectives(0))
        return read and program.local_shape(cut.tensor, 0) != tensor.shape and not gathers and not program.fallbacks()

    def _program(self, cut, with_results):
        model, sample = self.sample.model(), self.sample

        def loss(*weights):
            results, parts = sample.run(model)
            total = weighted_sum(parts, weights) if weights else sum(each.to(widest(each)).sum() for each in results)
            return (total, results) if with_results else total

        specs = {}
        if cut.tensor:
            specs[cut.tensor] = tuple("tp" if d == cut.dim else None for d in range(sample.tensors[cut.tensor].ndim))
        torch.manual_seed(self._seed)
        return ap.parallelize(loss, None, model, mesh=ap.Mesh(tp=cut.ranks), specs=specs, device="cpu", backend="local")

    def _call(self, program):
        return program.value_and_grad(*self._weights) if self._weights else (program.evaluate(), {})

    def _run(self, cut):
        program = self._program(cut, with_results=True)
        (_, results), gradients = self._call(program)
        return program, {"results": results, "gradients": gradients, "state": program.state_dict()}


def _types(tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _tolerance(tensors):
    """1e-9 in float64. A narrower type among the inputs and results allows for 4 of its own roundings."""
    inexact = [tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    return max([1e-9, *(4 * torch.finfo(dtype).eps for dtype in inexact if torch.finfo(dtype).bits < 64)])
