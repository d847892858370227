"""What is checked and when, what the stand-ins keep of JAX, and what is said without a culprit."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad as early_grad
from jax import jvp as early_jvp
from support import assert_blames, diagnosis_of, failure_of, line_at, python, report_of, write

import gradpdb
from gradpdb.backends.jax import examine, private

X = np.array([1.0, 4.0, 0.0, 9.0], np.float32)
BACKWARD, FORWARD = "backward-nonfinite", "forward-nonfinite"


def root(x):
    return jnp.sqrt(x).sum()  # culprit


def double(x):
    return 2 * x


def raises():
    return pytest.raises(gradpdb.NonFiniteGradientError)


def test_functions_and_names_from_before_recording_are_checked():
    jitted, gradient, mapped = jax.jit(root), jax.grad(root), jax.pmap(root)
    jitted(X), mapped(X)
    assert_blames(diagnosis_of(lambda: jitted(-X)), FORWARD)
    assert_blames(diagnosis_of(lambda: mapped(-X)), FORWARD)
    assert_blames(diagnosis_of(lambda: gradient(X)), BACKWARD)
    assert_blames(diagnosis_of(lambda: early_grad(root)(X)), BACKWARD)
    assert_blames(diagnosis_of(lambda: early_jvp(root, (X,), (X + 1,))), BACKWARD)


def test_calls_are_still_checked_after_jax_toggles_debug_nans():
    jitted = jax.jit(root)
    with gradpdb.record():
        jitted(X)
        with jax.debug_nans(False):
            jitted(X)
        jax.config.update("jax_debug_nans", False)
        with raises():
            jitted(-X)


def test_another_thread_is_checked():
    jitted, caught = jax.jit(root), []

    def work():
        jitted(X)
        with raises() as error:
            jitted(-X)
        caught.append(error.value)

    with gradpdb.record():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert_blames(gradpdb.diagnose(caught[0]), FORWARD)


def test_switching_off_leaves_nothing_and_stand_ins_go_inert():
    def everything():
        owners = jax, jax.lax, private.api, private.pjit, private.ad, private.Primitive
        hooks = [getattr(s, n) for s in private.DEBUG_SETTINGS for n in private.SETTING_HOOKS]
        return [dict(vars(owner)) for owner in owners], hooks, private.post_hook.value, early_grad

    before = everything()
    with gradpdb.record():
        gradient, step = jax.grad(root), jax.jit(double, donate_argnums=0)
        pullback = jax.vjp(root, X)[1]
        with raises():
            gradient(X)
    assert everything() == before
    assert np.isinf(gradient(X)).any() and np.isinf(pullback(1.0)[0]).any()
    step(donated := jnp.ones(4))
    assert donated.is_deleted()


@pytest.mark.parametrize("donate", [(), ("x",)])
def test_jitted_functions_keep_their_interface(donate):
    with gradpdb.record():

        class Scaler:
            @partial(jax.jit, static_argnums=0, static_argnames="times", donate_argnames=donate)
            def scale(self, x, times=2):
                """Scales."""
                return x * len(range(times))

        @jax.jit(donate_argnames=donate)
        def decorated(x):
            return x + 1

        assert Scaler().scale(X, times=3)[1] == 12 and Scaler.scale.__doc__ == "Scales."
        assert isinstance(decorated, private.PjitFunction) and decorated.__name__ == "decorated"
        assert list(inspect.signature(decorated).parameters) == ["x"]
        assert decorated.lower(X).compile()(X)[0] == 2
        assert decorated.lower(X).donate_argnums == ((0,) if donate else ())
        assert decorated.trace(X).jaxpr.eqns and decorated.eval_shape(X).shape == (4,)
        decorated.clear_cache()
        assert copy.deepcopy(jax.jit(double, donate_argnames=donate))(2) == 4  # as cloudpickle does
        assert pickle.loads(pickle.dumps(jax.grad)) is jax.grad
        assert jax.pmap(double, donate_argnums=0).lower(X).compile()(X)[1] == 8


def test_a_pullback_stays_a_pytree():
    with gradpdb.record():
        pullback = jax.vjp(root, X + 1)[1]
        assert type(pullback) is private.api.VJP and pullback.jaxpr.eqns
        np.testing.assert_allclose(jax.jit(lambda f: f(1.0))(pullback), pullback(1.0), rtol=1e-6)
        assert jax.vmap(pullback)(jnp.ones(3))[0].shape == (3, 4)


def test_a_healthy_call_holds_nothing():
    with gradpdb.record():
        x = jnp.ones(4)
        reference = weakref.ref(x)
        jax.jit(root)(x), jax.grad(root)(x), jax.vjp(root, x)[1](1.0)
        del x
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize(
    ("check", "nan", "inf"), [("nan", True, False), ("inf", False, True), ("none", False, False)]
)
@pytest.mark.parametrize("compile", [jax.jit, lambda f: f])
def test_check_chooses_what_counts(check, nan, inf, compile):
    def fails(x):
        try:
            with gradpdb.record(check=check):
                compile(jax.grad(root))(x)
        except gradpdb.NonFiniteGradientError:
            return True
        return False

    assert (fails(-X - 1), fails(X)) == (nan, inf)


def test_a_predicate_sees_each_node():
    def steep(x):
        y = jnp.sin(x)
        z = y * 1e6  # culprit
        return z.sum()

    def explodes(node, grad_in, grad_out):
        return abs(grad_in[0]).max() > 1e3 * abs(grad_out[0]).max()

    assert_blames(diagnosis_of(lambda: jax.jit(jax.grad(steep))(X), check=explodes), "filter")
    with gradpdb.record(check=explodes):
        jax.grad(root)(X + 1)


def test_a_program_that_catches_the_error_gets_each_one(monkeypatch):
    monkeypatch.setattr(examine, "PATIENCE", 1)
    with gradpdb.record():
        for _ in range(4):
            with raises():
                jax.jit(root)(-X)


def test_the_second_run_passes_breakpoints(monkeypatch):
    stops = []
    monkeypatch.setattr("sys.breakpointhook", lambda: stops.append(1))
    diagnosis_of(lambda: jax.grad(lambda x: breakpoint() or root(x))(X))
    assert stops == [1]


def test_ignore():
    with gradpdb.record(), gradpdb.ignore():
        assert np.isnan(jax.jit(root)(-X)) and np.isinf(jax.grad(root)(X)).any()


@pytest.mark.parametrize("compile", [jax.jit, lambda f: f])
def test_keep_going_reports_the_line_once(compile, capfd):
    with gradpdb.record(keep_going=True):
        step, w = compile(lambda w: w - jax.grad(root)(w)), X
        for _ in range(4):
            w = step(w)
    assert np.isnan(w).any()
    assert capfd.readouterr().err.count("gradpdb:") == 1


def test_says_when_the_unoptimised_run_is_finite():
    a = np.random.default_rng(0).uniform(1, 2, 64).astype(np.float32)
    jitted = jax.jit(lambda a, b: jnp.sqrt(a * a - b))
    if not np.isnan(jitted(a, a * a)).any():
        pytest.skip("this machine does not fuse the multiplication and the subtraction")
    diagnosis = diagnosis_of(lambda: jitted(a, a * a))
    assert diagnosis.culprit is None and "the unoptimised run is finite" in diagnosis.summary


def test_a_global_changed_since_compilation_does_not_hide_the_line():
    shift = [-5.0]

    @jax.jit
    def f(x):
        return jnp.log(x + shift[0])  # culprit

    f(X + 9)
    shift[0] = 5.0
    diagnosis = diagnosis_of(lambda: f(X))
    assert_blames(diagnosis, FORWARD)
    assert diagnosis.culprit.locals == {} and "No variables" in diagnosis.remarks[0]


def test_an_impure_function_is_not_called_finite():
    batches = iter([X, *[X + 1] * 9])
    diagnosis = diagnosis_of(lambda: jax.grad(lambda w: root(w * next(batches)))(1.0))
    assert diagnosis.culprit is None
    assert "another result" in diagnosis.summary and "is finite" not in diagnosis.summary


def test_refs_are_not_written_twice():
    calls = jax.new_ref(0)

    @jax.jit
    def f(x):
        calls[...] += 1
        return root(x)

    diagnosis = diagnosis_of(lambda: jax.grad(f)(X))
    assert diagnosis.culprit is None and "refs" in diagnosis.summary
    assert calls[...] == 1


def test_says_when_arguments_were_donated_before_recording():
    jitted = jax.jit(lambda x: jnp.log(x), donate_argnums=0)
    diagnosis = diagnosis_of(lambda: jitted(jnp.asarray(-X) + 0))
    assert diagnosis.culprit is None and "donated arguments are gone" in diagnosis.summary


def test_keep_donation_donates_and_lets_a_buffer_of_nans_through():
    with gradpdb.record(keep_donation=True):
        record = jax.jit(lambda history, x: history.at[0].set(x), donate_argnums=0)
        history = jnp.full(3, jnp.nan)
        record(record(history, 1.0), 2.0)
        assert history.is_deleted()
    assert_blames(diagnosis_of(lambda: jax.jit(root)(-X), keep_donation=True), FORWARD)


def test_the_runner_keeps_donation_and_reports_a_failure_with_no_culprit(tmp_path):
    script = """
        import jax
        step = jax.jit(lambda w: w - jax.grad(jax.numpy.linalg.norm)(w), donate_argnums=0)
        step(jax.numpy.zeros(2))
    """
    run, report = report_of(write(tmp_path, script), tmp_path, "--keep-donation")
    assert (run.returncode, report["culprit"]) == (1, None)
    assert "without --keep-donation" in report["summary"]


def test_the_trail_and_the_graph():
    def f(w, x):
        shifted = w - x
        length = jnp.sqrt(shifted)  # culprit
        return jnp.sum(3 * length)

    failure = failure_of(lambda: jax.jit(jax.grad(f))(jnp.array([2.0, 5, 0, 10]), X))
    assert "got 0.0 at [2]; its gradient there is inf" in failure.diagnosis.trail[0].what
    assert "epsilon" in failure.diagnosis.hint
    graph, node = failure.graph, failure.node
    (sub,), (mul,) = graph.inputs(node), graph.outputs(node)
    assert (sub.name, node.name, mul.name) == ("sub", "sqrt", "mul")
    assert [leaf.leaf for leaf in graph.inputs(sub)] == ["w", "x"]
    assert [root.name for root in graph.roots()] == ["sum"]
    assert "# culprit" in line_at(graph.stack(node)[-1])
    assert "length" not in graph.stack(node)[-1].locals and "length" in graph.stack(mul)[-1].locals
    grads = graph.grads(node)
    np.testing.assert_array_equal(grads.grad_out, [[3, 3, 3, 3]])
    np.testing.assert_array_equal(grads.grad_in, [[1.5, 1.5, np.inf, 1.5]])
    np.testing.assert_array_equal(list(graph.saved(node).values()), [[0.5, 0.5, np.inf, 0.5]])
    assert graph.gradient_size(mul) == 6


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.map(f, x[None])[0]]
)
def test_callers_show_the_call_that_failed_and_not_the_one_that_was_traced(wrap):
    def model(x):
        block, total = wrap(root), 0
        for layer in range(3):
            shifted = x + 1 - layer
            total += block(shifted)
        return total

    stack = failure_of(lambda: jax.jit(jax.value_and_grad(model))(0.5)).culprit.stack
    (caller,) = [frame for frame in stack if frame.function == "model"]
    assert (caller.locals["layer"], caller.locals["shifted"]) == (2, -0.5)
    assert stack[-1].locals["x"] == -0.5


def test_bad_data_is_named():
    batch = {"x": X, "y": np.where(X > 0, X, np.nan)}
    diagnosis = diagnosis_of(lambda: jax.grad(lambda w, batch: root(w * batch["y"]))(1.0, batch))
    assert "came in bad: batch['y'] held NaN at [2]" in diagnosis.summary


def test_a_bad_cotangent_is_not_blamed_on_the_function():
    diagnosis = diagnosis_of(lambda: jax.vjp(root, X + 1)[1](jnp.nan))
    assert "the cotangent was not finite" in diagnosis.summary
    assert "# culprit" not in line_at(diagnosis.culprit)


def test_one_of_jaxs_own_functions_is_checked_once_the_program_jits_it():
    def program():
        jax.nn.softmax(jnp.full(2, -jnp.inf))
        jax.jit(jax.nn.softmax)(jnp.full(2, -jnp.inf))  # culprit

    assert_blames(diagnosis_of(program), FORWARD)


def test_this_version_of_jax_has_every_private_name():
    features = [each for each in vars(private).values() if isinstance(each, private.Feature)]
    assert len(features) > 5 and not [each.missing for each in features if each.missing]


def test_moved_private_names_cost_their_features_and_are_named_once(tmp_path):
    script = """
        import sys
        sys.modules["torch"] = None
        import jax, gradpdb
        del jax._src.api._post_hook_state, jax._src.debugging._debug_partial_eval_custom
        root = jax.jit(lambda x: jax.numpy.sqrt(x))
        for call in (root, jax.grad(root)):
            try:
                with gradpdb.record():
                    call(-1.0)
            except gradpdb.NonFiniteGradientError as error:
                print(gradpdb.diagnose(error).culprit.line, gradpdb.diagnose(error).culprit.locals)
    """
    run = python(path := write(tmp_path, script))
    line = next(n for n, text in enumerate(path.read_text().splitlines(), 1) if "sqrt" in text)
    assert run.stdout == f"{line} {{}}\n" * 2, run.stderr
    assert run.stderr.count("_post_hook_state, so only the first call") == 1
    assert run.stderr.count("_debug_partial_eval_custom, so the line") == 1


FEATURES = [name for name, each in vars(private).items() if isinstance(each, private.Feature)]


@pytest.mark.parametrize("feature", FEATURES)
def test_a_bad_gradient_is_reported_without_any_one_feature(feature, monkeypatch):
    monkeypatch.setattr(getattr(private, feature), "missing", "jax._src.moved")
    diagnosis = diagnosis_of(lambda: jax.grad(root)(X))
    if feature == "SECOND_RUN":
        assert diagnosis.culprit is None and "has no jax._src.moved" in diagnosis.summary
    else:
        assert_blames(diagnosis, BACKWARD)


def test_a_variables_name_does_not_make_a_filled_nan_deliberate():
    @jax.jit
    def lookup(table, fill_ids):
        return jnp.take(table, fill_ids).sum()  # culprit, with no fill_value

    assert_blames(diagnosis_of(lambda: lookup(X, np.array([0, 99]))), FORWARD)
