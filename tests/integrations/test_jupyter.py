"""The extension in a real ipykernel, spoken to as a notebook front end does."""

import re
from dataclasses import dataclass, field

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from support import EXAMPLES, write

MODEL = """\
import autograd.numpy as np
from autograd import grad

def distance(d, t):
    return np.sqrt(d * d)

def loss(x):
    return sum(distance(x - t, t) for t in range(5))
"""
FAIL = "grad(loss)(3.0)"
ASK = ["p t * 1001", "quit"]


@dataclass
class Cell:
    status: str = ""
    number: int = 0
    #: Each output's type and content, in order.
    outputs: list = field(default_factory=list)
    prompts: list = field(default_factory=list)

    def of(self, kind):
        return [content for each, content in self.outputs if each == kind]

    @property
    def text(self):
        parts = [
            content.get("text")
            or "\n".join(content.get("traceback", ()))
            or content.get("data", {}).get("text/plain", "")
            for _, content in self.outputs
        ]
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(parts))


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, code, typed=(), allow_stdin=True):
        cell, answers = Cell(), list(typed)

        def on_output(message):
            if message["msg_type"] not in ("status", "execute_input"):
                cell.outputs.append((message["msg_type"], message["content"]))

        def on_input(message):
            cell.prompts.append(message["content"]["prompt"])
            self.client.input(answers.pop(0) if answers else "quit")

        reply = self.client.execute_interactive(
            code, allow_stdin=allow_stdin, output_hook=on_output, stdin_hook=on_input,
            stop_on_error=False, timeout=120,
        )  # fmt: skip
        cell.status, cell.number = reply["content"]["status"], reply["content"]["execution_count"]
        assert len(cell.prompts) == len(typed), cell.text
        return cell

    def ok(self, code, typed=()):
        cell = self.run(code, typed)
        assert cell.status == "ok", cell.text
        return cell


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
            patch.setenv(name, str(home))
        manager, client = start_new_kernel(startup_timeout=120, cwd=home)
    yield Kernel(client)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def bare(process):
    yield process
    process.ok(
        "%unload_ext gradpdb\n%pdb off\n%reset -f\nimport sys\nvars(sys).pop('last_value', 0)\n"
        "get_ipython().InteractiveTB.tb = None"
    )


@pytest.fixture
def kernel(bare):
    bare.ok("%load_ext gradpdb")
    bare.model = bare.ok(MODEL)
    return bare


def test_the_diagnosis_comes_under_the_traceback_as_a_picture_and_as_text(kernel):
    cell = kernel.run(FAIL)
    [error], [shown] = cell.of("error"), cell.of("display_data")
    assert (cell.status, error["ename"]) == ("error", "NonFiniteGradientError")
    assert [kind for kind, _ in cell.outputs if kind != "stream"] == ["error", "display_data"]
    place = f"In[{kernel.model.number}]:5"
    assert f"{place} in distance" in shown["data"]["text/plain"]
    assert "distance" in shown["data"]["text/html"]
    traceback = "".join(error["traceback"])
    assert f"the culprit is {place}: return np.sqrt(d * d)" in traceback
    assert "Forward trace" not in traceback
    assert "session.py" not in traceback


def test_the_magic_opens_the_forward_frame_of_a_cell_edited_since(kernel):
    kernel.run(FAIL)
    kernel.ok(MODEL.replace("np.sqrt(d * d)", "np.abs(d)"))
    cell = kernel.ok("%gradpdb", ["ll", "where", *ASK])
    assert set(cell.prompts) == {"(gradpdb) "}
    assert "3003" in cell.text
    assert "np.sqrt(d * d)" in cell.text
    assert "np.abs" not in cell.text
    assert "interactiveshell" not in cell.text


def test_after_run(kernel, tmp_path):
    script = write(tmp_path, MODEL + FAIL)
    assert "script.py:5 in distance" in kernel.run(f"%run {script}").text
    assert "3003" in kernel.ok("%gradpdb", ASK).text


