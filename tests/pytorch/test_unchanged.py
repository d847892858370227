"""Programs that recording once changed: each behaves here as it does unrecorded."""

import collections
import gc
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
from support import assert_blames, diagnosis_of, failure_of, python, write
from torch.utils import swap_tensors

import gradpdb
from gradpdb.runtime import session

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def zero():
    return torch.zeros(1, requires_grad=True)


def culprit_frame(program, **settings):
    return failure_of(program, **settings).culprit.stack[-1]


class Meters(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "arguments", [(), ([1.0, 2.0],), (torch.ones(2),), (np.ones(2, "float32"),), (2, 3)], ids=str
)
def test_calling_a_subclass(arguments):
    with gradpdb.record():
        made = Meters(*arguments)
    assert (type(made), made.shape) == (Meters, Meters(*arguments).shape)
    assert "__new__" not in vars(Meters)


def test_torchscript_with_a_python_number():
    class Half(torch.nn.Module):
        def forward(self, x):
            return x * 0.5

    def outcomes():
        x = torch.ones(2)
        traced = torch.jit.trace(Half().eval(), x)
        return traced(x).tolist(), torch.jit.freeze(traced)(x).tolist(), "0.5" in str(traced.graph)

    with gradpdb.record():
        assert outcomes() == ([0.5, 0.5], [0.5, 0.5], True)


def mismatched(x):
    return x.t() + x


def forked(x):
    return torch.jit.wait(torch.jit.fork(mismatched, x))


@pytest.mark.parametrize("program", [mismatched, forked, torch.nn.Linear(4, 4)])
def test_an_error_in_torchscript_keeps_its_message(program):
    script = torch.jit.script(program)

    def message():
        with pytest.raises(RuntimeError) as caught:
            script(torch.ones(2, 3))
        return str(caught.value)

    plain = message()
    with gradpdb.record():
        assert message() == plain


class WithADeadBranch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.ones(2)

    def forward(self, x, is_taken: bool):
        if is_taken:
            return x + torch.ones(2)[5] + self.table[7]
        return x + 1


@pytest.mark.parametrize("prepare", [lambda each: each, torch.jit.freeze], ids=["plain", "frozen"])
def test_torchscript_with_a_branch_that_would_raise(prepare):
    with gradpdb.record():
        for _ in range(30):  # until Python has specialised gradpdb's own calls
            module = prepare(torch.jit.script(WithADeadBranch().eval()))
            assert [module(torch.ones(()), False).item() for _ in range(4)] == [2] * 4
        with pytest.raises(RuntimeError, match="index 5 out of range"):
            module(torch.ones(()), True)


def test_tracing_a_method_on_a_parameter():
    class Net(torch.nn.Conv2d):
        def total(self, weight):
            return torch.sum(weight * self.weight)

    net = Net(1, 1, 1)
    with gradpdb.record():
        traced = torch.jit.trace_module(net, {"total": net.weight})
        assert traced.total(net.weight) == net.total(net.weight)


class Sentinel:
    """Put into a node's metadata, it lives as long as the node."""


def test_a_checkpoint_around_a_gradient_leaves_no_graph_behind():
    def slope(x):
        return torch.autograd.grad(x.sin().exp().sin(), x, create_graph=True)[0]

    def step():
        x = torch.ones((), requires_grad=True)
        y = torch.utils.checkpoint.checkpoint(slope, x, use_reentrant=False)
        y.grad_fn.metadata["sentinel"] = sentinel = Sentinel()
        y.backward()
        return weakref.ref(sentinel)

    with gradpdb.record():
        assert step()() is None


def test_an_error_in_a_second_derivative_leaves_no_graph_behind():
    def refuse(*gradients):
        raise ValueError

    def step():
        x = torch.ones((), requires_grad=True)
        y = x.sin()
        y.grad_fn.metadata["sentinel"] = sentinel = Sentinel()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        slope.grad_fn.register_prehook(refuse)
        with pytest.raises(ValueError):
            slope.backward()
        return weakref.ref(sentinel)

    with gradpdb.record():
        sentinel = step()
        gc.collect()
        assert sentinel() is None


def test_what_refuses_a_weakly_held_object(both_paths):
    with gradpdb.record():
        array, first, second = np.zeros(100_000), torch.nn.Parameter(torch.ones(2)), torch.zeros(2)
        (first * 2).sum().backward()
        first.exp()
        array.resize(5)
        swap_tensors(first, second)
    assert (array.shape, first.tolist()) == ((5,), [0, 0])


@pytest.mark.parametrize("budget", [0, "16MB"])
@pytest.mark.parametrize("length", [1, 100])
def test_a_graph_goes_when_its_function_returns(budget, length, both_paths):
    class Witness:
        pass

    def forward():
        states = [torch.ones(5000, requires_grad=True).exp()]
        witness = states[0].grad_fn.metadata["witness"] = Witness()
        for _ in range(length):
            states.append(states[-1].sin())
        return weakref.ref(witness)

    gc.disable()
    try:
        with gradpdb.record(budget=budget):
            assert forward()() is None
    finally:
        gc.enable()


def test_a_long_list_of_states_is_shown_as_it_was():
    def program():
        states = [zero() + 1]
        for t in range(60):
            states.append((states[-1] * abs(t - 50)).sqrt() + 1)
        states[-1].backward()

    frame = culprit_frame(program)
    assert len(frame.locals["states"]) == 51 and frame.locals["states"][0].item() == 1


