"""In-place errors, freed graphs, cut graphs, and exceptions in a backward pass."""

import math
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_blames, diagnosis_of, failure_of, line_at, on_device, since_torch
from torch import nn

import gradpdb

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor|To copy construct")


def weights(*shape):
    return torch.randn(*shape, requires_grad=True)


def add_in_place(h):
    h += 1  # culprit


def assign_slice(h):
    h[1:] = 0  # culprit


def relu_in_place(h):
    nn.ReLU(inplace=True)(h)  # culprit


def write_out(h):
    with torch.no_grad():
        torch.mul(h, 2, out=h)  # culprit


def write_view(h):
    h.view(2, 2).t()[0].mul_(2)  # culprit


def write_detached(h):
    h.detach().zero_()  # culprit


def write_foreach(h):
    torch._foreach_add_([torch.ones(2), h.detach()], 1)  # culprit


def reshape_in_place(h):
    h.unsqueeze_(0)  # culprit


WRITES = [add_in_place, assign_slice, relu_in_place, write_out, write_view, write_detached]


@pytest.mark.parametrize("write", [*WRITES, write_foreach, reshape_in_place])
@pytest.mark.parametrize("saves", [torch.exp, torch.sin], ids=["result", "operand"])
def test_the_first_write_after_the_save(write, saves):
    def program():
        before = weights(4) * 2
        before.add_(1)
        after = saves(before)  # saved
        loss = after.sum()
        h = after if saves is torch.exp else before
        h.data.add_(0)  # counts no version
        write(h)
        h.detach().add_(5)
        loss.backward()

    found = diagnosis_of(program)
    assert_blames(found, "inplace")
    assert "# saved" in line_at(found.trail[0])


def test_the_write_of_the_right_iteration_among_many():
    def program():
        w, state = weights(3), torch.ones(3)
        for t in range(500):
            if t == 120:
                loss = (w * state).sum()
            state.mul_(1.001)  # culprit
        loss.backward()

    assert_blames(diagnosis_of(program), "inplace", t=120)


def test_an_op_in_place_that_saves_its_own_result():
    def program():
        h = weights(3) * 2
        h.sigmoid_()
        h *= 2  # culprit
        h.sum().backward()

    assert_blames(diagnosis_of(program), "inplace")


@since_torch("2.10")
@pytest.mark.parametrize("settings", [{}, {"foreach": True}])
def test_an_optimizer_step_many_passes_before(settings):
    def program():
        critic = nn.Linear(3, 1)
        optimizer = torch.optim.Adam(critic.parameters(), **settings)
        loss = critic(weights(2, 3)).sum()
        for update in range(12):
            critic(torch.ones(2, 3)).sum().backward()
            optimizer.step()  # culprit
        loss.backward()

    found = diagnosis_of(program)
    assert_blames(found, "inplace", update=0)
    assert "critic.weight" in found.summary


def test_the_error_keeps_its_type_and_message_and_gains_a_note():
    def error():
        h = weights(3).exp()
        h += 1
        with pytest.raises(RuntimeError) as caught:
            h.sum().backward()
        return caught.value

    plain = error()
    with gradpdb.record(), warnings.catch_warnings(action="error"):
        recorded = error()
    assert (type(recorded), str(recorded)) == (type(plain), str(plain))
    assert "h += 1" in recorded.__notes__[0]


@pytest.mark.cpu_only("the device in host memory has no GRU")
def test_a_hidden_state_that_is_carried_over():
    def program():
        cell, hidden = nn.GRUCell(2, 3), torch.zeros(1, 3)
        for chunk in range(3):
            for t in range(4):
                hidden = cell(torch.ones(1, 2), hidden)  # culprit
            hidden.sum().backward()  # frees

    found = diagnosis_of(program)
    assert_blames(found, "freed-graph", chunk=1, t=0)
    assert "`hidden`" in found.summary
    assert "# frees" in line_at(found.trail[1])


