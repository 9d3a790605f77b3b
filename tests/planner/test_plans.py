import json
from pathlib import Path

import pytest

import autopar as ap

SAMPLE = Path(__file__).with_name("version_1.json")


@pytest.mark.parametrize("version", [1, 2])
def test_each_versions_sample_opens_whole(version, tmp_path):
    plan = ap.Plan.load(SAMPLE.with_name(f"version_{version}.json"))
    assert plan.mesh == ap.Mesh(pp=2, dp=2, tp=2) and plan.estimate.peak_bytes == 3000
    assert plan.specs == {"*.up.weight": ("tp", None), "x": (("dp", "tp"), ap.ANY)}
    strategy = {"zero": 1, "microbatches": 4, "recompute": ["blocks.*"], "memory_limit": "80 GiB"}
    assert plan.strategy == ap.Strategy(**strategy, cluster=plan.strategy.cluster) and plan.strategy.cluster
    plan.save(tmp_path / "plan.json")
    assert ap.Plan.load(tmp_path / "plan.json") == plan and '"*.up.weight": ("tp", None)' in repr(plan)


def test_version_3_has_blocks_of_logits():
    assert ap.Plan.load(SAMPLE.with_name("version_3.json")).strategy.logit_block == 512


def test_whole_numbers_may_have_a_point(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(SAMPLE.read_text(), parse_int=float)))
    assert ap.Plan.load(tmp_path / "plan.json") == ap.Plan.load(SAMPLE)


def test_any_plan_survives_a_file_and_an_editor(tmp_path):
    mesh, path = ap.Mesh([[0, 2], [1, 3]], names=("dp", "tp")), tmp_path / "plan.json"
    plan = ap.Plan(mesh, {"größe": (None,)}, ap.Strategy(sync=ap.Decentralized(interval=2), memory_limit="80GB"))
    plan.save(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert ap.Plan.load(path) == plan


@pytest.mark.parametrize(
    "change, words",
    [
        ({"version": 4}, "upgrade autopar"),
        ({"mesh": None}, "mesh is missing"),
        ({"mesh": {"dp": "2"}}, 'axis "dp"'),
        ({"version": 2}, r'"names": \["pp", "dp", "tp"\], "shape": \[2, 2, 2\]'),
        ({"mesh": {"names": ["dp", "dp"], "shape": [2, 2]}}, "distinct names"),
        ({"mesh": {"names": ["dp", "tp"], "shape": [2]}}, "one size for each"),
        ({"mesh": {"names": ["dp"], "shape": [2], "ranks": [1, 0]}}, "either"),
        ({"mesh": {"name": ["dp"], "shape": [2]}}, '"names"'),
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


@pytest.mark.parametrize(
    "mesh",
    [
        ap.Mesh(tp=2, pp=3, dp=-1),
        ap.Mesh(shape=2, ranks=3),
        ap.Mesh([[0, 2], [1, 3]], names=("tp", "dp")),
        ap.Mesh([[0, 1]], names=("tp", "names")),
    ],
    ids=str,
)
def test_sorting_the_keys_changes_nothing(mesh, tmp_path):
    plan, path = ap.Plan(mesh, {"b": (mesh.names[0],), "a": (None,)}, ap.Strategy()), tmp_path / "plan.json"
    plan.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert ap.Plan.load(path) == plan


def test_a_file_of_version_1_is_refused_where_a_tool_may_have_moved_its_axes(tmp_path):
    data, path = json.loads(SAMPLE.read_text()), tmp_path / "plan.json"
    backwards = json.loads(SAMPLE.read_text(), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    for text in (json.dumps(data, sort_keys=True), json.dumps(backwards)):
        path.write_text(text)
        with pytest.raises(ap.SpecError, match=r'"names": \["pp", "dp", "tp"\]'):
            ap.Plan.load(path)
    for sizes, is_sorted in [({"dp": 2, "pp": 2, "tp": 2}, False), ({"dp": 2, "tp": 2}, True)]:
        path.write_text(json.dumps(data | {"mesh": sizes}, sort_keys=is_sorted))
        assert ap.Plan.load(path).mesh == ap.Mesh(**sizes)
