"""`op = MyFunction.apply`, as libraries write it at import: before any recording has begun."""

import pickle
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import PACKAGE, assert_blames, diagnosis_of, python, since_torch, write

import gradpdb


class Wave(torch.autograd.Function):
    """Its gradient is right if `sign` is 1."""

    @staticmethod
    def forward(ctx, x, sign, function=torch.sin):
        ctx.save_for_backward(x)
        ctx.sign = sign
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.sign * grad * ctx.saved_tensors[0].cos(), None, None


class Heir(Wave):
    pass


class OfClass(Wave):
    @classmethod
    def forward(cls, ctx, x, sign):
        assert cls is OfClass
        return Wave.forward(ctx, x, sign)


class Undecorated(Wave):
    def forward(ctx, x, sign):
        return Wave.forward(ctx, x, sign)


FUNCTIONS = [Wave, Heir, OfClass, Undecorated]
wave = Wave.apply


def step(apply, sign):
    x = torch.linspace(-1, 1, 5).requires_grad_()
    apply(x, sign).square().sum().backward()  # culprit
    return x.grad


@pytest.mark.parametrize("function", FUNCTIONS)
def test_its_calls_are_checked(function, capsys):
    apply = function.apply
    with gradpdb.record(check="wrong-gradient"):
        recorded = step(apply, 1)
    assert recorded.equal(step(apply, 1))
    assert not capsys.readouterr().err
    found = diagnosis_of(lambda: step(apply, -1), check="wrong-gradient")
    assert_blames(found, "wrong-gradient")
    assert f"{function.__name__} gives the gradient of `x` the wrong sign" in found.summary


def test_gradcheck_at_a_breakpoint(tmp_path):
    source = """
        import gradpdb
        import torch

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad * 6)

        double = Double.apply
        with gradpdb.record():
            y = double(torch.randn(3, requires_grad=True))
            gradpdb.set_trace()
    """
    write(tmp_path, source)
    run = python("script.py", stdin="goto y\ngradcheck\ncontinue\n", cwd=tmp_path)
    assert "gives 3 times the true gradient of `x`" in run.stdout


@pytest.mark.parametrize("function", [Wave, Heir])
def test_the_class_stays_as_it_was_written(function):
    apply, before, seen = function.apply, dict(vars(function)), []
    context = dict(vars(torch.autograd.function.BackwardCFunction))

    def look(x):
        seen.append(dict(vars(function)))
        return x.sin()

    with gradpdb.record():
        apply(torch.ones(2, requires_grad=True), 1, look)
        assert [*seen, vars(function)] == [before, before]
    assert vars(torch.autograd.function.BackwardCFunction) == context


def test_an_error_in_forward_has_the_programs_own_traceback():
    with pytest.raises(ZeroDivisionError) as caught, gradpdb.record(check="all"):
        wave(torch.ones(2, requires_grad=True), 1, lambda x: 1 / 0)
    assert PACKAGE not in "".join(traceback.format_exception(caught.value))


def test_many_threads_at_once():
    expected, own, interval = step(wave, 1), vars(Wave)["forward"], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with gradpdb.record(), ThreadPoolExecutor(4) as pool:
            gradients = list(pool.map(lambda _: step(wave, 1), range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert all(map(expected.equal, gradients))
    assert vars(Wave)["forward"] is own


@pytest.mark.cpu_only("it compiles")
def test_it_compiles_whole():
    with gradpdb.record(check="wrong-gradient"):
        eager = step(wave, 1)
        whole = torch.compile(
            lambda x, sign: wave(x, sign, torch.sin), backend="aot_eager", fullgraph=True
        )
        assert step(whole, 1).equal(eager)


def test_one_that_was_bound_while_recording_works_afterwards():
    with gradpdb.record():
        apply = Wave.apply
    assert step(apply, 1).equal(step(wave, 1))
    assert step(pickle.loads(pickle.dumps(apply)), 1).equal(step(wave, 1))


@since_torch("2.13")
def test_a_keyword_of_any_name_reaches_the_forward():
    with gradpdb.record():
        result = Wave.apply(torch.zeros(1, requires_grad=True), 1, function=torch.cos)
    assert result.item() == 1
