"""Each program marks the line to blame with `# culprit`."""

import pytest

pytest.importorskip("autograd")

import autograd.numpy as np
from autograd import (
    checkpoint,
    elementwise_grad,
    grad,
    grad_and_aux,
    hessian,
    hessian_vector_product,
    jacobian,
    make_vjp,
    value_and_grad,
)
from autograd.extend import defvjp, primitive
from autograd.misc import flatten
from autograd.misc.optimizers import adam
from support import assert_blames, diagnosis_of, line_at

BACKWARD, FORWARD = "backward-nonfinite", "forward-nonfinite"


def blames(kind, function, *args, using=grad, **variables):
    diagnosis = diagnosis_of(lambda: using(function)(*args))
    assert_blames(diagnosis, kind, **variables)
    return diagnosis


def story(diagnosis):
    return "\n".join(step.what for step in diagnosis.trail)


def test_root_of_zero():
    def loss(points):
        squares = np.sum(points * points, axis=1)
        lengths = np.sqrt(squares)  # culprit
        return np.sum(lengths)

    diagnosis = blames(BACKWARD, loss, np.array([[1.0, 2.0], [0.0, 0.0]]))
    first, second, third = (step.what for step in diagnosis.trail)
    assert "got 0.0 at [1]; its gradient there is inf" in first
    assert (
        second.startswith("the derivative of multiply") and "multiplied that inf by 0.0" in second
    )
    assert third == "the NaN reached the gradient of points"
    assert diagnosis.culprit.op == "sqrt"


def test_norm_of_zeros_names_the_iteration():
    anchors = np.array([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])

    def loss(position):
        total = 0.0
        for index, anchor in enumerate(anchors):
            total = total + index * np.linalg.norm(position - anchor)  # culprit
        return total

    diagnosis = blames(BACKWARD, loss, np.array([2.0, 3.0]), index=1)
    assert diagnosis.culprit.op == "norm" and "no slope at zero" in diagnosis.hint


@pytest.mark.parametrize("size", [3, 5000])
def test_unselected_branch_of_where(size):
    def loss(x):
        logs = np.log(x)  # culprit
        terms = x * logs
        return np.sum(np.where(x > 0, terms, 0.0))

    diagnosis = blames(BACKWARD, loss, np.arange(float(size)))
    assert "got 0.0 at [0] and gave -inf" in diagnosis.trail[0].what
    assert "left that element out of the loss" in story(diagnosis)
    assert "mask the input too" in diagnosis.hint


def test_unselected_branch_of_select():
    def loss(x):
        small = x**2
        large = np.sqrt(x - 1.0)  # culprit
        return np.sum(np.select([x < 1, x >= 1], [small, large]))

    blames(BACKWARD, loss, np.array([0.5, 2.0, 3.0]))


def test_masked_overflow():
    def loss(x):
        grown = np.exp(x)  # culprit
        soft = np.log1p(grown)
        return np.sum(np.where(x > 30, x, soft))

    blames(BACKWARD, loss, np.array([1.0, 800.0]))


def test_overflow_that_a_division_hides():
    def loss(x):
        grown = np.exp(-x)  # culprit
        return np.sum(1 / (1 + grown))

    blames(BACKWARD, loss, np.array([1.0, -800.0]))


def test_a_masked_decoy_with_a_sound_derivative_is_innocent():
    def loss(x):
        decoy = np.where(x > 0, np.log(x), 0.0)
        angle = np.arccos(x)  # culprit
        return np.sum(decoy + angle)

    blames(BACKWARD, loss, np.array([-0.5, 1.0]))


def test_a_decoy_that_is_sliced_away_is_innocent():
    def loss(x):
        logs = np.log(x)
        shifted = x - 2.0
        both = np.concatenate([logs, np.sqrt(shifted)[1:]])  # culprit
        return np.sum(both[1:])

    blames(FORWARD, loss, np.array([-1.0, 1.0, 3.0]))


def test_a_decoy_in_another_row_of_a_product_is_innocent():
    def loss(x):
        decoy = np.log(x[0] - 5.0)
        fault = np.arcsin(x[1] * 3.0)  # culprit
        rows = np.dot(np.stack([decoy, fault]), np.ones((2, 2)))
        return np.sum(rows[1])

    blames(FORWARD, loss, np.ones((2, 2)))


