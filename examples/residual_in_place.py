"""`+=` overwrites what `sigmoid` saved, in the one block that is gated."""

import torch
from torch import nn

blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
x = torch.ones(2, 4)
for depth, block in enumerate(blocks):
    out = block(x).sigmoid() if depth == 1 else block(x)
    out += x
    x = out
x.sum().backward()
