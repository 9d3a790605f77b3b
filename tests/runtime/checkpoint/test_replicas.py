from pathlib import Path

import pytest
import torch

import autopar as ap
from autopar.runtime.replicas.ring import ring_of
from tests.replicas import MODES, assert_follows, batches, both, mlp, squares
from tests.support import EXACT, parallelized

DP4, SAMPLE = ap.Mesh(dp=4), Path(__file__).with_name("version_1_replicas")


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_as_many_replicas_resume_on_any_mesh(mode, optimizer, tmp_path):
    sync, data = ap.Decentralized(interval=3, **mode), batches(8, 8)
    program, plain = both(DP4, sync, optimizer=optimizer)
    meshes = [(ap.Mesh(tp=2, dp=4), {"0.weight": ("tp", None)}), (ap.Mesh(dp=4, pp=2), None), (DP4, None)]
    for index, (mesh, specs) in enumerate(meshes):
        assert_follows(program, plain, data[2 * index : 2 * index + 2])
        if index == 1:
            program.gather()
        program.save(tmp_path / "run")
        program, _ = both(mesh, sync, mlp(9), specs=specs, optimizer=optimizer)
        program.load(tmp_path / "run")
        program.evaluate(data[0])
    assert_follows(program, plain, data[6:])


@pytest.mark.parametrize("mesh, sync", [(ap.Mesh(dp=2), ap.Decentralized(precision="uint8")), (DP4, None)])
def test_any_other_program_loads_the_average_and_says_so(mesh, sync, tmp_path):
    program, plain = both(DP4, ap.Decentralized(precision="uint8"), optimizer=torch.optim.Adam)
    assert_follows(program, plain, data := batches(3, 8))
    program.save(tmp_path / "run")
    model = mlp(9)
    other = parallelized(
        model, squares, mesh, strategy=ap.Strategy(sync=sync), optimizer=torch.optim.Adam(model.parameters())
    )
    with pytest.warns(ap.AutoparWarning, match="4 replicas, so their average was loaded"):
        other.load(tmp_path / "run")
    torch.testing.assert_close(other.state_dict(replica=sync and 1), plain.average(), **EXACT)
    moments = [each.state[each.param_groups[0]["params"][0]]["exp_avg"] for each in plain.optimizers]
    torch.testing.assert_close(other.optimizer_state_dict()["state"][0]["exp_avg"], sum(moments) / 4, **EXACT)
    assert other.step(data[0]).isfinite()


def test_the_optimizers_resume_though_all_weights_were_set(tmp_path):
    (program, _), (resumed, _) = both(DP4, ap.Decentralized(), model := mlp()), both(DP4, ap.Decentralized())
    program.step(x := batches(1, 8)[0])
    program.gather()
    model.load_state_dict(mlp(5).state_dict())
    program.save(tmp_path / "run")
    resumed.load(tmp_path / "run")
    program.step(x), resumed.step(x)
    torch.testing.assert_close(resumed.state_dict(replica=1), program.state_dict(replica=1), rtol=0, atol=0)


def test_a_step_in_full_precision_drops_the_ring(tmp_path):
    program, _ = both(DP4, ap.Decentralized(precision="uint8"))
    program.step(x := batches(1, 8)[0])
    program.save(tmp_path / "run")
    program, _ = both(DP4, ap.Decentralized(), model := mlp())
    program.load(tmp_path / "run")
    program.step(x)
    assert ring_of(model[0].weight) is None


def sample_run():
    """The sample is this run after 3 steps."""
    model = torch.nn.Linear(3, 2).double()
    model.load_state_dict({"weight": torch.arange(6.0).view(2, 3) / 7, "bias": torch.tensor([0.5, -1])})
    data = list(torch.arange(45.0, dtype=torch.float64).sin().view(5, 3, 3))
    return *both(ap.Mesh(dp=3), ap.Decentralized(interval=2, precision="uint8"), model), data


def test_the_released_sample_resumes():
    program, plain, data = sample_run()
    for x in data[:3]:
        plain.step(x)
    program.load(SAMPLE)
    assert_follows(program, plain, data[3:])
