"""The trail of a failure leads into compiled code: run that code eagerly, and follow it there."""

import threading
from collections.abc import Callable
from dataclasses import replace
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from ... import frames
from ...faults import contained
from ...model import Failure, blamed_frame
from . import arrivals, blame, checks, eager, history, private, regions, taint, tokens
from .blame import cut
from .blame.common import where
from .eager import Reached, Rerun
from .holding import HeldTensor
from .passes import Pass
from .preserving import Reach
from .regions import Region, Unrepeatable
from .taint import Link
from .tensors import NAN, floats, kinds_of, quiet

Verdict = Callable[[Pass], Failure | None]

_RANDOM = (
    "This code draws random numbers, and inductor draws other ones than eager does. With "
    "torch._inductor.config.fallback_random = True, both draw the same."
)
_EAGER = "The compiled code was run again eagerly to find this; the values are from that run."


class _Healthy(Exception):
    """The eager run does not show the failure."""


def trace(run: Pass, found: Failure, verdict: Verdict) -> Failure | None:
    """For a non-finite arrival. None if the eager run shows it to be no failure after all."""
    if not regions.latest and not tokens.regions:
        return found
    if _is_overflow(run):
        return None
    inside = tokens.regions.get(threading.get_ident())
    untold = run.told is None and found.diagnosis.kind != "filter"
    if inside is not None and (untold or _region_of(run.blamed) is inside):
        return _attempt(found, inside, lambda again: _whole(again, run, verdict))
    if (link := run.blamed) is None:
        return found
    if link.what == "found":
        return _trace_found(run, found, link, verdict)
    if _region_of(link) is None:
        return found
    while (region := _region_of(link)) is not None:
        if (unsolved := _attempt(found, region, _Splice(run, link))) is not None:
            return unsolved
        link = link.chain()[0]  # it may have been handed the value by an earlier region
    with quiet():
        run.bad_roots = [root for root in run.bad_roots if not arrivals.is_masked(run, root)]
    return _judged(run, verdict)


def _judged(run: Pass, verdict: Verdict) -> Failure | None:
    with quiet():
        found = verdict(run)
    return _remark(found and trace(run, found, verdict))


def _remark(found: Failure | None) -> Failure | None:
    if found and found.culprit and _EAGER not in found.diagnosis.remarks:
        found.diagnosis = replace(found.diagnosis, remarks=[_EAGER, *found.diagnosis.remarks])
    return found


def _region_of(link: Link | None) -> Region | None:
    if link is None:
        return None
    return link.region or getattr(link.token, "region", None)


def _is_overflow(run: Pass) -> bool:
    """`GradScaler.scale` leaves no mark on a loss when it is compiled."""
    made = (tokens.token_of(edge[0]) for edge in map(run.edge_of, run.roots) if edge)
    for region in {token.region for token in made if token and token.region}:
        if run.scale is None:
            reach = Reach(region.function(), *regions.objects_given(region))
            scalers = reach.of(torch.amp.GradScaler)
            if any(each.is_enabled() and each.get_scale() > 1 for each in scalers):
                return True
    return False


def _attempt(found: Failure, region: Region, work: Callable[[Rerun], Any]) -> Any:
    """What `work` gives; or else the failure with no culprit, and with the reason for that."""
    hint, reason = None, "it could not be run again eagerly"
    with contained("running compiled code again"):
        try:
            again = Rerun(region)
            return work(again)
        except Unrepeatable as why:
            reason += f": {why}"
        except _Healthy as caveat:
            reason = f"run again eagerly{caveat}, that code is healthy"
            if again.is_random and region.by_inductor and not private.draws_like_eager():
                hint = _RANDOM
    return _unsolved(found, region, reason, hint)


def _unsolved(found: Failure, region: Region, reason: str, hint: str | None = None) -> Failure:
    old = found.diagnosis
    headline = old.summary.partition(" (backward call")[0]
    for ending in (", starting in", ", because", "; ", ": the graph was cut"):
        headline = headline.partition(ending)[0]
    place = f"compiled {region.name}, called at {where(region.call)}"
    summary = f"{headline}; the trail ends in {place}; {reason}"
    # A step at the region's call would pass for the cause.
    kept = [n for n in range(len(old.trail)) if not _is_region(found, n) or n == len(old.trail) - 1]
    trail = [old.trail[n] for n in kept]
    diagnosis = replace(old, summary=summary, culprit=None, hint=hint, trail=trail)
    sites = [found.sites[n] for n in kept]
    return replace(found, diagnosis=diagnosis, culprit=None, sites=sites)


