"""A NaN or an inf that stops the program outside backward, and stops that it has no part in.

PYTEST_DONT_REWRITE: the programs assert as scripts do. Those that need JAX or SciPy say so in
their names and import it themselves, so that the others run on a machine with torch alone.
"""

import json
import math
import sys
import traceback

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import PACKAGE, assert_blames, line_at
from torch import nn

import gradpdb

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("validating_distributions"),
]
CAUSED, UNRELATED = [], []
caused, unrelated = (lambda f, cases=cases: cases.append(f) or f for cases in (CAUSED, UNRELATED))


@pytest.fixture(params=["0", "1"], ids=["immediate", "deferred"])
def both_paths(request, monkeypatch):
    monkeypatch.setenv("GRADPDB_DEFER", request.param)


def spoiled(*shape):
    x = torch.ones(shape or (3,))
    x.view(-1)[0] = -1
    return x.sqrt()  # culprit


def overflowed():
    return torch.tensor([1.0, 100.0]).exp()  # culprit


def spoiled_in_jax():
    import jax.numpy as jnp

    return jnp.log(jnp.array([1.0, -1.0]))  # culprit


def ending_of(program, **settings):
    with pytest.raises((Exception, SystemExit)) as plain:
        program()
    with pytest.raises(plain.type) as caught, gradpdb.record(**settings):
        program()
    assert caught.value.args == plain.value.args
    files = [frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert [file for file in files if file.startswith(PACKAGE)] == []
    return gradpdb.diagnose(caught.value)


@caused
def a_distribution_validates_its_mean():
    with torch.no_grad():
        torch.distributions.Normal(nn.Linear(3, 2)(spoiled()), 1.0)


@caused
def a_distribution_validates_its_logits():
    torch.distributions.Categorical(logits=spoiled())


@caused
def a_distribution_validates_a_sample():
    torch.distributions.Normal(0.0, 1.0).log_prob(spoiled())


@caused
def multinomial_refuses_it():
    torch.multinomial(overflowed().softmax(-1), 1)


@caused
def cholesky_fails():
    torch.linalg.cholesky(spoiled(2, 2) + torch.eye(2))


@caused
def svd_fails():
    torch.linalg.svd(spoiled(3, 3))


@caused
def a_loss_refuses_it():
    F.binary_cross_entropy(spoiled().sigmoid(), torch.ones(3))


@caused
def it_is_cast_to_an_index():
    torch.arange(5.0)[(spoiled() * 2).long() + 1]


@caused
def histc_refuses_it():
    torch.histc(spoiled())


@caused
def an_assertion_on_the_tensor():
    x = spoiled() * 2
    assert torch.isfinite(x).all(), "no good"


@caused
def a_helper_tests_it():
    def has_nan(x):
        return bool((x != x).any())

    if has_nan(spoiled() + 1):
        raise ValueError("no good")


@caused
def a_flag_is_tested_later():
    ok = torch.isfinite(spoiled()).all().item()
    other = torch.ones(2).sum().item()
    if not ok:
        raise RuntimeError(other)


@caused
def a_number_is_tested_before_an_exit():
    value = spoiled().mean().item()
    if not math.isfinite(value):
        sys.exit(3)


@caused
def a_temporary_number_is_tested():
    if math.isnan(float(spoiled().sum())):
        sys.exit("no good")


@caused
def a_helper_does_the_exit():
    def abort(message):
        print(message)
        sys.exit(1)

    stats = {"loss": overflowed().sum().item() * 2, "best": -math.inf}
    if stats["loss"] > 1e6:
        abort("no good")


@caused
def main_returns_a_status():
    def main():
        loss = spoiled().sum().item()
        if loss != loss:
            return 2
        return 0

    sys.exit(main())


@caused
def too_many_bad_steps():
    bad_steps = 0
    for _ in range(9):
        if spoiled().isnan().any():
            bad_steps += 1
        if bad_steps > 2:
            raise RuntimeError("no good")


@caused
def a_meter_holds_it():
    class Meter:
        total = 0.0

    meter = Meter()
    for x in (torch.ones(1), spoiled(), torch.ones(1)):
        meter.total += x.sum().item()
    assert meter.total < 100, "no good"


@caused
def a_meters_property_is_tested():
    class Meter:
        def __init__(self, values):
            self.values = values

        @property
        def mean(self):
            return sum(self.values) / len(self.values)

    meter = Meter([1.0, spoiled().sum().item()])
    if not meter.mean < 100:
        raise RuntimeError("no good")


@caused
def two_tensors_are_compared():
    torch.testing.assert_close(spoiled(), torch.ones(3))


@caused
def the_bad_names_are_collected():
    tensors = {"first": spoiled(), "second": torch.ones(2)}
    bad = [name for name, each in tensors.items() if not each.isfinite().all()]
    if bad:
        raise RuntimeError(bad)


@caused
def the_share_of_nans_is_tested():
    share = spoiled().isnan().float().mean().item()
    assert share < 0.1, "no good"


@caused
def it_is_cast_to_the_index_of_a_list():
    position = spoiled().long()[0].item()
    ["a", "b"][position]


@caused
def a_product_overflows_in_jax():
    import jax.numpy as jnp

    large = jnp.array([1e30])
    square = large * large  # culprit
    assert jnp.isfinite(square).all(), "no good"


@caused
def a_cast_overflows_in_jax():
    import jax.numpy as jnp

    narrow = jnp.array([1e5]).astype(jnp.float16)  # culprit
    np.random.default_rng(0).choice(1, p=np.array(narrow / narrow))


@caused
def python_cannot_make_an_integer_of_it():
    ratio = spoiled().mean().item()
    int(ratio * 100)


@caused
def scipy_refuses_it():
    import scipy.linalg

    scipy.linalg.solve(spoiled(2, 2).cpu().numpy() + np.eye(2), np.ones(2))


@caused
def scipy_refuses_a_temporary():
    import scipy.optimize

    scipy.optimize.linear_sum_assignment(spoiled(2, 2).cpu().numpy())


@caused
def numpy_refuses_it():
    p = spoiled().cpu().numpy()
    np.random.default_rng(0).choice(3, p=p / p.sum())


@caused
def json_refuses_it():
    json.dumps({"scores": overflowed().tolist()}, allow_nan=False)


@caused
def it_is_wrapped_in_another_exception():
    try:
        torch.multinomial(spoiled(), 1)
    except RuntimeError as error:
        raise KeyError("sampling") from error


@caused
def a_running_variance_overflows():
    norm = nn.BatchNorm1d(1).half()
    with torch.no_grad():
        norm(torch.tensor([[-3000.0], [3000.0]]).half())  # culprit
    assert norm.running_var.isfinite().all(), "no good"


@caused
def eager_jax_is_tested():
    import jax.numpy as jnp

    if jnp.isnan(spoiled_in_jax() * 2).any():
        raise FloatingPointError("no good")


@caused
def eager_jax_gives_a_number():
    value = float(spoiled_in_jax().sum())
    assert math.isfinite(value), "no good"


@caused
def eager_jax_goes_to_scipy():
    import scipy.linalg

    shifted = spoiled_in_jax() + 1
    doubled = np.array(shifted) * 2
    scipy.linalg.norm(doubled)


@caused
def eager_jax_is_tested_by_numpy():
    x = spoiled_in_jax()
    assert np.isfinite(x).all(), "no good"


@unrelated
def shapes_do_not_fit_a_mask():
    torch.ones(3) + torch.full((4,), -math.inf)


@unrelated
def shapes_do_not_fit_a_nan():
    spoiled() @ torch.ones(4)


@unrelated
def an_index_is_out_of_range_of_padded_data():
    torch.from_numpy(np.array([1.0, np.nan]))[torch.tensor([5])]


@unrelated
def a_target_is_out_of_range():
    F.cross_entropy(spoiled(2, 2), torch.tensor([0, 7]))


@unrelated
def a_nan_lies_in_the_frame():
    x = spoiled()
    print(x.sum().item())
    {}[x.shape]


@unrelated
def a_shape_is_asserted():
    x = spoiled()
    assert x.isnan().any()
    assert x.shape[0] == len(x) + 1, f"{x} has the sum {x.sum():.2f}"


@unrelated
def the_test_that_saw_it_was_another_one():
    for x in (spoiled(), torch.ones(3)):
        if x.isnan().any():
            continue
        if x.sum() > 1:
            raise ValueError("too large")


@unrelated
def the_same_test_saw_it_earlier():
    for x in (spoiled(), torch.ones(3)):
        if x.sum() > 1:
            raise ValueError("too large")


@unrelated
def the_test_leaves_nans_out():
    scores = spoiled().cpu().numpy()
    assert np.nanmean(scores) > 5, "no good"


@unrelated
def a_deliberate_inf_is_in_the_test():
    print(spoiled().tolist())
    best = math.inf
    if best > 5:
        sys.exit(1)


@unrelated
def the_likeliest_class_is_not_the_expected_one():
    assert torch.tensor([0.0, 1.0]).log().argmax() == 0, "no good"


@unrelated
def a_mask_is_tested():
    logits = torch.ones(3).masked_fill(torch.tensor([True, False, False]), -math.inf)
    assert logits.isfinite().all(), "no good"


@unrelated
def numpy_refuses_the_shapes():
    np.concatenate([spoiled().cpu().numpy(), np.ones((2, 2))])


@unrelated
def an_exit_for_another_reason():
    accuracy, loss = 0.1, spoiled().sum().item()
    if accuracy < 0.5:
        sys.exit(f"accuracy {accuracy}, loss {loss}")


@unrelated
def jax_refuses_the_shapes():
    import jax.numpy as jnp

    spoiled_in_jax() + jnp.ones(3)


@unrelated
def a_function_that_jax_compiles_raises():
    import jax
    import jax.numpy as jnp

    jax.jit(lambda x: x.reshape(5))(jnp.ones(3))


@pytest.mark.parametrize("program", CAUSED)
def test_the_line_that_made_the_value_is_blamed(program, both_paths):
    found = ending_of(program)
    assert found is not None
    assert_blames(found, "forward-nonfinite")


@pytest.mark.parametrize("program", UNRELATED)
def test_a_stop_for_another_reason_gets_no_diagnosis(program, both_paths):
    assert ending_of(program) is None


def test_an_exit_with_status_0_is_no_failure():
    with pytest.raises(SystemExit) as caught, gradpdb.record():
        if spoiled().isnan().any():
            sys.exit(0)
    assert gradpdb.diagnose(caught.value) is None


def test_a_number_that_may_come_from_two_lines_blames_neither():
    def program():
        total = spoiled().sum().item() + overflowed().sum().item()
        assert math.isfinite(total), "no good"

    found = ending_of(program)
    assert found.culprit is None and found.summary.count("test_stops.py:") == 2


def test_a_running_total_blames_the_first_bad_iteration():
    def program():
        total = 0.0
        for step in range(5):
            total += torch.tensor(1.0 - step).sqrt().item()  # culprit
        assert math.isfinite(total), "no good"

    assert_blames(ending_of(program), "forward-nonfinite", step=2)


def test_clipping_that_refuses_a_gradient():
    def program():
        w = torch.zeros(2, requires_grad=True)
        with gradpdb.ignore():
            w.sqrt().sum().backward()  # culprit
        nn.utils.clip_grad_norm_([w], 1.0, error_if_nonfinite=True)

    assert_blames(ending_of(program), "backward-nonfinite")


def test_a_backward_function_that_refuses_its_own_inner_gradient(both_paths):
    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return y.clone()

        @staticmethod
        def backward(ctx, g):
            with torch.enable_grad():
                y = torch.zeros_like(g, requires_grad=True)
                root = y.sqrt()  # culprit
            state = 0.5 * torch.autograd.grad(root, y, g)[0]
            assert torch.isfinite(state).all(), "no good"
            return state

    found = ending_of(lambda: Adjoint.apply(torch.ones(2, requires_grad=True)).sum().backward())
    assert_blames(found, "backward-nonfinite")
    assert "isfinite" in line_at(found.trail[-1])


def test_a_value_out_of_compiled_code_is_followed_into_it():
    @torch.compile(backend="eager")
    def policy(x):
        return x.log() + 1  # culprit

    found = ending_of(lambda: torch.multinomial(policy(torch.tensor([2.0, -1.0])), 1))
    assert_blames(found, "forward-nonfinite")


@pytest.mark.parametrize("stop", ["sample", "exit"])
def test_a_watched_step_is_run_again_to_explain_it(stop):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @gradpdb.watch(model, optimizer)
    def step(x):
        scaled = x / x.std()  # culprit
        mean = model(scaled)
        if stop == "exit" and not math.isfinite(mean.sum().item()):
            sys.exit(1)
        torch.distributions.Normal(mean, 1.0).log_prob(x).sum().backward()
        optimizer.step()

    step(torch.tensor([1.0, 2.0]))
    with pytest.raises((ValueError, SystemExit)) as caught:
        step(torch.zeros(2))
    found = gradpdb.diagnose(caught.value)
    assert_blames(found, "forward-nonfinite")
    assert found.summary.startswith("in step 2, ")


def test_a_watched_step_is_not_run_again_for_an_unrelated_error():
    model, calls = nn.Linear(2, 2), []

    @gradpdb.watch(model)
    def step():
        calls.append(print("once"))
        model(torch.ones(3))

    with pytest.raises(RuntimeError) as caught:
        step()
    assert (gradpdb.diagnose(caught.value), len(calls)) == (None, 1)
