"""Graph nodes that remember where they were made, from what, and whether that was finite."""

import copy
import itertools
import sys
import threading
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any

import numpy as np

from ...frames import SMALL, Snapshot, ndarrays, store
from ...frames.code import info_of, known
from ...runtime import session
from ...runtime.escapes import numpy_births
from ...runtime.faults import report_fault
from . import internals, values
from .internals import SparseObject, VJPNode, box_types, unbox

_serials = itertools.count(1)
_active = False
#: The last values that were differentiated, where they were numbers. Hints look for a trend.
losses: deque[float] = deque(maxlen=8)


class Recorded(VJPNode):
    """A `VJPNode`. It holds no box, and its snapshot holds none, so it pins no other graph."""

    __slots__ = (
        "argnums",
        "bad",
        "constants",
        "derived",
        "gradient_of",
        "kwargs",
        "nested",
        "order",
        "parent",
        "primitive",
        "serial",
        "snapshot",
        "trace",
        "value",
    )

    argnums: tuple[int, ...]
    #: Whether its value held NaN or inf.
    bad: bool
    #: The op's arguments, with None for those that came from `parents`. For a root, its name.
    constants: Any
    #: Whether one of autograd's own derivative formulas made it, so that it has no line.
    derived: bool
    #: If its value is the non-finite result of an inner backward pass, that pass.
    gradient_of: "ReversePass | None"
    #: Whether an enclosing `grad` was tracing its value.
    nested: bool
    #: As `Node.order` of the model.
    order: int
    #: The node whose backward made it.
    parent: "Recorded | None"
    snapshot: Snapshot | None
    #: The serial number of its graph's root.
    trace: int

    def __init__(
        self,
        value: Any,
        fun: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        parent_argnums: tuple[int, ...],
        parents: tuple[Any, ...],
    ) -> None:
        VJPNode.__init__(self, value, fun, args, kwargs, parent_argnums, parents)
        self.primitive = fun
        self.argnums = parent_argnums
        self.kwargs = kwargs or None
        self.constants = None
        self._record(value, args, sys._getframe(1))

    def initialize_root(self) -> None:
        VJPNode.initialize_root(self)
        self.primitive = self.kwargs = None
        self.argnums = ()
        make_vjp = sys._getframe(2)
        argument, self.constants = internals.traced_argument(make_vjp)
        self._record(argument, (), make_vjp)

    def _record(self, value: Any, args: tuple[Any, ...], frame: FrameType | None) -> None:
        self.serial = next(_serials)
        self.nested = type(value) in box_types
        self.snapshot = self.gradient_of = self.value = None
        self.bad = self.derived = False
        run = thread.running
        self.parent = run.node if run else None
        self.trace = self.parents[0].trace if self.parents else self.serial
        self.order = run.order_in(self.trace) if run else 0
        if not _active:
            return
        try:
            self._keep(unbox(value), args, run)
            if session.pauses:
                return
            if numpy_births.thread.pending is not None:
                numpy_births.settle()
            stop = run and run.frame
            while frame is not None and frame is not stop:
                info = known.get(id(frame.f_code)) or info_of(frame.f_code, frame.f_globals)
                if not info.hidden or info.is_root:
                    break
                frame = frame.f_back
            if run is not None and frame is stop:
                self.derived, self.snapshot = True, run.snapshot
            else:
                self.snapshot = store.capture(frame)
        except Exception as error:
            report_fault("recording a node", error)

    def _keep(self, value: Any, args: tuple[Any, ...], run: "ReversePass | None") -> None:
        sound = values.finite(unbox(args[0]) if type(value) is SparseObject else value)
        keep = values.keep if sound else _evidence
        if len(args) > len(self.argnums):
            constants = list(args)
            for argnum in self.argnums:
                constants[argnum] = None
            self.constants = [each if each is None else keep(each) for each in constants]
        if sound:
            self.value = keep(value)
        else:
            # Within a backward pass, autograd adds to its sums in place.
            self.bad, self.value = True, copy.deepcopy(values.plain(value)) if run else value

    def name(self) -> str:
        """The op's name, such as `sqrt`."""
        return "argument" if self.primitive is None else internals.op_name(self.primitive)

    def __repr__(self) -> str:
        return f"<autograd node {self.name()}>"

    def result(self) -> Any:
        return values.recall(self.value)

    def operands(self) -> list[Any]:
        if self.primitive is None:
            return []
        kept = list(self.constants or [None] * len(self.argnums))
        for argnum, parent in zip(self.argnums, self.parents, strict=True):
            kept[argnum] = parent.value
        return [values.recall(each) for each in kept]

    def maker_of(self, argnum: int) -> "Recorded | None":
        """The node that made an operand; None for a constant."""
        return self.parents[self.argnums.index(argnum)] if argnum in self.argnums else None

    def written(self) -> "Recorded":
        """Itself, or the nearest ancestor that has a line of its own."""
        node = self
        while node.derived and node.parent is not None:
            node = node.parent
        return node


