"""Cut experts in all that a program does beside its step."""

import copy

import pytest
import torch

import autopar as ap
from autopar.runtime.inductor import backend
from tests.passes.experts.mixture import batch, cut_on, loss, mixture
from tests.support import EXACT, assert_matches_one_device, parallelized, sgd


def adam(params):
    return torch.optim.AdamW(params, lr=0.01)


def program_of(model, mesh, specs, **strategy):
    options = {"optimizer": adam(model.parameters()), "strategy": ap.Strategy(**strategy), "clip_norm": 0.5}
    return parallelized(model, loss, mesh, specs, **options)


def plain_steps(model, batches):
    optimizer = adam(model.parameters())
    for each in batches:
        optimizer.zero_grad()
        loss(model, *each).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return dict(model.state_dict())


@pytest.mark.parametrize(
    ("mesh", "specs", "strategy"),
    [(ap.Mesh(ep=3), cut_on("ep"), {}), (ap.Mesh(dp=2, pp=2), None, {"zero": 3, "microbatches": 2})],
    ids=["other owners", "whole experts"],
)
def test_a_checkpoint_goes_on_on_another_mesh(tmp_path, mesh, specs, strategy):
    model, batches = mixture(experts=5), [batch(6) for _ in range(3)]
    expected = plain_steps(copy.deepcopy(model), batches)
    first = program_of(model, ap.Mesh(dp=2, tp=2), cut_on("dp", "tp"), zero=1)
    first.step(*batches[0])
    first.save(tmp_path / "saved")
    second = program_of(mixture(experts=5), mesh, specs, **strategy)
    second.load(tmp_path / "saved")
    for each in batches[1:]:
        second.step(*each)
    torch.testing.assert_close(second.state_dict(), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("recompute", [None, "0"])
@pytest.mark.parametrize("wraps", [False, True], ids=["parallelize", "wrap"])
def test_the_ordinary_loop(wraps, recompute):
    model, batches = mixture(shared=True), [batch(), batch()]
    plain, strategy = copy.deepcopy(model), ap.Strategy(recompute=recompute)
    if wraps:
        forward = ap.wrap(model, mesh=ap.Mesh(ep=2), specs=cut_on("ep"), strategy=strategy)
    else:
        forward = ap.parallelize(model, None, model, mesh=ap.Mesh(dp=2), specs=cut_on("dp"), strategy=strategy)
    for call, module in ((forward, model), (plain, plain)):
        optimizer = sgd(module.parameters())
        for each in batches:
            loss(call, *each).backward()
        optimizer.step()
    program = ap.program_of(model) if wraps else forward
    torch.testing.assert_close(program.state_dict(), dict(plain.state_dict()), **EXACT)
    with torch.no_grad():
        torch.testing.assert_close(forward(*batches[0]), plain(*batches[0]), **EXACT)


def test_frozen_experts():
    model = mixture(bias=True)
    for layer in model:
        layer.experts.requires_grad_(False)
    assert_matches_one_device(model, loss, [batch()], ap.Mesh(dp=2), cut_on("dp"))


def test_layers_that_share_their_experts():
    model = mixture()
    model[1].experts = model[0].experts
    program = assert_matches_one_device(model, loss, [batch()], ap.Mesh(dp=2), cut_on("dp"))
    assert "all_gather" not in {record.kind for record in program.collectives(0)}


def test_weights_that_a_spec_keeps_whole_beside_cut_ones():
    specs = cut_on("dp") | {"*.experts.down": (None, None, None)}
    assert_matches_one_device(mixture(), loss, [batch()], ap.Mesh(dp=2), specs)


def test_replicas_with_cut_experts():
    model, (x,) = mixture(), batch(2)
    plain, strategy = copy.deepcopy(model), ap.Strategy(sync=ap.Decentralized())
    options = {"optimizer": sgd(model.parameters()), "strategy": strategy}
    program = parallelized(model, loss, ap.Mesh(dp=2, ep=2), cut_on("ep"), **options)
    torch.testing.assert_close(program.step(torch.cat([x, x])), loss(plain, x), **EXACT)


@pytest.mark.long
def test_inductor_compiles_routed_rows_once_for_any_number(monkeypatch):
    compiles, compile_for_all_sizes = [], backend.compile_for_all_sizes
    monkeypatch.setattr(
        backend, "compile_for_all_sizes", lambda *args: compiles.append(0) or compile_for_all_sizes(*args)
    )
    for model in (mixture(layers=1), mixture(layers=1, chosen=1, favoured=[0])):
        batches, strategy = [batch() for _ in range(4)], ap.Strategy(inductor=True)
        compiles.clear()
        assert_matches_one_device(model, loss, batches, ap.Mesh(dp=2), cut_on("dp"), strategy=strategy)
        assert len(compiles) <= 2
        assert compiles or model[0].chosen == 1
