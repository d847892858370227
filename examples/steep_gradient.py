"""A check of one's own: stop at the first node whose gradient exceeds 1,000."""

import torch

import gradpdb


def too_steep(node, grad_in, grad_out):
    return any(grad is not None and grad.abs().max() > 1000 for grad in grad_in)


with gradpdb.record(check=too_steep):
    state = torch.zeros(2, requires_grad=True)
    for t in range(10):
        state = (3 * state).tanh()
    state.sum().backward()
