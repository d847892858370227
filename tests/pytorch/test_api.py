"""The Python API: scopes nest, and leave torch as they found it."""

import asyncio
import gc
import pickle
import pkgutil
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_blames, diagnosis_of, line_at, python, write
from torch.utils._python_dispatch import TorchDispatchMode

import gradpdb
from gradpdb import NonFiniteGradientError


def bad_step():
    w = torch.zeros(2, requires_grad=True)
    w.sqrt().sum().backward()  # culprit
    return w.grad


def state_of_the_process():
    owners = [
        *(torch, torch.autograd, torch.fx.traceback, torch.utils, torch.jit._trace, torch.Tensor),
        *(
            torch.nn.Parameter,
            torch.autograd.forward_ad,
            torch.amp.GradScaler,
            threading.Thread,
            sys.modules["torch.optim.adam"],
        ),
    ]
    return (
        [{name: id(value) for name, value in vars(owner).items()} for owner in owners],
        torch._C.is_anomaly_enabled(),
        torch._C.is_anomaly_check_nan_enabled(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::linalg_svdvals", "AutogradCPU"),
        [list(each) for each in (sys.meta_path, gc.callbacks, [gc.collect], warnings.filters)],
        (sys.excepthook, sys.breakpointhook, sys.gettrace()),
    )


def test_switched_off_nothing_is_left_behind():
    def inplace():
        torch.ones(1, requires_grad=True).exp().add_(1).backward()

    diagnosis_of(bad_step), diagnosis_of(inplace)  # imports are not leftovers
    before = state_of_the_process()
    for program in (bad_step, inplace):
        diagnosis_of(program)
        assert state_of_the_process() == before
    assert bad_step().isinf().all()
    assert torch.ones(1, requires_grad=True).exp().grad_fn.metadata == {}


def test_scopes_open_and_close_while_other_threads_compute():
    def compute():
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout())
        while not done.is_set():
            model(torch.ones(64, 64)).sum().backward()

    done = threading.Event()
    with ThreadPoolExecutor(2) as pool, warnings.catch_warnings(action="error"):
        results = [pool.submit(compute) for _ in range(2)]
        try:
            for _ in range(300):
                with gradpdb.record():
                    done.wait(0.001)
        finally:
            done.set()
    assert [each.exception() for each in results] == [None, None]
    with gradpdb.record():
        pass
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::linear", "AutogradCPU")


def test_the_innermost_scope_decides():
    with gradpdb.record():
        with gradpdb.record(check="none"):
            bad_step()
        with gradpdb.ignore():
            with gradpdb.ignore():
                bad_step()
            bad_step()
        with pytest.raises(NonFiniteGradientError):
            bad_step()


def test_enable_and_disable_nest_and_may_cross_a_with_block():
    gradpdb.enable(check="nan")
    with gradpdb.record():
        gradpdb.enable()
    with pytest.raises(NonFiniteGradientError):
        bad_step()
    gradpdb.disable()
    bad_step()
    gradpdb.disable()
    gradpdb.disable()
    assert not torch._C.is_anomaly_enabled()


def test_as_decorators():
    @gradpdb.record()
    async def coroutine():
        await asyncio.sleep(0)
        bad_step()

    @gradpdb.record()
    def generator():
        yield
        bad_step()

    plain = [gradpdb.record(bad_step), gradpdb.record(budget="1MB")(bad_step)]
    for call in (*plain, lambda: asyncio.run(coroutine()), lambda: list(generator())):
        with pytest.raises(NonFiniteGradientError) as caught:
            call()
        assert_blames(gradpdb.diagnose(caught.value), "backward-nonfinite")
    gradpdb.record(gradpdb.ignore()(bad_step))()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"check": "NaN"}, "check must be one of"),
        ({"budget": "lots"}, "like 512MB"),
        ({"budget": -1}, "0 or more"),
        ({"budget": [1]}, "number of bytes"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, words):
    with pytest.raises((ValueError, TypeError), match=words):
        gradpdb.record(**settings)


def test_keep_going_reports_each_line_once(capsys):
    with gradpdb.record(keep_going=True):
        grads = [bad_step() for _ in range(3)]
        torch.zeros(1, requires_grad=True).log().sum().backward()
    said = capsys.readouterr().err
    assert (said.count("SqrtBackward0"), said.count("the loss is -inf")) == (1, 1)
    assert all(grad.isinf().all() for grad in grads)


