"""The manual's transcripts are what the program prints, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from support import ROOT

import gradpdb

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROMPT = "(gradpdb) "


def transcripts():
    for page in PAGES:
        blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", page.read_text(encoding="utf-8"))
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
