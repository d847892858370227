"""Each hint is given for its fault, and doing what it says makes the program healthy."""

import math

import autograd
import autograd.numpy
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import diagnosis_of, on_device
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradpdb
from gradpdb.explain.hint_rules import RULES

CASES = []


def case(rule):
    def register(function):
        CASES.append(pytest.param(rule, function, id=function.__name__))
        return function

    return register


def leaf(*values, dtype=None):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def formula(rule, name, values, faulty, fixed, dtype=None):
    def program(fix):
        (fixed if fix else faulty)(leaf(*values, dtype=dtype)).sum().backward()

    program.__name__ = name
    case(rule)(program)


def where_safely(x, f):
    return torch.where(x > 0, f(torch.where(x > 0, x, 1.0)), 0.0)


for name, f in {"sqrt": torch.sqrt, "log": torch.log, "reciprocal": lambda x: 1 / x}.items():
    formula(
        "unselected-branch",
        f"where_{name}",
        (0.0, 1.0),
        lambda x, f=f: torch.where(x > 0, f(x), 0.0),
        lambda x, f=f: where_safely(x, f),
    )
formula(
    "unselected-branch",
    "indexed_away",
    (0.0, 1.0),
    lambda x: x.log()[x > 0],
    lambda x: torch.where(x > 0, x, 1.0).log()[x > 0],
)
formula(
    "unselected-branch",
    "multiplied_by_a_mask",
    (0.0, 1.0),
    lambda x: x.log() * (x > 0),
    lambda x: torch.where(x > 0, x, 1.0).log() * (x > 0),
)
formula("sqrt-of-zero", "sqrt", (0.0, 1.0), torch.sqrt, lambda x: (x + 1e-12).sqrt())
formula("sqrt-of-zero", "length", (0.0, 0.0), lambda x: (x @ x).sqrt(), torch.linalg.vector_norm)
formula("sqrt-of-negative", "negative_root", (-1.0,), torch.sqrt, lambda x: x.clip(1e-12).sqrt())
formula("pow-at-zero", "pow", (0.0, 1.0), lambda x: x**0.3, lambda x: (x + 1e-12) ** 0.3)
formula(
    "pow-of-negative", "cube_root", (-8.0,), lambda x: x**0.3, lambda x: x.sign() * abs(x) ** 0.3
)
formula("log-of-zero", "log", (0.0, 1.0), torch.log, lambda x: x.clip(1e-12).log())
formula(
    "log-of-zero",
    "log_softmax",
    (0.0, 200.0),
    lambda x: x.softmax(0).log(),
    lambda x: x.log_softmax(0),
)
formula("log-of-negative", "log_negative", (-1.0,), torch.log, lambda x: x.clip(1e-12).log())
for f in (torch.acos, torch.asin):
    for end in (1.0, -1.0):
        formula(
            "arc-at-one",
            f"{f.__name__}{end}",
            (end,),
            f,
            lambda x, f=f: f(x.clip(-1 + 1e-6, 1 - 1e-6)),
        )
formula(
    "atan2-at-origin",
    "atan2",
    (1e-22, 0.0),
    lambda v: torch.atan2(v[0], v[1]),
    lambda v: torch.atan2(v[0], v[1] + 1e-6),
)
formula("exp-overflow", "exp", (1.0, 99.0), lambda x: x.exp().sum().log(), lambda x: x.logsumexp(0))
formula("exp-overflow", "sigmoid", (-99.0,), lambda x: 1 / (1 + (-x).exp()), torch.sigmoid)
formula("division-by-zero", "div", (0.0,), lambda x: x / x, lambda x: x / (x + 1e-8))
formula(
    "masked-row",
    "softmax",
    (1.0, 2.0),
    lambda x: x.masked_fill(x > 0, -math.inf).softmax(0),
    lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min).softmax(0),
)
formula(
    "mean-of-nothing",
    "mean",
    (1.0,),
    lambda x: x[x < 0].mean(),
    lambda x: x[x < 0].sum() / max(x[x < 0].numel(), 1),
)
formula("spread-of-one", "var", (1.0,), torch.var, lambda x: x.var(correction=0))
formula("half-overflow", "square", (300.0,), torch.square, lambda x: x.float().square(), torch.half)
formula(
    "tiny-epsilon",
    "normalize",
    (0.0, 0.0),
    lambda x: F.normalize(x, dim=0),
    lambda x: F.normalize(x, dim=0, eps=1e-4),
    torch.half,
)
formula(
    "tiny-epsilon",
    "root",
    (0.0,),
    lambda x: (x + 1e-8).sqrt(),
    lambda x: (x + 1e-4).sqrt(),
    torch.half,
)
formula(
    "rewrapped", "tensor", (1.0,), lambda x: torch.tensor([x[0]]), lambda x: torch.stack([x[0]])
)
formula("integer-result", "argmax", (1.0, 2.0), lambda x: x.argmax() * 1.0, lambda x: x.softmax(0))


