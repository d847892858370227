"""`mine` and `where`, in a program whose fault lies deep in an installed library."""

import re
import runpy

import pytest
from support import failure_of, write

from gradpdb import prompt
from gradpdb.report import dump

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LIBRARY = """
    import autograd.numpy as np
    from autograd import grad

    def layer(x, depth):
        return layer(x, depth - 1) if depth else np.sqrt(x)

    def fit(x):
        return grad(lambda x: layer(x, 10))(x)
"""


@pytest.fixture
def fit(tmp_path):
    return runpy.run_path(str(write(tmp_path, LIBRARY, "site-packages/fitting.py")))["fit"]


@pytest.fixture
def failure(fit):
    def train(seed=41):
        fit(0.0)

    return failure_of(train)


@pytest.mark.parametrize("debugger", ["pdb", "ipython"])
def test_mine_passes_the_librarys_frames(failure, talk, debugger):
    opening, mine, seed, again, down = talk(
        failure, "mine", "p seed + 1", "mine", "down", debugger=debugger
    )
    assert "layer()" in opening and "train()" in mine and seed == "42"
    assert again.startswith("This frame is your own already.") and "fit()" in down


def test_where_folds_them_and_where_all_lists_the_frameworks_too(failure, talk, tmp_path):
    dump.save(failure, tmp_path / "it.dump")
    for each in (failure, dump.load(tmp_path / "it.dump")):
        _, where, everything, wrong = talk(each, "where", "where all", "where ever")
        assert re.search(r"(?s)train\(\).*\.\.\. 12 frames in fitting.*> \S+layer\(\)", where)
        assert where.count("layer()") == 1 and "(hidden)" not in where
        assert everything.count("layer()") == 11 and "... " not in everything
        assert re.search(r"(?s)fit\(\).*\(hidden\) autograd/\S+trace\(\).*<lambda>", everything)
        assert wrong == "*** usage: where, or where all"


@pytest.mark.parametrize("debugger", ["pdb", "ipython"])
def test_both_work_in_the_ordinary_post_mortem(fit, capsys, debugger):
    seed = 41
    with pytest.raises(TypeError) as caught:
        fit(seed)  # autograd takes no integer
    commands = ["where", "mine", "p seed + 1"]
    prompt.open_traceback(caught.value, commands=commands, interactive=False, debugger=debugger)
    out = capsys.readouterr().out
    assert re.search(r"\.\.\. \d+ frames in fitting, autograd", out) and out.endswith("42\n")
