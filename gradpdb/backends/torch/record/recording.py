"""The one object that owns the torch backend's state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple, Protocol, TypeVar, cast

from torch import Tensor

from ....frames import Snapshot
from .history import History
from .pending import PendingChecks
from .sizes import Sizes
from .storages import Storages
from .tokens import OpaqueCall, Token


class AnomalyMode(NamedTuple):
    """The two settings of `torch.autograd.set_detect_anomaly`."""

    enabled: bool
    checks_nan: bool


@dataclass(slots=True)
class NodeCounter:
    """What ops need to know of the nodes that are made around them."""

    #: How many have been made. It never starts again, since old tokens may outlive a recording.
    count: int = 0
    count_at_last_op: int = 0
    #: How many ops have been seen.
    ops: int = 0
    #: The number of the last node that `GradScaler.scale` made.
    scaled: int = -1
    #: The code and the instruction that made the newest.
    last_made_at: tuple[CodeType, int] | None = None
    #: By thread, while a composite op is watched as one: the snapshot that all its nodes share.
    shared_snapshots: dict[int, Snapshot | None] = field(default_factory=dict)


class RunningPass(Protocol):
    """A backward pass, as the nodes that are made or read during it see it."""

    thread: int
    call: Snapshot | None
    #: That of the nodes that it makes.
    order: int

    def has_node_of(self, token: Token) -> bool:
        """Whether that token is on a node of its graph."""

    def engine_reads(self, token: Token) -> None:
        """The engine reads the token of the node that raised, then those of its ancestors."""


class Feature(Protocol):
    """The state of a feature that is built on top of recording, such as ranks."""

    def clear(self) -> None:
        """Recording has stopped."""


_Feature = TypeVar("_Feature", bound=Feature)


class Recording:
    """There is one, as torch has one hook for new nodes. Its parts are never replaced, only
    cleared, so a module on a hot path may bind one to a name of its own.
    """

    def __init__(self) -> None:
        self.active = False
        self.nodes = NodeCounter()
        self.history = History()
        self.storages = Storages()
        self.checks = PendingChecks(self.storages)
        self.sizes = Sizes(self.checks)
        #: What the program has set, and is shown. The real mode is always on while recording.
        self.user_anomaly_mode = AnomalyMode(False, True)
        #: The backward passes in progress, in all threads, oldest first.
        self.passes: list[RunningPass] = []
        #: By thread, the call of a compiled function that it is in.
        self.regions: dict[int, OpaqueCall] = {}
        #: Told of a tensor whose elements an op has handed to Python, or cast to integers; of the
        #: way, as `Arrival.detail` names it; and of the op's result.
        self.on_departure: Callable[[Tensor, str, object], None] = lambda tensor, way, result: None
        #: The name of the class and the text of the last error that an op raised.
        self.op_error: tuple[str, str] | None = None
        self._features: dict[type, Feature] = {}

    def feature(self, cls: type[_Feature]) -> _Feature:
        """The one instance of that class, made on first use."""
        if cls not in self._features:
            self._features[cls] = cls()
        return cast(_Feature, self._features[cls])

    def clear(self) -> None:
        """Let go of everything that refers to the program."""
        self.nodes.last_made_at = self.op_error = None
        self.regions.clear()
        parts = self.sizes, self.checks, self.history, self.storages
        for part in (*self._features.values(), *parts):
            part.clear()


recording = Recording()
