"""The time and the memory that the diagnosis of a JAX call takes, beside the healthy call's.

    python benchmarks/jax_diagnosis.py [WORKLOAD ...]

Each workload has a process of its own, since a peak of memory cannot be reset. Times are CPU time.
Exits with 1 if a diagnosis takes over 3 times the call plus 20 s, or over twice its memory.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from functools import partial

import diffrax as dx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradpdb


def training_scan(steps, width, rows, bad):
    """Adam steps in one `scan`. A row of zeros has no gradient of its norm."""
    optimizer = optax.adam(1e-3)

    def step(carry, x):
        w, state = carry
        batch = x * jnp.ones((rows, 1))
        loss, g = jax.value_and_grad(lambda w: jnp.linalg.norm(batch @ w, axis=-1).mean())(w)
        updates, state = optimizer.update(g, state)
        return (optax.apply_updates(w, updates), state), loss

    train = jax.jit(lambda w, data: jax.lax.scan(step, (w, optimizer.init(w)), data))
    data = jnp.asarray(np.random.default_rng(0).standard_normal((steps, width), np.float32))
    return partial(train, jnp.eye(width)), data, data.at[bad].set(0), [bad]


def residual_network(compile, scanned):
    """48 layers, with a NaN born before the first."""

    def layer(x, w):
        return x + jnp.tanh(x @ w), None

    def loss(ws, x):
        x = jnp.log(x)
        if scanned:
            return jax.lax.scan(layer, x, jnp.stack(ws))[0].mean()
        for w in ws:
            x, _ = layer(x, w)
        return x.mean()

    ws, x = [jnp.eye(128) * 0.01] * 48, jnp.ones((8192, 128))
    return partial(compile(jax.grad(loss)), ws), x, x.at[5, 3].set(-1), None


def stochastic_paths():
    """Four paths of a variance, which goes below zero if it is too volatile."""

    def path(volatility, key):
        drift = dx.ODETerm(lambda t, v, _: 0.04 - v)
        brownian = dx.VirtualBrownianTree(0, 2, 1e-2, (), key)
        noise = dx.ControlTerm(lambda t, v, _: volatility * jnp.sqrt(v), brownian)
        terms, saved = dx.MultiTerm(drift, noise), dx.SaveAt(ts=jnp.linspace(0, 2, 5))
        return dx.diffeqsolve(terms, dx.Euler(), 0, 2, 0.05, 0.04, saveat=saved).ys

    def loss(volatility):
        return jax.vmap(partial(path, volatility))(jax.random.split(jax.random.key(0), 4)).mean()

    return jax.jit(jax.grad(loss)), 0.1, 0.9, [0, 3]


def stiff_reactions():
    """An implicit solver, whose gradient JAX itself takes many seconds to trace and compile."""

    def field(t, y, k):
        first, second = k[0] * jnp.sqrt(k[1] * jnp.abs(t - k[2])) * y[0], 30 * y[1] ** 2
        back = 10 * y[1] * y[2]
        return jnp.stack([back - first, first - back - second, second])

    def path(k, start):
        steps, saved = dx.PIDController(1e-3, 1e-5), dx.SaveAt(ts=jnp.linspace(0, 2, 4))
        settings = {"stepsize_controller": steps, "saveat": saved}
        return dx.diffeqsolve(dx.ODETerm(field), dx.Kvaerno5(), 0, 2, 0.01, start, k, **settings).ys

    def loss(k):
        return (jax.vmap(partial(path, k))(jnp.eye(3)[:2]) ** 2).mean()

    return jax.jit(jax.grad(loss)), jnp.array([0.4, 1, -1]), jnp.array([0.4, 1, 0]), [0, 0]


#: It is known to miss the limit on a busy machine, so it runs only if it is named.
AT_THE_LIMIT = "Diffrax, Kvaerno5 under vmap"
WORKLOADS = {
    "50,000 small steps, bad at 7": partial(training_scan, 50_000, 3, 4, 7),
    "50,000 small steps, bad at the last": partial(training_scan, 50_000, 3, 4, 49_999),
    "20,000 large steps, bad at 15,000": partial(training_scan, 20_000, 128, 256, 15_000),
    "48 layers, jitted": partial(residual_network, jax.jit, False),
    "48 layers, scanned": partial(residual_network, jax.jit, True),
    "48 layers, eager": partial(residual_network, lambda f: f, False),
    "Diffrax, an SDE under vmap": stochastic_paths,
    AT_THE_LIMIT: stiff_reactions,
}


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def measure(name):
    call, healthy, bad, position = WORKLOADS[name]()
    jax.block_until_ready(call(healthy))
    began = time.process_time()
    jax.block_until_ready(call(healthy))
    plain, plain_peak = time.process_time() - began, peak_megabytes()
    began = time.process_time()
    try:
        with gradpdb.record():
            call(bad)
    except gradpdb.NonFiniteGradientError as error:
        culprit = gradpdb.diagnose(error).culprit
    assert culprit.op in ("norm", "log", "sqrt") and culprit.position == position, culprit
    return plain, time.process_time() - began - plain, plain_peak, peak_megabytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="*", help="keep the workloads that have one of these words")
    parser.add_argument("--here", choices=WORKLOADS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps(measure(arguments.here)))
        return 0
    names = [name for name in WORKLOADS if any(word in name for word in arguments.only)]
    if not arguments.only:
        names = [name for name in WORKLOADS if name != AT_THE_LIMIT]
    if not names:
        parser.error(f"no workload has any of {arguments.only}")
    print("| workload | plain call | diagnosis | allowed | peak memory, plain | with diagnosis |")
    print("|---" * 6 + "|")
    missed = False
    for name in names:
        command = [sys.executable, __file__, "--here", name]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            sys.exit(f"{name} failed:\n{run.stderr}")
        plain, diagnosis, plain_peak, peak = json.loads(run.stdout)
        allowed = 3 * plain + 20
        missed |= diagnosis > allowed or peak > 2 * plain_peak
        times = f"{plain:.2f} s | {diagnosis:.1f} s | {allowed:.0f} s"
        print(
            f"| {name} | {times} | {plain_peak:.0f} MB | {peak / plain_peak:.2f} times |",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
