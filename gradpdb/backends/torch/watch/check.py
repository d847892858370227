"""The one check of a healthy step: are the losses and the gradients finite?"""

import functools
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch import Tensor

from ....model import Finding
from ....runtime.options import Options
from ..compat import devices, memory, training
from ..detect import scaler
from ..tensors import INF, NAN, all_kinds_of, bad_mask, floats, quiet, widened
from .silent_checks import Spike

_FUSABLE = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
#: Left by the last healthy check, to be used again.
_clear_flags: dict[torch.device, Tensor] = {}


class Alarm(NamedTuple):
    """What was not finite, as bits of `tensors.NAN` and `tensors.INF`. Neither: on another rank."""

    loss: int
    #: Each parameter or input, with the sorts of bad value in its gradient.
    gradients: list[tuple[Any, int]]
    #: All was finite, and another check has failed.
    silent: Spike | Finding | None = None


def check(
    losses: list[Tensor],
    parameters: Sequence[Tensor],
    results: Sequence[tuple[Any, Any]],
    scale: Tensor | None,
    options: Options,
    together: bool = False,
) -> Alarm | None:
    """A healthy check reads one number from each device.

    `results` pairs inputs of `grad` with their gradients. With `together`, every rank gets an
    alarm if any does.
    """
    with quiet():
        gradients = [each.grad for each in parameters]
        flags = _flags(losses, gradients, [result for _, result in results])
        if any(devices.is_capturing(devices.stream_of(each)) for each in flags):
            return None
        if not _is_any_set(flags, together):
            _clear_flags.update({each.device: each for each in flags})
            return None
        loss = 0
        for each in losses:
            loss |= _failing(each, options)
        pairs = [*zip(parameters, gradients, strict=True), *results]
        failing = ((owner, kinds) for owner, each in pairs if (kinds := _failing(each, options)))
        bad = list(islice(failing, 1))  # an overflow that is excused needs no more reads
        if scaler.is_excused(scale, loss, bool(bad)):
            loss, bad = 0, []
        elif bad:
            bad += failing
        found = _is_any_set([torch.full_like(flags[0], bool(loss or bad))], together)
        return Alarm(loss, bad) if found else None


def kinds_in(value: object) -> int:
    with quiet():
        tensor = floats(value)
        return 0 if tensor is None else all_kinds_of(tensor)


def _failing(value: object, options: Options) -> int:
    kinds = kinds_in(value)  # a norm can overflow by itself, so this looks again
    return kinds if options.fails(kinds & NAN > 0, kinds & INF > 0) else 0


def _flags(losses: list[Tensor], gradients: list[Any], others: list[Any]) -> list[Tensor]:
    """One for each device. It is set if anything there may not be finite."""
    plain = [g for g in gradients if type(g) is Tensor and g.layout is torch.strided]
    if len(plain) < len(gradients):
        ids = set(map(id, plain))
        others = [*others, *(each for each in gradients if id(each) not in ids)]
    flags: dict[torch.device, Tensor] = {}
    others = [*others, *_fuse([*losses, *plain], flags)]
    if rest := [tensor for tensor in map(floats, others) if tensor is not None]:
        norms = list(memory.foreach_norm(list(map(widened, rest))))
        for norm in _fuse(norms, flags):
            flags[norm.device] += bad_mask(norm)
    return list(flags.values())


def _fuse(tensors: list[Tensor], flags: dict[torch.device, Tensor]) -> list[Tensor]:
    """Returns the tensors that the fused kernel did not take."""
    left = []
    for (device, dtype), group in training.by_device_and_dtype(tensors) if tensors else ():
        if device not in flags:
            spare = _clear_flags.pop(device, None)
            flags[device] = torch.zeros_like(_one(device)) if spare is None else spare
        try:
            if dtype in _FUSABLE:
                training.flag_nonfinite(group, flags[device], _one(device))
                continue
        except RuntimeError:  # no such kernel here; or an expanded tensor, which it cannot scale
            pass
        left += group
    return left


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones(1, dtype=torch.float32, device=device)


def _is_any_set(flags: list[Tensor], on_any_rank: bool) -> bool:
    flags = [each for each in flags if not each.is_meta]
    if on_any_rank and flags:
        device = _accepted_by_group([each.device for each in flags])
        flags = [torch.stack([each.to(device) for each in flags]).sum()]
        torch.distributed.all_reduce(flags[0])
    return any(each.item() for each in flags)


def _accepted_by_group(in_use: list[torch.device]) -> torch.device:
    """A device on which the default group can reduce: NCCL takes no CPU tensor, gloo few others."""
    config = torch.distributed.get_backend_config()  # such as "cpu:gloo,cuda:nccl"
    accepted = [each.partition(":")[0] for each in config.split(",")]
    candidates = [*sorted(in_use, key=lambda each: each.type == "cpu"), torch.device("cpu")]
    found = (each for each in (*candidates, *devices.current()) if each.type in accepted)
    return next(found, None) or torch.device(accepted[0])