def test_two_losses_on_one_trunk_blame_the_call_that_freed_it():
    def program():
        trunk = weights(3).exp()
        losses = {"first": trunk.sum(), "second": trunk.mean()}
        for name, loss in losses.items():
            loss.backward()  # culprit

    assert_blames(diagnosis_of(program), "freed-graph", name="first")


def test_an_old_tensor_that_saved_nothing_is_innocent():
    def program():
        w = weights(3)
        harmless, cached = w + 1, w.exp()
        for step in range(2):
            first = harmless.sum()
            second = cached.sum()  # culprit
            (first + second).backward()

    assert_blames(diagnosis_of(program), "freed-graph", step=1)


def test_a_graph_freed_by_grad():
    def program():
        x = weights(3)
        y = x.tanh().sum()
        (slope,) = torch.autograd.grad(y, x)
        loss = y + slope.sum()  # culprit
        loss.backward()

    assert_blames(diagnosis_of(program), "freed-graph")


def cut_detach(h):
    return h.detach()  # culprit


def cut_data(h):
    return h.data  # culprit


def cut_rewrap(h):
    return torch.tensor(h)  # culprit


def cut_list(h):
    return torch.tensor([h[0], h[1], h[2]], dtype=h.dtype)  # culprit


def cut_item(h):
    number = h.sum().item()  # culprit
    return torch.tensor([number] * 3)


def cut_item_and_arithmetic(h):
    total = 0.0
    for each in h:
        total += math.cos(float(each)) / 7  # culprit
    mean = total / len(h)
    return torch.tensor(mean).expand(3)


def cut_numpy(h):
    array = h.detach().cpu().numpy()  # culprit
    smooth = np.tanh(array)
    return on_device(torch.from_numpy(smooth))


def cut_integer(h):
    return h.argsort().float()  # culprit


def cut_cast(h):
    return (10 * h).long().float()  # culprit


def cut_no_grad(h):
    with torch.no_grad():
        squashed = h.tanh()  # culprit
        return squashed * h


def cut_list_that_was_also_logged(h):
    terms = [each * 2 for each in h]
    str([term.item() for term in terms])
    return torch.tensor(terms)  # culprit


def cut_into_buffer(h):
    buffer = torch.zeros(3)
    with torch.no_grad():
        buffer[:2] = h[:2]  # culprit
    return buffer


CUTS = [value for name, value in list(globals().items()) if name.startswith("cut_")]


@pytest.mark.parametrize("cut", CUTS)
def test_where_a_loss_was_cut(cut):
    def program():
        h = weights(3) * 2
        logged = h.detach().mean(), h.sum().item() + 1, h.argmax()
        (cut(h) * 2).sum().backward()
        return logged

    assert_blames(diagnosis_of(program), "disconnected")


@pytest.mark.parametrize("cut", CUTS)
def test_where_an_input_was_cut(cut):
    def program():
        x, w = weights(3), weights(3)
        harmless = (w * 3).detach()
        loss = (cut(x * 2) * w + harmless).sum()
        torch.autograd.grad(loss, [w, x])

    found = diagnosis_of(program)
    assert_blames(found, "disconnected")
    assert "does not reach x" in found.summary


def test_the_teachers_cut_is_meant_and_the_students_is_not():
    def program():
        teacher, student = nn.Linear(3, 2), nn.Linear(3, 2)
        optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
        x = torch.randn(4, 3)
        wanted = teacher(x).detach()
        with torch.no_grad():
            given = student(x)  # culprit
        (wanted - given).square().mean().backward()
        optimizer.step()

    assert_blames(diagnosis_of(program), "disconnected")


def test_a_target_is_meant_to_be_cut():
    def program():
        model, x = nn.Linear(3, 2), torch.randn(4, 3)
        labels = model(x).detach().softmax(-1)
        with torch.no_grad():
            logits = model(x + 1)  # culprit
        F.cross_entropy(logits, labels).backward()

    assert_blames(diagnosis_of(program), "disconnected")


def test_a_penalty_without_create_graph():
    def program():
        generator, critic = nn.Linear(2, 3), nn.Linear(3, 1)
        mixed = generator(torch.ones(4, 2)).detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed)  # culprit
        slope.norm().backward()

    assert_blames(diagnosis_of(program), "disconnected")


