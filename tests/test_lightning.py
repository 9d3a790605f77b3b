"""`AutoparStrategy` against Lightning's own strategies."""

import functools
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autopar as ap
from autopar.lightning import AutoparStrategy

TP = {"model.0.weight": ("tp", None), "model.2.weight": (None, "tp")}
EXAMPLE = Path(__file__).parents[1] / "examples" / "lightning_module.py"


class Classifier(L.LightningModule):
    """It has children, a parameter of its own, and all the usual Python around them."""

    def __init__(self, penalty=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8))
        self.head, self.scale = nn.Linear(8, 3), nn.Parameter(torch.ones(3))
        self.accuracy, self.rows = torchmetrics.Accuracy("multiclass", num_classes=3), torchmetrics.SumMetric()

    def forward(self, x):
        return self.head(self.model(x)) * self.scale

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.scale * self.head(self.model(x))
        loss = nn.functional.cross_entropy(logits, y)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        if self.hparams.penalty:
            loss += self.hparams.penalty * sum(each.square().sum() for each in self.parameters())
        self.log_dict({"item": loss.item(), "step_accuracy": self.accuracy(logits, y)})
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        if batch_idx % 2:
            self.log("odd", logits.mean(), reduce_fx="sum", sync_dist=True)
        return {"loss": loss, "logits": logits.detach()}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self(x), y)
        self.rows.update(len(x))
        self.log("rows", self.rows)
        self.log("checked", loss.item(), sync_dist=True)
        self.log("gathered", self.all_gather(loss).sum())

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))
        self.critic = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))

    def training_step(self, batch):
        fake = self.model(torch.randn_like(batch[0]))
        for optimizer, loss_of in zip(
            self.optimizers(),
            (lambda: -self.critic(fake).mean(), lambda: (self.critic(fake.detach()) - self.critic(batch[0])).mean()),
        ):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss := loss_of())
                self.clip_gradients(optimizer, 0.1)
                optimizer.step()
        self.log("loss", loss, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.model.parameters(), 0.05), torch.optim.RMSprop(self.critic.parameters(), 0.01)


class Untraceable(Classifier):
    def forward(self, x):
        hidden = self.model(x)
        self.log("hidden", hidden.mean())
        return self.head(hidden if hidden.mean() > 0 else -hidden) * self.scale

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])


class Irregular(Classifier):
    """It uses weights between its children, has batch norm, and reads the trainer inside compiled code."""

    def __init__(self):
        super().__init__()
        self.norm, self.shift = nn.BatchNorm1d(6, affine=False), nn.Parameter(torch.randn(6))
        self.example_input_array, self.losses = torch.zeros(2, 6, dtype=torch.float64), []

    def forward(self, x):
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        logits = super().forward(self.norm(x)) * (1 + rate + self.current_epoch)
        if self.training:
            self.log("inner", logits.mean())
        return logits

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self(batch[0] * self.shift.tanh() + batch[0].square()), batch[1])
        self.losses.append(loss.item())
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(L.pytorch.utilities.grad_norm(self, 2))

    def on_train_epoch_end(self):
        self.log("mean", sum(self.losses) / len(self.losses))
        self.losses.clear()


class WithoutChildren(L.LightningModule):
    """No module is ever called. It gathers its negatives, and assigns a buffer anew."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 3) + ap.rank())
        self.register_buffer("center", torch.zeros(3), persistent=False)

    def training_step(self, batch):
        own = batch[0] @ self.weight - self.center
        self.center = own.mean(0).detach()
        return (own @ self.all_gather(own, sync_grads=True).flatten(0, 1).T).logsumexp(1).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


class Recorder(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.seen.append({name: value.clone() for name, value in (trainer.callback_metrics | outputs).items()})

    def on_train_end(self, trainer, module):
        self.seen.append(dict(trainer.callback_metrics))


def loader(rows=24, shuffle=False):
    generator = torch.Generator().manual_seed(1)
    data = TensorDataset(torch.randn(rows, 6, generator=generator), torch.randint(3, (rows,), generator=generator))
    return DataLoader(data, batch_size=4, shuffle=shuffle)


def trainer_with(strategy, devices=1, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 2, "precision": "64-true", "enable_checkpointing": False}
    return L.Trainer(strategy=strategy, accelerator="cpu", devices=devices, **quiet | defaults | options)


def run(strategy, devices=1, make=Classifier, ckpt_path=None, callbacks=(), **options):
    """The weights, the optimizers' state, and all that was logged."""
    torch.manual_seed(0)
    module, recorder = make(), Recorder()
    trainer = trainer_with(strategy, devices, callbacks=[recorder, *callbacks], **options)
    if isinstance(module, Gan):
        trainer.fit(module, loader())
    else:
        trainer.fit(module, loader(), loader(8), ckpt_path=ckpt_path)
    states = [each.state_dict()["state"] for each in trainer.optimizers]
    found = {"weights": module.state_dict(), "optimizers": states, "logged": recorder.seen}
    if make is Classifier and not options.get("max_steps"):
        found["tested"] = [stage(module, loader(8), verbose=False) for stage in (trainer.validate, trainer.test)]
        found["predicted"] = trainer.predict(module, loader(8))
    return found


