"""On a device that is not the CPU. A process cannot unload one, so each of these starts its own."""

import os
from pathlib import Path

import pytest
from support import ROOT, python, report_of, write

HERE = Path(__file__).parent
DEVICE = os.environ.get("GRADPDB_TEST_DEVICE", "hostmem")


@pytest.fixture(autouse=True)
def the_device_can_be_imported(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)


def passes(*args):
    run = python("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *args, cwd=ROOT)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]


@pytest.mark.skipif(DEVICE != "hostmem", reason="this machine's device has no meters")
def test_what_only_a_device_shows():
    passes(HERE / "on_device.py")


def test_every_kind_of_failure():
    names = "nonfinite", "late_checks", "later_passes", "graph_errors", "hints"
    files = [f"tests/pytorch/test_{name}.py" for name in names]
    passes(
        "-p", "accelerator", "-k", "not jax and not scipy", *files, "tests/escapes/test_stops.py"
    )


def test_the_silent_failures():
    files = [
        f"tests/pytorch/test_{name}.py" for name in ("no_gradient", "wrong_gradient", "spikes")
    ]
    chosen = "the_line or which_input or no_trace or element or gan or of_weights or switched_on"
    passes("-p", "accelerator", "-k", chosen, *files)
    passes("-p", "accelerator", "-k", "loss_that_changes", "tests/watching/test_silent.py")


def test_watch_mode():
    passes("-p", "accelerator", "tests/watching/test_diagnoses.py", "tests/watching/test_steps.py")


def test_watch_replays_on_the_default_device(tmp_path):
    source = """
        import accelerator, torch
        torch.set_default_device(accelerator.NAME)
        model = torch.nn.Linear(2, 1)
        for step in range(30):
            x = torch.full((2,), 25.0 - step).log()
            model(x).sum().backward()
    """
    run, report = report_of(write(tmp_path, source), tmp_path, "--watch")
    assert (report["culprit"]["line"], report["culprit"]["locals"]["step"]) == (5, "25"), run.stderr


PROGRAM = """
    import sys, accelerator, torch

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            doubled = gradient * 2
            return doubled

    def hook(gradient):
        if stops_in_hook:
            breakpoint()
        return gradient

    def train(step):
        w = torch.full((2,), 3.0 - step, device=accelerator.NAME, requires_grad=True)
        root = Double.apply(w).sqrt()
        root.register_hook(hook)
        root.sum().backward()
        print("trained", step)

    for step in range(4):
        stops_in_hook = step == 2
        if step < 2:
            breakpoint()
        train(step)
        print("traced", step, sys.gettrace() is not None)
"""


def test_the_prompt_follows_the_program_onto_the_devices_thread(tmp_path):
    at_a_line = ["break 10", "continue", "p 'got %s' % (gradient.shape,)", "where", "clear 1", "c"]
    at_a_node = ["break_node sqrt", "continue", "break_node clear", "next", "continue"]
    in_a_hook = ["next", "next", "next", "p 'now in', gradient.shape", "continue"]
    after_death = ["-c", "p 'step is %d' % step", "-c", "saved"]
    commands = "\n".join([*at_a_line, *at_a_node, *in_a_hook]) + "\n"
    script = write(tmp_path, PROGRAM)
    run = python("-m", "gradpdb", "--debugger", "pdb", *after_death, script, stdin=commands)
    first, second, third, last = run.stdout.split("traced")
    assert "got torch.Size([2])" in first and "script.py(22)train()" in first, first
    assert 'script.py(23)train()\n-> print("trained", step)' in second, second
    assert "script.py(10)backward()" in third and "<string>" not in third, third
    assert "step is 3" in last and "result" in last, last
    assert "True" not in [each.split()[1] for each in (second, third, last)]
