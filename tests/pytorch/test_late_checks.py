"""On an accelerator a result is checked long after its op, and much can happen in between."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_blames, diagnosis_of, python, write
from torch import nn

import gradpdb

FORWARD = "forward-nonfinite"
pytestmark = pytest.mark.usefixtures("both_paths")

#: None has a mask, and each keeps a NaN.
HEALTHY = [
    "{a} = F.conv1d({b}, kernel, padding=1).tanh()",
    "{a} = norm({b})",
    "{a} = norm({b}); {a} += {c}.tanh(); {a} = F.relu({a}, inplace=True)",
    "{a} = {b}.sin(); {a}.mul_(0.5).sub_({c}.cos().detach())",
    "{a} = {b} * 1; {a}.transpose(1, 2).add_(1)",
    "{a} = {b} * 1; {a}[:, 0] += 1",
    "{a} = {b} * 1; {a}.copy_({a} * 0.5 + {c}.sin())",
    "{a} = torch.cat([{b}[:1], {b}[1:] * 0.5])",
    "{a} = {b} - torch.var_mean({c}, 2, keepdim=True)[1].tanh()",
    "{a} = F.layer_norm({b}, (width,))",
    "{a} = {b}.double().cos().float()",
    "{a} = {b} + min(0.0, {c}.abs().sum().item())",
    "{a} = {b} * 1; {a}.data = {a}.data.flip(0)",
]
FAULTS = [
    "{a} = (({b} * {b} + 1) * (1 - 2 * spot)).sqrt()",
    "{a} = ({b} * {b} + 1) * (1 - 2 * spot); {a}.log_(); {a} = {a} * 1",
    "{a} = {b} * (1 - spot); {a} /= 1 - spot",
    "{a} = {b}.cos() + 2 + 3e38 * spot; {a} += 3e38 * spot",
]
PRELUDE = """\
import torch, torch.nn.functional as F
def run(when, width):
    torch.manual_seed(0)
    kernel, norm = torch.randn(3, 3, 3, requires_grad=True), torch.nn.BatchNorm1d(3)
    data = torch.randn(2, 3, width, requires_grad=True)
    x, y, z, total = data * 2, data + 1, data - 1, 0
    for t in range(3):
        spot = (t == when) * (torch.arange(6 * width).view(2, 3, width) == 7).float()
"""


@pytest.mark.parametrize("seed", range(60))
def test_a_planted_fault_among_writes_in_place(seed, tmp_path):
    rng = random.Random(seed)
    lines = rng.choices(HEALTHY, k=rng.randint(3, 10))
    lines.insert(place := rng.randint(0, len(lines)), rng.choice(FAULTS))
    lines = [each.format(**dict(zip("abc", rng.sample("xyz", 3), strict=True))) for each in lines]
    lines.insert(place + 1, "total = total + (x + y + z).mean()")
    source = PRELUDE + "".join(f"        {each}\n" for each in lines) + "    total.backward()\n"
    source += "    return total, data.grad\n"
    path, namespace = write(tmp_path, source), {}
    exec(compile(source, str(path), "exec"), namespace)
    # The widest outgrows what a device's checks may hold under the smaller budget.
    when, width, budget = rng.randrange(3), rng.choice([4, 2000]), rng.choice(["1MB", "16MB"])

    plain = namespace["run"](None, width)
    with gradpdb.record(budget=budget):
        assert all(map(torch.equal, plain, namespace["run"](None, width)))

    def program():
        for step in [None] * (seed % 2) + [when]:
            namespace["run"](step, width)

    found = diagnosis_of(program, budget=budget)
    assert found.culprit is not None, f"{found}\n{source}"
    blamed = found.kind, found.culprit.line, found.culprit.locals["t"]
    assert blamed == (FORWARD, PRELUDE.count("\n") + place + 1, str(when)), f"{found}\n{source}"


def test_a_write_to_running_statistics_is_not_blamed_for_what_batch_norm_puts_there():
    def program():
        norm = nn.BatchNorm1d(2)
        with torch.no_grad():
            norm.running_mean.mul_(0.5)
            norm(torch.randn(4, 2).sub(9).sqrt())  # culprit
        norm.eval()(torch.randn(4, 2)).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_bad_value_that_was_written_over_explains_what_was_computed_from_it():
    def program():
        w = torch.ones(3, requires_grad=True)
        root = (w.detach() - 2).sqrt()  # culprit
        shifted = w + root
        root.fill_(1)
        (shifted + root).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_result_that_an_earlier_step_found_finite_is_no_suspect():
    def program():
        w = torch.ones(2000, requires_grad=True)
        state = w.detach() * 0
        (w * 2).sum().backward()
        state = state.log()  # culprit
        (w * state).sum().backward()

    assert_blames(diagnosis_of(program, budget=0), FORWARD)


def test_a_check_that_waits_keeps_no_graph():
    class Context:
        pass

    with gradpdb.record():
        loss = F.relu(nn.Linear(2, 2)(torch.ones(2)) * 2, inplace=True).sum()
        context = loss.grad_fn.next_functions[0][0].metadata["context"] = Context()
        reference = weakref.ref(context)
        del loss, context
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize("mask", ["0.0", "-math.inf"])
def test_memory_that_is_freed_under_a_result_is_not_read(mask, tmp_path):
    source = f"""
        import math, torch, gradpdb
        with gradpdb.record():
            w = torch.ones(200, requires_grad=True)
            mask = torch.full((2,), {mask})
            mask.exp().sum().item()
            gathered = w.detach() * 2
            loss = (w + gathered).sum()
            gathered.untyped_storage().resize_(0)
            loss.backward()
        print(w.grad.sum().item())
    """
    run = python(write(tmp_path, source))
    assert (run.returncode, run.stdout, run.stderr) == (0, "200.0\n", "")
