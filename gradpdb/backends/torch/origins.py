"""Go past "data that came in bad", where this process or its workers made that data."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from ... import frames
from ...explain import rules
from ...model import Finding, summarize
from ...model.findings import values as v
from ...model.findings.remarks import SampleDiffered
from ...runtime import session
from ...runtime.escapes import numpy_births
from ...runtime.faults import contained
from .backward.graph import TorchGraph
from .blame import Verdict
from .blame.nonfinite import of_history
from .forward.loaders import rows_of
from .provenance import taint
from .record.links import Link
from .record.recording import recording
from .replay.isolation import isolated
from .replay.reach import Reach
from .tensors import quiet


def trace(verdict: Verdict) -> Verdict:
    """Do not call it under `quiet`: it may run the dataset's code, which must be recorded."""
    told = verdict.told
    if told is None or verdict.blamed is None or told.birth.what not in (v.Entered, v.Found):
        return verdict
    with contained("following data to its origin"):
        from_worker = (k for k in told.chain() if k.anchor.batch and k.anchor.batch.fetch_again)
        if (fetched := next(from_worker, None)) is not None:
            return verdict._replace(finding=_in_dataset(verdict.finding, fetched))
        return verdict._replace(finding=_in_numpy(verdict.finding, told.birth))
    return verdict


def _in_numpy(found: Finding, birth: Link) -> Finding:
    entered = found.events[0]
    kept = [summarize(frames.thawed(each)) for each in birth.kept.by_name.values()]
    if not kept or kept[-1] is None or entered.site is None or not isinstance(entered, v.BadValue):
        return found
    origin = numpy_births.history_of(kept[-1].data, entered.site.stack)
    if origin is None:
        return found
    made = origin.event(entered.value)
    return replace(found, events=(made, *found.events), culprit=made, facts=frozenset(), node=None)


def _in_dataset(found: Finding, fetched: Link) -> Finding:
    """A worker is not recorded: fetch its batch again here, and check that it is the same."""
    batch = fetched.anchor.batch
    assert batch is not None and batch.fetch_again is not None
    if session.pauses:
        return found
    with isolated(Reach.thorough(batch.dataset)), frames.store.beneath(fetched.snapshot):
        warnings.simplefilter("always", RuntimeWarning)  # numpy's, which are not shown in here
        try:
            again = batch.fetch_again()
        except Exception:  # it may need what only a worker has
            again = None
        recording.checks.flush()
    with quiet():
        links = _links_if_same(again, fetched) if isinstance(again, Tensor) else []
        if not links:
            return replace(found, remarks=(SampleDiffered(), *found.remarks))
        assert isinstance(found.symptom, v.Arrival)
        inner = of_history(TorchGraph([]), links, found.symptom)
    before = trace(inner).finding
    start = next(n for n, each in enumerate(found.events) if isinstance(each, v.Fetched))
    events = (*before.events, *found.events[start:])
    culprit = rules.culprit(events, loss_is_finite=found.kind == "backward-nonfinite")
    return replace(found, events=events, culprit=culprit, facts=before.facts, node=None)


def _links_if_same(again: Tensor, fetched: Link) -> list[Link]:
    batch, first = fetched.anchor.batch, frames.thawed(fetched.kept.by_name["rows"])
    assert batch is not None
    if not isinstance(first, Tensor) or again.dtype != first.dtype:
        return []
    if batch.axis is not None and (
        again.ndim != first.ndim or again.shape[batch.axis] <= max(batch.rows)
    ):
        return []
    rows = rows_of(again, batch)
    is_same = rows.shape == first.shape and torch.allclose(rows, first, equal_nan=True)
    return taint.links_of(again) if is_same else []
