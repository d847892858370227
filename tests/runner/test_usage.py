"""Bad usage gets one clear line and status 2, before the program runs."""

import os
import re
from importlib.metadata import version

import pytest
from support import ROOT, python, write

BAD = [
    ([], "name a script"),
    (["-m"], "-m needs a module's name"),
    (["missing.py"], "cannot open missing.py: No such file"),
    (["-m", "missing"], "No module named missing"),
    (["folder"], "can't find '__main__' module"),
    (["--frobnicate", "script.py"], "--frobnicate"),
    (["--rep", "r.json", "script.py"], "--rep"),
    (["--check", "big", "script.py"], "invalid choice: 'big'"),
    (["--budget", "lots", "script.py"], "write it like 512MB"),
    (["--report"], "--report: expected one argument"),
    (["--report=", "script.py"], "the file name is empty"),
    (["--report", "r.txt", "script.py"], "must end in .json or .html"),
    (["--report", "nowhere/r.json", "script.py"], "there is no folder"),
    (["--report", "x" * 300 + ".json", "script.py"], "too long"),
    (["--dump", "folder", "script.py"], "it is a folder"),
    (["--dump", "script.py", "script.py"], "that is a script's name"),
    (["--dump", "r.json", "--report", "r.json", "script.py"], "it is also the report"),
    (["--open", "missing"], "missing"),
    (["--open", "script.py"], "script.py"),
    (["--open", "saved", "script.py"], "runs no program"),
]


@pytest.mark.parametrize(("words", "message"), BAD, ids=[" ".join(w)[:40] for w, _ in BAD])
def test_bad_usage(tmp_path, words, message):
    write(tmp_path, "print('it ran')")
    (tmp_path / "folder").mkdir()
    run = python("-m", "gradpdb", *words, cwd=tmp_path)
    assert (run.returncode, run.stdout) == (2, "")
    [line] = run.stderr.splitlines()
    assert line.startswith("gradpdb: ")
    assert message in line
    assert sorted(os.listdir(tmp_path)) == ["folder", "script.py"]


def test_a_syntax_error_opens_no_prompt(tmp_path):
    run = python("-m", "gradpdb", "--prompt", "always", write(tmp_path, "print('it ran')\nx = ("))
    assert (run.returncode, run.stdout) == (1, "")
    assert "Traceback" not in run.stderr
    assert run.stderr.endswith("SyntaxError: '(' was never closed\n")


def test_version():
    assert python("-m", "gradpdb", "--version").stdout == f"gradpdb {version('gradpdb')}\n"


def test_the_manual_has_the_real_help():
    run = python("-m", "gradpdb", "--help", env={"COLUMNS": "80"})
    page = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    shown = re.search(r"\$ gradpdb --help\n(.*?)```", page, re.DOTALL)[1]
    assert shown.split() == run.stdout.split()  # argparse wraps lines by Python's version
