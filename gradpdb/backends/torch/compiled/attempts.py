"""Try an eager run of a region; when it gives no answer, say why and blame nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....model import Failure, blamed_frame
from ....runtime.faults import contained
from .. import private, regions
from ..blame.common import where
from ..holding import HeldTensor
from ..passes import Pass
from ..regions import Region
from ..replay.calls import Unrepeatable
from ..tensors import quiet
from . import eager
from .eager import Rerun

_RANDOM = (
    "This code draws random numbers, and inductor draws other ones than eager does. With "
    "torch._inductor.config.fallback_random = True, both draw the same."
)
_EAGER = "The compiled code was run again eagerly to find this; the values are from that run."


class Healthy(Exception):
    """The eager run does not show the failure."""


def remarked(found: Failure | None) -> Failure | None:
    if found and found.culprit and _EAGER not in found.diagnosis.remarks:
        found.diagnosis = replace(found.diagnosis, remarks=[_EAGER, *found.diagnosis.remarks])
    return found


def attempt(found: Failure, region: Region, work: Callable[[Rerun], Any]) -> Any:
    """What `work` gives; or else the failure with no culprit, and with the reason for that."""
    hint, reason = None, "it could not be run again eagerly"
    with contained("running compiled code again"):
        try:
            again = Rerun(region)
            return work(again)
        except Unrepeatable as why:
            reason += f": {why}"
        except Healthy as caveat:
            reason = f"run again eagerly{caveat}, that code is healthy"
            if again.is_random and region.by_inductor and not private.draws_like_eager():
                hint = _RANDOM
    return unsolved(found, region, reason, hint)


def unsolved(found: Failure, region: Region, reason: str, hint: str | None = None) -> Failure:
    old = found.diagnosis
    headline = old.summary.partition(" (backward call")[0]
    for ending in (", starting in", ", because", "; ", ": the graph was cut"):
        headline = headline.partition(ending)[0]
    place = f"compiled {region.name}, called at {where(region.call)}"
    summary = f"{headline}; the trail ends in {place}; {reason}"
    # A step at the region's call would pass for the cause.
    kept = [
        n for n in range(len(old.trail)) if not is_region_call(found, n) or n == len(old.trail) - 1
    ]
    trail = [old.trail[n] for n in kept]
    diagnosis = replace(old, summary=summary, culprit=None, hint=hint, trail=trail)
    sites = [found.sites[n] for n in kept]
    return replace(found, diagnosis=diagnosis, culprit=None, sites=sites)


def is_region_call(found: Failure, step: int | None = None) -> bool:
    """Whether a step of the trail, or the culprit, is merely the call of a compiled function."""
    site = found.culprit if step is None else found.sites[step]
    return bool(site and site.stack and private.is_compiled_call(site.stack[-1].code))


@contextmanager
def _unless_it_raises() -> Iterator[None]:
    try:
        yield
    except (Unrepeatable, Healthy):
        raise
    except Exception as error:
        raise Unrepeatable(f"this time it raised {type(error).__name__}") from None


def run_forward(again: Rerun) -> list[Tensor]:
    with _unless_it_raises():
        return again.call()


def healthy(region: Region, caveat: str = "") -> Healthy:
    if region.passes < frames.store.passes and not caveat:
        caveat = " with the parameters as they are now"
    return Healthy(caveat)


def run_backward(region: Region, outputs: list[Tensor]) -> tuple[Pass, Exception | None, str]:
    """Differentiate the eager outputs, with the gradients that the compiled ones were given."""
    roots, seeds, caveat = [], [], ""
    with quiet():
        for number, held in region.seeds.items():
            if number < len(outputs) and (root := outputs[number]).requires_grad:
                seed = held.tensor() if type(held) is HeldTensor else None
                if seed is None or seed.shape != root.shape:
                    seed, caveat = torch.ones_like(root), " with ones for a gradient not kept"
                roots.append(root)
                seeds.append(seed.nan_to_num(1.0, 1.0, -1.0).to(root.dtype))
    if not roots:
        raise Unrepeatable("its gradient did not come through what it returned")
    return *eager.differentiate(roots, seeds), caveat


def at_backward(again: Rerun, look: Callable[[Pass, Exception | None], Any]) -> Any:
    """For a region that is still running, and whose own backward call failed."""
    results = []

    def stop(roots: Any, seeds: Any, inputs: Any) -> None:
        results.append(look(*eager.differentiate(roots, seeds, inputs)))

    with again.running(), _unless_it_raises():
        again.call_until(again.region.backwards, stop)
    return results[0]


def called_at_culprit(found: Failure) -> Region | None:
    frame = found.culprit and blamed_frame(found.culprit.stack)
    place = frame and (frame.file, frame.line)
    calls = reversed(regions.latest.values())
    return next((each for each in calls if each.call and each.call.origin() == place), None)