def test_on_and_off(kernel):
    kernel.ok("%gradpdb on")
    text = kernel.run(FAIL, ASK).text
    assert text.index(":5 in distance") < text.index("3003")
    assert "6006" in kernel.run("n = 6\n1 / 0", ["p n * 1001", "quit"]).text
    assert "takes no input" in kernel.run(FAIL, allow_stdin=False).text
    kernel.ok("%gradpdb off")
    assert kernel.run(FAIL).status == "error"


def test_the_cell_magic_debugs_one_cell(kernel):
    cell = kernel.run("%%gradpdb\nt = 3\ngrad(lambda x: np.sqrt(x))(np.array(0.0))", ASK)
    assert (cell.status, len(cell.of("error")), len(cell.of("display_data"))) == ("error", 1, 1)
    assert "3003" in cell.text
    assert re.search(r"In\[\d+\]:3 in <lambda>", cell.text)
    assert kernel.run(FAIL).status == "error"
    assert kernel.ok("%%gradpdb\nn = 6\nn * 7").of("execute_result")[0]["data"] == {
        "text/plain": "42"
    }
    assert "takes no arguments" in kernel.run("%%gradpdb now\n1").text


def test_an_error_from_before_recording(bare):
    bare.run("runs = globals().get('runs', 0) + 1\n1 / 0")
    bare.ok("%load_ext gradpdb")
    text = bare.ok("%gradpdb").text
    assert "nothing was being recorded when that ZeroDivisionError" in text
    assert "%%gradpdb" in text
    assert "%debug" in text
    assert bare.ok("runs").text == "1"


def test_a_magic_that_came_before_loading_is_not_the_error(bare):
    bare.run("{}['key']")
    assert "not found" in bare.run("%gradpdb").text
    bare.ok("%load_ext gradpdb")
    text = bare.ok("%gradpdb").text
    assert "when that KeyError" in text and "UsageError" not in text and "%debug" not in text


def test_nor_is_a_mistyped_one(kernel):
    kernel.run(FAIL)
    kernel.run("%gradpdb --chek nan")
    kernel.run("%gradpbd")
    assert "3003" in kernel.ok("%gradpdb", ASK).text


def test_a_variable_named_like_a_command_is_shown(kernel):
    kernel.run("a, b, s = 1001, 2002, 3003\ngrad(np.sqrt)(np.array(0.0))")
    text = kernel.ok("%gradpdb", ["a", "b", "s", "exit"]).text
    assert re.findall(r"(?m)^\d{4}$", text) == ["1001", "2002", "3003"]


def test_the_magics_take_the_runners_settings(kernel):
    infinite = "grad(np.sqrt)(np.array(0.0))"
    assert "--check nan --budget 1024MB." in kernel.ok("%gradpdb --check nan --budget 1GB").text
    kernel.ok(infinite)
    kernel.run(f"%%gradpdb --check inf\n{infinite}", ["quit"])
    kernel.ok(infinite)
    advice = kernel.run(FAIL).text
    assert "use %gradpdb --keep-going" in " ".join(advice.split()) and "Type %gradpdb" in advice
    assert "--check nan --keep-going --budget" in kernel.ok("%gradpdb --keep-going  # why").text
    assert all(":5 in distance" in kernel.ok(FAIL).text for _ in range(2))
    kernel.ok("%gradpdb on --no-keep-going")
    assert "3003" in kernel.run(FAIL, ASK).text
    kernel.ok("%gradpdb --ignore __main__")
    kernel.ok(FAIL)
    assert "--keep-donation" in kernel.ok("%gradpdb --help").text
    refusals = {
        "--check nann": "choose from",
        "--budget much": "like 512MB",
        "--watch": "no setting",
    }
    assert all(why in kernel.run(f"%gradpdb {line}").text for line, why in refusals.items())


def test_with_no_failure_to_debug(kernel):
    assert "no exception to debug" in kernel.ok("%gradpdb").text
    assert "name 'nothing' is not defined" in kernel.run("%gradpdb nothing").text
    assert "not part of a recorded graph" in kernel.run("%gradpdb loss").text
    assert "gradpdb:" not in kernel.run("n = 6\n1 / 0").text
    text = kernel.ok("%gradpdb", ["p n * 1001", "quit"]).text
    assert "ordinary post-mortem" in text
    assert "6006" in text


