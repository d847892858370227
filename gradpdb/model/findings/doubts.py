"""The reasons for which a finding blames no line."""

from dataclasses import dataclass
from enum import Enum, auto

from .finding import Doubt

#: A file and a line; None if it was not recorded.
Line = tuple[str, int] | None


class Gap(Enum):
    """What the recorded evidence lacks."""

    NO_OP_MADE_IT = auto()
    NOT_KEPT = auto()
    BEGAN_BEFORE_RECORDING = auto()
    WRITE_NOT_SEEN = auto()
    FREEING_NOT_SEEN = auto()
    CUT_NOT_SEEN = auto()
    NOT_RECORDING = auto()


@dataclass(frozen=True)
class MissingEvidence(Doubt):
    """Recording was on, but did not see or keep what would decide."""

    gap: Gap


@dataclass(frozen=True)
class SeveralDeparted(Doubt):
    """A plain number stopped the program, and bad values of all these lines had become numbers."""

    lines: tuple[Line, ...]


@dataclass(frozen=True)
class LeafHasHooks(Doubt):
    """The graph computed a finite gradient, and hooks on the leaf then had their turn."""

    first_hook: Line


@dataclass(frozen=True)
class BornOnAnotherRank(Doubt):
    """`Finding.born_on` says which."""

    in_earlier_call: bool = False


class Obstacle(Enum):
    """What keeps code from being run again."""

    UNKNOWN = auto()
    RAISED = auto()
    # torch
    SPECIAL_ARGUMENT = auto()
    ARGUMENT_OVERWRITTEN = auto()
    ARGUMENT_OVER_BUDGET = auto()
    ARGUMENT_NOT_KEPT = auto()
    CALL_NOT_KEPT = auto()
    COMMUNICATES = auto()
    SHARDED = auto()
    REENTRANT_CHECKPOINT = auto()
    OTHER_PATH = auto()
    GRADIENT_BYPASSED_RESULT = auto()
    READS_WHAT_IT_OVERWROTE = auto()
    NO_VISIBLE_OP = auto()
    DID_NOT_STEP = auto()
    # JAX
    DONATED = auto()
    DONATION_KEPT = auto()
    PRIVATE_NAME = auto()
    USES_REFS = auto()
    USES_IO_CALLBACK = auto()
    COLLECTIVE_OUTSIDE_MAP = auto()
    OUTER_AXIS = auto()
    SHARDS_DIVERGE = auto()
    UNREDUCED = auto()
    TOO_MANY_OPS = auto()
    TOO_MANY_GIGABYTES = auto()
    NO_TEMPORARY_FILE = auto()
    ITERATION_DIFFERS = auto()


class CannotRerunError(Exception):
    """Code cannot be run again. `detail` is the name or the number that the obstacle is about."""

    def __init__(self, obstacle: Obstacle, detail: str = "") -> None:
        super().__init__(obstacle, detail)
        self.obstacle, self.detail = obstacle, detail


# ---- Compiled torch code


@dataclass(frozen=True)
class InCompiledCode(Doubt):
    """The trail ends in a compiled function, and an eager run of it did not continue it."""

    function: str
    called_at: Line


@dataclass(frozen=True)
class EagerRunImpossible(InCompiledCode):
    """The function could not be run again."""

    obstacle: Obstacle = Obstacle.UNKNOWN
    detail: str = ""


@dataclass(frozen=True)
class EagerRunHealthy(InCompiledCode):
    """The eager run does not show the failure. The fields say how it differed from the first."""

    newer_parameters: bool = False
    ones_for_gradient: bool = False
    other_random_numbers: bool = False


@dataclass(frozen=True)
class HigherDerivativeOfCompiled(InCompiledCode):
    """Only the function and its first derivative are ever run again."""


@dataclass(frozen=True)
class CompiledGraphFreed(InCompiledCode):
    """A graph that an earlier call freed cannot be made again."""


@dataclass(frozen=True)
class CompiledMayHaveWritten(InCompiledCode):
    """No op was seen to write the value, and the function can reach the tensor that holds it."""


# ---- JAX, which finds the line by running the call again op by op


@dataclass(frozen=True)
class CannotInterpret(Doubt):
    """The call could not be run again."""

    function: str
    obstacle: Obstacle
    detail: str = ""


@dataclass(frozen=True)
class OnlyWhenOptimised(Doubt):
    """The compiled call fails each time, and the same ops run one by one do not."""


@dataclass(frozen=True)
class Impure(Doubt):
    """The same call gave another result the second time."""


# ---- Watch mode, which finds the line by running the step again


@dataclass(frozen=True)
class ReplayFailed(Doubt):
    """A fault in gradpdb ended the replay."""


@dataclass(frozen=True)
class ReplayWouldConsume(Doubt):
    """The replay was stopped before it took from these sources in a way that was not kept."""

    iterators: tuple[str, ...]


@dataclass(frozen=True)
class ReplayNeedsOtherRanks(Doubt):
    """Only this rank failed, and the step has collectives in it."""


@dataclass(frozen=True)
class ReplayDiffered(Doubt):
    """The replay was healthy, or raised this other exception."""

    error_type: str | None = None
    message: str = ""


class Mismatch(Enum):
    """How a replay differed from the run that failed."""

    LOSS = auto()
    GRADIENTS = auto()
    INPUT = auto()
    STATE = auto()


@dataclass(frozen=True)
class ReplayWasAnotherStep(Doubt):
    """The replay failed too, but cannot be shown to be the same step."""

    what: Mismatch
    #: The variable, for an input or for state.
    name: str = ""


@dataclass(frozen=True)
class SpoiledOutsideStep(Doubt):
    """`--watch` saw finite gradients after backward, and cannot run the lines since then again."""


@dataclass(frozen=True)
class UnforeseenBackward(Doubt):
    """`--watch` had not learned which statements lead to this backward call."""
