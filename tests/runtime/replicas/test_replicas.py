import pytest
import torch

import autopar as ap
from autopar.runtime.executors import ProcessExecutor
from tests.replicas import MODES, assert_follows, batches, both, mlp


def on_every_rank(folder):
    torch.set_num_threads(1)
    ProcessExecutor.host_of = lambda _, rank: str(rank == 3)
    data, dp4, checked = batches(5, 7), ap.Mesh(dp=4), 0
    for mode in MODES.values():
        for backend, interval in [("shm", 1), ("gloo", 3)]:
            program, plain = both(dp4, ap.Decentralized(interval=interval, **mode), backend=backend, device="cpu")
            assert_follows(program, plain, data)
        sync, options = ap.Decentralized(hierarchical=True, **mode), {"hosts": [[0, 1, 2], [3]], "device": "cpu"}
        program, plain = both(dp4, sync, **options)
        assert_follows(program, plain, data[:2], lambda x: ap.local(x.tensor_split(4)[ap.rank()]))
        program.gather(rank=2)
        program.save(folder)
        program, _ = both(dp4, sync, mlp(3), **options)
        program.load(folder)
        assert_follows(program, plain, data[2:])
        for mesh, specs in [(ap.Mesh(dp=2, tp=2), {"0.weight": ("tp", None)}), (ap.Mesh(pp=2, dp=2), None)]:
            options = {"specs": specs, "strategy": {"microbatches": 2}, "clip_norm": 0.3, "device": "cpu"}
            assert_follows(*both(mesh, ap.Decentralized(**mode), **options), data[:3])
            checked += 1
    ProcessExecutor.host_of = lambda _, rank: str(min(rank, 2))
    with pytest.raises(ap.PlanError, match="even number, but there are 3"):
        both(dp4, ap.Decentralized("shift_one", hierarchical=True), device="cpu")[0].step(data[0])
    return checked


def test_every_mode_on_four_processes(tmp_path):
    assert ap.launch(on_every_rank, 4, args=(tmp_path / "run",)) == [6] * 4
