"""The loss is finite and the gradient is NaN: `where` hides log(0) from the loss only.

    python -m gradpdb examples/autograd_where.py

At the prompt, try `p group`, `p shares` and `grads`.
"""

import autograd.numpy as np
from autograd import value_and_grad

counts = np.array([[4.0, 1.0, 3.0], [2.0, 2.0, 5.0], [6.0, 0.0, 1.0]])


def entropy(weights):
    total = 0.0
    for group in range(len(counts)):
        shares = weights * counts[group] / np.dot(weights, counts[group])
        surprise = -np.log(shares)
        total = total + np.sum(np.where(shares > 0, shares * surprise, 0.0))
    return total


print(value_and_grad(entropy)(np.ones(3)))
