"""Optimizers in the ordinary loop on two processes, against one device."""

import os
import signal

import pytest
import schedulefree
import torch
import torch.distributed as dist
from torch.testing import assert_close

import autopar as ap
from tests.program.test_optimizer_step import SAM, Side, adamw
from tests.program.test_ordinary_loop import Net, batch
from tests.runtime.optimizer.test_several import lbfgs, train, two

pytestmark = pytest.mark.long


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.add_(torch.randn_like(param))


def steps(side, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        getattr(side.optimizer, "train", int)()
        side.backward(x := batch())
        side.optimizer.step(side.closure(x))
        side.optimizer.zero_grad()
        getattr(side.optimizer, "eval", int)()
    return side.weights()


def resume_each_kind(folder):
    for index, make in enumerate([adamw, lbfgs, SAM, schedulefree.AdamWScheduleFree]):
        expected = steps(Side(None, make), [0, 1, 2])
        for seed, plan in enumerate(["zero3", "stages alone", "tp"]):
            side = Side(plan, make)
            if seed:
                side.program.load(folder / str(index))
            weights = steps(side, [seed])
            side.program.save(folder / str(index))
        assert_close(weights, expected)


def step_a_list():
    expected = train(Side(None, two), [0, 1, 2])
    for plan in ("zero3", "stages alone"):
        side = Side(plan, two, given=True, clip_norm=0.3)
        train(side, [0]), train(side, [1], in_loop=True)
        assert_close(train(side, [2]), expected)


def read_state_on_one_rank():
    side, plain = Side("dp", adamw), Side(None, adamw)
    steps(side, [0]), steps(plain, [0])
    if ap.rank() == 1:
        assert_close(side.optimizer.state_dict()["state"], plain.optimizer.state_dict()["state"])
    assert_close(steps(side, [1]), steps(plain, [1]))


def wrapped_lbfgs_and_draws():
    torch.manual_seed(0)
    plain, model, x = Net(), Net(), batch()
    model.load_state_dict(plain.state_dict())
    ap.wrap(model, mesh=ap.Mesh(dp=2))
    for each, rows in ((plain, x), (model, x.chunk(2)[ap.rank()])):
        optimizer = torch.optim.LBFGS(each.parameters(), max_iter=4, line_search_fn="strong_wolfe")

        def closure(each=each, rows=rows):
            each.zero_grad()
            (loss := each(rows)["loss"]).backward()
            return loss

        optimizer.step(closure)
    assert_close(ap.program_of(model).state_dict(), dict(plain.state_dict()))
    torch.manual_seed(ap.rank())
    Noisy(model.parameters()).step()
    both = [None, None]
    dist.all_gather_object(both, ap.program_of(model).state_dict())
    assert_close(*both, rtol=0, atol=0)


def stop_after_the_update(folder):
    side, done = Side("dp", adamw), 0
    side.program.save_on_signal(folder / "stopped")
    with pytest.raises(SystemExit):
        for done in range(6):
            side.backward(batch())
            if ap.rank() == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            if done % 3 == 2:
                side.optimizer.step()
    assert done == 3


def run_all(folder):
    resume_each_kind(folder)
    step_a_list()
    read_state_on_one_rank()
    wrapped_lbfgs_and_draws()
    stop_after_the_update(folder)


def test_optimizers_on_two_ranks(tmp_path):
    ap.launch(run_all, 2, args=(tmp_path,))


def gather_on_one_rank():
    side = Side("zero3", adamw)
    steps(side, [0])
    if ap.rank() == 0:
        side.optimizer.state_dict()
    steps(side, [1])


def test_state_that_is_cut_cannot_be_read_by_one_rank_alone():
    with pytest.raises(ap.RankError, match="gathering the optimizer's state"):
        ap.launch(gather_on_one_rank, 2)
