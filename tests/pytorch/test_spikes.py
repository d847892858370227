"""`--check spike`: stop before the update, at the line whose value or derivative grew."""

from statistics import median

import pytest
import torch
import torch.nn.functional as F
from support import assert_blames, diagnosis_of, failure_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradpdb
from gradpdb.explain import trend_words

BAD = 24


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))


def train(loss_of, steps=BAD + 2, model=None, after_backward=None, optimizer=None):
    model = model or network()
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, torch.randn(16, 4), step).backward()
        if after_backward:
            after_backward(model)
        optimizer.step()


def found_in(program):
    return diagnosis_of(program, check="spike")


def assert_healthy(program):
    with gradpdb.record(check="all"):
        program()


def odd(step, value, usual=1.0):
    """For each row a number, which is `value` in row 5 of the bad step."""
    return torch.tensor([value if (step, row) == (BAD, 5) else usual for row in range(16)])[:, None]


def near_a_pole(model, x, step):
    rate = model(x).square() * odd(step, 0.0) + odd(step, 1e-9)
    rate = rate + (model[2].bias - model[2].bias.detach())
    return -rate.log().mean()  # culprit


def divided_data(model, x, step):
    spread = odd(step, 1e-4)
    x = x / spread  # culprit
    return model(x).square().mean()


def divided_activation(model, x, step):
    h = model[:2](x)
    h = h / odd(step, 1e-4)  # culprit
    return F.mse_loss(model[2](h), x)


def exponential(model, x, step):
    shifted = model(x).tanh() + 2 * odd(step, 7.0)
    return (shifted.exp() * x).square().mean()  # culprit


def rare_branch(model, x, step):
    if step == BAD:
        x = x * 1e3  # culprit
    return model(x).square().mean()


def written_row(model, x, step):
    if step == BAD:
        x[5] = 3e3  # culprit
    return model(x).square().mean()


def bad_target(model, x, step):
    read = [[1e6 if (step, row) == (BAD, 5) else 1.0] for row in range(16)]
    target = torch.tensor(read)  # culprit
    return (model(x) - target).square().mean()


def flat_row(model, x, step):
    h = model(x)
    h = h - h.detach() * (1 - odd(step, 0.0))
    return (F.layer_norm(h, (4,), eps=1e-12) * x).sum()  # culprit


def cancelled_elsewhere(model, x, step):
    """The log of a sigmoid is steep too, and harmless."""
    harmless = -(model(x) - odd(step, 40.0)).sigmoid().log().mean()
    return harmless + (model(x).sin() * odd(step, 1e5)).mean()  # culprit


PLANTED = [
    *(near_a_pole, divided_data, divided_activation, exponential, rare_branch, written_row),
    *(bad_target, flat_row),
]


@pytest.mark.parametrize("loss_of", PLANTED)
def test_the_line_that_grew(loss_of, both_paths):
    found = found_in(lambda: train(loss_of))
    assert_blames(found, "spike", step=BAD)
    assert f"before update {BAD + 1} of SGD" in found.summary


def test_growth_that_the_next_node_undoes_is_not_blamed():
    found = found_in(lambda: train(cancelled_elsewhere))
    assert found.culprit.op != "log"


def test_the_element_and_the_hint(both_paths):
    found = found_in(lambda: train(near_a_pole))
    assert " at [5, " in found.trail[0].what
    assert "where log had 1e-09. Only row 5 stands out" in found.trail[0].what
    assert "epsilon" in found.hint


def test_it_stops_before_the_update():
    model = network()
    with pytest.raises(gradpdb.GradientError), gradpdb.record(check="spike"):
        train(divided_data, model=model)
    assert max(each.abs().max() for each in model.parameters()) < 2


