"""`why`, `--check output`, `--ignore`, and the notice about a swallowed exception."""

import contextlib
import io
import math

import autograd
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support import assert_blames, diagnosis_of, python, report_of, write
from torch import nn

import gradpdb

FORWARD = "forward-nonfinite"


def spoiled():
    return torch.tensor([1.0, -1.0]).log()  # culprit


def test_why_names_the_layer_that_first_overflowed():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)).half()
    nn.init.constant_(model[0].weight, 100), nn.init.constant_(model[1].weight, 1000)
    with gradpdb.record(), torch.inference_mode():
        x = torch.ones(2).half()
        output = model(x)  # culprit
        found, finite = gradpdb.why(output), gradpdb.why(x)
    assert_blames(found, FORWARD)
    assert (found.culprit.module, finite) == ("model.1", None)


def test_why_for_every_sort_of_value():
    def traced(x):
        root = autograd.numpy.sqrt(x)  # culprit
        found.append(gradpdb.why(root))
        return x

    with gradpdb.record(), np.errstate(invalid="ignore"):
        array = jnp.log(jnp.array([-1.0]))  # culprit
        found = [gradpdb.why(each) for each in (array + 1, spoiled().numpy(), spoiled()[1].item())]
        autograd.grad(traced)(-1.0)
    for each in found:
        assert_blames(each, FORWARD)


def test_why_says_when_it_cannot_know():
    old = spoiled()
    assert "recording is off" in gradpdb.why(old).summary
    with gradpdb.record():
        assert gradpdb.why(old).culprit is None
        assert "on purpose" in str(gradpdb.why(torch.full((2,), -math.inf)))
    assert gradpdb.why(3) is None
    with pytest.raises(TypeError, match="not str"):
        gradpdb.why("loss")


def test_why_at_a_breakpoint_and_the_commands_that_then_follow_it(tmp_path):
    source = """
        import torch
        def layer(x, depth):
            return x * 1e20
        x = torch.ones(2)
        for depth in range(3):
            x = layer(x, depth)
        healthy = torch.ones(1)
        breakpoint()
        print("went on")
    """
    typed = "why healthy\nwhy 'a'\nwhy x\ntrail\norigin\np ('depth', depth)\ncontinue\n"
    run = python("-m", "gradpdb", write(tmp_path, source), stdin=typed)
    for words in (
        "healthy is finite",
        "neither an array",
        "starting in mul",
        "('depth', 1)",
        "went on",
    ):
        assert words in run.stdout, run.stdout + run.stderr
    assert run.returncode == 0


