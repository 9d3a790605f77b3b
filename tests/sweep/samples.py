"""PyTorch's own operator samples, each as a model and a loss."""

import contextlib
import functools
import random
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Torch's test helpers would forbid setting `torch.backends` flags, for every other test in the process.
with mock.patch.object(torch.backends, "disable_global_flags"):
    from torch.testing._internal import common_methods_invocations as op_infos

FORMS = ("call", "inplace", "out")
_DTYPES = (torch.float64, torch.complex128, torch.float32, torch.int64)


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    samples: int = 1
    """How many of an entry's samples run under every cut."""
    more: int = 4
    """How many further ones run under one seeded cut each."""
    dtype: str | None = None
    """None: float64 where the op has it."""
    form: str = "call"
    """One of `FORMS`. An in-place op runs on a copy of its input, and `out=` has no gradients."""


@functools.cache
def entries():
    return {info.full_name: info for info in op_infos.op_db if info.supports_autograd}


class Sample:
    """One call. Its tensors are the parameters and buffers `t0`, `t1` and so on of a model."""

    def __init__(self, op, number, given):
        self.number, self.broadcasts_input = number, given.broadcasts_input
        self._op, self._differentiable = op, given.output_process_fn_grad
        self._call = ((given.input, *given.args), given.kwargs)
        found = {id(leaf): leaf for leaf in tree_leaves(self._call) if isinstance(leaf, torch.Tensor)}
        self._names = {key: f"t{index}" for index, key in enumerate(found)}
        self.tensors = {self._names[key]: tensor for key, tensor in found.items()}

    def __str__(self):
        return f"sample {self.number} " + str(tree_map_only(torch.Tensor, lambda t: _Shown(t.shape), self._call))

    def model(self):
        model = torch.nn.Module()
        for name, tensor in self.tensors.items():
            if tensor.requires_grad:
                model.register_parameter(name, torch.nn.Parameter(tensor.detach().clone()))
            else:
                model.register_buffer(name, tensor.clone())
        return model

    def run(self, model):
        """The op's results, and the parts of them that have a well-defined gradient."""
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: getattr(model, self._names[id(tensor)]), self._call)
        returned = self._op(*args, **kwargs)
        return _tensors(returned), [each for each in _tensors(self._differentiable(returned)) if each.requires_grad]


class _Shown(tuple):
    def __repr__(self):
        return f"T{list(self)}"


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def widest(tensor):
    """The loss is made in this dtype, which has every kernel that it needs."""
    return torch.complex128 if tensor.is_complex() else torch.float64


def weighted_sum(parts, weights):
    """A loss whose gradient differs for each element of each result."""
    terms = [(part.to(weight.dtype) * weight).sum() for part, weight in zip(parts, weights, strict=True)]
    return sum(term.real if term.is_complex() else term for term in terms)


def _in_form(info, form):
    """The entry's op, or None if it lacks this form."""

    def in_place(x, *args, **kwargs):
        info.inplace_variant(x := x.clone(), *args, **kwargs)
        return x

    def into_out(*args, **kwargs):
        out = tree_map_only(torch.Tensor, torch.zeros_like, info.op(*args, **kwargs))
        info.op(*args, **kwargs, out=out if isinstance(out, torch.Tensor) else tuple(out))
        return out

    return {"call": info.op, "inplace": info.inplace_variant and in_place, "out": info.supports_out and into_out}[form]


def samples_of(name, settings):
    """An entry's samples in a seeded order, led by one whose input can be cut. Empty if it has no such CPU kernel."""
    info, wanted = entries()[name], [getattr(torch, settings.dtype)] if settings.dtype else _DTYPES
    dtype = next((dtype for dtype in wanted if dtype in info.supported_dtypes("cpu")), None)
    if dtype is None or not (op := _in_form(info, settings.form)):
        return []
    torch.manual_seed(settings.seed)
    trained = settings.form != "out" and dtype in info.supported_backward_dtypes("cpu")
    given = info.sample_inputs("cpu", dtype, requires_grad=trained)
    samples = [Sample(op, number, each) for number, each in enumerate(given)]
    random.Random(f"{name} {settings.seed}").shuffle(samples)
    first = next((each for each in samples if all(t.numel() > 1 for t in [*each.tensors.values()][:1])), None)
    return sorted(samples, key=lambda each: each is not first)


@contextlib.contextmanager
def without_reseeding():
    """The entries of random ops set the seed inside the call, which is the test's business and not the op's."""
    with mock.patch.object(op_infos, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs)):
        yield
