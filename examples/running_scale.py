"""The loss turns NaN at step 6, for a division that ran at step 4."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
peak = torch.ones(3)


def rescale(batch):
    shares = batch / batch.sum(0)
    peak.copy_(shares.amax(0))


for step in range(8):
    batch = torch.rand(5, 3)
    if step == 4:
        batch[:, 1] = 0  # a sensor drops out
    if step % 2 == 0:
        model(batch / peak).square().mean().backward()
        rescale(batch)