@pytest.mark.parametrize("make", [str, str.encode, lambda text: bytearray(text.encode())])
def test_long_texts_count_against_the_budget(make):
    def forward():
        text = make("x" * 100_000)
        return zero().sqrt() * len(text)

    assert len(culprit_frame(lambda: forward().backward()).locals["text"]) == 100_000
    gone = culprit_frame(lambda: forward().backward(), budget="50KB").locals["text"]
    assert "of 100000" in repr(gone)


@pytest.mark.parametrize("size", [10_000, 200_000, 4_000_000])
def test_an_array_written_to_since_is_as_it_was_or_is_marked(size):
    def program():
        buffer = np.zeros(size)
        w = zero() * 1
        buffer[1] = 1.0
        root = w.sqrt()
        buffer[1] = 2.0
        root.backward()

    frame = culprit_frame(program)
    assert frame.locals["buffer"].shape == (size,)
    assert frame.locals["buffer"][1] == 1.0 or "buffer" in frame.notes
    assert size > 10_000 or not frame.notes


def test_a_container_keeps_its_class_and_its_attributes():
    class Output(collections.OrderedDict):
        pass

    class Rows(list):
        pass

    def forward():
        output, rows = Output(logits=zero() + 3), Rows([zero() * 1])
        output.logits = output["logits"]
        recent, counts = collections.deque([1], 4), collections.defaultdict(list)
        return (output.logits * rows[0] * len(recent) * len(counts)).sqrt()

    seen = culprit_frame(lambda: forward().backward()).locals
    assert (type(seen["output"]), seen["output"].logits.item()) == (Output, 3)
    assert (type(seen["rows"]), seen["recent"].maxlen, seen["counts"]["new"]) == (Rows, 4, [])


def test_an_interrupt_while_switching_leaves_recording_whole():
    class Interrupt(BaseException):
        pass

    def interrupt(*details):
        raise Interrupt

    def program():
        zero().sqrt().backward()  # culprit

    gradpdb.record()(lambda: None)()
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for number in range(1, 25):
            with pytest.raises(Interrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.0007 * number)
                while True:
                    session.Scope(session.options()).close()
            for scope in list(session._scopes):  # it came between the two calls
                scope.close()
            assert not torch.is_anomaly_enabled()
            assert_blames(diagnosis_of(program), "backward-nonfinite")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def test_sigterm_while_a_file_is_written_leaves_none(tmp_path):
    source = """
        import signal, sys
        from gradpdb.runtime.files import atomic

        with atomic(sys.argv[1]) as file:
            file.write(b"half")
            signal.raise_signal(signal.SIGTERM)
    """
    run = python(write(tmp_path, source), tmp_path / "failure.gradpdb")
    assert run.returncode == -signal.SIGTERM
    assert [each.name for each in tmp_path.iterdir()] == ["script.py"]


@pytest.mark.parametrize("is_healthy", [True, False])
def test_backward_calls_nested_two_thousand_deep(is_healthy):
    class Deeper(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                if ctx.depth:
                    Deeper.apply(zero(), ctx.depth - 1).backward()
                else:
                    (zero() + is_healthy).sqrt().backward()  # culprit
            return gradient, None

    def program():
        Deeper.apply(zero(), 2000).backward()

    if is_healthy:
        gradpdb.record()(program)()
    else:
        assert_blames(diagnosis_of(program), "backward-nonfinite")


def test_one_threads_report_does_not_pause_another():
    is_paused, may_end = threading.Event(), threading.Event()

    def report():
        with session.paused():
            is_paused.set()
            may_end.wait(60)

    def program():
        thread = threading.Thread(target=report)
        thread.start()
        try:
            is_paused.wait(60)
            zero().sqrt().backward()  # culprit
        finally:
            may_end.set()
            thread.join()

    assert_blames(diagnosis_of(program), "backward-nonfinite")


def test_a_profiler_is_told_once_that_its_counts_are_off(capsys, monkeypatch):
    monkeypatch.setattr("gradpdb.runtime.faults._said", set())
    with gradpdb.record():
        for _ in range(2):
            with torch.profiler.profile():
                zero().exp()
    assert capsys.readouterr().err.count("profile without gradpdb") == 1


def test_views_on_a_functionalized_device(tmp_path):
    source = """
        import torch, torch._lazy.ts_backend
        torch._lazy.ts_backend.init()
        for table in (torch.ones(2, 2, device="lazy"), torch.ones(2, 2).to("lazy")):
            table.t()[0, 1] = 5
            print(table.cpu().tolist())
    """
    run = python("-m", "gradpdb", write(tmp_path, source))
    assert run.stdout == "[[1.0, 1.0], [5.0, 1.0]]\n" * 2, run.stderr


def test_a_subclass_finds_methods_in_a_table_that_it_made_before_recording():
    table = {getattr(torch.Tensor, name): name for name in ("tolist", "numpy", "__repr__")}

    class Strict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return table.get(func, NotImplemented)

    tensor = torch.ones(2).as_subclass(Strict)
    with gradpdb.record():
        assert [tensor.tolist(), tensor.numpy(), repr(tensor)] == list(table.values())
        assert tensor.set_() is tensor


def test_pooling_without_gradients_gives_no_view():
    with gradpdb.record():
        pooled = torch.nn.functional.max_pool1d(torch.ones(2, 6), 3)
        assert pooled.detach_() is pooled


def test_a_write_that_a_custom_op_does_not_declare_is_counted():
    @torch.library.custom_op("unchanged::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x.mul_(2).clone()

    def program():
        factor = torch.ones(1)
        loss = zero() * factor
        doubled(factor)
        with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
            loss.backward()
        return str(caught.value).partition("Hint")[0]

    with gradpdb.record():
        recorded = program()
    assert recorded == program()
