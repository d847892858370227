"""An op costs what it touches: small ops on a large table, and a long solve of tiny ops.

One thread, CPU time, medians of interleaved rounds. `--defer` takes the device path.
"""

import argparse
import contextlib
import os
import warnings
from functools import partial

import torch
from steps import interleaved_ratios

import gradpdb

BATCH = 32


def draw_with_missing_values(scale):
    table = torch.randn(100_000 * scale, 100)  # 40 MB
    table[::7, ::3] = torch.nan
    model = torch.nn.Linear(100, 100)

    def step():
        batch = table[torch.randint(len(table), (256,))]
        known = batch.nan_to_num()
        ((model(known) - known) * ~batch.isnan()).square().mean().backward()

    return step


def write_rows(fill, scale):
    buffer, rows = torch.full((200_000 * scale, 64), fill), torch.randn(BATCH, 64)  # 51 MB

    def step():
        buffer[torch.randint(len(buffer), (BATCH,))] = rows

    return step


def sparse_embedding(optimizer_class, scale):
    embedding = torch.nn.Embedding(100_000 * scale, 64, sparse=True)  # 26 MB
    optimizer = optimizer_class(embedding.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        embedding(torch.randint(100_000, (BATCH,))).square().mean().backward()
        optimizer.step()

    return step


def heun_solve(steps=5000):
    rates = torch.tensor([0.5, 0.3], requires_grad=True)

    def slope(state):
        return -rates * state + state.flip(0).sin()

    def step():
        state, dt = torch.ones(2), 1e-3
        for _ in range(steps):
            first = slope(state)
            state = state + dt / 2 * (first + slope(state + dt * first))
        state.sum().backward()

    return step


TABLES = {
    "a batch from a table with missing values": draw_with_missing_values,
    "32 rows into a buffer of zeros": partial(write_rows, 0.0),
    "32 rows into a buffer of NaN": partial(write_rows, torch.nan),
    "a sparse embedding, SparseAdam": partial(sparse_embedding, torch.optim.SparseAdam),
    "a sparse embedding, SGD": partial(sparse_embedding, torch.optim.SGD),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--defer", action="store_true")
    parser.add_argument("--only", choices=["tables", "solve"])
    args = parser.parse_args()
    os.environ["GRADPDB_DEFER"] = str(int(args.defer))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if args.only != "solve":
        print("| a step | plain | `record()` | ten times the table: plain | `record()` |")
        print("|---|---|---|---|---|")
        for title, build in TABLES.items():
            small, large = build(1), build(10)
            modes = {"plain": (contextlib.nullcontext, small)}
            modes |= {"record": (gradpdb.record, small), "large": (gradpdb.record, large)}
            modes["large, plain"] = (contextlib.nullcontext, large)
            plain, ratio = interleaved_ratios(modes, rounds=5, seconds=0.06)
            growths = f"{ratio['large, plain']:.2f} | {ratio['large'] / ratio['record']:.2f}"
            print(f"| {title} | {plain * 1e3:.2f} ms | {ratio['record']:.1f} | {growths} |")
    if args.only != "tables":
        scopes = (contextlib.nullcontext, torch.autograd.detect_anomaly, gradpdb.record)
        step = heun_solve()
        modes = {
            name: (scope, step)
            for name, scope in zip(("plain", "peer", "ours"), scopes, strict=True)
        }
        plain, ratio = interleaved_ratios(modes, rounds=3, warm_up=False)
        print("\n| | plain | `detect_anomaly` | `record()` | over `detect_anomaly` |")
        print("|---|---|---|---|---|")
        cells = (ratio["peer"], ratio["ours"], ratio["ours"] / ratio["peer"])
        print(f"| 5,000 Heun steps | {plain:.2f} s |", *(f"{x:.2f} |" for x in cells))


if __name__ == "__main__":
    main()