WAYS_OUT = {
    "item": lambda x: x[1].item(),
    "tolist": lambda x: x.tolist(),
    "numpy": np.asarray,
    "print": print,
    "format": lambda x: f"{x[1]:.2f}",
    "save": lambda x: torch.save({"weights": x}, io.BytesIO()),
    "cast": lambda x: x.long(),
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_the_output_check_stops_a_value_that_an_op_made_and_no_other(way):
    assert_blames(diagnosis_of(lambda: WAYS_OUT[way](spoiled()), check="output"), FORWARD)
    with gradpdb.record():
        WAYS_OUT[way](spoiled())
    with gradpdb.record(check="all"):
        WAYS_OUT[way](torch.full((2,), -math.inf))
        WAYS_OUT[way](torch.from_numpy(np.array([1.0, np.nan])) * 2)
        WAYS_OUT[way](spoiled().nan_to_num())
        with gradpdb.ignore():
            WAYS_OUT[way](spoiled())


def test_the_output_check_in_jax():
    def program():
        print(jnp.sqrt(jnp.array([-1.0])))  # culprit

    assert_blames(diagnosis_of(program, check="output"), FORWARD)


def test_only_the_checks_that_are_named_run():
    def bad_gradient():
        torch.zeros(1, requires_grad=True).sqrt().backward()  # culprit

    with gradpdb.record(check="output"):
        bad_gradient()
    for check in ("output,inf", ["output", "nonfinite"], ["inf", lambda *_: False]):
        assert_blames(diagnosis_of(bad_gradient, check=check), "backward-nonfinite")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"check": "nan,outptu"}, "'outptu'"),
        ({"check": "none,nan"}, "cannot go with others"),
        ({"check": []}, "must be one of"),
        ({"ignore": "pyro/infer"}, "not the name of a module"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(ValueError, match=words):
        gradpdb.record(**settings)


SOLVER = """
    import torch
    def solve(f, starts):
        for start in starts:
            x = torch.tensor(start, requires_grad=True)
            (slope,) = torch.autograd.grad(f(x), x)
            found = slope.isfinite().item()
            print(found)
        if start < 0:
            raise RuntimeError("no start was any good")
"""


@pytest.mark.parametrize(("starts", "status"), [([-1.0, 1.0], 0), ([-1.0, -2.0], 1)])
def test_an_ignored_module_is_forgiven_until_it_gives_up(starts, status, tmp_path):
    write(tmp_path, SOLVER, "solver.py")
    script = write(tmp_path, f"import solver\ndef f(x): return x.sqrt()\nsolver.solve(f, {starts})")
    run, report = report_of(script, tmp_path, "--ignore", "solver")
    assert (run.returncode, len(run.stdout.split())) == (status, 2), run.stderr
    if status:
        assert report["culprit"]["line"] == 2 and "got -2.0" in report["trail"][0]["what"]
        assert "no start was any good" in run.stderr
    else:
        assert report is None and report_of(script, tmp_path)[0].returncode == 1


def bad_step():
    torch.zeros(1, requires_grad=True).sqrt().backward()


def test_a_broad_handler_gets_one_notice(capsys):
    with gradpdb.record():
        for _ in range(3):
            try:
                bad_step()
            except (MemoryError, RuntimeError):
                continue
        with contextlib.suppress(Exception):
            spoiled().requires_grad_().sum().backward()
    said = capsys.readouterr().err
    assert said.count("caught gradpdb's exception") == 2
    assert f"test_asking.py:{bad_step.__code__.co_firstlineno + 1}." in said


def test_a_handler_that_means_it_gets_none(capsys):
    with gradpdb.record():
        try:  # noqa: SIM105
            bad_step()
        except gradpdb.NonFiniteGradientError:
            pass
        try:
            bad_step()
        except Exception as error:
            assert gradpdb.diagnose(error)
    assert capsys.readouterr().err == ""


STOPPING = """
    import math, sys, torch
    model = torch.nn.Linear(2, 1)
    for step in range(30):
        x = torch.ones(2) / (step != 25)
        loss = model(x).sum()
        if not math.isfinite(loss.item()):
            sys.exit(7)
        loss.backward()
"""


@pytest.mark.parametrize("options", [(), ("--watch",)])
def test_an_exit_under_the_runner_keeps_its_status_and_gets_everything(options, tmp_path):
    dump = tmp_path / "run.dump"
    asked = (*options, "--dump", dump, "-c", "p 'step', step")
    run, report = report_of(write(tmp_path, STOPPING), tmp_path, *asked)
    assert (run.returncode, report["culprit"]["line"]) == (7, 4), run.stderr
    assert "('step', 25)" in run.stdout
    assert "('step', 25)" in python("-m", "gradpdb", "--open", dump, "-c", "p 'step', step").stdout


def test_pytest_adds_the_diagnosis_to_a_failed_assertion(tmp_path):
    source = """
        import torch
        def test_it():
            y = torch.tensor([-1.0]).log()
            assert torch.isfinite(y).all()
    """
    run = python("-m", "pytest", "--gradpdb", write(tmp_path, source, "test_it.py"), cwd=tmp_path)
    assert "starting in log" in run.stdout and "test_it.py:3 in test_it" in run.stdout


def test_ipython_shows_the_diagnosis_and_opens_the_forward_frame():
    cells = [
        "%load_ext gradpdb",
        "import torch",
        "def share(x, row): return x / x.sum()",
        "torch.multinomial(share(torch.zeros(2), 4), 1)",
        "%gradpdb",
        "p ('row', row)",
        "quit",
    ]
    run = python("-m", "IPython", "--simple-prompt", "--no-banner", stdin="\n".join(cells) + "\n")
    assert "starting in div" in run.stdout and "('row', 4)" in run.stdout, run.stdout
    assert "op_mode" not in run.stdout
