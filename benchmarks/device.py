"""What `record()` costs on an accelerator.

By default the time is that of the device path on the CPU, and kernels, host reads and memory are
counted on the tests' device in host memory. `--device cuda` takes time and memory on a real one.
"""

import argparse
import contextlib
import ctypes
import gc
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
from steps import interleaved_ratios
from workloads import WORKLOADS

import gradpdb

BUDGET = 16 << 20
#: The heap grows in the first rounds, and to fault its pages in can take longer than a step.
WARM_UP_ROUNDS = 3


def step_on(device, build):
    torch.manual_seed(0)
    with torch.device(device):
        return build()[2]


def keep_freed_memory():
    """As a GPU's allocator does. glibc would hand it back, and fault it in again at each step."""
    if sys.platform == "linux":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def wall_time():
    torch.accelerator.synchronize()
    return time.perf_counter()


def print_times(names, device, rounds):
    print(f"| time, {device} | plain | `detect_anomaly` | `record()` | share of its cost |")
    print("|---|---|---|---|---|")
    for name in names:
        title, build = WORKLOADS[name]
        step = step_on(device, build)
        scopes = {
            "plain": contextlib.nullcontext,
            "detect_anomaly": torch.autograd.detect_anomaly,
            "record": gradpdb.record,
        }
        modes = {mode: (scope, step) for mode, scope in scopes.items()}
        for scope in [*scopes.values()] * WARM_UP_ROUNDS:
            with scope():
                step()
        clock = time.process_time if device == "cpu" else wall_time
        plain, ratio = interleaved_ratios(modes, rounds, clock)
        cells = [ratio["detect_anomaly"], ratio["record"]]
        cells.append((ratio["record"] - 1) / (ratio["detect_anomaly"] - 1))
        print(f"| {title} | {plain * 1e3:.1f} ms |", *(f"{x:.2f} |" for x in cells), flush=True)


def counts_of(step, meters):
    """Kernels, host reads and peak bytes of one step, after another has settled things."""
    step()
    meters.kernels, meters.host_reads, meters.peak_bytes = 0, 0, meters.live_bytes
    step()
    return meters.kernels, meters.host_reads, meters.peak_bytes


def print_counts(names):
    sys.path.append(str(Path(__file__).parent.parent / "tests" / "device"))
    import hostmem

    print("\n| a step | kernels | over plain | host reads added | peak | less the budget |")
    print("|---|---|---|---|---|---|")
    for name in names:
        gc.collect()
        title, build = WORKLOADS[name]
        step = step_on("hostmem", build)
        kernels, reads, peak = counts_of(step, hostmem.meters)
        with gradpdb.record(budget=BUDGET):
            recorded = counts_of(step, hostmem.meters)
        print(
            f"| {title} | {kernels} | {recorded[0] / kernels:.2f} | {recorded[1] - reads} |",
            f"{peak / 2**20:.1f} MB | {max(recorded[2] - BUDGET, 0) / peak:.2f} |",
            flush=True,
        )
        del step
    print_skipped_step(hostmem.meters)


def print_skipped_step(meters):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))).to("hostmem")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("hostmem", init_scale=2.0**127, backoff_factor=0.99)

    def step():
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(64, 64, device="hostmem")).sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    plain = counts_of(step, meters)[1]
    with gradpdb.record():
        added = counts_of(step, meters)[1] - plain
    print(f"\nHost reads added to a step that a scaler skips: {added}")


def print_peaks(names, device):
    module = torch.get_device_module(device)
    print(f"\n| peak memory, {device} | plain | `record()`, less the budget |\n|---|---|---|")
    for name in names:
        title, build = WORKLOADS[name]
        step, peaks = step_on(device, build), []
        for scope in (contextlib.nullcontext(), gradpdb.record(budget=BUDGET)):
            with scope:
                step()
                module.reset_peak_memory_stats()
                step()
            peaks.append(module.max_memory_allocated())
        print(f"| {title} | {peaks[0] / 2**20:.1f} MB | {(peaks[1] - BUDGET) / peaks[0]:.2f} |")
        del step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only", choices=["time", "counts"])
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    names = args.workloads or list(WORKLOADS)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if args.only != "counts":
        keep_freed_memory()
        os.environ["GRADPDB_DEFER"] = "1"
        print_times(names, args.device, args.rounds)
        del os.environ["GRADPDB_DEFER"]
    if args.only != "time" and args.device != "cpu":
        print_peaks(names, args.device)
    elif args.only == "counts":
        print_counts(names)
    elif args.only is None:  # torch takes no new device once a backward pass has run
        subprocess.run([sys.executable, __file__, *names, "--only", "counts"], check=True)


if __name__ == "__main__":
    main()
