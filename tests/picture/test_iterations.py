"""A fold's repeat count is that of the program's loop, and without a loop there is none."""

import pytest
from support import failure_of

from gradpdb.report.picture.plot import plot
from gradpdb.report.picture.scene import Director

torch = pytest.importorskip("torch")


def bend(x):
    return (x * 0.9).tanh().sin()


def equal_ops_on_a_line(x):
    for _ in range(31):
        x = (x * 0.9 * 0.9 * 0.9).tanh()
    return x


def a_helper_called_thrice(x):
    for _ in range(31):
        x = bend(bend(bend(x)))
    return x


def no_counter(x):
    for factor in [0.5] * 31:
        x = bend(bend(bend(x * factor)))
    return x


def a_cell_in_a_while_loop(x):
    state, left, weights = (x, x), 31, (torch.ones(8, 2), torch.ones(8, 2))
    while left:
        state, left = torch.lstm_cell(x.detach(), state, *weights), left - 1
    return state[0]


def nested_loops(x):
    for _ in range(31):
        for _inner in range(3):
            x = bend(x)
    return x


def a_branch(x):
    for t in range(31):
        x = bend(x)
        if t % 2:
            x = x.cos()
    return x


def a_counter_that_repeats(x):
    for width in [2] * 20 + [3] * 11:
        x = bend(x / width)
    return x


def no_loop(x):
    x = bend(bend(bend(bend(x))))
    x = bend(bend(bend(bend(x))))
    x = torch.lstm_cell(x, (x, x), torch.ones(8, 2), torch.ones(8, 2))[0]
    return x * 2 * 3 * 4 * 5 * 6 * 7 * 8 * 9


def derivatives_of_no_loop(x):
    y = bend(x)
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y


def director_of(body):
    """The culprit lies so far from the body that no part of that is drawn singly."""

    def program():
        x = torch.ones(1, 2, requires_grad=True)
        (body(x) * 0).abs().neg().exp().log().sin().tan().sqrt().sum().backward()

    failure = failure_of(program)
    return Director(failure.graph, None, failure)


def counts(director):
    return {box.title.partition("×")[2] for box in director.overview().boxes} - {""}


@pytest.mark.parametrize(
    "body",
    [
        equal_ops_on_a_line,
        a_helper_called_thrice,
        no_counter,
        a_cell_in_a_while_loop,
        nested_loops,
        a_branch,
        a_counter_that_repeats,
    ],
)
def test_a_loop_of_31_iterations(body):
    assert counts(director_of(body)) == {"31"}


@pytest.mark.parametrize("body", [no_loop, derivatives_of_no_loop])
def test_a_graph_with_no_loop_shows_no_count(body):
    director = director_of(body)
    assert any(box.is_fold for box in director.overview().boxes)
    assert not counts(director)


def a_counted_while_loop(x):
    step = 0
    while step < 31:
        x = bend(x)
        step += 1
    return x


@pytest.mark.parametrize(
    ("body", "last"), [(a_counted_while_loop, "step = 30"), (no_counter, "run 93 of 93")]
)
def test_a_node_is_named_by_its_counter_or_else_by_its_number(body, last):
    director = director_of(body)
    nodes = [director.survey.nodes[key] for key in director.survey.order]
    assert director.iterations.names([n for n in nodes if n.name == "TanhBackward0"])[-1] == last


def test_the_points_of_a_scan_name_their_iteration():
    jax = pytest.importorskip("jax")

    def loss(x):
        def step(h, _):
            return h * 1e8, None

        return jax.lax.scan(step, x, length=6)[0]

    failure = failure_of(lambda: jax.grad(loss)(1e-30))
    director = Director(failure.graph, None, failure)
    chart = plot(director.survey, director.iterations).chart
    assert chart.columns[0].text.startswith("iteration = 5: 1e+08 at mul")
    assert [label for _, label in chart.marks] == [f"iteration = {n}" for n in range(5, -1, -1)]
