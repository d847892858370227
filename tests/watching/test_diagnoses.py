"""What watch mode says about each sort of failure, and when it says nothing."""

import gc
import os
import threading
import weakref

import pytest
import torch
from support import assert_blames, since_torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from watch_support import assert_same, batches, diagnosis_from, loss_of, network, state_of

import gradpdb

(_, GOOD), (_, BAD) = batches(2, bad=[2])


@pytest.fixture
def model():
    return network()


@pytest.fixture
def optimizer(model):
    return torch.optim.Adam(model.parameters())


def usual_step(model, optimizer, loss_of=loss_of, **settings):
    @gradpdb.watch(model, optimizer, **settings)
    def step(x):
        optimizer.zero_grad()
        loss = loss_of(model, 0, x)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def test_a_bad_loss_leaves_the_running_statistics_finite(model, optimizer):
    def loss(model, number, x):
        features = (x - 0.25).log()  # culprit
        return model(features).sum()

    step = usual_step(model, optimizer, loss)
    step(GOOD)
    before = state_of(model, optimizer)
    assert_blames(diagnosis_from(step, BAD), "forward-nonfinite")
    assert_same(state_of(model, optimizer), before)


def test_a_bad_loss_with_finite_gradients(model, optimizer):
    def loss(model, number, x):
        return model(x).sum() + x.log().sum()  # culprit

    assert_blames(diagnosis_from(usual_step(model, optimizer, loss), BAD), "forward-nonfinite")


def test_a_fault_that_only_one_dropout_mask_shows():
    torch.manual_seed(0)
    model, private = nn.Linear(2, 3), torch.Generator().manual_seed(0)

    def loss(model, number, x):
        keep = torch.rand(3, generator=private) < 0.5
        kept = nn.functional.dropout(model(x), 0.2) * keep
        return kept.square().sum().sqrt()  # culprit

    step = usual_step(model, torch.optim.SGD(model.parameters()), loss)
    for _ in range(5):
        with pytest.raises(gradpdb.NonFiniteGradientError) as caught:
            for _ in range(100):
                step(torch.ones(2))
        assert_blames(gradpdb.diagnose(caught.value), "backward-nonfinite")
        torch.rand(3, generator=private)  # or the next step would draw the same mask


def test_gradients_spoiled_between_backward_and_the_update(model, optimizer):
    @gradpdb.watch(model, optimizer)
    def step(x, share):
        (model(x).sum() * share).backward()
        for parameter in model.parameters():
            parameter.grad /= parameter.grad.norm()  # culprit
        optimizer.step()

    diagnosis = diagnosis_from(step, GOOD, 0.0)
    assert_blames(diagnosis, "backward-nonfinite", share=0.0)
    assert "after the backward pass" in diagnosis.summary
    assert not optimizer.state


def test_a_step_that_cleans_its_gradients_is_healthy(model, optimizer):
    @gradpdb.watch(model, optimizer)
    def step(x):
        loss_of(model, 0, x).backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)
        optimizer.step()
        return "done"

    assert step(BAD) == "done"


def test_ignore(model, optimizer):
    @gradpdb.watch(model, optimizer)
    def step(x):
        with gradpdb.ignore():
            loss_of(model, 0, x).backward()

    step(BAD)
    assert model[0].weight.grad.isnan().any()


def test_huge_finite_gradients_are_healthy():
    weight = torch.ones(4, 3).t().requires_grad_()
    gradpdb.watch([weight])(lambda: (weight * 1e30).sum().backward())()
    assert weight.grad.isfinite().all() and weight.grad.norm().isinf()


SPARSE = pytest.param("sparse", marks=pytest.mark.cpu_only("the test device has no sparse tensors"))


