"""Programs with a planted fault. The line marked `# culprit` is the one to name."""

from functools import partial
from unittest.mock import ANY

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from support import failure_of, line_at

from gradpdb.backends.jax import private
from gradpdb.model import blamed_frame

FORWARD, BACKWARD = "forward-nonfinite", "backward-nonfinite"
PROGRAMS = []
X = np.array([1.0, 4.0, 0.0, 9.0], np.float32)


def fails(kind, position=None, **variables):
    def register(program):
        PROGRAMS.append(pytest.param(program, kind, position, variables, id=program.__name__))

    return register


def line_mesh():
    return Mesh(np.array(jax.devices()), ("i",))


def negative_log():
    @jax.jit
    def f(x):
        y = -jnp.square(x)
        return jnp.log(y)  # culprit

    return f, jax.jit(lambda x: f(x - 2))


def pull(function, x):
    y, pullback = jax.vjp(function, x)
    return pullback(jnp.ones_like(y))


@fails(FORWARD, y=[-4, 0])
def jitted():
    negative_log()[0](jnp.array([2.0, 0.0]))


@fails(FORWARD, x=[0, -2])
def nested_jit():
    negative_log()[1](jnp.array([2.0, 0.0]))


@fails(FORWARD, y=[-4, 0])
def pullback_of_jit():
    pull(negative_log()[0], jnp.array([2.0, 0.0]))


@fails(FORWARD, x=[0, -2])
def pullback_of_nested_jit():
    pull(negative_log()[1], jnp.array([2.0, 0.0]))


@fails(FORWARD, x=[0])
def jvp_at_zero():
    jax.jvp(negative_log()[0], (jnp.zeros(1),), (jnp.ones(1),))


@fails(FORWARD, [0], x=0)
def pullback_of_pmap():
    pull(jax.pmap(negative_log()[0]), jnp.zeros(4))


@fails(FORWARD, [0], x=[0])
def pullback_of_shard_map():
    f = jax.shard_map(negative_log()[0], mesh=line_mesh(), in_specs=P("i"), out_specs=P("i"))
    pull(f, jnp.zeros(4))


@fails(BACKWARD, x=X)
def inf_gradient_under_jit():
    def f(x):
        return jnp.sqrt(x).sum()  # culprit

    jax.jit(lambda x: x - 0.1 * jax.grad(f)(x))(X)


@fails(BACKWARD, x=X)
def eager_branching_on_values():
    def f(x):
        if x.sum() > 0:
            return jnp.sqrt(x).sum()  # culprit
        return x.sum()

    jax.grad(f)(X)


@fails(BACKWARD)
def unselected_branch():
    def f(x):
        root = jnp.sqrt(x - 2)  # culprit
        scaled = root * x
        return jnp.where(x > 2, scaled, 0).sum()

    jax.value_and_grad(f)(X)


@fails(BACKWARD)
def masked_decoys():
    def f(x):
        sliced = jnp.log(x - 2)[1::2]
        hidden = jnp.where(X > 2, jnp.log(X - 2), 0)
        length = jnp.linalg.norm(x[2:3])  # culprit
        return sliced.sum() + (hidden * x).sum() + length

    jax.jit(jax.grad(f))(X)


@fails(FORWARD)
def masked_decoy_in_the_same_array():
    @jax.jit
    def f(x):
        decoy = jnp.log(x - 2)
        real = jnp.arcsin(x / 5)  # culprit
        return jnp.stack([decoy, real]).T[3] @ jnp.ones(2)

    f(X)


@fails(FORWARD)
def one_made_nan_among_many_passed_in():
    @jax.jit
    def f(x):
        return 2 * jnp.sqrt(x)  # culprit

    f(np.where(np.arange(999) == 700, -1, np.nan))


@fails(BACKWARD, layer=2)
def python_loop_over_a_jitted_function():
    root = jax.jit(jnp.sqrt)

    def f(x):
        total = 0
        for layer in range(4):
            total += root(x * (layer - 2) ** 2)  # culprit
        return total

    jax.jit(jax.grad(f))(1.0)


@fails(FORWARD, [2], carry=5, x=0)
def scan_forward():
    def body(carry, x):
        return carry + x, jnp.log(x - 0.5)  # culprit

    jax.jit(lambda xs: lax.scan(body, 0.0, xs))(X)


@fails(BACKWARD, [2], carry=12)
def reversed_scan():
    def body(carry, x):
        return carry + x + jnp.sqrt(x), None  # culprit

    jax.grad(lambda xs: lax.scan(body, 0.0, xs, reverse=True, unroll=2)[0])(X)


