"""A script that knows nothing of gradpdb. Its only bad batch is number 300.

python -m gradpdb --watch examples/watch_unchanged.py
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters())

for step in range(1, 401):
    x = torch.randn(8, 4)
    exposure = torch.rand(8, 1) + 0.5
    if step == 300:
        exposure[5] = 0
    rate = model(x).exp() * exposure
    loss = (rate - 2 * rate.log()).mean()  # culprit
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.6f}")
