"""Diffrax, Equinox, Optimistix and NumPyro: healthy, and with a planted fault."""

from functools import partial

import diffrax as dx
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import optimistix as optx
import pytest
from jax.experimental.ode import odeint
from numpyro.infer import SVI, Trace_ELBO, init_to_uniform, init_to_value
from numpyro.infer.util import initialize_model
from support import assert_blames, diagnosis_of, failure_of, line_at

import gradpdb
from gradpdb import prompt
from gradpdb.backends.jax import interpreter
from gradpdb.model import blamed_frame

FORWARD, BACKWARD = "forward-nonfinite", "backward-nonfinite"


@pytest.fixture(autouse=True)
def no_tracer_leaks():
    """The libraries fail that check by themselves."""


def valve(t, level, settings):
    rate, closes_at = settings
    return -level * jnp.sqrt(rate * jnp.abs(t - closes_at))  # culprit


def solve(field, args, **settings):
    term, solver, start = dx.ODETerm(field), dx.Euler(), jnp.array(1.0)
    return dx.diffeqsolve(term, solver, 0.0, 3.0, 0.5, start, args, max_steps=8, **settings)


@pytest.mark.parametrize(
    "adjoint", [dx.RecursiveCheckpointAdjoint, dx.DirectAdjoint, dx.BacksolveAdjoint]
)
def test_diffrax_blames_the_vector_field_at_its_forward_step(adjoint, capsys):
    def loss(rate, closes_at):
        saved = dx.SaveAt(ts=jnp.array([1.0, 2.5, 3.0]))
        return solve(valve, (rate, closes_at), adjoint=adjoint(), saveat=saved).ys.sum()

    gradient = jax.grad(loss)
    if adjoint is dx.RecursiveCheckpointAdjoint:  # the default, as it is mostly used
        gradient = jax.jit(gradient)
    with gradpdb.record():
        assert np.isfinite(gradient(1.0, jnp.array(2.2)))
    failure = failure_of(lambda: gradient(1.0, jnp.array(2.0)))  # the call
    assert_blames(failure.diagnosis, BACKWARD)
    assert (failure.diagnosis.culprit.position, failure.diagnosis.order) == ([4], 1)
    assert blamed_frame(failure.culprit.stack).locals["t"] == 2
    assert "# the call" in line_at(failure.call[-1])

    def where(command):
        prompt.open_failure(failure, commands=[command], interactive=False, debugger="pdb")
        return capsys.readouterr().out

    folded, whole = where("where"), where("where all")
    assert "frames in equinox, diffrax" in folded and "_integrate.py" not in folded
    assert "loss()" in folded and "valve()" in folded and "_integrate.py" in whole


def test_a_solver_that_runs_out_of_steps_is_explained_only_by_a_nan_that_stopped_it(monkeypatch):
    monkeypatch.setattr(interpreter, "LONG_LOOP_OPS", 1000)

    def tank(t, level, stiffness):
        outflow = jnp.sqrt(level)  # culprit
        return -outflow - 0.1 - stiffness * (level - 2)

    def drain(stiffness):
        steps = dx.PIDController(1e-3, 1e-3)
        settings = {"stepsize_controller": steps, "max_steps": 200}
        dx.diffeqsolve(
            dx.ODETerm(tank), dx.Heun(), 0, 3, 0.5, 1.0, jnp.array(stiffness), **settings
        )

    diagnosis = diagnosis_of(lambda: drain(0.0))
    assert_blames(diagnosis, FORWARD)
    assert "made the program raise EquinoxRuntimeError" in diagnosis.summary
    # Here the first steps overshoot into NaN and are rejected, and then it is merely slow.
    with pytest.raises(eqx.EquinoxRuntimeError) as caught, gradpdb.record():
        drain(3e4)
    assert gradpdb.diagnose(caught.value) is None


def test_what_a_solvers_own_control_divides_by_zero_explains_nothing():
    # The estimate of the error is exactly zero, and the controller takes its reciprocal.
    steps = {"stepsize_controller": dx.PIDController(1e-3, 1e-3), "max_steps": 2}
    with pytest.raises(eqx.EquinoxRuntimeError) as caught, gradpdb.record():
        dx.diffeqsolve(dx.ODETerm(lambda t, y, _: 0 * y), dx.Heun(), 0, 9, 0.01, 1.0, **steps)
    assert gradpdb.diagnose(caught.value) is None


def test_a_batch_element_that_is_stuck_is_blamed_at_its_first_step(monkeypatch):
    monkeypatch.setattr(interpreter, "LONG_LOOP_OPS", 1000)

    def uptake(t, dose, _):
        return -(dose**0.7)  # culprit

    def run(dose):
        settings = {"stepsize_controller": dx.PIDController(1e-2, 1e-2), "max_steps": 64}
        return dx.diffeqsolve(dx.ODETerm(uptake), dx.Heun(), 0, 1, 0.5, dose, **settings).ys

    diagnosis = diagnosis_of(lambda: jax.vmap(run)(jnp.array([2.0, -0.2, 3.0])))
    assert_blames(diagnosis, FORWARD)
    assert diagnosis.culprit.position == [1, 0]


