"""Four nested derivatives. The fourth overflows float32, and `detect_anomaly` stays silent.

python -m gradpdb examples/nested_grad.py

The prompt opens on `z = a / b`. Try `levels`, then `child` and `parent`.
"""

import torch
from torch.autograd import grad

x = torch.tensor(1.0, requires_grad=True)
y = torch.tensor(1e-8, requires_grad=True)
a = x + y
b = x * y
z = a / b
(first,) = grad(z, y, create_graph=True)
(second,) = grad(first, y, create_graph=True)
(third,) = grad(second, y, create_graph=True)
(fourth,) = grad(third, y, create_graph=True)
print(fourth)
