"""The plug-in with all ranks in this process. Importing TRL takes seconds, so its tests are long."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import autopar as ap
from autopar.hf import checkpoints, trl_losses
from autopar.rank.recipe import Recipe
from tests.hf.trainers import SETTINGS, assert_same, llama, make, on_mesh, outcome
from tests.passes.memory.test_logits import blocks_of

SMALL = {"model": {"num_hidden_layers": 1}, "max_steps": 2}


def test_a_trainer_with_tensor_parallelism_matches_its_plain_run(tmp_path):
    expected = outcome(make("plain", tmp_path / "plain", **SMALL), evaluates=False)
    trainer = on_mesh(make("plain", tmp_path / "ours", **SMALL), tp=2)
    assert_same(outcome(trainer, evaluates=False), expected)
    assert ap.program_of(trainer.model).compiles == 1 and type(trainer).__name__ == "Trainer"
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours" / "final")
    assert_same(opened.lm_head.weight, expected["weights"]["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fsdp", True),
        ("deepspeed", "config.json"),
        ("torch_compile", True),
        ("use_liger_kernel", True),
        ("auto_find_batch_size", True),
        ("bf16_full_eval", True),
        ("optim", "paged_adamw_8bit"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(name, value, tmp_path):
    trainer = make("plain", tmp_path, **SMALL)
    setattr(trainer.args, name, value)
    with pytest.raises(ap.SpecError, match=name):
        ap.hf.parallelize(trainer)


def test_what_is_no_trainer_or_has_a_loss_that_independent_parts_cannot_take_is_an_error(tmp_path, monkeypatch):
    with pytest.raises(ap.SpecError, match="takes a Trainer"):
        ap.hf.parallelize(llama())
    trainer = make("plain", tmp_path, label_smoothing_factor=0.1)
    with pytest.raises(ap.SpecError, match="model's own loss"):
        ap.hf.parallelize(trainer, strategy=ap.Strategy(microbatches=2, independent_microbatches=True))
    with monkeypatch.context() as patch, pytest.raises(ap.SpecError, match="no _save_rng_state"):
        patch.delattr(transformers.Trainer, "_save_rng_state")
        ap.hf.parallelize(trainer)
    with pytest.raises(ap.SpecError, match="already"):
        ap.hf.parallelize(ap.hf.parallelize(trainer))


def test_the_first_version_of_the_draws_file_opens(tmp_path):
    (path := tmp_path / checkpoints.DRAWS_FILE).write_text('{"version": 1, "seed": 7, "draws": 3}')
    assert checkpoints.read_draws(path) == (7, 3)
    for text, message in (("[", "damaged"), (json.dumps({"version": 2}), "version 2")):
        path.write_text(text)
        with pytest.raises(ap.CheckpointError, match=message):
            checkpoints.read_draws(path)


@pytest.mark.long
def test_importing_autopar_imports_no_trainer():
    check = (
        "import sys, autopar; assert not {'transformers', 'trl', 'accelerate'} & {*sys.modules}; autopar.hf.parallelize"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.long
def test_the_plain_head_is_trls():
    from trl.kernels import ChunkedLogProbFunction

    tensors = [torch.randn(shape, requires_grad=True) for shape in ((40, 5), (11, 5), (11,))]
    outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    arguments = (*tensors, torch.randint(10, (40,)), 0.7, 4, 3.0, 1.5, outputs, None, None, 10)
    found = []
    for made in (trl_losses.plain_head(*arguments), ChunkedLogProbFunction.apply(*arguments)):
        found.append((made[:5], torch.autograd.grad((made[0].square() + made[1].sin()).sum(), tensors)))
    assert_same(*found)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "settings", "sizes", "tolerance"),
    [
        ("sft", {"bf16": True, "learning_rate": 1e-4}, {"tp": 2}, 0.05),
        (
            "sft",
            {"packing": True, "max_length": 32, "padding_free": False, "packing_strategy": "wrapped"},
            {"pp": 2},
            2e-4,
        ),
        ("sft", {"loss_type": "dft"}, {"tp": 2}, 2e-4),
        ("dpo", {"lora": True, "max_steps": 2}, {"pp": 2}, 2e-4),
        ("plain", {"label_smoothing_factor": 0.1, "lora": True, "max_steps": 2}, {"pp": 2}, 2e-4),
        ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 2}, {"tp": 2}, 2e-4),
        ("plain", {"label_smoothing_factor": 0.1, "activation_checkpointing": True}, {"tp": 2}, 2e-4),
    ],
)
def test_other_settings_match_the_plain_run(kind, settings, sizes, tolerance, tmp_path, monkeypatch):
    monkeypatch.setattr("autopar.passes.memory.heads.Head.block", lambda *_: (16, 17))
    monkeypatch.setattr("autopar.passes.memory.heads._FEWEST_CLASSES", 2)
    expected = outcome(make(kind, tmp_path / "plain", **settings))
    assert_same(outcome(on_mesh(make(kind, tmp_path / "ours", **settings), **sizes)), expected, tolerance)


@pytest.mark.long
def test_it_predicts_before_training_and_trains_twice(tmp_path):
    found = []
    for trainer in (make("plain", tmp_path, **SMALL), on_mesh(make("plain", tmp_path, **SMALL), tp=2)):
        first = trainer.predict(trainer.eval_dataset).predictions
        trainer.train()
        found.append((first, outcome(trainer), trainer.predict(trainer.eval_dataset).predictions))
    assert_same(*found)


@pytest.mark.long
def test_a_loss_scale_skips_the_same_steps(tmp_path):
    """accelerate makes one for fp16, on GPUs only."""
    found = []
    for trainer in (make("plain", tmp_path), on_mesh(make("plain", tmp_path), tp=2)):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-100)
        trainer.accelerator.native_amp, trainer.model._is_accelerate_prepared = True, True
        trainer.accelerator.unscale_gradients = lambda own=trainer: own.accelerator.scaler.unscale_(
            own.optimizer.optimizer
        )
        found.append((outcome(trainer, evaluates=False)["weights"], trainer.accelerator.scaler.get_scale()))
    assert_same(*found)
    assert found[0][1] == 2.0**27


@pytest.mark.long
def test_a_pretrained_model_that_is_evaluated_between_steps_compiles_no_more(tmp_path):
    settings = {"pretrained": True, "eval_strategy": "steps", "eval_steps": 1}
    expected = outcome(make("sft", tmp_path / "plain", **settings))
    trainer = ap.hf.parallelize(make("sft", tmp_path / "ours", **settings), mesh=ap.Mesh(tp=2))
    assert_same(outcome(trainer), expected)
    assert ap.program_of(trainer.model).compiles <= 5


@pytest.mark.long
def test_both_passes_of_a_pipeline_have_the_draws_of_one_pass(tmp_path):
    settings = {"label_smoothing_factor": 0.1, "max_steps": 2, "model": {"attention_dropout": 0.3}}
    expected = outcome(on_mesh(make("plain", tmp_path, **settings), dp=1), evaluates=False)
    assert_same(outcome(on_mesh(make("plain", tmp_path, **settings), pp=2), evaluates=False), expected)


class Normalized(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))

    def forward(self, x, labels=None):
        return {"y": self.layers(x)}


@pytest.mark.long
def test_a_forward_that_changes_state_cannot_run_twice(tmp_path):
    rows = [{"x": torch.randn(3), "labels": index % 3} for index in range(8)]
    trainer = transformers.Trainer(Normalized(), transformers.TrainingArguments(tmp_path, **SETTINGS), None, rows)
    trainer.compute_loss_func = lambda outputs, labels, **_: torch.nn.functional.cross_entropy(outputs["y"], labels)
    ap.hf.parallelize(trainer, mesh=ap.Mesh(pp=2))
    with pytest.raises(ap.PlanError, match=r"forward changes .layers\.1"):
        trainer.train()


@pytest.mark.long
def test_a_trainer_never_computes_whole_logits(tmp_path, monkeypatch):
    monkeypatch.setattr("autopar.passes.memory.heads.Head.block", lambda *_: (16, 17))
    monkeypatch.setattr("autopar.passes.memory.heads._FEWEST_CLASSES", 2)
    monkeypatch.setattr(Recipe, "computed", lambda _: pytest.fail("the logits were read"))
    model = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}
    trainer = on_mesh(make("plain", tmp_path, model=model, max_steps=2, bf16=True), tp=2)
    trainer.train()
    assert "Recipe(" in ap.program_of(trainer.model).graph(0).code
    assert [(each.times, each.also_whole) for each in blocks_of(ap.program_of(trainer.model))] == [(1, False)]
