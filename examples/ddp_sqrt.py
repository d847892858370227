"""One rank gets a pair of equal points, and the all-reduce gives every rank its NaN.

torchrun --nproc-per-node 2 -m gradpdb examples/ddp_sqrt.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def distance(a, b):
    d = a - b
    return (d * d).sum(-1).sqrt()  # culprit


def pairs(rank, step):
    left, right = torch.randn(2, 8, 4)
    if rank == 1 and step == 3:
        right[5] = left[5]  # a duplicate in this rank's part of the data
    return left, right


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    try:
        for step in range(6):
            left, right = model(torch.stack(pairs(rank, step)))
            loss = distance(left, right).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
