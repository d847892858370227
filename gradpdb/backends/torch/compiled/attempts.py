"""Try an eager run of a region; when it gives no answer, say why and blame nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .... import frames
from ....model import Finding, blamed_frame
from ....model.findings import doubts
from ....model.findings.doubts import CannotRerunError, Obstacle
from ....model.findings.finding import Event
from ....model.findings.remarks import RanEagerly
from ....runtime.faults import contained
from ..backward.passes import Pass
from ..compat import dynamo
from ..record.holding import HeldTensor
from ..tensors import quiet
from . import eager, regions
from .eager import Rerun
from .regions import Region

_Result = TypeVar("_Result")


class Healthy(Exception):
    """The eager run does not show the failure. The attributes say how it differed."""

    def __init__(self, newer_parameters: bool = False, guessed_gradient: bool = False) -> None:
        super().__init__()
        self.newer_parameters, self.guessed_gradient = newer_parameters, guessed_gradient


class GaveUp(NamedTuple):
    """An attempt came to nothing: the finding with no culprit, and with the reason for that."""

    finding: Finding


class EagerPass(NamedTuple):
    """A backward pass through the eager run's graph."""

    run: Pass
    error: Exception | None
    #: Whether ones stood in for a gradient that was not kept.
    guessed_gradient: bool = False


def attempt(found: Finding, region: Region, work: Callable[[Rerun], _Result]) -> _Result | GaveUp:
    doubt: doubts.InCompiledCode = doubts.EagerRunImpossible(*region.identity())
    with contained("running compiled code again"):
        try:
            again = Rerun(region)
            return work(again)
        except CannotRerunError as error:
            doubt = doubts.EagerRunImpossible(*region.identity(), error.obstacle, error.detail)
        except Healthy as healthy:
            draws_otherwise = region.by_inductor and not dynamo.draws_like_eager()
            doubt = doubts.EagerRunHealthy(
                *region.identity(),
                newer_parameters=healthy.newer_parameters,
                ones_for_gradient=healthy.guessed_gradient,
                other_random_numbers=again.is_random and draws_otherwise,
            )
    return GaveUp(unsolved(found, doubt))


def ran_eagerly(found: Finding) -> Finding:
    if found.culprit is None or RanEagerly() in found.remarks:
        return found
    return replace(found, remarks=(RanEagerly(), *found.remarks))


def unsolved(found: Finding, doubt: doubts.InCompiledCode) -> Finding:
    # An event at the region's call would pass for the cause.
    events = tuple(each for each in found.events if not is_region_call(each))
    return replace(found, events=events, culprit=None, doubt=doubt)


def is_region_call(event: Event | None) -> bool:
    """Whether an event's place is merely the call of a compiled function."""
    stack = event.site.stack if event and event.site else ()
    return bool(stack) and dynamo.is_compiled_call(stack[-1].code)


@contextmanager
def _unless_it_raises() -> Iterator[None]:
    try:
        yield
    except (CannotRerunError, Healthy):
        raise
    except Exception as error:
        raise CannotRerunError(Obstacle.RAISED, type(error).__name__) from None


def run_forward(again: Rerun) -> list[Tensor]:
    with _unless_it_raises():
        return again.call()


def healthy(region: Region, guessed_gradient: bool = False) -> Healthy:
    return Healthy(region.passes < frames.store.passes, guessed_gradient)


def run_backward(region: Region, outputs: list[Tensor]) -> EagerPass:
    """Differentiate the eager outputs, with the gradients that the compiled ones were given."""
    roots, seeds, guessed = [], [], False
    with quiet():
        for number, held in region.seeds.items():
            if number < len(outputs) and (root := outputs[number]).requires_grad:
                seed = held.tensor() if type(held) is HeldTensor else None
                if seed is None or seed.shape != root.shape:
                    seed, guessed = torch.ones_like(root), True
                roots.append(root)
                seeds.append(seed.nan_to_num(1.0, 1.0, -1.0).to(root.dtype))
    if not roots:
        raise CannotRerunError(Obstacle.GRADIENT_BYPASSED_RESULT)
    return EagerPass(*eager.differentiate(roots, seeds), guessed)


def at_backward(again: Rerun, look: Callable[[EagerPass], _Result]) -> _Result:
    """For a region that is still running, and whose own backward call failed."""
    results = []

    def stop(roots: Any, seeds: Any, inputs: Any) -> None:
        results.append(look(EagerPass(*eager.differentiate(roots, seeds, inputs))))

    with again.running(), _unless_it_raises():
        again.call_until(again.region.backwards, stop)
    return results[0]


def called_at_culprit(found: Finding) -> Region | None:
    site = found.culprit.site if found.culprit else None
    frame = site and blamed_frame(site.stack)
    place = frame and (frame.file, frame.line)
    calls = reversed(regions.latest_calls())
    return next((each for each in calls if each.call and each.call.origin() == place), None)