def test_a_report_leaves_the_random_streams_alone(tmp_path):
    script = write(
        tmp_path,
        """
        import random, numpy, torch
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        torch.zeros(1, requires_grad=True).sqrt().backward()
        print(random.random(), numpy.random.rand(), torch.rand(()))
        """,
    )
    files = ["--report", tmp_path / "r.html", "--dump", tmp_path / "r.dump"]
    run = python("-m", "gradpdb", "--keep-going", *files, "-c", "saved", script)
    assert "SqrtBackward0" in run.stderr
    assert run.stdout.endswith(python(script).stdout)


def test_the_error_is_a_runtime_error_that_survives_pickling_and_wrapping():
    with pytest.raises(RuntimeError) as caught, gradpdb.record():
        bad_step()
    found = gradpdb.diagnose(caught.value)
    assert gradpdb.diagnose(pickle.loads(pickle.dumps(caught.value))) == found
    wrapper = ValueError("training failed")
    wrapper.__cause__ = caught.value
    assert gradpdb.diagnose(wrapper) is found
    assert gradpdb.diagnose(ValueError()) is None
    assert (found.format, found.framework, found.culprit.op) == (1, "torch", "sqrt")


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
def test_the_programs_own_anomaly_mode():
    def nan_step():
        w = torch.zeros(1, requires_grad=True)
        (w.sqrt() * 0).sum().backward()  # culprit

    with gradpdb.record():
        assert not torch.is_anomaly_enabled()
        with torch.autograd.detect_anomaly():
            assert torch.is_anomaly_enabled()
            with (
                pytest.warns(UserWarning, match=r"(?s)Error detected in SqrtBackward0.*nan_step"),
                pytest.raises(RuntimeError, match="returned nan values") as caught,
            ):
                nan_step()
        assert_blames(gradpdb.diagnose(caught.value), "backward-nonfinite")
        torch.autograd.set_detect_anomaly(False)
        assert_blames(diagnosis_of(bad_step), "backward-nonfinite")
        torch.autograd.set_detect_anomaly(True, check_nan=False)
    assert (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()) == (True, False)
    torch.autograd.set_detect_anomaly(False)


def test_a_nodes_traceback_reads_as_the_usual_text():
    def read(grad):
        seen.append("".join(torch._C._current_autograd_node().metadata["traceback_"]))

    seen = []
    with gradpdb.record():
        y = torch.ones(1, requires_grad=True).exp()
        lines = y.grad_fn.metadata["traceback_"]
        assert isinstance(lines, list)
        assert lines[-1].startswith(f'  File "{__file__}", line ')
        assert lines[-1].endswith("    y = torch.ones(1, requires_grad=True).exp()\n")
        y.register_hook(read)
        y.backward()
    assert seen == ["".join(lines)]


def test_forward_stack_from_a_hook_level_by_level():
    seen = []
    with gradpdb.record():
        x = torch.ones(1, requires_grad=True)
        y = x.sin()  # made
        (slope,) = torch.autograd.grad(y, x, create_graph=True)  # differentiated
        slope.grad_fn.register_prehook(lambda grads: seen.extend(gradpdb.forward_stack()))
        slope.backward()
        assert gradpdb.forward_stack() == []
    assert [level.node for level in seen] == ["MulBackward0", "SinBackward0"]
    assert [line_at(level).split("# ")[1] for level in seen] == ["differentiated\n", "made\n"]


def test_forward_stack_from_a_dispatch_mode_for_every_op():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if torch._C._current_graph_task_id() != -1:
                seen.append((func.__name__, line_at(gradpdb.forward_stack()[0]).strip()))
            return func(*args, **(kwargs or {}))

    seen = []
    with gradpdb.record(), Log():
        h = torch.ones(2, requires_grad=True) * 2
        a = h.sin()
        b = h.cos()
        torch.dot(a, b).backward()
    assert ("cos.default", "a = h.sin()") in seen
    assert ("sin.default", "b = h.cos()") in seen
    assert [line for op, line in seen if op.startswith("add")] == ["a = h.sin()"]


def test_a_scope_that_opens_inside_the_users_mode_and_outlives_it():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    with Passing():
        gradpdb.enable()
        h = torch.zeros(1, requires_grad=True).log()  # culprit
    try:
        assert_blames(diagnosis_of((h * 2).backward), "forward-nonfinite")
    finally:
        gradpdb.disable()
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_torch_that_lacks_a_private_name_runs_unrecorded(tmp_path):
    script = write(
        tmp_path,
        """
        import torch, gradpdb
        del torch._C._current_autograd_node
        for _ in range(2):
            with gradpdb.record():
                w = torch.zeros(1, requires_grad=True)
                w.sqrt().backward()
        print(w.grad, torch.is_anomaly_enabled())
        """,
    )
    run = python(script)
    assert (run.returncode, run.stdout) == (0, "tensor([inf]) False\n")
    (message,) = run.stderr.splitlines()
    assert "_current_autograd_node" in message
    assert "supports torch 2.6 to 2.14" in message


