"""Gradients and released weights on real processes, against `DistributedDataParallel`."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

import autopar as ap
from tests.program.test_ordinary_loop import Net, assert_same_gradients, batch
from tests.runtime.state.test_shard_tensors import around_the_module

pytestmark = pytest.mark.long


def train(zero, fused):
    torch.manual_seed(0)
    plain = Net()
    model = ap.wrap(copy.deepcopy(plain), strategy=ap.Strategy(zero=zero))
    sides = [
        (each, torch.optim.AdamW(each.parameters(), lr=0.05, fused=fused), torch.amp.GradScaler("cpu"))
        for each in (plain, model)
    ]
    torch.manual_seed(ap.rank())
    for step in range(4):
        x, norms = batch(4 + 2 * ap.rank()), []
        for each, optimizer, scaler in sides:
            each.zero_grad(set_to_none=step % 2)
            scaler.scale(around_the_module(each, each, x)).backward()
            for weight in each.parameters() if each is plain else ():
                dist.all_reduce(weight.grad.div_(2))
            if step == 1:
                each.up.weight.grad[0, 0] = math.inf
            else:
                scaler.unscale_(optimizer)
                norms.append(clip_grad_norm_(each.parameters(), 0.1))
            scaler.step(optimizer)
            scaler.update()
            each.up.weight.data.clamp_(-0.3, 0.3)
        assert sides[0][2].get_scale() == sides[1][2].get_scale()
        if norms:
            torch.testing.assert_close(*norms)
            assert_same_gradients(model, plain)
            dist.all_gather(seen := [torch.empty_like(norms[1]) for _ in range(2)], norms[1])
            assert torch.equal(*seen)
    if zero or ap.rank():  # With whole weights and gradients, one rank may look alone.
        assert model.up.weight.grad.norm().isfinite()
        torch.save(model.state_dict(), file := io.BytesIO())
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), plain.state_dict())
    with pytest.raises(ap.PlanError, match="needs the memory"):
        dist.all_reduce(model.up.weight.grad)


def train_in_each_way():
    for zero, fused in ((0, False), (1, True), (3, False)):
        train(zero, fused)


def test_scaling_clipping_and_eager_uses_match_ddp():
    ap.launch(train_in_each_way, 2)


def look_alone(model):
    if ap.rank() == 0:
        model.up.weight.grad.tolist()


def change_differently(model):
    model.up.weight.data.add_(torch.full((12, 6), ap.rank()))


def after_a_backward(work):
    model = ap.wrap(Net(), strategy=ap.Strategy(zero=3))
    model(batch())["loss"].backward()
    work(model)
    model(batch())


@pytest.mark.parametrize(("work", "message"), [(look_alone, "gathering"), (change_differently, "changing")])
def test_ranks_that_act_apart_get_an_error(work, message):
    with pytest.raises(ap.RankError, match=message):
        ap.launch(after_a_backward, 2, (work,))
