"""Moving a running frame rests on each interpreter's own rules, and needs no framework."""

import subprocess

import pytest
from support import ROOT, write

PROGRAM = """
import sys
from gradpdb.runtime.detours import Detour
from gradpdb.runtime.tripwire import Tripwire
from gradpdb.source import edits, step_between

OLD = open(__file__).readlines()
NEW = [line.replace("seen.append(number)", "seen.append(-number)") for line in OLD]
starts = []
tripwire = Tripwire(lambda frame, step: starts.append(frame.f_lineno), lambda function: None)


def edit():
    frame = sys._getframe(1)
    old = step_between(frame.f_code, OLD, frame.f_lineno, frame.f_lineno, lambda *_: True)
    new = edits.step_in(edits.Version(__file__, NEW), old)
    tripwire.divert(frame, Detour(frame, old, new))


def main():
    seen = []
    for epoch in range(3):
        for number in (each for each in range(1, 6)):
            (epoch, number) == (0, 2) and edit()
            if number == 3:
                continue
            seen.append(number)
            if epoch == 1 and number == 4:
                break
            if epoch == 2:
                return seen


print(main())
seen, number = [], 0
while number < 4:
    number += 1
    number == 2 and edit()
    seen.append(number)
print(seen)
"""


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_an_edited_body_takes_over_a_running_loop(version, tmp_path, other_python):
    process = subprocess.run(
        [other_python(version), "-Werror::RuntimeWarning", write(tmp_path, PROGRAM)],
        capture_output=True,
        text=True,
        timeout=120,
        env={"PYTHONPATH": str(ROOT)},
    )
    assert process.stdout == "[1, -2, -4, -5, -1, -2, -4, -1]\n[1, -2, -3, -4]\n", process.stderr
