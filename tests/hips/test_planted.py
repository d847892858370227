"""Random programs with one planted fault, among decoys. The fault's line and step are known."""

import random

import pytest

pytest.importorskip("autograd")

import autograd.numpy as np
from autograd import grad, value_and_grad
from support import diagnosis_of

import gradpdb

SOUND = [
    "h = np.tanh(h)",
    "h = np.sin(np.dot(h, params['w']))",
    "h = h * params['b'] + 0.1",
    "h = h - np.mean(h, axis=1, keepdims=True) + params['b']",
    "h = np.concatenate([h[:, 2:], h[:, :2]], axis=1)",
    "h = h[::-1] + 0.5 * h",
    "h = np.reshape(h.T, h.shape)",
    "h = np.cumsum(h, axis=1) / 4",
    "h = np.einsum('ij,jk->ik', h, params['w']) / 2",
    "h = np.stack([h, -h])[0]",
    "h = h / np.sqrt(np.sum(h * h, axis=0) + 1.0)",
    "h = np.logaddexp(h, 0.0)",
]
#: Each makes NaN or inf, and keeps it out of the loss and of the gradient.
DECOYS = [
    "h = h + np.where(h > 50, np.log(h - 50), 0.0)",
    "h = h + np.exp(np.where(spot > 0, -np.inf, np.tanh(h)))",
    "h = h + np.nan_to_num(np.log(-1 - h * h))",
    "h = np.concatenate([np.log(-1 - h * h), h])[len(h) :]",
    "unused = np.sqrt(-1 - h * h)",
]
#: `u` is positive, except at one element of one step, where it is exactly 0.
FAULTS = [
    ("backward-nonfinite", "v = np.sqrt(u)", "h = h + v"),
    ("backward-nonfinite", "v = u**0.3", "h = h * v"),
    ("backward-nonfinite", "v = np.arccos(1 - u / 4)", "h = h - v"),
    ("backward-nonfinite", "v = np.linalg.norm(u[:, :, None], axis=2)", "h = h + v"),
    ("backward-nonfinite", "v = np.log(u)", "h = h + np.where(u > 0, u * v, 0.0)"),
    ("backward-nonfinite", "v = np.sqrt(u - 0.5)", "h = h + np.where(u > 0.5, v * v, 0.0)"),
    ("forward-nonfinite", "v = np.log(u - 0.5)", "h = h + v"),
    ("forward-nonfinite", "v = 1 / u", "h = h + v * u"),
    ("forward-nonfinite", "v = np.exp(800 * (u == 0) + u)", "h = h + np.sin(v)"),
]


def generate(rng):
    """Returns the module's source, the fault's kind and its line."""
    kind, fault, use = rng.choice(FAULTS)
    body = [*rng.choices(SOUND, k=rng.randrange(2, 8)), *rng.sample(DECOYS, rng.randrange(3))]
    rng.shuffle(body)
    at = rng.randrange(len(body) + 1)
    body[at:at] = ["u = (1 + np.tanh(h) ** 2) * (1 - spot * (t == when))", fault, use]
    head = ["def loss(params, h, spot, when):", "    h = h * params['b']", "    for t in range(4):"]
    lines = [*head, *(f"        {line}" for line in body), "    return np.sum(h**2)"]
    return "\n".join(lines), kind, len(head) + at + 2


@pytest.mark.parametrize("seed", range(6))
def test_planted_faults_are_found_and_their_absence_is_silent(seed):
    rng = random.Random(seed)
    for _ in range(20):
        source, kind, line = generate(rng)
        module = {"np": np}
        exec(compile(source, "planted.py", "exec"), module)
        numbers = np.random.RandomState(rng.randrange(1000))
        rows = rng.choice([3, 3, 200])  # 200 rows are too many to keep outside the budget
        params = {"w": numbers.randn(4, 4) / 2, "b": numbers.uniform(0.5, 1, 4)}
        spot = np.zeros((rows, 4))
        spot[rng.randrange(rows), rng.randrange(4)] = 1
        args, when = (params, numbers.randn(rows, 4), spot), rng.randrange(4)
        budget = rng.choice([None, 0])

        found = diagnosis_of(lambda: grad(module["loss"])(*args, when), budget=budget)  # noqa: B023
        culprit = found.culprit
        assert (found.kind, culprit.line, culprit.locals["t"]) == (kind, line, str(when)), (
            f"{source}\n{found}"
        )

        plain = value_and_grad(module["loss"])(*args, -1)
        with gradpdb.record(budget=budget):
            recorded = value_and_grad(module["loss"])(*args, -1)
        assert recorded[0] == plain[0]
        assert all(recorded[1][key].tobytes() == plain[1][key].tobytes() for key in params)
