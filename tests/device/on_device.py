"""Tests that need a device. `test_device.py` runs them in a process of their own."""

import ctypes
import gc
import math

import hostmem
import numpy as np
import pytest
import torch
from support import assert_blames, diagnosis_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradpdb

DEVICE, OTHER = "hostmem:0", "hostmem:1"
FORWARD, BACKWARD = "forward-nonfinite", "backward-nonfinite"
meters = hostmem.meters


@pytest.fixture(autouse=True)
def switches_off():
    yield
    meters.is_capturing = meters.fills_with_nan = 0


@pytest.mark.parametrize(("first", "then"), [("cpu", DEVICE), (DEVICE, "cpu"), (DEVICE, OTHER)])
def test_a_value_and_a_gradient_cross_devices(first, then):
    def forward():
        x = torch.tensor([[1.0, -1.0]], device=first).log()  # culprit
        nn.Linear(2, 1).to(then)(x.to(then)).sum().backward()

    def backward():
        w = torch.tensor([1.0, 0.0], device=first, requires_grad=True)
        root = (w * w).to(then).sqrt()  # culprit
        root.sum().backward()

    assert_blames(diagnosis_of(forward), FORWARD)
    assert_blames(diagnosis_of(backward), BACKWARD)


def test_a_scalar_of_the_cpu_meets_the_device():
    def program():
        scale = torch.tensor(0.0).log()  # culprit
        (torch.ones(2, device=DEVICE, requires_grad=True) * scale).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_mask_that_is_over_the_budget_stays_innocent():
    def program():
        scores = torch.full((64, 64), 200.0, device=DEVICE, requires_grad=True)
        masked = scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), -math.inf)
        weights = masked.exp()  # culprit
        del masked
        (weights / weights.sum(-1, keepdim=True)).mean().backward()

    assert_blames(diagnosis_of(program, budget=0), FORWARD)


def test_a_value_that_stops_the_program():
    def program():
        logits = torch.tensor([1.0, -1.0], device=DEVICE).sqrt()  # culprit
        torch.distributions.Categorical(logits=logits, validate_args=True)

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_healthy_step_reads_once_and_holds_no_dropped_gradient():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8))).to(DEVICE)
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-6), torch.ones(2, 128, device=DEVICE)

    def cost_of_a_step():
        for _ in range(3):
            meters.host_reads, meters.peak_bytes = 0, meters.live_bytes
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return meters.host_reads, meters.peak_bytes

    _, plain_peak = cost_of_a_step()
    with gradpdb.record(budget=0):
        reads, peak = cost_of_a_step()
    assert reads == 1 and peak < 1.1 * plain_peak


def test_the_devices_thread_keeps_no_frame_of_a_checkpoint():
    def block(x):
        wide = x.repeat(1 << 18)
        return wide.sin().sum()

    before = meters.live_bytes
    with gradpdb.record(budget=0):
        checkpoint(
            block, torch.ones(1, device=DEVICE, requires_grad=True), use_reentrant=True
        ).backward()
        gc.collect()
        assert meters.live_bytes - before < 1 << 16


def test_nothing_is_read_during_a_capture(capsys):
    model, x = nn.Linear(2, 2).to(DEVICE), torch.ones(2, device=DEVICE)

    @gradpdb.watch(model)
    def step():
        model(x).sum().backward()

    meters.is_capturing = 1
    step()
    with gradpdb.record():
        model(x).sum().backward()
    assert "captured as a device graph" in capsys.readouterr().err


def test_stale_memory_that_an_unseen_kernel_fills_is_not_blamed():
    def elements(tensor):
        return np.ctypeslib.as_array((ctypes.c_float * 2).from_address(tensor.data_ptr()))

    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = torch.empty_like(x)
            elements(result)[:] = elements(x)
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def program():
        w = torch.tensor([1.0, -1.0], device=DEVICE, requires_grad=True)
        Copy.apply(w.log()).sum().backward()

    meters.fills_with_nan = 1
    found = diagnosis_of(program)
    assert found.culprit is None and "uninitialised" not in str(found)


def test_a_cut_under_a_default_device():
    def program():
        with torch.device(DEVICE):
            x, w = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
            loose = (x * 2).detach()  # culprit
            torch.autograd.grad((loose * w).sum(), [w, x])

    assert_blames(diagnosis_of(program), "disconnected")


def test_singular_values_keep_their_bits():
    matrix = torch.randn(9, 9).to(DEVICE)
    plain = torch.linalg.svdvals(matrix).tolist()
    with gradpdb.record():
        assert torch.linalg.svdvals(matrix).tolist() == plain
