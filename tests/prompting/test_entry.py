"""`debug`, `pm` and `post_mortem`, and what a program sees of the splice."""

import io
import subprocess
import sys
import traceback

import autograd.numpy as np
import pytest
from autograd import grad
from support import PACKAGE, write

import gradpdb
from gradpdb import entry
from gradpdb.runtime import session, splice

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
PROGRAM = """
    import sys, warnings, gradpdb
    import autograd.numpy as np
    from autograd import grad

    warnings.simplefilter("ignore")

    @gradpdb.debug
    def step(t):
        with gradpdb.debug():
            return grad(lambda x: np.sqrt(x) * t)(np.zeros(()))

    {before}
    try:
        step(17)
    except gradpdb.NonFiniteGradientError:
        sys.exit(7)
"""


def root(x):
    label = "forward"  # noqa: F841
    return np.sqrt(x)


def caught():
    with pytest.raises(gradpdb.NonFiniteGradientError) as info, gradpdb.record():
        grad(root)(np.zeros(()))
    return info.value


@pytest.fixture
def typed(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.StringIO(text))


def test_debug_opens_once_and_the_exception_goes_on(terminal, tmp_path):
    session = terminal(write(tmp_path, PROGRAM.format(before="")))
    assert session.prompt().count("gradient became") == 1
    assert session.type("p t") == "17"
    assert "inf" in session.type("p grad(np.sqrt)(np.zeros(()))")  # no alarm at the prompt
    session.send("c\r")
    assert session.status() == 7 and "gradpdb:" not in session.rest and PACKAGE not in session.rest


def test_debug_takes_commands_that_were_piped_in(piped, tmp_path):
    run = piped(write(tmp_path, PROGRAM.format(before="")), commands=["p t"])
    assert (run.replies[1], run.status) == ("17", 7)


@pytest.mark.parametrize("before", ["", "sys.stdin.close()", "sys.stdin = None"])
def test_debug_does_not_wait_for_nobody(tmp_path, before):
    command = [sys.executable, write(tmp_path, PROGRAM.format(before=before))]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert process.wait(timeout=120) == 7  # with its stdin still open
        assert process.stderr.read().count("gradient became") == 1


def test_post_mortem_and_pm(typed, capsys, monkeypatch):
    error = caught()
    for name in ("last_exc", "last_value"):
        monkeypatch.setattr(sys, name, error, raising=False)

    def while_handling():
        try:
            raise error
        except gradpdb.NonFiniteGradientError:
            gradpdb.post_mortem()

    ways = (
        gradpdb.pm,
        lambda: gradpdb.post_mortem(error),
        lambda: gradpdb.post_mortem(error.__traceback__),
        while_handling,
    )
    for way in ways:
        typed("p label\n")
        way()
        out, err = capsys.readouterr()
        assert "(gradpdb) 'forward'" in out and err.startswith("gradpdb: a gradient became")
    assert session.pauses == 0


def test_another_exception_gets_the_ordinary_post_mortem(typed, capsys):
    with pytest.raises(KeyError) as info:
        (lambda key: {}[key])("absent")
    typed("p key\n")
    gradpdb.post_mortem(info.value)
    assert capsys.readouterr()[0].count("(gradpdb) 'absent'") == 1


def test_with_nothing_to_open_the_error_says_so(monkeypatch):
    for name in ("last_exc", "last_value"):
        monkeypatch.delattr(sys, name, raising=False)
    with pytest.raises(ValueError, match="no last exception"):
        gradpdb.pm()
    with pytest.raises(ValueError, match="needs an exception"):
        gradpdb.post_mortem()
    with pytest.raises(ValueError, match="never raised"):
        gradpdb.post_mortem(KeyError())
    with pytest.raises(TypeError, match="not str"):
        gradpdb.post_mortem("oops")


def test_the_splice_is_made_once_and_can_be_left_out():
    error = caught()
    entry.failed_in_scope(error, prompt=False)
    frames = traceback.extract_tb(error.__traceback__)
    names = [frame.name for frame in frames]
    assert names.count("forward_pass") == 1 and names[-1] == "root"
    assert (frames[-1].line, frames[-1].colno, frames[-1].end_colno) == (
        "return np.sqrt(x)",
        11,
        21,
    )
    plain = [frame.name for frame in traceback.extract_tb(splice.unspliced(error.__traceback__))]
    assert plain == names[: names.index("forward_pass")]
    assert len(traceback.extract_tb(error.__traceback__)) == len(frames)


@pytest.mark.parametrize(
    "target",
    [
        "gradpdb.entry.splice",
        "gradpdb.report.text.render",
        "gradpdb.prompt.places.Tour.of_failure",
        "gradpdb.prompt.bases._real_pdb",
        "gradpdb.prompt.stack.StackLayer.format_stack_entry",
        "gradpdb.prompt.graph.table",
        "gradpdb.prompt.loop.Prompt.postcmd",
    ],
)
def test_a_fault_of_ours_never_hides_the_users_error(target, monkeypatch, typed, capsys):
    import gradpdb.prompt.bases

    monkeypatch.delenv("GRADPDB_STRICT")
    monkeypatch.setattr("gradpdb.runtime.faults._said", set())
    monkeypatch.setattr("gradpdb.prompt.has_input", lambda: True)
    monkeypatch.setattr(target, lambda *_, **__: 1 / 0, raising=False)
    typed("saved\n")
    with pytest.raises(gradpdb.NonFiniteGradientError), gradpdb.debug():
        grad(root)(np.zeros(()))
    out, err = capsys.readouterr()
    assert "internal error" in out + err and "gradient became" in err
    assert session.pauses == 0
