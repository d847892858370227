"""Debuggers that know nothing of gradpdb open in the forward frame. (%debug: test_bases.py.)"""

import json
import subprocess
import sys

from support import write

PROGRAM = """
    import warnings, gradpdb
    import autograd.numpy as np
    from autograd import grad

    warnings.simplefilter("ignore")
    gradpdb.enable()

    def loss(w):
        total = 0.0
        for t in range(30):
            total = total + np.sqrt((w - t) ** 2)
        return total

    grad(loss)(np.array(17.0))
"""


def test_plain_pdb_pm(terminal, tmp_path):
    session = terminal("-i", write(tmp_path, PROGRAM), env={"PYTHON_BASIC_REPL": "1"})
    assert "the frames below ran earlier" in session.until(">>> ")
    session.send("import pdb; pdb.pm()\r")
    assert "script.py(11)loss()" in session.until(r"\(Pdb\) ")
    session.send("p t\r")
    assert session.until(r"\(Pdb\) ").split()[-1] == "17"


class Editor:
    """Speaks the Debug Adapter Protocol to debugpy's adapter, as an editor does."""

    def __init__(self, adapter):
        self.adapter, self.sent, self.received = adapter, 0, []

    def send(self, command, **arguments):
        self.sent += 1
        message = {"seq": self.sent, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(message).encode()
        self.adapter.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.adapter.stdin.flush()

    def wait(self, key, value):
        while not (found := [each for each in self.received if each.get(key) == value]):
            header = self.adapter.stdout.readline()
            assert header, self.received
            self.adapter.stdout.readline()
            self.received.append(json.loads(self.adapter.stdout.read(int(header.split()[1]))))
            assert self.received[-1].get("event") != "terminated" or value == "terminated"
        return found[0].get("body")

    def ask(self, command, **arguments):
        self.send(command, **arguments)
        return self.wait("request_seq", self.sent)


def test_debugpy(tmp_path):
    script = write(tmp_path, PROGRAM)
    command = [sys.executable, "-m", "debugpy.adapter"]  # it reaches the program over loopback
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as adapter:
        editor = Editor(adapter)
        editor.ask("initialize", adapterID="test", pathFormat="path", linesStartAt1=True)
        editor.send("launch", program=str(script), console="internalConsole", cwd=str(tmp_path))
        editor.wait("event", "initialized")
        editor.ask("setExceptionBreakpoints", filters=["uncaught"])
        editor.ask("configurationDone")
        stopped = editor.wait("event", "stopped")
        top = editor.ask("stackTrace", threadId=stopped["threadId"])["stackFrames"][0]
        scope = editor.ask("scopes", frameId=top["id"])["scopes"][0]
        variables = editor.ask("variables", variablesReference=scope["variablesReference"])
        evaluated = editor.ask("evaluate", expression="t + 1", frameId=top["id"])
        editor.send("disconnect", terminateDebuggee=True)
    assert stopped["reason"] == "exception" and "a gradient became" in stopped["description"]
    assert (top["name"], top["line"]) == ("loss", 11)
    assert {each["name"]: each["value"] for each in variables["variables"]}["t"] == "17"
    assert evaluated["result"] == "18"
