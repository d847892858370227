"""A dump gives the same answers as the failure that it was saved from."""

from pathlib import Path

import numpy as np
import pytest
from support import failure_of, python, write

from gradpdb.model import Absent, blamed_frame, brief, summarize
from gradpdb.report import dump

#: Written by gradpdb 0.1.0 from the program that it holds. Never write it again: every later
#: version must open it.
KEPT = Path(__file__).with_name("format1.dump")


def at_prompt(*args, commands, **settings):
    options = [word for command in commands for word in ("-c", command)]
    return python("-m", "gradpdb", *options, *args, **settings)


def without_frameworks(folder):
    for name in ("torch", "jax", "autograd"):
        write(folder, "raise ImportError('not installed')", f"{name}.py")
    return {"PYTHONPATH": str(folder)}


def test_the_kept_dump_of_format_1(tmp_path):
    failure = dump.load(KEPT)
    diagnosis, graph, frame = failure.diagnosis, failure.graph, failure.culprit.stack[-1]
    assert (diagnosis.kind, diagnosis.culprit.op) == ("backward-nonfinite", "power")
    assert (frame.file, frame.text) == ("fit.py", "total = total + np.sum(x**power) * spring.k")
    assert len(diagnosis.levels) == 2 and graph.parent(failure.node) == failure.culprit.node
    assert (frame.locals["power"], frame.locals["x"].tolist()) == (1.5, [0.25, 0.0, 1.0])
    assert frame.locals["spring"].k == 2.0
    assert np.isnan(graph.grads(failure.node).grad_in[0]).tolist() == [False, True, False]
    assert graph.saved(failure.culprit.node)["ans"].tolist() == [0.125, 0.0, 1.0]
    assert repr(frame.globals["SAMPLES"]) == (
        "{'numbers': [None, True, 1180591620717411303424, inf, 1j, 2.5], 'bytes': b'\\xff', "
        "'spans': (range(0, 3), slice(1, None, None)), 'sets': [{1}, frozenset({2}), deque([3])], "
        "'point': (1, 2), 'waves': array([0.+1.j]), 'password': <secret, left out>, "
        "'narrow': array([1.5], dtype=float32) (bfloat16 in the program), "
        "'hollow': <float64[100000, 100000], not in the dump>}"
    )
    commands = ["p power, float(np.max(x))", "child", "grads", "parent", "up", "list"]
    run = at_prompt("--open", KEPT, commands=commands, env=without_frameworks(tmp_path))
    assert "(1.5, 1.0)" in run.stdout and "hessian(energy)" in run.stdout, run.stderr
    assert "***" not in run.stdout


def same_value(live, saved):
    if (value := summarize(live)) is not None and value.data is not None:
        return brief(saved) == brief(live) and np.array_equal(saved, value.data, equal_nan=True)
    return type(live) not in (int, str, type(None), Absent) or saved == live


def assert_same_stack(live, saved):
    def place(frame):
        return frame.file, frame.line, frame.function, frame.owner, frame.span, frame.text

    assert list(map(place, saved)) == list(map(place, live))
    if (frame := blamed_frame(live)) is not None:
        other = blamed_frame(saved)
        assert (list(other.locals), other.notes) == (list(frame.locals), frame.notes)
        assert all(same_value(value, other.locals[name]) for name, value in frame.locals.items())


def assert_round_trip(live, path):
    dump.save(live, path)
    saved = dump.load(path)
    assert saved.diagnosis == live.diagnosis
    assert_same_stack(live.call, saved.call)
    assert_same_stack(live.raised, saved.raised)
    todo = [(live.node, saved.node)]
    for one, other in zip([live.culprit, *live.sites], [saved.culprit, *saved.sites], strict=True):
        assert (one is None) == (other is None)
        if one is not None:
            assert_same_stack(one.stack, other.stack)
            assert all(same_value(value, other.values[name]) for name, value in one.values.items())
            todo.append((one.node, other.node))
    seen, a, b = set(), live.graph, saved.graph
    while todo:
        one, other = todo.pop()
        assert (one and one.label) == (other and other.label)
        if one is None or one in seen:
            continue
        seen.add(one)
        assert_same_stack(a.stack(one), b.stack(other))
        assert repr(a.gradient_size(one)) == repr(b.gradient_size(other))
        assert all(same_value(v, b.saved(other)[name]) for name, v in a.saved(one).items())
        for first, second in zip(a.grads(one) or (), b.grads(other) or (), strict=True):
            assert all(same_value(*pair) for pair in zip(first, second, strict=True))
        todo += zip(a.inputs(one), b.inputs(other), strict=True)
        todo += zip(a.outputs(one), b.outputs(other), strict=True)
        todo.append((a.parent(one), b.parent(other)))
    return len(seen)


def test_autograd_failures(path):
    autograd = pytest.importorskip("autograd")
    anp = autograd.numpy

    def energy(x):
        for power in (2.0, 1.5):
            x = x**power if power < 2 else x
        return anp.sum(x)

    def second_order():
        with np.errstate(all="ignore"):
            autograd.hessian(energy)(np.array([1.0, 0.0]))

    def raises():
        with np.errstate(all="raise"):
            autograd.grad(lambda x: anp.sum(anp.sqrt(x)))(np.zeros(2))

    assert assert_round_trip(failure_of(second_order), path) > 5
    assert assert_round_trip(failure_of(raises), path) == 3


def test_torch_failures(path):
    torch = pytest.importorskip("torch")

    def root():
        layer = torch.nn.Linear(2, 2, bias=False, dtype=torch.bfloat16)
        h = layer(torch.zeros(3, 2, dtype=torch.bfloat16))
        (h * h).sum(-1).sqrt().sum().backward()

    def in_place():
        y = torch.ones(2, requires_grad=True).exp()
        y.add_(1)
        y.sum().backward()

    def hook():
        y = torch.ones(2, requires_grad=True).exp()
        y.register_hook(lambda grad: 1 / 0)
        y.sum().backward()

    def cut():
        torch.ones(2, requires_grad=True).detach().sum().backward()

    sizes = [assert_round_trip(failure_of(each), path) for each in (root, in_place, hook, cut)]
    assert sizes[0] > 4


def test_a_jax_failure(path):
    jax = pytest.importorskip("jax")

    def loss(x):
        def step(carry, t):
            return carry + jax.numpy.sqrt((x - t) ** 2), None

        return jax.lax.scan(step, 0.0, jax.numpy.arange(4.0))[0]

    failure = failure_of(lambda: jax.grad(loss)(2.0))
    assert assert_round_trip(failure, path) > 1
    assert dump.load(path).diagnosis.culprit.position == [2]


def test_the_edge_of_a_large_graph_says_so(path):
    autograd = pytest.importorskip("autograd")

    def loss(x):
        for _ in range(1000):
            x = autograd.numpy.sin(x)
        return autograd.numpy.sqrt(x)

    with np.errstate(all="ignore"):
        dump.save(failure_of(lambda: autograd.grad(loss)(np.array(0.0))), path)
    failure = dump.load(path)
    chain = [failure.node]
    while inputs := failure.graph.inputs(chain[-1]):
        chain += inputs
    assert 50 < len(chain) < 200 and chain[-1].name == "1 more, not in the dump"


PROGRAMS = {
    "autograd": """
        import autograd.numpy as np
        from autograd import grad
        SHIFT = 2.0

        def distance(x, t):
            d = x - t
            return np.sqrt(np.sum(d * d))

        def loss(x):
            total = 0.0
            for t in range(4):
                total = total + distance(x, t)
            return total

        grad(loss)(np.full(3, SHIFT))
    """,
    "torch": """
        import torch
        SHIFT = 2.0

        def distance(x, t):
            d = x - t
            return (d * d).sum().sqrt()

        x, total = torch.full([3], SHIFT, requires_grad=True), 0.0
        for t in range(4):
            total = total + distance(x, t)
        total.backward()
    """,
}


@pytest.mark.parametrize("framework", PROGRAMS)
def test_the_same_prompt_without_the_script_or_the_framework(framework, path, tmp_path):
    pytest.importorskip(framework)
    script = write(tmp_path, PROGRAMS[framework])
    commands = ["p t, SHIFT, d.tolist()", "ll", "where", "saved", "grads", "inputs", "outputs"]
    commands += ["trail", "goto 2", "origin", "up", "p t", "levels", "why"]
    live = at_prompt("--dump", path, script, commands=commands)
    script.unlink()
    saved = at_prompt("--open", path, commands=commands, env=without_frameworks(tmp_path / "bare"))
    assert "(2, 2.0, [0.0, 0.0, 0.0])" in live.stdout, live.stderr
    assert saved.stdout == live.stdout
