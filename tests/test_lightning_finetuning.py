"""Layers that a callback unfreezes. DDP never averages their gradients, so the reference is one device."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import autopar as ap
from autopar.lightning import AutoparStrategy
from tests.test_lightning import trainer_with


class Tuned(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Linear(8, 3)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.head(self.body(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), lr=0.05)


class BodyLater(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer, initial_denom_lr=2)


def fitted(ranks, zero=0):
    torch.manual_seed(0)
    module, rows = Tuned(), TensorDataset(torch.randn(16, 6), torch.randint(3, (16,)))
    strategy = AutoparStrategy(strategy=ap.Strategy(zero=zero)) if ranks > 1 else "auto"
    trainer = trainer_with(strategy, ranks, max_epochs=3, callbacks=[BodyLater()], use_distributed_sampler=False)
    trainer.fit(module, DataLoader(rows, batch_size=8 // ranks, sampler=range(ap.rank(), 16, ranks)))
    return module.state_dict()


@pytest.mark.long
@pytest.mark.parametrize("zero", [0, 3])
def test_a_body_that_is_unfrozen_later_trains_as_on_one_device(zero):
    torch.testing.assert_close(ap.launch(fitted, 2, args=(2, zero)), [fitted(1)] * 2)