@fails(BACKWARD, [1, 2], x=0)
def nested_scans():
    def inner(carry, x):
        return carry + x**0.5, None  # culprit

    def f(rows):
        return lax.scan(lambda c, row: lax.scan(inner, c, row), 0.0, rows)[0]

    jax.jit(jax.value_and_grad(f))(np.stack([X + 1, X, X + 2]))


@fails(FORWARD, [3], i=3)
def fori_loop_overflow():
    def body(i, x):
        return jnp.exp(x)  # culprit

    def f(x):
        y = lax.fori_loop(0, 6, body, x)
        return y / y

    jax.value_and_grad(f)(1.0)


@fails(FORWARD, [3], x=-0.5)
def while_loop():
    def body(state):
        x, total = state
        return x - 1, total + jnp.log(x)  # culprit

    jax.jit(lambda x: lax.while_loop(lambda s: s[0] > -3, body, (x, 0.0)))(2.5)


@fails(FORWARD, [2, 1], x=-1)
def vmap_of_while_loop():
    def body(state):
        n, x, total = state
        return n + 1, x - 1, total + jnp.sqrt(x)  # culprit

    def f(x, steps):
        return lax.while_loop(lambda s: s[0] < steps, body, (0, x, 0.0))[2]

    jax.jit(jax.vmap(f))(X, np.array([1, 4, 2, 6]))


@fails(BACKWARD, [2], x=0)
def per_example_gradients():
    def f(w, x):
        return jnp.sqrt(w * x)  # culprit

    jax.vmap(jax.grad(f), (None, 0))(1.0, X)


@fails(BACKWARD, [1, 2], a=[4, 4], b=[4, 4])
def nested_vmaps_over_other_axes():
    def distance(a, b):
        return jnp.linalg.norm(a - b)  # culprit

    pairs = jax.vmap(jax.vmap(distance, (None, 1)), (0, None))
    points = np.array([[7.0, 7], [4, 4], [8, 8]])
    jax.grad(lambda a: pairs(a, np.array([[1.0, 2, 4, 5]] * 2)).sum())(points)


@fails(BACKWARD, [1, 2], x=0)
def vmap_of_scan():
    def body(carry, x):
        return carry + jnp.sqrt(x), None  # culprit

    f = jax.vmap(lambda row: lax.scan(body, 0.0, row)[0])
    jax.grad(lambda rows: f(rows).sum())(np.stack([X + 1, X, X + 2]))


@fails(BACKWARD, [1, 2], x=0)
def scan_of_vmap():
    def root(x):
        return jnp.sqrt(x)  # culprit

    def f(rows):
        return lax.scan(lambda c, row: (c + jax.vmap(root)(row).sum(), None), 0.0, rows)[0]

    jax.jit(jax.grad(f))(np.stack([X + 1, X, X + 2]))


@fails(BACKWARD, x=0)
def cond():
    def root(x):
        return jnp.sqrt(x)  # culprit

    jax.jit(jax.grad(lambda x: lax.cond(x >= 0, root, jnp.log, x)))(0.0)


@fails(BACKWARD, [2], x=0)
def vmap_of_cond():
    def root(x):
        return jnp.sqrt(x)  # culprit

    def f(x):
        return lax.cond(x < 2, root, lambda x: jnp.log(x - 2), x)

    jax.grad(lambda x: jax.vmap(f)(x).sum())(X)


@fails(BACKWARD, x=0)
def checkpoint_used_twice():
    @jax.checkpoint
    def block(x):
        return jnp.sqrt(x)  # culprit

    jax.jit(jax.grad(lambda x: block(x) + block(x - 1) + block(x + 1)))(1.0)


@fails(BACKWARD, [2], x=0)
def checkpoint_in_scan():
    @partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
    def body(carry, x):
        return carry + jnp.sqrt(x), None  # culprit

    jax.grad(lambda xs: lax.scan(body, 0.0, xs)[0])(X)


def with_custom_vjp():
    @jax.custom_vjp
    def root(x):
        return jnp.sqrt(x)

    def backward(y, g):
        return (g / (2 * y),)

    root.defvjp(lambda x: (root(x), root(x)), backward)
    return lambda x: root(x).sum()  # culprit


@fails(BACKWARD, x=X)
def custom_vjp():
    jax.grad(with_custom_vjp())(X)


@fails(BACKWARD, [2], x=0)
def custom_vjp_in_jitted_map():
    jax.jit(jax.grad(lambda x: lax.map(with_custom_vjp(), x).sum()))(X)


@fails(BACKWARD, x=X)
def custom_jvp():
    @jax.custom_jvp
    def root(x):
        return jnp.sqrt(x)

    @root.defjvp
    def root_jvp(primals, tangents):
        (x,), (t,) = primals, tangents
        return root(x), t * (0.5 / root(x))

    jax.jit(jax.grad(lambda x: root(x).sum()))(X)  # culprit


@fails(BACKWARD, x=0)
def grad_of_grad():
    def f(x):
        return x**1.5  # culprit

    jax.grad(jax.grad(f))(0.0)


@fails(BACKWARD, [2], x=0)
def second_derivative_in_a_loss():
    def shape(w, x):
        return (x + w) ** 1.5  # culprit

    def loss(w):
        return jnp.mean(jax.vmap(jax.grad(shape, 1), (None, 0))(w, X) ** 2 + jnp.sin(w))

    jax.jit(jax.value_and_grad(loss))(0.0)


@fails(BACKWARD, x=X)
def hessian():
    def f(x):
        return jnp.sum(x**1.5)  # culprit

    jax.hessian(f)(X)


@fails(BACKWARD, x=X)
def jitted_jvp_with_inf_tangent():
    def f(x):
        return jnp.sqrt(x)  # culprit

    jax.jit(lambda x: jax.jvp(f, (x,), (jnp.ones(4),)))(X)


@fails(BACKWARD, [2], x=0)
def pmap_with_pmean():
    def loss(w, x):
        return jnp.sqrt(w * x)  # culprit

    @partial(jax.pmap, axis_name="i", donate_argnums=0)
    def step(w, x):
        return w - lax.pmean(jax.grad(loss)(w, x), "i")

    step(jnp.ones(4), X)


@fails(FORWARD, [2], x=[0])
def shards_that_branch_differently():
    def small(x):
        return jnp.log(x - 0.5)  # culprit

    @jax.shard_map(mesh=line_mesh(), in_specs=P("i"), out_specs=P())
    def f(x):
        return lax.psum(lax.cond(x[0] < 2, small, jnp.sqrt, x), "i")

    f(jnp.asarray(X))


@fails(BACKWARD, [3], shifted=[0])
def collectives_on_a_mesh_of_two_axes():
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))

    @jax.shard_map(mesh=mesh, in_specs=P(("a", "b")), out_specs=P("b"))
    def f(x):
        shifted = lax.ppermute(x, "b", [(0, 1), (1, 0)])
        root = jnp.sqrt(shifted)  # culprit
        everyone = lax.all_gather(root, "b", tiled=True) + lax.axis_index("a")
        return lax.psum(lax.psum_scatter(everyone, "b", tiled=True), "a")

    with jax.check_tracer_leaks(False):  # JAX fails the check here by itself
        jax.jit(jax.grad(lambda x: f(x).sum()))(X)


@fails(BACKWARD, x=X)
def explicit_sharding():
    @jax.jit
    def root(x):
        return jnp.sqrt(x)  # culprit

    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        x = jax.device_put(X, P("i"))
        jax.grad(lambda x: (root(x) * x + root(x)).sum())(x)


@fails(FORWARD)
def literal_inf_is_innocent():
    def f(x):
        logp = jax.nn.log_softmax(jnp.where(X > 0, x, -jnp.inf))
        p = jnp.exp(logp)
        return -(p * logp).sum()  # culprit

    jax.value_and_grad(f)(X)


@fails(FORWARD)
def mask_passed_in_is_innocent():
    @jax.jit
    def f(scores, bias):
        scores = scores + bias
        return jax.nn.softmax(scores)  # culprit

    f(jnp.ones((2, 2)), jnp.where(np.array([[1, 0], [0, 0]]), 0.0, -jnp.inf))


@fails(BACKWARD)
def missing_labels_hidden_from_the_loss():
    labels = np.where(X > 0, X, np.nan)

    def f(w):
        error = w * X - labels
        squared = error**2  # culprit
        return jnp.nanmean(squared)

    jax.jit(jax.value_and_grad(f))(2.0)


@fails(FORWARD)
def bad_data():
    step = jax.jit(jax.value_and_grad(lambda w, x: jnp.sum(w * x)))
    step(1.0, np.where(X > 0, X, np.nan))  # culprit


@fails(FORWARD, step=1)
def made_by_an_eager_update_one_step_earlier():
    w = jnp.ones(2)
    for step in range(3):
        g = jax.grad(lambda w, on: jnp.sum(w**2) * on)(w, step != 1)
        direction = g / jnp.linalg.norm(g)  # culprit
        w = w - 0.1 * direction


@fails(FORWARD, w=100)
def made_by_an_earlier_jitted_call():
    @jax.jit
    def update(w):
        return jnp.exp(w)  # culprit

    jax.value_and_grad(jnp.sin)(update(100.0) + 1)


@fails(BACKWARD, [2], x=0)
def training_loop_in_a_scan():
    def loss(w, x):
        return jnp.sqrt(w * x)  # culprit

    def step(w, x):
        value, g = jax.value_and_grad(loss)(w, x)
        return w - 0.01 * g, value

    lax.scan(step, 1.0, X)


@fails(BACKWARD, ANY, rate=0)  # only some versions of JAX do lift it, and then it has no position
def lifted_out_of_a_scan():
    def f(rate):
        def body(carry, x):
            return carry + x * jnp.sqrt(rate), None  # culprit

        return lax.scan(body, 0.0, X + 1)[0]

    jax.jit(jax.grad(f))(0.0)


@fails(FORWARD, [2, 1, 3], x=-1)
def pmap_of_vmap_of_scan():
    def body(carry, x):
        return carry + jnp.log(x), None  # culprit

    x = np.ones((4, 3, 5))
    x[2, 1, 3] = -1
    jax.pmap(jax.vmap(lambda row: lax.scan(body, 0.0, row)[0]))(x)


@fails(FORWARD)
def label_on_a_masked_class():
    def f(logits):
        logp = jax.nn.log_softmax(jnp.where(X > 0, logits, -jnp.inf))
        return -jnp.take(logp, np.array([2])).mean()  # culprit

    jax.value_and_grad(f)(X)


@fails(FORWARD)
def made_while_preparing_the_data():
    data = jnp.stack([X, X + np.array([1, 0, 1, 1])])
    data = (data - data.mean(0)) / data.std(0)  # culprit
    jax.jit(jax.grad(lambda w, x: (w * x).sum()))(1.0, data[:1])


@fails(FORWARD)
def outside_a_density():
    def f(x):
        shifted = x - 2
        return -jax.scipy.stats.gamma.logpdf(shifted, 2.0).sum()  # culprit

    jax.value_and_grad(f)(X)


@fails(FORWARD, [1])
def singular_solve_in_a_batch():
    def solve(a):
        x = jnp.linalg.solve(a, jnp.ones(2))  # culprit
        return x @ x - x.sum()

    jax.jit(jax.vmap(solve))(jnp.stack([jnp.eye(2), jnp.zeros((2, 2))]))


@fails(BACKWARD)
def repeated_eigenvalues():
    def f(a):
        _, vectors = jnp.linalg.eigh(a)  # culprit
        return (vectors * X.reshape(2, 2)).sum()

    jax.grad(f)(jnp.eye(2))


@fails(FORWARD)
def index_out_of_range():
    @jax.jit
    def f(table, ids):
        rows = jnp.take(table, ids)  # culprit
        return jnp.sort(rows * 2).cumsum()

    f(X, np.array([1, 7, 2]))


@fails(FORWARD, [2])
def half_precision_with_random_keys():
    def body(x, key):
        x = x * (60 + jax.random.uniform(key, dtype=jnp.float16))  # culprit
        return x, x.astype(jnp.bfloat16)

    keys = jax.random.split(jax.random.key(0), 4)
    jax.jit(lambda x: jnp.diff(lax.scan(body, x, keys)[1]))(jnp.float16(1))


@fails(BACKWARD)
def magnitude_of_a_spectrum():
    def f(x):
        spectrum = jnp.fft.rfft(x)
        return jnp.sqrt(spectrum.real**2 + spectrum.imag**2).sum()  # culprit

    jax.grad(f)(jnp.ones(4))


@fails(FORWARD)
def ode_that_drains_a_tank():
    from jax.experimental.ode import odeint

    def flow(level, t):
        return -jnp.log(level - 2) + t  # culprit

    with jax.check_tracer_leaks(False):  # odeint fails the check by itself
        jax.jit(lambda y: odeint(flow, y, jnp.arange(2.0), mxstep=3) + flow(y, 0))(1.0)


@pytest.mark.parametrize(("program", "kind", "position", "variables"), PROGRAMS)
def test_names_the_line(program, kind, position, variables):
    failure = failure_of(program)
    diagnosis = failure.diagnosis
    print(diagnosis)
    assert diagnosis.culprit and "# culprit" in line_at(diagnosis.culprit)
    assert (diagnosis.kind, diagnosis.culprit.position) == (kind, position)
    assert not any("are shown" in remark for remark in diagnosis.remarks)
    seen = blamed_frame(failure.culprit.stack).locals
    for name, expected in variables.items():
        np.testing.assert_array_equal(seen[name], np.asarray(expected), strict=False)
        assert np.shape(seen[name]) == np.shape(expected)


def test_a_parallel_map_gets_its_line_or_on_an_old_jax_none():
    mapped = jax.pmap(lambda x: jnp.sqrt(x))  # culprit
    culprit = failure_of(lambda: jax.grad(lambda x: mapped(x).sum())(X)).diagnosis.culprit
    assert culprit is None if private.PMAP.missing else "# culprit" in line_at(culprit)
