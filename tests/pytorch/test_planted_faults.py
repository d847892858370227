"""A random program gets one fault, at a random line and iteration. The oracle is the plant."""

import random

import pytest
import torch
from support import diagnosis_of

import gradpdb

HEALTHY = [
    "{a} = torch.tanh({b} @ w)",
    "{a} = {b} * torch.sigmoid({c})",
    "{a} = 0.5 * ({b} + {c}.flip(0))",
    "{a} = F.layer_norm({b}, (4,)) + bias",
    "{a} = F.dropout({b}, 0.2)",
    "{a} = ({b} @ {c}.T).masked_fill(future, -math.inf).softmax(-1) @ {b}",
    "{a} = torch.cat([{b}[:, :2], {c}[:, 2:]], 1)",
    "{a} = {b}.reshape(2, 8).sin().view(4, 4).t()",
    "{a} = {b} + torch.nan_to_num((-data.abs()).log())",
    "{a} = torch.where(future, (data * 0) / 0, {b}).tril()",
    "{a} = {b} + torch.cat([(-data.abs() - 1).sqrt(), {c}])[4:]",
    "{a} = {b}.masked_fill(future, 0).square().add(~future).sqrt().tril()",
    "{a} = ({b} * 1).add_({c}).relu_()",
    "{a} = helper({b}, t)",
]
# `on` is 1 at the chosen iteration and 0 otherwise; `spot` is `on` at one element.
FAULTS = {
    "backward-nonfinite": [
        "{a} = {b} + (({b} * {b} + 1) * (1 - spot)).sqrt()",
        "{a} = {b} + torch.acos({b}.tanh() * 0.5 * (1 - spot) + spot)",
        "{a} = {b} + torch.where(spot > 0, 0.0, (({b} * {b} + 1) * (1 - spot)).log())",
        "{a} = {b} + 1 / (1 + torch.exp({b}.tanh() + 200 * spot))",
    ],
    "forward-nonfinite": [
        "{a} = {b} + ({b} * {b} + 1 - 2 * spot * ({b} * {b} + 1)).log()",
        "{a} = {b} * (1 - spot) / (1 - spot)",
        "{a} = {b}.masked_fill(spot.sum(1, keepdim=True) > 0, -math.inf).softmax(-1)",
        "{a} = {b} + torch.ones(4, 4).sub_(2 * spot).sqrt_()",
    ],
    "inplace": ["{a} = {b}.tanh(); total = total + {a}.sum(); {a} = {a}.mul_(0.5) if on else {a}"],
    "backward-error": ["{a} = Brittle.apply({b}, on)"],
    "freed-graph": ["{a} = {b} + (spent if on else data)"],
}
PRELUDE = """\
import math, torch, torch.nn.functional as F
class Brittle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, on):
        ctx.on = on
        return x.clone()
    @staticmethod
    def backward(ctx, grad):
        assert not ctx.on
        return grad, None
def helper(x, t):
    return x.cos() / (t + 1)
def run(when):
    torch.manual_seed(0)
    w, bias = torch.randn(4, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    data, future = torch.randn(4, 4), torch.ones(4, 4).triu(1) > 0
    spent = w.exp()
    spent.sum().backward()
    x, y, z, total = data @ w, data + bias, w * 1, 0
    for t in range({iterations}):
        on = int(t == when)
        spot = on * (torch.arange(16).view(4, 4) == {element}).float()
"""


def generate(seed):
    rng = random.Random(seed)
    kind, fault = rng.choice([(kind, line) for kind, lines in FAULTS.items() for line in lines])
    iterations, lines = rng.randint(2, 7), rng.choices(HEALTHY, k=rng.randint(3, 9))
    place = rng.randint(0, len(lines))
    # Through `bias` and `total`, nothing upstream or downstream can mask the fault.
    fault = fault.replace("{b}", "({b} + bias)")
    lines.insert(place, fault + "; total = total + ({a} * data).sum()")
    body = [line.format(**dict(zip("abc", rng.choices("xyz", k=3), strict=True))) for line in lines]
    head = PRELUDE.format(iterations=iterations, element=rng.randrange(16))
    ending = "    (total + (x + y + z + bias).mean()).backward()\n    return w.grad, bias.grad\n"
    source = head + "".join(f"        {line}\n" for line in body) + ending
    return source, kind, head.count("\n") + place + 1, rng.randrange(iterations)


@pytest.mark.parametrize("seed", range(80))
def test_the_planted_line_and_iteration_are_named(seed, both_paths, tmp_path):
    source, kind, line, when = generate(seed)
    path, namespace = tmp_path / "program.py", {}
    path.write_text(source)
    exec(compile(source, str(path), "exec"), namespace)

    plain = namespace["run"](None)
    with gradpdb.record():
        recorded = namespace["run"](None)
    assert all(map(torch.equal, plain, recorded))

    def program():
        # After healthy steps, fewer nodes are hooked from the start.
        for step in [None] * (seed % 2 * 3) + [when]:
            namespace["run"](step)

    found = diagnosis_of(program)
    culprit = found.culprit
    assert culprit is not None, f"{found}\n{source}"
    assert (found.kind, culprit.line, culprit.locals["t"]) == (kind, line, str(when)), source
