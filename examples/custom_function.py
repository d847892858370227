"""A custom Function whose backward raises.

python -m gradpdb examples/custom_function.py

The prompt opens where the Function was applied. `down` leads to the line that raised.
"""

import torch


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bits):
        ctx.bits = bits
        return (x * 2**bits).round() / 2**bits

    @staticmethod
    def backward(ctx, grad):
        slopes = {8: 1.0, 4: 0.9}
        return grad * slopes[ctx.bits], None


def compress(x, widths):
    for layer, bits in enumerate(widths):
        x = Quantize.apply(x + layer, bits)
    return x


weights = torch.linspace(0, 1, 5, requires_grad=True)
compress(weights, [8, 2, 4]).sum().backward()
