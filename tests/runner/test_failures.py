"""What the runner does on a failure. HIPS autograd stands in wherever any framework would do."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import zipfile
from dataclasses import fields
from datetime import UTC, datetime

import pexpect
import pytest
from support import ROOT, python, report_of, write

from gradpdb.model import Culprit, Diagnosis, Level, Step

MODEL = """\
import autograd.numpy as np
from autograd import grad

def distance(d, t):
    return np.sqrt(d * d)  # café

def loss(x):
    total = 0.0
    for t in range(5):
        total = total + distance(x - t, t)
    return total

def fail():
    return grad(loss)(3.0)

"""
FAILING = MODEL + "fail()\n"
BROKEN_RULE = """
from autograd.extend import defvjp, primitive

@primitive
def double(x):
    return 2 * x

def rule(g):
    raise ValueError("no derivative today")

defvjp(double, lambda ans, x: rule)

def fail_in_backward():
    return grad(lambda x: double(x))(1.0)

"""
DIAGNOSIS = re.compile(r"^gradpdb: .*(NaN|inf)", re.MULTILINE)


def run_in(folder, source, *options, **settings):
    write(folder, source)
    return python("-m", "gradpdb", *options, "script.py", cwd=folder, **settings)


def culprit_in(path):
    culprit = json.loads(path.read_text())["culprit"]
    return culprit["line"], culprit["function"], culprit["locals"].get("t")


ROOT_OF_ZERO = (5, "distance", "3")


def test_the_diagnosis_goes_to_stderr_once_and_stdin_is_left_alone(tmp_path):
    source = MODEL + "import atexit\natexit.register(lambda: print(input()))\nfail()"
    run = run_in(tmp_path, source, stdin="p 6 * 7\n")
    assert (run.returncode, run.stdout) == (1, "p 6 * 7\n")
    assert len(DIAGNOSIS.findall(run.stderr)) == 1
    assert "script.py:5" in run.stderr
    assert "Traceback" not in run.stderr


def test_the_report_has_the_documented_keys(tmp_path):
    before = datetime.now(UTC).replace(microsecond=0)
    script = write(tmp_path, FAILING)
    _, report = report_of(script, tmp_path)
    assert report["format"] == 1
    assert (report["framework"], report["kind"]) == ("autograd", "backward-nonfinite")
    assert report["culprit"]["file"] == str(script)
    assert culprit_in(tmp_path / "report.json") == ROOT_OF_ZERO
    assert before <= datetime.fromisoformat(report["created"]) <= datetime.now(UTC)

    page = (ROOT / "docs" / "report-format.md").read_text(encoding="utf-8")
    documented = set(re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE))
    keys = {field.name for kind in (Diagnosis, Culprit, Step, Level) for field in fields(kind)}
    assert documented >= keys | set(report)


@pytest.mark.parametrize("name", ["r.json", "r.html"])
def test_secrets_stay_out_of_the_report(tmp_path, name):
    source = FAILING.replace("(d, t):", "(d, t, password=__import__('os').getenv('DOOR')):")
    run_in(tmp_path, source, "--report", name, env={"DOOR": "opensesame"})
    report = (tmp_path / name).read_text(encoding="utf-8")
    assert "password" in report
    assert "opensesame" not in report


def test_a_framework_error_keeps_its_traceback_and_is_explained_once(tmp_path):
    source = """
        import torch
        y = torch.ones(2, requires_grad=True).exp()
        y += 1
        y.sum().backward()
    """
    run, report = report_of(write(tmp_path, source), tmp_path)
    assert (run.returncode, report["kind"], report["culprit"]["line"]) == (1, "inplace", 3)
    traceback, _, diagnosis = run.stderr.partition("gradpdb: ")
    assert traceback.startswith("Traceback (most recent call last):\n")
    assert "\nRuntimeError: one of the variables needed for gradient computation" in traceback
    files = re.findall(r'File "(.*)"', traceback)
    assert [file for file in files if f"{os.sep}torch{os.sep}" not in file] == [
        str(tmp_path / "script.py")
    ]
    assert "y += 1" in diagnosis
    assert "Forward trace" not in run.stderr


def test_commands_need_no_terminal_and_see_no_runner_frames(tmp_path):
    run = run_in(tmp_path, FAILING, "-c", "up", "-c", "p t * 1001", "-c", "where", stdin="p 6 * 7")
    assert run.returncode == 1
    assert "3003" in run.stdout
    assert not re.search(r"\b42$", run.stdout, re.MULTILINE)
    assert "program.py" not in run.stdout
    assert "runpy" not in run.stdout


@pytest.mark.parametrize("leaving", ["", "quit", "continue", "exit()", "!raise SystemExit(0)"])
def test_prompt_always_reads_a_pipe_after_the_files_are_written(tmp_path, leaving):
    typed = f"p sorted(__import__('os').listdir())\n{leaving}\n"
    options = ["--prompt", "always", "--report", "r.json", "--dump", "d"]
    run = run_in(tmp_path, FAILING, *options, stdin=typed)
    assert "['d', 'r.json', 'script.py']" in run.stdout
    assert run.returncode == 1
    assert "Traceback" not in run.stderr


def on_a_terminal(folder, source, *options):
    command = ["-m", "gradpdb", "--debugger", "pdb", *options, str(write(folder, source))]
    return pexpect.spawn(
        sys.executable,
        command,
        encoding="utf-8",
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def status_of(terminal):
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


def test_a_terminal_gets_the_prompt_even_if_the_script_redirected_its_output(tmp_path):
    terminal = on_a_terminal(tmp_path, MODEL + "import io, sys\nsys.stdout = io.StringIO()\nfail()")
    terminal.expect_exact("(gradpdb) ")
    terminal.sendline("p t * 1001")
    terminal.expect_exact("3003")
    terminal.expect_exact("(gradpdb) ")
    terminal.sendeof()
    assert status_of(terminal) == 1


def test_the_program_waits_for_the_prompt_of_a_daemon_thread(tmp_path):
    ending = """
        import threading
        opened = threading.Event()
        threading.Thread(target=fail, daemon=True).start()
        opened.wait()
        print("main" + " is done")
    """
    terminal = on_a_terminal(tmp_path, MODEL + textwrap.dedent(ending))
    terminal.expect_exact("(gradpdb) ")
    terminal.sendline("opened.set()")
    terminal.expect_exact("main is done")
    terminal.sendline("p t * 1001")
    terminal.expect_exact("3003")
    terminal.sendline("quit")
    assert status_of(terminal) == 1


def test_a_background_job_does_not_wait_at_a_prompt(tmp_path):
    job = shlex.join([sys.executable, "-m", "gradpdb", str(write(tmp_path, FAILING))])
    terminal = pexpect.spawn("sh", ["-mc", f"{job} & wait $!"], encoding="utf-8", timeout=120)
    assert status_of(terminal) == 1
    assert "a gradient became NaN" in terminal.before
    assert "(gradpdb) " not in terminal.before


def test_prompt_never(tmp_path):
    terminal = on_a_terminal(tmp_path, FAILING, "--prompt", "never")
    assert status_of(terminal) == 1
    assert "(gradpdb) " not in terminal.before


def test_another_error_gets_the_ordinary_post_mortem_and_no_report(tmp_path):
    source = "def f(n):\n    return n / 0\nf(6)"
    run = run_in(tmp_path, source, "--report", "r.json", "-c", "p n * 1001", "-c", "where")
    assert (run.returncode, "6006" in run.stdout) == (1, True)
    assert "program.py" not in run.stdout
    assert run.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert os.listdir(tmp_path) == ["script.py"]


@pytest.mark.parametrize(("check", "status"), [("nan", 1), ("inf", 0), ("none", 0)])
def test_check(tmp_path, check, status):
    assert run_in(tmp_path, FAILING, "--check", check).returncode == status


def test_budget(tmp_path):
    source = FAILING.replace("def distance(d, t):", "def distance(d, t, big=None):").replace(
        "x - t, t)", "x - t, t, np.ones(10_000))"
    )
    assert "freed" in run_in(tmp_path, source, "--budget", "0", "-c", "p big").stdout
    assert "freed" not in run_in(tmp_path, source, "--budget", "1MB", "-c", "p big").stdout


def test_keep_going_reports_each_line_once_and_files_the_first(tmp_path):
    source = MODEL + textwrap.dedent("""
        for _ in range(3):
            fail()
            grad(lambda x: np.arccos(x))(np.array(1.0))
        print("finished")
    """)
    run = run_in(tmp_path, source, "--keep-going", "--report", "r.json", "--prompt", "always")
    assert (run.returncode, run.stdout) == (1, "finished\n")
    assert len(DIAGNOSIS.findall(run.stderr)) == 2
    assert culprit_in(tmp_path / "r.json") == ROOT_OF_ZERO


def test_the_failure_that_ends_a_run_replaces_one_that_was_let_pass(tmp_path):
    script = write(tmp_path, FAILING + BROKEN_RULE + "fail_in_backward()")
    run, report = report_of(script, tmp_path, "--keep-going")
    assert (run.returncode, report["kind"]) == (1, "backward-error")


INDIRECT = {
    "raised from": "try: fail()\nexcept Exception as e: raise KeyError('mine') from e",
    "raised during": "try: fail()\nexcept Exception: raise KeyError('mine') from None",
    "exit": "try: fail()\nexcept Exception: raise SystemExit('mine')",
    "group": "try: fail()\nexcept Exception as e: kept = e\nraise ExceptionGroup('mine', [kept])",
    "thread": "t = threading.Thread(target=fail, name='mine'); t.start(); t.join()",
    "thread after the end": (
        "def late(): threading.main_thread().join(); fail()\n"
        "threading.Thread(target=late, name='mine').start()"
    ),
    "own hook": "sys.excepthook = lambda *_: print('mine', file=sys.stderr)\nfail()",
}


@pytest.mark.parametrize("ending", INDIRECT.values(), ids=INDIRECT)
def test_a_failure_that_comes_by_another_way(tmp_path, ending):
    run = run_in(tmp_path, f"{MODEL}import sys, threading\n{ending}", "--report", "r.json")
    assert (run.returncode, "mine" in run.stderr) == (1, True)
    assert len(DIAGNOSIS.findall(run.stderr)) == 1
    assert "Forward trace" not in run.stderr
    assert culprit_in(tmp_path / "r.json") == ROOT_OF_ZERO


def test_a_failure_that_the_script_handles_gets_a_notice_and_no_more(tmp_path):
    source = MODEL + "try: fail()\nexcept RuntimeError: raise SystemExit(0)"
    run, report = report_of(write(tmp_path, source), tmp_path)
    assert (run.returncode, report, run.stderr.count("gradpdb:")) == (0, None, 1)


def test_a_failure_that_the_script_has_debugged_is_filed_but_not_shown_again(tmp_path):
    source = MODEL + "import gradpdb\nwith gradpdb.debug():\n    fail()"
    options = ["--report", "r.json", "--prompt", "always"]
    run = run_in(tmp_path, source, *options, stdin="quit\nquit\n")
    assert (run.returncode, run.stdout.count("(gradpdb) ")) == (1, 1)
    assert len(DIAGNOSIS.findall(run.stderr)) == 1
    assert culprit_in(tmp_path / "r.json") == ROOT_OF_ZERO


def test_ctrl_c_while_a_file_is_written(tmp_path):
    os.mkfifo(tmp_path / "r.json")  # with no reader, writing it waits for ever
    terminal = on_a_terminal(tmp_path, FAILING, "--report", str(tmp_path / "r.json"))
    terminal.expect_exact("--keep-going")
    terminal.sendintr()
    assert status_of(terminal) == 1
    assert "Traceback" not in terminal.before


def test_breakpoint(tmp_path):
    source = "n = 6\nbreakpoint()\nprint('went on')"
    run = run_in(tmp_path, source, stdin="p n * 1001\ncontinue\n")
    assert re.search(r"\(gradpdb\) 6006\n.*went on", run.stdout, re.DOTALL)
    run = run_in(tmp_path, source, "--report", "r.json", stdin="quit\n")
    assert (run.returncode, run.stderr, "went on\n" in run.stdout) == (0, "", False)
    assert run_in(tmp_path, source, env={"PYTHONBREAKPOINT": "0"}).stdout == "went on\n"


def test_files_follow_the_first_directory_and_a_dump_reopens(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    source = MODEL + "import os\nos.chdir('elsewhere')\nfail()"
    run_in(tmp_path, source, "--report", "r.html", "--dump", "saved")
    assert "distance" in (tmp_path / "r.html").read_text(encoding="utf-8")
    (tmp_path / "script.py").unlink()
    options = ["--open", "saved", "--report", "r.json", "-c", "p t * 1001"]
    run = python("-m", "gradpdb", *options, cwd=tmp_path)
    assert (run.returncode, "3003" in run.stdout) == (0, True)
    assert DIAGNOSIS.search(run.stderr)
    assert culprit_in(tmp_path / "r.json") == ROOT_OF_ZERO


@pytest.mark.parametrize("name", ["r.json", "r.html"])
def test_an_earlier_report_is_neither_left_in_place_nor_lost(tmp_path, name):
    options = ["--report", name, "--dump", "saved"]
    run_in(tmp_path, FAILING, *options)
    earlier = (tmp_path / name).read_bytes()
    run = run_in(tmp_path, "pass", *options)
    assert sorted(os.listdir(tmp_path)) == [f"{name}.old", "saved", "script.py"]
    assert (tmp_path / f"{name}.old").read_bytes() == earlier
    assert f"is now {name}.old" in run.stderr
    assert "saved is as it was before" in run.stderr


def test_someone_elses_file_is_not_moved(tmp_path):
    other = write(tmp_path, '{"launcher": "gradpdb"}', "r.json")
    assert "as it was before" in run_in(tmp_path, "pass", "--report", "r.json").stderr
    assert other.read_text() == '{"launcher": "gradpdb"}'


def test_a_file_that_cannot_be_written_loses_nothing_else(tmp_path):
    (tmp_path / "out").mkdir()
    source = MODEL + "import os\nos.rmdir('out')\nfail()"
    run = run_in(tmp_path, source, "--report", "out/r.json", "--dump", "d", "-c", "p t * 1001")
    assert "cannot write the report out/r.json: No such file" in run.stderr
    assert DIAGNOSIS.search(run.stderr)
    assert (run.returncode, "3003" in run.stdout, (tmp_path / "d").exists()) == (1, True, True)


# Hostile programs and surroundings.


def assert_found(run, folder, line=5, text="np.sqrt(d * d)"):
    assert run.returncode == 1, run.stderr
    assert culprit_in(folder / "r.json") == (line, "distance", "3")
    assert "3003" in run.stdout
    assert text in run.stderr
    assert "Traceback" not in run.stderr


ASKED = ("-m", "gradpdb", "--report", "r.json", "--dump", "d", "-c", "p t * 1001", "-c", "ll")
SPELLINGS = {
    "BOM": (FAILING.encode("utf-8-sig"), 5),
    "CRLF": (FAILING.replace("\n", "\r\n").encode(), 5),
    "CR": (FAILING.replace("\n", "\r").encode(), 5),
    "Latin-1": (f"# coding: latin-1\n{FAILING}".encode("latin-1"), 6),
    "form feed": (f"\f\n# \u2028\n{FAILING}".encode(), 7),
}


@pytest.mark.parametrize(("content", "line"), SPELLINGS.values(), ids=SPELLINGS)
def test_source_in_any_spelling_at_any_path(tmp_path, content, line):
    script = tmp_path / "mes données" / "训练 1.py"
    script.parent.mkdir()
    script.write_bytes(content)
    run = python(*ASKED, script, cwd=tmp_path)
    assert_found(run, tmp_path, line, "np.sqrt(d * d)  # café")
    assert json.loads((tmp_path / "r.json").read_text())["culprit"]["file"] == str(script)


@pytest.mark.parametrize("change", ["os.remove(__file__)", "open(__file__, 'w').write('0\\n' * 9)"])
@pytest.mark.parametrize("words", ["job/train.py", "-m job.train", "importer.py"])
def test_source_that_is_removed_or_edited_during_the_run(tmp_path, change, words):
    write(tmp_path, f"import os; {change}\n{FAILING}", "job/train.py")
    write(tmp_path, "import job.train", "importer.py")
    run = python(*ASKED, *words.split(), cwd=tmp_path)
    assert_found(run, tmp_path, 6)
    assert "def distance(d, t):" in run.stdout


def test_source_from_stdin(tmp_path):
    assert_found(python(*ASKED, "-", stdin=FAILING, cwd=tmp_path), tmp_path)


def test_source_in_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("model.py", MODEL)
        archive.writestr("__main__.py", "import model\nmodel.fail()")
    assert_found(python(*ASKED, "app.zip", cwd=tmp_path), tmp_path)


def test_source_from_exec(tmp_path):
    script = write(tmp_path, f"exec({FAILING!r})")
    assert_found(python(*ASKED, script, cwd=tmp_path), tmp_path, text="<string>:5")


def test_source_from_python_dash_c():
    run = python("-c", f"{MODEL}import gradpdb\ngradpdb.record(fail)()")
    assert "gradpdb.NonFiniteGradientError" in run.stderr
    assert "culprit: <string>:5 in distance" in run.stderr


def test_an_ascii_locale(tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    script = write(tmp_path, FAILING, "é.py")
    run = python(*ASKED, script, cwd=tmp_path, env=ascii_only, errors="replace")
    assert_found(run, tmp_path)


def test_namesakes_of_the_modules_that_the_prompt_needs(tmp_path):
    for name in ("bdb", "cmd", "code", "jinja2", "pdb", "rich", "safetensors", "uuid"):
        write(tmp_path, "MINE = True", f"{name}.py")
    write(tmp_path, "VALUE = 'from helpers'", "helpers.py")
    ending = "import atexit, code, rich\natexit.register(lambda: print(__import__('code').MINE))\n"
    script = write(tmp_path, f"{MODEL}{ending}breakpoint()\nfail()")
    typed = "p __import__('helpers').VALUE"
    run = python(*ASKED, "-c", typed, script, cwd=tmp_path, stdin="continue\n")
    assert_found(run, tmp_path)
    assert "'from helpers'" in run.stdout
    assert run.stdout.endswith("True\n")


@pytest.mark.parametrize("stream", ["stdin", "stdout", "stderr"])
@pytest.mark.parametrize("closer", ["the script", "the shell"])
def test_a_closed_stream(tmp_path, stream, closer):
    closing = f"import sys\nsys.{stream}.close()\n" if closer == "the script" else ""
    descriptor = ["stdin", "stdout", "stderr"].index(stream)
    run = subprocess.run(
        [sys.executable, *ASKED, "--prompt", "always", write(tmp_path, f"{MODEL}{closing}fail()")],
        cwd=tmp_path,
        input="",
        capture_output=True,
        text=True,
        preexec_fn=None if closing else lambda: os.close(descriptor),
        env={**os.environ, "PYTHONWARNINGS": "ignore"},
    )
    assert run.returncode == 1
    assert culprit_in(tmp_path / "r.json") == ROOT_OF_ZERO
    assert stream == "stderr" or DIAGNOSIS.search(run.stderr)
    assert "Traceback" not in run.stderr


def test_a_forked_child_leaves_the_files_and_the_prompt_to_its_parent(tmp_path):
    source = MODEL + textwrap.dedent("""
        import os
        if os.fork() == 0:
            raise KeyError("in the child")
        print("child:", os.waitstatus_to_exitcode(os.wait()[1]))
        fail()
    """)
    run = run_in(tmp_path, source, *ASKED[2:])
    assert "KeyError: 'in the child'" in run.stderr
    assert run.stdout.startswith("child: 1\n")
    assert (run.returncode, culprit_in(tmp_path / "r.json")) == (1, ROOT_OF_ZERO)


FAULTS = [
    "gradpdb.runtime.session:Scope",
    "gradpdb.cli.shadowed_modules:ShadowedModules.hidden",
    "gradpdb.cli.outputs:Output.settle",
    "gradpdb.cli.handler:Handler.failure",
    "gradpdb.runtime.session:chain",
    "gradpdb.report.text:show",
    "gradpdb.report.json_report:write",
    "gradpdb.report.dump:save",
    "gradpdb.prompt:open_failure",
]


@pytest.mark.parametrize("target", FAULTS)
def test_a_fault_in_gradpdb_hides_neither_the_error_nor_the_status(tmp_path, target):
    launcher = f"""
        import pkgutil, sys
        from gradpdb.cli import main
        module, _, name = {target!r}.partition(":")
        *owner, name = name.split(".")
        setattr(pkgutil.resolve_name(".".join([module, *owner])), name, lambda *_, **__: 1 / 0)
        sys.exit(main())
    """
    command = [write(tmp_path, launcher, "launcher.py"), *ASKED[2:]]
    settings = {"cwd": tmp_path, "env": {"GRADPDB_STRICT": "0"}}
    run = python(*command, write(tmp_path, MODEL + BROKEN_RULE + "fail_in_backward()"), **settings)
    assert "\nValueError: no derivative today\n" in run.stderr
    assert "gradpdb: internal error while" in run.stderr
    assert (run.returncode, run.stderr.count("Traceback")) == (1, 1)
    assert python(*command, write(tmp_path, "raise SystemExit(3)"), **settings).returncode == 3
