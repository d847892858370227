"""The manual's transcripts are what the program prints, and its links lead somewhere."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from support import EXAMPLES, ROOT

import gradpdb

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROMPT = "(gradpdb) "


def code_blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"))


def transcripts():
    for page in PAGES:
        blocks = []
        for sort, block in code_blocks(page):
            if sort == "console" and block.startswith(PROMPT):  # the session above goes on
                block = blocks.pop() + block
            blocks.append(block)
        for block in blocks:
            command, *shown = block.splitlines()
            if shown and re.match(r"\$ python (-m gradpdb .*)?examples/", command):
                yield pytest.param(command[2:], shown, id=f"{page.stem}-{command.split('/')[-1]}")


@pytest.mark.parametrize(("command", "shown"), list(transcripts()))
def test_transcript(command, shown):
    """Each line appears, in order. `...` stands for what is left out."""
    words = shlex.split(command)[1:]
    typed = [line.removeprefix(PROMPT) for line in shown if line.startswith(PROMPT)]
    if typed and words[:2] == ["-m", "gradpdb"]:
        words[2:2] = ["--prompt", "always"]
    run = subprocess.run(
        [sys.executable, "-u", *words],
        input="\n".join(typed) + "\n",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=ROOT,
        timeout=300,
    )
    printed = " ".join(run.stdout.replace(f"{ROOT}{os.sep}", "").split())
    position = 0
    for line in shown:
        for piece in [] if line.startswith(PROMPT) else line.split("..."):
            piece = " ".join(piece.split())
            assert piece in printed[position:], f"{line!r} is not printed:\n{run.stdout}"
            position = printed.index(piece, position) + len(piece)


def test_the_tutorial_quotes_its_script_and_its_fix_mends_it(capsys):
    blocks = dict(code_blocks(ROOT / "docs" / "tutorial.md"))
    script = (EXAMPLES / "tutorial.py").read_text()
    old, new = (line[1:] for line in blocks["diff"].splitlines())
    assert script.endswith(blocks["python"]) and script.count(old) == 1
    with gradpdb.record():
        exec(script.replace(old, new), {})
    printed = capsys.readouterr()
    assert re.fullmatch(r"(step \d: loss \d\.\d\d\n){5}", printed.out) and not printed.err


def test_the_glossary_has_the_words_that_a_diagnosis_uses():
    glossary = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8").partition("## Glossary")
    assert {"node", "culprit", "level", "trail"} <= set(re.findall(r"(?m)^\| (\w+) ", glossary[2]))


def test_the_sample_report_is_a_real_one():
    shown = json.loads(dict(code_blocks(ROOT / "docs" / "report-format.md"))["json"])
    del shown["created"]
    assert shown == json.loads((ROOT / "tests/examples/golden/recurrent_sqrt.json").read_text())


def graph_errors():
    """Each makes torch raise in the words that the table of symptoms quotes."""
    import torch

    w = torch.zeros(2, requires_grad=True)
    used = w.exp().sum()
    used.backward()
    return {
        "inplace operation": lambda: w.exp().add_(1).sum().backward(),
        "a second time": used.backward,
        "grad_fn": lambda: w.detach().sum().backward(),
        "used in the graph": lambda: torch.autograd.grad(w.sum(), torch.ones(1).requires_grad_()),
        "element < 0": lambda: torch.multinomial(w.detach() / 0, 1),
        "positive-definite`": lambda: torch.linalg.cholesky(w.diag() / 0),
        "between 0 and 1": lambda: torch.nn.functional.binary_cross_entropy(w / 0, w.detach()),
    }


def test_the_table_of_symptoms_has_torchs_own_words():
    table = (ROOT / "docs" / "symptoms.md").read_text(encoding="utf-8")
    for words, program in graph_errors().items():
        [quoted] = [row.split(" | ")[0].strip("| `") for row in table.splitlines() if words in row]
        with pytest.raises(RuntimeError, match=re.escape(quoted)):
            program()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = target.partition("#")
        linked = page.parent / file if file else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [
        page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme
    ] == []


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in gradpdb.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_the_architecture_page_names_every_folder_and_only_files_that_exist():
    page, package = (ROOT / "docs" / "architecture.md").read_text(), ROOT / "gradpdb"
    folders = {path.parent.name for path in package.rglob("*/__init__.py")}
    assert [name for name in folders if f"{name}/`" not in page] == []
    files = [path.as_posix() for top in (package, ROOT / "tests") for path in top.rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", page)
    assert [name for name in named if not any(f.endswith(f"/{name}") for f in files)] == []