def _is_region(found: Failure, step: int | None = None) -> bool:
    """Whether a step of the trail, or the culprit, is merely the call of a compiled function."""
    site = found.culprit if step is None else found.sites[step]
    return bool(site and site.stack and private.is_compiled_call(site.stack[-1].code))


def _forward(again: Rerun) -> list[Tensor]:
    try:
        return again.call()
    except Unrepeatable:
        raise
    except Exception as error:
        raise Unrepeatable(f"this time it raised {type(error).__name__}") from None


def _healthy(region: Region, caveat: str = "") -> _Healthy:
    if region.passes < frames.store.passes and not caveat:
        caveat = " with the parameters as they are now"
    return _Healthy(caveat)


class _Splice:
    """Replaces a link that was born in a region by the history that the eager run gives it."""

    def __init__(self, run: Pass, link: Link) -> None:
        self._run, self._link = run, link

    def __call__(self, again: Rerun) -> None:
        link = self._link
        with again.running():
            before = link.order, next(reversed(history.spoiled), None)
            outputs = _forward(again)
            checks.flush()
            if link.token is None:
                inner = eager.graph_of([each for each in outputs if each.requires_grad])
                better = self._in_values(again.region, outputs, before[1])
            else:
                inner, error, caveat = _backward(again.region, outputs)
                if error is not None:
                    raise Unrepeatable(f"this time it raised {type(error).__name__}")
                better = self._in_gradients(again.region, inner, caveat)
        if link in better.chain():
            raise Unrepeatable("it reads a value that it has itself overwritten since")
        vars(link).update(vars(better), order=before[0])
        self._run.nested.append(inner)
        self._run.evidence += [k.snapshot.lasting(large=True) for k in link.chain() if k.snapshot]

    def _in_values(self, region: Region, outputs: list[Tensor], last: Any) -> Link:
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
            raise _healthy(region)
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
            raise _healthy(region, caveat)
        return taint.either(list(links.values()))


def _backward(region: Region, outputs: list[Tensor]) -> tuple[Pass, Exception | None, str]:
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


def _up_to_backward(again: Rerun) -> tuple[Pass, Exception | None]:
    """For a region that is still running, and whose own backward call failed."""
    results = []

    def at_backward(roots: Any, seeds: Any, inputs: Any) -> None:
        inner, error = eager.differentiate(roots, seeds, inputs)
        with quiet():
            arrivals.check_roots(inner)
        checks.flush()
        results.append((inner, error))

    with again.running():
        try:
            again.call_until(again.region.backwards, at_backward)
        except Unrepeatable:
            raise
        except Exception as error:
            raise Unrepeatable(f"this time it raised {type(error).__name__}") from None
    return results[0]


def _whole(again: Rerun, run: Pass, verdict: Verdict) -> Failure | None:
    inner, error = _up_to_backward(again)
    if error is not None:
        raise Unrepeatable(f"this time it raised {type(error).__name__}")
    if not inner.bad_roots and not inner.bad_gradients:
        raise _healthy(again.region)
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
        for optimizer in Reach(function, *regions.objects_given(region)).of(torch.optim.Optimizer):
            if any(is_it(p) for group in optimizer.param_groups for p in group["params"]):
                if getattr(function, "__self__", None) is optimizer:
                    _blame_update(link, region.call)
                elif unsolved := _attempt(found, region, _Update(optimizer, link)):
                    return unsolved  # type: ignore[no-any-return]
                with quiet():
                    return verdict(run)
    for region in regions.latest.values():
        tensors = Reach(region.function()).of(Tensor)
        if any(is_it(each) for each in tensors if type(each) is Tensor):
            return _unsolved(found, region, "it may have written the value into a tensor it keeps")
    return found


