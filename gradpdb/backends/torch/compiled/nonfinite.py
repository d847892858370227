"""Follow a non-finite value into the region that it came out of."""

from collections.abc import Callable

import torch
from torch import Tensor

from .... import frames
from ....model.findings import doubts
from ....model.findings import values as v
from ....model.findings.doubts import CannotRerunError, Obstacle
from ..backward.passes import Pass, Scale
from ..blame import Verdict, blame
from ..compat import training
from ..detect import arrivals
from ..provenance import taint
from ..record import node_stacks
from ..record.history import Spoiled
from ..record.links import Link, either, urgency
from ..record.recording import recording
from ..replay.calls import objects_in
from ..replay.reach import Reach
from ..tensors import NAN, NEGATIVE, floats, kinds_of, quiet
from . import eager, regions
from .attempts import (
    EagerPass,
    GaveUp,
    at_backward,
    attempt,
    called_at_culprit,
    healthy,
    is_region_call,
    ran_eagerly,
    run_backward,
    run_forward,
    unsolved,
)
from .eager import Rerun, StopRerun
from .regions import Region


def trace(run: Pass, verdict: Verdict) -> Verdict | None:
    """For a non-finite arrival. None if the eager run shows it to be no failure after all."""
    if not regions.any_seen():
        return verdict
    if run.scale is None and (scale := _compiled_scale(run)) is not None:
        run.scale = Scale(scale)
        return _judged(run)
    found, link = verdict.finding, verdict.blamed
    inside = regions.current()
    untold = verdict.told is None and found.kind != "filter"
    if inside is not None and (untold or _region_of(link) is inside):
        outcome = attempt(found, inside, lambda again: _whole(again, run))
        return _given_up(verdict, outcome) if isinstance(outcome, GaveUp) else outcome
    if link is None:
        return verdict
    if link.what is v.Found:
        return _trace_found(run, verdict, link)
    if _region_of(link) is None:
        higher = link.anchor.token is not None and is_region_call(found.culprit)
        if higher and (region := called_at_culprit(found)) is not None:
            doubt = doubts.HigherDerivativeOfCompiled(*region.identity())
            return verdict._replace(finding=unsolved(found, doubt))
        return verdict
    while (region := _region_of(link)) is not None:
        if (gave_up := attempt(found, region, _Splice(run, link))) is not None:
            return None if _may_be_masked(run) else _given_up(verdict, gave_up)
        link = link.birth  # it may have been handed the value by an earlier region
    with quiet():
        run.bad_roots = [root for root in run.bad_roots if not arrivals.is_masked(run, root)]
    return _ran_eagerly(_judged(run))


def trace_value(blamed: Callable[[], Verdict]) -> Verdict:
    """For a forward value that arrived outside any backward call. `blamed` may be called twice."""
    verdict = blamed()
    link = verdict.blamed
    if link is None or _region_of(link) is None:
        return verdict
    while (region := _region_of(link)) is not None:
        if (gave_up := attempt(verdict.finding, region, _Splice(None, link))) is not None:
            return _given_up(verdict, gave_up)
        link = link.birth
    verdict = blamed()
    return verdict._replace(finding=ran_eagerly(verdict.finding))


def _verdict_on(run: Pass) -> Verdict | None:
    with quiet():
        symptom = arrivals.symptom_of(run)
        return None if symptom is None else blame(symptom)


def _judged(run: Pass) -> Verdict | None:
    """Blame again, now that there is more evidence."""
    verdict = _verdict_on(run)
    return None if verdict is None else trace(run, verdict)


def _ran_eagerly(verdict: Verdict | None) -> Verdict | None:
    return None if verdict is None else verdict._replace(finding=ran_eagerly(verdict.finding))


def _given_up(verdict: Verdict, outcome: GaveUp) -> Verdict:
    return verdict._replace(finding=outcome.finding)


def _region_of(link: Link | None) -> Region | None:
    if link is None:
        return None
    token = link.anchor.token
    return regions.as_region(link.anchor.region or (None if token is None else token.region))


def _may_be_masked(run: Pass) -> bool:
    """Logits with -inf in them and finite gradients are no failure, unless shown to be one."""
    masks = [
        root.kinds == NEGATIVE and root.tensor is not None and root.tensor.numel() > 1
        for root in run.bad_roots
    ]
    with quiet():
        return bool(masks) and all(masks) and not arrivals.all_gradients(run)


def _compiled_scale(run: Pass) -> Tensor | None:
    """`GradScaler.scale` leaves no mark on a loss when it is compiled: look for the scaler."""
    made = {regions.of_node(edge[0]) for edge in map(run.edge_of, run.roots) if edge}
    for region in filter(None, made):
        reach = Reach.thorough(region.function(), *objects_in(region.arguments))
        for scaler in reach.of(torch.amp.GradScaler):
            if scaler.is_enabled():
                return training.scale_of(scaler)
    return None


