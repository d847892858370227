"""Numbers and arrays are written so that the digit, or the fact, that matters survives."""

import math

import numpy as np
import pytest
from support import failure_of

from gradpdb.explain.words import number, numbers
from gradpdb.prompt.values import table
from gradpdb.report import text
from gradpdb.report.picture.values import Reader


def single(value):
    return float(np.float32(value))


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (single(1.0000001), "1.0000001"),
        (single(-0.99999994), "-0.9999999"),
        (1 + 2**-52, "1.0000000000000002"),
        (single(0.1), "0.1"),
        (math.pi, "3.1416"),
        (1.0, "1.0"),
        (123456.0, "123456.0"),
        (123456.7, "123456.7"),
        (single(1e15), "1e+15"),
        (single(1e-30), "1e-30"),
        (5e-324, "5e-324"),
        (-math.inf, "-inf"),
        (2**63 - 1, "9223372036854775807"),
        (10**400, "1" + "0" * 400),
        (complex(single(1.0000001), -2), "1.0000001-2j"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_number_looks_whole_only_if_it_is(value, written):
    assert number(value) == written


def test_operands_that_differ_look_different():
    assert numbers([0.1234561, 0.1234562]) == "0.1234561 and 0.1234562"
    assert numbers([0.1234561, 0.1234561, math.nan, None]) == "0.12346 and 0.12346 and NaN and ?"


@pytest.mark.parametrize(
    ("array", "ends"),
    [
        (np.float32([0] * 9 + [1.0000001]), ("0", "1.0000001")),
        (np.int64([1234567] * 9 + [2**53 + 1]), ("1234567", "9007199254740993")),
    ],
)
def test_the_prompt_and_the_page_give_the_same_range(array, ends):
    assert table({"x": array})[0].endswith(f"range [{', '.join(ends)}]")
    assert Reader().describe(array)["facts"] == " to ".join(ends)
    assert Reader().describe(array[-2:])["facts"] == ", ".join(ends)


def test_the_operand_of_acos_and_tensors_that_no_snapshot_keeps():
    torch = pytest.importorskip("torch")

    def angles(x):
        links, plan = torch.eye(3).to_sparse(), torch.empty(4, 5, device="meta")
        return torch.acos(torch.sparse.mm(links, x) * (plan.ndim - 1))

    x = torch.full((3, 1), 1.0000001, requires_grad=True)
    shown = text.render(failure_of(lambda: angles(x).sum().backward()))
    assert "got 1.0000001 at [0, 0] and gave NaN" in shown
    assert "links: <sparse float32[3, 3], not kept>" in shown
    assert "plan: <meta float32[4, 5], not kept>" in shown
    assert "freed" not in shown
    assert Reader().describe(torch.tensor([[0, math.nan], [2, 0]]).to_sparse()) == {
        "text": "sparse float32[2, 2]",
        "facts": "stored elements: NaN, 2",
        "bad": "1 NaN of 2",
    }


@pytest.mark.parametrize("deferred", ["0", "1"])
@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1e-30), ("float64", 1e-200)])
def test_a_faint_gradient_does_not_have_size_zero(dtype, factor, deferred, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("GRADPDB_DEFER", deferred)
    x = torch.zeros(1, dtype=getattr(torch, dtype), requires_grad=True)
    failure = failure_of(lambda: (x.sqrt().exp() * factor).sum().backward())
    (user,) = failure.graph.outputs(failure.node)
    assert failure.graph.gradient_size(user) == pytest.approx(factor, rel=1e-6, abs=0)


def test_nor_does_one_in_jax():
    jax = pytest.importorskip("jax")
    with jax.enable_x64():
        failure = failure_of(lambda: jax.grad(lambda x: jax.numpy.sqrt(x) * 1e-200)(0.0))
        (user,) = failure.graph.outputs(failure.node)
        assert failure.graph.gradient_size(user) == pytest.approx(1e-200, rel=1e-6, abs=0)
