from dataclasses import replace

import pytest
import torch

import autopar as ap
from autopar import calibrate

CPU = torch.device("cpu")


@pytest.mark.long
@pytest.mark.parametrize("overlap", [0.0, 0.75])
def test_the_probes_tell_every_figure_apart(overlap):
    rates = {"half_flops": 2e11, "single_flops": 1e11, "double_flops": 4e10, "function_rate": 1e9}
    real = ap.Cluster(**rates, memory_bandwidth=2e10, host_bandwidth=1e9, host_latency=2e-5, overlap=overlap)
    real = replace(real, asynchronous=False, kernel_seconds=1e-6)
    plans = [calibrate._compiled(probe, 2, CPU, "local")[1] for probe in calibrate._probes_for(CPU, 2)]
    fitted = calibrate.fit(plans, calibrate._predicted(plans, real).tolist(), [0.0, 0.75])
    figures = {name: value for name, value in real.to_dict().items() if isinstance(value, float)}
    assert {name: getattr(fitted, name) for name in figures} == pytest.approx(figures, rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize(("preset", "ranks"), [("H100", 1), ("A100", 2)])
def test_the_probes_of_a_gpu_tell_its_figures_from_its_launches(monkeypatch, preset, ranks):
    real = ap.Cluster.preset(preset, devices_per_host=ranks, op_seconds=8e-6, convolution_efficiency=0.5)
    monkeypatch.setattr(torch, "randn", lambda shape, **_: torch.empty(shape, device="meta"))
    plans = []
    for probe in calibrate._probes(ranks, 8) + calibrate._gpu_kernels(8, torch.bfloat16):
        plans.append(plan := calibrate._compiled(probe, ranks, CPU, "local")[1])
        plan.graph.strategy = replace(plan.graph.strategy, cuda_graphs=probe.cuda_graphs)
    assert sum(plan.estimate.peak_bytes for plan in plans) < calibrate._LARGE_DEVICE
    fitted = calibrate.fit(plans, calibrate._predicted(plans, real).tolist(), [ranks - 1.0], asynchronous=True)
    names = [*calibrate._RATES[:4], *calibrate._EFFICIENCIES, "op_seconds", "kernel_seconds"]
    assert [getattr(fitted, name) for name in names] == pytest.approx([getattr(real, name) for name in names], rel=0.1)


def test_ranks_that_would_share_a_gpu_are_refused(monkeypatch):
    monkeypatch.setattr(calibrate.world, "checked_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(calibrate, "launch", lambda function, nprocs, args: [nprocs])
    assert calibrate.calibrate() == 1
    with pytest.raises(ap.LaunchError, match=r"(?s)2 ranks need a GPU each.*-n 1"):
        calibrate.calibrate(2)


@pytest.mark.long
def test_real_ranks_give_a_cluster_that_can_be_saved(tmp_path):
    cluster = calibrate.calibrate(2, device="cpu", seconds=0.1)
    cluster.save(tmp_path / "cluster.json")
    assert ap.Cluster.load(tmp_path / "cluster.json") == cluster
    assert (cluster.name, cluster.devices_per_host, cluster.asynchronous) == ("CPU", 2, False)


def test_bad_arguments_start_nothing():
    with pytest.raises(ap.SpecError, match="seconds is 0"):
        calibrate.calibrate(seconds=0)
    with pytest.raises(ap.LaunchError, match="number of processes"):
        calibrate.calibrate(0)
    with pytest.raises(ap.LaunchError, match='no backend "mpi"'):
        calibrate.calibrate(backend="mpi")
