"""torch.compile: the same compiled run, and a fault inside it traced to its line."""

import gc
import random
import traceback
import weakref

import pytest
import torch
from support import assert_blames, diagnosis_of, failure_of, report_of, write
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import gradpdb
from gradpdb.backends.torch.compat import dynamo as names


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def no_collections():
    """Dynamo counts as a frame whatever a collection happens to run, such as JAX's callback."""
    gc.disable()
    yield
    gc.enable()


def compile(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", **options})


def compilations():
    return {name: dict(counters[name]) for name in ("frames", "graph_break", "stats")}


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.25))
        self.breaks = breaks

    def forward(self, x):
        h = self.layers(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return h.tanh()


def training(arrangement):
    """A function that does one step, and the model that it trains."""
    torch.manual_seed(0)
    model = Net(breaks=arrangement == "graph break")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=arrangement == "whole step")
    forward, update = model, optimizer.step
    if arrangement == "optimizer":
        update = compile(optimizer.step)
    elif arrangement != "whole step":
        backend = "inductor" if arrangement == "inductor" else "aot_eager"
        forward = compile(model, backend=backend, fullgraph=arrangement != "graph break")

    def step(x):
        optimizer.zero_grad()
        scaler.scale(forward(x).square().mean()).backward()
        update()

    return compile(step) if arrangement == "whole step" else step, model


@pytest.mark.parametrize(
    "arrangement", ["fullgraph", "graph break", "optimizer", "whole step", "inductor"]
)
def test_a_healthy_run_is_compiled_just_the_same(arrangement, no_collections):
    def run(recorded):
        torch.compiler.reset()
        counters.clear()
        step, model = training(arrangement)
        for on in recorded:
            with gradpdb.record() if on else torch.enable_grad():
                step(torch.randn(8, 4))
        state = [*model.state_dict().values(), torch.get_rng_state()]
        return [each.tolist() for each in state], compilations()

    plain = run([False] * 4)
    assert plain[1]["stats"]["unique_graphs"] >= 1
    assert run([True, True, False, True]) == plain


def test_recording_can_start_after_compiling():
    step, _ = training("optimizer")
    step(torch.randn(8, 4))
    with torch.compiler.set_stance("fail_on_recompile"), gradpdb.record():
        step(torch.randn(8, 4))


