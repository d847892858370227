"""A rollout with no backward pass. One agent stands on its goal, so its heading is 0 / 0."""

import torch
from torch import nn
from torch.distributions import Normal

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
goals = torch.tensor([[4.0, 0.0], [0.0, 1.5], [-3.0, 3.0]])


def heading(positions):
    gaps = goals - positions
    return gaps / gaps.norm(dim=-1, keepdim=True)


positions = torch.zeros(3, 2)
with torch.no_grad():
    for tick in range(6):
        direction = heading(positions)
        action = Normal(policy(direction), 0.1).sample()
        positions = positions + 0.5 * direction
print(action)
