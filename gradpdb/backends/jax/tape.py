"""The record of a second run: each op that was evaluated, with its values and its place."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

import numpy as np

from ...model.findings.doubts import CannotRerunError, Obstacle
from .arrays import floats

MOST_OPS = 2_000_000
MOST_BYTES = 4 * 2**30

Index = tuple[int, ...]


class Shot(NamedTuple):
    """One frame at the moment of an op. Tracers among its variables are `Slot`s."""

    code: CodeType
    lasti: int
    variables: dict[str, Any]
    globals: dict[str, Any]


@dataclass(eq=False)
class TracedScope:
    """One run of the user's code that JAX started: a traced function, a custom rule."""

    #: Where it was started from when it was traced.
    caller: "Mark | None" = None
    #: A jitted function's trace serves later calls too, so its caller comes from the path.
    jitted: bool = False
    #: For a `custom_jvp` or `custom_vjp` rule, which of them.
    rule: str | None = None
    #: Its outermost frame at its first op, when the arguments were not yet rebound.
    entry: Shot | None = None


@dataclass(eq=False)
class Mark:
    """Where an op was written. It follows the op through every transformation."""

    primitive: str | None
    #: The frames of its scope, outermost first. None of them for an op inside JAX's own code.
    shots: tuple[Shot, ...] = ()
    scope: TracedScope = field(default_factory=TracedScope)
    #: The JAX function that the user's line called.
    name: str = ""
    operands: tuple[int, ...] = ()
    #: "map" or "loop" for each one around it, outermost first.
    nesting: tuple[str, ...] = ()
    in_scipy: bool = False


class Turn(NamedTuple):
    """One step into a call. A transposed call makes the same turns as its forward call."""

    mark: Mark | None
    kind: Literal["call", "loop", "shard"]
    number: int = 0


Path = tuple[Turn, ...]


class Where(NamedTuple):
    """Where an op ran: the user's line, the loops and calls around it, and the transform."""

    mark: Mark | None = None
    path: Path = ()
    differentiated: bool = False
    transposed: bool = False
    #: Inside a function of JAX's that a program sees as one op: that function's file.
    internal: str = ""
    #: Inside one that answers NaN with a NaN of its own, such as `median`: the operand with NaN.
    echoing: "TapeValue | None" = None


class Execution(NamedTuple):
    """One execution of one call in the user's code."""

    mark: Mark
    path: Path


class TapeValue:
    """An array of the second run, with the op that made it."""

    __slots__ = ("_bad", "data", "literal", "made", "named", "op", "since", "source", "verdict")

    def __init__(self, data: Any, op: "Equation | None" = None) -> None:
        self.data = data
        #: None for what came from outside the run: an argument, a constant or a literal.
        self.op = op
        self.source: Any = None
        self.literal = False
        #: Whether it is a literal by which one of JAX's functions says "outside my domain".
        self.verdict = False
        #: Whether the user's code had it in hand.
        self.named = False
        #: Those of its bad elements that go back to an op, and the time of the earliest such op.
        self.made: np.ndarray | None = None
        self.since = MOST_OPS
        self._bad: Any = False

    @property
    def shape(self) -> Index:
        return tuple(getattr(self.data, "shape", ()))

    @property
    def numbers(self) -> np.ndarray:
        host = floats(self.data)
        return np.asarray(self.data) if host is None else host

    @property
    def bad(self) -> np.ndarray | None:
        """Where it is NaN or inf; None if nowhere."""
        if self._bad is False:
            host = floats(self.data)
            finite = np.True_ if host is None else np.isfinite(host)
            self._bad = None if finite.all() else np.asarray(~finite)
        return self._bad


@dataclass(eq=False, slots=True)
class Equation:
    """One evaluation of one primitive."""

    name: str
    inputs: Sequence[TapeValue]
    where: Where
    #: Computes the outputs from any inputs of the same types.
    evaluate: Callable[..., Sequence[Any]]
    #: Our own slicing and stacking, which only moves elements and so takes any dtype.
    moves: bool
    time: int
    #: Whether it is the op that its mark names, and not part of that op's derivative.
    primal: bool
    outputs: Sequence[TapeValue] = ()

    @property
    def place(self) -> Execution | None:
        mark, path = self.where.mark, self.where.path
        while mark is None or not mark.shots:
            if not path:
                return None
            mark, path = path[-1].mark, path[:-1]
        return Execution(mark, path)


class Noted(NamedTuple):
    """What a tracer stood for. Under `vmap`, `axes` has each level's axis, outermost first."""

    value: TapeValue
    axes: tuple[int | None, ...]


class Returned(NamedTuple):
    """A result of a differentiated function: a scalar "loss", another "primal", or a "tangent"."""

    role: str
    value: TapeValue
    time: int
    path: Path


class Tape:
    """The ops of a second run, in order."""

    def __init__(self) -> None:
        self.ops: list[Equation] = []
        #: Under `checkpoint` a variable is computed twice.
        self.notes: dict[tuple[int, Path], list[Noted]] = {}
        self.returned: list[Returned] = []
        #: The op that each mark names, at each path.
        self.primals: dict[tuple[Mark | None, Path], Equation] = {}
        self._bytes = 0

    def add(
        self,
        name: str,
        inputs: Sequence[TapeValue],
        where: Where,
        evaluate: Callable[..., Sequence[Any]],
        results: Sequence[Any],
        moves: bool = False,
    ) -> Sequence[TapeValue]:
        op = Equation(name, inputs, where, evaluate, moves, len(self.ops), primal=False)
        # A hand-written backward function is forward code, though the transposition calls it.
        place = op.place if where.transposed else None
        if not moves and (not where.transposed or (place and place.mark.scope.rule == "bwd")):
            named = where.mark is None or where.mark.primitive in (name, None)
            op.primal = named and self.primals.setdefault((where.mark, where.path), op) is op
        op.outputs = [TapeValue(result, op) for result in results]
        self.ops.append(op)
        for result in () if moves else results:
            if shape := getattr(result, "shape", ()):
                self._bytes += math.prod(shape) * result.dtype.itemsize
        if len(self.ops) >= MOST_OPS:
            raise CannotRerunError(Obstacle.TOO_MANY_OPS, f"{MOST_OPS:,}")
        if self._bytes > MOST_BYTES:
            raise CannotRerunError(Obstacle.TOO_MANY_GIGABYTES, str(MOST_BYTES >> 30))
        return op.outputs

    def note(
        self, value: TapeValue, path: Path, label: int | str, axes: tuple[int | None, ...]
    ) -> None:
        if isinstance(label, str):
            self.returned.append(Returned(label, value, len(self.ops), path))
        else:
            value.named = True
            self.notes.setdefault((label, path), []).append(Noted(value, axes))

    def lookup(self, key: int, path: Path) -> list[Noted]:
        """JAX lifts what does not change out of a loop, so a note may be on a shorter path."""
        for depth in range(len(path), -1, -1):
            if found := self.notes.get((key, path[:depth])):
                return found
        return []