def test_a_loss_over_the_slots_that_diffrax_left_unfilled():
    def loss(start):
        saved = solve(lambda t, y, rate: -rate * y, start, saveat=dx.SaveAt(steps=True)).ys
        errors = saved - 0.5  # culprit
        return jnp.abs(errors).sum()

    assert_blames(diagnosis_of(lambda: jax.value_and_grad(loss)(1.0)), FORWARD)


def test_optimistix_raises_about_a_jacobian():
    def residual(p, times):
        return jnp.exp(-((times / p[0]) ** p[1])) - jnp.exp(-times)  # culprit

    def fit(times):
        solver = optx.LevenbergMarquardt(1e-4, 1e-4)
        return optx.least_squares(residual, solver, jnp.array([1.2, 0.8]), times).value

    with gradpdb.record():
        np.testing.assert_allclose(fit(jnp.arange(1.0, 5)), [1, 1], atol=1e-2)
    with pytest.raises(eqx.EquinoxRuntimeError) as caught, gradpdb.record():
        fit(jnp.arange(4.0))
    assert_blames(gradpdb.diagnose(caught.value), FORWARD)


def test_optimistix_counts_its_steps_and_may_keep_a_rejected_nan():
    def cost(x, target):
        return jnp.log(x) - target  # culprit

    def surface(p, _):
        return p[0] ** 2 - jnp.log(1.0001 - p[1])  # one corner of the first simplex lies beyond

    with pytest.raises(eqx.EquinoxRuntimeError) as caught, gradpdb.record():
        optx.fixed_point(cost, optx.FixedPointIteration(1e-3, 1e-3), jnp.array(9.0), 0.0)
    diagnosis = gradpdb.diagnose(caught.value)
    assert_blames(diagnosis, FORWARD)
    assert diagnosis.culprit.position == [3]  # 9, 2.2, 0.79, -0.24
    with gradpdb.record():
        solver, start = optx.NelderMead(1e-2, 1e-2), jnp.array([0.0, 1])
        found = optx.minimise(surface, solver, start, max_steps=1, throw=False)
    assert np.isfinite(found.value).all() and np.isnan(found.state.f_simplex).any()


def test_an_equinox_step_speaks_of_the_models_own_parts():
    def loss(model, x):
        return jnp.linalg.norm(jax.vmap(model)(x), axis=1).sum()  # culprit

    @eqx.filter_jit
    def step(model, x):
        value, gradient = eqx.filter_value_and_grad(loss)(model, x)
        return value, eqx.apply_updates(model, gradient)

    net = eqx.nn.MLP(2, 2, 3, 1, use_bias=False, use_final_bias=False, key=jax.random.key(1))
    net = jax.tree.map(lambda w: abs(w) if eqx.is_array(w) else w, net)
    with gradpdb.record():
        step(net, jnp.ones((2, 2)))
    zeros, gaps = jnp.zeros((2, 2)), np.full((2, 2), np.nan, np.float32)
    diagnosis = diagnosis_of(lambda: step(net, zeros))
    assert_blames(diagnosis, BACKWARD)
    assert diagnosis.trail[-1].what.endswith(".weight in step(...)[1]")
    eager = diagnosis_of(lambda: eqx.filter_grad(loss)(net, zeros))
    assert "the gradient of net.layers[" in eager.trail[-1].what
    bad_data = diagnosis_of(lambda: step(net, gaps))  # culprit
    assert_blames(bad_data, FORWARD)
    assert "gaps held NaN" in bad_data.summary


def test_a_rule_of_the_users_own_under_equinox_blames_the_call():
    @eqx.filter_custom_vjp
    def root(x):
        return jnp.sqrt(x)

    root.def_fwd(lambda perturbed, x: (jnp.sqrt(x), None))
    root.def_bwd(lambda _, gradient, perturbed, x: gradient / x)
    diagnosis = diagnosis_of(lambda: jax.grad(lambda x: root(x))(0.0))  # culprit
    assert_blames(diagnosis, BACKWARD)
    assert diagnosis.culprit.op == "root"


def test_error_if_is_linked_only_to_the_element_that_its_test_read():
    @eqx.filter_jit
    def f(x):
        y = jnp.log(x)  # culprit
        return eqx.error_if(y[0], jnp.isnan(y[0]) | jnp.any(y < -1), "bad")

    with gradpdb.record():
        f(jnp.array([1.0, 1])), f(jnp.array([1.0, -1]))
        with pytest.raises(eqx.EquinoxRuntimeError) as unrelated:
            f(jnp.array([0.01, -1]))
        assert gradpdb.diagnose(unrelated.value) is None
        with pytest.raises(eqx.EquinoxRuntimeError) as caught:
            f(jnp.array([-1.0, 1]))
        assert_blames(gradpdb.diagnose(caught.value), FORWARD)


