"""Follow a non-finite value into the region that it came out of."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from .... import frames
from ....model import Failure
from .. import arrivals, checks, history, regions, taint, tokens
from ..passes import Pass
from ..regions import Region
from ..replay.calls import Unrepeatable, objects_in
from ..replay.reach import Reach
from ..taint import Link
from ..tensors import NAN, NEGATIVE, floats, kinds_of, quiet
from . import eager
from .attempts import (
    at_backward,
    attempt,
    called_at_culprit,
    healthy,
    is_region_call,
    remarked,
    run_backward,
    run_forward,
    unsolved,
)
from .eager import Rerun, StopRerun

Verdict = Callable[[Pass], Failure | None]


def trace(run: Pass, found: Failure, verdict: Verdict) -> Failure | None:
    """For a non-finite arrival. None if the eager run shows it to be no failure after all."""
    if not regions.latest and not tokens.regions:
        return found
    if _is_overflow(run):
        return None
    inside = tokens.regions.get(threading.get_ident())
    untold = run.told is None and found.diagnosis.kind != "filter"
    if inside is not None and (untold or _region_of(run.blamed) is inside):
        return attempt(found, inside, lambda again: _whole(again, run, verdict))
    if (link := run.blamed) is None:
        return found
    if link.what == "found":
        return _trace_found(run, found, link, verdict)
    if _region_of(link) is None:
        higher = link.token is not None and is_region_call(found)
        if higher and (region := called_at_culprit(found)) is not None:
            return unsolved(found, region, "a higher derivative of it is not run again")
        return found
    while (region := _region_of(link)) is not None:
        if (given_up := attempt(found, region, _Splice(run, link))) is not None:
            return None if _may_be_masked(run) else given_up
        link = link.chain()[0]  # it may have been handed the value by an earlier region
    with quiet():
        run.bad_roots = [root for root in run.bad_roots if not arrivals.is_masked(run, root)]
    return _judged(run, verdict)


def _judged(run: Pass, verdict: Verdict) -> Failure | None:
    with quiet():
        found = verdict(run)
    return remarked(found and trace(run, found, verdict))


def _region_of(link: Link | None) -> Region | None:
    if link is None:
        return None
    return link.region or getattr(link.token, "region", None)


def _may_be_masked(run: Pass) -> bool:
    """Logits with -inf in them and finite gradients are no failure, unless shown to be one."""
    masks = [root.kinds == NEGATIVE and root.tensor.numel() > 1 for root in run.bad_roots]
    with quiet():
        return bool(masks) and all(masks) and not arrivals.all_gradients(run)


def _is_overflow(run: Pass) -> bool:
    """`GradScaler.scale` leaves no mark on a loss when it is compiled."""
    made = (tokens.token_of(edge[0]) for edge in map(run.edge_of, run.roots) if edge)
    for region in {token.region for token in made if token and token.region}:
        if run.scale is None:
            reach = Reach.thorough(region.function(), *objects_in(region.arguments))
            scalers = reach.of(torch.amp.GradScaler)
            if any(each.is_enabled() and each.get_scale() > 1 for each in scalers):
                return True
    return False


class _Splice:
    """Replaces a link that was born in a region by the history that the eager run gives it."""

    def __init__(self, run: Pass, link: Link) -> None:
        self._run, self._link = run, link

    def __call__(self, again: Rerun) -> None:
        link = self._link
        with again.running():
            before = link.order, next(reversed(history.spoiled), None)
            outputs = run_forward(again)
            checks.flush()
            if link.token is None:
                inner = eager.graph_of([each for each in outputs if each.requires_grad])
                better = self._in_values(again.region, outputs, before[1])
            else:
                inner, error, caveat = run_backward(again.region, outputs)
                if error is not None:
                    raise Unrepeatable(f"this time it raised {type(error).__name__}")
                better = self._in_gradients(again.region, inner, caveat)
        if link in better.chain():
            raise Unrepeatable("it reads a value that it has itself overwritten since")
        vars(link).update(vars(better), order=before[0])
        self._run.nested.append(inner)
        self._run.evidence += [k.snapshot.lasting(large=True) for k in link.chain() if k.snapshot]

    def _in_values(
        self, region: Region, outputs: list[Tensor], last: history.Spoiled | None
    ) -> Link:
        link, links = self._link, []
        if link.output is None:  # it left by another way, as an attribute say
            spoiled = list(history.spoiled)
            start = next((n + 1 for n, each in enumerate(spoiled) if each is last), 0)
            links = [each for entry in spoiled[start:] for each in entry.links]
            births = {each.chain()[0]: each for each in links}
            links = list(births.values())
        elif link.output < len(outputs):
            with quiet():
                if (tensor := floats(outputs[link.output])) is not None and kinds_of(tensor):
                    links = [part.link for part in taint.parts_of(tensor)]
                    if not links:
                        raise Unrepeatable("no op that gradpdb can see made the value")
        if not links:
            raise healthy(region)
        alike = [each for each in links if each.kinds & NAN == link.kinds & NAN]
        return taint.either(alike or links)

    def _in_gradients(self, region: Region, inner: Pass, caveat: str) -> Link:
        found = arrivals.all_gradients(inner)
        spoiled = {id(each.target) for each in arrivals.all_gradients(self._run)}
        # What is bad on its way out of the region may yet be masked; a parameter's is not.
        sure = [p.link for each in found if id(each.target) in spoiled for p in each.parts]
        if sure:
            return min(sure, key=taint.urgency)
        links = {p.link.chain()[0]: p.link for each in found for p in each.parts}
        if not links:
            raise healthy(region, caveat)
        return taint.either(list(links.values()))


def _whole(again: Rerun, run: Pass, verdict: Verdict) -> Failure | None:
    def look(inner: Pass, error: Exception | None) -> Pass:
        if error is not None:
            raise error
        with quiet():
            arrivals.check_roots(inner)
        return inner

    inner = at_backward(again, look)
    if not inner.bad_roots and not inner.bad_gradients:
        raise healthy(again.region)
    inner.accumulates = run.accumulates
    with regions.outside():
        found = _judged(inner, verdict)
    run.told = inner.told
    return found


def _trace_found(run: Pass, found: Failure, link: Link, verdict: Verdict) -> Failure | None:
    """No op was seen to write this value. Compiled code may have, if it can reach the tensor."""
    storage = link.memory and link.memory()

    def is_it(tensor: Tensor) -> bool:
        with quiet():
            dense = floats(tensor)
            return dense is not None and dense.untyped_storage() is storage

    for region in reversed(list(regions.latest.values())):
        function = region.function()
        for optimizer in Reach.thorough(function, *objects_in(region.arguments)).of(
            torch.optim.Optimizer
        ):
            if any(is_it(p) for group in optimizer.param_groups for p in group["params"]):
                if getattr(function, "__self__", None) is optimizer:
                    _blame_update(link, region.call)
                elif given_up := attempt(found, region, _UpdateFinder(optimizer, link)):
                    return given_up  # type: ignore[no-any-return]
                with quiet():
                    return verdict(run)
    for region in regions.latest.values():
        tensors = Reach.thorough(region.function()).of(Tensor)
        if any(is_it(each) for each in tensors if type(each) is Tensor):
            return unsolved(found, region, "it may have written the value into a tensor it keeps")
    return found


class _UpdateFinder:
    """Finds the line at which a region steps an optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, link: Link) -> None:
        self._optimizer, self._link = optimizer, link

    def __call__(self, again: Rerun) -> None:
        def stop(*details: object) -> None:
            _blame_update(self._link, tokens.capture())
            raise StopRerun

        with again.running(), self._optimizer.register_step_pre_hook(stop):
            try:
                run_forward(again)
            except StopRerun:
                return
        raise Unrepeatable("this time it did not step the optimizer")


def _blame_update(link: Link, snapshot: frames.Snapshot | None) -> None:
    link.what, link.op, link.serials = "optimizer", "optimizer.step", range(0)
    link.snapshot = snapshot and snapshot.lasting()
