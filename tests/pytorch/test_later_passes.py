"""After a run's first backward pass, some nodes get less attention. Blame must not suffer.

The derivatives of views have no hook, and what a convolution or a norm has saved is not read.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_blames, diagnosis_of

BACKWARD = "backward-nonfinite"
pytestmark = pytest.mark.usefixtures("both_paths")

#: Each keeps a square's shape, so that a mask which is left as it was still fits.
VIEWS = [
    lambda x: x.t(),
    lambda x: x.transpose(0, 1),
    lambda x: x.unsqueeze(0).permute(2, 1, 0)[..., 0],
    lambda x: x.contiguous().view(2, 8).t().reshape(4, 4),
]


def after_a_healthy_pass(program):
    def run():
        torch.ones(1, requires_grad=True).sum().backward()
        program()

    return run


def spot(position):
    return (torch.arange(16) == position).view(4, 4)


@pytest.mark.parametrize("seed", range(20))
def test_of_two_faults_behind_views_the_one_that_arrives_is_blamed(seed):
    rng = random.Random(seed)
    views, (masked, arriving) = rng.choices(VIEWS, k=3), rng.sample(range(16), 2)

    def rearranged(x):
        for view in views:
            x = view(x)
        return x

    def program():
        w = torch.ones(4, 4, requires_grad=True)
        x = rearranged(torch.where(spot(masked), 1.0, w))
        first = (x - rearranged(spot(masked).float())).sqrt()
        second = (x - rearranged(spot(arriving).float())).sqrt()  # culprit
        (first + second if seed % 2 else second + first).sum().backward()

    assert_blames(diagnosis_of(after_a_healthy_pass(program)), BACKWARD)


@pytest.mark.parametrize("budget", [0, "16MB"])
@pytest.mark.parametrize("is_input", [False, True])
def test_a_gradient_that_is_asked_for_at_or_behind_a_view(is_input, budget):
    def program():
        w = torch.zeros(300, 300, requires_grad=True)
        view = w.t().view(300, 1, 300)
        root = view.sqrt()  # culprit
        torch.autograd.grad(root.sum(), view if is_input else w, retain_graph=True)

    assert_blames(diagnosis_of(after_a_healthy_pass(program), budget=budget), BACKWARD)


def test_gradients_that_overflow_where_they_meet_at_a_view():
    def program():
        view = torch.zeros(2, 3, requires_grad=True).t()
        second = view * 3e38  # culprit
        first = view * 2e38
        (first + second).sum().backward()

    assert_blames(diagnosis_of(after_a_healthy_pass(program)), BACKWARD)


def test_a_hook_on_a_view():
    def program():
        view = (torch.ones(2, 3, requires_grad=True) * 2).t()  # culprit
        view.register_hook(lambda gradient: gradient / 0)
        view.sum().backward()

    assert_blames(diagnosis_of(after_a_healthy_pass(program)), BACKWARD)


def test_a_bad_seed_for_a_view():
    def program():
        view = (torch.ones(2, 3, requires_grad=True) * 2).t()
        view.backward(torch.full((3, 2), torch.nan))  # culprit

    alone, later = diagnosis_of(program), diagnosis_of(after_a_healthy_pass(program))
    assert (later.kind, later.culprit.line) == (alone.kind, alone.culprit.line)


def test_a_batch_of_gradients_behind_a_view():
    def program():
        w = torch.zeros(2, 3, requires_grad=True)
        root = w.t().sqrt()  # culprit
        torch.autograd.grad(root, w, torch.ones(5, 3, 2), is_grads_batched=True)

    assert_blames(diagnosis_of(after_a_healthy_pass(program)), BACKWARD)


def test_a_pass_that_keeps_its_graph_still_tells_what_the_culprit_got():
    def program():
        w = torch.tensor([[4.0, 0.0], [1.0, 9.0]], requires_grad=True)
        torch.autograd.grad((w.t() * 2).sqrt().sum(), w, create_graph=True)

    assert "got 0.0 at [1, 0]" in str(diagnosis_of(after_a_healthy_pass(program)))


LAYERS = {
    "convolution": lambda x, w: F.conv1d(x, w.view(1, 3, 1)),
    "batch norm": lambda x, w: F.batch_norm(x, torch.zeros(3), torch.ones(3), w),
    "layer norm": lambda x, w: F.layer_norm(x, (3,), w),
    "rectified": lambda x, w: F.conv1d(x, -w.view(1, 3, 1)).relu_(),
}


def dividing_by_zero():
    divisor = torch.ones(4, 3, 3)
    divisor[3, 1, 1] = 0
    return torch.rand(4, 3, 3).add(1) / divisor  # culprit


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("passes_between", [0, 1, 2, 6])
@pytest.mark.parametrize("budget", [0, "16MB"])
def test_a_masked_value_that_a_layer_saved_is_still_the_cause(layer, passes_between, budget):
    def program():
        w = torch.ones(3, requires_grad=True)
        loss = LAYERS[layer](dividing_by_zero(), w)[:3].sum()
        for _ in range(passes_between):
            torch.ones(1, requires_grad=True).sum().backward()
        loss.backward()

    found = diagnosis_of(after_a_healthy_pass(program), budget=budget)
    assert_blames(found, diagnosis_of(program, budget=budget).kind)


def test_a_masked_value_that_has_gone_through_over_a_thousand_layers():
    def program():
        w, x = torch.ones(3, 3, 1, requires_grad=True), dividing_by_zero()
        for _ in range(1100):
            x = F.conv1d(x, w / 3)
        x[:3].sum().backward()

    assert_blames(diagnosis_of(after_a_healthy_pass(program)), diagnosis_of(program).kind)