def test_numbers_kept_on_an_object_and_stacked_later():
    class Tally:
        def __init__(self):
            self.losses = []

        def add(self, loss):
            self.losses.append(loss.item())  # culprit

    def program():
        tally, w = Tally(), weights(3)
        tally.add(w.exp().sum())
        torch.tensor(tally.losses).mean().backward()

    assert_blames(diagnosis_of(program), "disconnected")


@pytest.mark.parametrize("through_data", [True, False])
def test_computed_weights_put_into_a_layer(through_data):
    def program():
        code, layer = weights(1, 3), nn.Linear(3, 1)
        if through_data:
            layer.weight.data = code * 2  # culprit
        else:
            layer.weight = nn.Parameter(code * 2)  # culprit
        torch.autograd.grad(layer(torch.ones(3)), code)

    assert_blames(diagnosis_of(program), "disconnected")


def test_with_no_cut_there_is_no_culprit():
    def frozen():
        model = nn.Linear(2, 1)
        model(torch.ones(2)).detach()
        model.requires_grad_(False)(torch.ones(2)).sum().backward()

    def never_used():
        x, w = weights(3), weights(3)
        x.detach()
        torch.autograd.grad((w * 2).sum(), x)

    for program in (frozen, never_used):
        found = diagnosis_of(program)
        assert (found.kind, found.culprit) == ("disconnected", None)


class Picky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bits):
        ctx.bits = bits
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if ctx.bits == 2:
            raise ValueError("too few bits")  # raised
        return grad, None


def test_a_custom_backward_that_raises():
    def program():
        h = torch.ones(2, requires_grad=True)
        for bits in (8, 2, 4):
            h = Picky.apply(h, bits)  # culprit
        (3 * h).sum().backward()

    failure = failure_of(program)
    assert_blames(failure.diagnosis, "backward-error", bits=2)
    assert "# raised" in line_at(failure.diagnosis.trail[-1])
    assert failure.graph.grads(failure.node).grad_out[0].tolist() == [3, 3]
    assert failure.graph.saved(failure.node)["tensors[0]"].tolist() == [1, 1]


@pytest.mark.parametrize("on_leaf", [True, False])
def test_a_hook_that_raises(on_leaf):
    def program():
        w = weights(2)
        h = w * 2  # culprit
        (w if on_leaf else h).register_hook(lambda grad: 1 / 0)
        h.exp().sum().backward()

    assert_blames(diagnosis_of(program), "backward-error")


def test_a_mistake_in_the_call_itself_is_an_ordinary_error():
    with pytest.raises(RuntimeError, match="scalar outputs") as caught, gradpdb.record():
        (weights(2) * 2).backward()
    assert gradpdb.diagnose(caught.value) is None


def test_the_users_predicate():
    def too_steep(node, grad_in, grad_out):
        return any(grad is not None and grad.abs().max() > 50 for grad in grad_in)

    def program():
        h = torch.ones(2, requires_grad=True)
        for t in range(5):
            h = h * 4  # culprit
        h.sum().backward()

    failure = failure_of(program, check=too_steep)
    assert_blames(failure.diagnosis, "filter", t=2)
    assert failure.graph.grads(failure.node).grad_in[0].tolist() == [64, 64]


def test_an_error_while_another_threads_later_backward_call_is_running():
    entered, raised = threading.Event(), threading.Event()

    def start_and_wait(start, event):
        start()
        event.wait(30)

    def other():
        y = torch.ones(1, requires_grad=True) * 2
        y.register_hook(lambda _: start_and_wait(entered.set, raised))
        y.backward()

    def program():
        thread = threading.Thread(target=other)
        saved = torch.ones(1, requires_grad=True).exp()
        saved.add_(1)  # culprit
        y = saved * 1
        y.register_hook(lambda _: start_and_wait(thread.start, entered))
        try:
            y.backward()
        finally:
            raised.set()
            thread.join()

    assert_blames(diagnosis_of(program), "inplace")
