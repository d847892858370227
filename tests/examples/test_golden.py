"""Each example's whole report is pinned in `golden/`.

After a deliberate change of a diagnosis, run this with GRADPDB_REWRITE_GOLDEN=1 and read the diff.
"""

import json
import os
from pathlib import Path

import pytest
from support import ROOT, RUNNER_EXAMPLES, python

GOLDEN = Path(__file__).parent / "golden"


@pytest.mark.parametrize("name", RUNNER_EXAMPLES)
def test_the_report_is_the_pinned_one(name, tmp_path):
    path, pinned = tmp_path / "report.json", GOLDEN / f"{name}.json"
    options = RUNNER_EXAMPLES[name]
    run = python("-m", "gradpdb", "--report", path, *options, f"examples/{name}.py", cwd=ROOT)
    assert run.returncode == 1, run.stderr
    report = json.loads(path.read_text().replace(f"{ROOT}{os.sep}", ""))
    del report["created"]
    if os.environ.get("GRADPDB_REWRITE_GOLDEN") == "1":
        pinned.write_text(json.dumps(report, indent=2) + "\n")
    assert report == json.loads(pinned.read_text())
