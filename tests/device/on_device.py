"""Tests that need a device. `test_device.py` runs them in a process of their own."""

import contextlib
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
from watch_support import diagnosis_from

import gradpdb
from gradpdb.backends.torch.replay.calls import Surroundings
from gradpdb.backends.torch.watch.check import check
from gradpdb.runtime.options import Options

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


def attention_step(layers=3):
    """A training step with a causal mask of -inf, which logs its loss."""
    stack = nn.ModuleList(nn.Linear(16, 16) for _ in range(layers)).to(DEVICE)
    optimizer, x = torch.optim.SGD(stack.parameters(), 1e-3), torch.ones(8, 16, device=DEVICE)

    def step():
        h = x
        for layer in stack:
            future = torch.ones(8, 8, dtype=torch.bool, device=DEVICE).triu(1)
            scores = (layer(h) @ h.T).masked_fill(future, -math.inf) / 4
            h = (scores.softmax(-1) @ h).add_(h).relu_()
        optimizer.zero_grad()
        loss = h.square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def added_by_recording(step, meter):
    def count():
        step()
        before = getattr(meters, meter)
        step()
        return getattr(meters, meter) - before

    plain = count()
    with gradpdb.record():
        return count() - plain, plain


def test_masks_and_a_logged_loss_cost_no_further_read():
    assert added_by_recording(attention_step(), "host_reads")[0] == 1


def test_a_truth_test_on_integers_costs_no_further_read():
    model, lengths = nn.Linear(4, 4).to(DEVICE), torch.arange(4, device=DEVICE)

    def step():
        hidden = model(torch.ones(4, 4, device=DEVICE))
        if (lengths + 1 > 0).all():
            hidden.sum().backward()

    assert added_by_recording(step, "host_reads")[0] == 1


def test_checks_share_their_kernels():
    added, plain = added_by_recording(attention_step(12), "kernels")
    assert added < 0.3 * plain


@pytest.mark.parametrize("shift", [0, 100], ids=["the gradients overflow", "the loss does too"])
def test_a_step_that_a_scaler_skips_is_not_followed(shift):
    torch.manual_seed(0)  # with some weights the sine is too flat for an overflow
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8))).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("hostmem", init_scale=2.0**127, backoff_factor=0.99)

    def step():
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(64, 8, device=DEVICE)).sum().sin() + shift).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    assert added_by_recording(step, "host_reads")[0] <= 10
    assert scaler.get_scale() == pytest.approx(2.0**127 * 0.99**4)


def test_a_mask_does_not_hide_an_overflow_in_the_same_op():
    def program():
        scores = torch.full((64, 64), 1e30, device=DEVICE, requires_grad=True)
        scores = scores.masked_fill(torch.ones_like(scores, dtype=bool).triu(1), -math.inf)
        scores = scores / 1e-20  # culprit
        scores.softmax(-1).mean().backward()

    assert_blames(diagnosis_of(program), FORWARD)
    assert_blames(diagnosis_of(program, budget=0), FORWARD)


@pytest.mark.parametrize("budget", [0, "1MB"])
def test_a_derivative_is_found_long_after_its_gradients_were_let_go(budget):
    def program():
        h = torch.ones(50_000, device=DEVICE, requires_grad=True)
        for layer in range(30):
            h = (h * abs(layer - 25)).sqrt().tanh() + 1  # culprit
        h.sum().backward()

    assert_blames(diagnosis_of(program, budget=budget), BACKWARD, layer=25)


@pytest.mark.parametrize("blank", [torch.zeros_like, lambda x: x * 0])
def test_what_an_unseen_kernel_writes_before_the_check_is_not_the_ops_doing(blank):
    def program():
        w = torch.ones(2, device=DEVICE, requires_grad=True)
        buffer = blank(w.detach())
        (ctypes.c_float * 2).from_address(buffer.data_ptr())[1] = math.nan
        (w * buffer).sum().backward()  # culprit

    assert_blames(diagnosis_of(program), FORWARD)


def test_checks_on_a_side_stream_are_waited_for():
    def program():
        side, w = torch.Stream(DEVICE), torch.ones(2, device=DEVICE, requires_grad=True)
        ready = (w * 2).sum()
        with side:
            (w.detach() - 2).sqrt()  # it is still running when the other stream reads
        ready.backward()
        assert meters.races == 0
        with side:
            bad = (w - 2).log()  # culprit
        side.synchronize()
        bad.sum().backward()

    meters.races = 0
    assert_blames(diagnosis_of(program), FORWARD)
    assert meters.races == 0


@pytest.mark.parametrize(
    "download",
    [
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: torch.zeros(2).copy_(x, non_blocking=True),
    ],
)
def test_a_non_blocking_copy_is_not_read_before_it_lands(download):
    def program(value):
        made = torch.full((2,), value, device=DEVICE).sqrt()  # culprit
        copy = download(made)
        torch.accelerator.current_stream().synchronize()
        return copy

    with gradpdb.record():
        assert gradpdb.why(program(4.0)) is None
        assert_blames(gradpdb.why(program(-4.0)), FORWARD)


def test_a_test_of_the_program_is_linked_though_it_was_read_later():
    def program():
        x = torch.tensor([1.0, -1.0], device=DEVICE).log()  # culprit
        if x.isnan().any():
            raise ValueError("diverged")

    assert_blames(diagnosis_of(program), FORWARD)


@pytest.mark.parametrize("on_failure", ["raise", "skip"])
def test_a_watched_step_reads_once_and_is_replayed_and_undone(on_failure, capsys):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)).to(DEVICE)
    model.register_buffer("codes", torch.zeros(2**17, device=DEVICE))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.ones(2, 4, device=DEVICE)

    @gradpdb.watch(model, optimizer, on_failure)
    def step(x):
        optimizer.zero_grad()
        model.codes.data.add_(x.log().sum() + 1)
        ((model(x).abs() + 1) * x).sqrt().sum().backward()  # culprit
        optimizer.step()

    meters.host_reads = 0
    for _ in range(9):
        step(x)
    assert meters.host_reads == 9
    if on_failure == "raise":
        assert_blames(diagnosis_from(step, x * 0), BACKWARD)
    else:
        step(x * 0)
        assert "# culprit" in capsys.readouterr().err
    assert model.codes[0].item() == 9


def test_the_state_of_a_call_covers_this_accelerator():
    with torch.autocast("hostmem"):
        surroundings = Surroundings.now()
    assert DEVICE in surroundings.random.by_name()
    with contextlib.ExitStack() as undo:
        surroundings.enter(undo)
        assert torch.is_autocast_enabled("hostmem")


def test_ranks_share_their_flag_on_a_device_that_the_backend_takes():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        loss = torch.tensor(math.nan, device=DEVICE)
        assert check([loss], [], [], None, Options(), together=True).loss
    finally:
        torch.distributed.destroy_process_group()
