"""The same commands over pdb, pdb++ and IPython's Pdb, each at a real terminal."""

import sys

import pytest
from support import write

from gradpdb import prompt

PROGRAM = """
    import warnings
    import autograd.numpy as np
    from autograd import grad

    warnings.simplefilter("ignore")

    def distance(d):
        outputs, a, b, s = (4, 5), 101, 102, 103
        return np.sqrt(np.sum(d * d)) + 1

    def loss(w):
        total = 0.0
        for step_number in range(20):
            total = total + distance(w - (step_number - 16.0))
        return total

    grad(loss)(np.ones(3))
"""
STOPPING = """
    import sys
    import autograd.numpy as np
    from autograd import grad

    def f(x):
        y = np.exp(x)
        breakpoint(); pass
        z = np.sin(y)
        return z

    grad(f)(0.0)
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    print("ended", shell, hasattr(sys, "ps1"), "display" in vars(__builtins__), __name__)
"""
#: Each base: the environment, `--debugger`, and a command that only it has.
BASES = {
    "pdb": (None, "pdb", None),
    "auto finds IPython": (None, "auto", "pinfo"),
    "auto finds pdb++": ("pdbpp_python", "auto", "sticky"),
    "pdb beside pdb++": ("pdbpp_python", "pdb", None),
    "auto prefers pdb++": ("pdbpp_ipython_python", "auto", "sticky"),
    "ipython beside pdb++": ("pdbpp_ipython_python", "ipython", "pinfo"),
}


@pytest.fixture(params=BASES)
def base(request):
    fixture, debugger, own = BASES[request.param]
    return request.getfixturevalue(fixture) if fixture else sys.executable, debugger, own


def assert_base(session, own):
    listed = session.type("help").split()
    assert {"pinfo", "sticky"}.intersection(listed) == ({own} if own else set())


def test_post_mortem(base, terminal, tmp_path):
    python, debugger, own = base
    script = write(tmp_path, PROGRAM)
    session = terminal("-m", "gradpdb", "--debugger", debugger, script, python=python)
    opening = session.prompt().partition("script.py(9)distance()")[2].splitlines()
    line = next(index for index, text in enumerate(opening) if "np.sqrt" in text)
    assert opening[line + 1].index("^") == opening[line].index("np.sqrt")
    assert_base(session, own)
    assert "def distance" in session.type("ll")
    assert "^^^" in session.type("list .")
    assert session.type("p [each * len(d) for each in outputs]") == "[12, 15]"
    assert session.type("outputs[0]") == "4"
    assert [session.type(name).split()[0] for name in "abs"] == ["101", "102", "103"]
    assert "d = array" in session.type("!!a")
    assert "!!outputs" in session.type("outputs")
    assert "1. add at script.py:9" in session.type("!!outputs")
    assert "inf" in session.type("p $grad_in")
    assert "ans" in session.type("saved")
    assert "script.py(14)loss()" in session.type("up")
    assert session.type("p step_number") == "17"
    assert "script.py(17)<module>()" in session.type("where")
    session.type("live")
    assert session.type("p step_number") == "19"
    session.send("interact\r")
    session.until(">>> ")
    session.send("print(step_number * 1000)\r")
    session.until("19000")
    session.send("exit()\r")
    session.prompt()
    assert "script.py(9)distance()" in session.type("origin")
    session.send("q\r")
    assert session.status() == 1 and "Traceback" not in session.rest


def test_a_running_program(base, terminal, tmp_path):
    python, debugger, _ = base
    script = write(tmp_path, STOPPING)
    session = terminal("-m", "gradpdb", "--debugger", debugger, script, python=python)
    session.prompt()
    assert "script.py(6)f()" in session.type("goto y")
    session.send("next\r")
    session.until(r"script\.py")
    session.prompt()
    session.type("break_node sin")
    session.send("c\r")
    session.until("Node breakpoint 1")
    session.prompt()
    assert "$grad_in[0]  float64[]  0.54" in session.type("grads")
    session.send("c\r")
    assert session.status() == 0
    assert "ended None False False __main__" in session.rest