class _Splice:
    """Replaces a link that was born in a region by the history that the eager run gives it."""

    def __init__(self, run: Pass | None, link: Link) -> None:
        self._run, self._link = run, link

    def __call__(self, again: Rerun) -> None:
        link = self._link
        with again.running():
            before = link.order, next(reversed(recording.history.spoiled), None)
            outputs = run_forward(again)
            recording.checks.flush()
            if link.anchor.token is None:
                if self._run is not None:
                    self._run.graph().nested.append(eager.graph_of(outputs))
                better = self._in_values(again.region, outputs, before[1])
            else:
                inner = run_backward(again.region, outputs)
                if inner.error is not None:
                    raise CannotRerunError(Obstacle.RAISED, type(inner.error).__name__)
                better = self._in_gradients(again.region, inner)
                if self._run is not None:
                    self._run.nested.append(inner.run)
        if link in better.chain():
            raise CannotRerunError(Obstacle.READS_WHAT_IT_OVERWROTE)
        vars(link).update(vars(better), order=before[0])
        if self._run is not None:
            self._run.evidence += [
                k.snapshot.lasting(large=True) for k in link.chain() if k.snapshot
            ]

    def _in_values(self, region: Region, outputs: list[Tensor], last: Spoiled | None) -> Link:
        link, links = self._link, []
        if link.anchor.output is None:  # it left by another way, as an attribute say
            spoiled = list(recording.history.spoiled)
            start = next((n + 1 for n, each in enumerate(spoiled) if each is last), 0)
            links = [each for entry in spoiled[start:] for each in entry.links]
            births = {each.birth: each for each in links}
            links = list(births.values())
        elif link.anchor.output < len(outputs):
            with quiet():
                if (tensor := floats(outputs[link.anchor.output])) is not None and kinds_of(tensor):
                    links = [part.link for part in taint.parts_of(tensor)]
                    if not links:
                        raise CannotRerunError(Obstacle.NO_VISIBLE_OP)
        if not links:
            raise healthy(region)
        alike = [each for each in links if each.kinds & NAN == link.kinds & NAN]
        return either(alike or links)

    def _in_gradients(self, region: Region, inner: EagerPass) -> Link:
        found = arrivals.all_gradients(inner.run)
        outer = [] if self._run is None else arrivals.all_gradients(self._run)
        spoiled = {id(each.owner) for each in outer}
        # What is bad on its way out of the region may yet be masked; a parameter's is not.
        sure = [p.link for each in found if id(each.owner) in spoiled for p in each.parts]
        if sure:
            return min(sure, key=urgency)
        links = {p.link.birth: p.link for each in found for p in each.parts}
        if not links:
            raise healthy(region, inner.guessed_gradient)
        return either(list(links.values()))


def _whole(again: Rerun, run: Pass) -> Verdict | None:
    def look(inner: EagerPass) -> Pass:
        if inner.error is not None:
            raise inner.error
        with quiet():
            arrivals.check_roots(inner.run)
        return inner.run

    inner = at_backward(again, look)
    if not inner.bad_roots and not inner.bad_gradients:
        raise healthy(again.region)
    inner.accumulates = run.accumulates
    with regions.outside():
        return _ran_eagerly(_judged(inner))


def _trace_found(run: Pass, verdict: Verdict, link: Link) -> Verdict | None:
    """No op was seen to write this value. Compiled code may have, if it can reach the tensor."""
    storage = link.anchor.memory and link.anchor.memory()

    def is_it(tensor: Tensor) -> bool:
        with quiet():
            dense = floats(tensor)
            return dense is not None and dense.untyped_storage() is storage

    for region in reversed(regions.latest_calls()):
        function = region.function()
        for optimizer in Reach.thorough(function, *objects_in(region.arguments)).of(
            torch.optim.Optimizer
        ):
            if any(is_it(p) for group in optimizer.param_groups for p in group["params"]):
                if getattr(function, "__self__", None) is optimizer:
                    _blame_update(link, region.call)
                elif gave_up := attempt(verdict.finding, region, _UpdateFinder(optimizer, link)):
                    return _given_up(verdict, gave_up)
                return _verdict_on(run)
    for region in regions.latest_calls():
        tensors = Reach.thorough(region.function()).of(Tensor)
        if any(is_it(each) for each in tensors if type(each) is Tensor):
            doubt = doubts.CompiledMayHaveWritten(*region.identity())
            return verdict._replace(finding=unsolved(verdict.finding, doubt))
    return verdict


class _UpdateFinder:
    """Finds the line at which a region steps an optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, link: Link) -> None:
        self._optimizer, self._link = optimizer, link

    def __call__(self, again: Rerun) -> None:
        def stop(*details: object) -> None:
            _blame_update(self._link, node_stacks.capture())
            raise StopRerun

        with again.running(), self._optimizer.register_step_pre_hook(stop):
            try:
                run_forward(again)
            except StopRerun:
                return
        raise CannotRerunError(Obstacle.DID_NOT_STEP)


def _blame_update(link: Link, snapshot: frames.Snapshot | None) -> None:
    link.what, link.op, link.anchor.serials = v.Updated, "optimizer.step", range(0)
    link.snapshot = snapshot and snapshot.lasting()
