"""The model trains without an error, and its encoder never learns.

python -m gradpdb --check all examples/silent_detach.py
"""

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.GRUCell(1, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, series):
        state = None
        for reading in series:
            # Meant to shorten the backward pass. It also cuts the last state off.
            state = self.encoder(reading, state).detach()
        return self.head(state)


torch.manual_seed(0)
model = Forecaster()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(100):
    series = torch.randn(5, 16, 1)
    loss = (model(series) - series.sum(0)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
