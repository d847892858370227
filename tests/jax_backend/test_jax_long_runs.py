"""Loops too long to interpret, tapes too large to hold, and second runs that cannot be made."""

import time

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_blames, diagnosis_of, failure_of

import gradpdb
from gradpdb.backends.jax import examine, interpreter, progress, rerun, storage, tape, with_numpy
from gradpdb.model import blamed_frame

FORWARD, BACKWARD = "forward-nonfinite", "backward-nonfinite"
N = 20_000
PROGRAMS = []


@pytest.fixture(autouse=True)
def no_tracer_leaks(monkeypatch):
    """That check is slow. A while is also compiled sooner than it would be for a user."""
    monkeypatch.setattr(interpreter, "LONG_LOOP_OPS", 1000)


def fails(kind, position, **variables):
    def register(program):
        PROGRAMS.append(pytest.param(program, kind, position, variables, id=program.__name__))

    return register


def train(bad):
    def loss(w, x):
        return jnp.sqrt(w * x)  # culprit

    def step(carry, x):
        w, key = carry
        key, used = jax.random.split(key)
        lax.cond(x > 1, lambda: jax.debug.print("never again"), lambda: None)
        value, gradient = jax.value_and_grad(loss)(w, x)
        return (w + 1e-3 * gradient, key), (value, used)

    lax.scan(step, (1.0, jax.random.key(0)), jnp.ones(N).at[bad].set(0).at[3].set(2))


@fails(BACKWARD, [7], x=0)
def early_in_training():
    train(7)


@fails(BACKWARD, [N - 1], x=0)
def in_the_last_step():
    train(N - 1)


@fails(BACKWARD, [12345], x=0, count=12345)
def in_the_gradient_of_a_scan():
    def f(w):
        def body(carry, x):
            total, count = carry
            return (0.9 * total + jnp.sqrt(w * x), count + 1), total  # culprit

        return lax.scan(body, (0.0, 0), jnp.ones(N).at[12345].set(0))[1].sum()

    jax.jit(jax.grad(f))(2.0)


@fails(FORWARD, [1, 5001], i=5001)
def in_a_batch_of_whiles():
    def f(limit, steps):
        def body(state):
            i, total = state
            return i + 1, total + jnp.log(limit - i)  # culprit

        return lax.while_loop(lambda state: state[0] < steps, body, (0, 0.0))

    jax.jit(jax.vmap(f))(jnp.array([10.5, 5000.5, 1e6]), jnp.array([5, 9000, N]))


@fails(FORWARD, [9001], i=9001)
def after_a_decoy_in_the_same_carry():
    def body(carry, i):
        decoy = jnp.log(3.5 - i)
        real = jnp.sqrt(9000.5 - i)  # culprit
        return carry + jnp.stack([decoy, real]), None

    jax.jit(lambda: lax.scan(body, jnp.zeros(2), jnp.arange(N))[0][1])()


@fails(FORWARD, [9001], i=9001)
def written_over_a_placeholder():
    def body(i, history):
        return history.at[N - 1 - i].set(jnp.sqrt(9000.5 - i))  # culprit

    jax.jit(lambda history: lax.fori_loop(0, 9500, body, history))(jnp.full(N, jnp.nan))


@fails(FORWARD, [7000], x=-1)
def among_missing_data():
    def body(count, x):
        return count + 1, jnp.log(x)  # culprit

    xs = np.ones(N, np.float32)
    xs[:50], xs[7000] = np.nan, -1
    jax.jit(lambda xs: lax.scan(body, 0, xs))(xs)


@fails(FORWARD, [4001], i=4001)
def spread_from_one_cell():
    def body(u, i):
        heat = jnp.log(4000.5 - i)  # culprit
        return (0.5 * jnp.roll(u, 1) + 0.5 * jnp.roll(u, -1) + 0 * u).at[25].add(heat), None

    jax.jit(lambda u: lax.scan(body, u, jnp.arange(5000))[0][:3])(jnp.ones(40))


@fails(FORWARD, [150, 4000], x=-1)
def nested_and_reversed():
    def inner(total, x):
        return total + jnp.log(x), None  # culprit

    xs = jnp.ones((200, 5000)).at[150, 4000].set(-1)
    jax.jit(lambda xs: lax.scan(lambda c, row: lax.scan(inner, c, row), 0.0, xs, reverse=True))(xs)


@pytest.mark.parametrize(("program", "kind", "position", "variables"), PROGRAMS)
def test_only_some_iterations_are_interpreted(
    program, kind, position, variables, monkeypatch, capfd
):
    monkeypatch.setattr(tape, "MOST_OPS", 3000)
    failure = failure_of(program)
    assert_blames(failure.diagnosis, kind)
    assert failure.diagnosis.culprit.position == position
    seen = blamed_frame(failure.culprit.stack).locals
    assert {name: seen[name] for name in variables} == variables
    jax.effects_barrier()
    assert capfd.readouterr().out.count("never again") <= 1


def test_nans_that_a_long_loop_only_passes_on_or_writes_are_no_failure():
    def body(history, x):
        padded = jnp.log(jnp.where(x > 5, x, jnp.nan))
        return history.at[0].set(x), (padded, jnp.where(x > 9, x, -jnp.inf))

    with gradpdb.record():
        history, _ = jax.jit(lambda *a: lax.scan(body, *a))(
            jnp.full(3, jnp.nan), jnp.arange(1.0 * N)
        )
    assert np.isnan(history[1:]).all()