@pytest.mark.cpu_only("the loader's generator is the CPU's")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_sample_of_a_shuffled_dataset(workers):
    def program():
        model, data = network(), torch.randn(600, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for epoch in range(2):
            data[123] *= 1 + 1e4 * epoch
            for (x,) in DataLoader(TensorDataset(data), 20, shuffle=True, num_workers=workers):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()

    found = found_in(program)
    assert found.samples == [123], found
    assert "sample 123 of the dataset" in found.trail[0].what


def test_batches_that_were_made_beforehand():
    batches = [torch.randn(16, 4) * odd(step, 1e4) for step in range(BAD + 1)]

    def loss_of(model, _, step):
        return model(batches[step].view(-1, 4)).square().mean()  # culprit

    found = found_in(lambda: train(loss_of))
    assert_blames(found, "spike", step=BAD)
    assert "data came in" in found.summary


def test_growth_that_is_spread_over_many_lines_blames_none():
    def loss_of(model, x, step):
        h = model(x)
        for _ in range(20):
            h = h * (1.3 if step == BAD else 1.0)
        return h.square().mean()

    found = found_in(lambda: train(loss_of))
    assert (found.kind, found.culprit) == ("spike", None)
    assert "no single line" in found.summary


def test_gradients_that_add_up_over_several_calls():
    def program():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(BAD + 1):
            optimizer.zero_grad()
            for part in range(3):
                divided_data(model, torch.randn(16, 4), step if part == 1 else 0).backward()
            optimizer.step()

    assert_blames(found_in(program), "spike", step=BAD)


def plain(model, x, step):
    return F.mse_loss(model(x), x)


def switched_on(model, x, step):
    return plain(model, x, step) + (1e5 if step >= BAD else 0.0) * model(x).abs().mean()


def added_term(model, x, step):
    loss = plain(model, x, step)
    return loss + 1e5 * model(x).abs().mean() if step >= BAD else loss


def ramped(model, x, step):
    return (model(x) - x).square().add(200.0 * max(step - BAD, 0) * model(x).abs()).mean()


def noisy(model, x, step):
    return plain(model, x, step) * torch.randn(()).exp()


@pytest.mark.parametrize("loss_of", [switched_on, added_term, ramped, noisy])
def test_noise_and_a_weight_that_is_switched_on_are_healthy(loss_of):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    assert_healthy(lambda: train(loss_of, 45, model, optimizer=optimizer))


@pytest.mark.parametrize("is_switched_on", [True, False])
def test_a_tensor_of_weights_that_is_changed_in_place(is_switched_on):
    weight = torch.zeros(())

    def loss_of(model, x, step):
        weight.fill_(1e5 if is_switched_on and step >= BAD else 0.1)
        x = x if is_switched_on else x * odd(step, 1e4)
        return plain(model, x, step) + weight * (0.5 * model(x).abs().mean())

    if is_switched_on:
        assert_healthy(lambda: train(loss_of, BAD + 1))
    else:
        assert found_in(lambda: train(loss_of, BAD + 1)).kind == "spike"


def test_a_vector_of_weights_for_stacked_terms():
    def loss_of(model, x, step):
        terms = torch.stack([plain(model, x, step), model(x).abs().mean()])
        return (torch.tensor([1.0, 1e4 * (step >= BAD)]) * terms).sum()

    assert_healthy(lambda: train(loss_of, BAD + 1))


@pytest.mark.parametrize("spoils", [False, True])
def test_a_hard_sample_of_a_sure_classifier_is_healthy_and_a_bad_one_is_not(spoils):
    torch.manual_seed(0)
    model, norms = network(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

    def loss_of(model, x, step):
        labels = torch.randint(2, (16,))
        x = x + (labels[:, None] * 2 - 1) * 1.4
        if spoils and step == 149:
            x = x * -1e3  # culprit
        return F.cross_entropy(model(x), labels)

    def program():
        def note(model):
            norms.append(sum(p.grad.square().sum().item() for p in model.parameters()) ** 0.5)

        train(loss_of, 150, model, note, optimizer)

    if spoils:
        assert_blames(found_in(program), "spike", step=149)
    else:
        assert_healthy(program)
        assert any(norms[n] > 100 * median(norms[n - 50 : n]) for n in range(50, 150))


def test_a_new_target_for_a_model_that_has_converged_is_healthy():
    model, x, losses = nn.Linear(4, 4), torch.eye(4), []

    def loss_of(model, _, step):
        losses.append(F.mse_loss(model(x), x if step < 90 else x.roll(1, 0)))
        return losses[-1]

    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    assert_healthy(lambda: train(loss_of, 92, model, optimizer=optimizer))
    assert losses[90] > 1e6 * losses[65]


def test_a_factor_on_the_whole_loss_is_no_such_weight():
    def loss_of(model, x, step):
        return plain(model, x, step) * (1e5 if step == BAD else 1.0)  # culprit

    assert_blames(found_in(lambda: train(loss_of)), "spike", step=BAD)


def test_a_spike_that_the_program_clips_or_that_comes_early_is_healthy():
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    assert_healthy(lambda: train(divided_data, after_backward=clip))
    assert_healthy(lambda: train(lambda m, x, step: near_a_pole(m, x, step + 5), BAD - 4))


@pytest.mark.cpu_only("it makes the CPU's scaler")
@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_scale_is_no_spike_and_hides_none(fused, both_paths):
    def program(loss_of):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", 2.0, growth_factor=4096.0, growth_interval=22)
        for step in range(BAD + 2):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, torch.randn(16, 4), step)).backward()
            scaler.step(optimizer)
            scaler.update()

    assert_healthy(lambda: program(plain))
    assert_blames(found_in(lambda: program(divided_data)), "spike", step=BAD)


def test_the_history_tells_one_bad_batch_from_a_slow_divergence():
    sudden = failure_of(lambda: train(divided_data), check="spike").history
    assert [each.number for each in sudden] == list(range(1, BAD + 2))
    assert set(sudden[-1].gradients) == set(sudden[-1].weights) == {"model.0", "model.2"}
    assert trend_words(sudden).startswith("One bad step")

    def diverge():
        weight = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([weight], lr=1.05)
        for _ in range(2000):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

    slow = failure_of(diverge).history
    assert trend_words(slow).startswith("A slow divergence")
    assert len(slow) <= 48 and slow[0].number == 1 and slow[-1].number > 400
    assert slow[1].gradients["weight"] == pytest.approx(2 * slow[1].weights["weight"])
    assert slow[1].loss == pytest.approx(slow[1].weight ** 2)
