"""Which derivative failed, and which one each node is a part of, in every framework."""

import autograd
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy
import pytest
import torch
from support import assert_blames, failure_of
from torch.utils.checkpoint import checkpoint

from gradpdb.explain import order_words
from gradpdb.model import ancestry
from gradpdb.report import dump, text

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def torch_grad(f):
    return lambda x: torch.autograd.grad(f(x), x, create_graph=True)[0]


FRAMEWORKS = {
    "torch": (torch, torch_grad, lambda x: torch.tensor(x, requires_grad=True)),
    "torch.func": (torch, torch.func.grad, torch.tensor),
    "jax": (jnp, jax.grad, jnp.float32),
    "autograd": (anp, autograd.grad, lambda x: numpy.array(x, "float32")),
}


def power(xp, grad):
    return grad(grad(grad(grad(lambda x: x**3.5))))  # culprit


def an_inner_one_fails_first(xp, grad):
    return grad(grad(grad(lambda x: x**1.5)))  # culprit


def a_penalty_on_a_finite_gradient(xp, grad):
    slope = grad(lambda x: x * x)
    return grad(lambda x: xp.sqrt(slope(x)))  # culprit


def an_unrolled_descent(xp, grad):
    def descend(x):
        for shift in (3.0, 2.0, 0.0):
            x = x - 0 * grad(lambda y, shift=shift: (y + shift) ** 1.5)(x)  # culprit
        return x

    return grad(descend)


def a_forward_node_that_runs_again(xp, grad):
    return grad(grad(lambda x: xp.exp(x * 1e20)))  # culprit


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("derivative", "order", "of_nodes"),
    [
        (power, 4, [3, 2, 1, 0]),
        (an_inner_one_fails_first, 2, [1, 0]),
        (a_penalty_on_a_finite_gradient, 1, [0]),
        (an_unrolled_descent, 2, [1, 0]),
        (a_forward_node_that_runs_again, 2, [0]),
    ],
)
def test_the_order_is_the_same_in_every_framework(framework, derivative, order, of_nodes):
    xp, grad, array = FRAMEWORKS[framework]
    failure = failure_of(lambda: derivative(xp, grad)(array(0.0)))
    diagnosis = failure.diagnosis
    assert_blames(diagnosis, "backward-nonfinite")
    assert diagnosis.order == order
    assert diagnosis.summary.startswith(f"the {order_words(order)}" if order > 1 else "a gradient")
    assert [node.order for node in ancestry(failure.graph, failure.node)] == of_nodes


def test_a_node_has_the_order_of_its_grad_call_however_few_its_parents(tmp_path):
    def program():
        y = torch.tensor(1e-8, requires_grad=True)
        z = (1 + y) / y  # culprit
        for _ in range(4):
            (z,) = torch.autograd.grad(z, y, create_graph=True)

    failure = failure_of(program)
    dump.save(failure, tmp_path / "it.dump")
    for each in (failure, dump.load(tmp_path / "it.dump")):
        assert_blames(each.diagnosis, "backward-nonfinite")
        assert (each.diagnosis.order, each.node.order, each.culprit.node.order) == (4, 3, 0)
        assert len(each.diagnosis.levels) < 4
        said = text.render(each)
        assert "the 4th derivative became inf" in said and "1. the 4th derivative of div" in said
        assert "a part of the 3rd derivative" in said


class Power(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**1.5

    @staticmethod
    def backward(context, given):
        return given * 1.5 * context.saved_tensors[0].sqrt()


@pytest.mark.parametrize(
    ("f", "kind"),
    [(Power.apply, "backward-nonfinite"), (torch.nn.Hardsigmoid(), "backward-error")],
)
def test_a_custom_backward_and_an_exception_have_their_order_too(f, kind):
    x = torch.zeros(1, 1, requires_grad=True)
    diagnosis = failure_of(lambda: torch_grad(f)(x).backward()).diagnosis
    assert (diagnosis.kind, diagnosis.order) == (kind, 2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_no_higher_derivative(reentrant):
    def root(x):
        return x.sqrt()  # culprit

    x = torch.zeros(2, requires_grad=True)
    failure = failure_of(lambda: checkpoint(root, x, use_reentrant=reentrant).sum().backward())
    assert (failure.diagnosis.order, failure.node.order) == (1, 0)


def test_a_bad_derivative_that_is_differentiated_twice_more_is_no_bad_loss():
    grad = autograd.grad
    diagnosis = failure_of(lambda: grad(grad(grad(grad(lambda x: x**1.5))))(0.0)).diagnosis
    assert (diagnosis.kind, diagnosis.order) == ("backward-nonfinite", 2)


def test_a_checkpoint_of_autograd_is_no_higher_derivative():
    root = autograd.checkpoint(lambda x: anp.sqrt(x))
    failure = failure_of(lambda: autograd.grad(root)(0.0))
    assert (failure.diagnosis.order, failure.node.order) == (1, 0)


def test_ordinals():
    said = [order_words(order).split()[0] for order in (0, 1, 2, 3, 4, 11, 12, 21, 113)]
    assert said == ["forward", "1st", "2nd", "3rd", "4th", "11th", "12th", "21st", "113th"]