@pytest.mark.parametrize("sort", [SPARSE, "complex", "half"])
def test_unusual_gradients(sort):
    table = nn.Embedding(3, 2, sparse=sort == "sparse")
    dtype = {"complex": torch.complex64, "half": torch.bfloat16}.get(sort, torch.float32)
    table.weight = nn.Parameter(table.weight.detach().to(dtype))
    optimizer = torch.optim.SGD(table.parameters())

    @gradpdb.watch(table, optimizer)
    def step(factor):
        rows = table.weight[:2] if sort == "complex" else table(torch.tensor([0, 1]))
        (rows.abs() * factor).sqrt().sum().backward()  # culprit
        optimizer.step()

    step(1.0)
    assert_blames(diagnosis_from(step, 0.0), "backward-nonfinite")


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_is_healthy_until_the_scale_is_down_to_one(model, fused):
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)

    @gradpdb.watch(model, optimizer)
    def step(x):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, 0, x)).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    for scale in (4, 2, 1):
        step(BAD)
        assert scaler.get_scale() == scale
    assert_blames(diagnosis_from(step, BAD), "backward-nonfinite")
    step(GOOD)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, optimizer, reentrant):
    def loss(model, number, x):
        x = x.clone().requires_grad_()
        return checkpoint(loss_of, model, number, x, use_reentrant=reentrant)

    assert_blames(diagnosis_from(usual_step(model, optimizer, loss), BAD), "backward-nonfinite")


def test_the_steps_own_handlers_do_not_hide_the_failure(model, optimizer):
    @gradpdb.watch(model, optimizer)
    def step(x):
        try:
            loss_of(model, 0, x).backward()
            optimizer.step()
        except Exception:
            return

    assert_blames(diagnosis_from(step, BAD), "backward-nonfinite")


def test_clipping_that_raises_keeps_its_exception(model, optimizer):
    @gradpdb.watch(model, optimizer)
    def step(x):
        loss_of(model, 0, x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)

    with pytest.raises(RuntimeError, match=r"^The total norm") as caught:
        step(BAD)
    assert_blames(gradpdb.diagnose(caught.value), "backward-nonfinite")


def test_the_replay_leaves_no_trace_in_the_programs_variables(model, optimizer):
    seen, count = [], 0

    @gradpdb.watch(model, optimizer)
    def step():
        nonlocal count
        count += 1
        seen.append(count)
        model[0].weight.data.mul_(0.5)
        loss_of(model, count, BAD if count == 2 else GOOD).backward()

    weight = model[0].weight.detach().clone()
    step()
    assert_blames(diagnosis_from(step), "backward-nonfinite", number=2)
    assert (seen, count) == ([1, 2], 2)
    assert torch.equal(model[0].weight, weight / 4)


def test_a_method_with_state_in_its_object(model, optimizer):
    class Job:
        def __init__(self):
            self.data, self.position = [GOOD, BAD, GOOD], 0

        @gradpdb.watch(model, optimizer, "skip")
        def step(self):
            self.position += 1
            loss_of(model, self.position, self.data[self.position - 1]).backward()
            return self.position

    job = Job()
    assert [job.step() for _ in range(3)] == [1, None, 3]


@pytest.mark.parametrize("arguments", [(), (0,)])
def test_skipping_gets_past_a_batch_that_the_step_draws_itself(model, optimizer, arguments):
    @gradpdb.watch(model, optimizer, "skip")
    def step(*_):
        loss_of(model, 0, BAD if torch.rand(()) < 0.5 else GOOD).backward()
        return True

    torch.manual_seed(0)
    results = [step(*arguments) for _ in range(12)]
    assert results[0] is None and True in results


def test_a_failure_that_does_not_come_back(model, optimizer, tmp_path):
    def loss(model, number, x):
        first_time = not os.listdir(tmp_path)
        (tmp_path / "seen").touch()
        return loss_of(model, number, x if first_time else GOOD)

    before = state_of(model, optimizer)
    diagnosis = diagnosis_from(usual_step(model, optimizer, loss), BAD)
    assert (diagnosis.kind, diagnosis.culprit) == ("backward-nonfinite", None)
    assert "did not come back" in diagnosis.summary
    assert "0.weight.grad" in diagnosis.trail[0].what
    assert_same(state_of(model, optimizer), before)


