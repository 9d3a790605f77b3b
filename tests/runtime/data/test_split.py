"""Whatever a loop does to a sharded loader's batch gives what it gives on one device."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import autopar as ap
from autopar.runtime.data.split import SplitTensor

DATA = torch.arange(14.0).view(7, 2) % 9
"""In batches of 4, 2 and 1. A rank's part, and then the whole, has as many rows as columns, so a shape cannot tell."""
BATCHES = [[0, 1, 2, 3], [4, 5], [6]]


def after(change):
    return lambda x: (change(x), x)[1]


def through_an_earlier_view(x):
    view = x[:, 1:]
    x[0].zero_()
    view += 1
    return x, view


def inferred(x):
    with torch.inference_mode():
        return x.to(torch.float64).reshape(len(x), 1, 2)


def attacked(x):
    x.requires_grad_().square().mean().backward()
    return x.detach() + x.grad


BY_ROW = {
    "scaled": lambda x: (x.to("cpu", torch.float64) / 255).view(x.size(0), -1, 2).permute(0, 2, 1).flatten(1),
    "normalised": lambda x: (x - torch.tensor([1.0, 2.0])).div_(torch.ones(1, 2) * 2),
    "sliced": lambda x: x[:, 1:].unsqueeze(1).transpose(1, 2)[..., 0].contiguous(),
    "masked": lambda x: torch.where(x > 3, x, 0).masked_fill_(x == 5, -100),
    "counted": lambda x: x * len(x) / x.shape[0] + x.numel(),
    "marked again": lambda x: ap.local(x) if isinstance(x, SplitTensor) else x,
    "copied": copy.deepcopy,
    "inferred": inferred,
}
ACROSS_ROWS = {
    "centred": lambda x: x.div_(x.std() + 1) - x.mean(0),
    "numbers": lambda x: torch.tensor([x.sum().item(), float(x.max()), bool((x > 7).any()), int((x != 0).sum())]),
    "numpy": lambda x: torch.from_numpy(x.numpy()[::-1] - np.asarray(x).mean()),
    "listed": lambda x: torch.tensor(x.tolist()),
    "dlpack": torch.from_dlpack,
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
    "flipped": lambda x: (x.flip(0), x.roll(1, 0), x.T, x[:1], x[-1], x.view(-1), x[None]),
    "products": lambda x: (x @ x.T, torch.cdist(x, x), torch.einsum("ab,cb->ac", x, x), x.tril()),
    "broadcast": lambda x: (x[:, 0] - x[:, :1], x + torch.arange(len(x))[:, None]),
    "mixup": lambda x: 0.3 * x + 0.7 * x[torch.randperm(len(x))],
    "noise": lambda x: F.dropout(x + torch.randn_like(x)),
    "joined": lambda x: (torch.cat([x, x]), torch.stack(list(x)), x.chunk(2), x[x > 3]),
    "set": after(lambda x: x.__setitem__(x > 3, -100)),
    "applied": after(lambda x: x.apply_(lambda value: -value)),
    "set by numpy": after(lambda x: x.numpy().fill(3)),
    "unsqueezed in place": after(lambda x: x.unsqueeze_(0)),
    "out": after(lambda x: torch.add(torch.ones(len(x), 2), 1, out=x)),
    "into a plain tensor": lambda x: torch.ones(len(x), 2).add_(x),
    "view": through_an_earlier_view,
    "gradient": attacked,
}


pytestmark = pytest.mark.long


def results(wrap, whole):
    seen = {}
    for name, change in (BY_ROW | ACROSS_ROWS).items():
        torch.manual_seed(0)
        made = [change(x) for x in wrap(DataLoader(DATA, batch_sampler=BATCHES))]
        if name in BY_ROW and wrap is not iter:
            assert all(isinstance(each, SplitTensor) and each.memory.whole is None for each in made), name
        seen[name] = list(map(whole, made))
    ragged = DataLoader([torch.ones(1 + size) for size in range(5)], 4, collate_fn=lambda x: pad_sequence(x, True))
    seen["padded"] = [(tuple(x.shape), whole(x[:, 1:] - 1)) for x in wrap(ragged)]
    with ThreadPoolExecutor(1) as pool:
        seen["prefetched"] = pool.submit(lambda xs: [x.mean() for x in xs], wrap(DataLoader(DATA, 4))).result()
    return seen


def encoded(step, x):
    """The gradient of a weight that is used before the step."""
    scale = torch.ones(2, requires_grad=True)
    step(x * scale)
    return scale.grad


def on_every_rank(folder):
    model = nn.Linear(2, 1)
    program = ap.parallelize(lambda x: (model(x) * 0 + x.square()).sum(), None, model, device="cpu")
    warnings.filterwarnings("ignore", "the program has compiled")
    seen = results(lambda loader: program.shard_loader(loader, 0, by_rows=True), program.function(lambda x: x))
    (x,) = program.shard_loader(DataLoader(DATA, 7))
    assert program.function(lambda a, b: torch.tensor(a is b))(x, x) and "size=(7, 2)" in repr(x)
    program.save(folder, [x + 1])
    torch.testing.assert_close(program.load(folder), [DATA + 1])
    for part in (x, ap.local(DATA)):
        with pytest.raises(ap.PlanError, match="pass it as an argument"):
            program.function(lambda part=part: part + 1)()
    torch.testing.assert_close(encoded(program.value_and_grad, x), 2 * DATA.square().sum(0))
    with pytest.raises(ap.PlanError, match="requires grad, but is only this rank's part"):
        encoded(program.value_and_grad, ap.local(DATA))
    return seen


def test_work_on_a_batch_is_one_devices(tmp_path):
    expected = results(iter, lambda x: x)
    for seen in ap.launch(on_every_rank, 2, (tmp_path / "saved",)):
        torch.testing.assert_close(seen, expected)


def differing(case):
    model = nn.Linear(2, 1)
    program = ap.parallelize(lambda x: model(x).sum(), None, model, device="cpu")
    (x,) = program.shard_loader(DataLoader(DATA, 7))
    if case == "even to log it on one" and ap.rank() == 0:
        x.sum()
    repr(x[:, ap.rank()])
    program.evaluate(x)
    program.evaluate(x * (1 + ap.rank()))


@pytest.mark.parametrize("advice", ["even to log it on one", "change them alike"])
def test_ranks_that_treat_a_batch_differently_are_told(advice):
    with pytest.raises(ap.RankError, match=advice):
        ap.launch(differing, 2, (advice,))