def layers(ws, x):
    for depth, w in enumerate(ws):
        x = jnp.tanh(x @ w) + jnp.ones(x.shape, jnp.bfloat16)
        if depth == 1:
            x = jnp.sqrt(x.at[3, 5].set(x[3, 5] * 0))  # culprit
    return x.sum()


def fails_in_layers():
    jax.jit(jax.grad(layers))([jnp.eye(32)] * 6, jnp.ones((64, 32)))


def test_values_that_waited_in_a_file_give_the_same_diagnosis(monkeypatch):
    failures = []
    for most in (storage.MOST_HELD, 0):
        monkeypatch.setattr(storage, "MOST_HELD", most)
        failures.append(failure_of(fails_in_layers))
    held, written = failures
    assert_blames(written.diagnosis, BACKWARD, depth=1)
    assert held.diagnosis.trail == written.diagnosis.trail
    np.testing.assert_array_equal(*(each.culprit.stack[-1].locals["x"] for each in failures))


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({(tape, "MOST_OPS"): 5}, "more than 5 ops"),
        ({(storage, "MOST_HELD"): 0, (storage, "MOST_WRITTEN"): 0}, "GB of temporary files"),
    ],
)
def test_a_call_that_is_too_large_fails_with_no_culprit(limits, words, monkeypatch):
    for (module, name), limit in limits.items():
        monkeypatch.setattr(module, name, limit)
    diagnosis = diagnosis_of(fails_in_layers)
    assert diagnosis.culprit is None and words in diagnosis.summary


def test_a_fault_in_gradpdb_does_not_drop_the_nan(monkeypatch):
    monkeypatch.delenv("GRADPDB_STRICT")
    monkeypatch.setattr(examine, "judge", None)
    diagnosis = diagnosis_of(lambda: jax.jit(lambda x: jnp.log(x))(-1.0))
    assert diagnosis.culprit is None and "internal error" in diagnosis.summary


def test_a_call_that_cannot_be_repeated_fails_unless_its_nan_looks_meant(capfd):
    def sensed(x):
        return jax.experimental.io_callback(lambda: np.float32(1), x[0]) * x

    x, gaps = np.array([-1, 1], np.float32), np.array([np.nan, 1], np.float32)
    diagnosis = diagnosis_of(lambda: jax.jit(lambda x: jnp.log(sensed(x)))(x))
    assert diagnosis.culprit is None and "io_callback" in diagnosis.summary
    with gradpdb.record():
        jax.jit(lambda x: jnp.where(sensed(x) > 0, x, jnp.nan))(x)
        jax.jit(lambda x: x + sensed(jnp.ones(2)))(gaps)
    assert "maybe on purpose" in capfd.readouterr().err


def test_a_slow_second_run_says_that_it_is_under_way(monkeypatch, capfd):
    monkeypatch.setattr(progress, "FIRST_AFTER", 0)
    said = []

    def slow(x):
        deadline = time.monotonic() + 60
        while said and "under way" not in "".join(said) and time.monotonic() < deadline:
            said.append(capfd.readouterr().err)
        said.append("")
        return jnp.sqrt(x)

    diagnosis_of(lambda: jax.grad(slow)(0.0))
    assert "a second run of slow is under way" in "".join(said)


def test_numpy_gives_the_bits_that_jax_does():
    edges = np.array([0, -0.0, 1, -2.5, 3e38, 2e-38, 1e-20, np.inf, -np.inf, np.nan], np.float32)
    for values in (edges, np.array([0, -1, 7, 2**31 - 1, -(2**31)], np.int32)):
        pairs = [(np.array([a]), np.array([b])) for a in values for b in values]
        for name in ("add", "sub", "mul", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"):
            expected = getattr(lax, name)(*map(np.concatenate, zip(*pairs, strict=True)))
            for pair, wanted in zip(pairs, np.asarray(expected), strict=True):
                got = with_numpy.with_numpy(name, {}, pair)
                assert got is None or repr(got[0][0]) == repr(wanted), (name, pair)


def test_numpy_moves_elements_as_jax_does():
    def moves(x):
        flags, padded = x > 2, lax.pad(x, np.float32(7), [(1, 0, 0), (0, 2, 0)])
        parts = *jnp.unstack(x, axis=1), *jnp.split(x, [1, 1], axis=1), jnp.stack([x, -x], axis=1)
        return padded, *parts, flags.any(0), flags.all(1), jnp.copy(x)

    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    run = rerun.rerun(lambda: jax.jit(moves)(x), "cached")
    for got, wanted in zip(run.output, jax.jit(moves)(x), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_an_op_that_is_compiled_in_haste_gives_the_same_bits():
    def ops(x, matrix):
        a, b = jnp.meshgrid(x, x)
        pairs = [op(a, b) for op in (lax.div, lax.rem, lax.max, lax.min, lax.nextafter)]
        converted = [x.astype(dtype).astype(x.dtype) for dtype in (jnp.bfloat16, jnp.int32)]
        single = [op(x) for op in (lax.sqrt, lax.sign, lax.abs, lax.sort)]
        return *pairs, *converted, *single, jnp.linalg.solve(matrix, matrix[0] + 1)

    x = np.array([0, -0.0, 1 / 3, -2.5, 3e38, 2e-38, 1e-40, np.inf, -np.inf, np.nan], np.float32)
    matrix = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    run = rerun.rerun(lambda: jax.jit(ops)(x, matrix), "cached")
    for got, wanted in zip(run.output, ops(jnp.asarray(x), matrix), strict=True):
        assert repr(got.tolist()) == repr(wanted.tolist())
