"""Ways to talk to the prompt: in this process, through a pipe, and at a real terminal."""

import fcntl
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
from support import ROOT

from gradpdb import prompt

ESCAPES = re.compile(r"\x1b(?:\[[\d;?]*[ -/]*[@-~]|[=>])")
THIS_PYTHON = "{}.{}".format(*sys.version_info)
BASICS = ("autograd==1.9.1", "rich")
#: Seconds. Only a test that is failing waits this long.
WAIT = 120


def replies(output, commands, errors=""):
    """What was said on opening, and in reply to each command, in order."""
    parts = [part.rstrip("\n") for part in re.split(r"\((?:gradpdb|Pdb)\) ", output)]
    assert "internal error" not in output, output
    assert len(parts) > len(commands), output + errors
    return parts[: len(commands) + 1]


@pytest.fixture
def talk(capsys, monkeypatch):
    """Type commands at a failure's prompt. Returns the opening words, then each reply."""

    def talk(failure, *commands, debugger="pdb"):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{c}\n" for c in commands)))
        prompt.open_failure(failure, debugger=debugger)
        return replies(capsys.readouterr().out, commands)

    return talk


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No .pdbrc or IPython profile of the developer's takes part."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "COLUMNS", "PYTHONBREAKPOINT"):
        monkeypatch.delenv(name, raising=False)


class Piped:
    """A real process whose stdin holds the commands."""

    def __init__(self, python, arguments, commands, env, cwd):
        run = subprocess.run(
            [str(python), *map(str, arguments)],
            input="".join(f"{command}\n" for command in commands),
            capture_output=True,
            encoding="utf-8",
            timeout=WAIT,
            env={**os.environ, "PYTHONPATH": str(ROOT), **env},
            cwd=cwd,
        )
        self.status, self.out, self.err = run.returncode, run.stdout, run.stderr
        assert "internal error" not in self.err, self.err
        self.commands = commands

    @property
    def replies(self):
        return replies(self.out, self.commands, self.err)


@pytest.fixture
def piped(tmp_path):
    def piped(*arguments, commands=(), python=sys.executable, env=None):
        return Piped(python, arguments, commands, env or {}, tmp_path)

    return piped


class Terminal:
    """A real process at a pseudo-terminal."""

    def __init__(self, python, arguments, env, cwd, columns):
        self.child = pexpect.spawn(
            str(python),
            list(map(str, arguments)),
            env={**os.environ, "PYTHONPATH": str(ROOT), "PROMPT_TOOLKIT_NO_CPR": "1", **env},
            cwd=cwd,
            encoding="utf-8",
            timeout=WAIT,
            dimensions=(40, columns),
        )
        self.child.delaybeforesend = None
        #: What came before the last match, escapes and all.
        self.raw = ""

    def until(self, pattern):
        if self.child.expect([pattern, pexpect.TIMEOUT]):
            pytest.fail(f"no {pattern!r} in:\n{ESCAPES.sub('', self.child.before)}", pytrace=False)
        self.raw = self.child.before
        assert "internal error" not in self.raw, self.raw
        return ESCAPES.sub("", self.raw).replace("\r", "")

    def prompt(self):
        return self.until(r"\(gradpdb\)")

    def type(self, command):
        """Line editors redraw the prompt, so a reply ends at a marker that is printed after it."""
        self.child.send(f"{command} ;; print('<' + 'end>')\r")
        text, raw = self.until("<end>"), self.raw
        self.prompt()
        self.raw = raw
        return text.rpartition("'end>')")[2].strip("\n ")

    def send(self, keys):
        self.child.send(keys)

    def status(self):
        self.rest = self.until(pexpect.EOF)
        self.child.close()
        return self.child.exitstatus


@pytest.fixture
def terminal(tmp_path):
    started = []

    def terminal(*arguments, python=sys.executable, env=None, columns=160):
        started.append(Terminal(python, arguments, env or {}, tmp_path, columns))
        return started[-1]

    yield terminal
    for each in started:
        each.child.close(force=True)


# Read now: the tests get another HOME, and pip's settings and pyenv are under the real one.
_REAL_ENVIRONMENT = dict(os.environ)
_PYENV = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()


def find_python(version):
    if version == THIS_PYTHON:
        return sys.executable
    installed = sorted(_PYENV.glob(f"versions/{version}.*/bin/python"), reverse=True)
    for candidate in filter(None, [shutil.which(f"python{version}"), *installed]):
        # A pyenv shim is on PATH even where it has no such version to run.
        if subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return candidate
    pytest.skip(f"Python {version} is neither on PATH nor under {_PYENV}")


@pytest.fixture
def other_python():
    return find_python


def environment(name, version, *packages):
    """The interpreter of a small virtual environment, which is built once and kept."""
    folder = ROOT / f".venv-{name}"
    python, stamp = folder / "bin" / "python", folder / "packages.txt"
    wanted = " ".join((version, *BASICS, *packages))
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other xdist workers wait for the first
        if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
            for old in ("bin", "lib"):
                shutil.rmtree(folder / old, ignore_errors=True)
            create = [find_python(version), "-m", "venv", "--without-pip", folder]
            install = [sys.executable, "-m", "pip", "--python", python, "install", "-q"]
            for command in (create, [*install, *BASICS, *packages]):
                run = subprocess.run(command, capture_output=True, text=True, env=_REAL_ENVIRONMENT)
                if run.returncode:
                    pytest.skip(f"cannot build {folder.name}: {run.stderr[-300:]}")
            stamp.write_text(wanted)
    return python


PYTHONS = os.environ.get("GRADPDB_TEST_PYTHONS", "3.11 3.12 3.13").split()


@pytest.fixture(scope="session", params=PYTHONS)
def each_python(request):
    version = request.param
    return sys.executable if version == THIS_PYTHON else environment(version, version)


@pytest.fixture(scope="session")
def pdbpp_python():
    """pdb++ replaces `pdb` on import, so it has an environment of its own."""
    return environment("pdbpp", THIS_PYTHON, "pdbpp==0.12.1")


@pytest.fixture(scope="session")
def pdbpp_ipython_python():
    return environment("pdbpp-ipython", THIS_PYTHON, "pdbpp==0.12.1", "ipython==9.19.1")
