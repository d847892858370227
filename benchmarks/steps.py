"""Time and peak memory of a training step, as ratios to plain.

Time: one thread, CPU time. The modes take turns on one model, round after round, and each round
gives a ratio to its own plain block; the table has the medians. `watch()` needs no scope, so it
takes turns with a plain step one step at a time, once its first steps are over. That ratio differs
between processes by more than it does within one, so a small step's is the median of five.
Memory: each mode in a fresh process, with the allocator returning large blocks at once. The figure
is the peak resident size over five steps, less the resident size after the imports (Linux only).
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections import deque
from pathlib import Path

import torch
from workloads import WORKLOADS

import gradpdb

MODES = ("plain", "detect_anomaly", "record", "watch")


def steps_by_mode(build):
    torch.manual_seed(0)
    model, optimizer, step = build()
    return {
        "plain": (contextlib.nullcontext, step),
        "detect_anomaly": (torch.autograd.detect_anomaly, step),
        "record": (gradpdb.record, step),
        "watch": (contextlib.nullcontext, gradpdb.watch(model, optimizer)(step)),
    }


def seconds_per_step(scope, step, count, warm_up, clock=time.process_time):
    with scope():
        for _ in range(warm_up):
            step()
        start = clock()
        for _ in range(count):
            step()
        return (clock() - start) / count


def interleaved_ratios(modes, rounds, clock=time.process_time, seconds=0.1, warm_up=True):
    """The seconds of a plain step, and each mode's ratio to that."""
    once = seconds_per_step(*modes["plain"], 1, 2, clock)
    count = max(1, round(seconds / once))
    taken, order = {mode: [] for mode in modes}, deque(modes)
    for _ in range(rounds if once < 1 else max(3, rounds // 6)):
        for mode in order:
            taken[mode].append(seconds_per_step(*modes[mode], count, warm_up and once < 1, clock))
        order.rotate(-1)
    ratios = {
        mode: statistics.median(a / b for a, b in zip(taken[mode], taken["plain"], strict=True))
        for mode in modes
    }
    return statistics.median(taken["plain"]), ratios


def paired_ratio(base, other, seconds=6.0):
    """Of two steps: the median ratio of the second's time to that of the first, run beside it."""

    def timed(step):
        return seconds_per_step(contextlib.nullcontext, step, 1, 0)

    once = min(timed(base), timed(base))
    # `watch()` does more at steps 1, 2, 4, 8 and so on.
    for _ in range(max(4, min(64, round(seconds / once / 4)))):
        base(), other()
    ratios = []
    for number in range(max(6 if once > 1 else 60, round(seconds / once / 2))):
        taken = {step: timed(step) for step in ((base, other) if number % 2 else (other, base))}
        ratios.append(taken[other] / taken[base])
    return statistics.median(ratios)


def median_over_processes(processes, *arguments):
    """Of the number that a script prints, where it differs between processes more than in one."""
    command = [sys.executable, *arguments]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(processes))


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak_here(name, mode):
    # The imports that a model, an optimizer and gradpdb would do are no part of a step.
    for each in ("rnn", "gpt2-64" if name.startswith(("gpt2", "check")) else "rnn"):
        model = WORKLOADS[each][1]()[0]
    with gradpdb.record():
        del model
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    seconds_per_step(*steps_by_mode(WORKLOADS[name][1])[mode], 5, 0)
    return resident("VmHWM") - before


def peak(name, mode):
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, __file__, name, "--peak-of", mode]
    return float(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only", choices=["time", "memory"])
    parser.add_argument("--peak-of", choices=MODES, help=argparse.SUPPRESS)
    parser.add_argument("--watch-here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    names = args.workloads or list(WORKLOADS)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if args.peak_of:
        print(peak_here(names[0], args.peak_of))
        return
    if args.watch_here:
        modes = steps_by_mode(WORKLOADS[names[0]][1])
        print(paired_ratio(modes["plain"][1], modes["watch"][1], seconds=3))
        return
    if args.only != "memory":
        print("| time | plain | `detect_anomaly` | `record()` | share of its cost | `watch()` |")
        print("|---|---|---|---|---|---|")
        for name in names:
            title, build = WORKLOADS[name]
            modes = steps_by_mode(build)
            del modes["watch"]
            plain, ratio = interleaved_ratios(modes, args.rounds)
            watched = median_over_processes(5 if plain < 0.1 else 1, __file__, name, "--watch-here")
            added = (ratio["record"] - 1) / (ratio["detect_anomaly"] - 1)
            cells = [ratio["detect_anomaly"], ratio["record"], added, watched]
            print(f"| {title} | {plain * 1e3:.1f} ms |", *(f"{x:.2f} |" for x in cells), flush=True)
    if args.only != "time":
        print("\n| peak memory | plain | `detect_anomaly` | `record()` | `watch()` |")
        print("|---|---|---|---|---|")
        for name in names:
            plain, *others = (peak(name, mode) for mode in MODES)
            cells = (f"{x / plain:.2f} |" for x in others)
            print(f"| {WORKLOADS[name][0]} | {plain:.0f} MB |", *cells, flush=True)


if __name__ == "__main__":
    main()
