"""Tell whether a replay was the same step as the run that failed.

A finite loss with the same bits proves it. A NaN looks like any other, and some kernels are not
deterministic: then the step's inputs must be the same, as its variables show them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....model import Stack
from ....model.findings.doubts import Mismatch, ReplayWasAnotherStep
from ..compat import memory
from ..replay.object_state import has_same_bits
from ..tensors import bad_mask, floats, quiet, widened

_LARGEST_INPUT, _MOST_ITEMS, _DEEPEST = 2**28, 64, 3
#: Kernels that add in another order each time stay within this many units in the last place.
_ROUNDING = 1000


@dataclass
class Outcome:
    """What one run of a step had when it stopped."""

    #: By the number of the backward pass.
    losses: dict[int, list[Tensor]]
    #: By the parameter's id: where its gradient is not finite.
    bad: dict[int, Tensor]
    #: Copies of the tensors and arrays in its variables that belong to no graph.
    inputs: dict[tuple[str, ...], Tensor]

    @classmethod
    def of(
        cls, losses: Mapping[int, list[Tensor]], parameters: Sequence[Tensor], stack: Stack
    ) -> "Outcome":
        with quiet():
            gradients = ((id(each), floats(each.grad)) for each in parameters if each.is_leaf)
            masks = ((key, bad_mask(each)) for key, each in gradients if each is not None)
            inputs = {
                path: tensor.to("cpu", copy=True)
                for frame in stack
                for name, value in frame.locals.items()
                for path, tensor in _inputs_in((frame.function, name), value)
            }
            return cls(
                {number: [each.cpu().clone() for each in one] for number, one in losses.items()},
                {key: mask.cpu() for key, mask in masks if mask.any()},
                inputs,
            )


def mismatch(first: Outcome, again: Outcome, moved: Sequence[str]) -> ReplayWasAnotherStep | None:
    """`moved` names state that the replay changed, and that had not been wound back."""
    with quiet():
        pairs = [
            pair
            for number, losses in first.losses.items()
            for pair in zip(losses, again.losses.get(number, ()), strict=False)
        ]
        if not all(_is_close(*pair) for pair in pairs):
            return ReplayWasAnotherStep(Mismatch.LOSS)
        if first.bad.keys() != again.bad.keys() or not all(
            torch.equal(mask, again.bad[key]) for key, mask in first.bad.items()
        ):
            return ReplayWasAnotherStep(Mismatch.GRADIENTS)
        if pairs and has_same_bits(*pairs[-1]) and pairs[-1][0].isfinite() & (pairs[-1][0] != 0):
            return None
        shared = [path for path in first.inputs if path in again.inputs]
        for path in shared:
            if not _is_close(first.inputs[path], again.inputs[path]):
                return ReplayWasAnotherStep(Mismatch.INPUT, path[1])
        if moved and not shared:
            return ReplayWasAnotherStep(Mismatch.STATE, moved[0])
    return None


def _is_close(first: Tensor, again: Tensor) -> bool:
    if has_same_bits(first, again):
        return True
    if first.shape != again.shape or first.dtype != again.dtype or floats(first) is None:
        return False
    share = min(0.05, _ROUNDING * torch.finfo(first.dtype).eps)
    first, again = widened(first), widened(again)
    scale = float(first.abs().nan_to_num(0, 0, 0).median())
    return torch.allclose(first, again, rtol=share, atol=share * scale, equal_nan=True)


def _inputs_in(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    cls = type(value)
    if cls is np.ndarray:
        if value.dtype.kind in "biuf" and value.ndim and 0 < value.nbytes <= _LARGEST_INPUT:
            yield path, torch.from_numpy(value.astype(np.float64))
    elif cls is Tensor:
        is_data = value.grad_fn is None and memory.is_dense(value)
        if is_data and value.ndim and 0 < value.nbytes <= _LARGEST_INPUT:
            yield path, value
    elif len(path) < 2 + _DEEPEST:
        members: dict[Any, Any] = {}
        if issubclass(cls, dict):
            members = value
        elif issubclass(cls, tuple | list) and len(value) <= _MOST_ITEMS:
            members = dict(enumerate(value))
        elif issubclass(cls, Mapping) or hasattr(cls, "__dataclass_fields__"):
            members = getattr(value, "__dict__", {})
        for key, member in dict.items(members) if len(members) <= _MOST_ITEMS else ():
            yield from _inputs_in((*path, str(key)), member)
