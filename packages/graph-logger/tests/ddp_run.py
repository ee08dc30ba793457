"""Run by `test_ddp.py`: two gloo processes train with and without the callback."""

import json
import sys
from pathlib import Path
from types import ModuleType

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning_support import Classifier, batches, trainer
from torch import nn

from graph_logger import GraphLogger


class Bank(Classifier):
    def __init__(self, unused):
        super().__init__()
        self.bank = nn.Buffer(torch.empty(0, 4))
        self.unused = nn.Linear(2, 2) if unused else None

    def forward(self, x):
        return self.all_gather(self.head(self.body(x)))  # Waits for the other rank.

    def training_step(self, batch, batch_idx):
        self.bank = torch.cat([self.bank, self.all_gather(batch[0]).flatten(0, 1)])
        return super().training_step(batch, batch_idx)


def run(name, *callbacks, unused=False):
    torch.manual_seed(0)
    model, error = Bank(unused), ""
    logger = TensorBoardLogger(name, name="", version=0)
    fit = trainer(*callbacks, devices=2, strategy="ddp", logger=logger)
    try:
        fit.fit(model, batches())
    except RuntimeError as raised:
        error = str(raised)
    report = {
        "state": {key: value.tolist() for key, value in model.state_dict().items()},
        "has_graph": [callback.graph is not None for callback in callbacks],
        "error": error,
    }
    Path(f"{name}-{fit.global_rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    sys.modules["tensorboard.compat.notf"] = ModuleType("notf")
    run("plain")
    run("batch", GraphLogger(strict=True))
    run("example", GraphLogger(torch.ones(2, 4), strict=True))
    run("unused", GraphLogger(strict=True), unused=True)
