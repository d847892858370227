"""What the checks for silent failures add: `check="all"` over `record()`, and a spike to `watch()`.

One thread, CPU time, the modes taking turns. Each block of recorded steps is a run of its own, and
so includes the first updates, in which the checks do the most.
"""

import argparse
import contextlib
import warnings
from functools import partial

import torch
import workloads
from steps import median_over_processes, paired_ratio, seconds_per_step

import gradpdb

STEPS = 25
#: The spike check reads the weights of a loss's terms at every step.
WORKLOADS = {
    **workloads.WORKLOADS,
    "weighted": ("PINN, with a weighted term", partial(workloads.pinn, 0.1)),
}


def times(base, other, rounds, count):
    """Of two modes, each a scope and a step: the seconds of both in each round."""
    pairs = []
    for number in range(rounds):
        order = (base, other) if number % 2 else (other, base)
        taken = {mode: seconds_per_step(*mode, count, 0) for mode in order}
        pairs.append((taken[base], taken[other]))
    return pairs


def spike_ratio_here(name):
    torch.manual_seed(0)
    model, optimizer, step = WORKLOADS[name][1]()
    watched = (gradpdb.watch(model, optimizer, check=c)(step) for c in (None, "nonfinite,spike"))
    return paired_ratio(*watched)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "workloads", nargs="*", default=[n for n in WORKLOADS if n != "checkpointed"]
    )
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--spike-here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if args.spike_here:
        print(spike_ratio_here(args.workloads[0]))
        return
    print(
        '| time | `record(check="all")` over `record()` | `watch()` with `spike`, over `watch()` |'
    )
    print("|---|---|---|")
    for name in args.workloads:
        title, build = WORKLOADS[name]
        torch.manual_seed(0)
        step = build()[2]
        recorded = (gradpdb.record, step), (partial(gradpdb.record, check="all"), step)
        is_small = seconds_per_step(contextlib.nullcontext, step, 1, 1) < 0.1
        spike = median_over_processes(9 if is_small else 3, __file__, name, "--spike-here")
        rounds = args.rounds if is_small else 2
        # In total, since a full garbage collection falls into some blocks and not into others.
        usual, checked = map(sum, zip(*times(*recorded, rounds, STEPS), strict=True))
        print(f"| {title} | {checked / usual:.2f} | {spike:.3f} |", flush=True)


if __name__ == "__main__":
    main()
