"""A step that `optax.apply_if_finite` skips is healthy, and one that it does not skip is not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_blames, diagnosis_of

import gradpdb
from gradpdb.backends.jax import blame, postponed

FORWARD, BACKWARD = "forward-nonfinite", "backward-nonfinite"
GOOD, FLAT, NEGATIVE = np.float32([[1, 1], [0, 1], [-1, 1]])
GUARD = optax.chain(optax.clip(9), optax.apply_if_finite(optax.sgd(0.1), 2))


@pytest.fixture(autouse=True)
def no_tracer_leaks():
    """That check is slow."""


def cost(w, x):
    return jnp.sqrt(w * x).sum()  # culprit


def update(w, state, gradient):
    updates, state = GUARD.update(gradient, state)
    return w + updates, state, optax.tree.norm(gradient)


def step_of(derive, apply):
    def step(w, state, x):
        loss, gradient = derive(w, x)
        return *apply(w, state, gradient), loss

    return step


STEPS = {
    "one jit": lambda: jax.jit(step_of(jax.value_and_grad(cost), update)),
    "eager": lambda: step_of(jax.value_and_grad(cost), update),
    "jitted gradient": lambda: step_of(jax.jit(jax.value_and_grad(cost)), update),
    "jitted update": lambda: step_of(jax.value_and_grad(cost), jax.jit(update)),
}


@pytest.mark.parametrize("make", STEPS.values(), ids=STEPS)
def test_skipped_steps_may_be_logged_until_the_guard_gives_up(make, capsys):
    done = []

    def train(*batches):
        step, w = make(), jnp.ones(2)
        state = GUARD.init(w)
        for x in batches:
            w, state, norm, loss = step(w, state, x)
            done.append(x)
        return w, norm, loss

    with gradpdb.record():
        w, norm, loss = train(FLAT, GOOD, FLAT, NEGATIVE)
    assert np.isfinite(w).all() and np.isnan(norm) and np.isnan(loss)
    assert_blames(diagnosis_of(lambda: train(FLAT, FLAT, FLAT, GOOD)), BACKWARD)
    assert_blames(diagnosis_of(lambda: train(FLAT, FLAT, NEGATIVE, GOOD)), FORWARD)
    assert len(done) == 4 + 2 + 2
    assert capsys.readouterr().err == ""


def test_each_member_of_an_ensemble_has_its_own_guard():
    w, step = jnp.ones((2, 2)), jax.jit(jax.vmap(step_of(jax.value_and_grad(cost), update)))
    with gradpdb.record():
        w, _, norms, _ = step(w, jax.vmap(GUARD.init)(w), np.stack([GOOD, NEGATIVE]))
    assert np.isfinite(w).all() and np.isnan(norms).tolist() == [False, True]


def test_accumulated_gradients_are_skipped_together():
    w = jnp.ones(2)
    state = GUARD.init(w)
    with gradpdb.record():
        total = sum(jax.grad(cost)(w, x) for x in (FLAT, GOOD, NEGATIVE))
        assert np.isfinite(update(w, state, total)[0]).all()


def test_a_gradient_that_no_guard_takes_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(postponed, "MOST_CALLS", 3)
    w, done = jnp.ones(2), []
    state = GUARD.init(w)

    def passed_over(calls):
        jax.grad(cost)(w, FLAT)
        update(w, state, jax.grad(cost)(w, NEGATIVE))
        for _ in range(calls):
            done.append(jax.grad(cost)(w, GOOD))

    def unguarded():
        jax.grad(cost)(w - jax.grad(cost)(w, FLAT), GOOD)
        done.append(None)

    for program in (lambda: passed_over(0), lambda: passed_over(9), unguarded):
        assert_blames(diagnosis_of(program), BACKWARD)
    assert len(done) == 2 and capsys.readouterr().err == ""
    with pytest.raises(KeyError), gradpdb.record():
        jax.grad(cost)(w, FLAT)
        raise KeyError
    assert "cost gave a NaN or inf at " in capsys.readouterr().err


def test_a_guard_excuses_only_figures_of_the_step_that_it_skips():
    def step(w, state, x, extra):
        return *update(w, state, jax.grad(cost)(w, x)), extra(w, x)

    def statistics(w, x):
        return 0.9 * w + 0.1 * jnp.log(x)  # culprit

    def penalty(w, x):
        return jnp.log(-x).sum()  # culprit

    def cleaned(w, x):
        loss, gradient = jax.value_and_grad(cost)(w, x)
        return w - jnp.nan_to_num(gradient), loss

    w, step = jnp.ones(2), jax.jit(step, static_argnums=3)
    assert_blames(diagnosis_of(lambda: step(w, GUARD.init(w), NEGATIVE, statistics)), FORWARD)
    assert_blames(diagnosis_of(lambda: step(w, GUARD.init(w), GOOD, penalty)), FORWARD)
    assert_blames(diagnosis_of(lambda: jax.jit(cleaned)(w, NEGATIVE)), FORWARD)


def test_a_guarded_step_may_log_its_gradient_until_the_guard_gives_up():
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 1)

    def loss(params):
        return jnp.sqrt(params["a"] * jnp.arange(2.0)).sum() + params["b"]  # culprit

    @jax.jit
    def step(params, state):
        gradient = jax.grad(loss)(params)
        updates, state = optimizer.update(gradient, state)
        logs = optax.tree.norm(gradient), jax.tree.map(jnp.linalg.norm, gradient)
        return optax.apply_updates(params, updates), state, logs

    params = {"a": jnp.array(1.0), "b": jnp.array(1.0)}
    with gradpdb.record():
        params, state, logs = step(params, optimizer.init(params))
    assert np.isnan(logs[0])
    assert_blames(diagnosis_of(lambda: step(params, state)), BACKWARD)
    unguarded = jax.jit(lambda params: optax.tree.norm(jax.grad(loss)(params)))
    assert_blames(diagnosis_of(lambda: unguarded(params)), BACKWARD)


def cost_of_row(w, row):
    offset = jnp.log(row[1])  # culprit
    return jnp.sqrt(w * row[0]).sum() + offset


def scanned(summary):
    def body(carry, row):
        w, state, total = carry
        loss, gradient = jax.value_and_grad(cost_of_row)(w, row)
        return (*update(w, state, gradient / 100)[:2], total + loss), loss

    def epoch(w, rows):
        (w, _, total), losses = jax.lax.scan(body, (w, GUARD.init(w), 0.0), rows)
        return w, summary(total, losses)

    return jax.jit(epoch)


SUMMARIES = {
    "each": lambda total, losses: losses,
    "mean": lambda total, losses: losses.mean(),
    "carried": lambda total, losses: total,
}


@pytest.mark.parametrize("steps", [6, 400], ids=["interpreted", "compiled"])
@pytest.mark.parametrize("summary", SUMMARIES.values(), ids=SUMMARIES)
def test_a_skipped_step_does_not_excuse_another_of_its_epoch(summary, steps, capsys):
    epoch, w, rows = scanned(summary), jnp.ones(2), np.ones((steps, 2), np.float32)
    rows[[1, 3], 0] = -1
    with gradpdb.record():
        assert np.isnan(epoch(w, rows)[1]).any()
    assert capsys.readouterr().err == ""
    rows[-2, 1] = -1
    diagnosis = diagnosis_of(lambda: epoch(w, rows))
    assert_blames(diagnosis, FORWARD)
    assert diagnosis.culprit.position == [steps - 2]


def test_an_epoch_with_too_many_skipped_steps_to_examine_gets_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(blame, "MOST_OPS_FOR_LOGS", 100)
    rows = np.ones((400, 2), np.float32)
    rows[::3, 0] = -1
    with gradpdb.record():
        scanned(SUMMARIES["each"])(jnp.ones(2), rows)
    assert "the rest were not examined" in capsys.readouterr().err


def test_nor_does_it_excuse_another_member_or_a_later_step_of_the_same_call():
    step = step_of(jax.value_and_grad(cost_of_row), update)

    @jax.jit
    def ensemble(ws, rows):
        return jax.vmap(step)(ws, jax.vmap(GUARD.init)(ws), rows)[-1]

    @jax.jit
    def unrolled(ws, rows):
        return sum(step(ws[0], GUARD.init(ws[0]), row)[-1] for row in rows)

    for call in (ensemble, unrolled):
        with gradpdb.record():
            call(jnp.ones((2, 2)), np.stack([NEGATIVE, GOOD]))
        rows = np.stack([NEGATIVE, NEGATIVE[::-1]])
        assert_blames(diagnosis_of(lambda: call(jnp.ones((2, 2)), rows)), FORWARD)  # noqa: B023
