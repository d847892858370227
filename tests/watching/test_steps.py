"""The usual shapes of a training step: healthy, failing, and with the bad batch skipped."""

import random
import runpy

import numpy as np
import pytest
import torch
from support import EXAMPLES, assert_blames
from torch import nn
from watch_support import assert_same, batches, diagnosis_from, loss_of, network, state_of

import gradpdb
from gradpdb.runtime import session


def plainly(*args):
    return lambda function: function


def zero_first(watch):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)

    @watch(model, optimizer)
    def step(number, x):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, number, x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()

    return step, (model, optimizer, schedule)


def zero_last(watch):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    @watch(model, optimizer)
    def step(number, x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, number, x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, (model, optimizer)


def caller_updates(watch):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    @watch(model, optimizer)
    def gradients(number, x):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, number, x).backward()

    def step(number, x):
        gradients(number, x)
        optimizer.step()

    return step, (model, optimizer)


def accumulates_over_calls(watch):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    @watch(model, optimizer)
    def step(number, x):
        loss_of(model, number, x).backward()
        if number % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    return step, (model, optimizer)


def accumulates_inside(watch):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    @watch(model, optimizer)
    def step(number, x):
        optimizer.zero_grad()
        for part in (x[3:], x[:3], x[4:]):
            loss_of(model, number, part).backward()
        optimizer.step()

    return step, (model, optimizer)


def changes_its_inputs(watch):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    @watch(model, optimizer)
    def inner(number, batch):
        x = batch.pop("x").sub_(1).squeeze_(0)
        optimizer.zero_grad()
        loss_of(model, number, x).backward()
        x.zero_()
        optimizer.step()

    return lambda number, x: inner(number, {"x": x[None] + 1}), (model, optimizer)


def with_closure(watch, sort=torch.optim.Adam, **settings):
    model = network()
    optimizer = sort(model.parameters(), **settings)

    @watch(model, optimizer)
    def step(number, x):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, number, x)
            loss.backward()
            return loss

        optimizer.step(closure)

    return step, (model, optimizer)


def lbfgs(watch):
    return with_closure(watch, torch.optim.LBFGS, lr=0.01, max_iter=3)


def no_optimizer(watch):
    model = network()

    @watch(model, None)
    def step(number, x):
        gradients = torch.autograd.grad(loss_of(model, number, x), list(model.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter -= 0.1 * gradient

    return step, (model,)


def scaled(watch, inside=True):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0)

    def update():
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    @watch(model, optimizer)
    def watched(number, x):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, number, x)
        scaler.scale(loss).backward()
        if inside:
            update()

    def step(number, x):
        watched(number, x)
        if not inside:
            update()

    return step, (model, optimizer, scaler)


def caller_scales(watch):
    return scaled(watch, inside=False)


def gan(watch):
    maker, critic = network(), network()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (maker, critic)]

    @watch([maker, critic], optimizers)
    def step(number, x):
        optimizers[1].zero_grad()
        critic(maker(x).detach()).square().mean().backward()
        optimizers[1].step()
        critic.requires_grad_(False)
        optimizers[0].zero_grad()
        loss_of(lambda z: critic(maker(z)), number, x).backward()
        optimizers[0].step()
        critic.requires_grad_(True)

    return step, (maker, critic, *optimizers)


SHAPES = [
    *(zero_first, zero_last, caller_updates, accumulates_over_calls, accumulates_inside),
    *(changes_its_inputs, with_closure, lbfgs, no_optimizer, scaled, caller_scales, gan),
]


