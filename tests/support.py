"""Helpers that tests of several parts share."""

import json
import linecache
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import gradpdb
from gradpdb.runtime import session

ROOT = Path(__file__).resolve().parent.parent
#: What a frame of gradpdb's own shows. The bare word may be in any path, as a clone's name.
PACKAGE = os.path.join(ROOT, "gradpdb", "")
EXAMPLES = ROOT / "examples"
#: The examples that fail in one process under the runner, each with the options that it needs.
RUNNER_EXAMPLES = {
    "autograd_second_order": (),
    "autograd_underflow": (),
    "autograd_where": (),
    "custom_function": (),
    "gpt2_penalty": (),
    "hidden_state": (),
    "jax_flax": (),
    "jax_scan": (),
    "nested_grad": (),
    "recurrent_sqrt": (),
    "residual_in_place": (),
    "running_scale": (),
    "sampling_policy": (),
    "steep_gradient": (),
    "summed_items": (),
    "watch_long_run": (),
    "watch_unchanged": ("--watch",),
}


def since_torch(version):
    """Marks a test of what gradpdb cannot do on an older torch."""
    import torch

    return pytest.mark.xfail(torch.__version__ < version, reason=f"it needs torch {version}")


def write(folder, source, name="script.py"):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def python(*args, stdin="", env=None, **options):
    """Run a real interpreter with no terminal."""
    return subprocess.run(
        [sys.executable, *map(str, args)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=300,
        env={**os.environ, **(env or {})},
        **options,
    )


def report_of(script, folder, *options):
    """Run a script under the runner. Returns the process and its JSON report, if any."""
    path = Path(folder, "report.json")
    run = python("-m", "gradpdb", "--report", path, *options, script)
    return run, json.loads(path.read_text()) if path.exists() else None


def failure_of(program, **settings):
    """Call a program that must fail under recording, and return its `Failure`."""
    with pytest.raises(Exception) as caught, gradpdb.record(**settings):
        program()
    failure = session.failure_of(caught.value)
    if failure is None:
        raise caught.value
    return failure


def diagnosis_of(program, **settings):
    return failure_of(program, **settings).diagnosis


def line_at(place):
    """The source line of a culprit, step or level. Tests mark the right one with a comment."""
    return linecache.getline(place.file, place.line)


def assert_blames(diagnosis, kind, **variables):
    """The culprit is the line marked `# culprit`, with these locals."""
    assert diagnosis.kind == kind, diagnosis
    assert diagnosis.culprit is not None, diagnosis
    assert "# culprit" in line_at(diagnosis.culprit), diagnosis
    seen = {name: diagnosis.culprit.locals.get(name) for name in variables}
    assert seen == {name: repr(value) for name, value in variables.items()}, diagnosis


def on_device(tensor):
    """For data that starts on the CPU, in a test that also runs with another default device."""
    import torch

    return tensor.to(torch.get_default_device())