def test_skipping_takes_no_batch_from_an_iterator(model, optimizer, capsys):
    data = batches(3, bad=[1])

    @gradpdb.watch(model, optimizer, "skip")
    def step():
        number, x = next(data)
        loss_of(model, number, x).backward()
        return number

    assert [step(), step(), step()] == [None, 2, 3]
    assert "# culprit" in capsys.readouterr().err


@pytest.mark.parametrize("on_failure", ["raise", "skip"])
def test_weights_that_were_bad_already(model, optimizer, on_failure):
    step = usual_step(model, optimizer, on_failure=on_failure)
    step(GOOD)
    optimizer.state[model[4].bias]["exp_avg"][1] = torch.nan
    step(GOOD)
    diagnosis = diagnosis_from(step, GOOD)
    assert diagnosis.culprit is None
    assert "already bad before step 3: 4.bias holds NaN" in diagnosis.summary
    assert "exp_avg" in str(diagnosis) and "step 2" in str(diagnosis)


def test_a_mask_among_the_weights_is_not_to_blame(model, optimizer):
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.unused = nn.Parameter(torch.tensor(torch.nan))
    step = usual_step(model, optimizer)
    step(GOOD)
    assert_blames(diagnosis_from(step, BAD), "backward-nonfinite")


def raised_by(step, *args):
    with pytest.raises(RuntimeError) as caught:
        step(*args)
    return caught.value


def modifies_in_place(model, number, x):
    gate = model(x).sigmoid()
    gate += 1  # culprit
    return gate.sum()


def cuts_the_graph(model, number, x):
    out = model(x).detach()  # culprit
    return out.sum()


@pytest.mark.parametrize(
    ("loss", "kind"), [(modifies_in_place, "inplace"), (cuts_the_graph, "disconnected")]
)
@pytest.mark.parametrize("on_failure", ["raise", "skip"])
def test_the_frameworks_exception_keeps_its_type_and_message(loss, kind, on_failure):
    outcomes = []
    for watched in (False, True):
        model = network()
        step = usual_step(model, torch.optim.Adam(model.parameters()), loss, on_failure=on_failure)
        error = raised_by(step if watched else step.__wrapped__, GOOD)
        outcomes.append([type(error), error.args, state_of(model)])
    assert_same(*outcomes)
    assert_blames(gradpdb.diagnose(error), kind)


def test_a_graph_carried_over_from_the_last_step():
    cell = nn.Linear(4, 4)
    hidden = torch.zeros(4)

    @gradpdb.watch(cell)
    def step(number):
        nonlocal hidden
        mixed = hidden + 1  # culprit
        hidden = cell(mixed).tanh()
        hidden.sum().backward()

    step(1)
    assert_blames(gradpdb.diagnose(raised_by(step, 2)), "freed-graph", number=2)


def test_an_update_between_two_backward_calls(model, optimizer):
    @gradpdb.watch(model, optimizer)
    def step(x):
        out = model(x)
        out.sum().backward(retain_graph=True)
        optimizer.step()  # culprit
        out.mean().backward()

    assert_blames(gradpdb.diagnose(raised_by(step, GOOD)), "inplace")
    assert optimizer.state[model[0].weight]["step"] == 1


def test_an_ordinary_exception_is_left_alone(model, optimizer):
    runs = []
    error = raised_by(usual_step(model, optimizer, lambda *_: runs.append(1) or model(BAD.t())), 0)
    assert gradpdb.diagnose(error) is None and runs == [1]


@pytest.mark.parametrize("keep_going", [False, True])
def test_inside_a_recording(model, optimizer, keep_going):
    skipping = usual_step(model, optimizer, on_failure="skip")
    with gradpdb.record(keep_going=keep_going):
        assert_blames(diagnosis_from(usual_step(model, optimizer), BAD), "backward-nonfinite")
        assert skipping(BAD) is None
        assert skipping(GOOD) > 0


