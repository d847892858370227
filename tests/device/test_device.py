"""On a device that is not the CPU. A process cannot unload one, so each of these starts its own."""

import os
from pathlib import Path

from support import ROOT, python, report_of, write

HERE = Path(__file__).parent
PATH = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])


def passes(*args):
    run = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", *args, cwd=ROOT, env={"PYTHONPATH": PATH}
    )
    assert run.returncode == 0, run.stdout[-6000:]


def test_what_only_a_device_shows():
    passes(HERE / "on_device.py")


def test_watch_replays_on_the_default_device(tmp_path, monkeypatch):
    source = """
        import hostmem, torch
        torch.set_default_device("hostmem")
        model = torch.nn.Linear(2, 1)
        for step in range(30):
            x = torch.full((2,), 25.0 - step).log()
            model(x).sum().backward()
    """
    monkeypatch.setenv("PYTHONPATH", PATH)
    run, report = report_of(write(tmp_path, source), tmp_path, "--watch")
    assert (report["culprit"]["line"], report["culprit"]["locals"]["step"]) == (5, "25"), run.stderr
