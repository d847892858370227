"""`retry` and `skip`: mend a step at the prompt, and carry on.

The oracle is a plain run of the fixed script. Each fix leaves the bits of healthy steps alone.
A broken floor is -1 and not 0: from torch 2.14 on, a clamp at its bound passes no gradient.
"""

import gc
import io
import os
import runpy
import sys
import textwrap

import pexpect
import pytest
import torch
from support import EXAMPLES, ROOT, python, write
from watch_support import assert_same

import gradpdb
from gradpdb import prompt

BROKEN, FIXED = "size.sqrt()", "size.clamp_min(1e-9).sqrt()"
FIX = f"EDIT({BROKEN!r}, {FIXED!r})"


@pytest.fixture
def mend(run, monkeypatch, capsys):
    """Run a script, and type these lines at its prompts. `mend.said` has what was printed."""
    monkeypatch.setattr(prompt, "has_input", lambda: True)

    def stop(failure, error):
        prompt.open_failure(failure, error=error, debugger="pdb")

    def mend(source, bad, *lines, script=False):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{each}\n" for each in lines)))
        try:
            return run(source, bad, watched=script, stop=stop)
        finally:
            mend.said = "".join(capsys.readouterr())
            assert "internal error" not in mend.said, mend.said

    return mend


def plainly(source):
    return source.replace("@watch", "")