class Distance(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.net = Net(breaks)

    def forward(self, x, keep, t):
        d = self.net(x) * keep
        lengths = (d * d).sum(-1).sqrt()  # culprit
        return {"lengths": lengths.exp(), "t": t}


def keep_all_but(row):
    keep = torch.ones(8, 1)
    keep[row] = 0
    return keep


@pytest.mark.parametrize(
    ("breaks", "backend"), [(False, "aot_eager"), (True, "aot_eager"), (False, "inductor")]
)
def test_a_nan_in_the_backward_pass(breaks, backend):
    model = compile(Distance(breaks), fullgraph=not breaks, backend=backend)

    def program():
        model(torch.randn(8, 4), keep_all_but(5), "late")["lengths"].sum().backward()

    failure = failure_of(program)
    diagnosis = failure.diagnosis
    assert_blames(diagnosis, "backward-nonfinite", t="late")
    assert diagnosis.culprit.op == "sqrt" and "[5]" in diagnosis.trail[0].what
    assert [level.node for level in diagnosis.levels] == ["SqrtBackward0"]
    own = [frame for frame in failure.culprit.stack if frame.file == __file__]
    assert [frame.function for frame in own[-2:]] == ["program", "forward"]
    assert own[-1].locals["d"][5].tolist() == [0, 0, 0, 0]


def test_running_again_changes_nothing(capsys):
    calls = []

    class Counting(Distance):
        count = 0

        def forward(self, x, keep, t):
            self.count += 1
            calls.append(random.random())
            print("forward")
            return super().forward(x, keep, t)

    def run(recording):
        torch.manual_seed(0)
        random.seed(0)
        calls.clear()
        model = Counting()
        hooked = []
        model.net.layers[0].weight.register_hook(lambda grad: hooked.append(1))
        compiled = compile(model)
        with recording:
            for row in (5, []):
                model.zero_grad()
                compiled(torch.randn(8, 4), keep_all_but(row), 0)["lengths"].sum().backward()
                tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
                yield [str(each.tolist()) for each in tensors], [t._version for t in tensors[:7]]
        yield model.count, list(calls), hooked, random.random(), torch.rand(1).item()

    plain = list(run(torch.enable_grad()))
    printed = capsys.readouterr().out
    for seen, expected in zip(run(gradpdb.record(keep_going=True)), plain, strict=True):
        assert seen == expected
    seen = capsys.readouterr()
    assert seen.out == printed and "sqrt" in seen.err


def test_a_nan_in_the_forward_pass_is_followed_through_several_regions():
    weight = torch.ones(3, requires_grad=True)

    @compile
    def cell(h, shift):
        h = (h * weight + shift).log()  # culprit
        return h.exp() + 1

    def program():
        h = torch.ones(3)
        for t in range(5):
            h = cell(h, torch.tensor(-9.0 if t == 2 else 0.0))
        (h @ h).backward()

    failure = failure_of(program)
    assert_blames(failure.diagnosis, "forward-nonfinite")
    assert failure.diagnosis.culprit.op == "log"
    assert next(f for f in failure.culprit.stack if f.function == "program").locals["t"] == 2


def test_a_nan_that_was_handed_in_is_not_blamed_on_the_region():
    weight = torch.ones(3, requires_grad=True)
    region = compile(lambda x: (x * weight).tanh())

    def before():
        x = torch.tensor([1.0, -1.0, 1.0]).sqrt()  # culprit
        region(x).sum().backward()

    def after():
        (region(torch.ones(3)) * 0).sqrt().sum().backward()  # culprit

    assert_blames(diagnosis_of(before), "forward-nonfinite")
    assert_blames(diagnosis_of(after), "backward-nonfinite")


def test_a_mask_out_of_a_region_is_innocent():
    weight = torch.ones(2, 3, requires_grad=True)
    logits = compile(lambda hidden: (weight * 2).masked_fill(hidden, float("-inf")))
    with gradpdb.record():
        logits(torch.tensor([True, False, False])).softmax(-1)[0, 1].backward()
        torch.autograd.grad(logits(torch.tensor([True, False, False])), weight, torch.ones(2, 3))

    def program():
        scores = logits(torch.tensor([True, True, True]))
        scores.softmax(-1).sum().backward()  # culprit

    assert_blames(diagnosis_of(program), "forward-nonfinite")


def test_a_mask_is_no_failure_when_its_region_cannot_be_run_again():
    weight, bias = torch.ones(2, requires_grad=True), torch.tensor([0.0, float("-inf")])
    with gradpdb.record():
        logits = compile(lambda bias: weight + bias)(bias)
        bias.zero_()
        logits.backward(torch.ones(2))
    assert weight.grad.tolist() == [1, 1]


def test_a_value_that_leaves_as_an_attribute():
    class Routed(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            self.penalty = (h - 100).log().mean()  # culprit
            return h

    model = Routed(2, 2)
    compiled = compile(model)
    diagnosis = diagnosis_of(lambda: (compiled(torch.ones(2)).sum() + model.penalty).backward())
    assert_blames(diagnosis, "forward-nonfinite")


def test_a_buffer_that_a_region_spoiled_blames_no_reader():
    weight, mean = torch.ones(2, requires_grad=True), torch.zeros(2)

    @compile
    def update(x):
        mean.add_(x.log())

    def program():
        update(-torch.ones(2))
        (weight * mean).sum().backward()

    diagnosis = diagnosis_of(program)
    assert diagnosis.culprit is None and "compiled update" in diagnosis.summary


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_compiled_step_that_calls_backward(fault):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @compile
    def step(x, scale, name):
        loss = (model(x).square() * scale).sqrt().sum()  # culprit
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def program():
        step(torch.ones(2), torch.tensor(1.0), "step")
        before.extend(model.weight.tolist())
        step(torch.ones(2), torch.tensor(-1.0 if fault == "forward" else 0.0), "step")

    before = []
    diagnosis = diagnosis_of(program)
    assert_blames(diagnosis, f"{fault}-nonfinite", name="step")
    assert model.weight.tolist() == before


def test_an_overflow_under_a_compiled_scaler_is_healthy():
    weight = torch.ones(2, requires_grad=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16)
    scaler.scale(torch.ones(()))
    loss = compile(lambda: scaler.scale((weight.half() * 100).sum().float()))
    with gradpdb.record():
        loss().backward()
    assert weight.grad.isinf().all()


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_compiled_optimizer_that_spoils_a_parameter(wrapped):
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.Adam(model.parameters(), eps=0.0)

    def update():
        optimizer.step()  # culprit

    step = compile(update if wrapped else optimizer.step)

    def program():
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.tensor([1.0, 0.0])).sum().backward()
            step()  # culprit

    diagnosis = diagnosis_of(program)
    assert_blames(diagnosis, "forward-nonfinite")
    assert diagnosis.culprit.function == ("update" if wrapped else "program")


@torch.library.custom_op("gradpdb_tests::refuse", mutates_args=())
def refuse(x: torch.Tensor) -> torch.Tensor:
    raise ValueError("no gradient today")


@torch.library.custom_op("gradpdb_tests::fragile", mutates_args=())
def fragile(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


for _op in (refuse, fragile):
    _op.register_fake(torch.empty_like)
fragile.register_autograd(lambda ctx, grad: refuse(grad))


def test_an_exception_in_the_backward_pass():
    weight = torch.ones(2, requires_grad=True)

    @compile
    def region(label):
        h = fragile(weight * 2)  # culprit
        return h.sin().sum()

    with pytest.raises(ValueError, match="no gradient today") as caught, gradpdb.record():
        region("third").backward()
    assert_blames(gradpdb.diagnose(caught.value), "backward-error", label="third")


def test_an_exception_in_the_forward_pass_gains_the_eager_frames():
    @compile
    def region(table, index):
        doubled = table * 2
        return doubled[index].sum()  # culprit

    with pytest.raises(IndexError) as caught, gradpdb.record():
        region(torch.ones(3), torch.tensor([7]))
    assert gradpdb.diagnose(caught.value) is None
    frame, line = list(traceback.walk_tb(caught.value.__traceback__))[-1]
    assert "# culprit" in traceback.extract_tb(caught.value.__traceback__)[-1].line, line
    assert frame.f_locals["doubled"].tolist() == [2, 2, 2]


def test_a_write_in_place_in_a_compiled_step():
    weight = torch.ones(2, requires_grad=True)

    @compile
    def step(x):
        y = (x * weight).exp()
        torch._dynamo.graph_break()
        y.add_(1)  # culprit
        y.sum().backward()

    assert_blames(diagnosis_of(lambda: step(torch.ones(2))), "inplace")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_region(reentrant):
    def program():
        x = torch.randn(8, 4, requires_grad=True)
        model = compile(Distance())

        def run(x):
            return model(x, keep_all_but(1), 7)["lengths"]

        checkpoint(run, x, use_reentrant=reentrant).sum().backward()

    assert_blames(diagnosis_of(program), "backward-nonfinite", t=7)


def test_a_compiled_model_that_only_its_graph_refers_to():
    def program():
        compile(Distance())(torch.randn(8, 4), keep_all_but(1), 7)["lengths"].sum().backward()

    assert_blames(diagnosis_of(program), "backward-nonfinite", t=7)


def test_a_cut_inside_a_region():
    weight = torch.ones(2, requires_grad=True)

    @compile
    def region(x):
        h = (weight * x).detach()  # culprit
        return h.sin()

    assert_blames(diagnosis_of(lambda: region(torch.ones(2)).sum().backward()), "disconnected")


def miscompile(graph, inputs):
    return lambda *args: [each * float("nan") for each in graph(*args)]


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_a_fault_of_the_compiler_has_no_culprit(p):
    model = compile(nn.Sequential(nn.Linear(2, 2), nn.Dropout(p)), backend=miscompile)
    diagnosis = diagnosis_of(lambda: model(torch.ones(2)).exp().sum().backward())
    assert (diagnosis.culprit, diagnosis.hint) == (None, None)
    assert "run again eagerly, that code is healthy" in diagnosis.summary


def test_inductor_and_its_own_random_numbers():
    weight = torch.ones(1, requires_grad=True)

    @torch.compile
    def region(limit):
        return (weight * (torch.rand(1) - limit)).sqrt()  # culprit

    def attempt(seed, limit):
        torch.manual_seed(seed)
        return region(torch.tensor(limit))

    def draws_differ(seed):
        torch.manual_seed(seed)
        return torch.rand(1) > 0.5 and attempt(seed, 0.5).isnan()

    seed = next(filter(draws_differ, range(100)))
    diagnosis = diagnosis_of(lambda: attempt(seed, 0.5).backward())
    assert diagnosis.culprit is None and "fallback_random" in diagnosis.hint
    assert_blames(diagnosis_of(lambda: attempt(0, 2.0).backward()), "forward-nonfinite")


def test_an_argument_that_is_gone_is_said_to_be():
    weight = torch.ones(2, requires_grad=True)
    region = compile(lambda x: (weight + x).log().sum())

    def program():
        x = torch.full((2,), -5.0)
        loss = region(x)
        x.zero_()
        loss.backward()

    diagnosis = diagnosis_of(program)
    assert diagnosis.culprit is None and "has been written to since" in diagnosis.summary


def test_autocast_is_as_it_was():
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, 300.0)

    @compile
    def region(x):
        h = model(x)  # culprit
        return h.float().sum()

    def program():
        with torch.autocast("cpu", torch.float16):
            loss = region(torch.full((1, 1), 300.0))
        loss.backward()

    assert_blames(diagnosis_of(program), "forward-nonfinite")


def test_a_region_keeps_neither_model_nor_graph():
    with gradpdb.record():
        model = Net()
        output = compile(model)(torch.randn(8, 4))
        output.sum().backward()
        gone = weakref.ref(model), weakref.ref(output)
        del model, output
        torch.compiler.reset()
        gc.collect()
        assert [each() for each in gone] == [None, None]


def test_the_hooks_into_dynamo_are_there_and_are_removed():
    dynamo = torch._dynamo.eval_frame
    before = [getattr(dynamo, name) for name in names.REGION_HOOKS]
    assert names.is_compiled_call(compile(lambda: None).__code__)
    with gradpdb.record():
        assert [getattr(dynamo, name) for name in names.REGION_HOOKS] != before
    assert [getattr(dynamo, name) for name in names.REGION_HOOKS] == before


def test_the_runner_with_compiled_autograd_and_then_without(tmp_path):
    script = write(
        tmp_path,
        """
        import torch

        weight = torch.ones(2, requires_grad=True)

        def region(scale):
            return (weight * scale).sqrt().sum()  # culprit

        with torch._dynamo.config.patch(compiled_autograd=True):
            step = torch.compile(lambda: (weight * 2).sum().backward(), backend="aot_eager")
            step()
            step()
        print(weight.grad.tolist())
        torch.compile(region, backend="aot_eager")(0.0).backward()
        """,
    )
    run, report = report_of(script, tmp_path, "-c", "p scale", "-c", "up")
    assert run.stderr.count("compiled autograd runs") == 1
    assert run.stdout.startswith("[4.0, 4.0]\n") and "\n0.0\n" in run.stdout
    assert "script.py(13)<module>" in run.stdout
    assert (report["culprit"]["line"], report["culprit"]["locals"]["scale"]) == (6, "0.0")
