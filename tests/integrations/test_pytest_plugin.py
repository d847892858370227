"""Real pytest runs, with and without --gradpdb."""

import sys
from xml.etree import ElementTree

import pexpect
import pytest
from support import PACKAGE, python, write

SUITE = """
    import threading
    import unittest

    import autograd.numpy as np
    import pytest
    from autograd import grad

    import gradpdb

    def distance(d, t):
        return np.sqrt(d * d)

    def gradient(x):
        return grad(lambda x: sum(distance(x - t, t) for t in range(5)))(x)

    @pytest.fixture
    def broken():
        return gradient(3.0)

    def test_healthy():
        assert gradient(0.5) == -3

    def test_nan(capsys):
        gradient(3.0)

    def test_fixture(broken):
        pass

    def test_thread():
        thread = threading.Thread(target=gradient, args=[3.0])
        thread.start()
        thread.join()

    class TestOld(unittest.TestCase):
        def test_unittest(self):
            gradient(3.0)

    @gradpdb.ignore()
    def test_ignored(tmp_path):
        assert np.isnan(gradient(3.0))

    @gradpdb.record(check="nan")
    def test_own_scope():
        assert np.isinf(grad(np.sqrt)(np.array(0.0)))
        gradient(3.0)

    def test_plain(answer=41):
        assert answer == 42
"""
PYTEST = ["-m", "pytest", "-p", "no:cacheprovider", "--junitxml=results.xml"]


def outcomes(folder, source, *options):
    """Runs pytest. Returns the process, and each test's failure text or None."""
    write(folder, source, "test_it.py")
    run = python(*PYTEST, *options, cwd=folder)
    found = {}
    for case in ElementTree.parse(folder / "results.xml").iter("testcase"):
        problems = [*case.iter("failure"), *case.iter("error")]
        found[case.get("name")] = problems[0].text if problems else None
    return run, found


@pytest.mark.parametrize("options", [[], ["-n", "2"], ["--tb=native"]], ids=str)
def test_a_nan_gradient_fails_its_test_with_the_diagnosis(tmp_path, options):
    run, found = outcomes(tmp_path, SUITE, "--gradpdb", *options)
    assert run.returncode == 1
    assert found.pop("test_healthy") is found.pop("test_ignored") is None
    plain = found.pop("test_plain")
    assert "gradpdb:" not in plain and PACKAGE not in plain
    assert set(found) == {
        "test_nan",
        "test_fixture",
        "test_thread",
        "test_unittest",
        "test_own_scope",
    }
    for text in found.values():
        traceback, _, diagnosis = text.partition("- gradpdb -")
        assert "NonFiniteGradientError" in traceback
        assert "Forward trace" not in traceback
        assert "session.py" not in traceback
        assert "forward_pass" not in traceback
        assert "test_it.py:11 in distance" in diagnosis
    assert run.stdout.count("- gradpdb -") == len(found)


def test_without_the_flag_nothing_happens(tmp_path):
    _, found = outcomes(tmp_path, SUITE)
    assert [name for name, text in found.items() if text] == ["test_own_scope", "test_plain"]


@pytest.mark.parametrize("options", [[], ["--gradpdb"]], ids=str)
def test_the_plugin_imports_no_framework(tmp_path, options):
    source = f"""
        import sys
        from gradpdb.runtime import session

        def test_it():
            assert "gradpdb.integrations.pytest_plugin" in sys.modules
            assert not {{"torch", "jax", "autograd", "numpy", "rich"}} & set(sys.modules)
            assert session.recording() is {bool(options)}
    """
    # Equinox brings a plugin of its own, which imports numpy.
    assert outcomes(tmp_path, source, "-p", "no:jaxtyping", *options)[1] == {"test_it": None}


def test_torch_with_a_graph_from_a_fixture(tmp_path):
    source = """
        import pytest
        import torch

        @pytest.fixture
        def y():
            return torch.zeros(2, requires_grad=True).sqrt()

        def test_inf(y):
            y.sum().backward()

        def test_inplace(y):
            y += 1
            y.sum().backward()

        def test_healthy(y):
            assert y.sum() == 0
    """
    _, found = outcomes(tmp_path, source, "--gradpdb")
    assert "test_it.py:6 in y" in found["test_inf"].partition("- gradpdb -")[2]
    assert "modified by an inplace operation" in found["test_inplace"]
    assert "test_it.py:12 in test_inplace" in found["test_inplace"].partition("- gradpdb -")[2]
    assert found["test_healthy"] is None


def under_pdb(folder):
    write(folder, SUITE, "test_it.py")
    command = [*PYTEST, "--gradpdb", "--pdb", "--color=no", "-k", "test_nan or test_plain"]
    terminal = pexpect.spawn(sys.executable, command, cwd=folder, encoding="utf-8", timeout=120)
    terminal.expect_exact("- gradpdb -")
    terminal.expect_exact("(gradpdb) ")
    return terminal


def test_pdb_opens_the_forward_frame_and_leaves_other_failures_to_pytest(tmp_path):
    terminal = under_pdb(tmp_path)
    terminal.sendline("p t * 1001")
    terminal.expect_exact("3003")
    terminal.sendline("continue")
    terminal.expect_exact("(Pdb) ")
    terminal.sendline("p answer * 1001")
    terminal.expect_exact("41041")
    terminal.sendline("continue")
    terminal.expect_exact("2 failed")
    terminal.close()


def test_quitting_the_prompt_ends_the_run_as_it_does_in_pdb(tmp_path):
    terminal = under_pdb(tmp_path)
    terminal.sendline("quit")
    terminal.expect_exact("Quitting debugger")
    terminal.close()
