"""The extension in IPython on a real terminal."""

import os
import sys

import pexpect
import pytest
from support import write

SCRIPT = """
    import autograd.numpy as np
    from autograd import grad

    def distance(d, t):
        return np.sqrt(d * d)

    grad(lambda x: sum(distance(x - t, t) for t in range(5)))(3.0)
"""


@pytest.mark.parametrize("mode", ["--simple-prompt", "--no-simple-prompt"])
def test_a_session(tmp_path, mode):
    write(tmp_path, SCRIPT)
    terminal = pexpect.spawn(
        sys.executable,
        ["-m", "IPython", "--no-banner", "--colors=nocolor", "--ext=gradpdb", mode],
        cwd=tmp_path,
        env={
            **os.environ,
            "IPYTHONDIR": str(tmp_path),
            "TERM": "xterm",
            "PROMPT_TOOLKIT_NO_CPR": "1",
        },
        dimensions=(50, 120),
        encoding="utf-8",
        timeout=120,
    )

    def enter(line, *replies):
        terminal.send(f"{line}\r")
        for reply in replies:
            terminal.expect_exact(reply)

    terminal.expect_exact("In [1]:")
    enter("%run script.py", "NonFiniteGradientError", "gradpdb:", "script.py:5", "In [2]:")
    enter("%gradpdb", "(gradpdb)")
    enter("p t * 1001", "3003", "(gradpdb)")
    enter("quit", "In [3]:")
    enter("%gradpdb on", "In [4]:")
    enter("grad(lambda y: np.sqrt(y))(np.array(0.0))", "In[4]:1", "(gradpdb)")
    enter("p 7 * len(str(y.shape)) * 1001", "14014", "(gradpdb)")
    enter("quit", "In [5]:")
    enter("%unload_ext gradpdb", "In [6]:")
    enter("grad(np.sqrt)(np.array(0.0))", "Out[6]:", "inf", "In [7]:")
    enter("exit")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 0
