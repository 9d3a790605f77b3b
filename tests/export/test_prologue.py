"""An exported step repeats what its Python read, and refuses a batch for which its code does not hold."""

import math

import pytest
import torch
from torch import nn

import autopar as ap
from tests.export.test_export import ONE, exported, own_import_path, raises  # noqa: F401
from tests.models.families import llama, text_batch, text_loss
from tests.support import EXACT, parallelized, sgd
from tests.trace.test_reads import branching, labelled_only, tagged, tagger


def program_after(loss, batches, model=None, **options):
    model = model or tagger()
    program = parallelized(model, loss, ONE, optimizer=sgd(model.parameters()), **options)
    for batch in batches:
        program.step(*batch)
    return program


def assert_trains_alike(trainer, program, batches):
    for batch in batches:
        torch.testing.assert_close(trainer.step(*batch), program.step(*batch), **EXACT)
    torch.testing.assert_close(trainer.state_dict(), dict(program.state_dict()), **EXACT)


@pytest.mark.parametrize("strategy", [ap.Strategy(), ap.Strategy(microbatches=2, independent_microbatches=True)])
def test_another_branch_is_refused_at_its_line_and_changes_nothing(tmp_path, strategy):
    program = program_after(branching, [tagged(1, 2)], strategy=strategy)
    trainer = exported(program, tmp_path)
    with raises(
        "SpecError", rf"(?s)reads False, but it reads True.*test_reads.py:{branching.__code__.co_firstlineno + 2}"
    ):
        trainer.step(*tagged(0, 0))
    assert_trains_alike(trainer, program, [tagged(3, 1), tagged(2, 2)])


@pytest.mark.parametrize("lengths", [(6, 6, 6), (7, 5, 9)])
def test_a_count_that_has_changed_is_a_symbol(tmp_path, lengths):
    program = program_after(labelled_only, [tagged(1, 2), tagged(1, 1, length=lengths[0])])
    trainer = exported(program, tmp_path)
    with raises("SpecError", "(?s)more than 1, but it reads 1.*test_reads.py"):
        trainer.step(*tagged(6, 5))
    assert_trains_alike(trainer, program, [tagged(3, 0, length=lengths[1]), tagged(2, 2, length=lengths[2])])


@pytest.mark.parametrize("returns_count", [False, True])
def test_a_count_in_plain_code_must_stay(tmp_path, returns_count):
    def loss(model, ids, labels):
        return labelled_only(model, ids, labels), returns_count and labels[labels != -100].shape[0]

    program = program_after(loss, [tagged(1, 1)] * returns_count + [tagged(1, 2)])
    trainer = exported(program, tmp_path)
    with raises("SpecError", "reads 9, but it reads 8"):
        trainer.step(*tagged(2, 2))
    assert_trains_alike(trainer, program, [tagged(3, 0)])


def test_it_reads_buffers_constants_and_other_tensors_and_guards_their_numbers(tmp_path):
    model, offset = tagger(), torch.tensor(2)
    model.register_buffer("steps", torch.tensor(0))

    def loss(model, ids, labels):
        model.steps += 1
        count = ap.shard_tensor(model.steps + offset, ONE, ()).item()
        longest, _ = ((labels >= 0) * torch.tensor([1, 1, 1, 1, 1, 0])).sum(1).max(0)
        kept = model.table(ids)[:, : longest.tolist()] * (3 if count < 7 else math.pi)
        return kept.square().sum() / count

    program = program_after(loss, [tagged(1, 2), tagged(2, 2)], model)
    trainer = exported(program, tmp_path)
    assert_trains_alike(trainer, program, [tagged(3, 3), tagged(1, 4)])
    with raises("SpecError", "(?s)with which .* < 7, but it reads 7.*test_prologue.py"):
        trainer.step(*tagged(1, 2))


def test_llama_takes_any_mask_and_length(tmp_path):
    program = program_after(text_loss, [text_batch()], llama(use_cache=False), varying={"batch.*": 1})
    ids, mask, _ = text_batch(length=9)
    assert_trains_alike(exported(program, tmp_path), program, [text_batch(length=4), (ids, mask.fill_(1), ids.clone())])


def test_packed_sequences(tmp_path):
    def loss(model, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return model(packed)[1].square().sum()

    def batch(*lengths):
        return torch.randn(3, 4, 2, dtype=torch.float64), torch.tensor(lengths)

    program = program_after(loss, [batch(4, 2, 3)], nn.GRU(2, 3).double())
    assert_trains_alike(exported(program, tmp_path), program, [batch(2, 3, 4)])
