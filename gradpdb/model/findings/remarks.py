"""What a finding says beyond the cause."""

from dataclasses import dataclass

from .doubts import Line
from .finding import Remark


@dataclass(frozen=True)
class RanEagerly(Remark):
    """The culprit was found by running compiled code again."""


@dataclass(frozen=True)
class ScaleExhausted(Remark):
    """A `GradScaler` is in use, but has no scale left to give up."""


@dataclass(frozen=True)
class AlsoCut(Remark):
    """Other cuts that are as likely as the culprit."""

    places: tuple[Line, ...]


@dataclass(frozen=True)
class NoRankSawBirth(Remark):
    """The other ranks were asked, and know no more."""


@dataclass(frozen=True)
class VariablesMissing(Remark):
    """Tracing a JAX function again did not repeat the failure, so its frames lack values."""

    only_traced: bool


@dataclass(frozen=True)
class NumpyWarned(Remark):
    """A warning of numpy's that may, or may not, be about the same value."""

    place: Line
    message: str


@dataclass(frozen=True)
class ChangedWithoutCopy(Remark):
    """A replay began from other values of these than the step did."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class RecordsNextSteps(Remark):
    """A replay has given no line, so recording is on for this many steps."""

    count: int


@dataclass(frozen=True)
class AlsoBadBefore(Remark):
    """Weights that were bad before the step, though the trail does not lead to them."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class MayDependOnHiddenState(Remark):
    """Why a replay may not show a failure again."""


@dataclass(frozen=True)
class ReplayedLines(Remark):
    """The statements that `--watch` ran again."""

    file: str
    lines: range


@dataclass(frozen=True)
class SkippingCannotMend(Remark):
    """The failure is raised although bad batches were to be skipped."""


@dataclass(frozen=True)
class UpdateStays(Remark):
    """A skip did not undo what this class of optimizer had already done in the step."""

    optimizer: str


@dataclass(frozen=True)
class StepSaved(Remark):
    """The failed step was written to a file, or else `error` is what the system said."""

    path: str
    error: str | None = None


@dataclass(frozen=True)
class SampleDiffered(Remark):
    """A worker's batch was fetched again to find the line, and was not the same."""


@dataclass(frozen=True)
class GaveUpOn(Remark):
    """Code of this module handles bad values itself, and the finding is about the last one."""

    module: str
