"""A sharded stream gives the plain loader's batches, resumes exactly, and fails on all ranks or none."""

import copy
import io
import itertools
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import autopar as ap
from autopar.runtime.data.parts import Part, join_parts
from tests.program.test_ordinary_loop import assert_same_gradients

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")


class Numbers(IterableDataset):
    def __init__(self, values=range(9)):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class Shuffled(IterableDataset):
    """Draws from every kind of generator, and each epoch goes on from the last. Workers end at different times."""

    def __init__(self):
        self.order, self.passes, self.dice = list(range(9)), 0, np.random.default_rng(0)

    def __iter__(self):
        info = get_worker_info()
        self.passes += 1
        random.shuffle(self.order)
        for index in self.order[: 3 if info and not info.id else 9]:
            yield torch.tensor([index + self.passes, torch.rand(()), np.random.rand(), self.dice.random()]).float()


class Counting(IterableDataset):
    def __init__(self, counts_late=False):
        self.at, self.counts_late, self.read = {"next": 0}, counts_late, set()

    def __iter__(self):
        for index in range(self.at["next"], 9):
            self.at["next"] = index + (not self.counts_late)
            self.read.add(index)
            yield index
        self.at["next"] = 0

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.at = state


def noisy(rows):
    return torch.tensor(rows) + torch.rand(len(rows))


LOADERS = {
    "short last": lambda: DataLoader(Numbers(), 4),
    "drop_last": lambda: DataLoader(Numbers(), 4, drop_last=True),
    "ready batches": lambda: DataLoader(Numbers(np.arange(12).reshape(3, 4)), None),
    "shuffled": lambda: DataLoader(Shuffled(), 2),
    "generator": lambda: DataLoader(Shuffled(), 2, generator=torch.Generator().manual_seed(1)),
    "random collator": lambda: DataLoader(Numbers(), 4, collate_fn=noisy),
    "own state": lambda: DataLoader(Counting(), 2),
    "own state that is off by one": lambda: DataLoader(Counting(True), 2),
}
WITH_WORKERS = {
    "workers": lambda: DataLoader(Shuffled(), 2, num_workers=2),
    "persistent": lambda: DataLoader(Shuffled(), 2, num_workers=2, persistent_workers=True),
}
ALL = [*LOADERS, *(pytest.param(name, marks=pytest.mark.long) for name in WITH_WORKERS)]


def seed(number):
    torch.manual_seed(number), random.seed(number), np.random.seed(number)


def new_program(**options):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    return ap.parallelize(lambda x: model(x).sum(), None, model, device="cpu", **options)


def listed(loader, epochs=1):
    return [batch.tolist() for _ in range(epochs) for batch in loader]


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_resumes(make, stops=(1, 2, None)):
    """`stops` are places in the second of three epochs. None is after it."""
    program = new_program()
    seed(0)
    expected = listed(make(), 3)
    for stop in stops:
        loader, resumed = program.shard_loader(make()), program.shard_loader(make())
        seed(0)
        seen = listed(loader) + listed(itertools.islice(loader, stop))
        seed(5)
        resumed.load_state_dict(stored(loader.state_dict()))
        resumed.load_state_dict(stored(resumed.state_dict()))
        assert seen + listed(resumed, 2 if stop else 1) == expected


@pytest.mark.parametrize("name", ALL)
def test_the_plain_loaders_batches_also_after_a_resume(name):
    check_resumes((LOADERS | WITH_WORKERS)[name])


