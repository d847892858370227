"""A hidden state carries the last chunk's graph into the next."""

import torch
from torch import nn

cell = nn.GRUCell(2, 4)
hidden = torch.zeros(1, 4)
for chunk in torch.ones(3, 5, 1, 2):
    for t, x in enumerate(chunk):
        hidden = cell(x + t, hidden)
    hidden.square().sum().backward()
