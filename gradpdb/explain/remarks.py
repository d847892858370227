"""The sentences that follow the trail and the hint."""

from collections.abc import Iterator

from ..model import short_path
from ..model.findings import remarks as r
from ..model.findings.finding import Finding, Remark
from ..model.settings import option
from . import training
from .words import line, listed

_WAYS_ON = {
    "keep-going": "If the program deals with such values itself, use {} or gradpdb.ignore().",
    "skip": 'To go on past bad batches, use on_failure="skip".',
}


def remarks(finding: Finding) -> Iterator[str]:
    if finding.born_on is not None:
        yield f"The cause is in the diagnosis of rank {finding.born_on}."
    yield from map(_sentence, finding.remarks)
    if finding.way_on is not None:
        yield _WAYS_ON[finding.way_on].format(option("--keep-going"))


def _sentence(remark: Remark) -> str:
    match remark:
        case r.RanEagerly():
            return (
                "The compiled code was run again eagerly to find this; the values are from that "
                "run."
            )
        case r.ScaleExhausted():
            return "GradScaler's scale is down to 1, so this is no overflow of its making."
        case r.AlsoCut(places):
            return f"The graph is also cut at {', '.join(map(line, places))}."
        case r.NoRankSawBirth():
            return "No other rank saw this value being born either."
        case r.VariablesMissing(only_traced):
            missing = "No traced arrays" if only_traced else "No variables"
            return f"{missing} are shown: tracing the function again did not repeat this."
        case r.NumpyWarned(place, message):
            return f"It may come from {line(place)}, where numpy said: {message}."
        case r.ChangedWithoutCopy(names):
            return f"The step changed {', '.join(names)}, of which no copy was kept."
        case r.RecordsNextSteps(count):
            return f"If the program goes on, the next {count} steps are recorded in full."
        case r.AlsoBadBefore(names):
            return f"Not finite before this step either: {listed(names)}."
        case r.MayDependOnHiddenState():
            return (
                "It may depend on state that a replay cannot put back, on gradients of earlier "
                "calls, or on a kernel that is not deterministic. gradpdb.record() needs no replay."
            )
        case r.ReplayedLines(file, lines):
            which = f"lines {lines[0]} to {lines[-1]} of {short_path(file)}"
            return f"--watch ran {which} again, and saw nothing before them."
        case r.SampleDiffered():
            return (
                "Fetching those samples again gave other values, so the dataset's own line is not "
                "known. With num_workers=0, its code is recorded as it runs."
            )
        case r.GaveUpOn(module):
            return f"{module} handles bad values itself. This is the last one before it gave up."
        case r.SkippingCannotMend():
            return "Skipping batches cannot mend the weights, so this is raised."
        case r.UpdateStays(optimizer):
            return f"The update that {optimizer} made earlier in the step stays."
        case r.StepSaved(path, None):
            return f"The step is saved: try a fix with .retry({path!r})."
        case r.StepSaved(path, error):
            return f"Cannot save the step to {path}: {error}."
    if words := training.remark(remark):
        return words
    raise TypeError(f"no sentence for {type(remark).__name__}")
