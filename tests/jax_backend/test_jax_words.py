"""Which derivative failed, which index was out of range, and what a result is called."""

import jax
import jax.numpy as jnp
import pytest
from support import assert_blames, diagnosis_of, failure_of, line_at

import gradpdb
from gradpdb import prompt

BACKWARD = "backward-nonfinite"


@pytest.fixture(autouse=True)
def no_tracer_leaks():
    """The check is slow, and `test_jax_blame.py` makes it for the same machinery."""


def power(exponent):
    return lambda x: x**exponent  # culprit


def summed_in_a_scan(f):
    return lambda x: jax.lax.scan(lambda total, _: (total + f(x), None), 0.0, length=2)[0]


@pytest.mark.parametrize(
    ("derivative", "exponent", "order"),
    [
        (lambda f: jax.grad(f), 0.5, 1),
        (lambda f: jax.hessian(f), 1.5, 2),
        (lambda f: jax.jacfwd(jax.jacfwd(f)), 1.5, 2),
        (lambda f: jax.jit(jax.jacrev(jax.jacfwd(jax.jit(f)))), 1.5, 2),
        (lambda f: jax.grad(jax.grad(summed_in_a_scan(jax.checkpoint(f)))), 1.5, 2),
        (lambda f: jax.jit(jax.grad(jax.grad(jax.grad(f)))), 2.5, 3),
        (lambda f: jax.jit(jax.grad(jax.grad(jax.grad(jax.checkpoint(f))))), 2.5, 3),
        (lambda f: jax.grad(jax.grad(jax.grad(jax.checkpoint(f)))), 1.5, 2),
    ],
)
def test_the_order_is_that_of_the_first_derivative_to_fail(derivative, exponent, order):
    diagnosis = diagnosis_of(lambda: derivative(power(exponent))(0.0))
    assert_blames(diagnosis, BACKWARD)
    assert diagnosis.order == len(diagnosis.levels) == order
    slope = ["gradient", "2nd derivative", "3rd derivative"][order - 1]
    assert slope in diagnosis.trail[-2].what


@pytest.mark.parametrize(
    ("wrap", "scale", "calls", "order"),
    [
        (jax.jit, 1e13, 3, 3),
        (lambda f: f, 1e13, 4, 3),
        (jax.checkpoint, 1e20, 2, 2),
        (jax.checkpoint, 1e20, 3, 2),
        (jax.checkpoint, 1e13, 3, 3),
    ],
)
def test_the_order_when_an_op_of_a_lower_derivative_runs_again(wrap, scale, calls, order):
    def derive():
        f = wrap(lambda x: jnp.exp(x * scale))  # culprit
        for _ in range(calls):
            f = jax.grad(f)
        return f(0.0)

    diagnosis = diagnosis_of(derive)
    assert_blames(diagnosis, BACKWARD)
    assert diagnosis.order == order


def test_an_index_out_of_range_has_its_batch_element():
    def embed(token):
        return jnp.take(jnp.ones((5, 2)), token, axis=0) + 1  # culprit

    diagnosis = diagnosis_of(lambda: jax.jit(jax.vmap(embed))(jnp.array([0, 4, 5])))
    assert_blames(diagnosis, "forward-nonfinite")
    assert diagnosis.culprit.position == [2]


def test_a_scan_under_checkpoint_is_told_of_as_any_other():
    def body(total, x):
        return total + jnp.log(x), None  # culprit

    summed = jax.checkpoint(lambda xs: jax.lax.scan(body, 0.0, xs)[0])
    diagnosis = diagnosis_of(lambda: jax.jit(jax.value_and_grad(summed))(jnp.array([1.0, -1])))
    assert_blames(diagnosis, "forward-nonfinite")
    assert diagnosis.trail[0].what.endswith("began with total = 0.0, x = -1.0")


def test_a_forward_value_has_no_order():
    assert diagnosis_of(lambda: jax.value_and_grad(jnp.log)(-1.0)).order is None


def test_levels_lead_from_the_forward_line_to_the_grad_call(capsys):
    def force(x):
        scale = 7
        return scale * jax.grad(power(1.5))(x)  # the first grad

    failure = failure_of(lambda: jax.jit(jax.grad(force))(0.0))
    failed, forward = failure.diagnosis.levels
    assert (failed.node, forward.node) == ("derivative of pow", "pow")
    assert "# the first grad" in line_at(failed) and "# culprit" in line_at(forward)
    commands = ["levels", "child", "p scale * 6", "parent", "p exponent * 6", "grads"]
    prompt.open_failure(failure, commands=commands, interactive=False, debugger="pdb")
    shown = capsys.readouterr().out
    assert "made by the backward of pow (the node that failed)" in shown
    assert "\n42\n" in shown and "\n9.0\n" in shown and "***" not in shown


@pytest.mark.parametrize("index", [4, -5, 100])
@pytest.mark.parametrize(
    "pick",
    [
        lambda table, ids: jnp.take(table, ids, axis=1),
        lambda table, ids: jnp.take_along_axis(table, ids[:, None], axis=1),
    ],
)
def test_an_index_out_of_range_is_named_with_the_size(pick, index):
    table, ids = jnp.ones((3, 4)), jnp.array([0, index, -4])
    words = f"index {index} is out of range for size 4"
    assert words in diagnosis_of(lambda: jax.jit(pick)(table, ids)).summary
    with gradpdb.record():
        assert words in gradpdb.why(pick(table, ids)).summary


def test_a_result_is_named_by_its_path():
    def step(x):
        return x, {"emb": {"embedding": [x, jnp.log(x)]}}

    diagnosis = diagnosis_of(lambda: jax.jit(step)(-1.0))
    assert diagnosis.trail[-1].what == "the NaN reached emb.embedding[1] in step(...)[1]"
