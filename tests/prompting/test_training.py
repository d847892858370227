"""`params`, `gradcheck` and `why` for a parameter, at real prompts and in a dump."""

import re

import pytest
import torch
from support import failure_of, python, write
from torch import nn

from gradpdb.report import dump, picture


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def spiking():
    torch.manual_seed(0)
    model = nn.ModuleDict({"encoder": nn.Linear(2, 2), "head": nn.Linear(2, 1)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(30):
        optimizer.zero_grad()
        x = torch.randn(8, 2) * (1e3 if step == 25 else 1)
        model["head"](model["encoder"](x)).square().mean().backward()
        optimizer.step()


def test_params_shows_the_history_and_a_dump_and_the_page_hold_it(talk, tmp_path):
    failure = failure_of(spiking, check="spike")
    _, table, chosen = talk(failure, "params", "params head")
    rows = [line.split() for line in table.splitlines()]
    labels = ["backward", "loss", "gradient", "model.encoder", "model.head", "weight"]
    assert [row[0] for row in rows] == [*labels, *labels[3:5], "One"]
    assert (rows[0][2], rows[0][-1]) == ("1", "26")
    assert float(rows[3][-1]) == pytest.approx(failure.history[-1].gradients["model.encoder"], 0.01)
    assert "model.head" in chosen and "model.encoder" not in chosen

    dump.save(failure, tmp_path / "spike.dump")
    reopened = dump.load(tmp_path / "spike.dump")
    assert (reopened.history, reopened.diagnosis) == (failure.history, failure.diagnosis)
    assert talk(reopened, "params")[1] == table
    picture.write(tmp_path / "page.html", failure.graph, failure.node, failure)
    assert "Training history" in (tmp_path / "page.html").read_text()


def test_gradcheck_repeats_the_verdict_after_recording_has_ended(talk):
    def program():
        Scaled.apply(torch.randn(5, requires_grad=True), -2).sin().sum().backward()

    _, said, _, backward = talk(
        failure_of(program, check="wrong-gradient"), "gradcheck", "goto 2", "list ."
    )
    assert "gives the gradient of `x` the wrong sign" in said
    assert re.search(r"->\s+return grad \* ctx.factor", backward)


def test_at_a_breakpoint_with_no_such_check(tmp_path):
    source = """
        import torch
        from torch import nn

        class Scaled(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x, factor: vars(ctx).update(by=factor) or x * 2)
            backward = staticmethod(lambda ctx, grad: (grad * ctx.by, None))

        cut, flat, idle, head = (nn.Linear(2, 2) for _ in range(4))
        for step in range(3):
            x = torch.randn(4, 2)
            a = cut(x).detach()
            b = flat(x).floor()
            right = Scaled.apply(head(a + b), 2)
            wrong = Scaled.apply(right, 6)
            wrong.square().sum().backward()
        breakpoint()
    """
    said = {
        "why cut.weight": "cut.weight got no gradient: the graph was cut by detach",
        "trail": "script.py:11 detached",
        "why flat.bias": "floor at script.py:12 is exactly zero",
        "why idle.weight": "the forward pass never used it",
        "why head.weight": "head.weight is finite",
        "params": "  head ",
        "goto right": "",
        "gradcheck": "The backward of Scaled agrees with its forward.",
        "goto wrong": "",
        "!!gradcheck": "gives 3 times the true gradient of `x`",
        "goto b": "",
        "gradcheck ": "was not made by a custom autograd.Function",
        "continue": "",
    }
    commands = [f"origin\n{each}" if each.startswith("goto") else each for each in said]
    write(tmp_path, source)
    run = python("-m", "gradpdb", "script.py", stdin="\n".join(commands) + "\n", cwd=tmp_path)
    printed, position = " ".join(run.stdout.split()), 0
    for words in filter(None, said.values()):
        assert words.strip() in printed[position:], run.stdout + run.stderr
        position = printed.index(words.strip(), position)
    assert run.returncode == 0, run.stderr