def _evidence(value: Any) -> Any:
    """Beyond the budget, and safe from later writes where that is cheap."""
    value = unbox(value)
    if type(value) is np.ndarray and value.nbytes <= SMALL:
        return numpy_births.copied(value)
    return value


@dataclass(eq=False)
class ReversePass:
    """One backward pass, and what was seen of its gradients."""

    end: Recorded
    #: The node that is running, or that ran last.
    node: Recorded
    #: The stack of the call.
    snapshot: Snapshot | None
    #: The frame of the pass itself, while it runs.
    frame: FrameType | None
    outer: "ReversePass | None"
    #: The gradient that each node was given, then those that it computed. Small or bad ones only.
    gradients: dict[Recorded, list[Any]] = field(default_factory=dict)
    #: Their norms, for every node, in the order of the pass.
    norms: dict[Recorded, list[float]] = field(default_factory=dict)
    #: The gradient that was measured last, and its norm.
    last: tuple[Any, float] = (None, 0.0)
    #: Passes with a non-finite result that ran inside a node's backward, as `checkpoint`'s do.
    inner: dict[Recorded, list["ReversePass"]] = field(default_factory=dict)
    #: Numbered among the nodes, when it began.
    serial: int = field(default_factory=_serials.__next__)

    @cached_property
    def order(self) -> int:
        return 1 + max(node.order for node in internals.toposort(self.end))

    def order_in(self, trace: int) -> int:
        """Of a node that is made now. A graph that began during the pass is a forward pass."""
        outer = self.outer.order_in(trace) if self.outer else 0
        return outer or (self.order if trace < self.serial else 0)


class _RunningPass(threading.local):
    """The backward pass that each thread is in."""

    running: ReversePass | None = None


thread = _RunningPass()


class BoxReader:
    """Reads the array inside a box."""

    def layout(self, box: Any) -> tuple[str, tuple[int, ...]]:
        array = np.asarray(unbox(box))
        return array.dtype.name, array.shape

    def to_numpy(self, box: Any) -> np.ndarray:
        return np.asarray(unbox(box))


def hold_box(box: Any, previous: Any, depth: int) -> Any:
    value = unbox(box)
    if type(value) is np.ndarray and value.nbytes <= SMALL and value.base is None:
        return value  # nothing can write to an array inside a box, so it needs no copy
    return ndarrays.hold_constant(value, previous, depth)


def start(undo: ExitStack) -> None:
    # This entry stays: another thread may be tracing with our nodes when recording ends.
    internals.notrace_primitives[Recorded] = internals.notrace_primitives[VJPNode]
    numpy_births.leave_to(undo, _is_traced)
    undo.callback(losses.clear)
    _activate(True)
    undo.callback(_activate, False)


def _is_traced(frame: FrameType) -> bool:
    return internals.is_tracing_op(frame) or frame.f_globals.get("__package__") == __package__


def _activate(active: bool) -> None:
    global _active
    _active = active


def active() -> bool:
    return _active and not session.pauses
