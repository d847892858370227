"""NaN made by plain numpy code is traced through numpy's warning, and only with proof."""

# ruff: noqa: RET504
import pytest

pytest.importorskip("autograd")

import autograd.numpy as np
from autograd import grad
from support import assert_blames, diagnosis_of

FORWARD = "forward-nonfinite"
pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture(autouse=True)
def numpy_warns(numpy_is_quiet, recwarn):
    with np.errstate(all="warn"):
        yield


def squared_error(w, data):
    return np.sum(np.dot(data, w) ** 2)


def table(rows=6):
    return np.column_stack([np.random.RandomState(0).randn(rows, 2), np.ones(rows)])


def test_an_optimizers_step():
    def program():
        w = np.ones(3)
        for step in range(5):
            g = grad(squared_error)(w, table() * [1, 1, step != 2])
            direction = g / np.sqrt(g * g)  # culprit
            w = w - 0.1 * direction

    diagnosis = diagnosis_of(program)
    assert_blames(diagnosis, FORWARD, step=2)
    assert diagnosis.culprit.op == "divide"
    assert "w already held NaN at [2]" in diagnosis.trail[1].what


@pytest.mark.parametrize("style", ["comprehension", "item", "in place"])
def test_a_step_on_a_dict_of_parameters(style):
    def comprehension(params, grads):
        return {key: params[key] - grads[key] / abs(grads[key]) for key in params}  # culprit

    def item(params, grads):
        for key in params:
            params[key] = params[key] - grads[key] / abs(grads[key])  # culprit
        return params

    def in_place(params, grads):
        for key in params:
            params[key] -= grads[key] / abs(grads[key])  # culprit
        return params

    update = {"comprehension": comprehension, "item": item, "in place": in_place}[style]

    def program():
        params = {"a": np.full(2, 5.0), "b": np.ones(2)}
        for _ in range(3):
            grads = grad(lambda p: np.sum(p["a"] ** 2 + p["b"] ** 2))(params)
            params = update(params, grads)

    assert_blames(diagnosis_of(program), FORWARD)


@pytest.mark.parametrize("rows", [6, 1000])
@pytest.mark.parametrize("batch", [slice(None), slice(2, 4), [4, 1]])
def test_data_that_was_standardised(batch, rows):
    def standardise(raw):
        centred = raw - raw.mean(axis=0)
        scaled = centred / raw.std(axis=0)  # culprit
        return scaled * 2

    def program():
        data = standardise(table(rows))
        grad(squared_error)(np.ones(3), data[batch])

    assert_blames(diagnosis_of(program), FORWARD)


def test_an_inf_that_plain_code_turned_into_nan():
    def program():
        counts = table() - 1
        inverse = 1 / counts  # culprit
        data = inverse * counts
        grad(squared_error)(np.ones(3), data)

    assert_blames(diagnosis_of(program), FORWARD)


def masked_log(p):
    return np.where(p > 0, np.log(p), 0.0)


def cleaned_then_missing():
    data = masked_log(table())
    data[1, 1] = np.nan
    return data


def cleaned_plus_missing():
    missing = np.full(3, np.nan)
    data = masked_log(table()) + missing
    return data


def missing_all_along():
    data = table()
    data[0, 0] = np.nan
    data = np.where(data > 0, np.log(data), data)
    return data


def cleaned_in_place_then_missing():
    data = np.log(table())
    data[data != data] = 0
    data[1, 1] = 1e308 * 10 * 0
    return data


def replaced():
    data = np.log(table())
    data = np.array([[1.0, 2.0, 1e308 * 10 * 0]])
    return data


def missing_elsewhere():
    unused = np.log(table())  # noqa: F841
    data = table()
    data[2, 0] = np.nan
    return data


@pytest.mark.parametrize(
    "load",
    [
        cleaned_then_missing,
        cleaned_plus_missing,
        missing_all_along,
        missing_elsewhere,
        cleaned_in_place_then_missing,
        replaced,
    ],
)
def test_a_warning_about_another_value_is_not_blamed(load):
    def loss(w, data):
        return np.sum(np.dot(data, w))  # culprit

    diagnosis = diagnosis_of(lambda: grad(loss)(np.ones(3), load()))
    assert_blames(diagnosis, FORWARD)
    assert "data that came in bad" in diagnosis.summary
