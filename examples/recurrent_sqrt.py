"""A recurrent loop of 50 steps. Only step 17 takes the root of zero.

python -m gradpdb examples/recurrent_sqrt.py

The prompt opens on the `sqrt` line. Try `saved`, then `up` and `p t`.
"""

import torch
from torch import nn


def distance(state, target):
    d = state - target
    return (d * d).sum(-1).sqrt()


def rollout(cell, inputs, targets):
    state = torch.zeros(8, 32)
    loss = 0.0
    for t in range(50):
        state = cell(inputs[t], state)
        target = targets[t].clone()
        if t == 17:
            target[3] = state[3].detach()  # one sample hits its target exactly
        loss = loss + distance(state, target).mean()
    return loss


torch.manual_seed(0)
cell = nn.RNNCell(4, 32)
loss = rollout(cell, torch.randn(50, 8, 4), torch.randn(50, 8, 32))
print(f"loss {loss.item():.1f}")
loss.backward()