def test_other_missing_names_cost_no_diagnosis(tmp_path):
    source = """
        import torch, gradpdb
        for name in ("_foreach_clone", "_amp_foreach_non_finite_check_and_unscale_"):
            vars(torch).pop(name, None)
        del torch._C._group_tensors_by_device_and_dtype
        w = torch.zeros(1, requires_grad=True)

        def step():
            w.sqrt().backward()

        for run in (gradpdb.watch([w])(step), gradpdb.record()(step)):
            try:
                run()
            except gradpdb.NonFiniteGradientError as error:
                print(gradpdb.diagnose(error).culprit.line)
    """
    run = python(write(tmp_path, source))
    assert run.stdout == "8\n8\n", run.stderr


def test_a_very_deep_graph_is_freed_without_a_crash(tmp_path):
    script = write(
        tmp_path,
        """
        import gc, threading, weakref, torch, gradpdb

        def main():
            weight = state = torch.ones(1, requires_grad=True)
            with gradpdb.record():
                for step in range(20_000):
                    state = state.sin() if step % 3 else state + state.neg()
                    if step == 15_000:
                        middle = state
                state.backward()
            leaf = weakref.ref(weight)
            del weight, state
            gc.collect()
            del middle
            gc.collect()
            print(leaf())

        threading.stack_size(2**20)
        threading.Thread(target=main).start()
        """,
    )
    run = python(script)
    assert (run.returncode, run.stdout) == (0, "None\n"), run.stderr


def test_what_was_traced_while_recording_is_traced_alike_afterwards(tmp_path):
    script = write(
        tmp_path,
        """
        import torch, gradpdb

        def gradient():
            torch.compiler.reset()
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
            torch.compile(model, backend="aot_eager")(torch.ones(3, 4)).sum().backward()
            return model[0].weight.grad.tolist()

        with gradpdb.record():
            recorded = gradient()
        assert gradient() == recorded
        """,
    )
    run = python(script)
    assert (run.returncode, run.stderr) == (0, "")


LAYERS = [
    "frames.Store.capture",
    "frames.Store.end_of_pass",
    "frames.held.hold_all",
    "backends.torch.forward.op_mode.Recorder.observe",
    "backends.torch.forward.writes.before",
    "backends.torch.backward.walk.Walk.__init__",
    "backends.torch.backward.hook_sampling.all_is_ordinary",
    "backends.torch.backward.gradients.GradientFlow.observe",
    "backends.torch.detect.arrivals.check_gradients",
    "backends.torch.blame.inplace.finding_of",
    "backends.torch.forward.writes.log",
    "model.failure.brief",
    "explain.hints.advise",
]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_fault_inside_gradpdb_hides_nothing(layer, monkeypatch, capsys):
    def broken(*args, **kwargs):
        raise ZeroDivisionError("injected")

    def program():
        w = torch.ones(2, requires_grad=True)
        (w.exp() * 1e30).sum().backward()
        torch.optim.SGD([w], lr=1e-30).step()
        with pytest.raises(RuntimeError) as caught:
            w.exp().add_(1).sum().backward()
        return w.tolist(), str(caught.value)

    plain = program()
    diagnosis_of(bad_step)
    monkeypatch.setenv("GRADPDB_STRICT", "0")
    monkeypatch.setattr("gradpdb.runtime.faults._said", set())
    monkeypatch.setattr(
        pkgutil.resolve_name(f"gradpdb.{layer}".rpartition(".")[0]),
        layer.rpartition(".")[2],
        broken,
    )
    with gradpdb.record(), warnings.catch_warnings(action="ignore"):
        assert program() == plain
    assert "internal error" in capsys.readouterr().err
    assert (torch._C._len_torch_dispatch_stack(), torch._C.is_anomaly_enabled()) == (0, False)


def test_a_failure_is_found_behind_an_exception_of_its_handler():
    with pytest.raises(ValueError) as caught, gradpdb.record():
        try:
            bad_step()
        except RuntimeError:
            raise ValueError("the step failed")  # noqa: B904
    assert gradpdb.diagnose(caught.value).kind == "backward-nonfinite"


def test_no_python_code_of_ours_runs_in_the_collector_where_a_ctrl_c_would_be_lost():
    before = list(gc.callbacks)
    with gradpdb.record():
        torch.ones(2, requires_grad=True).exp().sum().backward()
        assert gc.callbacks == before