@case("zero-times-mask")
def entropy(fix):
    logp = leaf(1.0, 2.0).masked_fill(torch.tensor([True, False]), -math.inf).log_softmax(0)
    (logp.exp() * (torch.where(logp.isfinite(), logp, 0.0) if fix else logp)).sum().backward()


def second_derivative(f, x):
    (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    (slope - 1).square().sum().backward()


@case("norm-at-zero")
def norm(fix):
    second_derivative(
        lambda x: ((x * x).sum(-1) + 1e-12).sqrt() if fix else x.norm(), leaf(0.0, 0.0)
    )


@case("norm-at-zero")
def hypot(fix):
    x = leaf(0.0, 0.0)
    (((x * x).sum(-1) + 1e-12).sqrt() if fix else torch.hypot(x[0], x[1])).backward()


@case("norm-of-zero")
def dividing_by_a_norm(fix):
    x = leaf(0.0, 0.0)
    (x / (x.norm().clamp_min(1e-12) if fix else x.norm())).sum().backward()


@case("exploding-gradient")
def long_recurrence(fix):
    w, h = (torch.eye(2) * (0.9 if fix else 3)).requires_grad_(), torch.zeros(2)
    for _ in range(120):
        h = torch.tanh(w @ h)
    h.sum().backward()


@case("std-at-zero")
def dividing_by_std(fix):
    x = leaf(2.0, 2.0)
    ((x - x.mean()) / ((x.var() + 1e-12).sqrt() if fix else x.std())).sum().backward()


@case("repeated-values")
def eigenvectors(fix):
    matrix = torch.eye(3, requires_grad=True)
    nudged = matrix + torch.diag(1e-3 * torch.arange(3.0)) if fix else matrix
    (torch.linalg.eigh(nudged).eigenvectors * torch.rand(3, 3)).sum().backward()


@case("repeated-values")
def singular_vectors(fix):
    parts = torch.linalg.svd(torch.eye(3, requires_grad=True))
    (parts.S if fix else parts.U * torch.rand(3, 3)).sum().backward()


@case("tiny-epsilon")
def adam_in_half(fix):
    w = leaf(1.0, 1.0, dtype=torch.half)
    optimizer = torch.optim.Adam([w], eps=1e-4 if fix else 1e-8)
    for _ in range(2):
        (w[0] * 2 + w[1] * 0).backward()
        optimizer.step()


@case("diverging")
def learning_rate(fix):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), 3 * torch.randn(16, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005 if fix else 0.5)
    for _ in range(60):
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()


@case("bad-data")
def data(fix):
    rows = np.array([1.0, np.nan])
    x = on_device(torch.from_numpy(rows))
    (leaf(1.0) * (torch.nan_to_num(x) if fix else x)).sum().backward()


@case("uninitialised")
def empty(fix):
    torch.use_deterministic_algorithms(True)  # fills `empty` with NaN
    table = torch.zeros(2) if fix else torch.empty(2)
    torch.use_deterministic_algorithms(False)
    (leaf(1.0) * table).sum().backward()


def recurrent(fix, retain):
    cell, hidden = nn.RNNCell(2, 2), torch.zeros(1, 2)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    for _ in range(3):
        hidden = cell(torch.ones(1, 2), hidden)
        hidden.sum().backward(retain_graph=retain)
        optimizer.step()
        hidden = hidden.detach() if fix else hidden


@case("carried-state")
def hidden_state(fix):
    recurrent(fix, retain=False)


@case("carried-state")
def hidden_state_with_retain_graph(fix):
    recurrent(fix, retain=True)


@case("step-between-backwards")
def two_backward_calls(fix):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    out = model(torch.ones(1, 2))
    out[0, 0].backward(retain_graph=True)
    if not fix:
        optimizer.step()
    out[0, 1].backward()
    optimizer.step()


@case("written-weight")
def clamped_weight(fix):
    w = leaf(2.0)
    loss = (w * w).sum()
    if fix:
        loss.backward()
    w.detach().clamp_(0, 1)
    if not fix:
        loss.backward()


@case("written-tensor")
def residual(fix):
    h = leaf(1.0).exp()
    h = h + 1 if fix else h.add_(1)
    h.sum().backward()


@case("reused-graph")
def cached(fix):
    w = leaf(1.0)
    table = w.exp()
    for _ in range(2):
        ((w.exp() if fix else table) * 2).sum().backward()


@case("shared-graph")
def two_heads(fix):
    trunk = leaf(1.0).exp()
    first, second = trunk.sum(), trunk.mean()
    first.backward(retain_graph=fix)
    second.backward()


