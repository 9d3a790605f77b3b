import re
from pathlib import Path

import pytest
import torch

import autopar as ap
from autopar.layout.spec import show
from tests.models.families import FLOAT32_INSIDE
from tests.models.zoo import ZOO, image_loss
from tests.support import assert_matches_one_device, collective_counts, parallelized

MESH = ap.Mesh(dp=2, tp=2)
STEPS = {"ViT": 0, "Whisper": 0, "U-Net": 0, "LSTM": 0, "ResNet": 4, "ConvNeXt": 4}
"""By how much a family's inputs grow. The first take one size only, and on a CPU an LSTM is traced step by step."""


@pytest.mark.parametrize("family", ZOO.values(), ids=ZOO)
def test_a_family_trains_as_on_one_device(family):
    batch, (model, deeper) = family.batch(), (family.make(layers).double().train() for layers in (1, 2))
    program = assert_matches_one_device(deeper, family.loss, [batch], MESH, family.specs, tolerance=FLOAT32_INSIDE)
    shallow = parallelized(model, family.loss, MESH, family.specs, inputs=batch)
    assert len(family.specs) <= 3 and program.fallbacks() == []
    assert collective_counts(program, "tp") - collective_counts(shallow, "tp") == family.per_layer
    assert set(collective_counts(program, "dp")) == {"all_reduce"}


@pytest.mark.parametrize("name", ZOO)
def test_the_docs_give_what_is_tested(name):
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    row = re.search(rf"^\| ([^|]+, )?{re.escape(name)}(, [^|]+)? \|.*", page, re.M).group()
    assert all(f'"{pattern}": {show(spec)}' in row for pattern, spec in ZOO[name].specs.items())
    assert all(f"{count} {kind.replace('_', '-')}" in row for kind, count in ZOO[name].per_layer.items())


def resized(tensor, rows, more):
    """With other rows, and longer in each dim that a model does not fix: tokens, steps, or an image's sides."""
    tensor = tensor[torch.arange(rows) % len(tensor)]
    is_image = tensor.ndim == 4 or (tensor.ndim == 3 and not tensor.is_floating_point())
    for dim in (-2, -1) if is_image else (1,) if tensor.ndim > 1 else ():
        tensor = tensor.index_select(dim, torch.arange(tensor.shape[dim] + more) % tensor.shape[dim])
    return tensor


@pytest.mark.long
@pytest.mark.parametrize("name", ZOO)
def test_a_family_trains_at_changing_sizes(name):
    family, step = ZOO[name], STEPS.get(name, 1)
    sizes = [(5, 0), (6, 2 * step), (8, 4 * step), (7, 3 * step)]
    batches = [[resized(tensor, *each) for tensor in family.batch()] for each in sizes]
    if name == "Gemma 2":  # A window that sees only padding gives NaN, in plain torch too.
        batches = [(ids, torch.ones_like(mask), labels) for ids, mask, labels in batches]
    model = family.make(1).double().train()
    program = assert_matches_one_device(model, family.loss, batches, MESH, family.specs, tolerance=FLOAT32_INSIDE)
    assert program.compiles == (
        3 if family.loss is image_loss else 2
    )  # Those set their kind of loss in the first call.
