"""The commands at a failure. HIPS autograd makes the graphs: the prompt knows no framework."""

import dataclasses
import io
import linecache
import pdb
import pickle
import re
import sys

import autograd.numpy as np
import pytest
from autograd import grad
from autograd.extend import defvjp, primitive
from support import ROOT, failure_of

import gradpdb
from gradpdb import prompt
from gradpdb.model import Absent, Failure, Frame, Site, Stop
from gradpdb.prompt.loop import COMMANDS, Prompt
from gradpdb.report import dump

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def roots(d, *, power=1):
    node, grads, graph = None, [1, 2], 5  # noqa: F841
    return np.sqrt(d * d) * power


def loss(w):
    total = 0.0
    for t in range(30):
        total = total + np.sum(roots(w - t))
    return total


@pytest.fixture(scope="module")
def failure():
    return failure_of(lambda: grad(loss)(np.array([0.5, 17.0, 0.25])))


@pytest.fixture(scope="module", params=["live", "dump"])
def either(request, failure, tmp_path_factory):
    if request.param == "live":
        return failure
    path = tmp_path_factory.mktemp("dump") / "failure.gradpdb"
    dump.save(failure, path)
    return dump.load(path)


def test_pdbs_commands_work_on_the_forward_stack(either, talk):
    opening, args, listing, up, t, again, where, newest = talk(
        either, "args", "ll", "up", "p t", "", "where", "down 9"
    )
    assert opening.endswith("roots()\n-> return np.sqrt(d * d) * power\n          ^^^^^^^^^^^^^^")
    assert re.fullmatch(r"d = array\(.*\)\npower = 1", args)
    assert "def roots" in listing and "^^^" in listing and "def loss" not in listing
    assert "loss()" in up and t == again == "17"
    assert re.search(r"^> .*loss\(\)", where, re.M) and "/autograd/" not in where
    assert "roots()" in newest


def test_grads_and_saved_locate_the_bad_elements(either, talk):
    _, grads, saved, node, dollar = talk(either, "!!grads", "saved", "!!node", "p $grad_in[0][1]")
    assert "$grad_out[0]  float64[3]  0 NaN, 0 inf, range [1, 1]" in grads
    assert "$grad_in[0]  float64[3]  0 NaN, 1 inf, the rest in [0.0298507, 0.030303]" in grads
    assert "first bad: inf at [1]" in grads
    assert "where the gradient is bad: 0.0 at [1]" in saved
    assert node.startswith("sqrt at ") and "inputs   multiply" in node
    assert "inf" in dollar


def test_walking_the_graph(either, talk):
    said = talk(either, "inputs", "goto 1", "outputs", "goto 2", "trail", "goto 2", "trail")
    assert re.fullmatch(r"  1\. multiply at .*test_commands.py:\d+", said[1])
    assert said[2].endswith("-> return np.sqrt(d * d) * power\n                  ^^^^^")
    assert "1. sqrt" in said[3]
    assert said[4] == "*** the last list runs from 1 to 1"
    assert said[5].startswith("  1. sqrt")
    assert "\n> 2. " in said[7]
    _, _, origin, why, _, back = talk(either, "goto 2", "origin", "why", "goto 1", "p $node")
    assert origin.endswith("^" * 14) and why.startswith("gradpdb: a gradient became NaN")
    assert "sqrt" in back


def test_outputs_after_goto_in_a_running_program(capsys, monkeypatch):
    def f(x):
        y = np.exp(x)
        z = np.sin(y) * y
        gradpdb.set_trace()
        return z

    monkeypatch.setattr(sys, "stdin", io.StringIO("goto y\noutputs\ncontinue\n"))
    with gradpdb.record():
        grad(f)(1.0)
    assert re.search(r"1\. sin at .*\n +2\. multiply at", capsys.readouterr().out)


def test_a_leaf_is_shown_by_its_name(failure, talk):
    *_, listed, entered = talk(failure, *["inputs", "goto 1"] * 3)
    assert listed.startswith("  1. leaf w") and entered.startswith("-- leaf w")


def test_graph(either, talk, tmp_path):
    _, drawn, wrote, suffix, folder = talk(
        either, "!!graph", f"graph {tmp_path}/a b.dot", "graph a.png", f"graph {tmp_path}/no/a.dot"
    )
    assert "sqrt" in drawn and "multiply" in drawn
    assert wrote.startswith("wrote") and "sqrt" in (tmp_path / "a b.dot").read_text()
    assert suffix.startswith("***") and ".html" in suffix
    assert folder.startswith("*** cannot write")


