"""Recording changes nothing, and every setting and scope works with autograd."""

import gc
import threading
import tracemalloc
import warnings
import weakref

import pytest

pytest.importorskip("autograd")

import autograd
import autograd.numpy as np
from autograd import deriv, elementwise_grad, grad, grad_and_aux, hessian, jacobian
from autograd.extend import defvjp, primitive
from autograd.misc.fixed_points import fixed_point
from autograd.tracer import getval
from support import EXAMPLES, assert_blames, diagnosis_of, failure_of, line_at, python, write

import gradpdb
from gradpdb.model import Absent, blamed_frame
from gradpdb.runtime import session


def root(x):
    return np.sum(np.sqrt(x))  # culprit


def network(params, data):
    h = data
    for w in params:
        h = np.tanh(np.dot(h, w)) * (np.random.rand(*h.shape) > 0.1)
    return np.sum(h[::2] ** 2) + np.sum(np.where(h > 0, h, -np.inf) > 0)


def newton_root(a):
    return fixed_point(lambda a: lambda x: (x + a / x) / 2, a, 1.0, lambda x, y: abs(x - y), 1e-9)


def healthy_results():
    np.random.seed(0)
    params, data = [np.random.randn(30, 30) for _ in range(3)], np.random.randn(40, 30)
    mask = np.array([0.0, -np.inf, 0.0])
    results = [
        *grad(network)(params, data),
        hessian(lambda x: np.sum(np.sin(x[1:]) * x[:-1]))(np.arange(4.0)),
        deriv(grad(np.tanh))(0.3),
        grad(grad(newton_root))(2.0),
        jacobian(lambda x: x + mask)(np.ones(3)),
        jacobian(lambda x: x - np.array([1.0, np.nan]))(np.ones(2)),
        *grad_and_aux(lambda x: (np.sum(x), x + mask))(np.ones(3)),
        grad(lambda x: np.sum(x * 1e200))(np.full(3, 1e-200)),
        np.random.rand(),
    ]
    return [np.asarray(result).tobytes() for result in results]


def test_healthy_programs_give_the_same_bits():
    with gradpdb.record():
        recorded = healthy_results()
    assert recorded == healthy_results()


def test_an_inner_gradient_that_is_masked_afterwards_is_healthy():
    def outer(scale):
        slopes = elementwise_grad(lambda x: np.sqrt(x) + scale * x)(np.array([0.0, 4.0]))
        return slopes[1] ** 2

    with gradpdb.record():
        assert grad(outer)(1.0) == 2.5


@pytest.mark.parametrize("scale", [1e-200, 1e200, np.float32(1e-30), np.float32(1e30)])
def test_measuring_trips_no_floating_point_error(scale):
    x = np.ones(3, np.result_type(scale))
    with np.errstate(all="raise"), warnings.catch_warnings(action="error"), gradpdb.record():
        assert grad(lambda x: np.sum(x * scale))(x)[0] == scale
        assert set(np.geterr().values()) == {"raise"}


def test_the_programs_warnings_are_the_same():
    def warned():
        with warnings.catch_warnings(record=True) as caught, np.errstate(all="warn"):
            warnings.simplefilter("default")
            for _ in range(2):
                grad(lambda x: np.sum(np.dot(np.sqrt(x), np.ones((2, 2)))))(np.array([-1.0, 0]))
        return [(str(each.message), each.filename, each.lineno) for each in caught]

    with gradpdb.record(keep_going=True):
        warned()  # the first report imports libraries, which add warning filters of their own
        recorded = warned()
    assert recorded == warned() != []


def test_switching_off_restores_autograd():
    before = autograd.core.VJPNode, autograd.core.backward_pass, dict(vars(warnings))
    with gradpdb.record():
        pull, _ = autograd.make_vjp(root)(np.zeros(1))
    assert (autograd.core.VJPNode, autograd.core.backward_pass, vars(warnings)) == before
    assert pull(1.0)[0] == np.inf


def test_recording_may_start_or_end_inside_the_traced_function():
    def ends(x):
        gradpdb.disable()
        return np.sum(np.sqrt(x) * (x >= 0))

    gradpdb.enable()
    assert grad(ends)(np.zeros(1))[0] == np.inf

    with pytest.raises(gradpdb.NonFiniteGradientError, match="not known") as caught:
        grad(lambda x: gradpdb.enable() or root(x))(np.zeros(1))
    gradpdb.disable()
    assert gradpdb.diagnose(caught.value).culprit is None


def test_a_step_frees_its_graph_without_the_garbage_collector():
    watched = []

    def loss(x):
        states = [x]
        for _ in range(50):  # a list too long to be copied into snapshots
            states.append(np.tanh(states[-1]))
        watched.append(weakref.ref(getval(states[1])))
        return np.sum(states[-1])

    gc.disable()
    try:
        with gradpdb.record():
            for _ in range(3):
                grad(lambda x: np.sum(grad(loss)(x)))(np.ones(3))
                grad(loss)(np.ones(3))
            assert [reference() for reference in watched[:-1]] == [None] * 5
    finally:
        gc.enable()


