"""The time of a step under `--watch`, once its first steps are over, as a ratio to plain.

One thread, CPU time. Plain and watched blocks take turns; the table has the median ratio.
"""

import statistics
import sys
import time
from contextlib import ExitStack

import torch
from workloads import WORKLOADS

from gradpdb.backends.torch.watch import script
from gradpdb.cli.watching import watch
from gradpdb.runtime import session
from gradpdb.runtime.options import Options


def with_python_loader():
    """The worst case: most of a step is Python code that loads data, and that is traced."""
    model, optimizer, step = WORKLOADS["resnet"][1]()
    rows = [{"id": number, "tags": [number] * 4} for number in range(1024)]

    def loading_step():
        torch.utils.data.default_collate([{"id": torch.tensor(row["id"])} for row in rows])
        for row in rows * 8:
            sorted(row["tags"], key=lambda tag: -tag)
        step()

    return model, optimizer, loading_step


def seconds_per_step(step, count, watched):
    with ExitStack() as undo:
        if watched:
            watch(undo, Options())
        for _ in range(script.RECORDED_CALLS + 2):
            step()
        assert not session.recording()
        start = time.process_time()
        for _ in range(count):
            step()
        return (time.process_time() - start) / count


def main():
    torch.set_num_threads(1)
    script.RECORDED_CALLS = 1
    workloads = {**WORKLOADS, "loader": ("ResNet, with a loader in Python", with_python_loader)}
    print("| workload | plain | `--watch` |\n|---|---|---|")
    for name in sys.argv[1:] or [each for each in workloads if each != "checkpointed"]:
        title, build = workloads[name]
        step = build()[2]
        count = max(2, round(0.1 / seconds_per_step(step, 1, False)))
        pairs = [[seconds_per_step(step, count, on) for on in (False, True)] for _ in range(11)]
        plain = statistics.median(off for off, _ in pairs)
        ratio = statistics.median(on / off for off, on in pairs)
        print(f"| {title} | {plain * 1e3:.1f} ms | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