def test_live_switches_and_switches_back(failure, talk):
    said = talk(failure, "up", "live", "p t", "down", "up", "p t", "live", "p t", "help live")
    assert "live frame" in said[2] and "snapshot" in said[7]
    assert (said[3], said[6], said[8]) == ("29", "29", "17")
    assert "self.step" in said[9]


@pytest.mark.parametrize(
    ("typed", "reply"),
    [
        ("grads", "[1, 2]\n  (grads is a variable here; !!grads gives the command)"),
        ("node", "None\n  (node is a variable here; !!node gives the command)"),
        ("grads[0]", "1"),
        ("grads.count(2)", "1"),
        ("grads + [3]", "[1, 2, 3]"),
        ("grads, power", "([1, 2], 1)"),
        ("node is None", "True"),
        ("graph * 2", "10"),
        ("graph == 5", "True"),
        ("saved = 3 ;; p saved", "3"),
        ("c = 4 ;; p c", "4"),
        ("d.shape", "(3,)"),
        ("a = 2 ;; a", "2\n  (a is a variable here; !!a gives the command)"),
        ("s = 2 ;; s ;; p 3", "2\n  (s is a variable here; !!s gives the command)\n3"),
        ("a = b = 2 ;; a + b ;; b*3 ;; a, b", "4\n6\n(2, 2)"),
        ("p = 2 ;; p not p ;; p(p) ;; p -p", "False\n2\n-2"),
        ("saved.shape", "*** NameError: name 'saved' is not defined"),
        ("saved twice", "*** saved takes no argument"),
        ("!!nothing", "*** there is no command 'nothing'"),
        ("!!p power", "1"),
        ("!power", "1"),
        ("p $nothing", "*** there is no $nothing; there are $node, $grad_in, $grad_out, $saved"),
        ("$mine = 6 ;; p $mine", "6"),
        ("p (x := 2) + sum(x for _ in 'ab') ;; p x", "6\n2"),
        ("up x", "*** Invalid frame count (x)"),
        ("goto", "*** usage: goto N, or goto TENSOR"),
        ("goto 0", "*** the last list runs from 1 to 3"),
        ("goto nowhere", "*** NameError: name 'nowhere' is not defined"),
        ("p", "*** an expression is needed"),
        ("raise SystemExit(3)", "*** SystemExit: 3"),
        ("jump 3", "*** this frame is a record of the past: nothing can run in it"),
        ("restart", "*** gradpdb does not restart a program: quit, and run it again"),
        ("next-node", "*** no program is running: set node breakpoints from a breakpoint()"),
    ],
)
def test_commands_and_variables_are_told_apart(failure, talk, typed, reply):
    assert talk(failure, typed)[1] == reply


@pytest.mark.parametrize("command", ["q", "c", "n", "s", "r", "until", "exit()", "EOF"])
def test_leaving_keeps_anothers_tracer_and_the_line_cache(failure, command, capsys):
    def tracer(frame, event, arg):
        return None

    linecache.getlines(__file__)
    before, cached = sys.gettrace(), linecache.cache[__file__]
    sys.settrace(tracer)
    try:
        prompt.open_failure(failure, commands=[command, "p 'still here'"], interactive=False)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert "still here" not in capsys.readouterr().out
    assert linecache.cache[__file__] is cached


def test_an_imported_function_does_not_hide_pdbs_command(failure, talk):
    assert "loss()" in talk(failure, "where = np.where", "where")[2]


def test_interact_and_statements_of_several_lines(failure, capsys, monkeypatch):
    typed = "for i in grads:\n    print(i * 111)\n\ninteract\n[power * g for g in grads]\n1/0\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed + "$saved['ans'][1]\nexit()\np 'back'\n"))
    prompt.open_failure(failure, debugger="pdb")
    out = capsys.readouterr().out
    assert re.search(r"(?s)111\n222\n.*\[1, 2\].*ZeroDivisionError.*0\.0.*'back'", out), out


def test_without_interactive_stdin_is_never_read(failure, capsys):
    # pytest's stdin raises when it is read.
    prompt.open_failure(failure, commands=["interact", "clear", "if 1:", "p 7"], interactive=False)
    out = capsys.readouterr().out
    assert out.endswith("7\n") and "(gradpdb)" not in out and "internal" not in out


def test_nested_levels(talk):
    def f(x):
        return x * np.sqrt(x * 1.0 + 1e-250) ** 3 / (x + 1e-200)

    def first(x):
        return grad(f)(x)

    def second(x):
        return grad(first)(x)

    failure = failure_of(lambda: grad(second)(np.float64(1e-120)))
    count = len(failure.diagnosis.levels)
    assert count > 1
    said = talk(failure, "levels", "parent", *["child"] * count, "up 1000", "where")
    assert said[1].startswith("> 1. ") and f"{count + 1}. the backward call" in said[1]
    assert said[2].startswith("*** Oldest level")
    assert said[3].startswith("-- 1st derivative: ") and "-> return grad(" in said[3]
    assert "the node that failed" in said[count + 1]
    assert said[count + 2].startswith("*** Newest level")
    assert said[-2].startswith("-- forward pass: ") and said[-1].startswith("-- forward pass: ")


