"""Run by test_ranks.py on two ranks: many short trainings, each under `gradpdb.record()`."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradpdb
from gradpdb.runtime import ranks

dist.init_process_group("gloo")
RANK = dist.get_rank()
MESH = init_device_mesh("cpu", (2,))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.last = nn.Linear(4, 4)

    def forward(self, x, fault):
        h = self.last(self.first(x).tanh())
        if fault == "forward":
            h = (h - 100).sqrt()  # forward
        if fault == "loss":
            h = (h - 100).log()  # loss
        if fault == "backward":
            h = (h * 0).sqrt()  # backward
        if fault == "other":
            h = (h * 0 + 1).acos()  # other
        if fault == "corner":
            h = h + (self.last.bias[3] * 0).sqrt()  # corner
        return h


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(2)]
        dist.all_gather(parts, x)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad[RANK]


def make(wrapper):
    torch.manual_seed(0)
    model = Net()
    if wrapper == "fsdp":
        for module in (model.first, model):
            fully_shard(module, mesh=MESH)
    elif wrapper == "compiled":
        model = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    else:
        model = DistributedDataParallel(model)
    torch.manual_seed(1 + RANK)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def train(wrapper, faults=(None, None), scaler=None, finish=lambda h: h, steps=3):
    model, optimizer = make(wrapper)
    scaler = torch.amp.GradScaler("cpu", init_scale=scaler or 1.0, enabled=bool(scaler))
    for step in range(steps):
        h = model(torch.randn(3, 4), faults[RANK] if step >= 2 else None)
        optimizer.zero_grad()
        scaler.scale(finish(h).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    shards = (p.to_local() if wrapper == "fsdp" else p for p in model.parameters())
    return [p.tolist() for p in shards]


def accumulate():
    model, _ = make("ddp")
    for micro in range(3):
        with model.no_sync() if micro < 2 else contextlib.nullcontext():
            h = model(torch.randn(3, 4), "backward" if (RANK, micro) == (1, 0) else None)
            try:
                h.mean().backward()
            except gradpdb.NonFiniteGradientError as error:
                caught = error
    raise caught


def bad_after_gather():
    def finish(h):
        gathered = Gather.apply(h)
        return (gathered * 0).sqrt() if RANK == 1 else gathered  # gathered

    train("ddp", finish=finish)


def collectives_in(run):
    before = dist.group.WORLD._get_sequence_number_for_group()
    result = run()
    return result, dist.group.WORLD._get_sequence_number_for_group() - before


def healthy(wrapper):
    with gradpdb.record():  # first, while torch's caches are cold
        recorded = collectives_in(lambda: train(wrapper))
        connected = "_store" in vars(ranks.current_job())
    plain = collectives_in(lambda: train(wrapper))
    return {"same": plain[0] == recorded[0], "added": recorded[1] - plain[1], "store": connected}


def diagnosis_of(run):
    try:
        with gradpdb.record():
            run()
    except gradpdb.NonFiniteGradientError as error:
        return dataclasses.asdict(gradpdb.diagnose(error))
    finally:
        dist.barrier()
    return None


SCENARIOS = {
    "ddp forward": lambda: train("ddp", (None, "forward")),
    "ddp loss": lambda: train("ddp", (None, "loss")),
    "ddp backward": lambda: train("ddp", ("backward", None)),
    "ddp both": lambda: train("ddp", ("other", "backward")),
    "ddp compiled": lambda: train("compiled", (None, "backward")),
    "ddp overflow": lambda: train("ddp", (None, "backward"), scaler=1024.0, steps=5),
    "ddp scaler": lambda: train("ddp", (None, "backward"), scaler=4.0, steps=6),
    "no_sync": accumulate,
    "gather forward": lambda: train("ddp", (None, "loss"), finish=Gather.apply),
    "gather backward": bad_after_gather,
    "fsdp forward": lambda: train("fsdp", (None, "forward")),
    "fsdp backward": lambda: train("fsdp", (None, "backward")),
    "fsdp own shard": lambda: train("fsdp", (None, "corner")),
    "fsdp other shard": lambda: train("fsdp", ("corner", None)),
}

results = {f"{wrapper} healthy": healthy(wrapper) for wrapper in ("ddp", "fsdp")}
results |= {name: diagnosis_of(run) for name, run in SCENARIOS.items()}
Path(sys.argv[1], f"results{RANK}.json").write_text(json.dumps(results))
dist.destroy_process_group()
