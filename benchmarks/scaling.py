"""Does recording stay flat over many steps, and linear in the size of the graph? (Linux only.)"""

import contextlib
import gc
import subprocess
import sys
import time

import torch
from steps import resident
from workloads import WORKLOADS

import gradpdb


def growth(mode, steps=2000, settle=200):
    """Resident megabytes that `steps` steps add, after `settle` steps."""
    model, optimizer, step = WORKLOADS["gpt2-64"][1]()
    step = gradpdb.watch(model, optimizer)(step) if mode == "watch" else step
    sizes = []
    with gradpdb.record() if mode == "record" else contextlib.nullcontext():
        for count in (settle, steps):
            for _ in range(count):
                step()
            gc.collect()
            sizes.append(resident("VmRSS"))
    return [sizes[1] - sizes[0]]


def chain(nodes, faulty):
    """CPU seconds and megabytes for a chain of this many nodes. A fault sits at its far end."""

    def run(length):
        weight = torch.ones(8, requires_grad=True)
        state = (weight - (1 if faulty else 0)).sqrt()
        for _ in range(length // 2):
            state = torch.sin(state * weight)
        with contextlib.suppress(gradpdb.NonFiniteGradientError):
            state.sum().backward()

    with gradpdb.record():
        run(100)
        before, start = resident("VmRSS"), time.process_time()
        run(nodes)
        return [time.process_time() - start, resident("VmHWM") - before]


def in_fresh_process(*call):
    command = [sys.executable, __file__, *map(str, call)]
    return [float(word) for word in subprocess.check_output(command).split()]


def main():
    print("| GPT-2, width 64 | plain | `record()` | `watch()` |\n|---|---|---|---|")
    added = [in_fresh_process("growth", mode)[0] for mode in ("plain", "record", "watch")]
    print("| growth over 2,000 steps |", *(f"{size:+.1f} MB |" for size in added), flush=True)
    print("\n| chain under `record()` | 10,000 nodes | 100,000 nodes | time | memory |")
    print("|---|---|---|---|---|")
    for title, faulty in (("healthy", ""), ("failing, with its diagnosis", "fault")):
        small, large = (
            min(in_fresh_process("chain", nodes, faulty) for _ in range(3))
            for nodes in (10_000, 100_000)
        )
        cells = [f"{seconds:.2f} s, {size:.0f} MB |" for seconds, size in (small, large)]
        ratios = [f"{b / a:.1f} times |" for a, b in zip(small, large, strict=True)]
        print(f"| {title} |", *cells, *ratios, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    match sys.argv[1:]:
        case ["growth", mode]:
            print(*growth(mode))
        case ["chain", nodes, faulty]:
            print(*chain(int(nodes), faulty))
        case _:
            main()
