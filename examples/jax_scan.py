"""A gradient goes bad in one iteration of a scan, for one trajectory of a batch, under jit.

    python -m gradpdb examples/jax_scan.py

Try `p velocity`, `up`, `trail` and `saved` at the prompt.
"""

import jax
import jax.numpy as jnp
import numpy as np


def distance_travelled(drag, pushes):
    def advance(velocity, push):
        velocity = velocity + push
        speed = jnp.sqrt(jnp.sum(velocity**2))
        return velocity * (1 - drag * speed), speed

    _, speeds = jax.lax.scan(advance, jnp.array([1.0, 0.0]), pushes)
    return speeds.sum()


@jax.jit
def train_step(drag, batch):
    def loss(drag):
        distances = jax.vmap(distance_travelled, (None, 0))(drag, batch)
        return jnp.mean((distances - 5) ** 2)

    value, slope = jax.value_and_grad(loss)(drag)
    return drag - 1e-4 * slope, value


batch = np.zeros((4, 10, 2), np.float32)
batch[2, 6] = -1, 0  # this push brings trajectory 2 to an exact stop
batch[2, 7] = 0, 1
drag = 0.0
for step in range(5):
    drag, value = train_step(drag, batch)
    print(step, value)