def assert_same(found, expected, tolerance=1e-6):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


CLIPPED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
BY_VALUE = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value", "make": functools.partial(Classifier, 0.01)}
MODEL_PARALLEL = [
    {"mesh": ap.Mesh(tp=2), "specs": TP},
    {"mesh": ap.Mesh(tp=2)},
    {"mesh": ap.Mesh(pp=2), "strategy": ap.Strategy(microbatches=2)},
]


def strictly(test):
    """No part may fall back to eager code unnoticed."""

    @functools.wraps(test)
    def strict(*args, **kwargs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", ap.AutoparWarning)
            return test(*args, **kwargs)

    return strict


@strictly
def test_a_pipeline_in_one_process_matches_one_device():
    options = {"max_steps": 2, "num_sanity_val_steps": 0, "gradient_clip_val": 0.3}
    assert_same(run(AutoparStrategy(mesh=ap.Mesh(pp=2)), **options), run("auto", **options))


@pytest.mark.long
@pytest.mark.parametrize("options", [CLIPPED, BY_VALUE])
@strictly
def test_tensor_parallelism_and_pipelines_in_one_process(options):
    expected = run("auto", **options)
    for parallel in MODEL_PARALLEL:
        assert_same(run(AutoparStrategy(**parallel), **options), expected)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "32-true", "16-mixed"])
@strictly
def test_precisions(precision):
    def options():
        scaled = [L.pytorch.plugins.MixedPrecision("16-mixed", "cpu")]  # By name, a CPU would get bf16.
        return {"precision": None, "plugins": scaled} if precision == "16-mixed" else {"precision": precision}

    common = {"max_steps": 3, "gradient_clip_val": 0.3}
    found, expected = (run(each, **options(), **common) for each in (AutoparStrategy(), "auto"))
    assert found["logged"][0]["logits"].dtype == expected["logged"][0]["logits"].dtype
    assert_same(found, expected, 1e-5 if precision == "32-true" else 2e-2)


@pytest.mark.long
@pytest.mark.parametrize("parallel", [MODEL_PARALLEL[0], {"mesh": ap.Mesh(pp=2)}])
@strictly
def test_an_irregular_module_with_averaged_weights(parallel):
    def options():
        averaging = L.pytorch.callbacks.WeightAveraging()
        return {"make": Irregular, "callbacks": [averaging], "limit_train_batches": 2, "enable_model_summary": True}

    assert_same(run(AutoparStrategy(**parallel), **options()), run("auto", **options()))


@pytest.mark.long
def test_a_checkpoint_has_the_modules_own_state_dict(tmp_path):
    class Headless(Classifier):
        def state_dict(self):
            return {name: value for name, value in super().state_dict().items() if "head" not in name}

    saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path)
    options = {"make": Headless, "callbacks": [saving], "enable_checkpointing": True, "max_epochs": 1}
    found = run(AutoparStrategy(**MODEL_PARALLEL[0]), **options)
    saved = torch.load(saving.best_model_path, weights_only=True)
    assert_same([saved["state_dict"], saved["optimizer_states"][0]["state"]], [found["weights"], *found["optimizers"]])


