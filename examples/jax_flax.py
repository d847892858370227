"""A Flax and Optax training step, with a donated state, meets a blank example at step 3.

    python -m gradpdb examples/jax_flax.py

Try `p hidden[5]` and `up` at the prompt.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.tanh(nn.Dense(16, use_bias=False)(x))
        length = jnp.linalg.norm(hidden, axis=-1, keepdims=True)
        return nn.Dense(3)(hidden / (length + 1e-6))


@jax.jit(donate_argnums=0)
def train_step(state, x, labels):
    def loss(params):
        logits = state.apply_fn(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


rng = np.random.default_rng(0)
model = Encoder()
params = model.init(jax.random.key(0), jnp.ones((1, 4)))
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-2))
for step in range(6):
    x = rng.normal(size=(8, 4)).astype(np.float32)
    if step == 3:
        x[5] = 0
    state, value = train_step(state, x, rng.integers(3, size=8))
    print(step, value)
