"""Fit an ODE with Diffrax. The solution is finite, and the solver's last step spoils its gradient.

    python -m gradpdb examples/jax_diffrax.py

Try `p t`, `where`, `mine` and `trail` at the prompt.
"""

import diffrax
import jax
import jax.numpy as jnp


def tank(t, level, rate):
    opening = jnp.maximum(2.0 - t, 0.0)  # the valve is shut from t = 2 on
    return -level * jnp.sqrt(rate * opening)


@jax.jit
@jax.grad
def slope(rate, times, measured):
    term, saved = diffrax.ODETerm(tank), diffrax.SaveAt(ts=times)
    solution = diffrax.diffeqsolve(term, diffrax.Euler(), 0, 2.5, 0.5, 1.0, rate, saveat=saved)
    return jnp.sum((solution.ys - measured) ** 2)


print(slope(0.3, jnp.array([1.0, 2.0, 2.5]), jnp.array([0.5, 0.3, 0.3])))