def test_a_decoy_that_nan_to_num_removed_is_innocent():
    def loss(x):
        cleaned = np.nan_to_num(np.log(x - 3.0))
        fault = 1.0 / (x - 1.0)  # culprit
        return np.sum(cleaned + fault)

    blames(FORWARD, loss, np.array([1.0, 4.0]))


def test_softmax_overflow_blames_exp():
    def loss(logits):
        weights = np.exp(logits)  # culprit
        shares = weights / np.sum(weights)
        return -np.log(shares[0])

    diagnosis = blames(FORWARD, loss, np.array([900.0, 1.0]))
    assert "got inf and inf at [0] and gave NaN" in story(diagnosis)


def test_a_literal_inf_is_innocent():
    allowed = np.array([[True, False], [False, False]])

    def loss(scores):
        masked = np.where(allowed, scores, -np.inf)
        top = np.max(masked, axis=1, keepdims=True)
        shifted = masked - top  # culprit
        return np.sum(np.exp(shifted))

    assert "written on purpose" in story(blames(FORWARD, loss, np.ones((2, 2))))


def test_a_state_that_no_transition_reaches():
    logsumexp = pytest.importorskip("autograd.scipy.special").logsumexp

    def loss(moves):
        allowed = moves + np.array([0.0, -np.inf])
        arrivals = logsumexp(allowed, axis=0)  # culprit
        return logsumexp(arrivals)

    assert "unmasked" in blames(BACKWARD, loss, np.zeros((2, 2))).hint


def test_the_mean_of_an_empty_selection():
    def loss(x):
        chosen = x[x > 5]
        return np.mean(chosen)  # culprit

    with pytest.warns(RuntimeWarning):
        assert "was given no elements" in story(blames(FORWARD, loss, np.ones(2)))


def test_an_additive_mask_is_innocent_in_the_backward_pass():
    mask = np.array([0.0, -np.inf])

    def loss(scores):
        logs = scores + mask
        terms = np.exp(logs) * logs  # culprit
        return np.sum(np.where(mask == 0, terms, 0.0))

    blames(BACKWARD, loss, np.ones(2))


def test_an_inf_made_by_an_op_is_preferred_to_a_literal():
    def loss(x):
        masked = np.where(x > 0, x, -np.inf)
        logs = np.log(x)  # culprit
        return np.sum(masked - logs)

    blames(FORWARD, loss, np.array([0.0, 1.0]))


def test_bad_data_is_named():
    features = np.ones((4, 2))
    features[2, 1] = np.nan

    def loss(weights):
        scaled = 2.0 * weights
        predicted = np.dot(features, scaled)  # culprit
        return np.mean(predicted**2)

    diagnosis = blames(FORWARD, loss, np.ones(2))
    assert "features, which came in with NaN at [2, 1]" in diagnosis.trail[0].what


def test_missing_targets_that_the_loss_masks():
    targets = np.array([1.0, np.nan])

    def loss(predicted):
        error = predicted - targets  # culprit
        squared = error**2
        return np.sum(np.where(np.isnan(targets), 0.0, squared))

    assert "targets, which came in with NaN at [1]" in story(blames(BACKWARD, loss, np.ones(2)))


def test_a_bad_argument_is_blamed_on_no_op():
    def loss(rate, params):
        return rate * np.sum(params["layers"][1] ** 2)

    def program():
        params = {"layers": [np.ones(2), np.array([1.0, np.nan])]}
        grad(loss, (0, 1))(0.5, params)  # culprit

    diagnosis = diagnosis_of(program)
    assert_blames(diagnosis, FORWARD)
    assert diagnosis.trail[0].what.startswith("params['layers'][1] already held NaN at [1]")


def test_a_bad_seed():
    def program():
        pull, _ = make_vjp(np.sin)(np.ones(2))
        pull(np.array([1.0, np.inf]))  # culprit

    assert_blames(diagnosis_of(program), BACKWARD)


