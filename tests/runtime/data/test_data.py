"""Four ranks that each load a part of the data train as one process does on all of it."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import autopar as ap

SAMPLES, PAD = 11, {"ids": 0, "labels": -100}
CLOSE = {"rtol": 1e-9, "atol": 1e-11}


class Sentences(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.read.append(index)
        return (torch.arange(2 + index % 4) + index) % 8 + 1


def collate(rows, side="right"):
    padded = {name: pad_sequence(rows, True, value, side) for name, value in PAD.items()}
    return {**padded, "temperature": torch.tensor(2.0)}


def loader(batch_size=5, side="right", **options):
    return DataLoader(Sentences(), batch_size, shuffle=True, collate_fn=partial(collate, side=side), **options)


def make_program(sizes, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 5), nn.Dropout(0.1), nn.Linear(5, 9)).double()

    def loss(ids, labels, temperature):
        logits = model(ids).cumsum(1) / temperature
        return F.cross_entropy(logits.mT, labels), logits

    specs = {"1.weight": ("tp", None)} if "tp" in sizes else None
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return ap.parallelize(loss, None, model, mesh=ap.Mesh(**sizes), specs=specs, optimizer=optimizer, device="cpu")


def epochs(batches, count):
    return itertools.chain.from_iterable(itertools.repeat(batches, count))


def error_of(attempt):
    with pytest.raises(ap.AutoparError) as caught:
        attempt()
    return f"{type(caught.value).__name__}: {caught.value}"


def uneven_stream(program):
    batch = collate([Sentences()[index] for index in range(7)])
    bounds = {1: [0, 7], 2: [0, 1, 7], 4: [0, 0, 4, 5, 7]}[program.data_size]
    rows = slice(*bounds[program.data_rank : program.data_rank + 2])
    part = ap.local({name: tensor[rows] if tensor.ndim else tensor for name, tensor in batch.items()})
    return program.step(part["ids"][:, :-1].to("cpu"), part["labels"][:, 1:], part["temperature"]), bool(
        program.verify(**part)
    )


MESHES = [("both", {"dp": 2, "tp": 2}, "right"), ("data", {"dp": 4}, "left"), ("cut", {"cp": 2, "dp": 2}, "right")]


def on_every_rank():
    out = {}
    for name, sizes, side in MESHES:
        program, plain = make_program(sizes, seed=ap.rank()), loader(side=side)
        sharded = program.shard_loader(plain, pad=PAD, pad_side=side, by_rows=True)
        out[name] = [program.step(**batch) for batch in epochs(sharded, 2)]
        out[name, "read"] = plain.dataset.read
        out[name, "stream"] = uneven_stream(program)

    program = make_program({"dp": 2, "tp": 2})
    sharded = program.shard_loader(loader(), pad=PAD, by_rows=True)
    for batch in itertools.islice(sharded, 2):
        program.step(**batch)
    out["state"] = sharded.state_dict()
    out["own rows"] = [x.tolist() for x in program.shard_loader(DataLoader(range(4), 3))]
    program = make_program({"dp": 4}, seed=7)
    resumed = program.shard_loader(loader(), pad=PAD, by_rows=True)
    resumed.load_state_dict(out["state"])
    out["resumed"] = [program.function(lambda ids, **_: ids)(**batch) for batch in epochs(resumed, 2)]

    program = make_program({"dp": 2, "tp": 2})
    ragged, own = collate([Sentences()[program.data_rank]]), collate([Sentences()[4 * (ap.rank() % 2)]])
    out["ragged"], out["peers"] = (error_of(partial(program.step, **ap.local(batch))) for batch in (ragged, own))
    return out


@pytest.fixture(scope="module")
def ranks():
    return ap.launch(on_every_rank, 4)


@pytest.mark.parametrize(("name", "side"), [(name, side) for name, _, side in MESHES])
def test_results_equal_the_global_batchs(ranks, name, side):
    program = make_program({"dp": 1})
    expected = [program.step(**batch) for batch in epochs(loader(side=side), 2)]
    stream = uneven_stream(program)
    for out in ranks:
        torch.testing.assert_close((out[name], out[name, "stream"]), (expected, stream), **CLOSE)


def test_each_sample_is_loaded_once_an_epoch_by_one_data_rank(ranks):
    """But for the first batch, which every rank checks."""
    checked, all_samples = ranks[0]["data", "read"][:5], sorted(2 * list(range(SAMPLES)))
    assert sorted(checked + [index for out in ranks for index in out["data", "read"][5:]]) == all_samples
    read = [out["both", "read"] for out in ranks]
    assert (read[0], read[2]) == (read[1], read[3])
    assert sorted(read[0] + read[2][5:]) == all_samples


def test_a_position_resumes_on_another_mesh_and_in_later_epochs(ranks):
    program = make_program({"dp": 1})
    expected = [batch["ids"] for batch in epochs(loader(), 2)][2:]
    alone = program.shard_loader(loader())
    alone.load_state_dict(ranks[0]["state"])
    for resumed in (ranks[3]["resumed"], [torch.as_tensor(batch["ids"].tolist()) for batch in epochs(alone, 2)]):
        torch.testing.assert_close(resumed, expected)


def test_the_loop_reads_this_ranks_rows(ranks):
    assert [out["own rows"] for out in ranks] == 2 * [[[0, 1], [3]]] + 2 * [[[2], []]]


def test_parts_that_do_not_fit_are_refused(ranks):
    assert all(words in ranks[2]["ragged"] for words in ("RankError", '"ids"', "[1, 2]", "[1, 3]", "pad="))
    assert all(words in ranks[2]["peers"] for words in ("RankError", "ranks 0 and 1", "same data_rank"))


def test_workers_and_a_generator_of_the_loaders_own():
    def made():
        return loader(4, generator=torch.Generator().manual_seed(5), num_workers=1, persistent_workers=True)

    def rows(batches):
        return [batch["ids"].tolist() for batch in batches]

    program, expected = make_program({"dp": 2}), rows(epochs(made(), 3))
    sharded, resumed = program.shard_loader(made()), program.shard_loader(made())
    assert rows(sharded) == expected[:3] and len(sharded) == 3
    resumed.load_state_dict(sharded.state_dict())
    assert rows(epochs(resumed, 2)) == rows(epochs(sharded, 2)) == expected[3:]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [1, 2], "DataLoader"),
        (lambda: DataLoader(torch.utils.data.datapipes.iter.IterableWrapper([])), "DataPipe"),
        (lambda: DataLoader(Sentences(), None), "batch_size"),
        (lambda: DataLoader(Sentences(), sampler=torch.utils.data.DistributedSampler(Sentences(), 2, 0)), "twice"),
    ],
)
def test_loaders_that_cannot_be_sharded(make, message):
    with pytest.raises(ap.SpecError, match=message):
        make_program({"dp": 2}).shard_loader(make())


def test_the_state_of_another_loader_is_refused():
    program = make_program({"dp": 2})
    state = program.shard_loader(DataLoader(range(5))).state_dict()
    for given, message in [(state, "5 samples"), ({}, "not the state"), (state | {"version": 99}, "newer")]:
        with pytest.raises(ap.CheckpointError, match=message):
            program.shard_loader(loader()).load_state_dict(given)
