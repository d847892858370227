"""One table of faults, run on all three frameworks: the same culprit, in the same sentences."""

import textwrap
from typing import NamedTuple

import numpy
import pytest

import gradpdb

# Each ends in the same line, 3, and the scenario's function `f` starts below it.
DRIVERS = {
    "torch": """\
        import torch, torch as xp
        def gradient(w):
            w = torch.tensor(w, requires_grad=True); return torch.autograd.grad(f(w), w)
    """,
    "jax": """\
        import jax, jax.numpy as xp
        def gradient(w):
            return jax.value_and_grad(f)(xp.asarray(w))
    """,
    "autograd": """\
        import autograd, autograd.numpy as xp
        def gradient(w):
            return autograd.grad(f)(w)
    """,
}
#: An op keeps the name that its framework gives it.
OPS = {
    "torch": {"mul": "mul", "div": "div", "sub": "sub"},
    "jax": {"mul": "mul", "div": "div", "sub": "sub"},
    "autograd": {"mul": "multiply", "div": "divide", "sub": "subtract"},
}


class Scenario(NamedTuple):
    w: list[float]
    #: The body of `f(w)`. Its first line is line 5.
    body: str
    kind: str
    line: int
    summary: str
    trail: list[str]
    hint: str


SCENARIOS = {
    "sqrt at zero": Scenario(
        [4.0, 0.0],
        """
        r = xp.sqrt(w)
        return r.sum()
        """,
        "backward-nonfinite",
        5,
        "a gradient became inf, starting in the derivative of sqrt",
        [
            "sqrt at f.py:5 got 0.0 at [1]; its gradient there is inf",
            "the inf reached the gradient of w",
        ],
        "eps",
    ),
    "an infinite slope times zero": Scenario(
        [3.0, 0.0],
        """
        squares = w * w
        r = xp.sqrt(squares)
        return r.sum()
        """,
        "backward-nonfinite",
        6,
        "a gradient became NaN, starting in the derivative of sqrt",
        [
            "sqrt at f.py:6 got 0.0 at [1]; its gradient there is inf",
            "the derivative of {mul} at f.py:5 multiplied that inf by 0.0 at [1], which gave NaN",
            "the NaN reached the gradient of w",
        ],
        "eps",
    ),
    "log of a negative number": Scenario(
        [1.0, -1.2345678],
        """
        y = xp.log(w)
        return y.sum()
        """,
        "forward-nonfinite",
        5,
        "the loss is NaN, starting in log",
        ["log at f.py:5 got -1.2346 at [1] and gave NaN in float32", "the NaN reached the loss"],
        "should not be negative",
    ),
    "log of zero": Scenario(
        [0.0, 1.0],
        """
        y = xp.log(w)
        return y.sum()
        """,
        "forward-nonfinite",
        5,
        "the loss is -inf, starting in log",
        ["log at f.py:5 got 0.0 at [0] and gave -inf in float32", "the -inf reached the loss"],
        "log",
    ),
    "zero over zero": Scenario(
        [2.0, 0.0],
        """
        top = w + w
        ratio = top / w
        return ratio.sum()
        """,
        "forward-nonfinite",
        6,
        "the loss is NaN, starting in {div}",
        [
            "{div} at f.py:6 got 0.0 and 0.0 at [1] and gave NaN in float32",
            "the NaN reached the loss",
        ],
        "denominator",
    ),
    "an overflow that turns into NaN": Scenario(
        [1.0, 100.0],
        """
        e = xp.exp(w)
        gap = e - e
        return gap.sum()
        """,
        "forward-nonfinite",
        5,
        "the loss is NaN, starting in exp",
        [
            "exp at f.py:5 got 100.0 at [1] and gave inf in float32",
            "{sub} at f.py:6 got inf and inf at [1] and gave NaN",
            "the NaN reached the loss",
        ],
        "exp",
    ),
    "a masked slope": Scenario(
        [4.0, 0.0],
        """
        r = xp.sqrt(w)
        kept = xp.where(w > 0, r, w)
        return kept.sum()
        """,
        "backward-nonfinite",
        5,
        "a gradient became NaN, starting in the derivative of sqrt",
        [
            "sqrt at f.py:5 got 0.0 at [1]; its gradient there is NaN, though the gradient that "
            "it was given is 0",
            "where at f.py:6 left that element out of the loss, but not out of the gradient: "
            "0 times inf or NaN is NaN",
            "the NaN reached the gradient of w",
        ],
        "mask the input too",
    ),
    "a masked NaN": Scenario(
        [4.0, -1.0],
        """
        r = xp.sqrt(w)
        kept = xp.where(w > 0, r, w)
        return kept.sum()
        """,
        "backward-nonfinite",
        5,
        "a gradient became NaN, starting in sqrt",
        [
            "sqrt at f.py:5 got -1.0 at [1] and gave NaN in float32",
            "the gradient of sqrt at f.py:5 at [1] is NaN, though the gradient that it was given "
            "is 0",
            "where at f.py:6 left that element out of the loss, but not out of the gradient: "
            "0 times inf or NaN is NaN",
            "the NaN reached the gradient of w",
        ],
        "mask the input too",
    ),
    "a sum that overflows at its smaller share": Scenario(
        [0.0, 0.0],
        """
        small = w * 1e38
        large = w * 3e38
        return small.sum() + large.sum()
        """,
        "backward-nonfinite",
        5,
        "a gradient became inf, when two finite gradients were added",
        [
            "{mul} at f.py:5 gave a finite gradient, whose sum with others at [0] overflowed "
            "(3e+38 + 1e+38)",
            "the inf reached the gradient of w",
        ],
        "grew on its way back",
    ),
    "a deliberate inf that an op turns into NaN": Scenario(
        [1.0, 0.0],
        """
        masked = xp.where(w > 0, w, float("-inf"))
        product = masked * w
        return product.sum()
        """,
        "forward-nonfinite",
        6,
        "the loss is NaN, starting in {mul}",
        [
            "-inf was written on purpose at f.py:5",
            "{mul} at f.py:6 got -inf and 0.0 at [1] and gave NaN",
            "the NaN reached the loss",
        ],
        "0 times inf is NaN",
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("framework", DRIVERS)
@pytest.mark.parametrize("name", SCENARIOS)
def test_the_same_fault_is_told_the_same_way(name, framework, tmp_path, monkeypatch):
    scenario, ops = SCENARIOS[name], OPS[framework]
    body = textwrap.indent(textwrap.dedent(scenario.body).lstrip("\n"), "    ")
    path = tmp_path / "f.py"
    path.write_text(f"{textwrap.dedent(DRIVERS[framework])}def f(w):\n{body}")
    monkeypatch.chdir(tmp_path)
    program = {}
    exec(compile(path.read_text(), str(path), "exec"), program)

    with pytest.raises(gradpdb.NonFiniteGradientError) as caught, gradpdb.record():
        program["gradient"](numpy.array(scenario.w, "float32"))

    diagnosis = gradpdb.diagnose(caught.value)
    assert (diagnosis.framework, diagnosis.kind) == (framework, scenario.kind)
    assert (diagnosis.culprit.line, diagnosis.culprit.function) == (scenario.line, "f")
    assert diagnosis.summary == scenario.summary.format(**ops) + " (backward call at f.py:3)"
    # Every index here is into an array of two, and says so.
    trail = [each + " (shape [2])" * (" at [" in each) for each in scenario.trail]
    assert [step.what for step in diagnosis.trail] == [each.format(**ops) for each in trail]
    assert scenario.hint in diagnosis.hint
