import re
from pathlib import Path

import pytest

import autopar as ap
from autopar.layout.spec import show
from tests.models.families import FLOAT32_INSIDE
from tests.models.zoo import ZOO
from tests.support import assert_matches_one_device, collective_counts, parallelized

MESH = ap.Mesh(dp=2, tp=2)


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
    row = re.search(rf"^\| {re.escape(name)} \|.*", page, re.M).group()
    assert all(f'"{pattern}": {show(spec)}' in row for pattern, spec in ZOO[name].specs.items())
    assert all(f"{count} {kind.replace('_', '-')}" in row for kind, count in ZOO[name].per_layer.items())
