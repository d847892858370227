"""`--check wrong-gradient`: a custom backward is held to its own forward."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_blames, diagnosis_of, line_at, since_torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradpdb


def function(value, gradients):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return value(x, y)

        @staticmethod
        def backward(ctx, grad):
            return gradients(grad, *ctx.saved_tensors)  # backward

    return Custom


def run(custom, prepare=lambda x: x, calls=3, dtype=torch.float32, size=6):
    for call in range(calls):
        x, y = (torch.randn(size, size, dtype=dtype, requires_grad=True) for _ in range(2))
        result = custom.apply(prepare(x), y)  # culprit
        (result * torch.randn_like(result)).sum().abs().backward()


def found_in(program):
    return diagnosis_of(program, check="wrong-gradient")


def assert_healthy(program):
    with gradpdb.record(check="wrong-gradient"):
        program()


WRONG = {
    "of `y` the wrong sign": (
        lambda x, y: x.sin() - y**2,
        lambda g, x, y: (g * x.cos(), 2 * g * y),
    ),
    "0.5 times the true gradient of `x`": (
        lambda x, y: x**2 * y,
        lambda g, x, y: (g * x * y, g * x**2),
    ),
    "that of `x` is in the place of `y`": (torch.mul, lambda g, x, y: (g * x, g * y)),
    "of `y` transposed": (torch.mm, lambda g, x, y: (g @ y.T, g.T @ x)),
    "no gradient for `x`": (torch.mul, lambda g, x, y: (None, None)),
    "for `x` that is off by": (
        lambda x, y: x.tanh() * y,
        lambda g, x, y: (g * y * (1 - x.tanh()), g * x.tanh()),
    ),
    "`x` that is off": (lambda x, y: x.relu(), lambda g, x, y: (g, None)),
    "2 times the true gradient of `y`": (
        lambda x, y: x + y.sin(),
        lambda g, x, y: (g, 2 * g * y.cos()),
    ),
    "of `x` the wrong sign": (
        lambda x, y: (x - y).square().mean(),
        lambda g, x, y: (g * (y - x) / 18, g * (y - x) / 18),
    ),
}


@pytest.mark.parametrize("words", WRONG)
def test_which_input_is_wrong_and_how(words, both_paths):
    found = found_in(lambda: run(function(*WRONG[words])))
    assert_blames(found, "wrong-gradient", call=0)
    assert words in found.summary
    assert found.trail[1].function == "backward"
    assert "# backward" in line_at(found.trail[1])
    assert (found.hint is not None) == ("in the place" in words)


@pytest.mark.cpu_only("it goes through numpy")
@pytest.mark.parametrize("factor", [1, 2])
def test_a_forward_that_has_only_float32(factor):
    def value(x, y):
        return torch.from_numpy(np.sin(x.detach().numpy().astype("f4"))) @ torch.eye(6) * y

    custom = function(value, lambda g, x, y: (factor * g * y * x.cos(), g * x.sin()))
    if factor == 1:
        assert_healthy(lambda: run(custom, calls=10))
    else:
        assert "2 times the true gradient" in found_in(lambda: run(custom)).summary


COMPLEX = pytest.param(torch.complex64, marks=pytest.mark.cpu_only("lazy conjugation"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, COMPLEX])
def test_other_precisions(dtype):
    def product(sign):
        return function(torch.mul, lambda g, x, y: (g * y.conj(), sign * g * x.conj()))

    assert_healthy(lambda: run(product(1), dtype=dtype, calls=10))
    assert "`y` the wrong sign" in found_in(lambda: run(product(-1), dtype=dtype)).summary


def quantised(x, levels, dim=None):
    scale = x.abs().amax(dim or (0, 1), keepdim=True) / levels
    return (x / scale).round() * scale


def root_of(x, y):
    values, vectors = torch.linalg.eigh(x)
    return (vectors * values.sqrt()) @ vectors.T + y


def root_gradients(g, x, y):
    values, vectors = torch.linalg.eigh(x)
    inner = vectors.T @ g @ vectors / (values.sqrt()[:, None] + values.sqrt())
    return vectors @ inner @ vectors.T, g


def passed_on(g, x, y):
    return g, None


HEALTHY = {
    "reversal": (lambda x, y: x.view_as(x), lambda g, x, y: (-0.3 * g, None)),
    "clipped gradient": (lambda x, y: x.clone(), lambda g, x, y: (g.clamp(-0.1, 0.1), None)),
    "sign": (lambda x, y: x.sign(), lambda g, x, y: (g * (x.abs() < 1), None)),
    "surrogate": (
        lambda x, y: (x > y).float(),
        lambda g, x, y: (g / (1 + (x - y).abs()) ** 2,) * 2,
    ),
    "8 bits": (lambda x, y: quantised(x, 127), passed_on),
    "3 bits by row": (lambda x, y: quantised(x, 3, 1), passed_on),
    "scaled signs": (lambda x, y: x.sign() * x.abs().mean(), passed_on),
    "quantised product": (
        lambda x, y: quantised(x, 7) @ quantised(y, 7),
        lambda g, x, y: (g @ y.T, x.T @ g),
    ),
    "learned step": (
        lambda x, y: (x / y).round() * y,
        lambda g, x, y: (g, g * ((x / y).round() - x / y)),
    ),
    "clamp passed through": (lambda x, y: x.clamp(-0.5, 0.5), passed_on),
    "added noise": (lambda x, y: x + 0.1 * x.std() * torch.randn(x.shape).to(x), passed_on),
    "pruning": (lambda x, y: x * (x.abs() > 0.7), passed_on),
    "relu": (lambda x, y: x.relu() * y, lambda g, x, y: (g * y * (x > 0), g * x.relu())),
    "a tie": (lambda x, y: (x - x.detach()).abs() + x * y, lambda g, x, y: (g * y, g * x)),
    "approximate gelu": (
        lambda x, y: F.gelu(x),
        lambda g, x, y: (torch.ops.aten.gelu_backward(g, x, approximate="tanh"), None),
    ),
    "a target held fixed": (
        lambda x, y: (x - y).square().sum(),
        lambda g, x, y: (2 * g * (x - y), None),
    ),
    "fast waves": (lambda x, y: (300 * x).sin(), lambda g, x, y: (300 * g * (300 * x).cos(), None)),
    "masked": (
        lambda x, y: (x * y).masked_fill(y > 1, -math.inf).exp(),
        lambda g, x, y: (g * (y <= 1) * y * (x * y).exp(), g * (y <= 1) * x * (x * y).exp()),
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("size", [3, 24])
def test_deliberate_and_right_gradients_are_healthy(name, size):
    assert_healthy(lambda: run(function(*HEALTHY[name]), calls=6, size=size))


@pytest.mark.parametrize(
    "prepare", [torch.relu, torch.round, lambda x: x * 0, lambda x: x.clamp(-0.5, 0.5) - 0.5]
)
def test_inputs_that_lie_on_a_kink(prepare):
    custom = function(
        lambda x, y: x.clamp(-1, 0) * y,
        lambda g, x, y: (g * y * (x > -1) * (x < 0), g * x.clamp(-1, 0)),
    )
    assert_healthy(lambda: run(custom, prepare))


def test_a_function_of_symmetric_matrices():
    custom = function(root_of, root_gradients)
    assert_healthy(lambda: run(custom, lambda x: x @ x.T + torch.eye(6)))


def test_a_bug_that_hides_at_first_is_found_by_ever_rarer_checks():
    calls = {"forward": 0}

    def program():
        for call in range(300):
            gain = torch.full((3,), 1.0 if call < 100 else 2.0, requires_grad=True)
            custom.apply(torch.randn(3, requires_grad=True), gain).sin().sum().backward()  # culprit

    def value(x, y):
        calls["forward"] += 1
        return x.sin() * y

    custom = function(value, lambda g, x, y: (g * x.cos(), g * x.sin()))
    found = found_in(program)
    assert_blames(found, "wrong-gradient")
    assert 100 <= int(found.culprit.locals["call"]) == calls["forward"] - 1 < 150


class Noisy(torch.autograd.Function):
    calls = 0
    log = []  # noqa: RUF012

    @staticmethod
    def forward(ctx, x, state, sign):
        Noisy.calls += 1
        Noisy.log.append(random.random())
        state["total"].add_(x.detach().sum())
        print("forward")
        ctx.factor = torch.rand_like(x) + np.random.rand() + Noisy.calls + Noisy.log[-1]
        ctx.sign = sign
        return x * ctx.factor

    @staticmethod
    def backward(ctx, grad):
        print("backward")
        return ctx.sign * grad * ctx.factor, None, None


def test_the_check_leaves_no_trace(capsys):
    def program(sign=1):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(3)
        Noisy.calls, Noisy.log[:] = 0, []
        x, state = torch.ones(4, requires_grad=True), {"total": torch.zeros(())}
        for _ in range(4):
            Noisy.apply(x, state, sign).square().sum().backward()  # culprit
        drawn = torch.rand(1).item(), np.random.rand(), random.random()
        return x.grad.tolist(), state["total"].item(), Noisy.calls, [*Noisy.log], drawn

    plain = program(), capsys.readouterr()
    with gradpdb.record(check="all"):
        assert (program(), capsys.readouterr()) == plain
    assert_blames(found_in(lambda: program(-1)), "wrong-gradient")


class Twice(torch.autograd.Function):
    """In the newer style, with two results and a write to its input."""

    @staticmethod
    def forward(count, values, scale=2.0):
        return values.mul_(scale), values.argmax(), values.square()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[1])
        ctx.count, ctx.scale = inputs[0], inputs[2]
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx, first, _, second):
        return None, ctx.scale * (first + ctx.count * second * ctx.saved_tensors[0]), None


def twice(alias, count):
    x = torch.randn(9, requires_grad=True) * 1
    first, _, second = (alias or Twice.apply)(count, x)  # culprit
    (first.sin() + second).sum().backward()


@pytest.mark.parametrize("alias", [None, Twice.apply], ids=["no alias", "bound before recording"])
def test_several_results(alias, capsys):
    assert_healthy(lambda: twice(alias, 2))
    assert not capsys.readouterr().err
    found = found_in(lambda: twice(alias, 1))
    assert_blames(found, "wrong-gradient")
    assert "`values`" in found.summary


@since_torch("2.13")
@pytest.mark.parametrize("factor", [1, 2])
def test_tensors_that_are_given_by_keyword(factor, capsys):
    custom = function(torch.mul, lambda g, x, y: (g * y, factor * g * x))

    def program():
        x, y = (torch.randn(3, requires_grad=True) for _ in range(2))
        custom.apply(y=y, x=x).sum().backward()

    if factor == 1:
        assert_healthy(program)
        assert not capsys.readouterr().err
    else:
        assert "2 times the true gradient of `y`" in found_in(program).summary


def test_a_weight_that_is_given_none():
    custom = function(torch.mul, lambda g, x, y: (g * y, None))

    def program():
        custom.apply(
            torch.randn(3, requires_grad=True), nn.Parameter(torch.ones(3))
        ).sum().backward()

    assert "no gradient for `y`" in found_in(program).summary


@pytest.mark.parametrize("reentrant", [True, False])
def test_inside_a_checkpoint(reentrant):
    def program(sign):
        custom = function(torch.mul, lambda g, x, y: (sign * g * y, g * x))
        x = torch.randn(5, requires_grad=True)
        block = lambda x: custom.apply(x.sin(), x.cos()).tanh()  # culprit  # noqa: E731
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()

    assert_healthy(lambda: program(1))
    assert_blames(found_in(lambda: program(-1)), "wrong-gradient")


def test_a_second_derivative_and_one_input_alone():
    custom = function(torch.mul, lambda g, x, y: (g * y, g * x))

    def program():
        x, y = torch.randn(4, requires_grad=True), nn.Parameter(torch.randn(4))
        (slope,) = torch.autograd.grad(custom.apply(x, y).sin().sum(), x, create_graph=True)
        slope.square().sum().backward()

    assert_healthy(program)


def test_an_error_in_forward_has_the_programs_own_traceback():
    import traceback

    from support import PACKAGE

    with pytest.raises(ZeroDivisionError) as caught, gradpdb.record(check="all"):
        run(function(lambda x, y: 1 / 0, None))
    assert PACKAGE not in "".join(traceback.format_exception(caught.value))