def test_ipythons_own_debugger_opens_the_forward_frame(kernel):
    kernel.run(FAIL)
    assert "3003" in kernel.ok("%debug", ASK).text
    kernel.ok("%pdb on")
    text = kernel.run(FAIL, ASK).text
    assert text.index(":5 in distance") < text.index("3003")


def test_breakpoint(kernel):
    source = "def f(t):\n    breakpoint()\n    return t + 1\nf(3)"
    cell = kernel.ok(source, ["p t * 1001", "continue"])
    assert (cell.prompts[0], "3003" in cell.text) == ("(gradpdb) ", True)
    assert cell.of("execute_result")[0]["data"]["text/plain"] == "4"


def test_unloading_leaves_nothing_behind(bare):
    bare.ok(MODEL)
    bare.ok("""
import sys, autograd.core, autograd.tracer
def state():
    shell = get_ipython()
    return [
        sys.breakpointhook, sys.meta_path[:], "showtraceback" in vars(shell),
        {event: list(callbacks) for event, callbacks in shell.events.callbacks.items()},
        [kind for kind, names in shell.magics_manager.magics.items() if "gradpdb" in names],
        dict(vars(autograd.core)), dict(vars(autograd.core.VJPNode)), dict(vars(autograd.tracer)),
    ]
before = state()
""")
    bare.ok("%load_ext gradpdb\n%reload_ext gradpdb\nassert state() != before")
    assert len(bare.run(FAIL).of("display_data")) == 1
    bare.ok("%unload_ext gradpdb\nassert state() == before")
    assert "nan" in bare.ok(FAIL).text


def test_torch_an_inplace_error_and_a_tensor_by_name(kernel):
    kernel.ok("import torch\ndef step(h, t):\n    return (h * t).exp()")
    kernel.ok("h = torch.ones(2, requires_grad=True)\nhs = [step(h, t) for t in range(5)]")
    assert "3003" in kernel.ok("%gradpdb hs[3]", ASK).text
    kernel.ok("first = hs[0]\nloss = first.sum()")
    assert "1. SumBackward0" in kernel.ok("%gradpdb first", ["outputs", "quit"]).text
    cell = kernel.run("y = hs[3]\ny += 1\ny.sum().backward()")
    assert cell.of("error")[0]["ename"] == "RuntimeError"
    assert f"In[{cell.number}]:2" in cell.of("display_data")[0]["data"]["text/plain"]
    assert "y += 1" in kernel.ok("%gradpdb", ["list", "quit"]).text


def test_jax(kernel):
    kernel.ok(MODEL.replace("autograd.numpy", "jax.numpy").replace("autograd", "jax"))
    assert ":5 in distance" in kernel.run(FAIL).text
    assert "3003" in kernel.ok("%gradpdb", ASK).text


def test_the_example_notebook(bare):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    nbformat.validate(notebook)
    shown = []
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        result = bare.run(cell.source, cell.metadata.get("typed", ()))
        fails = "raises-exception" in cell.metadata.get("tags", ())
        assert result.status == ("error" if fails else "ok"), result.text
        shown.append(result.text)
    _, _, failed, prompt, tensor, fixed = shown
    assert "in distance" in failed
    assert re.search(r"^17$", prompt, re.MULTILINE)
    assert re.search(r"^5$", tensor, re.MULTILINE)
    assert fixed == "True"


def test_a_cell_that_ends_with_a_parameter_cut_off(kernel):
    code = """%%gradpdb --check all
import torch
weight, bias = (torch.ones(1, requires_grad=True) for _ in range(2))
optimizer = torch.optim.SGD([weight, bias], lr=0.1)
(bias + weight.detach()).backward()
optimizer.step()"""
    cell = kernel.run(code, ["quit"])
    assert cell.status == "error"
    assert "weight had no gradient at SGD's only update: the graph was cut by detach" in cell.text
