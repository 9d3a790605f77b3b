"""Every rule's samples again, with one of their sizes as a symbol that the mesh cuts."""

import copy
import functools
import importlib
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import autopar as ap
from autopar.rank.kernels import listed
from tests.rules.harness import _MAKERS, _SCOPE, _in_float64
from tests.support import Tensors, assert_matches_one_device

FAMILIES = [path.stem for path in sorted(Path(__file__).parent.glob("test_*.py")) if path.stem != Path(__file__).stem]
SAMPLES = [
    sample
    for family in FAMILIES
    for sample in getattr(importlib.import_module(f"tests.rules.{family}"), "SAMPLES", ())
    if "tracing" not in sample and "include_last_offset" not in sample  # That offset must be the length.
]


def evaluated(function, supply):
    makers = [functools.partial(supply, maker) for maker in _MAKERS]
    results = function(*makers, lambda *args, **options: F.scaled_dot_product_attention(*args, **options))
    return [each for each in listed(results) if each is not None]


def stretched(tensor, size, longer):
    for dim in (dim for dim, length in enumerate(tensor.shape) if length == size):
        tensor = tensor.index_select(dim, torch.arange(longer) % size)
    # Repeated values would tie.
    return tensor * (1 + torch.rand(tensor.shape) / 100).to(tensor.dtype) if tensor.is_floating_point() else tensor


def check(sample):
    """Returns the program, or None if the sample holds for none of its sizes when that changes."""
    made, function = [], eval(f"lambda x, ids, flags, const, sdpa: ({sample})", dict(_SCOPE))
    evaluated(function, lambda maker, *args, **options: made.append(maker(*args, **options)) or made[-1])

    def loss(model, *batch):
        given = [x * model.scale.to(x.dtype) if like.requires_grad else x.clone() for x, like in zip(batch, made)]
        results = evaluated(function, lambda *_, **__: given.pop(0))
        terms = [each.abs().nan_to_num(0, 0, 0).sin().mean() for each in results if each.requires_grad]
        return sum(terms, model.scale * 1), results

    model = Tensors(scale=torch.tensor(0.9))
    sizes = sorted({size for tensor in made for size in tensor.shape if size > 1})
    for size in random.Random(sample).sample(sizes, len(sizes)):
        batches = [[stretched(x.detach(), size, longer) for x in made] for longer in (size + 9, size + 12, size + 10)]
        try:
            for batch in batches:
                loss(copy.deepcopy(model), *batch)[0].backward()
        except (RuntimeError, IndexError, ValueError):
            continue
        dims = {f"batch.{at}": [d for d, n in enumerate(x.shape) if n == size] for at, x in enumerate(made)}
        specs = {
            name: tuple("cp" if [d] == dims[name][:1] else None for d in range(x.ndim)) for name, x in zip(dims, made)
        }
        is_narrow = any(word in sample for word in ("16", "float32", "half", ".float()", "complex64"))
        tolerance = {"rtol": 0.1 if is_narrow else 1e-7, "atol": 0.1 if is_narrow else 1e-8, "equal_nan": True}
        return assert_matches_one_device(model, loss, batches, ap.Mesh(cp=2), specs, varying=dims, tolerance=tolerance)
    return None


@pytest.mark.long
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_matches_at_changing_sizes(sample):
    with _in_float64():
        if check(sample) is None:
            pytest.skip("its sizes are fixed")
