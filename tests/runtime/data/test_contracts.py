"""A sharded loader gives what the plain one gives, whatever its collator, sampler and dataset do, or is refused."""

import io
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler, StackDataset, Subset, get_worker_info

import autopar as ap


def new_program():
    model = nn.Linear(4, 1)
    return ap.parallelize(lambda x: model(x).sum(), None, model, device="cpu")


def sharded(loader):
    return new_program().shard_loader(loader)


class Noisy(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


class Eager:
    """Draws when its iterator is made, not when that is first read."""

    def __len__(self):
        return 3

    def __iter__(self):
        return iter([each.tolist() for each in torch.randperm(7).split(3)])


SAVED = {
    "shuffled": lambda: DataLoader(Noisy(), 3, shuffle=True),
    "generator": lambda: DataLoader(Subset(Noisy(), range(6)), 2, True, generator=torch.Generator().manual_seed(1)),
    "batch sampler": lambda: DataLoader(Noisy(), batch_sampler=Eager()),
}


class Buckets:
    """Each epoch shuffles the last one's order, by a generator and a counter of its own."""

    def __init__(self):
        self.batches, self.dice, self.count = [[0, 1], [2, 3], [4, 5], [6]], np.random.default_rng(0), 0

    def __iter__(self):
        self.count += 1
        self.dice.shuffle(self.batches)
        for batch in self.batches:
            yield [(index + self.count + random.randrange(2)) % 7 for index in batch]


class Curriculum:
    level = 0

    def __iter__(self):
        while True:
            yield [self.level, self.level + 1]


class Centred(Dataset):
    def __len__(self):
        return 7

    def __getitems__(self, indices):
        return [index - sum(indices) / len(indices) for index in indices]


class OwnNoise(Dataset):
    def __init__(self):
        self.dice = np.random.default_rng(0)

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index + self.dice.random()


def left_padded(rows):
    return pad_sequence([torch.ones(1 + row) for row in rows], True, 9, "left")


COLLATORS = {
    "labels": lambda rows: (torch.tensor(rows), torch.arange(len(rows))),
    "count": lambda rows: (torch.tensor(rows), torch.tensor(len(rows))),
    "sorted": lambda rows: torch.tensor(rows[::-1]),
    "time-major": lambda rows: torch.tensor([rows, rows]),
    "padded": left_padded,
}
LOADERS = {
    **{name: lambda f=f: DataLoader(range(7), 4, collate_fn=f) for name, f in COLLATORS.items()},
    "getitems": lambda: DataLoader(Subset(Centred(), range(7)), 4),
    "own generator": lambda: DataLoader(OwnNoise(), 4),
    "strings": lambda: DataLoader([(index, "a" * index) for index in range(7)], 4),
    "one sample": lambda: DataLoader(range(3), 1),
    "lazy sampler": lambda: DataLoader(range(7), batch_sampler=Buckets()),
}


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


BY_ROW = {
    "scaled": lambda x: (x.to("cpu") / 255).view(-1, 1, 2).permute(0, 2, 1),
    "sliced": lambda x: torch.cat([x[:, 1:], x[..., :1]], 1).flip(1).roll(1, -1),
    "normalised": lambda x: (x - x.mean(1, keepdim=True)).softmax(-1),
    "masked": lambda x: written(x, x == 3, x.new_tensor(-100)).add_(torch.ones(()).to(x)),
    "picked": lambda x: x[torch.arange(len(x)), x[:, 0].long() // 4],
    "looked up": lambda x: torch.arange(8)[x.long()],
}
MIXED = {
    "mean": lambda x: x - x.mean(0),
    "std": lambda x: x.clone().div_(x.std() + 1e-6),
    "sum": lambda x: (x >= 0).sum(),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: torch.roll(x, 1, 0),
    "T": lambda x: x @ x.T,
    "getitem": lambda x: x[:2],
    "setitem": lambda x: written(x, 0, 1.0),
    "randn_like": lambda x: x + torch.randn_like(x),
}
SQUARES = torch.arange(8.0).view(4, 2)
"""Each of two ranks has as many rows as columns, so a shape cannot tell."""


def listed(batches):
    return [batch.tolist() for batch in batches]


def retrieval(wrapped):
    """For each batch: its number of passages, and the loss. They are 3 to a query."""
    model = nn.Bilinear(4, 4, 1, bias=False).double().requires_grad_(False)
    model.weight.copy_(torch.arange(16).view(1, 4, 4).sin())

    def loss(queries, passages):
        scores = model(queries.repeat_interleave(3, 0), passages).view(-1, 3)
        return scores.log_softmax(1)[:, 0].mean()

    def collate(samples):
        return torch.stack([each[0] for each in samples]), torch.cat([each[1:] for each in samples])

    program = ap.parallelize(loss, None, model, device="cpu")
    loader = DataLoader(torch.arange(64.0).double().cos().view(4, 4, 4), 3, collate_fn=collate)
    return [(len(batch[1]), program.evaluate(*batch).item()) for batch in wrapped(program, loader)]


def on_every_rank():
    program, seen, errors = new_program(), {}, {}
    whole = program.function(lambda batch: batch)
    for name, make in LOADERS.items():
        random.seed(ap.rank())
        seen[name] = [whole(batch) for batch in program.shard_loader(make())]
    for name in COLLATORS:
        with pytest.raises(ap.SpecError) as caught:
            next(iter(program.shard_loader(LOADERS[name](), pad=9, by_rows=True)))
        errors[name] = str(caught.value)
    with pytest.warns(ap.AutoparWarning, match="no tensor"):
        list(program.shard_loader(LOADERS["strings"](), by_rows=True))
    stacked, padded = DataLoader(range(4), 4), LOADERS["padded"]()
    cases = [(stacked, None), (stacked, False), (padded, None), (padded, True)]
    sizes = [len(next(iter(program.shard_loader(loader, 9, "left", by_rows)))) for loader, by_rows in cases]
    seen["retrieval"] = retrieval(lambda program, loader: program.shard_loader(loader, by_rows=True))
    (x,) = program.shard_loader(DataLoader(SQUARES, 4))
    seen["by row"] = {name: program.function(torch.clone)(change(x)) for name, change in BY_ROW.items()}
    seen["logged"] = f"{x.mean():.1f}"
    for name, change in MIXED.items():
        with pytest.raises(ap.RankError) as caught:
            whole(change(x))
        seen["mixed", name] = str(caught.value)
    return seen, errors, sizes


@pytest.fixture(scope="module")
def ranks():
    return ap.launch(on_every_rank, 2)


@pytest.mark.parametrize("name", LOADERS)
def test_the_loss_gets_one_devices_batches(ranks, name):
    random.seed(0)
    expected = repr(list(LOADERS[name]()))
    assert [repr(seen[name]) for seen, *_ in ranks] == [expected, expected]


def test_work_on_a_part_is_right_or_refused(ranks):
    assert [seen["logged"] for seen, *_ in ranks] == ["1.5", "5.5"]
    for seen, *_ in ranks:
        torch.testing.assert_close(seen["by row"], {name: change(SQUARES) for name, change in BY_ROW.items()})
        assert [name for name in MIXED if f"a call of {name} that" not in seen["mixed", name]] == []


def test_a_rank_loads_only_its_queries_passages(ranks):
    losses = [pytest.approx(loss) for _, loss in retrieval(lambda program, loader: loader)]
    assert [seen["retrieval"] for seen, *_ in ranks] == [list(zip(rows, losses)) for rows in ([6, 3], [3, 0])]


def test_a_wrong_by_rows_is_refused(ranks):
    for _, errors, _ in ranks:
        assert '"1" is not the same' in errors["labels"] and "not equally many rows" in errors["count"]
        assert all("by_rows=True" in error for error in errors.values())


def test_a_rank_loads_only_its_samples_where_that_is_known_to_be_the_same(ranks):
    assert [sizes for *_, sizes in ranks] == 2 * [[2, 4, 4, 2]]


@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_that_are_read_side_by_side_have_the_plain_order(workers):
    def orders(wrap):
        torch.manual_seed(0)
        loaders = [DataLoader(range(7), 3, True), DataLoader(range(7), batch_sampler=Eager(), num_workers=workers)]
        return list(map(listed, zip(*map(wrap, loaders)))), torch.rand(()).item()

    assert orders(new_program().shard_loader) == orders(lambda loader: loader)


def test_an_endless_sampler_is_read_as_training_goes():
    loader = sharded(DataLoader(range(9), batch_sampler=Curriculum()))
    batches = iter(loader)
    for level in (0, 5, 2):
        loader.batch_sampler.level = level
        assert next(batches).tolist() == [level, level + 1]
    resumed = sharded(DataLoader(range(9), batch_sampler=Curriculum()))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ap.CheckpointError, match="does not repeat the first 3 batches"):
        next(iter(resumed))


def test_what_a_sampler_and_a_dataset_keep_is_resumed():
    def run(state=None, first_epoch=0):
        loader = sharded(DataLoader(OwnNoise(), batch_sampler=Buckets()))
        if state:
            torch.save(state, file := io.BytesIO())
            loader.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for epoch in range(first_epoch, 3):
            yield from ((batch.tolist(), loader.state_dict(), epoch) for batch in loader)
            yield None, loader.state_dict(), epoch + 1

    whole = list(run())
    for index, (_, state, epoch) in enumerate(whole):
        assert [batch for batch, *_ in run(state, epoch)] == [batch for batch, *_ in whole[index + 1 :]]


class Counting(OwnNoise):
    """`block` is the key of a cache, which must not be set without it."""

    def __init__(self):
        super().__init__()
        self.calls, self.block = 0, -1

    def __getitem__(self, index):
        self.calls += 1
        if self.block != index // 4:
            self.block, self.cache = index // 4, 100 * (index // 4)
        return super().__getitem__(index) + 10 * self.calls + self.cache


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"num_workers": 2}, marks=pytest.mark.long),
        pytest.param({"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.long),
    ],
    ids=["no workers", "workers", "persistent"],
)
def test_a_datasets_counter_and_a_workers_generator_are_resumed(options):
    loader, plain = sharded(DataLoader(Counting(), 3, **options)), DataLoader(Counting(), 3, **options)
    whole = [(batch.tolist(), loader.state_dict()) for _ in range(2) for batch in loader]
    expected = listed(itertools.chain(plain, plain))
    assert [batch for batch, _ in whole] == expected
    for done in (1, 3, 5):
        resumed = sharded(DataLoader(Counting(), 3, **options))
        torch.save(whole[done - 1][1], file := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert listed(itertools.chain(resumed, resumed if done <= 3 else ())) == expected[done:]


class Frames(Dataset):
    """Can only be read forwards. Its position grows as a counter would."""

    def __init__(self):
        self.stream, self.position = itertools.count(), 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        while self.position <= index:
            frame, self.position = next(self.stream), self.position + 1
        return frame


def test_a_position_in_a_file_is_not_taken_for_a_counter():
    first, second = (sharded(DataLoader(Frames(), 2)) for _ in range(2))
    list(itertools.islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert listed(second) == [[4, 5], [6]]


class Late:
    """A collator that makes its generators on first use, and tells that by a mark, as Hugging Face's does."""

    def __call__(self, rows):
        if not hasattr(self, "has_begun"):
            self.has_begun = True
            self.of_torch, self.of_python = torch.Generator().manual_seed(0), random.Random(0)
            self.old, self.new, self.shared = np.random.RandomState(0), np.random.default_rng(0), random.shuffle
        own = (self.of_python, self.old, self.new)
        return [torch.rand((), generator=self.of_torch).item(), *(each.random() for each in own)]


def test_generators_that_are_made_on_first_use_are_resumed():
    first, second = (sharded(DataLoader(range(3), collate_fn=Late())) for _ in range(2))
    next(batches := iter(first))
    second.load_state_dict(state := first.state_dict())
    assert list(second) == list(batches) and len(state["loading"]) == 4


@pytest.mark.parametrize("name", SAVED)
def test_a_state_of_format_1_resumes_as_it_did(name):
    state, expected = torch.load(Path(__file__).with_name("loader_states_v1.pt"))[name]
    first, second = sharded(SAVED[name]()), sharded(SAVED[name]())
    first.load_state_dict(state)
    second.load_state_dict(first.state_dict())
    for loader in (first, second):
        assert state["version"] == 1 and listed(itertools.chain(loader, loader)) == expected


def test_nested_datasets_draw_for_each_sample_and_each_view():
    def noise(dataset, size):
        torch.manual_seed(0)
        return next(iter(sharded(DataLoader(dataset, size))))

    nested = Subset(Subset(Noisy(), range(7)), range(7))
    assert torch.equal(noise(nested, 4), noise(Noisy(), 4))
    assert len(torch.stack(noise(StackDataset(nested, Noisy()), 4))[..., 1:].unique()) == 24


def set_scale(_):
    get_worker_info().dataset.indices = [6, 5]


def test_workers_and_attributes_are_those_of_the_plain_loader():
    loader = sharded(DataLoader(Subset(range(7), [0, 1]), 2, num_workers=1, worker_init_fn=set_scale))
    assert listed(loader) == [[6, 5]]
    loader.collate_fn, loader.num_workers, loader.prefetch_factor = sum, 0, None
    assert list(loader) == [1]


def test_what_would_be_skipped_or_split_twice_is_refused():
    class Scaled(DataLoader):
        def __iter__(self):
            return (x / 255 for x in super().__iter__())

    wrapper = Curriculum()
    wrapper.inner = DistributedSampler(range(4), 2, 0)
    for loader, message in [(Scaled(range(4)), "own __iter__"), (DataLoader(range(4), batch_sampler=wrapper), "twice")]:
        with pytest.raises(ap.SpecError, match=message):
            sharded(loader)
    with pytest.raises(ap.SpecError, match="by_rows is 'yes'"):
        new_program().shard_loader(DataLoader(range(4)), by_rows="yes")
