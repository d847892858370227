"""A small training job that the tests of watch mode share."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import gradpdb


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def network():
    seed()
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 4)
    )


def batches(count, bad=()):
    """Batches numbered from 1. A 0 in a bad one gives a NaN gradient, and a finite loss."""
    generator = torch.Generator().manual_seed(1)
    for number in range(1, count + 1):
        x = torch.rand(6, 4, generator=generator) + 0.5
        if number in bad:
            x[2, 1] = 0
        yield number, x


def loss_of(model, number, x):
    draws = (torch.rand(()).item(), random.random(), float(np.random.rand()))
    by_torch, by_python, by_numpy = draws
    size = (model(x * (1 + by_torch + by_python + by_numpy)).float().abs() + 0.1) * x
    return size.sqrt().mean()  # culprit


def state_of(*things):
    """Weights, buffers and optimizer state, and the random states."""
    states = [copy.deepcopy(each.state_dict()) for each in things]
    return [states, torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]]


def assert_same(left, right):
    if isinstance(left, dict):
        assert left.keys() == right.keys()
        left, right = list(left.values()), [right[key] for key in left]
    if isinstance(left, (list, tuple)):
        for a, b in zip(left, right, strict=True):
            assert_same(a, b)
    elif isinstance(left, (torch.Tensor, np.ndarray)):
        assert (left == right).all()
    else:
        assert left == right


def diagnosis_from(step, *args, error=gradpdb.NonFiniteGradientError, **kwargs):
    with pytest.raises(error) as caught:
        step(*args, **kwargs)
    return gradpdb.diagnose(caught.value)
