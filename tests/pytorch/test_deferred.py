"""The accelerator's path, on the CPU: few reads, and no guess where the evidence is gone.

That it gives the same diagnoses is tested by every test that uses `both_paths`.
"""

import math

import pytest
import torch
from support import assert_blames, diagnosis_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradpdb


@pytest.fixture(autouse=True)
def deferred(monkeypatch):
    monkeypatch.setenv("GRADPDB_DEFER", "1")


def host_reads(step, monkeypatch):
    """Count what would wait for a device: `.item()` and `bool()`, and `.tolist()`."""
    lists = []
    tolist = torch.Tensor.tolist
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with monkeypatch.context() as patched, profile:  # undone before recording undoes its own
        patched.setattr(torch.Tensor, "tolist", lambda t: lists.append(1) or tolist(t))
        step()
    waits = ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
    return len(lists) + sum(event.name in waits for event in profile.events())


def training_step(depth, wrap):
    def block(h, layer):
        scores = (layer(h) @ h.T).masked_fill(torch.ones(4, 4).triu(1) > 0, -math.inf)
        return (scores / 2).softmax(-1).matmul(h).add_(1).relu_()

    def step():
        h = torch.ones(4, 4, requires_grad=True)
        for layer in layers:
            h = wrap(block, h, layer)
        optimizer.zero_grad()
        h.sum().backward()
        optimizer.step()

    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
    return step


@pytest.mark.parametrize("depth", [1, 12])
@pytest.mark.parametrize(
    "wrap", [lambda f, *args: f(*args), lambda *args: checkpoint(*args, use_reentrant=True)]
)
def test_one_read_per_backward_call(depth, wrap, monkeypatch):
    step = training_step(depth, wrap)
    plain = host_reads(step, monkeypatch)
    with gradpdb.record():
        step()
        assert host_reads(step, monkeypatch) - plain == 1


def test_the_count_sees_the_reads_of_the_immediate_path(monkeypatch):
    monkeypatch.setenv("GRADPDB_DEFER", "0")
    with gradpdb.record():
        assert host_reads(training_step(12, lambda f, *args: f(*args)), monkeypatch) > 100


@pytest.mark.parametrize(("op", "kind"), [("sqrt", "backward"), ("log", "forward")])
def test_the_line_is_found_with_no_evidence_kept(op, kind):
    def program():
        h = torch.ones(5000, requires_grad=True)
        for layer in range(4):
            h = getattr(h * abs(layer - 2), op)() + 2  # culprit
        h.sum().backward()

    assert_blames(diagnosis_of(program, budget=0), f"{kind}-nonfinite", layer=2)


def test_two_births_that_cannot_be_told_apart_get_no_culprit():
    def program():
        w = torch.ones(5000, requires_grad=True)
        decoy = (-w.detach()).log()
        real = (-w).sqrt()
        loss = torch.cat([decoy, real])[5000:].sum()
        del decoy, real
        loss.backward()

    found = diagnosis_of(program, budget=0)
    assert found.culprit is None
    assert {step.op for step in found.trail} >= {"log", "sqrt"}
