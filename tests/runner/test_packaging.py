"""Installed outside the checkout, gradpdb is whole and runs."""

import json
import shutil
import subprocess
import zipfile

import pytest
from support import ROOT, python, write

FAILING = """
    import autograd.numpy as np
    import gradpdb
    from autograd import grad

    print(gradpdb.__file__)
    grad(lambda x: np.sqrt(x))(np.array(0.0))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it is now, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "gradpdb", folder / "gradpdb", ignore=caches)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    settings = ["user.name=Test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    git = ["git", *(word for each in settings for word in ("-c", each))]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder


def install_and_run(requirement, folder):
    # The dependencies are those of this environment, so that the test needs no network.
    site = folder / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    installed = python("-m", "pip", "install", *offline, "--target", site, requirement)
    assert installed.returncode == 0, installed.stderr

    script = write(folder, FAILING)
    settings = {"cwd": folder, "env": {"PYTHONPATH": str(site)}}
    for runner, report in ((["-m", "gradpdb"], "r.json"), ([site / "bin" / "gradpdb"], "r.html")):
        run = python(*runner, "--report", report, "-c", "p 6 * 1001", script, **settings)
        assert (run.returncode, "6006" in run.stdout) == (1, True), run.stderr
        assert run.stdout.startswith(str(site))
    assert json.loads((folder / "r.json").read_text())["culprit"]["line"] == 6
    assert "np.sqrt" in (folder / "r.html").read_text(encoding="utf-8")

    write(folder, "def test_nothing(): pass", "test_it.py")
    run = python("-m", "gradpdb", "-m", "pytest", "--gradpdb", "-Werror", "test_it.py", **settings)
    assert run.returncode == 0, run.stdout + run.stderr


def test_from_a_wheel(repository, tmp_path):
    built = python("-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
    assert built.returncode == 0, built.stderr
    [wheel] = tmp_path.glob("gradpdb-*-py3-none-any.whl")
    files = (path for path in (repository / "gradpdb").rglob("*") if path.is_file())
    expected = {path.relative_to(repository).as_posix() for path in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert "gradpdb/py.typed" in expected
    install_and_run(wheel, tmp_path)


def test_from_a_git_url(repository, tmp_path):
    install_and_run(f"git+{repository.as_uri()}", tmp_path)


def test_importing_gradpdb_imports_nothing_heavy():
    loaded = python("-c", "import gradpdb, sys; print(*sys.modules)").stdout.split()
    assert "gradpdb" in loaded
    heavy = {"torch", "jax", "autograd", "numpy", "rich", "jinja2", "pdb", "IPython", "pytest"}
    assert heavy.isdisjoint(loaded)
