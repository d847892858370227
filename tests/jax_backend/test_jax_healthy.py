"""Healthy programs, most of them with NaN or inf somewhere: silent, and the same bits as plain."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gradpdb
from gradpdb.backends.jax import examine

PROGRAMS = []
X = np.array([1.0, 4.0, 0.0, 9.0], np.float32)
GAPS = np.where(X > 0, X, np.nan)


def healthy(program):
    PROGRAMS.append(program)
    return program


@healthy
def masked_in_eager_code():
    return jnp.nan_to_num(jnp.log(X - 2)), jax.vmap(jnp.log)(X - 2)


@healthy
def masked_in_a_gradient():
    return jax.value_and_grad(lambda w: jnp.sum(w * jnp.where(X > 0, jnp.sin(X) / X, 1)))(2.0)


@healthy
def nan_written_on_purpose():
    pad = jax.jit(lambda x: 2 * jnp.pad(jnp.where(x > 0, x, jnp.nan), 1, constant_values=jnp.nan))
    return pad(X), jax.jit(lambda: jnp.full(3, jnp.nan).at[0].set(1))()


@healthy
def nan_asked_for_as_a_fill_value():
    return jax.jit(lambda x, i: x.at[i].get(mode="fill", fill_value=jnp.nan))(X, np.array([1, 7]))


@healthy
def nan_passed_through():
    @jax.jit
    def f(x):
        matrix = jnp.linalg.cholesky(jnp.diag(x) + 3)
        running = lax.scan(lambda c, each: (c + each, c), 0.0, x)
        return jnp.log(x) / X, x @ x, jnp.sort(x), jnp.median(x), matrix, running

    return f(GAPS), jax.pmap(jnp.exp)(GAPS), jax.vmap(jax.jit(lambda x: x + 1))(GAPS)


@healthy
def mean_of_a_row_of_gaps():
    return jax.jit(lambda x: (jnp.nanmean(x, 1), jnp.nanmax(x, 1)))(GAPS[:, None])


@healthy
def inf_out_of_jit():
    return jax.jit(lambda x: (jnp.log(x), 1 / x))(X)


@healthy
def nan_and_inf_in_auxiliary_data():
    return jax.value_and_grad(lambda x: (x.sum(), jnp.log(x - 1)), has_aux=True)(X)


@healthy
def inf_beside_a_jitted_gradient():
    @jax.jit
    def step(w, best):
        (loss, logp), g = jax.value_and_grad(lambda w: (w @ w, jnp.log(w)), has_aux=True)(w)
        return w - 0.1 * g, logp, best, loss

    return step(X, jnp.inf)


@healthy
def log_density_outside_its_support():
    density = jax.value_and_grad(lambda x: jnp.where(x > 0, -x, -jnp.inf) - x**2)
    return density(-1.0), jax.jit(density)(-1.0)


@healthy
def attention_mask():
    def loss(scores):
        return jax.nn.softmax(jnp.where(np.tri(4), scores, -jnp.inf))[:, 0].sum()

    return jax.jit(jax.grad(loss))(np.outer(X, X))


@healthy
def inner_gradient_that_is_masked():
    def outer(w):
        return jnp.sum(w * jnp.nan_to_num(jax.grad(lambda x: jnp.sqrt(x).sum())(X), posinf=0))

    return jax.grad(outer)(1.0)


@healthy
def optimizer_that_skips_bad_steps():
    optimizer = optax.apply_if_finite(optax.adam(0.1), 5)

    @jax.jit
    def step(w, state):
        updates, state = optimizer.update(jax.grad(lambda w: jnp.sqrt(w).sum())(w), state)
        return w + updates, state

    return step(X, optimizer.init(X))


@healthy
def forward_half_of_vjp():
    return jax.vjp(jnp.log, X - 2)[0]


@healthy
def history_buffer_of_nans():
    @jax.jit
    def step(w, history, i):
        loss, g = jax.value_and_grad(lambda w: w @ w)(w)
        return w - 0.1 * g, history.at[i].set(loss)

    state = X, jnp.full(4, jnp.nan)
    for i in range(3):
        state = step(*state, i)
    return state


@healthy
def prints_and_global_generators():
    def f(x):
        print("traced", random.random(), np.random.rand())
        jax.debug.print("running {}", x)
        return jnp.where(x > 0, x, -jnp.inf)

    random.seed(0)
    np.random.seed(0)
    results = jax.value_and_grad(f)(-1.0), jax.jit(lambda x: f(x) * jnp.nan)(1.0)
    jax.effects_barrier()
    return results, random.random(), np.random.rand()


@healthy
def huge_but_finite():
    return jax.jit(lambda x: x * 1e37)(X), jax.grad(lambda x: (x * 1e37).sum())(X)


@healthy
def results_that_are_not_floats():
    gradient = jax.grad(lambda n, x: (n * x).sum(), (0, 1), allow_int=True)(2, X)
    return jax.jit(lambda k: (jax.random.bits(k), None, {}))(jax.random.key(0)), gradient[1]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_is_silent_and_unchanged(program, capfd):
    expected = program()
    printed = capfd.readouterr()
    with gradpdb.record():
        results = program()
    assert capfd.readouterr() == printed
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert np.asarray(got).tobytes() == np.asarray(wanted).tobytes()


def test_a_habit_of_nans_is_not_run_again_at_every_call(monkeypatch):
    runs = []
    rerun = examine.rerun
    monkeypatch.setattr(examine, "rerun", lambda *args: runs.append(args) or rerun(*args))
    monkeypatch.setattr(examine, "PATIENCE", 1)
    pad = jax.jit(lambda x: (jnp.where(x > 0, x, jnp.nan), jnp.log(x + 1)))
    with gradpdb.record():
        for _ in range(20):
            pad(X)
        assert len(runs) == 5  # the first call, then after 2, 4, 8 and 16 more
        with pytest.raises(gradpdb.NonFiniteGradientError, match="log"):
            pad(X - 2)