@case("no-create-graph")
def penalty(fix):
    x = leaf(1.0)
    (slope,) = torch.autograd.grad(x.exp().sum(), x, create_graph=fix)
    slope.square().sum().backward()


@case("freed-by-grad")
def saliency(fix):
    x = leaf(1.0)
    loss = x.exp().sum()
    torch.autograd.grad(loss, x, retain_graph=fix)
    loss.backward()


@case("sampled")
def policy(fix):
    normal = torch.distributions.Normal(leaf(0.0), 1.0)
    (normal.rsample() if fix else normal.sample()).sum().backward()


@case("made-a-parameter")
def hypernetwork(fix):
    code, layer = leaf(1.0), nn.Linear(1, 1)
    weight = code.exp()[None]
    layer.weight = nn.Parameter(weight)
    torch.autograd.grad(F.linear(torch.ones(1), weight if fix else layer.weight), code)


@case("every-target-ignored")
def every_target_ignored(fix):
    losses = F.cross_entropy(
        leaf(1.0)[None], torch.tensor([-100]), reduction="sum" if fix else "mean"
    )
    losses.backward()


@case("no-grad")
def frozen(fix):
    model, x = nn.Linear(1, 1).requires_grad_(not fix), leaf(1.0)
    with torch.set_grad_enabled(fix):
        out = model(x)
    out.sum().backward()


@case("once-differentiable")
def fused(fix):
    def backward(ctx, grad):
        return grad * 2

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    once = torch.autograd.function.once_differentiable
    Double.backward = staticmethod(backward if fix else once(backward))
    second_derivative(lambda x: Double.apply(x) ** 2, leaf(1.0))


@case("every-target-ignored")
def a_sum_over_no_targets_divided_by_their_number(fix):
    targets = torch.tensor([-100, 1 if fix else -100])
    count = (targets != -100).sum()
    total = F.cross_entropy(torch.randn(2, 3, requires_grad=True), targets, reduction="sum")
    (total / count).backward()


@case("ctc-input-too-short")
def two_equal_labels_in_two_frames(fix):
    scores = torch.randn(2, 1, 4, requires_grad=True).log_softmax(-1)
    F.ctc_loss(scores, torch.tensor([[2, 2]]), [2], [2], zero_infinity=fix).backward()


@case("smoothing-over-masked-logits")
def smoothing_with_a_forbidden_class(fix):
    forbidden = torch.tensor([False, False, True])
    logits = torch.randn(2, 3, requires_grad=True).masked_fill(
        forbidden, -1e4 if fix else -math.inf
    )
    F.cross_entropy(logits, torch.tensor([0, 1]), label_smoothing=0.1).backward()


@case("kl-div-target-in-log-space")
def a_teachers_log_probabilities(fix):
    student, teacher = torch.randn(2, 2, 3, requires_grad=True).log_softmax(-1)
    F.kl_div(student, teacher.detach(), reduction="batchmean", log_target=fix).backward()


@case("poisson-rate-in-the-wrong-space")
def a_rate_taken_for_its_log(fix):
    F.poisson_nll_loss(leaf(3.0, 250.0), torch.tensor([2.0, 240.0]), log_input=not fix).backward()


@case("large-update")
def one_huge_step_before_an_exp(fix):
    w = leaf(0.0)
    optimizer = torch.optim.SGD([w], lr=0.01 if fix else 10)
    for _ in range(3):
        optimizer.zero_grad()
        (w.exp() - 50 * w).sum().backward()
        optimizer.step()


@case("reentrant-checkpoint")
def a_checkpoint_after_frozen_embeddings(fix):
    checkpoint(nn.Linear(2, 2), torch.ones(2), use_reentrant=not fix).sum().backward()


@case("vanished-gradient")
def a_gradient_that_underflows_where_numpy_is_set_to_raise(fix):
    def shrink(x):
        return x * 1e300 * 1e-200 * 1e-200

    with np.errstate(under="ignore" if fix else "raise"):
        autograd.grad(shrink)(np.array(1.0))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "program"), CASES)
def test_the_hint_is_given_and_its_fix_works(name, program):
    (rule,) = [rule for rule in RULES if rule.name == name]
    found = diagnosis_of(lambda: program(False))
    fixed_text = max(rule.advice.replace("}", "{").split("{")[::2], key=len)
    assert fixed_text in (found.hint or ""), found
    torch.manual_seed(0)
    with gradpdb.record():
        program(True)


def test_every_rule_has_a_case():
    assert {rule.name for rule in RULES} == {each.values[0] for each in CASES}


def test_no_matching_rule_no_hint():
    assert diagnosis_of(lambda: leaf(0.0).lgamma().sum().backward()).hint is None