def trained(shape, watch, data):
    step, things = shape(watch)
    for number, x in data:
        step(number, x)
    return state_of(*things)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_healthy_run_has_the_same_bits(shape):
    assert_same(trained(shape, gradpdb.watch, batches(6)), trained(shape, plainly, batches(6)))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_bad_batch_is_replayed_with_the_same_random_numbers(shape):
    *good, (number, x) = batches(5, bad=[5])
    step, things = shape(gradpdb.watch)
    for batch in good:
        step(*batch)
    before = state_of(*things)
    diagnosis = diagnosis_from(step, number, x)
    assert_blames(diagnosis, "backward-nonfinite", number=5)
    assert diagnosis.summary.startswith("in step 5, ")
    after = state_of(*things)
    if shape is gan:  # its critic had made an update, once
        assert after[0][3]["state"][0]["step"] == 5
        assert all(each.requires_grad for each in things[1].parameters())
        before[0], after[0] = before[0][::2], after[0][::2]
    if shape is lbfgs:  # it counts an evaluation before it makes one
        before[0], after[0] = before[0][:1], after[0][:1]
    assert_same(after, before)
    if shape in (zero_first, lbfgs):
        assert diagnosis.culprit.locals["by_torch"] == repr(torch.rand(()).item())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("bad", [[1], [4, 5]])
def test_after_a_skip_it_is_as_if_the_batch_had_not_been_there(shape, bad, capsys):
    def skipping(model, optimizer):
        return gradpdb.watch(model, optimizer, on_failure="skip")

    skipped = trained(shape, skipping, batches(9, bad))
    without = trained(shape, plainly, [each for each in batches(9) if each[0] not in bad])
    assert_same(skipped, without)
    said = capsys.readouterr().err
    assert said.count("# culprit") == 1
    assert all(f"skipped step {number}" in said for number in bad)


def test_the_only_bad_batch_of_two_thousand(monkeypatch):
    monkeypatch.setattr("gradpdb.prompt.has_input", lambda: False)
    example = runpy.run_path(str(EXAMPLES / "watch_long_run.py"))
    with pytest.raises(gradpdb.NonFiniteGradientError, match="in step 1500, ") as caught:
        for batch in example["batches"]():
            example["train_step"](*batch)
    assert_blames(gradpdb.diagnose(caught.value), "backward-nonfinite", number=1500)
    assert all(each.isfinite().all() for each in example["model"].state_dict().values())


def test_a_healthy_step_is_not_recorded_and_reads_the_device_once(monkeypatch):
    reads = []
    for name in ("item", "tolist", "__bool__", "__float__", "cpu", "numpy"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, real=real: reads.append(t) or real(t))
    models = [nn.Linear(4, 4), nn.Linear(4, 4).double()]
    optimizers = [torch.optim.SGD(each.parameters()) for each in models]

    @gradpdb.watch(models, optimizers)
    def step(x):
        assert not session.recording() and not torch.is_anomaly_enabled()
        for part in x.chunk(3):
            models[1](models[0](part).double()).sum().backward()
        for optimizer in optimizers:
            optimizer.step()

    for _ in range(3):
        step(torch.ones(6, 4))
    assert len(reads) == 3


@pytest.mark.parametrize(
    ("draw", "state"),
    [(np.random.randn, np.random.get_state), (random.gauss, random.getstate)],
    ids=["numpy", "Python"],
)
def test_a_spare_normal_number_is_put_back(draw, state):
    model, (_, good), (_, bad) = network(), *batches(2, bad=[2])

    @gradpdb.watch(model)
    def step(x):
        draw()
        (model(x).abs() * x).sqrt().sum().backward()

    for count in (1, 2, 3):
        for _ in range(count):
            step(good)
        before = state()
        diagnosis_from(step, bad)
        assert_same(state(), before)


def test_a_model_that_changes_between_steps():
    model, (_, good), (_, bad) = network(), *batches(2, bad=[2])
    step = gradpdb.watch(model)(lambda x: loss_of(model, 0, x).backward())
    for _ in range(4):
        step(good)
    model[1] = nn.BatchNorm1d(8)
    before = state_of(model)
    diagnosis_from(step, bad)
    assert_same(state_of(model), before)
    assert model[1].weight.grad is None


def test_a_lazy_model_and_a_scripted_one():
    (_, good), (_, bad) = batches(2, bad=[2])
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(4), torch.jit.script(network()))
    optimizer = torch.optim.SGD(model.parameters())

    @gradpdb.watch(model, optimizer)
    def step(x):
        loss_of(model, 0, x).backward()
        optimizer.step()

    step(good)
    before = state_of(model)
    assert_blames(diagnosis_from(step, bad), "backward-nonfinite")
    assert_same(state_of(model), before)