@since_torch("2.7")
def test_a_compiled_step_is_not_compiled_again(model, optimizer):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    @gradpdb.watch(model, optimizer)
    @torch.compile(backend=backend)
    def step(x):
        optimizer.zero_grad()
        (model(x).abs() * x).add(x).sqrt().sum().backward()  # culprit
        optimizer.step()

    try:
        step(GOOD), step(GOOD)
        count = len(graphs)
        step(GOOD), step(GOOD)
        assert len(graphs) == count > 0
        before = state_of(model, optimizer)
        assert_blames(diagnosis_from(step, BAD), "backward-nonfinite")
        assert_same(state_of(model, optimizer), before)
    finally:
        torch.compiler.reset()


def test_another_threads_backward_is_not_the_steps(model, optimizer):
    other = torch.zeros(1, requires_grad=True)

    @gradpdb.watch(model, optimizer)
    def step():
        thread = threading.Thread(target=lambda: other.log().sum().backward())
        thread.start()
        thread.join()

    step()
    assert other.grad.isinf()


def test_a_healthy_step_keeps_nothing(model, optimizer):
    step, x = usual_step(model, optimizer), GOOD.clone()
    step(GOOD)
    gc.disable()
    try:
        step(x)
        reference = weakref.ref(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_a_large_input_is_copied_once_a_step_has_written_to_it(model, optimizer):
    pool = torch.ones(2**17)

    @gradpdb.watch(model, optimizer)
    def step():
        pool.sub_(0.5)
        loss_of(model, 0, GOOD * pool[0]).backward()

    step()
    assert_blames(diagnosis_from(step), "backward-nonfinite")
    assert pool[0] == 0.5


def test_bad_arguments(model, optimizer, tmp_path):
    with pytest.raises(ValueError, match="'raise', 'prompt', 'skip', not 'stop'"):
        gradpdb.watch(model, optimizer, on_failure="stop")
    with pytest.raises(TypeError, match=r"takes a torch module.*not Adam"):
        gradpdb.watch(optimizer, model)
    with pytest.raises(TypeError, match="not function"):
        gradpdb.watch(lambda: None)
    with pytest.raises(TypeError, match=r"second argument.*not str"):
        gradpdb.watch(model, "skip")
    with pytest.raises(ValueError, match="nothing to watch"):
        gradpdb.watch([])
    with pytest.raises(ValueError, match="no folder"):
        gradpdb.watch(model, optimizer, save=tmp_path / "absent" / "step")
    with pytest.raises(TypeError, match="generator"):
        gradpdb.watch(model, optimizer)(batches)


@pytest.mark.parametrize("masked", [False, True])
def test_an_inner_gradient_is_to_blame_only_if_it_arrives(model, optimizer, masked):
    def masks_it(model, number, x):
        point = torch.zeros(4, requires_grad=True)
        (slope,) = torch.autograd.grad(point.sqrt().sum(), point, create_graph=True)
        return loss_of(model, number, x + slope.detach().nan_to_num(0, 0, 0))

    def uses_it(model, number, x):
        point = x.clone().requires_grad_()
        height = point.sqrt().sum()  # culprit
        (slope,) = torch.autograd.grad(height, point, create_graph=True)
        return (model(x) * slope).sum()

    step = usual_step(model, optimizer, masks_it if masked else uses_it)
    step(GOOD)
    assert_blames(diagnosis_from(step, BAD), "backward-nonfinite")


def test_a_gradient_that_the_step_cleaned_earlier_is_not_to_blame(model, optimizer):
    @gradpdb.watch(model, optimizer)
    def step(x):
        (model[0].bias * 0).sqrt().sum().backward()
        model[0].bias.grad.nan_to_num_(0, 0, 0)
        optimizer.step()
        loss_of(model, 0, x).backward()
        optimizer.step()

    step(GOOD)
    assert_blames(diagnosis_from(step, BAD), "backward-nonfinite")


def test_a_write_in_an_earlier_step_gets_no_guess(model, optimizer):
    losses = []

    @gradpdb.watch(model, optimizer)
    def step(x):
        losses.append(model(x).sum())
        sum(losses).backward(retain_graph=True)
        optimizer.step()

    step(GOOD)
    diagnosis = gradpdb.diagnose(raised_by(step, GOOD))
    assert diagnosis.culprit is None
