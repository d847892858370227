"""2,000 steps with dropout. In batch 1,500, and no other, a pair of points coincides.

    python examples/watch_long_run.py

The run stops there, before the optimizer has used the gradient, and opens the prompt.
"""

import torch
from torch import nn

import gradpdb

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16))
dropout = nn.Dropout(0.1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)


def batches():
    for number in range(1, 2001):
        left, right = torch.randn(8, 4), torch.randn(8, 4)
        if number == 1500:
            right[3] = left[3]
        yield number, left, right


@gradpdb.watch(model, optimizer, on_failure="prompt")
def train_step(number, left, right):
    optimizer.zero_grad()
    a, b = model(torch.cat([left, right])).chunk(2)
    gap = dropout(a - b)
    distance = (gap * gap).sum(-1).sqrt()  # culprit
    loss = (distance - 1).abs().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


if __name__ == "__main__":
    for number, left, right in batches():
        loss = train_step(number, left, right)
        if number % 500 == 0:
            print(f"step {number}: loss {loss:.3f}")
