"""Flax, Optax and the examples, through the runner, the prompt and a dump."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from support import EXAMPLES, assert_blames, diagnosis_of, failure_of, python, report_of

X = np.array([[1.0, 2], [0, 0], [3, 1]], np.float32)


def test_the_scan_example_at_the_prompt_and_from_a_dump(tmp_path):
    dump, page = tmp_path / "failure.dump", tmp_path / "graph.html"
    commands = ["-c", "p velocity.tolist()", "-c", "up", "-c", "p pushes.shape", "-c", "saved"]
    options = ["--dump", dump, *commands, "-c", f"graph {page}"]
    run, report = report_of(EXAMPLES / "jax_scan.py", tmp_path, *options)
    assert run.returncode == 1, run.stderr
    culprit = report["culprit"]
    assert (report["framework"], report["kind"]) == ("jax", "backward-nonfinite")
    assert (culprit["function"], culprit["op"], culprit["position"]) == ("advance", "sqrt", [2, 6])
    assert report["order"] == 1
    assert "began with velocity = [1.0, 0.0], push = [-1.0, 0.0]" in run.stderr
    assert "[0.0, 0.0]" in run.stdout and "(10, 2)" in run.stdout and "residual0" in run.stdout
    assert "sqrt" in page.read_text()
    reopened = python("-m", "gradpdb", "--open", dump, *commands)
    assert "[0.0, 0.0]" in reopened.stdout and "(10, 2)" in reopened.stdout


def test_the_flax_example_with_a_donated_state():
    failure = failure_of(lambda: runpy.run_path(str(EXAMPLES / "jax_flax.py")))
    culprit = failure.diagnosis.culprit
    assert (failure.diagnosis.kind, culprit.op) == ("backward-nonfinite", "norm")
    assert culprit.file.endswith("jax_flax.py") and culprit.function == "__call__"
    hidden = failure.culprit.stack[-1].locals["hidden"]
    assert hidden.shape == (8, 16) and not hidden[5].any() and hidden[4].all()
    assert failure.call[-1].locals["step"] == 3


def test_a_lifted_scan():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            hidden = nn.Dense(2, use_bias=False)(x)
            direction = hidden / jnp.linalg.norm(hidden)  # culprit
            return carry + direction, None

    model = nn.scan(Cell, variable_broadcast="params", split_rngs={"params": False})()
    params = model.init(jax.random.key(0), jnp.zeros(2), X)
    loss = jax.jit(jax.value_and_grad(lambda p: model.apply(p, jnp.zeros(2), X)[0].sum()))
    diagnosis = diagnosis_of(lambda: loss(params))
    assert_blames(diagnosis, "forward-nonfinite")
    assert diagnosis.culprit.position == [1]


def test_a_line_in_a_library_comes_with_the_nearest_line_of_the_users():
    optimizer = optax.adam(0.1, eps=0.0)

    @jax.jit
    def step(w, state):
        return optimizer.update(jax.grad(lambda w: (w * X[1]).sum())(w), state)

    diagnosis = diagnosis_of(lambda: step(X[0], optimizer.init(X[0])))
    assert "optax" in diagnosis.culprit.file and diagnosis.culprit.op == "div"
    assert "the nearest line of your own code is" in diagnosis.summary
