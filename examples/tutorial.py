"""Learn to place the two items of each pair one unit apart. The loss turns NaN."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
items = torch.randn(20, 4)
pairs = torch.tensor([[n % 20, n * 7 % 19] for n in range(1, 41)])


def distance(left, right):
    gap = model(left) - model(right)
    return gap.square().sum(-1).sqrt()


for step, batch in enumerate(pairs.split(8)):
    lengths = distance(items[batch[:, 0]], items[batch[:, 1]])
    loss = (lengths - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.2f}")
