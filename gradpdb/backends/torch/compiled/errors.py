"""Find the line behind an exception that compiled code raised or led to."""

from collections.abc import Callable
from functools import partial
from types import TracebackType

import torch

from .... import frames
from ....model import Finding
from ....model.findings.doubts import CannotRerunError, CompiledGraphFreed
from ..backward.passes import Pass
from ..blame import blame
from ..compat import autodiff, dynamo
from ..detect import errors
from ..detect.symptoms import Unjoined
from ..record.recording import recording
from ..tensors import quiet
from . import eager, regions
from .attempts import (
    EagerPass,
    GaveUp,
    Healthy,
    at_backward,
    attempt,
    called_at_culprit,
    is_region_call,
    ran_eagerly,
    run_backward,
    run_forward,
    unsolved,
)
from .eager import Rerun
from .regions import Region


def trace_error(run: Pass, found: Finding) -> Finding:
    """For an exception in a backward call."""
    if not regions.any_seen():
        return found
    at_region = is_region_call(found.culprit)
    inside = regions.current()
    region: Region | None = None
    work: Callable[[Rerun], Finding] | None = None
    if inside is not None and (at_region or found.culprit is None):
        if found.kind == "freed-graph":
            return unsolved(found, CompiledGraphFreed(*inside.identity()))
        region, work = inside, partial(at_backward, look=_explained)
    elif not at_region or type(run.failed) is autodiff.AccumulateGrad:
        return found
    elif found.kind == "backward-error":
        region, work = regions.of_node(run.failed), partial(_error_in_part, run=run)
    elif found.kind == "disconnected":
        region, work = called_at_culprit(found), partial(_cut_in, run=run)
        if region and region.surroundings and not region.surroundings.modes.grad:
            return found  # the call itself is the cut
    if region is None or work is None:
        return found
    outcome = attempt(found, region, work)
    return outcome.finding if isinstance(outcome, GaveUp) else ran_eagerly(outcome)


def _explained(inner: EagerPass) -> Finding:
    with quiet():
        symptom = None if inner.error is None else errors.symptom_of(inner.run, inner.error)
        if symptom is None:
            raise Healthy(guessed_gradient=inner.guessed_gradient)
        return blame(symptom).finding


def _error_in_part(again: Rerun, run: Pass) -> Finding:
    with again.running():
        inner = run_backward(again.region, run_forward(again))
        inner.run.call = run.call
        return _explained(inner)


def _cut_in(again: Rerun, run: Pass) -> Finding:
    with again.running():
        recording.history.tape.clear()
        loose = [each for each in run_forward(again) if not each.requires_grad]
        loose.sort(key=lambda each: not each.is_floating_point())
        inputs = [each for each in run.inputs if isinstance(each, torch.Tensor)]
        with quiet():
            found = blame(
                Unjoined(eager.graph_of([], run.call), "output", loose[:1], inputs)
            ).finding
    if found.culprit is None:
        raise Healthy
    return found


def add_eager_frames(error: BaseException) -> None:
    """An exception from a compiled forward pass shows no line: give it the eager one's."""
    region = next((r for r in regions.latest_calls() if r.raised == id(error)), None)
    if region is None or not isinstance(error, Exception):
        return
    region.raised = 0
    entries = frames.entries_of(error.__traceback__)
    calls = [n for n, e in enumerate(entries) if dynamo.is_compiled_call(e.tb_frame.f_code)]
    if not calls or isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return
    files = [entry.tb_frame.f_code.co_filename for entry in entries[calls[0] :]]
    if not dynamo.is_from_compiler(error, files):
        return
    try:
        again = Rerun(region)
        with again.running():
            again.call()
    except CannotRerunError:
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
