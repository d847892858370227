"""The slope is finite everywhere, but the curvature is not.

    python -m gradpdb examples/autograd_second_order.py

The failing node was made by the inner backward pass. Try `levels`, `child`, `parent` and `p power`.
"""

import autograd.numpy as np
from autograd import grad, hessian


def energy(x):
    total = 0.0
    for mode, power in enumerate([2.0, 1.5, 3.0]):
        total = total + np.sum(x**power) / (mode + 1)
    return total


overlap = np.array([0.3, 0.0, 0.8])
print(grad(energy)(overlap))
print(hessian(energy)(overlap))
