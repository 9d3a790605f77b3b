"""Each trainer on real processes, against its own DDP, or its own run in one process."""

import functools

import pytest
import torch
from safetensors.torch import load_file

import autopar as ap
from tests.hf.trainers import assert_same, make, on_mesh, outcome

pytestmark = pytest.mark.long
TRAINERS = [("plain", False), ("sft", False), ("sft", True), ("dpo", False), ("dpo", True)]
CHECKPOINTS = {"save_strategy": "steps", "save_steps": 2}


def beside_ddp(folder):
    for kind, lora in TRAINERS:
        expected = outcome(make(kind, folder / f"{kind}{lora}", lora))
        for zero in (0, 3) if lora else range(4):
            trainer = on_mesh(make(kind, folder / f"{kind}{lora}{zero}", lora), zero, dp=2)
            assert_same(outcome(trainer), expected)
            # For training and evaluation: a batch with padding, one without, and the reference model's with peft.
            assert ap.program_of(trainer.model).compiles <= (8 if lora and kind == "dpo" else 4)


def test_each_zero_stage_matches_the_trainers_ddp(tmp_path):
    ap.launch(beside_ddp, 2, args=(tmp_path,))


def in_bf16(folder):
    for kind in ("sft", "dpo"):
        settings = {"bf16": True, "learning_rate": 1e-4, "max_steps": 2}
        expected, found = (
            outcome(trainer, evaluates=False)["logs"][1]
            for trainer in (make(kind, folder, **settings), on_mesh(make(kind, folder, **settings), 3, dp=2))
        )
        assert_same([found["loss"], found["grad_norm"]], [expected["loss"], expected["grad_norm"]], 0.02)


def test_trls_default_precision_matches_under_zero_3(tmp_path):
    ap.launch(in_bf16, 2, args=(tmp_path,))


def runs(folder, cases):
    found = []
    for index, (kind, settings, sizes) in enumerate(cases):
        trainer = make(kind, folder / str(index), **settings)
        found.append(outcome(on_mesh(trainer, **sizes) if sizes else trainer))
    return found


def test_two_processes_of_one_data_rank_match_one_process(tmp_path):
    cases = [(kind, {"lora": lora}, {"tp": 2}) for kind, lora in TRAINERS]
    cases += [(kind, {}, {"pp": 2}) for kind in ("plain", "sft", "dpo")] + [("plain", {"stream": True}, {"tp": 2})]
    cases += [("sft", {}, {"cp": 2, "zero": 3})]
    expected = runs(tmp_path / "plain", [(kind, settings, None) for kind, settings, _ in cases])
    for found in ap.launch(runs, 2, args=(tmp_path, cases)):
        assert_same(found, expected)


def test_data_ranks_of_two_processes_count_once(tmp_path):
    cases = [
        ("plain", {"train_sampling_strategy": "batch_rebalance", "eval_use_gather_object": True}, {"dp": 2, "pp": 2}),
        ("plain", {"stream": True}, {"tp": 2, "dp": 2}),
        ("sft", {}, {"dp": 2, "tp": 2, "zero": 3}),
    ]
    expected = ap.launch(runs, 2, args=(tmp_path / "ddp", [(kind, settings, None) for kind, settings, _ in cases]))[0]
    for found in ap.launch(runs, 4, args=(tmp_path, cases)):
        assert_same(found, expected)


def save_and_resume(folder):
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    for lora in (False, True):
        settings = CHECKPOINTS | best | {"save_total_limit": 1, "lora": lora}
        expected = outcome(make("sft", folder / f"ddp{lora}", **settings))
        assert_same(outcome(on_mesh(make("sft", folder / f"best{lora}", **settings), 3, dp=2)), expected)
        kept = [sorted(each.name for each in (folder / f"{run}{lora}").glob("checkpoint-*")) for run in ("ddp", "best")]
        assert kept[0] == kept[1] and len(kept[0]) == 1
    # Each data rank has draws of its own, so one with twice the rows can match only without dropout.
    for dropout, rows, sizes in ((0.3, 2, {"zero": 1, "dp": 2}), (0.0, 4, {"tp": 2})):
        settings = CHECKPOINTS | {"model": {"attention_dropout": dropout}, "data_seed": 1}
        whole = outcome(on_mesh(make("plain", folder / f"whole{rows}", **settings), 3, dp=2), evaluates=False)
        trainer = make("plain", folder / f"resumed{rows}", per_device_train_batch_size=rows, seed=5, **settings)
        on_mesh(trainer, **sizes)
        resumed = outcome(trainer, str(folder / f"whole{rows}" / "checkpoint-2"), evaluates=False)
        assert_same(resumed["weights"], whole["weights"])


def test_checkpoints_rotate_give_the_best_model_and_resume_on_another_mesh(tmp_path):
    ap.launch(save_and_resume, 2, args=(tmp_path,))


def used_afterwards(folder, place, lora):
    """A second trainer goes on with the first one's model. Then rank 0 alone does what scripts do at their end."""
    small = {"max_steps": 1, "model": {"num_hidden_layers": 1}}
    first, second = make("plain", folder, lora, **small), make("plain", folder, **small)
    place(first).train()
    second = type(second)(first.model, second.args, second.data_collator, second.train_dataset, second.eval_dataset)
    place(second).train()
    found = [second.evaluate()["eval_loss"]]
    if ap.rank() == 0:
        second.save_model(str(folder / "trainer"))
        second.model.save_pretrained(folder / "model")
        found += [load_file(next((folder / name).glob("*.safetensors"))) for name in ("trainer", "model")]
        model = second.model.merge_and_unload() if lora else second.model
        found += [model.generate(torch.tensor([[3, 4]]), max_new_tokens=3), model.state_dict()]
    second.accelerator.wait_for_everyone()
    return found


def use_beside_ddp(folder):
    for lora, zero in ((False, 3), (True, 0)):
        expected = used_afterwards(folder / f"ddp{lora}", lambda trainer: trainer, lora)
        assert_same(used_afterwards(folder / str(lora), functools.partial(on_mesh, zero=zero, dp=2), lora), expected)


def test_between_runs_the_model_is_a_plain_one(tmp_path):
    ap.launch(use_beside_ddp, 2, args=(tmp_path,))