def test_a_sum_of_finite_gradients_overflows():
    def loss(x):
        first = x * 0.9e308  # culprit
        second = x * 1.5e308
        return np.sum(first + second)

    diagnosis = blames(BACKWARD, loss, np.full(2, 1e-300))
    assert "overflowed (1.5e+308 + 9e+307)" in story(diagnosis)


def test_an_exploding_recurrence_blames_the_step_that_overflowed():
    def loss(h):
        for t in range(40):
            h = np.sin(h * 1e10)  # culprit
        return h

    # Each step multiplies the gradient by 1e10: the 31st from the end passes 1.8e308.
    blames(BACKWARD, loss, 0.0, t=9)


def test_float32_and_complex_values():
    def magnitude(z):
        spectrum = np.fft.fft(z)
        return np.sum(np.sqrt(np.real(spectrum * np.conj(spectrum))))  # culprit

    blames(BACKWARD, magnitude, np.ones(4))
    blames(BACKWARD, magnitude, np.ones(4, np.float32))


def test_repeated_eigenvalues():
    def loss(matrix):
        scaled = matrix * 2.0
        _, vectors = np.linalg.eigh(scaled)  # culprit
        return np.sum(vectors[:, 0] * np.arange(3.0))

    assert "eigenvalues" in blames(BACKWARD, loss, np.eye(3)).hint


def test_standard_deviation_of_a_constant_column():
    def loss(table):
        spread = np.std(table, axis=0)  # culprit
        return np.sum((table - np.mean(table, axis=0)) ** 2 / (spread + 1e-3))

    blames(BACKWARD, loss, np.array([[1.0, 5.0], [2.0, 5.0]]))


def test_parameters_in_containers_and_autograds_own_optimizer():
    def loss(layers, step):
        h = np.ones(2)
        for depth, (w, b) in enumerate(layers):
            h = np.abs(np.dot(w, h) + b)
            h = (h * (step != 3 or depth != 1)) ** 0.5  # culprit
        return np.sum(h)

    layers = [(np.eye(2), np.ones(2)) for _ in range(3)]
    diagnosis = diagnosis_of(lambda: adam(grad(loss), layers, num_iters=5))
    assert_blames(diagnosis, BACKWARD, step=3, depth=1)


def test_flattened_parameters():
    vector, unflatten = flatten({"a": np.ones(2), "b": np.zeros(2)})

    def loss(vector):
        params = unflatten(vector)
        first = np.linalg.norm(params["a"])
        return first + np.linalg.norm(params["b"])  # culprit

    blames(BACKWARD, loss, vector, using=value_and_grad)


def test_a_late_row_of_a_jacobian_keeps_its_locals():
    def outputs(x):
        scale = np.ones(12)
        return np.concatenate([x, (1e200 * x[-1:] * scale[0]) * 1e200])  # culprit

    diagnosis = blames(BACKWARD, outputs, np.full(12, 1e-300), using=jacobian)
    assert diagnosis.culprit.locals["scale"] == "float64[12]"


def test_auxiliary_output():
    def loss(x):
        root = np.sqrt(x)  # culprit
        return np.sum(root), x * 2

    blames(BACKWARD, loss, np.zeros(2), using=grad_and_aux)


def test_a_users_primitive_is_blamed_where_it_was_called_and_never_run_again():
    calls = []

    @primitive
    def cube_root(x):
        calls.append("forward")
        return np.cbrt(x)

    defvjp(cube_root, lambda ans, x: lambda g: calls.append("backward") or g / (3 * ans**2))

    def loss(x):
        shifted = x - 1.0
        root = cube_root(shifted)  # culprit
        return np.sum(root)

    assert blames(BACKWARD, loss, np.array([2.0, 1.0])).culprit.op == "cube_root"
    assert calls == ["forward", "backward"]


def test_a_users_primitive_that_only_passes_a_bad_gradient_on():
    halve = primitive(lambda x: x[::-1] / 2)
    defvjp(halve, lambda ans, x: lambda g: g[::-1] / 2)

    def loss(x):
        halved = halve(x)
        return np.sum(np.sqrt(halved))  # culprit

    blames(BACKWARD, loss, np.array([0.0, 1.0]))


