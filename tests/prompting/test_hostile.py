"""Programs and terminals that would trip a debugger up."""

import re
import sys

import pytest
from support import write

HEAD = """\
import os, sys, time, warnings
import autograd.numpy as np
from autograd import grad
warnings.simplefilter("ignore")
"""
PLAIN = (
    HEAD
    + "def f(x):\n    größe = 17\n    return np.sqrt(x) * größe\n{before}\ngrad(f)(np.zeros(()))\n"
)
RUN = ("-m", "gradpdb", "--prompt", "always")
LOCALS = """
import time, torch

touched = []

class Raises:
    def __repr__(self):
        touched.append("repr")
        raise SystemExit("no")

class Hangs:
    def __repr__(self):
        print("hang" + "ing", flush=True)
        while True:
            try:
                time.sleep(60)
            except Exception:
                pass

class Huge:
    def __repr__(self):
        return "\\x1b[2J" + "x" * 10**7

class Touchy:
    def __getattr__(self, name):
        touched.append(name)
        raise AttributeError(name)

    @property
    def weight(self):
        touched.append("weight")

    @property
    def __class__(self):
        touched.append("class")
        return Touchy

def f(x, raises, hangs, huge, many):
    touchy, numbers, escape = *others, "\\x1b]0;title\\x07"
    return x.sqrt(), raises, hangs, huge, touchy, numbers, many, escape  # \x1b[2J

arguments = Raises(), Hangs(), Huge(), [0] * 10**7
others = Touchy(), (n for n in range(3))
f(torch.zeros((), requires_grad=True), *arguments)[0].backward()
"""


def test_showing_a_frame_runs_none_of_the_users_code(piped, tmp_path):
    looking = ["why", "where", "ll", "list", "up", "down", "live", "live", "node", "saved", "graph"]
    asked = ["args", "p raises", "p huge", "pp many", "many", "p escape", "p list(numbers)"]
    run = piped(*RUN, write(tmp_path, LOCALS), commands=[*looking, "p touched", *asked])
    touched, args, raises, huge, pretty, many, escape, numbers = run.replies[len(looking) + 1 :]
    assert touched == "[]" and "hanging" not in "".join(run.replies[: len(looking) + 1]) + run.err
    assert "raises = *** repr(raises) failed: SystemExit: no ***" in args
    assert "hangs = <Hangs>  (its repr did not end within 1 s)" in args
    assert raises == "*** SystemExit: no"
    assert "10,000,004 characters" in huge and "10,000,000 items" in pretty and "items" in many
    assert (escape, numbers) == (r"'\x1b]0;title\x07'", "[0, 1, 2]")
    assert len(run.out) < 100_000 and "\x1b" not in run.out + run.err


def test_control_keys(terminal, tmp_path):
    session = terminal("-m", "gradpdb", "--debugger", "pdb", write(tmp_path, LOCALS))
    session.prompt()
    session.send("p touchy.wei\t")
    session.until("ght")
    session.send("\x03")
    session.until("KeyboardInterrupt")
    session.prompt()
    session.send("p hangs\r")
    session.until("hanging")
    session.send("\x03")
    session.until("KeyboardInterrupt")
    session.prompt()
    assert "weight" not in session.type("p touched")
    session.send("\x04")
    assert session.status() == 1 and "Traceback" not in session.rest


def test_no_color_and_a_narrow_terminal(terminal, tmp_path):
    script = write(tmp_path, PLAIN.format(before=""))
    session = terminal("-m", "gradpdb", script, env={"NO_COLOR": "1"}, columns=40)
    diagnosis = session.until("\n> ")
    assert max(map(len, diagnosis.splitlines())) <= 40 and "sqrt" in diagnosis
    raw = session.raw
    session.prompt()
    assert not re.search(r"\x1b\[[\d;]*m", raw + session.raw)


@pytest.mark.parametrize("change", ["os.remove(__file__)", "open(__file__, 'w').write('edited')"])
def test_source_is_shown_as_it_ran(change, piped, tmp_path):
    source = PLAIN.format(before="").replace(
        "    größe = 17\n", f"    größe = 17; x = x * 1; {change}\n"
    )
    run = piped(*RUN, write(tmp_path, source), commands=["ll", "list", "where"])
    assert all("return np.sqrt(x) * größe" in reply for reply in [*run.replies, run.err])


def test_source_that_never_was(piped, tmp_path):
    script = write(tmp_path, f"exec({PLAIN.format(before='')!r}, {{}})")
    opening, listing, args, value = piped(*RUN, script, commands=["ll", "args", "p größe"]).replies
    assert opening == "> <string>(7)f()" and "source of <string> is not available" in listing
    assert args.startswith("x = ") and value == "17"


@pytest.mark.parametrize(
    ("encoding", "head", "newline"),
    [("utf-8-sig", "", "\r\n"), ("latin-1", "# coding: latin-1\n", "\n")],
)
def test_source_in_other_encodings(encoding, head, newline, piped, tmp_path):
    script = tmp_path / "größe und raum.py"
    source = head + PLAIN.format(before="").replace("np.sqrt(x) * größe", "größe * np.sqrt(x)")
    script.write_text(source, encoding=encoding, newline=newline)
    opening, listing = piped(*RUN, script, commands=["ll"]).replies
    assert opening.endswith("-> return größe * np.sqrt(x)\n                  ^^^^^^^^^^")
    assert "def f(x):" in listing


def test_an_ascii_locale(piped, tmp_path):
    env = {
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
        "PYTHONIOENCODING": "ascii",
    }
    script = write(tmp_path, PLAIN.format(before=""))
    run = piped(*RUN, script, commands=["ll", "why", "p locals()", "graph"], env=env)
    assert all(r"gr\xf6\xdfe" in reply for reply in [*run.replies[:4], run.err])
    assert "sqrt" in run.replies[4]


@pytest.mark.parametrize("stream", ["stdin", "stdout", "stderr"])
def test_a_closed_stream(stream, piped, tmp_path):
    script = write(tmp_path, PLAIN.format(before=f"sys.{stream}.close()"))
    run = piped(*RUN, "-c", "open('ran', 'w').close()", "-c", "saved", script)
    assert run.status == 1 and (tmp_path / "ran").exists() and "Traceback" not in run.err


def test_a_deep_stack(piped, tmp_path):
    source = HEAD + "def f(x, n):\n    return f(x, n - 1) if n else np.sqrt(x)\n"
    script = write(tmp_path, source + "grad(f)(np.zeros(()), 900)\n")
    run = piped(*RUN, script, commands=["up 600", "p n", "where"], python=sys.executable)
    assert run.replies[2] == "600" and len(run.err.splitlines()) < 24
