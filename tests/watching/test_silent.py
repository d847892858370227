"""The checks for silent failures in watch mode, where most steps are not recorded."""

import math

import pytest
import torch
from support import assert_blames, report_of, write
from torch import nn

import gradpdb
from gradpdb.runtime import session

BAD = 30


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 1.5


def trainer(between=lambda h: h, accumulates=False, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    optimizer, recorded = torch.optim.Adam(model.parameters()), []

    def step(x, spread):
        recorded.append(session.recording())
        optimizer.zero_grad()
        h = between(model[0](x))
        h = h / spread  # culprit
        (loss := model[1](h).square().mean()).backward()
        if not accumulates:
            optimizer.step()
        return loss.item()

    watched = gradpdb.watch(model, optimizer, **settings)(step) if settings else step
    return model, watched, recorded


def batches(count=BAD + 3):
    generator = torch.Generator("cpu").manual_seed(1)
    for number in range(count):
        spread = torch.ones(16, 1)
        spread[5] = 1e-3 if number == BAD else 1
        yield torch.randn(16, 4, generator=generator, device="cpu").to(spread.device), spread


def failure_in(step, count=BAD + 3):
    with pytest.raises(gradpdb.GradientError) as caught:
        for batch in batches(count):
            step(*batch)
    return session.failure_of(caught.value)


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_spike_is_found_unrecorded_and_its_line_by_a_replay(accumulates):
    _, step, recorded = trainer(accumulates=accumulates, check="spike")
    failure = failure_in(step)
    assert_blames(failure.diagnosis, "spike")
    assert failure.diagnosis.summary.startswith(f"in step {BAD + 1}, ")
    assert "Only row 5 stands out" in failure.diagnosis.trail[0].what
    assert sum(recorded[: BAD + 1]) == 3
    assert [each.number for each in failure.history] == list(range(1, BAD + 2))
    assert set(failure.history[-1].gradients) == {"0", "1"}


def deep_trainer(layers, spoil):
    """It notes each layer's true gradient norm. `spoil` may change the model or its gradients."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    model[1].requires_grad_(False)
    optimizer, true_norms = torch.optim.SGD(model.parameters(), 1e-3), {}

    def step(x, number):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        spoil(model, number)
        true_norms[number + 1] = {
            name: torch.cat([layer.weight.grad.flatten(), layer.bias.grad]).norm().item()
            for name, layer in model.named_children()
            if layer.weight.grad is not None
        }
        optimizer.step()

    watched = gradpdb.watch(model, optimizer, check="nonfinite,spike")(step)
    with pytest.raises(gradpdb.GradientError) as caught:
        for number, (x, _) in enumerate(batches()):
            watched(x, number)
    return session.failure_of(caught.value), true_norms


@pytest.mark.parametrize("layers", [3, 12])
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize(("value", "kind"), [(1e6, "spike"), (torch.nan, "backward-nonfinite")])
def test_one_element_of_any_gradient_is_seen_and_the_history_is_exact(layers, name, value, kind):
    def spoil(model, number):
        if number == BAD:
            getattr(model[2], name).grad.view(-1)[-1] = value

    failure, true_norms = deep_trainer(layers, spoil)
    assert failure.diagnosis.kind == kind
    assert failure.diagnosis.summary.startswith(f"in step {BAD + 1}, ")
    healthy = [each for each in failure.history if each.number <= BAD]
    assert len(healthy) == BAD
    for moment in healthy:
        assert moment.gradients == pytest.approx(true_norms[moment.number], rel=1e-4)


@pytest.mark.parametrize("width", [4, 40, 100], ids=["all small", "too many", "some large"])
def test_the_history_is_exact_for_gradients_of_any_size_and_layout(width):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(width, width, (1, 3), padding=(0, 1)) for _ in range(8)))
    model.to(memory_format=torch.channels_last)
    optimizer, true_norms = torch.optim.SGD(model.parameters(), 1e-3), []

    @gradpdb.watch(model, optimizer, check="spike")
    def step(number):
        optimizer.zero_grad()
        model(torch.randn(1, width, 2, 2)).square().sum().backward()
        if number == BAD:
            model[3].weight.grad[-1, -1, 0, -1] = 1e9
        true_norms.append(
            {
                name: math.hypot(layer.weight.grad.norm(), layer.bias.grad.norm())
                for name, layer in model.named_children()
            }
        )
        optimizer.step()

    with pytest.raises(gradpdb.GradientError) as caught:
        for number in range(BAD + 1):
            step(number)
    failure = session.failure_of(caught.value)
    assert failure.diagnosis.kind == "spike"
    for moment in failure.history[:BAD]:
        assert moment.gradients == pytest.approx(true_norms[moment.number - 1], rel=1e-4)


def test_a_spike_in_a_layer_that_has_just_been_unfrozen():
    def spoil(model, number):
        model[1].requires_grad_(number >= BAD - 2)
        if number == BAD:
            model[1].bias.grad[0] = 1e6

    failure, _ = deep_trainer(12, spoil)
    assert failure.diagnosis.kind == "spike"
    assert next(each.number for each in failure.history if "1" in each.gradients) == BAD


def test_a_spike_just_after_a_layer_has_been_frozen():
    def spoil(model, number):
        model[3].requires_grad_(number < BAD - 3)
        if number == BAD:
            model[2].bias.grad[0] = 1e6

    failure, true_norms = deep_trainer(12, spoil)
    assert failure.diagnosis.kind == "spike"
    assert "3" not in true_norms[BAD]
    assert failure.history[BAD - 1].gradients == pytest.approx(true_norms[BAD], rel=1e-4)


@pytest.mark.parametrize(
    "joined",
    [
        lambda first, second, is_on: first + 1e5 * second if is_on else first,
        lambda first, second, is_on: first + 1e5 * second if is_on else first + second,
        lambda first, second, is_on: first + (1e5 if is_on else 1.0) * second,
        lambda first, second, is_on: [first, first + 1e5 * second][is_on],
        lambda first, second, is_on: (0.5 * first + 2 * (second * (1e5 * is_on))).mean(),
        lambda first, second, is_on: first + torch.tensor(1e5 * is_on) * second,
        lambda first, second, is_on: (
            torch.tensor([1.0, 1e5 * is_on]) * torch.stack([first, second])
        ).sum(),
        lambda first, second, is_on: first + 1e5 * second if is_on else 0.5 * first + second,
        lambda first, second, is_on: first + 1e5 * second if is_on else 0.5 * (first + second),
        lambda first, second, is_on: first + 1e5 * second if is_on else (first + second) / 2,
        lambda first, second, is_on: first + 1e5 * second if is_on else first + second + first,
    ],
    ids=[
        "a new term",
        "a new weight",
        "a weight that was 1",
        "another of two losses",
        "an inner weight that was 0",
        "a weight that is a tensor",
        "a vector of weights",
        "the weight moves to the other term",
        "the weight moves inwards",
        "a weight in place of an average",
        "a weight in place of a term",
    ],
)
def test_a_loss_that_changes_after_many_steps_alike_is_no_spike(joined):
    model, norms = nn.Linear(4, 4), []
    optimizer = torch.optim.Adam(model.parameters())

    @gradpdb.watch(model, optimizer, check="spike")
    def step(x, is_on):
        optimizer.zero_grad()
        joined(model(x).square().mean(), model(x).abs().mean(), is_on).backward()
        norms.append(model.weight.grad.norm().item())
        optimizer.step()

    for number, (x, _) in enumerate(batches(BAD + 15)):
        step(x, number >= BAD + 10)
    assert norms[-1] > 1e3 * norms[0]


@pytest.mark.parametrize("check", ["spike", "all"])
def test_a_skipped_spike_leaves_the_weights_of_a_run_without_that_batch(check, capsys):
    model, step, _ = trainer(check=check, on_failure="skip")
    losses = [step(*batch) for batch in batches()]
    plain_model, plain, _ = trainer()
    expected = [None if n == BAD else plain(*batch) for n, batch in enumerate(batches())]
    assert losses == expected
    assert all(map(torch.equal, model.parameters(), plain_model.parameters()))
    assert f"skipped step {BAD + 1}" in capsys.readouterr().err


def test_a_nan_is_still_found_beside_them_and_only_if_it_is_named():
    for check, kind in (("all", "forward-nonfinite"), ("spike", None)):
        _, step, _ = trainer(check=check, on_failure="raise")
        for batch in batches(25):
            step(*batch)
        try:
            step(batch[0], torch.zeros(16, 1))
            found = None
        except gradpdb.NonFiniteGradientError as error:
            found = gradpdb.diagnose(error).kind
        assert found == kind


@pytest.mark.parametrize(
    ("between", "kind"),
    [
        (lambda h: h.round(), "no-gradient"),  # culprit
        (lambda h: Halved.apply(h), "wrong-gradient"),  # culprit
    ],
)
def test_a_fault_of_the_code_is_raised_since_no_skip_mends_it(between, kind):
    _, step, _ = trainer(between, check="all", on_failure="skip")
    assert_blames(failure_in(step).diagnosis, kind)


def test_recording_ends_once_every_parameter_has_had_a_gradient():
    _, step, recorded = trainer(check="no-gradient")
    for batch in batches(6):
        step(*batch)
    assert recorded == [True] + [False] * 5


def test_a_bad_check_is_refused_at_once():
    with pytest.raises(ValueError, match="not 'spikes'"):
        trainer(check="spikes")


def test_a_script_under_watch(tmp_path):
    source = """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(60):
            x = torch.randn(16, 4)
            x = x / (1e-3 if step == 50 else 1)
            loss = model(x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    options = "--watch", "--check", "all"
    run, report = report_of(write(tmp_path, source), tmp_path, *options)
    culprit = report["culprit"]
    assert (report["kind"], culprit["line"], culprit["locals"]["step"]) == ("spike", 7, "50")
    assert "as large as in earlier steps" in run.stderr and "--watch ran lines" in run.stderr


def test_reading_the_weights_of_a_loss_runs_no_unpack_hook():
    model, unpacked = nn.Linear(4, 4), []
    optimizer = torch.optim.Adam(model.parameters())

    def unpack(packed):
        unpacked.append(packed)
        return packed

    def step(x):
        optimizer.zero_grad()
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            loss = model(x).square().mean() + torch.tensor(0.1) * model(x).abs().mean()
        loss.backward()
        optimizer.step()

    def unpacks_of(function):
        unpacked.clear()
        for x, _ in batches(BAD):
            function(x)
        return len(unpacked)

    assert unpacks_of(gradpdb.watch(model, optimizer, check="spike")(step)) == unpacks_of(step) > 0