@pytest.mark.parametrize("name", ["pdb", "auto finds IPython", "auto finds pdb++"])
def test_tab_completes(name, request, terminal, tmp_path):
    fixture, debugger, _ = BASES[name]
    python = request.getfixturevalue(fixture) if fixture else sys.executable
    script = write(tmp_path, PROGRAM)
    session = terminal("-m", "gradpdb", "--debugger", debugger, script, python=python)
    session.prompt()
    typed = [("leve", "ls", "the backward call"), ("p d.sha", "pe", r"\(3,\)")]
    typed.append(("p $grad_o", "ut", r"\(1\.\)"))
    for start, rest, reply in typed:
        session.send(f"{start}\t")
        session.until(rest)
        session.send("\r")
        session.until(reply)
        session.prompt()


def test_sticky_mode_and_colours(pdbpp_python, terminal, tmp_path):
    session = terminal("-m", "gradpdb", write(tmp_path, PROGRAM), python=pdbpp_python)
    session.prompt()
    assert "\x1b[" in session.raw.partition("script.py\x1b")[2]
    assert "def distance(d):" in session.type("sticky")
    for command, shown in (("up", "def loss(w):"), ("origin", "def distance(d):")):
        assert shown in session.type(command)
        assert "\x1b[2J" in session.raw
    assert "ans" in session.type("saved")
    assert "-> " in session.type("goto 2")


def test_auto_survives_a_pdbpp_that_breaks_on_import(terminal, tmp_path):
    broken = tmp_path / "broken"
    for name in ("pdb.py", "pdbpp.py"):  # as pdb++ 0.12.1 is on Python 3.13.0
        write(broken, "raise AttributeError('no _colorize')", name)
    script = write(
        tmp_path,
        f"import sys, gradpdb\nsys.path.insert(0, {str(broken)!r})\nx = 41\ngradpdb.set_trace()\nx",
    )
    session = terminal(script)
    assert "pdbpp does not work here (AttributeError: no _colorize)" in session.prompt()
    assert session.type("p x + 1") == "42"


def test_without_a_terminal_there_are_no_colours(pdbpp_ipython_python, piped, tmp_path):
    script = write(tmp_path, PROGRAM)
    for debugger in ("auto", "pdbpp", "ipython"):
        options = ("--debugger", debugger, "--prompt", "always", "-c", "up", "-c", "ll")
        commands = ["p step_number"]
        run = piped(
            "-m", "gradpdb", *options, script, commands=commands, python=pdbpp_ipython_python
        )
        assert run.replies[1] == "17" and "\x1b" not in run.out + run.err


def test_inside_ipython_with_pdbpp_installed(pdbpp_ipython_python, terminal, tmp_path):
    write(tmp_path, PROGRAM)
    session = terminal("-m", "IPython", "--simple-prompt", python=pdbpp_ipython_python)
    for line in ("import pdb, gradpdb; gradpdb.enable()", "%run script.py"):
        session.until(r"In \[\d\]:")
        session.send(f"{line}\r")
    session.until(r"In \[3\]:")
    session.send("gradpdb.pm()\r")
    assert "script.py(9)distance()" in session.prompt()
    assert "pinfo" in session.type("help").split()
    session.type("up")
    assert session.type("p step_number") == "17"


def test_inside_ipython(terminal, tmp_path):
    """The shell's own debugger class is the base, and its plain %debug finds the forward frame."""
    write(tmp_path, PROGRAM)
    session = terminal("-m", "IPython")
    session.until(r"In \[")
    session.send("import gradpdb; gradpdb.enable(); print('o' + 'n!')\r")
    session.until("on!")
    session.send("%run script.py\r")
    session.until("Forward trace")
    session.send("%debug\r")
    assert "script.py(9)distance()" in session.until("ipdb>")
    session.send("up ;; p step_number * 1000 ;; q\r")
    session.until("17000")
    session.until(r"In \[")
    session.send("gradpdb.pm()\r")
    assert "script.py(9)distance()" in session.prompt()
    assert "ans" in session.type("saved")
    session.send("leve\t")
    session.until("ls")
    session.send("\r")
    session.until("the backward call")


def test_check_debugger():
    prompt.check_debugger("ipython")
    with pytest.raises(ValueError, match="choose from auto, pdb, pdbpp, ipython"):
        prompt.check_debugger("gdb")
    with pytest.raises(ValueError, match="pip install pdbpp"):
        prompt.check_debugger("pdbpp")
