"""The training steps that the benchmark times. Each builder gives a model, optimizer and step.

They build on the default device.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def _trainer(model, loss_of, optimizer_class=torch.optim.AdamW):
    optimizer = optimizer_class(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()

    return model, optimizer, step


def rnn(length=200):
    cell = nn.RNNCell(32, 32)
    inputs = torch.randn(length, 8, 32)

    def loss_of():
        state = torch.zeros(8, 32, device=inputs.device)
        for x in inputs:
            state = cell(x, state)
        return state.square().mean()

    return _trainer(cell, loss_of)


def pinn(weight=None):
    layers = [nn.Linear(2, 64), nn.Tanh()]
    for _ in range(3):
        layers += [nn.Linear(64, 64), nn.Tanh()]
    net = nn.Sequential(*layers, nn.Linear(64, 1))
    device = torch.get_default_device()

    def loss_of():
        points = torch.rand(256, 2, device=device, requires_grad=True)
        u = net(points)
        (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        laplacian = sum(
            torch.autograd.grad(slope[:, axis].sum(), points, create_graph=True)[0][:, axis]
            for axis in range(2)
        )
        residual, size = (laplacian + points[:, 0].sin()).square().mean(), u.square().mean()
        return residual + (size if weight is None else weight * size)

    return _trainer(net, loss_of)


def gpt2(width, layers, batch, checkpointed=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_embd=width,
        n_layer=layers,
        n_head=4,
        n_positions=batch[1],
        vocab_size=1000,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config).train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    tokens = torch.randint(1000, batch)

    def loss_of():
        logits = model(tokens).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    return _trainer(model, loss_of)


class _Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.second = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.first_norm, self.second_norm = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)

    def forward(self, x):
        out = F.relu(self.first_norm(self.first(x)), inplace=True)
        out = self.second_norm(self.second(out))
        out += x
        return F.relu(out, inplace=True)


def resnet():
    layers, channels = [], 3
    for width in (16, 32, 64):
        layers += [nn.Conv2d(channels, width, 3, 2, 1), _Block(width), _Block(width)]
        channels = width
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    images, labels = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
    sgd = partial(torch.optim.SGD, momentum=0.9)
    return _trainer(net, lambda: F.cross_entropy(net(images), labels), sgd)


WORKLOADS = {
    "rnn": ("RNN cell, 200 steps of 8 × 32", rnn),
    "pinn": ("PINN, second order", pinn),
    "gpt2-64": ("GPT-2, width 64, 4 layers, 2 × 32", partial(gpt2, 64, 4, (2, 32))),
    "gpt2-256": ("GPT-2, width 256, 4 layers, 4 × 128", partial(gpt2, 256, 4, (4, 128))),
    "resnet": ("ResNet, 15 convolutions, 8 × 3 × 32 × 32", resnet),
    "checkpointed": (
        "GPT-2, checkpointed, width 256, 8 layers, 8 × 256",
        partial(gpt2, 256, 8, (8, 256), checkpointed=True),
    ),
}
