"""One sensor is stuck in one recording. Nothing is NaN, and one update ruins the weights.

python -m gradpdb --check all examples/silent_spike.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
readings = torch.randn(1000, 8)
readings[613] = 0.5 + 1e-4 * torch.randn(8)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)


def scaled(batch):
    spread = batch.std(1, keepdim=True)
    return batch / spread


for step, (batch,) in enumerate(DataLoader(TensorDataset(readings), batch_size=20)):
    loss = (model(scaled(batch)) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
