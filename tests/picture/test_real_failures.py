"""Pictures of what the backends record."""

import re
import runpy

import pytest
from support import EXAMPLES, failure_of, python, write

from gradpdb.report import dump, picture

LOOP = """
    import autograd.numpy as np
    from autograd import grad

    def loss(x):
        for t in range(40):
            x = np.sqrt(x * (t != 23)) + 1  # culprit
        return np.sum(x)

    grad(loss)(np.ones(3))
"""


def assert_shows_the_loop(page):
    assert "# culprit" in page.inner_text("#details .now")
    assert page.inner_text("#details mark") == "np.sqrt(x * (t != 23))"
    assert page.locator(".locals tr").filter(
        has=page.get_by_text("t", exact=True)
    ).inner_text().split() == ["t", "23"]
    assert page.locator(".box.culprit:visible").count() == 1
    assert page.locator(".box.fold:visible").count() == 2


def test_the_report_the_graph_command_and_a_dump_all_draw_the_loop(visit, tmp_path):
    pytest.importorskip("autograd")
    script = write(tmp_path, LOOP)
    options = ["--report", "report.html", "--dump", "failure.dump", "-c", "graph live.html"]
    run = python("-m", "gradpdb", *options, script, cwd=tmp_path)
    assert run.returncode == 1, run.stderr
    script.unlink()
    python("-m", "gradpdb", "--open", "failure.dump", "-c", "graph later.html", cwd=tmp_path)
    for name in ("report.html", "live.html", "later.html"):
        assert_shows_the_loop(visit((tmp_path / name).read_text(encoding="utf-8")))


def test_a_torch_model_is_folded_by_module(visit):
    torch = pytest.importorskip("torch")

    class Block(torch.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.linear, self.scale = torch.nn.Linear(4, 4), scale

        def forward(self, x):
            return x + (self.linear(x).square() * self.scale).sqrt()  # culprit

    model = torch.nn.Sequential(*(Block(float(layer != 10)) for layer in range(20)))
    page = visit(picture.html(failure_of(lambda: model(torch.ones(2, 4)).sum().backward())))
    assert "# culprit" in page.inner_text("#details .now")
    assert "8 inf of 8" in page.inner_text("#details")
    assert page.locator(".box:visible").count() < 25
    assert page.locator(".box.fold:visible", has_text="–19").count() == 1
    assert page.locator(".arrow.path").count() > 0


def test_the_fourth_derivative_is_called_that_also_in_a_dump(visit, tmp_path):
    pytest.importorskip("torch")
    failure = failure_of(lambda: runpy.run_path(str(EXAMPLES / "nested_grad.py")))
    dump.save(failure, tmp_path / "failure.dump")
    for each in (failure, dump.load(tmp_path / "failure.dump")):
        page = visit(picture.html(each))
        assert "the 4th derivative" in page.inner_text("h1")
        assert "nested_grad.py:18 in <module>, part of the 3rd" in page.inner_text(".story")
        assert page.locator(".box.culprit.level0").count() == 1
        failed = page.locator(".box.path.level3", has_text="the 4th derivative failed here")
        assert "part of the 3rd derivative" in failed.text_content()
        labels = " ".join(page.locator(".box").all_text_contents())
        assert set(re.findall(r"py:(\d+)\s+part of the (\w+)", labels)) == {
            ("16", "1st"),
            ("17", "2nd"),
            ("18", "3rd"),
        }
        assert page.locator(".arrow.birth.path").count() >= 1

        # The culprit's line is z = a / b, and the inf is not a gradient of its node.
        assert "z = a / b" in page.inner_text("#details .now")
        above = page.locator("#details h3:has(+ table .bad)").all_inner_texts()
        assert above == [
            "Values of the node that failed: DivBackward0 nested_grad.py:18, "
            "part of the 3rd derivative"
        ]
