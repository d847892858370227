"""The losses are summed as Python numbers, so their total has no graph."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
total = 0.0
for batch in torch.rand(4, 2, 3):
    total += model(batch).square().mean().item()
loss = torch.tensor(total / 4)
loss.backward()
