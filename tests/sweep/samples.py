"""PyTorch's own operator samples, each as a model and a loss."""

import contextlib
import functools
import random
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as op_infos
from torch.utils._pytree import tree_leaves, tree_map_only

_DTYPES = (torch.float64, torch.complex128, torch.float32, torch.int64)


@functools.cache
def entries():
    return {info.full_name: info for info in op_infos.op_db if info.supports_autograd}


class Sample:
    """One call. Its tensors are the parameters and buffers `t0`, `t1` and so on of a model."""

    def __init__(self, info, number, given):
        self.number = number
        self._op, self._differentiable = info.op, given.output_process_fn_grad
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


def weighted_sum(parts, weights):
    """A loss whose gradient differs for each element of each result."""
    terms = [(part * weight).sum() for part, weight in zip(parts, weights, strict=True)]
    return sum(term.real if term.is_complex() else term for term in terms)


def samples_of(name, seed):
    """An entry's samples in a seeded order, led by one whose input can be cut. Empty if it has no CPU kernel."""
    info = entries()[name]
    dtype = next((dtype for dtype in _DTYPES if dtype in info.supported_dtypes("cpu")), None)
    if dtype is None:
        return []
    torch.manual_seed(seed)
    given = info.sample_inputs("cpu", dtype, requires_grad=dtype in info.supported_backward_dtypes("cpu"))
    samples = [Sample(info, number, each) for number, each in enumerate(given)]
    random.Random(f"{name} {seed}").shuffle(samples)
    first = next((each for each in samples if all(t.numel() > 1 for t in [*each.tensors.values()][:1])), None)
    return sorted(samples, key=lambda each: each is not first)


@contextlib.contextmanager
def without_reseeding():
    """The entries of random ops set the seed inside the call, which is the test's business and not the op's."""
    with mock.patch.object(op_infos, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs)):
        yield
