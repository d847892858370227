"""What recording costs a healthy jitted training step, beside `jax_debug_nans`.

    python benchmarks/jax_step.py [--rounds N]

Prints CPU time over that of the plain step: the median of rounds in which the variants take turns.
"""

import argparse
import contextlib
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import gradpdb

#: Width, layers and batch size of the network.
SIZES = [(32, 3, 16), (512, 4, 8), (512, 4, 256), (512, 4, 1024)]
SECONDS_A_TURN = 0.15


def sgd_step(params, x, y):
    def loss(params):
        hidden = x
        for weight, bias in params:
            hidden = jnp.tanh(hidden @ weight + bias)
        return jnp.mean((hidden - y) ** 2)

    value, grads = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads), value


def seconds_a_step(step, start, x, y, count):
    params, _ = jax.block_until_ready(step(jax.tree.map(jnp.array, start), x, y))
    began = time.process_time()
    for _ in range(count):
        params, _ = step(params, x, y)
    jax.block_until_ready(params)
    return (time.process_time() - began) / count, params


def measure(width, layers, batch, rounds):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return (rng.normal(size=shape) / width**0.5).astype(np.float32)

    start = [(normal(width, width), normal(width)) for _ in range(layers)]
    x, y = jnp.asarray(normal(batch, width)), jnp.asarray(normal(batch, width))
    step, donating = jax.jit(sgd_step), jax.jit(sgd_step, donate_argnums=0)
    variants = {
        "plain": (step, contextlib.nullcontext),
        "plain again": (step, contextlib.nullcontext),
        "gradpdb": (step, gradpdb.record),
        "jax_debug_nans": (step, lambda: jax.debug_nans(True)),
        "plain, donating": (donating, contextlib.nullcontext),
    }
    count = max(3, round(SECONDS_A_TURN / seconds_a_step(step, start, x, y, 5)[0]))
    times = {name: [] for name in variants}
    for turn in range(rounds):
        names = list(variants)
        results = {}
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            function, context = variants[name]
            with context():
                seconds, results[name] = seconds_a_step(function, start, x, y, count)
            times[name].append(seconds)
        same = jax.tree.map(np.array_equal, results["plain"], results["gradpdb"])
        assert jax.tree.all(same), "recording changed the result"
    plain = times.pop("plain")
    ratios = {name: statistics.median(np.divide(each, plain)) for name, each in times.items()}
    return statistics.median(plain), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    for row, (width, layers, batch) in enumerate(SIZES):
        plain, ratios = measure(width, layers, batch, rounds)
        if row == 0:
            print(f"| width × layers, batch | plain | {' | '.join(ratios)} |")
            print("|---" * (len(ratios) + 2) + "|")
        cells = " | ".join(f"{ratio:.2f}" for ratio in ratios.values())
        print(f"| {width} × {layers}, {batch} | {plain * 1e3:.2f} ms | {cells} |", flush=True)


if __name__ == "__main__":
    main()
