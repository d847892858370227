"""The record of a second run: each op that was evaluated, with its values and its place."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from ...model.findings.doubts import CannotRerunError, Obstacle
from .arrays import floats, is_finite
from .progress import status
from .storage import SMALL, Storage, Stored

MOST_OPS = 500_000

Index = tuple[int, ...]
#: Orders ops as the program ran them: a count, before which come the loop's time and the iteration
#: for each compiled loop that the op is in.
Time = tuple[int, ...]
NEVER: Time = (sys.maxsize,)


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
    #: Whether it is a `custom_jvp` rule, or one of the rules of a library's own primitive.
    has_tangents: bool = False
    #: Its outermost frame at its first op, when the arguments were not yet rebound.
    entry: Shot | None = None
    #: If it has no caller: how many `grad` calls or the like lie around it.
    derivatives: int = 0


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
    #: Whether `odeint` has written it. Its loops count nothing that the user knows of.
    in_odeint: bool = False
    #: For each `grad` or the like among those frames, innermost first: how many lie outside it.
    derivatives: tuple[int, ...] = ()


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
    #: Which derivative of its line the op helps to compute; 0 for the line's own value.
    order: int = 0
    #: In a backward pass: how many `grad` calls lie around the line, up to the one of that pass.
    #: Under `checkpoint` it may be more.
    depth: int = 0
    #: How many more derivatives lie around that pass.
    around: int = 0
    #: How many levels of `vmap` lie around it.
    maps: int = 0
    #: What chose the branch of the innermost `cond`.
    chosen_by: "TapeValue | None" = None


class Execution(NamedTuple):
    """One execution of one call in the user's code."""

    mark: Mark
    path: Path


class TapeValue:
    """An array of the second run, with the op that made it."""

    __slots__ = (
        *("_data", "_has_bad", "_made", "dtype", "literal", "named"),
        *("op", "shape", "since", "source", "verdict"),
    )

    def __init__(
        self, data: Any, op: "Equation | None" = None, storage: Storage | None = None
    ) -> None:
        self._data = data
        self.shape: Index = tuple(getattr(data, "shape", ()))
        self.dtype = getattr(data, "dtype", np.dtype(type(data)))
        #: None for what came from outside the run: an argument, a constant or a literal.
        self.op = op
        self.source: Any = None
        self.literal = False
        #: Whether it is a literal by which one of JAX's functions says "outside my domain".
        self.verdict = False
        #: Whether the user's code had it in hand.
        self.named = False
        #: The time of the earliest op that one of its bad elements goes back to.
        self.since = NEVER
        self._made: Any = None
        self._has_bad: bool | None = None
        # A constant of JAX 0.8's has no `nbytes`. Its jaxpr holds it anyway.
        if storage and isinstance(self.dtype, np.dtype) and getattr(data, "nbytes", 0) > SMALL:
            self._has_bad = self.has_bad  # while it is at hand
            self._data = Stored(data, storage)

    @property
    def data(self) -> Any:
        return self._data.get() if type(self._data) is Stored else self._data

    @property
    def numbers(self) -> np.ndarray:
        host = floats(data := self.data)
        return np.asarray(data) if host is None else host

    @property
    def has_bad(self) -> bool:
        if self._has_bad is None:
            host = floats(self.data)
            self._has_bad = host is not None and not is_finite(host)
        return self._has_bad

    @property
    def bad(self) -> np.ndarray | None:
        """Where it is NaN or inf; None if nowhere."""
        return np.asarray(~np.isfinite(self.numbers)) if self.has_bad else None

    @property
    def has_made(self) -> bool:
        return self._made is not None

    @property
    def is_all_made(self) -> bool:
        return self._made is True

    @property
    def made(self) -> np.ndarray | None:
        """Those of its bad elements that go back to an op; None if there are none."""
        if self._made is None or self._made is True:
            return self.bad if self._made else None
        return np.unpackbits(self._made, count=math.prod(self.shape)).view(bool).reshape(self.shape)

    def set_made(self, made: Any, since: Time) -> None:
        """Of the elements in the mask `made`, only the bad ones count."""
        if np.all(made):
            self._made, self.since = True, since
        elif (bad := self.bad) is not None and np.any(made := bad & made):
            self._made, self.since = np.array_equal(made, bad) or np.packbits(made), since


class Skipped(Protocol):
    """The iterations of a loop that ran compiled, up to some point."""

    def cause(self, slot: int, index: Index) -> tuple[TapeValue, Index]:
        """A bad element of a result, as the iteration that made it so gave it."""

    def earliest(self, slot: int, among: np.ndarray) -> np.ndarray:
        """Of these bad elements of a result, the ones that went bad first."""

    def relapses(self, slot: int, index: Index) -> Iterator[TapeValue]:
        """A carried result, from each later iteration that would have spoiled this element too."""

    def last(self, slot: int, among: Any) -> TapeValue | None:
        """A carried result as the last iteration gave it; for one float, the last to change it.

        Under `vmap`, that is the last to change one of the batch elements in the mask `among`.
        """


