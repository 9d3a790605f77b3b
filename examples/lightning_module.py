"""An ordinary LightningModule on any mesh. Only the trainer's `strategy` knows of autopar.

python examples/lightning_module.py --devices 2 --zero 3
python examples/lightning_module.py --devices 2 --tp 2
python examples/lightning_module.py --pp 2              # both stages in this process
autopar run -n 2 examples/lightning_module.py --devices 2
"""

import argparse

import lightning as L
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autopar as ap
from autopar.lightning import AutoparStrategy

FEATURES, CLASSES = 16, 4


class Classifier(L.LightningModule):
    def __init__(self, width=128):
        super().__init__()
        self.save_hyperparameters()
        self.up, self.down = nn.Linear(FEATURES, width), nn.Linear(width, CLASSES)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)

    def forward(self, x):
        return self.down(self.up(x).relu())

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self(x), y)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.accuracy(self(x), y)
        self.log("accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def loader(rows):
    """The class is the place of the largest among the first features."""
    x = torch.randn(rows, FEATURES)
    return DataLoader(TensorDataset(x, x[:, :CLASSES].argmax(1)), batch_size=32)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"devices": 1, "tp": 1, "pp": 1, "zero": 0, "epochs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--out", default="lightning_run", help="the folder for the checkpoint")
    parser.add_argument("--resume", help="a checkpoint, from any mesh")
    args = parser.parse_args()

    L.seed_everything(0)
    strategy = AutoparStrategy(
        mesh=ap.Mesh(dp=-1, pp=args.pp, tp=args.tp),
        specs={"up.weight": ("tp", None), "down.weight": (None, "tp")},
        strategy=ap.Strategy(zero=args.zero, microbatches=4 if args.pp > 1 else 1),
    )
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=args.devices,
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        logger=False,
        callbacks=ModelCheckpoint(args.out, monitor="accuracy", mode="max"),
    )
    trainer.fit(Classifier(), loader(2048), loader(256), ckpt_path=args.resume)
    trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
