"""PyTorch's graphs and the shipped examples, at the prompt."""

import io
import re
import sys

import pytest
import torch
from support import EXAMPLES, failure_of, line_at

import gradpdb
from gradpdb import frames
from gradpdb.report import dump
from gradpdb.runtime import session


def failure_in(name):
    """Run an example with nothing of pytest's above it on the stack, as under the runner."""
    code = compile((EXAMPLES / name).read_text(), str(EXAMPLES / name), "exec")

    def launch():
        exec(code, {"__name__": "__main__"})

    frames.mark_root(launch.__code__)
    return failure_of(launch)


def test_the_recurrent_loop_at_a_terminal(terminal):
    session = terminal("-m", "gradpdb", "--debugger", "pdb", EXAMPLES / "recurrent_sqrt.py")
    opening = session.prompt()
    assert re.search(r"(?s)gradpdb: .*t = 17.*1\. .*Try: .*-> return \(d \* d\)", opening)
    assert len(opening.splitlines()) <= 24
    assert session.type("p d[3].abs().max().item()") == "0.0"
    assert "where the gradient is bad: 0.0 at [3]" in session.type("saved")
    assert "first bad: inf at [3]" in session.type("grads")
    assert session.type("p $node.name(), $grad_in[0].shape") == "('SqrtBackward0', torch.Size([8]))"
    assert "rollout()" in session.type("up")
    assert session.type("p t") == "17"
    assert session.type("p inputs.shape") == "torch.Size([50, 8, 4])"
    assert "RNNCell" not in session.type("where") and "site-packages" not in session.raw
    assert "A snapshot keeps values without their graph" in session.type("goto state")
    session.type("live")
    assert session.type("p t") == "49"
    session.send("q\r")
    assert session.status() == 1


def test_nested_grad_calls_are_walked_level_by_level(talk):
    failure = failure_in("nested_grad.py")
    made = [line_at(level).strip() for level in reversed(failure.diagnosis.levels)]
    count = len(made)
    assert made[0] == "z = a / b" and count > 2 and all("= grad(" in line for line in made[1:])
    for newer, older in (("child", "parent"), ("down", "up")):
        opening, levels, *walk = talk(failure, "levels", *[newer] * count, *[older] * count)
        assert "-> z = a / b" in opening
        assert re.search("(?s)" + ".*".join(map(re.escape, made)) + ".*backward call", levels)
        assert walk.pop().startswith("*** Oldest") and walk.pop(count - 1).startswith("*** Newest")
        visited = [*range(2, count + 1), *range(count - 1, 0, -1)]
        for level, reply in zip(visited, walk, strict=True):
            label = ["forward pass", "1st derivative", "3rd derivative"][level - 1]
            assert reply.startswith(f"-- {label}: ") and made[level - 1] in reply


def test_both_frames_of_a_custom_function_are_reachable(talk):
    opening, layer, down, slopes, where, up = talk(
        failure_in("custom_function.py"), "p layer, bits", "down", "p slopes", "where", "up"
    )
    assert "-> x = Quantize.apply(x + layer, bits)" in opening and layer == "(1, 2)"
    assert "-> return grad * slopes[ctx.bits], None" in down and slopes == "{8: 1.0, 4: 0.9}"
    assert where.index("compress()") < where.index(")backward()")
    assert "compress()" in up


def test_outputs_after_goto_lists_the_uses_of_a_tensor_and_of_a_leaf(talk, capsys):
    w = torch.tensor([1.0, -1.0], requires_grad=True)
    with gradpdb.record():
        hidden = w + 0.5
        aside = hidden.cos()  # noqa: F841
        with pytest.raises(gradpdb.NonFiniteGradientError) as caught:
            (hidden.clamp(min=0) * hidden).sqrt().sum().backward()
        said = talk(
            session.failure_of(caught.value),
            *("goto hidden", "outputs", "grads", "origin", "goto w", "outputs"),
        )
    uses = set(re.findall(r"\d\. (\w+)Backward", said[2]))
    assert uses == {"Clamp", "Mul", "Cos"} and "nan at [1]" in said[3]
    assert said[5].startswith("-- leaf w") and said[6].startswith("  1. AddBackward0")


def test_outputs_at_a_breakpoint_on_a_tensor(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("outputs\ncontinue\n"))
    with gradpdb.record():
        hidden = torch.ones(2, requires_grad=True) * 2
        loss = hidden.tanh().sum()  # noqa: F841
        gradpdb.set_trace(hidden)
    assert "1. TanhBackward0" in capsys.readouterr().out


def test_saved_at_a_write_in_place_shows_the_node_that_failed(talk):
    def program():
        out = torch.zeros(2, requires_grad=True).sigmoid()
        out += 1
        out.sum().backward()

    opening, saved, dollar, node = talk(failure_of(program), "saved", "p list($saved)", "node")
    assert "out += 1" in opening and node.startswith("AddBackward0") and dollar == "['result']"
    assert saved.startswith("The node that failed is SigmoidBackward0") and "alpha" not in saved
    assert "after the write" in saved and "range [1.5, 1.5]" in saved


def test_each_level_has_one_label_and_its_own_values(talk, tmp_path):
    failure = failure_in("nested_grad.py")
    dump.save(failure, tmp_path / "it.dump")
    for each in (failure, dump.load(tmp_path / "it.dump")):
        assert not each.culprit.values
        _, levels, saved, grads, _, failed, its_saved, its_grads = talk(
            each, "levels", "saved", "grads", "child", "child", "saved", "grads"
        )
        labels = re.findall(r"\d\. ([\w ]+): \w+ at \S+:(\d+)", levels)
        assert labels == [
            ("forward pass", "15"),
            ("1st derivative", "16"),
            ("3rd derivative", "18"),
        ]
        assert levels.endswith("nested_grad.py:19, in which the 4th derivative failed")
        assert re.search(r"self +float32\[\] +1\.0\n", saved) and "inf" not in saved
        assert "The node that failed has values of its own" in saved
        assert failed.startswith("-- 3rd derivative: ") and "1e+08" in its_saved
        assert grads.startswith("These are of the node that failed") and grads.endswith(its_grads)
