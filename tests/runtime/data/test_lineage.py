"""What a loop makes of a sharded loader's part reaches the loss as on one device, or is refused."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import autopar as ap

DATA = torch.arange(14.0).view(7, 2) % 9
"""In batches of 4, 2 and 1. A rank's part, and then the whole, has as many rows as columns, so a shape cannot tell."""
BATCHES = [[0, 1, 2, 3], [4, 5], [6]]


def after(change):
    return lambda x: (change(x), x)[1]


def through_an_earlier_view(x):
    view = x[:, 1:]
    x[0].zero_()
    return view


def inferred(x):
    with torch.inference_mode():
        return x.to(torch.float64).reshape(len(x), 1, 2)


def attacked(x):
    x.requires_grad_().square().mean().backward()
    return x.detach() + x.grad


def shifted(x):
    made = x.new_zeros(x.shape)
    made[:, 1:] = x[:, :-1]
    made[:, 0] = 7
    return made


def frozen(x, mode=torch.no_grad):
    torch.manual_seed(0)
    text = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU(), nn.Dropout()).eval()
    image = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()).eval()
    with mode():
        hidden = text(x.long())[:, None]
        return image(F.scaled_dot_product_attention(hidden, hidden, hidden) + hidden @ hidden.mT @ hidden)


def totalled(x):
    total = torch.zeros(2)
    total[0] += x.ge(0).sum()
    return total


BY_ROW = {
    "scaled": lambda x: (x.to("cpu", torch.float64) / 255).view(x.size(0), 1, 2).permute(0, 2, 1).flatten(1),
    "normalised": lambda x: (x - torch.tensor([1.0, 2.0])).div_(torch.ones(1, 2) * 2),
    "sliced": lambda x: x[:, 1:].unsqueeze(1).transpose(1, 2)[..., 0].contiguous(),
    "masked": lambda x: torch.where(x > 3, x, 0).masked_fill_(x == 5, -100),
    "joined": lambda x: F.pad(torch.stack([x, torch.cat([torch.ones(len(x), 1), x[:, 1:]], 1)], -1), (1, 0)),
    "reduced": lambda x: x.log_softmax(1).sum(1) + x.max(-1).values + x.argmax(1) + x.norm(dim=1) + x.cumsum(1)[:, 1],
    "one hot": lambda x: F.one_hot(x.long(), 9)[:, 0] + torch.zeros(len(x), 9).scatter_(1, x.long(), 1),
    "columns": lambda x: x[:, [1, 0]].repeat(1, 2).data // 2,
    "set": after(lambda x: x.__setitem__(x > 3, -100)),
    "applied": after(lambda x: x.apply_(lambda value: -value)),
    "into a plain tensor": lambda x: torch.ones(len(x), 2).add_(x),
    "shifted": shifted,
    "frozen": frozen,
    "frozen and inferred": lambda x: frozen(x, torch.inference_mode),
    "marked again": lambda x: x if type(x) is torch.Tensor else ap.local(torch.from_numpy(x.numpy())),
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
    "copied": copy.deepcopy,
    "inferred": inferred,
}
ACROSS_ROWS = {
    "centred": lambda x: x.div_(x.std() + 1) - x.mean(0),
    "statistic": lambda x: (x, x.ge(0).sum()),
    "total": totalled,
    "number": lambda x: x - x.mean().item(),
    "looked up by a statistic": lambda x: torch.ones(9)[x.max().long()],
    "flipped": lambda x: x.flip(0),
    "first rows": lambda x: x[:2, 1:],
    "new dim": lambda x: x[None],
    "fixed size": lambda x: x.view(4, -1),
    "distances": lambda x: torch.cdist(x, x),
    "einsum": lambda x: torch.einsum("ab,cb->ac", x, x),
    "triangle": lambda x: x.tril(),
    "batch norm": nn.BatchNorm1d(2, affine=False),
    "layer norm": lambda x: F.layer_norm(x, x.shape),
    "broadcast": lambda x: x[:, 0] - x[:, :1],
    "numbered": lambda x: x + torch.arange(len(x))[:, None],
    "mixup": lambda x: 0.3 * x + 0.7 * x[torch.randperm(len(x))],
    "noise": lambda x: x + torch.randn(x.shape),
    "dropout": F.dropout,
    "joined": lambda x: torch.cat([x, x]),
    "stacked": lambda x: torch.stack(list(x)),
    "set": after(lambda x: x.__setitem__((slice(None), 0), x.mean())),
    "data": after(lambda x: setattr(x, "data", x.flip(0))),
    "unsqueezed in place": after(lambda x: x.unsqueeze_(0)),
    "out": after(lambda x: torch.add(x.flip(0), 1, out=x)),
    "view": through_an_earlier_view,
    "gradient": attacked,
}


