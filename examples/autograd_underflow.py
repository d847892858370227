"""A recurrent network's gradient vanishes, and numpy raises in the reverse pass.

    python -m gradpdb examples/autograd_underflow.py

The prompt opens in the time step that made the failing node: try `p t` and `grads`.
"""

import autograd.numpy as np
from autograd import grad

np.seterr(all="raise")
random = np.random.RandomState(0)
inputs = random.randn(300, 5)


def loss(recurrent):
    state = np.zeros(5)
    for t in range(len(inputs)):
        state = np.tanh(np.dot(recurrent, state) + inputs[t])
    return np.sum(state**2)


print(grad(loss)(0.01 * random.randn(5, 5)))