def test_a_users_rule_that_writes_to_its_gradient():
    root = primitive(lambda x: x**0.5)
    defvjp(root, lambda ans, x: lambda g: g.__itruediv__(2 * ans))

    def loss(x):
        roots = root(x)  # culprit
        return np.sum(3 * roots)

    blames(BACKWARD, loss, np.array([0.0, 1.0]))


def test_inside_a_checkpoint():
    @checkpoint
    def block(x, shift):
        moved = x - shift
        return np.sqrt(moved * moved)  # culprit

    def loss(x):
        return sum(np.sum(block(x, shift)) for shift in (0.0, 2.0, 5.0))

    blames(BACKWARD, loss, np.array([1.0, 2.0]), shift=2.0)


def energy(x):
    smooth = np.sum(x**2)
    rough = np.sum(x**1.5)  # culprit
    return smooth + rough


@pytest.mark.parametrize(
    "second",
    [
        hessian,
        lambda f: elementwise_grad(grad(f)),
        lambda f: lambda x: hessian_vector_product(f)(x, np.ones(2)),
    ],
)
def test_second_derivative_names_the_forward_line_and_both_levels(second):
    diagnosis = blames(BACKWARD, energy, np.array([1.0, 0.0]), using=second)
    assert "keep the base away from zero" in diagnosis.hint
    newer, older = diagnosis.levels
    assert "# culprit" in line_at(older)
    assert "# culprit" not in line_at(newer)


def test_third_derivative():
    def curve(x):
        gentle = x**3
        return gentle + x**2.5  # culprit

    diagnosis = blames(BACKWARD, curve, np.array(0.0), using=lambda f: grad(grad(grad(f))))
    assert len(diagnosis.levels) == 3


def test_a_bad_inner_gradient_that_reaches_the_outer_loss():
    def potential(positions, scale):
        total = 0.0
        for pair, (a, b) in enumerate([(0, 1), (1, 2), (0, 2)]):
            total = total + scale * np.linalg.norm(positions[a] - positions[b])  # culprit
        return total

    def loss(scale):
        forces = grad(potential)(np.array([[0.0, 1.0], [2.0, 2.0], [2.0, 2.0]]), scale)
        return np.sum(forces**2)

    blames(BACKWARD, loss, 1.5, pair=1)


def test_a_bad_inner_gradient_in_a_container():
    def inner(params):
        fit = np.sum(params["w"] ** 2)
        return fit + np.sum(np.sqrt(params["b"]))  # culprit

    def outer(params):
        steps = grad(inner)(params)
        return np.sum((params["w"] - steps["w"]) * (params["b"] - 0.1 * steps["b"]))

    blames(BACKWARD, outer, {"w": np.ones(2), "b": np.array([1.0, 0.0])})


def test_a_bad_inner_loss_is_a_forward_failure():
    def inner(x):
        root = np.sqrt(x)  # culprit
        return np.sum(root * x)

    blames(FORWARD, inner, np.array([-1.0, 1.0]), using=hessian)


def test_second_derivative_of_a_users_rule_is_blamed_on_the_rule():
    soft = primitive(lambda x: x**1.5)

    def rule(ans, x):
        return lambda g: g * 1.5 * np.sqrt(x)  # culprit

    defvjp(soft, rule)
    diagnosis = blames(BACKWARD, soft, np.array(0.0), using=lambda f: grad(grad(f)))
    assert [level.node for level in diagnosis.levels] == ["sqrt", "<lambda>"]


def test_numpy_and_scipy_frames_are_never_blamed():
    optimize = pytest.importorskip("scipy.optimize")
    from autograd.scipy.stats import norm

    def loss(params):
        spread = params[1] - 1.0
        return -np.sum(norm.logpdf(np.ones(3), params[0], spread))  # culprit

    diagnosis = diagnosis_of(lambda: optimize.minimize(value_and_grad(loss), [0.0, 0.5], jac=True))
    assert_blames(diagnosis, FORWARD)
    assert "test_blame.py" in diagnosis.summary and "scipy" not in diagnosis.summary
