"""Classify handwritten digits by their nearest neighbour in a labelled memory bank.

The bank is cut down to a coreset, saved, and loaded into a new, empty model. The digits are
scikit-learn's copy of the UCI data set by E. Alpaydin and C. Kaynak. With a file name as its
argument, the script also draws the result, which needs Matplotlib.
"""

import sys
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from dynbuffer import MemoryBank


class NearestNeighbour(nn.Module):
    def __init__(self):
        super().__init__()
        self.bank = MemoryBank()

    def forward(self, images):
        return self.bank["labels"][self.bank.search(images)[1][:, 0]]


def draw(panels, path):
    import matplotlib.pyplot as plt

    axes = torch.linalg.svd(images - images.mean(0), full_matrices=False).Vh[:2].T
    figure, plots = plt.subplots(1, 2, figsize=(8, 3), sharex=True, sharey=True, layout="tight")
    for plot, (title, rows, classes) in zip(plots, panels, strict=True):
        dots = plot.scatter(*(rows @ axes).T, c=classes, s=9, cmap="tab10", vmin=-0.5, vmax=9.5)
        plot.set(title=title, xticks=[], yticks=[])
    figure.colorbar(dots, ticks=range(10), label='bank["labels"]')
    figure.savefig(path, dpi=100)


def report(title, model):
    accuracy = (model(images[1400:]) == labels[1400:]).float().mean()
    line = f"{title}\n{len(model.bank):,} rows, {accuracy:.1%} of test digits right"
    print(line)
    return line, model.bank.rows, model.bank["labels"]


digits = load_digits()
images = torch.tensor(digits.data).float()
labels = torch.tensor(digits.target)

model = NearestNeighbour()
for batch, classes in zip(images[:1400].split(64), labels[:1400].split(64), strict=True):
    model.bank.append(batch, labels=classes)
collected = report("Collected", model)

model.bank.keep(model.bank.coreset(200))
served = NearestNeighbour()
with tempfile.TemporaryDirectory() as folder:
    torch.save(model.state_dict(), Path(folder, "model.pt"))
    served.load_state_dict(torch.load(Path(folder, "model.pt")))
loaded = report("A coreset, saved and loaded", served)

if len(sys.argv) > 1:
    draw([collected, loaded], sys.argv[1])
