"""Fit a photograph with a growing number of Gaussian splats, and resume from a checkpoint.

The resumed model is built with one splat, and its optimizer before the load. It ends exactly where
the uninterrupted run does. The photograph is scikit-image's cameraman, by Lav Varshney (CC0).
"""

import io

import torch
from skimage import data
from torch import nn

from dynbuffer import DynamicBufferModule

photo = nn.functional.avg_pool2d(torch.tensor(data.camera())[None] / 255, 16).flatten()
pixels = torch.cartesian_prod(*[torch.linspace(0, 1, 32)] * 2)


class Splats(DynamicBufferModule):
    dynamic_parameters = ("splats",)

    def __init__(self):
        super().__init__()
        self.splats = nn.Parameter(torch.tensor([[0.5, 0.5, 0.0, 0.5]]))  # y, x, log size, weight

    def forward(self):
        centres = self.splats[:, :2]
        log_sizes = self.splats[:, 2]
        weights = self.splats[:, 3]
        distances = (pixels[:, None] - centres).square().sum(2)
        return (-distances / (2 * log_sizes).exp()).exp() @ weights

    def grow(self, count):
        """Add small splats where the picture is worst."""
        worst = pixels[(self() - photo).abs().topk(8 * count).indices[::8]]
        new = torch.cat([worst, torch.tensor([-2.5, 0.0]).expand(count, 2)], 1)
        self.splats = nn.Parameter(torch.cat([self.splats.detach(), new]))


def train(model, optimizer):
    for _ in range(50):
        optimizer.zero_grad()
        loss = (model() - photo).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


model = Splats()
for _ in range(4):
    model.grow(12)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    print(f"{len(model.splats)} splats: mean squared error {train(model, optimizer):.4f}")
file = io.BytesIO()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
print(f"Going on:  {train(model, optimizer):.6f}")

resumed = Splats()
optimizer = torch.optim.Adam(resumed.parameters(), lr=0.02)
checkpoint = torch.load(io.BytesIO(file.getvalue()))
resumed.load_state_dict(checkpoint["model"])
optimizer.load_state_dict(checkpoint["optimizer"])
print(f"Resumed:   {train(resumed, optimizer):.6f}")
torch.testing.assert_close(resumed.splats, model.splats)
