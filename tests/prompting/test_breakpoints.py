"""`breakpoint()` in PyTorch programs: in ordinary code, in a backward pass, and on nodes."""

import re

import pytest
from support import write

HOOK = {"PYTHONBREAKPOINT": "gradpdb.set_trace"}
MODEL = """
    import torch, gradpdb
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())

    def rollout(h):
        for t in range(4):
            h = model(h)
            h = h.exp()
        return h.sum()
"""


def test_stepping_and_node_breakpoints(piped, tmp_path):
    script = write(
        tmp_path,
        MODEL
        + """
    breakpoint()
    pass
    loss = rollout(torch.ones(2))
    loss.backward()
    print("grad", model[0].bias.grad.tolist())
    rollout(torch.ones(2)).backward()
    print("never")
    """,
    )
    talk = [
        ("until 15", "-> loss = rollout"),
        ("step", "--Call--"),
        ("next", "-> for t in"),
        ("until 10", "-> h = h.exp()"),
        ("step", "-> for t in"),  # not into the recorder
        ("return", "--Return--"),
        ("next", "-> loss.backward()"),
        ("node", "`goto TENSOR`"),
        ("goto 3 + 3", "6 is neither an array nor a node"),
        ("goto torch.ones(1)", "it may be a leaf"),
        ("goto loss", "-> return h.sum()"),
        ("inputs", "1. ExpBackward0 at script.py:10"),
        ("goto 1", "-> h = h.exp()"),
        ("p t", "3"),
        ("levels", "2. the running program at script.py:16"),
        ("break_node nowhere.py:3", "cannot find the file"),
        ("break_node script.py:3", "no code at script.py:3"),
        ("break_node 10, t ==", "SyntaxError"),
        ("break_node a b", "is not FILE:LINE"),
        ("break_node script.py:10, t == 1 and $grad_out[0].sum() != 0", "Node breakpoint 1 at"),
        ("continue", "-- ExpBackward0 at script.py:10"),
        ("p t", "1"),
        ("grads", "$grad_in[0]  float32[2]  0 NaN"),
        ("saved", "result  float32[2]"),
        ("next_node", "-- TanhBackward0 in model.1 at script.py:9"),
        ("break_node", "hits: 1"),
        ("break_node clear 7", "no node breakpoint 7"),
        ("break_node clear", "Deleted node breakpoint 1"),
        ("break_node model.0", "Node breakpoint 2"),
        ("c", "in model.0 at script.py:9"),
        ("break_node clear 2", "Deleted node breakpoint 2"),
        ("next", '-> print("grad"'),
        ("break_node exp if nothing", "Node breakpoint 3"),
        ("c", "the condition raised NameError"),
    ]
    run = piped(script, commands=[*(typed for typed, _ in talk), "q"], env=HOOK)
    for (typed, expected), reply in zip(talk, run.replies[1:], strict=False):
        assert expected in reply, (typed, run.out)
    assert "gradpdb/" not in run.out and "never\n" not in run.out
    assert run.err.endswith("bdb.BdbQuit\n") and "gradpdb:" not in run.err
    plain = piped(script, env={"PYTHONBREAKPOINT": "0"})
    assert re.search(r"grad \[.*", plain.out)[0] in run.out


def test_in_a_backward_function_and_a_hook(piped, tmp_path):
    script = write(
        tmp_path,
        """
        import torch

        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return 2 * x

            @staticmethod
            def backward(ctx, grad):
                factor = 2
                breakpoint()
                result = grad * factor
                return result

        def hook(grad):
            breakpoint(header="in the hook")
            return grad

        def forward(x):
            for layer in range(3):
                x = Double.apply(x) if layer == 1 else x.clone()
                if layer == 0:
                    x.register_hook(hook)
            return x

        x = torch.ones((), requires_grad=True)
        forward(x).backward()
        print("grad", x.grad.item())
        breakpoint()
        print("never")
        """,
    )
    commands = ["where", "factor = 5", "up", "p layer", "next", "c", "up", "p layer", "c", "q"]
    run = piped("-m", "gradpdb", script, commands=commands)
    opening, where, _, up, layer, stepped, in_hook, _, hooked, *_ = run.replies
    assert "In the backward of DoubleBackward at script.py:21" in opening
    assert re.search(
        r"(?s)-- the backward call.*-- the forward pass.*forward\(\).*-- the backward pass\n> ",
        where,
    )
    assert "site-packages" not in where
    assert "-> x = Double.apply(x)" in up and layer == "1"
    assert "backward()" in stepped and "result" in stepped
    assert "in the hook" in in_hook and "CloneBackward0" in in_hook and hooked == "0"
    assert "grad 5.0" in run.out and "never\n" not in run.out
    assert (run.status, run.err) == (0, "")  # quitting is not a failure


def test_set_trace_on_a_tensor_and_on_older_nodes(piped, tmp_path):
    script = write(
        tmp_path,
        MODEL
        + """
    old = torch.ones(1, requires_grad=True) * 2
    gradpdb.set_trace(old)
    loss = rollout(torch.ones(2))
    gradpdb.set_trace(loss.grad_fn)
    gradpdb.set_trace("text")
    (old - 2).sqrt().backward()
    gradpdb.disable()
    print("recording", gradpdb.runtime.session.recording())
    """,
    )
    run = piped(script, commands=["c", "p t", "c", "c"])
    first, second, t, third, _ = run.replies
    assert "recording starts here" in first and "MulBackward0 (no frames)" in first
    assert "-> return h.sum()" in second and "recording starts" not in second and t == "3"
    assert "'text' is neither an array nor a node" in third
    # The recording that a breakpoint began reports a NaN, and does not raise.
    assert "sqrt" in run.err and run.status == 0 and "recording False" in run.out


@pytest.mark.parametrize("ending", ["", "import sys; sys.stdin.close()"])
def test_the_end_of_input_quits(ending, piped, tmp_path):
    run = piped(write(tmp_path, f"{ending}\nbreakpoint()\nprint('never')"), env=HOOK)
    assert run.err.endswith("BdbQuit\n") and "never\n" not in run.out


def test_stepping_off_the_end_stays_out_of_the_runner(piped, tmp_path):
    script = write(tmp_path, "breakpoint()\nx = 1\n")
    run = piped("-m", "gradpdb", script, commands=["step"] * 8)
    assert set(re.findall(r"> \S*?([\w.]+)\(\d+\)", run.out)) == {"script.py"}
    assert (run.status, run.err) == (0, "")


def test_pdbs_other_commands(piped, tmp_path):
    script = write(
        tmp_path,
        """
        def count(n):
            breakpoint()
            for i in range(n):
                n += 10
            return n

        print("got", count(3))
        """,
    )
    commands = ["break 4, i == 1", "commands", "p n * 1000", "end", "c", "display n", "n", "retval"]
    commands += ["debug print(n + 500)", "c", "jump 5", "c"]
    run = piped(script, commands=commands, env=HOOK)
    expected = ["Breakpoint 1", "13000", "display n: 23  [old: 13]", "Not yet", "523", "got 23"]
    assert re.search("(?s)" + ".*".join(map(re.escape, expected)), run.out), run.out + run.err


def test_threads_take_turns(piped, tmp_path):
    script = write(
        tmp_path,
        """
        import threading

        def work(name):
            breakpoint()
            return name

        threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
        for thread in threads:
            thread.start()
        """,
    )
    run = piped(script, commands=["p name", "p name", "c"] * 4, env=HOOK)
    firsts, seconds = run.replies[1::3], run.replies[2::3]
    assert firsts == seconds and sorted(firsts) == ["0", "1", "2", "3"]
