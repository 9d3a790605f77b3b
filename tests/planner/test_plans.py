import json
from pathlib import Path

import pytest

import autopar as ap

SAMPLE = Path(__file__).with_name("version_1.json")


def test_the_released_sample_opens_whole(tmp_path):
    plan = ap.Plan.load(SAMPLE)
    assert plan.mesh == ap.Mesh(pp=2, dp=2, tp=2) and plan.estimate.peak_bytes == 3000
    assert plan.specs == {"*.up.weight": ("tp", None), "x": (("dp", "tp"), ap.ANY)}
    strategy = {"zero": 1, "microbatches": 4, "recompute": ["blocks.*"], "memory_limit": "80 GiB"}
    assert plan.strategy == ap.Strategy(**strategy, cluster=plan.strategy.cluster) and plan.strategy.cluster
    plan.save(tmp_path / "plan.json")
    assert ap.Plan.load(tmp_path / "plan.json") == plan and '"*.up.weight": ("tp", None)' in repr(plan)


def test_any_plan_survives_a_file_and_an_editor(tmp_path):
    mesh, path = ap.Mesh([[0, 2], [1, 3]], names=("dp", "tp")), tmp_path / "plan.json"
    plan = ap.Plan(mesh, {"größe": (None,)}, ap.Strategy(sync=ap.Decentralized(interval=2), memory_limit="80GB"))
    plan.save(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert ap.Plan.load(path) == plan


@pytest.mark.parametrize(
    "change, words",
    [
        ({"version": 2}, "upgrade autopar"),
        ({"mesh": None}, "mesh is missing"),
        ({"mesh": {"dp": "2"}}, 'axis "dp"'),
        ({"spec": {}}, '"specs"'),
        ({"specs": {"w": "tp"}}, 'spec of "w"'),
        ({"specs": {"w": ["model"]}}, 'axis "model"'),
        ({"strategy": {"zeros": 1}}, '"zero"'),
        ({"strategy": {"memory_limit": "lots"}}, "memory_limit"),
        ({"strategy": {"sync": {"interval": 0}}}, "interval"),
        ({"estimate": []}, "estimate"),
    ],
)
def test_an_error_names_the_file_and_the_field(change, words, tmp_path):
    (path := tmp_path / "edited.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(ap.SpecError, match=words) as caught:
        ap.Plan.load(path)
    assert "edited.json" in str(caught.value)


def test_sorted_keys_reorder_a_mesh_of_sizes_but_not_one_of_ranks(tmp_path):
    def loaded(mesh):
        (path := tmp_path / "sorted.json").write_text(json.dumps({"version": 1, "mesh": mesh}, sort_keys=True))
        return ap.Plan.load(path).mesh

    assert loaded({"pp": 2, "dp": 2}) == ap.Mesh(dp=2, pp=2)
    assert loaded({"names": ["pp", "dp"], "ranks": [[0, 1], [2, 3]]}) == ap.Mesh(pp=2, dp=2)
