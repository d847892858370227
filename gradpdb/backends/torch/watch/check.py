"""The one check of a healthy step: are the losses and the gradients finite?"""

import functools
from collections.abc import Sequence
from itertools import filterfalse, islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch import Tensor

from ....model import Finding
from ....runtime.options import Options
from ..compat import devices, memory, training
from ..detect import scaler
from ..tensors import INF, NAN, all_kinds_of, are_strided, bad_mask, floats, quiet, widened
from .silent_checks import Spike

_FUSABLE = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_grad, _is_meta, _second = attrgetter("grad"), attrgetter("is_meta"), itemgetter(1)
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
        gradients = list(map(_grad, parameters))
        by_device = _flags(losses, gradients, list(map(_second, results)))
        flags = list(by_device.values())
        if any(map(devices.is_capturing, map(devices.stream_of, flags))):
            return None
        if not _is_any_set(flags, together):
            _clear_flags.update(by_device)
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


def _flags(
    losses: list[Tensor], gradients: list[Any], others: list[Any]
) -> dict[torch.device, Tensor]:
    """One for each device. It is set if anything there may not be finite."""
    plain = gradients
    if not are_strided(gradients):
        plain = [each for each in gradients if are_strided([each])]
        ids = set(map(id, plain))
        others = [*others, *(each for each in gradients if id(each) not in ids)]
    flags: dict[torch.device, Tensor] = {}
    others = [*others, *_fuse([*losses, *plain], flags)]
    if others and (rest := [tensor for tensor in map(floats, others) if tensor is not None]):
        norms = list(memory.foreach_norm(list(map(widened, rest))))
        for norm in _fuse(norms, flags):
            flags[norm.device] += bad_mask(norm)
    return flags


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
    flags = list(filterfalse(_is_meta, flags))
    if on_any_rank and flags:
        device = _accepted_by_group([each.device for each in flags])
        flags = [torch.stack([each.to(device) for each in flags]).sum()]
        torch.distributed.all_reduce(flags[0])
    return any(map(Tensor.item, flags))


def _accepted_by_group(in_use: list[torch.device]) -> torch.device:
    """A device on which the default group can reduce: NCCL takes no CPU tensor, gloo few others."""
    config = torch.distributed.get_backend_config()  # such as "cpu:gloo,cuda:nccl"
    accepted = [each.partition(":")[0] for each in config.split(",")]
    candidates = [*sorted(in_use, key=lambda each: each.type == "cpu"), torch.device("cpu")]
    found = (each for each in (*candidates, *devices.current()) if each.type in accepted)
    return next(found, None) or torch.device(accepted[0])
