"""The shipped PyTorch examples, at the prompt."""

import re

from support import EXAMPLES, failure_of, line_at

from gradpdb import frames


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
            assert reply.startswith(f"-- level {level} of {count}") and made[level - 1] in reply


def test_both_frames_of_a_custom_function_are_reachable(talk):
    opening, layer, down, slopes, where, up = talk(
        failure_in("custom_function.py"), "p layer, bits", "down", "p slopes", "where", "up"
    )
    assert "-> x = Quantize.apply(x + layer, bits)" in opening and layer == "(1, 2)"
    assert "-> return grad * slopes[ctx.bits], None" in down and slopes == "{8: 1.0, 4: 0.9}"
    assert where.index("compress()") < where.index(")backward()")
    assert "compress()" in up