def test_the_raising_frame_is_on_the_stack(talk):
    @primitive
    def odd(x):
        return x

    def backward(g):
        reason = "no rule"
        raise KeyError(reason)

    defvjp(odd, lambda ans, x: backward)

    def forward(x):
        layer = 3
        return odd(x) * layer

    failure = failure_of(lambda: grad(forward)(1.0))
    opening, where, down, reason, up, layer, error = talk(
        failure, "where", "down", "p reason", "up", "p layer", "down"
    )
    assert "`down` leads there" in opening and "-> return odd(x) * layer" in opening
    assert re.search(r"(?s)> \S+forward\(\).*-- the backward pass.*raise KeyError", where)
    assert down.startswith("-- the backward pass") and reason == "'no rule'"
    assert up.startswith("-- the forward pass") and layer == "3"
    assert "raise KeyError" in error


def test_with_no_culprit_it_opens_at_the_backward_call(failure, talk):
    unknown = Failure.build("autograd", "disconnected", "something", call=failure.call)
    opening, *refusals, levels, origin = talk(
        unknown, "node", "saved", "grads", "parent", "trail", "graph", "p $node", "levels", "origin"
    )
    assert opening.startswith("The culprit is not known: this is the backward call.")
    assert "grad(loss)" in opening and "grad(loss)" in origin
    assert all(each.startswith("*** ") for each in refusals)
    assert levels.startswith("> 1. the backward call")


def test_a_line_with_no_node_falls_back_on_the_failing_one(failure, talk):
    elsewhere = dataclasses.replace(failure, culprit=Site(failure.call))
    *described, dollar, parent = talk(elsewhere, "node", "grads", "saved", "p $node", "parent")[1:]
    assert all(
        each.startswith("No node is here. The one that failed is sqrt") for each in described
    )
    assert "inf at [1]" in described[1] and "sqrt" in dollar and "`levels`" in parent


def test_a_failure_from_another_process_has_only_its_diagnosis(failure, talk):
    opening, why, goto, _, listing, value = talk(
        pickle.loads(pickle.dumps(failure)), "why", "goto 1", "where", "ll", "p 1 + 1"
    )
    assert "in another process" in opening and "sqrt" in why
    assert goto == "*** step 1 happened at no known line"
    assert "not available" in listing and value == "2"


def test_notes_and_evidence_at_a_site_with_no_node(talk):
    frame = Frame("gone.py", 2, "step", source=["def step(h, big):\n", "    h += 1\n"])
    frame.locals = {"h": np.ones(2), "big": Absent("freed float32[9]; raise --budget")}
    frame.notes = {"h": "written to since"}
    site = Site((frame,), values={"self": np.array([1.0, np.nan]), "alpha": 2})
    failure = Failure.build("torch", "inplace", "x", culprit=site, trail=[Stop("add_", "y", site)])
    shown = ["p h", "pp [h]", "h.sum()", "args", "display h[0]", "why"]
    said = talk(failure, *shown, "p big.shape", "saved", "p $saved['alpha']", "h = 1 ;; p h")
    assert all("written to since" in reply for reply in said[1 : len(shown) + 1])
    absent, saved, alpha, assigned = said[-4:]
    assert "(big is <freed float32[9]; raise --budget>)" in absent
    assert "self   float64[2]  1 NaN, 0 inf" in saved and "nan at [1]" in saved
    assert (alpha, assigned) == ("2", "1")
    assert frame.locals["h"].shape == (2,)  # the evidence itself is as it was


def test_help_and_the_reference_cover_every_command(failure, talk):
    overview, *pages = talk(failure, "help", *(f"help {name}" for name in COMMANDS))[1:]
    assert all(re.search(rf"^{name} +[A-Z]", overview, re.M) for name in COMMANDS)
    usages = [page.splitlines()[0].replace("|", "\\|") for page in pages]
    table = (
        (ROOT / "docs" / "prompt.md").read_text().partition("## Commands")[2].partition("\n## ")[0]
    )
    assert re.findall(r"^\| `(.+?)` \|", table, re.M) == usages

    added = {name[3:] for name in set(dir(Prompt)) - set(dir(pdb.Pdb)) if name.startswith("do_")}
    assert added == set(COMMANDS)
