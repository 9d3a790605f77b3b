"""Loaders, collators and habits with which a sharded batch could silently differ from the global one."""

import copy
import dataclasses
import io
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, Subset, default_collate

import autopar as ap
from autopar.runtime.data.parts import Part

FEATURES = [{"input_ids": list(range(1, 2 + index % 3)), "label": index} for index in range(5)]


class Augmented(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


class Shuffled(Sampler):
    def __len__(self):
        return 5

    def __iter__(self):
        return iter(random.sample(range(5), 5))


@dataclasses.dataclass
class Weighted:
    rows: torch.Tensor
    weights: torch.Tensor


def new_program():
    model = nn.Linear(4, 1)
    return ap.parallelize(lambda x: model(x).sum(), None, model, device="cpu")


def padding_collator():
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    return DataCollatorWithPadding(PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>"))


def as_the_loss_sees_it():
    """The same on any number of ranks. With 5 samples in fours, the last batch leaves rank 1 with none."""
    program, seen = new_program(), {}
    whole = program.function(lambda *args, **kwargs: (args, kwargs))

    def sharded(dataset, pad=None, **options):
        torch.manual_seed(1)
        return program.shard_loader(DataLoader(dataset, 4, **options), pad, by_rows=True)

    for workers in (0, 1):
        loader = sharded(Subset(Augmented(), range(5)), shuffle=True, num_workers=workers)
        seen["augmented", workers] = [whole(batch) for _ in range(2) for batch in loader]

    loader = sharded(range(5), collate_fn=lambda rows: Weighted(torch.tensor(rows), torch.ones(2)))
    seen["two weights and two rows"] = [whole(**vars(batch)) for batch in loader]

    seen["hugging face"] = []
    for batch in sharded(FEATURES, {"input_ids": 0, "attention_mask": 0}, collate_fn=padding_collator()):
        labels = batch.to("cpu").pop("labels")
        seen["hugging face"].append(whole(pickle.loads(pickle.dumps(labels)), **copy.deepcopy(batch)))

    loader = sharded(range(5))
    seen["nested"] = [(whole(outer), [whole(inner) for inner in loader]) for outer in loader]
    seen["no rows at all"] = whole(ap.local(torch.ones(0, 3)))
    return seen


def on_every_rank():
    program, errors = new_program(), {}
    counting = DataLoader(range(4), 4, collate_fn=lambda rows: (default_collate(rows), len(rows)))
    with pytest.raises(ap.SpecError) as caught:
        list(program.shard_loader(counting, by_rows=True))
    errors["count"] = str(caught.value)
    labels = ap.local(torch.zeros(1, 2 + ap.rank()), pad=0)
    labels[labels == 0] = -100
    with pytest.raises(ap.RankError) as changed:
        program.function(torch.clone)(labels)
    errors["changed"] = str(changed.value)
    return as_the_loss_sees_it(), errors


@pytest.fixture(scope="module")
def ranks():
    return ap.launch(on_every_rank, 2)


def test_the_loss_sees_the_batches_of_one_process(ranks):
    expected = as_the_loss_sees_it()
    torch.testing.assert_close(expected["augmented", 1], expected["augmented", 0])
    draws = torch.cat([args[0][:, 1:].flatten() for args, _ in expected["augmented", 0]])
    assert len(draws.unique()) == 30
    for seen, _ in ranks:
        torch.testing.assert_close(seen, expected, rtol=0, atol=0)


def test_what_would_describe_one_part_alone_is_reported(ranks):
    for _, errors in ranks:
        assert "is 4 in the whole batch, but 2 in a part" in errors["count"]
        assert "loses its pad value" in errors["changed"]


def test_copies_stay_parts():
    part, file = ap.local(torch.ones(2, 3), pad=7), io.BytesIO()
    torch.save(part, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for made in (copy.copy(part), copy.deepcopy(part), pickle.loads(pickle.dumps(part)), saved, part.bool()):
        assert (type(made), made.padding, made.tolist()) == (Part, (7, "right"), part.tolist())


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": Shuffled()}], ids=["torch", "random"])
def test_resuming_after_any_batch_or_epoch_gives_the_rest(options):
    def run(state=None, first_epoch=0):
        program = new_program()
        train, test = (program.shard_loader(DataLoader(Augmented(), 3, **each)) for each in (options, {}))
        if state:
            train.load_state_dict(state)
        for epoch in range(first_epoch, 3):
            for batch in train:
                yield batch.tolist(), train.state_dict(), epoch
            list(test)  # This draws from torch's generator.
            random.random()
            yield None, train.state_dict(), epoch + 1

    whole = list(run())
    for index, (_, state, epoch) in enumerate(whole):
        assert [batch for batch, *_ in run(state, epoch)] == [batch for batch, *_ in whole[index + 1 :]]


def test_loading_leaves_the_users_generators_alone():
    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    batches = iter(new_program().shard_loader(DataLoader(Augmented(), 2)))
    next(batches)
    found = []
    for count in (0, 2):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(3)
        list(itertools.islice(batches, count))
        found.append(draws())
    assert found[0] == found[1]
