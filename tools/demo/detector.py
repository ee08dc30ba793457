"""Train a Lightning anomaly detector that keeps normal digits in a dynbuffer memory bank."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from dynbuffer import MemoryBank
from graph_logger import GraphLogger
from tools.demo.digits import Digits

EPOCHS = 12
CORESET = 400  # The number of rows that the bank keeps.
ANY_BATCH = ({0: torch.export.Dim("batch", min=1, max=1024)},)


class Detector(L.LightningModule):
    """Scores an image by how far its features are from those of the nearest normal digit."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Unflatten(1, (1, 8)),
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(64, 64, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.head = nn.Linear(256, 10)  # Telling normal digits apart is what trains the features.
        self.bank = MemoryBank()  # It has no shape until training fills it.

    def forward(self, image: Tensor) -> Tensor:
        similarity = F.normalize(self.features(image)) @ self.bank.rows.T
        score: Tensor = 1 - similarity.amax(dim=1)
        return score

    def nearest_label(self, image: Tensor) -> Tensor:
        _, nearest = self.bank.search(self.features(image), k=1, metric="cosine")
        return self.bank["labels"][nearest[:, 0]]

    def on_train_epoch_start(self) -> None:
        self.bank.clear()  # Keep the last epoch only: earlier features are out of date.

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        features = self.features(images)
        self.bank.append(F.normalize(features), labels=labels)
        return F.cross_entropy(self.head(features), labels)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters(), lr=2e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


def batches(digits: Digits) -> DataLoader[tuple[Tensor, ...]]:
    rows = TensorDataset(torch.from_numpy(digits.images), torch.from_numpy(digits.labels))
    return DataLoader(rows, batch_size=64, shuffle=True)


def train(normal: Digits, folder: Path) -> tuple[Detector, GraphLogger]:
    """Fit a detector, save `detector.ckpt`, and return it with the callback that has its graph."""
    L.seed_everything(0, verbose=False)
    model = Detector()
    graph_logger = GraphLogger(measure=True)
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        callbacks=[graph_logger],
        logger=TensorBoardLogger(folder, name="tensorboard", version="detector"),
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, batches(normal))
    model.bank.keep(model.bank.coreset(CORESET))
    trainer.save_checkpoint(folder / "detector.ckpt")
    return model.eval(), graph_logger


def export(model: Detector, example: Tensor, path: Path) -> Path:
    torch.onnx.export(
        model,
        (example,),
        path,
        input_names=["image"],
        output_names=["score"],
        dynamic_shapes=ANY_BATCH,
        external_data=False,
        verbose=False,
    )
    return path
