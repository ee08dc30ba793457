"""A small LightningModule, its data and a quiet Trainer."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Steps:
    """Has no `forward`. Draws random numbers, and updates buffers."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.ReLU())
        self.head = nn.Linear(8, 3)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self.head(self.body(x)), y)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        return self.head(self.body(batch[0])).softmax(1)

    def test_step(self, batch, batch_idx):
        return self.head(self.body(batch[0])).sigmoid()

    def predict_step(self, batch, batch_idx):
        return self.head(self.body(batch[0])).argmax(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Classifier(Steps, lightning.LightningModule):
    pass


def batches():
    generator = torch.Generator().manual_seed(1)
    data = TensorDataset(torch.randn(24, 4, generator=generator), torch.arange(24) % 3)
    return DataLoader(data, batch_size=6, shuffle=False)


def trainer(*callbacks, package=lightning, **options):
    defaults = {
        "max_epochs": 1,
        "accelerator": "cpu",
        "logger": False,
        "log_every_n_steps": 1,
        "limit_val_batches": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **(defaults | options))
