"""A hand-written backward is right while the temperature is 1, and wrong once that is learned.

python -m gradpdb --check all examples/silent_backward.py
"""

import torch
from torch import nn


class TemperedTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, temperature):
        y = torch.tanh(x / temperature)
        ctx.save_for_backward(x, y, temperature)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y, temperature = ctx.saved_tensors
        slope = grad * (1 - y**2)
        return slope, -(slope * x).sum() / temperature**2  # the first lacks `/ temperature`


torch.manual_seed(0)
layer, temperature = nn.Linear(4, 4), nn.Parameter(torch.tensor(1.0))
optimizer = torch.optim.Adam([*layer.parameters(), temperature], lr=2e-2)
for step in range(100):
    x = torch.randn(32, 4)
    loss = (TemperedTanh.apply(layer(x), temperature) - x.sign()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