@pytest.mark.long
def test_what_cannot_be_traced_runs_around_compiled_children():
    with pytest.warns(ap.AutoparWarning, match="forward runs eagerly"):
        found = run(AutoparStrategy(mesh=ap.Mesh(tp=2), specs=TP), make=Untraceable)
    assert_same(found, run("auto", make=Untraceable))
    with pytest.raises(ap.TraceError, match="whole training_step"):
        run(AutoparStrategy(mesh=ap.Mesh(pp=2)), make=Untraceable, num_sanity_val_steps=0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("parallel", "options", "error", "message"),
    [
        ({"mesh": ap.Mesh(dp=2)}, {}, ap.LaunchError, "devices"),
        ({"mesh": ap.Mesh(pp=2)}, {"make": Gan}, ap.PlanError, "loss"),
        ({}, {"callbacks": [L.pytorch.callbacks.ModelPruning("l1_unstructured")]}, ap.SpecError, "ModelPruning"),
        ({}, {"make": lambda: torch.compile(Classifier())}, ap.SpecError, "torch.compile"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(parallel, options, error, message):
    with pytest.raises(error, match=message):
        run(AutoparStrategy(**parallel), **options)


@strictly
def match_ddp():
    for options in (CLIPPED, BY_VALUE, {"make": Gan}, {"make": Irregular, "limit_train_batches": 2}):
        expected = run("ddp_find_unused_parameters_true", 2, **options)
        for zero in range(4) if options is CLIPPED else (0, 3):
            assert_same(run(AutoparStrategy(strategy=ap.Strategy(zero=zero)), 2, **options), expected)
    assert_same(run(AutoparStrategy(), 2, make=WithoutChildren), run("ddp", 2, make=WithoutChildren))
    strategy = AutoparStrategy(strategy=ap.Strategy(zero=1, microbatches=2))
    assert_same(run(strategy, 2, **CLIPPED), run("ddp", 2, **CLIPPED))


@strictly
def match_one_process(expected, folder):
    for parallel in MODEL_PARALLEL:
        assert_same(run(AutoparStrategy(**parallel), 2, **CLIPPED), expected)
    # Unseeded ranks that shuffle must still read the same batches, or this is a RankError.
    torch.manual_seed(ap.rank())
    trainer_with(AutoparStrategy(**MODEL_PARALLEL[0]), 2, max_steps=2).fit(Classifier(), loader(shuffle=True))

    saving = L.pytorch.callbacks.ModelCheckpoint(folder, "first", monitor="checked")
    options = {"enable_checkpointing": True, "callbacks": [saving], "max_epochs": 1}
    first = run(AutoparStrategy(**MODEL_PARALLEL[0]), 2, **options, **CLIPPED)
    assert_same(Classifier.load_from_checkpoint(saving.best_model_path).state_dict(), first["weights"])
    resumed = run(AutoparStrategy(**MODEL_PARALLEL[2]), 2, ckpt_path=saving.best_model_path, **CLIPPED)
    assert_same(*({name: each[name] for name in ("weights", "optimizers", "tested")} for each in (resumed, expected)))


@strictly
def count_each_data_rank_once(expected):
    found = run(AutoparStrategy(mesh=ap.Mesh(dp=2, tp=2), specs=TP, strategy=ap.Strategy(zero=1)), 4, max_epochs=1)
    assert_same(found, expected[ap.rank() // 2])


@pytest.mark.long
def test_four_processes_of_two_data_ranks_match_ddp_on_two():
    expected = ap.launch(functools.partial(run, "ddp", 2, max_epochs=1), 2)
    ap.launch(functools.partial(count_each_data_rank_once, expected), 4)


@pytest.mark.long
def test_two_processes_match_ddp_at_each_zero_stage():
    ap.launch(match_ddp, 2)


@pytest.mark.long
def test_two_processes_of_one_data_rank_match_one_and_resume_on_another_mesh(tmp_path):
    ap.launch(functools.partial(match_one_process, run("auto", **CLIPPED), tmp_path), 2)


@pytest.mark.long
@pytest.mark.parametrize("launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]])
def test_the_example(launcher, tmp_path):
    command = [sys.executable, *launcher, str(EXAMPLE), "--devices=2", "--zero=3", "--epochs=1", f"--out={tmp_path}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, env=environment)
    assert done.returncode == 0, done.stderr
    (saved,) = tmp_path.rglob("*.ckpt")
    assert runpy.run_path(str(EXAMPLE))["Classifier"].load_from_checkpoint(saved).hparams.width == 128
    assert float(done.stdout.rpartition("accuracy")[2]) > 0.6
