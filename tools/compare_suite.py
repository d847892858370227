"""Run another project's tests plain and under `pytest --gradpdb`, and list those that differ.

    python tools/compare_suite.py FOLDER [PYTEST ARGUMENTS ...]

It exits with 1 if any differ. Each run's results stay in `--results`, where the plain ones are
used again for the same folder and arguments.
"""

import argparse
import hashlib
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree


def run(folder: Path, arguments: list[str], results: Path) -> None:
    # In a worker, so that a test which kills its process fails alone.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-n", "1"]
    # pytest's own tracebacks parse the whole file for each failure, which can take seconds.
    command += ["--max-worker-restart", "100", "--timeout", "300", "--tb", "native"]
    results.unlink(missing_ok=True)
    with results.with_suffix(".log").open("w") as log:
        command += ["--junit-xml", str(results), *arguments]
        subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=False)
    if not results.exists():
        sys.exit(f"pytest did not finish: see {results.with_suffix('.log')}")


def outcomes(results: Path) -> dict[str, tuple[str, str]]:
    """For each test: how it ended, and the first line of why."""
    found = {}
    for case in ElementTree.parse(results).iter("testcase"):
        ending = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        reason = "" if ending is None else ending.get("message", "").partition("\n")[0]
        outcome = "passed" if ending is None else ending.tag
        found[f"{case.get('classname')}::{case.get('name')}"] = (outcome, reason)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=Path("build/suites"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for pytest, such as files")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"{args.folder} is not a folder")
    args.results.mkdir(parents=True, exist_ok=True)
    key = repr((sys.executable, args.folder.resolve(), args.arguments))
    stem = args.results.resolve() / hashlib.sha1(key.encode()).hexdigest()[:12]
    plain_file, recorded_file = Path(f"{stem}-plain.xml"), Path(f"{stem}-recorded.xml")
    if not plain_file.exists():
        run(args.folder, args.arguments, plain_file)
    run(args.folder, ["--gradpdb", *args.arguments], recorded_file)
    plain, recorded = outcomes(plain_file), outcomes(recorded_file)
    passed = sum(outcome == "passed" for outcome, _ in plain.values())
    if not passed:
        sys.exit(f"no test passes without gradpdb: see {plain_file.with_suffix('.log')}")
    differing = 0
    for name in plain | recorded:
        before, after = (each.get(name, ("missing", "")) for each in (plain, recorded))
        if before[0] != after[0]:
            differing += 1
            print(f"{name}: {before[0]} -> {after[0]}: {(after[1] or before[1])[:200]}")
    print(f"{len(plain)} tests, {passed} pass plain, {differing} differ ({stem}-*.log)")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
