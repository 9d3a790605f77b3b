"""Runs both sides of each pair in migrating.md, as one of 2 ranks."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from examples.gpt import GPT, next_token_loss
from tests.docs.pages import SECTIONS, prelude, run

PAIRS = [section for section in SECTIONS if section.page.name == "migrating.md" and len(section.python) == 2]


def trained_by(block, page):
    scope = prelude()
    scope.update(rank=dist.get_rank(), model=GPT(vocabulary=32, width=64, layers=2, context=8).double())

    def train(model, data_ranks=2):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for batch in scope["loader"]:
            optimizer.zero_grad()
            next_token_loss(model, *(each.chunk(data_ranks)[dist.get_rank() % data_ranks] for each in batch)).backward()
            optimizer.step()

    scope["train"] = train
    run(block, page, scope)
    return scope


def compare_pairs():
    dist.init_process_group("gloo")
    for section in PAIRS:
        theirs, ours = (trained_by(block, section.page) for block in section.python)
        # A pipeline's rank trains only its stage.
        trained = {name: value for name, value in theirs["model"].named_parameters() if value.grad is not None}
        expected = {
            name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in trained.items()
        }
        actual = copy.deepcopy(ours["model"]).state_dict()
        assert expected, section.name
        torch.testing.assert_close({name: actual[name] for name in expected}, expected, rtol=1e-7, atol=1e-9)
    dist.barrier()
    dist.destroy_process_group()