STEP = """
import functools
import gradpdb

watch = gradpdb.watch(model, optimizer, "prompt")
FLOOR = -1.0
{}

@watch
def step(number, x):
    optimizer.zero_grad()
    LOG.append(number)
    size = model(x).abs() * x
    loss = root(size).mean()
    loss.backward()
    optimizer.step()
    return loss.item()

for batch in data:
    LOG.append(step(*batch))
"""
MODULE = """
class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.floor = -1.0

    def forward(self, size):
        return size.clamp_min(self.floor).sqrt()

root = Root()
"""
CLOSURE = """
def make(floor, other=1e-9):
    def root(size):
        return size.clamp_min(floor).sqrt()
    return root

root = make(-1.0)
"""
FUNCTION = "def root(size): return size.sqrt()"
#: What defines `root`, and the edit that mends it.
EDITS = {
    "a function": (FUNCTION, BROKEN, FIXED),
    "a lambda": ("root = lambda size: size.sqrt()", BROKEN, FIXED),
    "a decorated function": (
        f"@functools.lru_cache(0)\n@torch.enable_grad()\n{FUNCTION}",
        BROKEN,
        FIXED,
    ),
    "a method": (MODULE, "(self.floor)", "(abs(self.floor) * 1e-9)"),
    "a new method": (
        MODULE,
        "(self.floor).sqrt()",
        "(self.least()).sqrt()\n    def least(self):\n        return super().train() and 1e-9",
    ),
    "a closure that drops a variable": (CLOSURE, "(floor).sqrt", "(1e-9).sqrt"),
    "a default": (
        "def root(size, floor=-1.0): return size.clamp_min(floor).sqrt()",
        "r=-1.0",
        "r=1e-9",
    ),
    "a constant": ("def root(size): return size.clamp_min(FLOOR).sqrt()", "R = -1.0", "R = 1e-9"),
    "a new helper": (
        FUNCTION,
        FUNCTION,
        "import math\ndef safe(x): return x.clamp_min(math.pow(10, -9))\n"
        "def root(size): return safe(size).sqrt()",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_loaded_and_training_goes_on(run, mend, name):
    definition, old, new = EDITS[name]
    source = STEP.format(definition)
    mended = mend(source, [4, 7], f"EDIT({old!r}, {new!r})", "retry", "continue")
    log = run.log
    assert "Loaded" in mend.said and "Not applied" not in mend.said, mend.said
    assert_same(mended, run(plainly(source).replace(old, new), [4, 7], watched=False))
    assert log == run.log


@pytest.mark.parametrize(
    ("definition", "typed"),
    [
        (MODULE, "self.floor = 1e-9"),
        (CLOSURE, "floor = 1e-9"),
        (EDITS["a constant"][0], "FLOOR = 1e-9"),
    ],
    ids=["attribute", "closure", "global"],
)
def test_an_assignment_at_the_prompt_counts(run, mend, definition, typed):
    source = STEP.format(definition)
    mended = mend(source, [4, 7], typed, "retry", "c")
    assert_same(mended, run(plainly(source).replace("-1.0", "1e-9"), [4, 7], watched=False))


@pytest.mark.parametrize("typed", ["x[2, 1] = 0.5", "x = x.where(x > 0, 0.5)"])
@pytest.mark.parametrize("fetches", [False, True])
def test_a_corrected_batch_counts(run, mend, typed, fetches):
    source = STEP.format(FUNCTION)
    if fetches:
        source = source.replace("(number, x):", "():\n    number, x = next(data)")
        source = source.replace("batch in data", "batch in [()] * 10")
    mended = mend(source, [4], "up", typed, "retry", "c")
    corrected = "data = ((n, x.where(x > 0, 0.5)) for n, x in data)\n" + plainly(source)
    assert_same(mended, run(corrected, [4], watched=False))


@pytest.mark.parametrize(
    ("settings", "floor"),
    [
        ("{'a': [1], 'loss': {'floor': -1.0}}", "own['loss']['floor']"),
        ("[1, -1.0]", "own[1]"),
        ("__import__('types').SimpleNamespace(floor=-1.0, sizes=[1])", "own.floor"),
    ],
)
def test_a_change_to_settings_that_the_prompt_has_copied_counts(run, mend, settings, floor):
    root = f"def root(size, own={settings}): return size.clamp_min({floor}).sqrt()"
    source = STEP.format(root)
    mended = mend(source, [4, 7], f"{floor} = 1e-9", "retry", "c")
    assert "Using your own" in mend.said
    assert_same(mended, run(plainly(source).replace("-1.0", "1e-9"), [4, 7], watched=False))


def test_a_change_to_settings_that_the_step_makes_anew_is_named(mend):
    root = "def root(size):\n    own = {'floor': 0.0}\n    return (size + own['floor']).sqrt()"
    mend(STEP.format(root), [4], "own['floor'] = 1e-9", "retry", "skip", "c")
    assert "Not applied: your own" in mend.said


def test_random_numbers_drawn_at_the_prompt_change_nothing(run, mend):
    source, draw = STEP.format(FUNCTION), "p torch.rand(2)"
    mended = mend(source, [4], draw, FIX, "retry", draw, "c")
    assert_same(mended, run(plainly(source).replace(BROKEN, FIXED), [4], watched=False))
    assert_same(mend(source, [4], draw, "skip", draw, "c"), mend(source, [4], "skip", "c"))


def test_what_cannot_be_applied_is_named_and_nothing_is_lost(run, mend):
    source = STEP.format(MODULE)
    typed = [
        *("EDIT('self.floor = -1.0', 'self.floor = (1e-9')", "retry"),
        *("EDIT('= (1e-9', '= 1e-9')", "EDIT('batch in data', 'batch in list(data)')", "retry"),
        *("EDIT('.sqrt()', '.root()')", "retry"),
        *("EDIT('.root()', '.sqrt()')", "self.floor = 1e-9", "retry", "next", "retry", "c"),
    ]
    mended, log = mend(source, [4], *typed), run.log
    said = mend.said
    for words in (
        "SyntaxError: '(' was never closed. Nothing was loaded or run.",
        "Not applied: Root.__init__ (script.py:",
        "Outside functions, only imports",
        "Step 4 fails again",
        "no attribute 'root'",
        "Step 4 is healthy",
        "`quit` ends it",
        "step 4 is over",
    ):
        assert words in said, mend.said
        said = said.partition(words)[2]
    assert_same(mended, run(plainly(source).replace("-1.0", "1e-9"), [4], watched=False))
    assert log == run.log


def test_an_edit_reaches_functions_that_the_collector_has_frozen(run, mend):
    source = STEP.format(f"{FUNCTION}\nimport gc; gc.freeze()")
    try:
        mend(source, [4], FIX, "retry", "c")
        assert "Loaded root" in mend.said and gc.get_freeze_count()
    finally:
        gc.unfreeze()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("definition", "name"),
    [
        (f"@torch.jit.script\n{FUNCTION}", "root"),
        (f"{FUNCTION}\nroot = torch.jit.script(root)", "root"),
        (f"{MODULE}root = torch.jit.script(root)", "Root.forward"),
    ],
    ids=["decorator", "call", "module"],
)
def test_an_edit_to_torchscript_is_not_called_loaded(mend, definition, name):
    mend(STEP.format(definition), [4], "EDIT('.sqrt()', '.square()')", "retry", "skip", "c")
    assert f"Not applied: {name}" in mend.said and "Loaded" not in mend.said, mend.said


def test_a_closure_cannot_gain_a_variable(mend):
    mend(STEP.format(CLOSURE), [4], "EDIT('(floor).sq', '(other).sq')", "retry", "skip", "c")
    assert "cannot gain or lose other" in mend.said


def test_a_new_diagnosis_has_the_new_source(mend):
    edit = "EDIT('def root(size): return size.sqrt()', '\\n\\ndef root(size): return size.log()')"
    with pytest.raises(gradpdb.NonFiniteGradientError):
        mend(STEP.format(FUNCTION), [4], edit, "retry", "ll", "c")
    again = mend.said.partition("Step 4 fails again")[2]
    assert "-> def root(size): return size.log()" in again and "starting in log" in mend.said


def test_an_exception_of_the_frameworks_is_mended(run, mend):
    source = STEP.format("def root(size): return size.exp().mul_(2)")
    mended = mend(source, [], "EDIT('mul_(', 'mul(')", "retry", "c")
    assert_same(mended, run(plainly(source).replace("mul_(", "mul("), watched=False))


def test_skip_drops_the_batch(run, mend):
    source = STEP.format(FUNCTION)
    mended = mend(source, [4, 7], "skip", "c", "retry", "skip", "c")
    assert run.log[6:8] == [4, None]
    without = "data = [each for each in data if each[0] not in BAD]\n" + plainly(source)
    assert_same(mended, run(without, [4, 7], watched=False))


def test_quit_ends_the_program_even_after_a_fix(mend):
    with pytest.raises(gradpdb.NonFiniteGradientError):
        mend(STEP.format(FUNCTION), [4], FIX, "retry", "quit")


def test_no_step_is_waiting_after_an_ordinary_failure(capsys):
    with pytest.raises(gradpdb.NonFiniteGradientError) as caught, gradpdb.record():
        torch.zeros(1, requires_grad=True).sqrt().backward()
    failure = gradpdb.runtime.session.failure_of(caught.value)
    prompt.open_failure(failure, commands=["retry", "skip"], interactive=False)
    assert capsys.readouterr().out.count("no step is waiting here") == 2


def test_a_file_with_a_byte_order_mark_and_crlf(run, mend):
    resave = (
        "(lambda p: p.write_bytes(b'\\xef\\xbb\\xbf' + p.read_bytes().replace(b'\\n', b'\\r\\n')))"
        "(__import__('pathlib').Path(__file__))"
    )
    mend(STEP.format(FUNCTION), [4], FIX, resave, "retry", "c")
    assert mend.said.count("Loaded") == 1 and len(run.log) == 20


BODY = """
optimizer.zero_grad()
size = model(x).abs() * x
loss = size.sqrt().mean()
LOG.append(number)
loss.backward()
optimizer.step()
"""


def script(before, after="", body=BODY):
    last = before.splitlines()[-1]
    indent = " " * (len(last) - len(last.lstrip()) + 4)
    return before + textwrap.indent(body, indent) + after


SCRIPTS = {
    "module level": script("for number, x in data:"),
    "epochs, with an exit": script(
        "def main():\n    total = 0\n    for epoch in range(3):\n"
        "        for number, x in batches(10, BAD):",
        "            total += 1\n            if number == 9: break\n            if total == 25:\n"
        "                return total\nLOG.append(main())",
    ),
    "while": script(
        "count = 0\nwhile count < 10:", "    count += 1", "\nnumber, x = next(data)" + BODY
    ),
    "a function for each step": script(
        "def step(number, x):", "for each in data:\n    step(*each)"
    ),
    "inside with": script("for number, x in data:\n    with torch.enable_grad():"),
    "a closure made in the loop": script(
        "for number, x in data:\n    def closure():",
        "    optimizer.step(closure)",
        BODY.replace("optimizer.step()", "return loss"),
    ),
    "semicolons": script(
        "for number, x in data:",
        "",
        BODY.replace("\nloss.backward()\n", "; loss.backward(); "),
    ),
    "backward last": script("for number, x in data:", "", BODY.replace("optimizer.step()\n", "")),
}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.parametrize("first", [2, 6], ids=["recorded", "watched"])
def test_an_edit_in_a_scripts_own_loop(run, mend, name, first):
    source, bad = SCRIPTS[name], [first, 8]
    mended, log = mend(source, bad, FIX, "retry", "c", script=True), run.log
    assert "Not applied" not in mend.said and "is healthy" in mend.said, mend.said
    assert_same(mended, run(source.replace(BROKEN, FIXED), bad, watched=False))
    assert log == run.log


@pytest.mark.parametrize("name", ["module level", "epochs, with an exit", "while"])
def test_an_edited_loop_is_watched_and_can_be_edited_again(run, mend, name):
    source = SCRIPTS[name]
    partly = "size.clamp_min(1e-9 if number != 9 else -1.0).sqrt()"
    typed = [f"EDIT({BROKEN!r}, {partly!r})", "retry", "c"]
    typed += [f"EDIT({partly!r}, {FIXED!r})", "EDIT('.step()', '.step(); LOG.append(0)')"]
    mended = mend(source, [2, 9], *typed, "why", "ll", "retry", "c", script=True)
    assert partly in mend.said and "--watch ran lines" in mend.said
    assert run.log[7:10] == [8, 9, 0]
    assert_same(mended, run(source.replace(BROKEN, FIXED), [2, 9], watched=False))


@pytest.mark.parametrize(
    "name", ["module level", "while", "a function for each step", "semicolons"]
)
def test_a_script_skips_a_batch(run, mend, name):
    source = SCRIPTS[name]
    mended = mend(source, [2, 6], "skip", "c", "skip", "c", script=True)
    assert run.log == list(range(1, 11))
    without = "data = (each for each in data if each[0] not in BAD)\n" + source.replace("10", "8")
    assert_same(mended, run(without, [2, 6], watched=False))


FETCH = "number, x = next(data)\n"
#: Each step fetches the next one's batch.
PREFETCHING = {
    "before backward": script(
        f"{FETCH}for _ in range(8):", "", BODY.replace("loss.back", f"{FETCH}loss.back")
    ),
    "after backward, in a function": script(
        f"def main():\n    {FETCH}    for _ in range(8):",
        "main()",
        BODY.replace("optimizer.step", f"LOG.sort()\n{FETCH}optimizer.step"),
    ),
    "in a watched function": script(
        f"import gradpdb\n{FETCH}@gradpdb.watch(model, optimizer, 'prompt')\ndef step():",
        "for _ in range(8):\n    step()",
        "\nglobal number, x" + BODY.replace("loss.back", f"{FETCH}loss.back"),
    ),
}


@pytest.mark.parametrize("name", PREFETCHING)
def test_a_skip_keeps_a_batch_that_was_fetched_ahead(run, mend, name):
    source = PREFETCHING[name]
    mended = mend(source, [6], "skip", "c", script="gradpdb.watch" not in source)
    assert run.log == list(range(1, 9))
    without = "data = (each for each in data if each[0] != 6)\n" + source.replace("(8)", "(7)")
    assert_same(mended, run(without, watched=False))


def test_a_skip_forgets_a_batch_that_was_kept_for_the_next_step(run, mend):
    source = STEP.format(FUNCTION + "\nlast = torch.ones(())").replace("h in data", "h in range(9)")
    source = source.replace("step(*batch)", "step()").replace(
        "(number, x):", f"():\n    global last\n    {FETCH}    old, last = last.mean(), x"
    )
    source = source.replace("model(x)", "model(x * old)")
    without = "data = (each for each in data if each[0] != 4)\n" + plainly(source)
    assert_same(mend(source, [4], "skip", "c"), run(without.replace("(9)", "(8)"), watched=False))


def test_a_scripts_own_continue_drops_the_batch(run, mend):
    source = SCRIPTS["module level"]
    guard = (
        "    LOG.append(number)",
        "    if x.min() == 0:\n        continue\n    LOG.append(number)",
    )
    mended, log = mend(source, [6, 8], f"EDIT{guard!r}", "retry", "c", script=True), run.log
    assert_same(mended, run(source.replace(*guard), [6, 8], watched=False))
    assert log == run.log


def test_a_scripts_batch_is_corrected_and_a_new_exit_is_refused(run, mend):
    source = script("for number, y in data:", "", "\nx = y * torch.rand(())" + BODY)
    typed = ["EDIT('LOG.append(number)', 'break')", "retry", "EDIT('break', 'LOG.append(number)')"]
    mended = mend(source, [6], *typed, "x[2, 1] = 0.5", "retry", "c", script=True)
    assert "leaves the running loop" in mend.said
    fixed = source.replace("rand(())", "rand(()); x[x == 0] = 0.5")
    assert_same(mended, run(fixed, [6], watched=False))


def test_an_edit_between_backward_and_the_update(run, mend):
    spoil = (
        "    for p in model.parameters():\n        p.grad /= p.grad.norm()\n    optimizer.step()"
    )
    source = SCRIPTS["module level"].replace("    optimizer.step()", spoil)
    source = source.replace("size.sqrt().mean()", "size.square().mean() * (number not in BAD)")
    fix = ("norm()", "norm().clamp_min(1e-30)")
    mended = mend(source, [6, 8], f"EDIT{fix!r}", "retry", "c", script=True)
    assert_same(mended, run(source.replace(*fix), [6, 8], watched=False))


def test_the_runner_ends_well_after_a_fix(tmp_path):
    source = (
        (EXAMPLES / "watch_unchanged.py").read_text().replace("300", "30").replace("401", "101")
    )
    path = write(tmp_path, source)
    fixed = write(tmp_path, source.replace("rate.log()", "(rate + 1e-30).log()"), "fixed.py")
    typed = [f"import shutil; shutil.copy({str(fixed)!r}, {str(path)!r})", "retry", "continue"]
    process = python("-m", "gradpdb", "--watch", *(w for each in typed for w in ("-c", each)), path)
    assert process.returncode == 0 and "step 100: loss" in process.stdout, process.stderr


def test_the_long_run_is_mended_in_a_real_terminal(tmp_path):
    source = (EXAMPLES / "watch_long_run.py").read_text()
    path = write(tmp_path, f"{source}    torch.save(model.state_dict(), 'weights.pt')\n")
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "HOME": str(tmp_path), "TERM": "dumb"}
    child = pexpect.spawn(sys.executable, [str(path)], cwd=tmp_path, env=environment, timeout=240)
    child.expect("in step 1500")
    child.expect_exact("(gradpdb) ")
    child.sendline("p number, int(gap.count_nonzero(-1).argmin())")
    child.expect_exact("(1500, 3)")
    old, new = "(gap * gap).sum(-1).sqrt()", "((gap * gap).sum(-1) + 1e-3).sqrt()"
    path.write_text(path.read_text().replace(old, new))
    child.sendline("retry")
    child.expect("Step 1500 is healthy")
    child.sendline("continue")
    child.expect("step 2000: loss")
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == 0

    plain = source.replace("@gradpdb.watch", "# ").replace(
        old, f"{old} if number < 1500 else {new}"
    )
    model = runpy.run_path(str(write(tmp_path, plain, "plain.py")), run_name="__main__")["model"]
    assert_same(dict(torch.load(tmp_path / "weights.pt")), dict(model.state_dict()))