def test_memory_does_not_grow():
    params, data = [np.eye(30)] * 2, np.ones((40, 30))
    with gradpdb.record(budget="100KB"):
        tracemalloc.start()
        sizes = []
        for _ in range(3):
            for _ in range(60):
                grad(network)(params, data)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    # A leak shows in both rounds. One of the interpreter's tables may double in either.
    assert min(sizes[2] - sizes[1], sizes[1] - sizes[0]) < 75_000  # one step's arrays take more


@pytest.mark.parametrize(
    ("check", "x", "fails"),
    [("nan", 0.0, False), ("nan", -1.0, True), ("inf", 0.0, True), ("inf", -1.0, False),
     ("none", 0.0, False), ("none", -1.0, False)],
)  # fmt: skip
def test_check(check, x, fails):
    if fails:
        assert "# culprit" in line_at(diagnosis_of(lambda: grad(root)(x), check=check).culprit)
    else:
        with gradpdb.record(check=check):
            assert not np.isfinite(grad(root)(np.array(x)))


def test_a_predicate_gets_plain_gradients():
    seen = []

    def too_large(node, grad_in, grad_out):
        seen.append((node.name(), type(grad_in[0]), type(grad_out[0])))
        return any(np.max(np.abs(each)) > 100 for each in grad_in)

    def loss(x):
        steep = 1000 * x  # culprit
        return np.sum(np.sin(steep[:1]))

    assert_blames(diagnosis_of(lambda: grad(loss)(np.zeros(2)), check=too_large), "filter")
    assert seen == [(op, np.ndarray, np.ndarray) for op in ("sum", "sin", "index", "multiply")]


def test_keep_going_reports_a_line_once_and_returns_the_gradient(capsys):
    with gradpdb.record(keep_going=True):
        results = [grad(root)(np.array([x])) for x in (0.0, 0.0, -1.0, 4.0)]
    assert str(np.concatenate(results).tolist()) == "[inf, inf, nan, 0.25]"
    assert capsys.readouterr().err.count("gradpdb: ") == 1


def test_ignore():
    with gradpdb.record():
        with gradpdb.ignore():
            assert grad(root)(np.zeros(1))[0] == np.inf
        with pytest.raises(gradpdb.NonFiniteGradientError):
            grad(root)(np.zeros(1))


def test_underflow_opens_the_iteration_that_made_the_node():
    def loss(h):
        for t in range(40):
            h = np.sin(h * 1e-10 + 1e-9)  # culprit
        return np.sum(h)

    with np.errstate(all="raise"), pytest.raises(FloatingPointError) as caught, gradpdb.record():
        grad(loss)(np.ones(2))
    assert str(caught.value) == "underflow encountered in multiply"
    diagnosis = gradpdb.diagnose(caught.value)
    assert_blames(diagnosis, "backward-error", t=9)
    assert "the gradient shrank from 1.0" in diagnosis.trail[0].what


def test_an_error_in_a_users_rule_has_both_stacks():
    def rule(g):
        attempts = 3
        raise KeyError(attempts)

    double = primitive(lambda x: 2 * x)
    defvjp(double, lambda ans, x: rule)

    def loss(x):
        return np.sum(double(x))  # culprit

    failure = failure_of(lambda: grad(loss)(np.ones(2)))
    assert_blames(failure.diagnosis, "backward-error")
    assert (failure.raised[-1].function, failure.raised[-1].locals["attempts"]) == ("rule", 3)


def test_a_rule_that_returns_the_wrong_shape_is_in_the_trail():
    head = primitive(lambda x: x[:2])
    defvjp(head, lambda ans, x: lambda g: g)

    def loss(x):
        waves = np.sin(x)
        return np.sum(head(waves))

    diagnosis = diagnosis_of(lambda: grad(loss)(np.ones(3)))
    assert diagnosis.kind == "backward-error"
    assert "float64[2] for an operand of float64[3]" in diagnosis.trail[0].what
    assert "head(waves)" in line_at(diagnosis.trail[0])


def test_an_error_in_the_forward_pass_is_not_ours():
    with np.errstate(all="raise"), pytest.raises(FloatingPointError) as caught, gradpdb.record():
        grad(root)(-np.ones(1))
    assert gradpdb.diagnose(caught.value) is None


def test_forward_stack_across_levels():
    stacks = []
    probe = primitive(lambda x: x)
    defvjp(probe, lambda ans, x: lambda g: stacks.append(gradpdb.forward_stack()) or probe(g * x))

    def curve(x):
        return probe(x)  # forward

    with gradpdb.record():
        assert gradpdb.forward_stack() == []
        grad(grad(curve))(2.0)
    assert [len(stack) for stack in stacks] == [1, 2]
    assert all("# forward" in line_at(stack[-1]) for stack in stacks)