class Loop(Protocol):
    """A loop that ran compiled."""

    where: Where

    def reach(self, number: int) -> None:
        """Put this iteration on the tape, if it is not there yet."""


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
    time: Time
    #: Whether it is the op that its mark names, and not part of that op's derivative.
    primal: bool
    outputs: Sequence[TapeValue] = ()
    #: For the results of a loop that ran compiled.
    skipped: Skipped | None = None

    @property
    def params(self) -> Any:
        return self.evaluate.args[1]  # type: ignore[attr-defined]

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
    time: Time
    path: Path


class Tape:
    """The ops of a second run. Iterations of a compiled loop are added when they are asked for."""

    def __init__(self) -> None:
        self.ops: list[Equation] = []
        #: Under `checkpoint` a variable is computed twice.
        self.notes: dict[tuple[int, Path], list[Noted]] = {}
        self.returned: list[Returned] = []
        self.loops: list[Loop] = []
        #: How many iterations those ran.
        self.iterations = 0
        #: How many of `ops` have had `TapeValue.made` set for their results.
        self.sorted_out = 0
        #: The op that each mark names, at each path.
        self._primals: dict[tuple[Mark | None, Path], Equation] = {}
        self.storage = Storage()
        self._epoch: Time = ()
        self._reached: set[Path] = set()

    def now(self) -> Time:
        return (*self._epoch, len(self.ops))

    @contextmanager
    def at(self, epoch: Time) -> Iterator[None]:
        """The ops that are added meanwhile ran just after that time."""
        before, self._epoch = self._epoch, epoch
        try:
            yield
        finally:
            self._epoch = before

    def add(
        self,
        name: str,
        inputs: Sequence[TapeValue],
        where: Where,
        evaluate: Callable[..., Sequence[Any]],
        results: Sequence[Any],
        moves: bool = False,
    ) -> Sequence[TapeValue]:
        op = Equation(name, inputs, where, evaluate, moves, self.now(), primal=False)
        # A hand-written backward function is forward code, though the transposition calls it.
        place = op.place if where.transposed else None
        if not moves and (not where.transposed or (place and place.mark.scope.rule == "bwd")):
            named = where.mark is None or where.mark.primitive in (name, None)
            op.primal = named and self._primals.setdefault((where.mark, where.path), op) is op
        return self._append(op, results)

    def add_skipped(
        self,
        name: str,
        inputs: Sequence[TapeValue],
        where: Where,
        time: Time,
        skipped: Skipped,
        results: Sequence[Any],
    ) -> Sequence[TapeValue]:
        op = Equation(name, inputs, where, _not_one_op, True, time, primal=False, skipped=skipped)
        return self._append(op, results)

    def _append(self, op: Equation, results: Sequence[Any]) -> Sequence[TapeValue]:
        op.outputs = [TapeValue(result, op, self.storage) for result in results]
        self.ops.append(op)
        status.ops += 1
        if len(self.ops) >= MOST_OPS:
            raise CannotRerunError(Obstacle.TOO_MANY_OPS, f"{MOST_OPS:,}")
        return op.outputs

    def note(
        self, value: TapeValue, path: Path, label: int | str, axes: tuple[int | None, ...]
    ) -> None:
        if isinstance(label, str):
            self.returned.append(Returned(label, value, self.now(), path))
        else:
            value.named = True
            self.notes.setdefault((label, path), []).append(Noted(value, axes))

    def lookup(self, key: int, path: Path) -> list[Noted]:
        """JAX lifts what does not change out of a loop, so a note may be on a shorter path."""
        self._reach(path)
        for depth in range(len(path), -1, -1):
            if found := self.notes.get((key, path[:depth])):
                return found
        return []

    def primal_of(self, op: Equation) -> Equation | None:
        """The forward op that this one is, or is part of the derivative of."""
        self._reach(op.where.path)
        return self._primals.get((op.where.mark, op.where.path))

    def _reach(self, path: Path) -> None:
        """An iteration of a backward loop needs that of its forward loop, for the variables."""
        if not self.loops or path in self._reached:
            return
        self._reached.add(path)
        for depth, turn in enumerate(path):
            for loop in list(self.loops) if turn.kind == "loop" else ():
                where = loop.where
                if where.mark is turn.mark and where.path == path[:depth] and not where.transposed:
                    loop.reach(turn.number)


def _not_one_op(*operands: Any) -> Sequence[Any]:
    raise TypeError("skipped iterations are not evaluated as one op")
