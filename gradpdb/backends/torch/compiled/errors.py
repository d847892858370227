"""Find the line behind an exception that compiled code raised or led to."""

import threading
from functools import partial
from types import TracebackType
from typing import cast

import torch

from .... import frames
from ....model import Failure
from .. import blame, history, private, regions, tokens
from ..blame import cut
from ..passes import Pass
from ..regions import Region
from ..replay.calls import Unrepeatable
from ..tensors import quiet
from . import eager
from .attempts import (
    Healthy,
    at_backward,
    attempt,
    called_at_culprit,
    is_region_call,
    remarked,
    run_backward,
    run_forward,
    unsolved,
)
from .eager import Rerun


def trace_error(run: Pass, found: Failure) -> Failure:
    """For an exception in a backward call."""
    if not regions.latest and not tokens.regions:
        return found
    kind, token = found.diagnosis.kind, tokens.token_of(run.failed)
    inside = tokens.regions.get(threading.get_ident())
    region: Region | None = None
    work = None
    if inside is not None and (is_region_call(found) or found.culprit is None):
        if kind == "freed-graph":
            return unsolved(found, inside, "the freed graph cannot be made again")
        region, work = inside, partial(at_backward, look=_explained)
    elif not is_region_call(found) or type(run.failed) is private.AccumulateGrad:
        return found
    elif kind == "backward-error" and token is not None:
        region, work = token.region, partial(_error_in_part, run=run)
    elif kind == "disconnected":
        region, work = called_at_culprit(found), partial(_cut_in, run=run)
        if region and region.surroundings and not region.surroundings.grad:
            return found  # the call itself is the cut
    return cast(Failure, attempt(found, region, work)) if region and work else found


def _explained(inner: Pass, error: Exception | None, caveat: str = "") -> Failure | None:
    with quiet():
        found = error and blame.raised(inner, error)
    if not found:
        raise Healthy(caveat)
    return remarked(found)


def _error_in_part(again: Rerun, run: Pass) -> Failure | None:
    with again.running():
        inner, error, caveat = run_backward(again.region, run_forward(again))
        inner.call = run.call
        return _explained(inner, error, caveat)


def _cut_in(again: Rerun, run: Pass) -> Failure | None:
    with again.running():
        history.tape.clear()
        loose = [each for each in run_forward(again) if not each.requires_grad]
        inner = eager.graph_of(sorted(loose, key=lambda each: not each.is_floating_point()))
        inner.call, inner.inputs = run.call, run.inputs
        with quiet():
            found = cut.unattached(inner, "")
    if found.culprit is None:
        raise Healthy("")
    return remarked(found)


def add_eager_frames(error: BaseException) -> None:
    """An exception from a compiled forward pass shows no line: give it the eager one's."""
    region = next((r for r in regions.latest.values() if r.raised == id(error)), None)
    if region is None or not isinstance(error, Exception):
        return
    region.raised = 0
    entries = frames.entries_of(error.__traceback__)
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
        own = [e for e in frames.entries_of(raised.__traceback__) if _is_program(e)]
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