def test_locals_are_plain_and_of_their_moment():
    def loss(params):
        buffer, states = np.zeros(2), []
        for t in range(40):
            buffer[:] = t
            states.append(params["w"] * 1.0)
            pair = (states[-1], {"gap": np.sqrt(params["w"] * (t != 35))})
            states[-1] = states[-1] + pair[1]["gap"]
        return np.sum(sum(states))

    failure = failure_of(lambda: grad(lambda p: np.sum(grad(loss)(p)["w"]))({"w": np.ones(2)}))
    variables = blamed_frame(failure.culprit.stack).locals
    assert variables["buffer"].tolist() == [35, 35]
    assert len(variables["states"]) == 36
    arrays = [variables["params"]["w"], *variables["states"], variables["pair"][1]["gap"]]
    assert {type(array) for array in arrays} == {np.ndarray}


def test_the_graph():
    def loss(x):
        wide = np.outer(x, np.ones(1000)) + 1.0
        doubled = 2 * x
        return np.sum(np.sqrt(doubled)) + np.sum(wide)

    failure = failure_of(lambda: grad(loss)(np.array([0.0, 2.0])), budget=0)
    graph, node = failure.graph, failure.culprit.node
    (product,), (total,) = graph.inputs(node), graph.outputs(node)
    (leaf,) = graph.inputs(product)
    assert [node.name, product.name, total.name, leaf.leaf] == ["sqrt", "multiply", "sum", "x"]
    assert graph.outputs(total) == graph.roots()
    assert graph.grads(node).grad_in[0].tolist() == [np.inf, 0.25]
    assert graph.grads(node).grad_out[0].tolist() == [1, 1]
    assert (graph.gradient_size(node), graph.gradient_size(total)) == (np.inf, np.sqrt(2))
    assert {k: v.tolist() for k, v in graph.saved(node).items()} == {"arg0": [0, 4], "ans": [0, 2]}
    assert graph.origin(product) == (__file__, blamed_frame(graph.stack(product)).line)
    assert isinstance(graph.real(node), autograd.core.VJPNode) and graph.parent(node) is None
    outer = next(each for each in graph.outputs(leaf) if each.name == "outer")
    assert isinstance(graph.saved(outer)["ans"], Absent)
    assert isinstance(graph.grads(outer).grad_out[0], Absent)


def test_locating_a_box_and_listening_to_nodes():
    heard = []

    def loss(x):
        y = np.exp(x)
        graph, node = session.locate(y)
        heard.append(blamed_frame(graph.stack(node)).text)
        return np.sum(y)

    with gradpdb.record():
        session.node_listener = lambda graph, node: heard.append(graph.grads(node).grad_out[0].size)
        grad(loss)(np.ones(3))
    assert heard == ["y = np.exp(x)", 1, 3, 3]


def test_threads_keep_their_own_passes():
    # autograd's own count of nested traces is not thread-safe, so each thread has a single level.
    barrier, found = threading.Barrier(2), {}
    meet = primitive(lambda x: x)
    defvjp(meet, lambda ans, x: lambda g: (barrier.wait(60), g)[1])

    def work(start):
        def loss(x):
            return np.sum(meet(np.sqrt(x + start)))  # culprit

        try:
            with np.errstate(all="ignore"):
                found[start] = grad(loss)(np.zeros(1)).tolist()
        except gradpdb.NonFiniteGradientError as error:
            found[start] = gradpdb.diagnose(error)

    with gradpdb.record():
        threads = [threading.Thread(target=work, args=(start,)) for start in (0, 1)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert_blames(found[0], "backward-nonfinite", start=0)
    assert found[1] == [0.5]


def test_private_names_are_where_we_expect_them():
    from gradpdb.backends.autograd import internals

    internals.check()
    failure = failure_of(lambda: grad(lambda scale, points: root(points), 1)(1, np.zeros(1)))
    assert failure.diagnosis.trail[-1].what.endswith("points"), "make_vjp's frame changed"


def test_a_changed_autograd_runs_unrecorded(tmp_path):
    script = """
        import autograd, autograd.numpy as np, gradpdb
        original = autograd.core.backward_pass
        autograd.core.backward_pass = lambda g, end, extra=None: original(g, end)
        with gradpdb.record():
            print(autograd.grad(np.sqrt)(np.array(0.0)))
    """
    run = python(write(tmp_path, script))
    assert (run.returncode, run.stdout) == (0, "inf\n")
    assert "not supported" in run.stderr


def test_the_prompt_without_torch_or_jax(tmp_path):
    for name in ("torch", "jax", "scipy"):
        write(tmp_path, "raise ImportError('not installed')", f"{name}.py")
    commands = ["p mode, type(x).__name__", "child", "parent", "p power"]
    options = [word for command in commands for word in ("-c", command)]
    script = EXAMPLES / "autograd_second_order.py"
    run = python("-m", "gradpdb", *options, script, env={"PYTHONPATH": str(tmp_path)})
    assert run.returncode == 1, run.stderr
    assert "(1, 'ndarray')" in run.stdout and run.stdout.endswith("1.5\n"), run.stdout


@pytest.mark.parametrize(
    ("name", "words"), [("underflow", "FloatingPointError"), ("where", "starting in log")]
)
def test_examples(name, words):
    run = python("-m", "gradpdb", EXAMPLES / f"autograd_{name}.py")
    assert run.returncode == 1 and words in run.stderr.partition("gradpdb: ")[2], run.stderr