@pytest.mark.parametrize("reverse", [False, True])
def test_error_if_deep_in_a_long_scan(reverse):
    def body(total, x):
        y = jnp.log(x)  # culprit
        return total + eqx.error_if(y, jnp.isnan(y), "bad"), None

    run = eqx.filter_jit(lambda xs: jax.lax.scan(body, 0.0, xs, reverse=reverse))
    diagnosis = diagnosis_of(lambda: run(jnp.ones(9000).at[7777].set(-1)))
    assert_blames(diagnosis, FORWARD)
    assert diagnosis.culprit.position == [7777]


def growth(x):
    rate = numpyro.sample("rate", dist.Normal(1.0, 1.0))
    mean = jnp.sqrt(rate * x)  # culprit
    numpyro.sample("y", dist.Normal(mean, 0.5, validate_args=False), obs=jnp.ones(2))


def test_numpyro_may_reject_its_starting_points():
    start = {"model_args": (jnp.array([1.0, 2]),), "init_strategy": init_to_uniform}
    with gradpdb.record():
        keys = jax.random.split(jax.random.key(0), 8)  # half of all draws are negative
        found = initialize_model(keys, growth, **start).param_info
    assert np.all(found.z["rate"] > 0)


@pytest.mark.parametrize("chains", [(), (2,)])
def test_numpyro_finds_no_starting_point(chains):
    keys = jax.random.split(jax.random.key(0), chains)
    strategy = init_to_value(values={"rate": 1.0})
    start = {"model_args": (jnp.array([1.0, 0]),), "init_strategy": strategy}
    with pytest.raises(RuntimeError, match="valid initial") as caught, gradpdb.record():
        initialize_model(keys, growth, dynamic_args=bool(chains), **start)
    diagnosis = gradpdb.diagnose(caught.value)
    assert_blames(diagnosis, BACKWARD)
    assert "made the program raise RuntimeError" in diagnosis.summary


def test_numpyro_refuses_a_parameter_that_is_nan():
    def model(x):
        mean = numpyro.sample("rate", dist.Normal()) + jnp.log(x)  # culprit
        numpyro.sample("y", dist.Normal(mean, validate_args=True), obs=1.0)

    with pytest.raises(ValueError, match="invalid loc") as caught, gradpdb.record():
        initialize_model(jax.random.key(0), model, model_args=(jnp.array(-1.0),))
    assert_blames(gradpdb.diagnose(caught.value), FORWARD)


def test_numpyros_svi():
    def guide(x):
        numpyro.sample("rate", dist.Delta(numpyro.param("best", 1.0)))

    svi = SVI(growth, guide, numpyro.optim.SGD(0.01), Trace_ELBO())
    update = jax.jit(svi.update)
    with gradpdb.record():
        state, _ = update(svi.init(jax.random.key(0), jnp.ones(2)), jnp.ones(2))
    diagnosis = diagnosis_of(lambda: update(state, jnp.array([1.0, 0])))
    assert_blames(diagnosis, BACKWARD)
    assert diagnosis.trail[-1].what == "the NaN reached optim_state[1].best[0] in update(...)[0]"


def test_an_ignored_module_is_forgiven_inside_a_jitted_call_too():
    adam = optax.adam(0.1, eps=0.0)
    step = jax.jit(lambda w: adam.update(0 * w, adam.init(w))[0])
    with gradpdb.record(ignore="optax"):
        assert np.isnan(step(jnp.ones(2))).all()


def dosed(level, t, rate):
    return jnp.where(t < 0.5, jnp.sqrt(rate * (0.5 - t)), 0.0) - level  # culprit


def leaking(level, t, floor):
    return -jnp.sqrt(level - floor)  # culprit


def test_odeint_does_not_hide_a_nan_that_spoiled_only_its_step_size():
    def total(field, rate):
        return odeint(field, 1.0, jnp.linspace(0, 1, 3), rate, rtol=1e-2, atol=1e-2).sum()

    # By the version of JAX, odeint gives NaN or inf. The sine of either is NaN.
    batch = jax.jit(jax.vmap(lambda floor: jnp.sin(total(leaking, floor))))
    with gradpdb.record():
        assert np.isfinite(batch(jnp.array([0.0, -1]))).all()
    # The first element overshoots into NaN too, but odeint extrapolates to finite numbers there.
    diagnosis = diagnosis_of(lambda: batch(jnp.array([0.0, 2])))
    assert_blames(diagnosis, FORWARD)
    assert diagnosis.culprit.position == [1]
    failure = failure_of(lambda: jax.jit(jax.grad(partial(total, dosed)))(1.0))
    assert_blames(failure.diagnosis, BACKWARD)
    assert (failure.diagnosis.order, failure.diagnosis.culprit.position) == (1, None)
    assert blamed_frame(failure.culprit.stack).locals["t"] == 1
    assert "2nd" not in str(failure.diagnosis)
