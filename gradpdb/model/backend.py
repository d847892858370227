"""All that gradpdb needs of a framework."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType
from typing import Any, Protocol

from .findings.doubts import Line
from .findings.finding import Finding, Framework
from .findings.training import Unfaulted
from .findings.values import Arrival
from .graph import Graph, Node
from .history import History
from .value import ArrayType

#: Given a value, what the last snapshot kept in its place, and how deep in containers it lies:
#: what a snapshot is to keep.
Holder = Callable[[Any, Any, int], Any]


@dataclass(frozen=True, eq=False)
class Membership:
    """This process as one rank of a job. A backend gives the same object while the job lasts."""

    rank: int
    size: int
    #: Opens a key-value store that all ranks share, with the methods of `torch.distributed.Store`.
    connect: Callable[[], Any]
    #: Whether that store is the launcher's, and so outlives every rank.
    launched: bool


class ValueHistory(Protocol):
    """How the bad elements of one array came about. Blame waits until a finding is asked for."""

    @property
    def is_deliberate(self) -> bool:
        """Whether the program wrote them on purpose, as a mask or as padding."""

    @property
    def is_made(self) -> bool:
        """Whether an op made them, so that they are neither deliberate nor bad data."""

    def line(self) -> Line:
        """Where they were born."""

    def finding(self, arrival: Arrival) -> Finding:
        """Their story, ending in that arrival."""


class TrainingRun(Protocol):
    """What a backend knows of training from step to step."""

    def history(self) -> History:
        """The loss and the norms so far."""

    def why_no_gradient(self, value: object) -> Finding | None:
        """None unless this is a trainable parameter that got no gradient."""

    def check_backward(self, graph: Graph, node: Node) -> Finding | Unfaulted:
        """Hold a custom backward to its forward. It may raise `CannotRerunError`."""

    def unfinished(self) -> Finding | None:
        """The run is over: a failure that was waiting for more steps, and is proven already."""


class Backend(Protocol):
    """One framework's recorder.

    It reports a `Finding` to `runtime.session`: with `arrived` for a non-finite value, and with
    `attach` for the framework's own exception.
    """

    @property
    def FRAMEWORK(self) -> Framework:
        """How sentences and hints speak of it."""

    @property
    def DIRECTORIES(self) -> Sequence[str]:
        """Where the framework's code is. Its frames are hidden and never blamed."""

    @property
    def MODULE_CALLS(self) -> Sequence[CodeType]:
        """Code of the framework's in whose frames `self` is the network module being called."""

    @property
    def ARRAYS(self) -> Mapping[type, ArrayType]:
        """How to read instances of these classes."""

    @property
    def HOLDERS(self) -> Mapping[type, Holder | None]:
        """How a snapshot keeps instances of these classes. None keeps one as it is."""

    def install(self, undo: ExitStack) -> None:
        """Start recording, and put the undoing of each change on `undo`."""

    def configure(self) -> None:
        """A scope has been opened or closed, so `session.options()` may have changed."""

    def enter_thread(self) -> None:
        """This thread has opened a scope."""

    def leave_thread(self) -> None:
        """This thread has closed its last scope, while another thread still has one."""

    def explain(self, error: BaseException) -> Finding | None:
        """Diagnose an exception that did not pass through a backward call, if it is ours."""

    def history_of(self, value: object) -> ValueHistory | None:
        """For an array of this framework that holds NaN or inf, even if no birth was seen."""

    def running(self) -> tuple[Graph, Node] | None:
        """The node whose backward is running in this thread."""

    def locate(self, value: object, near: Sequence[object]) -> tuple[Graph, Node] | None:
        """The node that made this array, or that this object is.

        A node does not know its users. They are looked for behind the graphs and arrays among
        `near`; if one of those graphs has the node, that is the graph that is given.
        """

    def membership(self) -> Membership | None:
        """The job of several processes that this one is part of."""

    def training(self) -> TrainingRun | None:
        """None for a framework whose training loops gradpdb does not follow."""


class BackendPackage(Protocol):
    """A package under `gradpdb.backends`, named as the framework is imported.

    Importing it must not import the framework. Its module `backend` is the `Backend`; importing
    that raises `UnsupportedError` for a version of the framework that cannot be recorded.
    """

    #: A submodule that tells the framework from another package of the same name.
    MARKER_MODULE: str