class _Update:
    """Finds the line at which a region steps an optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, link: Link) -> None:
        self._optimizer, self._link = optimizer, link

    def __call__(self, again: Rerun) -> None:
        def stop(*details: Any) -> None:
            _blame_update(self._link, tokens.capture())
            raise Reached

        with again.running(), self._optimizer.register_step_pre_hook(stop):
            try:
                _forward(again)
            except Reached:
                return
        raise Unrepeatable("this time it did not step the optimizer")


def _blame_update(link: Link, snapshot: frames.Snapshot | None) -> None:
    link.what, link.op, link.serials = "optimizer", "optimizer.step", range(0)
    link.snapshot = snapshot and snapshot.lasting()


def trace_error(run: Pass, found: Failure) -> Failure:
    """For an exception in a backward call."""
    if not regions.latest and not tokens.regions:
        return found
    kind, token = found.diagnosis.kind, tokens.token_of(run.failed)
    inside = tokens.regions.get(threading.get_ident())
    if inside is not None and (_is_region(found) or found.culprit is None):
        return _attempt(found, inside, _error_in_whole)  # type: ignore[no-any-return]
    if not _is_region(found) or type(run.failed) is private.AccumulateGrad:
        return found
    if kind == "backward-error" and token is not None and token.region is not None:
        if tokens.written_node(run.failed) is not run.failed:
            return _unsolved(found, token.region, "a higher derivative of it is not run again")
        return _attempt(found, token.region, lambda again: _error_in_part(again, run))  # type: ignore[no-any-return]
    if kind == "disconnected" and found.culprit is not None:
        frame = blamed_frame(found.culprit.stack)
        for region in reversed(regions.latest.values()):
            was = region.surroundings
            here = frame and region.call and region.call.origin() == (frame.file, frame.line)
            if here and (was is None or was.grad):
                return _attempt(found, region, lambda again: _cut_in(again, run))  # type: ignore[no-any-return]
    return found


def _explained(inner: Pass, error: Exception | None, healthy: _Healthy) -> Failure:
    with quiet():
        found = error and blame.raised(inner, error)
    if not found:
        raise healthy
    _remark(found)
    return found


def _error_in_whole(again: Rerun) -> Failure:
    return _explained(*_up_to_backward(again), _healthy(again.region))


def _error_in_part(again: Rerun, run: Pass) -> Failure:
    with again.running():
        inner, error, caveat = _backward(again.region, _forward(again))
    inner.call = run.call
    return _explained(inner, error, _healthy(again.region, caveat))


def _cut_in(again: Rerun, run: Pass) -> Failure | None:
    with again.running():
        history.tape.clear()
        loose = [each for each in _forward(again) if not each.requires_grad]
        inner = eager.graph_of(sorted(loose, key=lambda each: not each.is_floating_point()))
        inner.call, inner.inputs = run.call, run.inputs
        with quiet():
            found = cut.unattached(inner, "")
    if found.culprit is None:
        raise _Healthy("")
    return _remark(found)


def add_eager_frames(error: BaseException) -> None:
    """An exception from a compiled forward pass shows no line: give it the eager one's."""
    region = next((r for r in regions.latest.values() if r.raised == id(error)), None)
    if region is None or not isinstance(error, Exception):
        return
    region.raised = 0
    entries = _entries(error.__traceback__)
    calls = [n for n, e in enumerate(entries) if private.is_compiled_call(e.tb_frame.f_code)]
    if not calls or isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return
    files = [entry.tb_frame.f_code.co_filename for entry in entries[calls[0] :]]
    if not private.is_from_compiler(error, files):
        return
    try:
        again = Rerun(region)
        with again.running():
            again.call()
    except Unrepeatable:
        return
    except Exception as raised:
        own = [e for e in _entries(raised.__traceback__) if _is_program(e)]
        if own:
            for entry in own:
                copy = TracebackType(None, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
                entries[-1].tb_next = copy
                entries.append(copy)
            what = f"{type(raised).__name__}: {str(raised).partition(chr(10))[0]}"
            error.add_note(
                f"gradpdb ran compiled {region.name} again eagerly. The last frames above are "
                f"from that run, which raised {what}"
            )


def _is_program(entry: TracebackType) -> bool:
    return frames.owner_of(entry.tb_frame.f_code.co_filename) != "framework"


def _entries(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries
