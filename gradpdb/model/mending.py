"""A training step that waits at the prompt, to be run again with a fix or to be dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from .failure import Failure
from .frame import Frame


class Fate(Enum):
    """What became of one change of the user's."""

    LOADED = auto()
    #: A value given at the prompt, which the step now uses.
    USED = auto()
    # The rest could not be applied.
    CONSTRUCTOR = auto()
    RUNNING = auto()
    ALREADY_RUN = auto()
    NEW_FREE_VARIABLE = auto()
    DECORATORS = auto()
    SCRIPTED = auto()
    NOT_FOUND = auto()
    RAISED = auto()
    COMPUTED = auto()
    COPY = auto()


class Edit(NamedTuple):
    """One changed function, statement or variable."""

    fate: Fate
    name: str
    file: str = ""
    line: int = 0
    #: The variable that a closure lacks, or the exception.
    detail: str = ""


class Refusal(Enum):
    """Why a step cannot be mended."""

    RANKS = auto()
    BAD_WEIGHTS = auto()
    UPDATE_STAYS = auto()
    STEP_NOT_FOUND = auto()
    LOOP_HAS_NEW_EXIT = auto()


class CannotMendError(Exception):
    """Nothing has been run. `line` is that of the edit, if one is the reason."""

    def __init__(self, refusal: Refusal, line: int = 0) -> None:
        super().__init__(refusal, line)
        self.refusal, self.line = refusal, line


@dataclass
class Retried:
    """How a step went when it was run again. With no failure and no error, it was healthy."""

    failure: Failure | None = None
    #: An exception that has no diagnosis.
    error: BaseException | None = None
    #: False if the failure did not come back in a replay either, so that health proves little.
    was_repeatable: bool = True


#: A frame that the prompt has shown, and its variables as they are there now.
Shown = tuple[Frame, Mapping[str, Any]]


class StoppedStep(Protocol):
    """It stays undone until a retry is healthy. Each method may raise `CannotMendError`."""

    number: int
    #: Whether a retry was healthy, or the batch has been dropped.
    is_mended: bool
    #: Set by the prompt: the program is to go on.
    resumes: bool

    def load_changes(self, shown: Sequence[Shown]) -> list[Edit]:
        """Take up edited files, and assignments at the prompt. SyntaxError leaves all as it was."""

    def retry(self) -> Retried: ...

    def skip(self) -> None: ...