def test_a_datasets_own_state_saves_the_replay():
    loader, resumed = (new_program().shard_loader(DataLoader(Counting(), 2)) for _ in range(2))
    listed(itertools.islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    assert listed(resumed) == [[8]] and resumed.dataset.read == {6, 7, 8}


def test_an_endless_stream_is_read_no_further_than_it_is_used():
    values = itertools.count()
    loader = new_program().shard_loader(DataLoader(Numbers(values), 2))
    assert listed(itertools.islice(loader, 2)) == [[0, 1], [2, 3]] and next(values) == 4


def test_the_loop_does_not_draw_the_streams_numbers():
    loader = new_program().shard_loader(DataLoader(Numbers(torch.rand(()) for _ in range(4)), 2))
    drawn = [value for batch in loader for value in [*batch.tolist(), *torch.rand(4).tolist()]]
    assert len(set(drawn)) == 12


def test_zipped_streams_draw_different_numbers():
    loaders = [new_program().shard_loader(DataLoader(Numbers(random.random() for _ in range(4)), 2)) for _ in range(2)]
    assert len({value for pair in zip(*loaders) for batch in pair for value in batch.tolist()}) == 8


def test_a_loader_goes_back_to_its_own_earlier_state():
    loader = new_program().shard_loader(LOADERS["shuffled"]())
    next(batches := iter(loader))
    state, expected = loader.state_dict(), listed(batches) + listed(loader)
    loader.load_state_dict(state)
    assert listed(loader, 2) == expected


def test_a_state_that_cannot_be_resumed_is_refused():
    program = new_program()
    loader = program.shard_loader(DataLoader(Numbers(), 2))
    next(iter(loader))
    state, of_map = loader.state_dict(), program.shard_loader(DataLoader(range(3))).state_dict()
    for other, given, message in [
        (DataLoader(Numbers(), 3), state, "batch_size=2"),
        (DataLoader(Numbers(range(1, 9)), 2), state, "does not repeat"),
        (DataLoader(range(9), 2), state, "that of a stream"),
        (DataLoader(Numbers(), 2), of_map, "not the state"),
        (DataLoader(Numbers(), 2), state | {"version": 99}, "newer"),
    ]:
        with pytest.raises(ap.CheckpointError, match=message):
            (resumed := program.shard_loader(other)).load_state_dict(given)
            list(resumed)


@pytest.mark.parametrize("name", ["shuffled", "own state"])
def test_states_of_version_3_open(name):
    state, expected = torch.load(Path(__file__).with_name("stream_states_v3.pt"), weights_only=True)[name]
    loader = new_program().shard_loader(LOADERS[name]())
    loader.load_state_dict(state)
    assert state["version"] == 3 and listed(loader, 2) == expected


def test_a_signal_waits_for_the_ordinary_loops_next_update(tmp_path):
    model, seen = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    program = ap.parallelize(lambda x: model(x).sum(), None, model, optimizer=optimizer, device="cpu")
    loader = program.shard_loader(DataLoader(Numbers(torch.arange(36.0).view(9, 4)), 2))
    program.save_on_signal(tmp_path / "saved", extra=loader.state_dict, signals=[signal.SIGUSR1])
    with pytest.raises(SystemExit):
        for batch in loader:
            signal.raise_signal(signal.SIGUSR1)
            program(batch).backward()
            seen.append(batch.tolist())
            if len(seen) == 3:
                optimizer.step()
    resumed = program.shard_loader(plain := DataLoader(loader.dataset, 2))
    resumed.load_state_dict(program.load(tmp_path / "saved"))
    assert len(seen) == 3 and seen + listed(resumed) == listed(plain)


@pytest.mark.long
def test_streams_of_datasets(tmp_path):
    import datasets

    files = [tmp_path / f"{number}.jsonl" for number in range(3)]
    for number, file in enumerate(files):
        file.write_text("".join(f'{{"x": {number * 5 + row}}}\n' for row in range(5)))
    read = datasets.Dataset.from_json(list(map(str, files)), cache_dir=str(tmp_path))

    def make(change, epoch=0, **options):
        stream = change(read.to_iterable_dataset(3))
        stream.set_epoch(epoch)
        return DataLoader(stream, 2, collate_fn=lambda rows: torch.tensor([row["x"] for row in rows]), **options)

    def shuffled(stream):
        return stream.shuffle(seed=1, buffer_size=4)

    for change in (lambda stream: stream, shuffled, lambda stream: stream.skip(1).take(9)):
        check_resumes(lambda: make(change), (1, 3, 5, None))  # noqa: B023
    check_resumes(lambda: make(lambda stream: stream, num_workers=2), [3])
    for change, has_shortcut in [(shuffled, False), (lambda stream: stream, True)]:
        loader, resumed = (new_program().shard_loader(make(change)) for _ in range(2))
        loader.dataset.set_epoch(2)
        seen = listed(itertools.islice(loader, 3))
        resumed.load_state_dict(state := loader.state_dict())
        assert seen + listed(resumed) == listed(make(change, 2)) and bool(state["shortcut"]) == has_shortcut


def padded(rows):
    return pad_sequence([torch.ones(1 + row) for row in rows], True)


def failing():
    yield from range(2)
    if ap.rank() == 1:
        raise OSError("the disk is gone")
    yield from range(2)


def join_whole(batch, executor):
    (joined,) = join_parts([batch], ["x"], executor)
    return joined if torch.is_tensor(joined) else joined.whole(executor)


def the_loss_gets_one_devices_batches():
    program = new_program(mesh=ap.Mesh(dp=2))

    def whole(batch):
        return join_whole(batch, program._engine.connected())

    cases = [(make, {}) for make in (LOADERS | WITH_WORKERS).values()]
    cases += [(lambda: DataLoader(Numbers(), 4, collate_fn=padded), {"by_rows": True, "pad": 0})]
    cases += [(LOADERS["random collator"], {"by_rows": True})]
    for make, options in cases:
        seed(0)
        expected, loader = listed(make(), 2), program.shard_loader(make(), **options)
        seed(ap.rank())
        assert [whole(batch).tolist() for _ in range(2) for batch in loader] == expected
    parts = list(program.shard_loader(LOADERS["short last"]()))
    assert {type(part) for part in parts} == {Part} and list(map(len, parts)) == [2, 2, 1 - ap.rank()]
    assert next(iter(program.shard_loader(DataLoader(Numbers("abc"), 2)))) == ["a", "b"]

    state, expected = torch.load(Path(__file__).with_name("stream_states_v3.pt"), weights_only=True)["shuffled"]
    (loader := program.shard_loader(LOADERS["shuffled"]())).load_state_dict(state)
    assert [whole(batch).tolist() for _ in range(2) for batch in loader] == expected

    for values, kind, message in [
        (range(ap.rank(), 8, 2), ap.RankError, "different samples for batch 1"),
        (range(4 + 2 * ap.rank()), ap.RankError, "ends before batch 3 on rank 0"),
        (failing(), [ap.RankError, OSError][ap.rank()], "the disk is gone"),
    ]:
        with pytest.raises(kind, match=message):
            list(program.shard_loader(DataLoader(Numbers(values), 2)))
    with pytest.raises(ap.SpecError, match="first batch differs"):
        list(program.shard_loader(DataLoader(Numbers(), 4, collate_fn=padded), by_rows=True))


def loops_of_the_users_own():
    torch.manual_seed(0)
    rows, plain = torch.randn(9, 4), nn.Linear(4, 1)
    model, wrapped = copy.deepcopy(plain), ap.wrap(copy.deepcopy(plain), mesh=ap.Mesh(dp=2), device="cpu")
    program = ap.parallelize(lambda x: model(x).square().mean(), None, model, mesh=ap.Mesh(dp=2), device="cpu")
    for loader in (DataLoader(rows, 4), DataLoader(Numbers(rows), 4), DataLoader(Numbers(rows.split(4)), None)):
        for batch in loader:
            plain(batch).square().mean().backward()
        for batch in program.shard_loader(loader):
            program(batch).backward()
        with pytest.warns(ap.AutoparWarning, match="repeat one"):
            own = list(ap.program_of(wrapped).shard_loader(loader))
        assert [type(batch) for batch in own] == [torch.Tensor] * 3 and list(map(len, own)) == [2, 2, 1]
        for batch in own:
            wrapped(batch).square().mean().backward()
        for each in (model, wrapped):
            assert_same_gradients(each, plain)


def on_two_ranks():
    the_loss_gets_one_devices_batches()
    loops_of_the_users_own()


@pytest.mark.long
def test_on_two_ranks():
    ap.launch(on_two_ranks, 2)


@pytest.mark.long
def test_a_state_from_between_a_break_and_the_next_batch_has_the_persistent_workers_generators():
    def after_break(saves):
        seed(0)
        loader = new_program().shard_loader(WITH_WORKERS["persistent"]())
        next(iter(loader))
        batches = iter(loader)
        return saves and stored(loader.state_dict()), listed(batches) + listed(loader)

    state, expected = after_break(True)
    assert after_break(False)[1] == expected
    seed(5)
    resumed = new_program().shard_loader(WITH_WORKERS["persistent"]())
    resumed.load_state_dict(state)
    assert listed(resumed, 2) == expected