pytestmark = pytest.mark.long


def results(wrap, whole):
    seen = {}
    for name, change in BY_ROW.items():
        seen[name] = [whole(change(x)) for x in wrap(DataLoader(DATA, batch_sampler=BATCHES))]
    ragged = DataLoader([torch.ones(1 + size) for size in range(5)], 4, collate_fn=lambda x: pad_sequence(x, True))
    seen["padded"] = [(whole(x.mean(1)), whole(x[:, 1:] - 1)) for x in wrap(ragged)]
    with ThreadPoolExecutor(1) as pool:
        seen["prefetched"] = pool.submit(lambda xs: [x.mean() for x in xs], wrap(DataLoader(DATA, 4))).result()
    return seen


def on_every_rank(store):
    model = nn.Linear(2, 1)
    program = ap.parallelize(lambda x: (model(x) * 0 + x.square()).sum(), None, model, device="cpu")
    warnings.filterwarnings("ignore", "the program has compiled")
    seen = results(lambda loader: program.shard_loader(loader, 0, by_rows=True), program.function(lambda x: x))
    for name, change in ACROSS_ROWS.items():
        (x,) = program.shard_loader(DataLoader(DATA[:4], 4))
        with pytest.raises(ap.RankError, match=r"(?s)into the loss.*by_rows=False"):
            program.function(lambda x: x)(change(x))
            pytest.fail(name)
    (x,) = program.shard_loader(DataLoader(DATA, 7))
    assert program.function(lambda a, b: torch.tensor(a is b))(x, x)
    if ap.rank() == 0:
        assert (len(x), x.tolist(), x.numpy().shape, repr(x[0])) == (4, DATA[:4].tolist(), (4, 2), repr(DATA[0]))
        assert type(pickle.loads(pickle.dumps(x.sum()))) is torch.Tensor
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=ap.rank(), world_size=2)
    dist.all_reduce(total := x.sum())
    assert total.item() == DATA.sum()
    dist.destroy_process_group()
    for part in (x, ap.local(DATA)):
        with pytest.raises(ap.PlanError, match="pass it as an argument"):
            program.function(lambda part=part: part + 1)()
        with pytest.raises(ap.PlanError, match="requires grad, but is only this rank's part"):
            program.value_and_grad(part * torch.ones(2, requires_grad=True))
    return seen


def test_work_on_a_part_is_one_devices_or_refused(tmp_path):
    expected = results(iter, lambda x: x)
    for seen in ap.launch(on_every_rank, 2, (tmp_path / "store",)):
        torch.testing.assert_close(seen, expected)


def differing(case):
    model = nn.Linear(2, 1)
    program = ap.parallelize(lambda x, count=1: model(x).sum() / count, None, model, device="cpu")
    (x,) = program.shard_loader(DataLoader(DATA, 7))
    program.evaluate(x)
    program.evaluate(*((x * len(x),) if case == "change them alike" else (x, len(x))))


@pytest.mark.parametrize("advice", ["the same Python values", "change them alike"])
def test_ranks_that_treat_a_batch_differently_are_told(advice):
    with pytest.raises(ap.RankError, match=advice):
        ap.launch(differing, 2, (advice,))
