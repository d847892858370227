"""The one check of a healthy step: are the losses and the gradients finite?"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch import Tensor

from ....options import Options
from .. import checks, private
from ..tensors import INF, NAN, all_kinds_of, floats, quiet

_FUSABLE = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))


class Finding(NamedTuple):
    """What was not finite, as bits of `tensors.NAN` and `tensors.INF`. Neither: on another rank."""

    loss: int
    #: Each parameter or input, with the sorts of bad value in its gradient.
    gradients: list[tuple[Any, int]]


def check(
    losses: Sequence[Tensor],
    owners: Sequence[Any],
    gradients: Sequence[Any],
    scale: Tensor | None,
    options: Options,
    together: bool = False,
) -> Finding | None:
    """Costs one read from each device. With `together`, all ranks get a finding if any does."""
    with quiet():
        numbers = [*_flags(gradients), *_norms(losses)]
        if not numbers:
            return None
        if together:
            numbers = [_on_any_rank(numbers)]
        values = checks.read(numbers if scale is None else [*numbers, scale.reshape(())])
        if scale is not None and values.pop() > 1:
            return None  # the scaler skips an overflow, and lowers the scale
        if not any(value - value for value in values):
            return None
        loss = 0
        for each in losses:
            loss |= _failing(each, options)
        kinds = [_failing(gradient, options) for gradient in gradients]
        bad = [pair for pair in zip(owners, kinds, strict=True) if pair[1]]
        found = bool(loss or bad)
        if together:
            found = bool(_on_any_rank([numbers[0].new_full((), math.nan if found else 0)]).isnan())
        return Finding(loss, bad) if found else None


def kinds_in(value: object) -> int:
    with quiet():
        tensor = floats(value)
        return 0 if tensor is None else all_kinds_of(tensor)


def _failing(value: object, options: Options) -> int:
    kinds = kinds_in(value)  # a norm can overflow by itself, so this looks again
    return kinds if options.fails(kinds & NAN > 0, kinds & INF > 0) else 0


def _flags(gradients: Iterable[Any]) -> list[Tensor]:
    """Numbers that are all finite if the gradients are."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    others = []
    for each in gradients:
        # The fused kernel multiplies by 1 in place, which an expanded tensor does not allow.
        plain = type(each) is Tensor and each.layout is torch.strided
        if plain and each.dtype in _FUSABLE and each.is_contiguous():
            groups.setdefault((each.device, each.dtype), []).append(each)
        elif each is not None:
            others.append(each)
    flags = []
    for (device, _), group in groups.items():
        flag = torch.zeros((), dtype=torch.float32, device=device)
        try:
            private.flag_nonfinite(group, flag, torch.ones_like(flag))
        except RuntimeError:  # no such kernel for this device and dtype
            others += group
        else:
            flags.append(flag.neg().log1p())  # 0 or -inf
    return flags + _norms(others)


def _norms(values: Iterable[Any]) -> list[Tensor]:
    tensors = [tensor for tensor in map(floats, values) if tensor is not None]
    return list(private.foreach_norm(tensors)) if tensors else []


def _on_any_rank(numbers: list[Tensor]) -> Tensor:
    """NaN if any number on any rank is not finite, else 0."""
    device = numbers[0].device
    total = (torch.stack([each.to(device, torch.float32) for each in numbers]) * 0).sum()
    torch.distributed.all_reduce(total)
    return total
