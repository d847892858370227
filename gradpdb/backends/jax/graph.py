"""The model's `Graph` over a tape.

A node is one execution of one call in the user's code, with its first derivative for a backward.
That derivative, where it is differentiated again, is a node too: the child of the first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from ...explain import derivative_words
from ...frames.code import info_of
from ...model import Gradients, Node, Stack, blamed_frame
from .arrays import floats
from .calls import to_users_line
from .places import Batch, as_array, derivative_depths, stack_of
from .tape import Equation, Execution, Tape, TapeValue

_OPERATORS = {"true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_OPERATORS |= {"power": "pow", "negative": "neg", "dot_general": "dot", "select_n": "select"}


class _Derivative(NamedTuple):
    """The derivative of a call, of this order, as something that is itself differentiated."""

    place: Execution
    order: int


_Key = Execution | _Derivative | TapeValue


def name_of(place: Execution) -> str:
    """What the user called there."""
    return plain_name(place.mark.name or "op")


def plain_name(name: str) -> str:
    name = name.lstrip("_")
    return _OPERATORS.get(name, name)


class TapeGraph:
    """The nodes of one second run, made as they are asked for."""

    def __init__(
        self, tape: Tape, call: Stack, name_input: Callable[[TapeValue], str | None]
    ) -> None:
        self.tape = tape
        self._call = call
        self._name_input = cache(name_input)
        self._nodes: dict[_Key, Node] = {}
        self._keys: list[_Key] = []
        #: For the nodes of the trail, the batch element that their variables are shown for.
        self.batches: dict[Execution, Batch] = {}

    def node(self, key: _Key) -> Node:
        if key not in self._nodes:
            number = len(self._keys)
            self._keys.append(key)
            if isinstance(key, TapeValue):
                self._nodes[key] = Node(number, "argument", leaf=self._name_input(key))
            elif isinstance(key, _Derivative):
                name = f"{derivative_words(key.order)} of {name_of(key.place)}"
                self._nodes[key] = Node(number, name, order=key.order)
            else:
                turns = tuple(turn.number for turn in key.path if turn.kind == "loop")
                self._nodes[key] = Node(number, name_of(key), iterations=turns)
        return self._nodes[key]

    def node_of(self, place: Execution, order: int) -> Node:
        """The node whose backward computes the call's derivative of this order."""
        return self.node(_key(place, order))

    def stack_at(self, place: Execution | None, batch: Batch = ()) -> Stack:
        return (*self._call, *stack_of(self.tape, place, batch))

    def differentiated(self) -> Iterator[Node]:
        """The nodes that the backward pass went through, in its order."""
        ops = (op for op in self.tape.ops if op.where.transposed)
        return map(self.node, dict.fromkeys(filter(None, map(_owner, ops))))

    @cached_property
    def _ops(self) -> dict[_Key, list[Equation]]:
        ops: dict[_Key, list[Equation]] = defaultdict(list)
        for op in self.tape.ops:
            if owner := _owner(op):
                ops[owner].append(op)
        return dict(ops)

    @cached_property
    def _users(self) -> dict[_Key, list[_Key]]:
        users = defaultdict(list)
        for key in self._ops:
            for maker in self._makers(key):
                users[maker].append(key)
        return dict(users)

    def _makers(self, key: _Key) -> list[_Key]:
        """Looks through the ops that no line of the user's stands for."""
        ops = self._ops.get(key, ())
        forward = [op for op in ops if not op.where.transposed] or ops
        waiting = [value for op in reversed(forward) for value in reversed(op.inputs)]
        # An optimizer's op reads gradients, which are not the results of their nodes.
        reads_gradients = any(op.where.differentiated for op in forward)
        makers: dict[_Key, None] = {}
        seen = set()
        while waiting:
            value = waiting.pop()
            if value in seen:
                continue
            seen.add(value)
            if value.op is None:
                if self._name_input(value):
                    makers[value] = None
            elif (owner := _owner(value.op)) is None:
                waiting += value.op.inputs[::-1]
            elif owner != key and (reads_gradients or not value.op.where.transposed):
                makers[owner] = None
        return list(makers)

    def roots(self) -> list[Node]:
        ends = [each.value.op for each in self.tape.returned[-1:]] + self.tape.ops[::-1]
        root = next(filter(None, (op and _owner(op) for op in ends)), None)
        return [self.node(root)] if root else []

    def inputs(self, node: Node) -> list[Node]:
        return [self.node(key) for key in self._makers(self._keys[node.id])]

    def outputs(self, node: Node) -> list[Node]:
        return [self.node(key) for key in self._users.get(self._keys[node.id], ())]

    def parent(self, node: Node) -> Node | None:
        key = self._keys[node.id]
        return self.node_of(key.place, key.order) if isinstance(key, _Derivative) else None

    def stack(self, node: Node) -> Stack:
        key = self._keys[node.id]
        if isinstance(key, TapeValue):
            return ()
        place = key.place if isinstance(key, _Derivative) else key
        stack = self.stack_at(place, self.batches.get(place, ()))
        if not isinstance(key, _Derivative):
            return stack
        depths = derivative_depths(place)[key.order - 1 :]
        return to_users_line(stack[: len(self._call) + (depths[0] if depths else 0)])

    def origin(self, node: Node) -> tuple[str, int] | None:
        key = self._keys[node.id]
        if isinstance(key, TapeValue):
            return None
        if isinstance(key, _Derivative):
            frame = blamed_frame(self.stack(node))
            return None if frame is None else (frame.file, frame.line)
        shot = key.mark.shots[-1]
        return shot.code.co_filename, info_of(shot.code, shot.globals).line(shot.lasti)

    def _backward(self, node: Node) -> tuple[list[TapeValue], list[TapeValue], list[TapeValue]]:
        """The gradients that it computed, those that it was given, and its residuals."""
        ops = [op for op in self._ops.get(self._keys[node.id], ()) if op.where.transposed]
        read = dict.fromkeys(value for op in ops for value in op.inputs)
        written = dict.fromkeys(value for op in ops for value in op.outputs)
        outside = [value for value in read if value not in written]
        given = [value for value in outside if self._is_gradient(value)]
        # At the root, the gradient that the pass starts from may have come from outside.
        given = given or [value for value in outside if value.op is None][:1]
        computed = [value for value in written if value not in read]
        return computed, given, [v for v in outside if v not in given and not v.literal]

    def _is_gradient(self, value: TapeValue) -> bool:
        op = value.op
        while op and op.moves:
            op = op.inputs[0].op
        if op is None or op.where.differentiated:
            return op is not None and op.where.transposed
        return any(each.time <= op.time for each in self.tape.returned[:1])  # the seed

    def grads(self, node: Node) -> Gradients | None:
        computed, given, _ = self._backward(node)
        return Gradients(_arrays(computed), _arrays(given)) if computed else None

    def gradient_size(self, node: Node) -> float | None:
        arrays = [floats(value.data) for value in self._backward(node)[0]]
        with np.errstate(all="ignore"):
            sizes = [np.abs(a).astype(float).ravel() for a in arrays if a is not None]
            if not sizes:
                return None
            joined = np.concatenate(sizes)
            peak = float(joined.max(initial=0))  # scaled by it, no square overflows or vanishes
            return peak * float(np.linalg.norm(joined / peak)) if 0 < peak < np.inf else peak

    def saved(self, node: Node) -> dict[str, Any]:
        residuals = _arrays(self._backward(node)[2])
        return {f"residual{number}": array for number, array in enumerate(residuals)}

    def real(self, node: Node) -> Any:
        return None


def _key(place: Execution, order: int) -> Execution | _Derivative:
    return _Derivative(place, order - 1) if order > 1 else place


def _owner(op: Equation) -> Execution | _Derivative | None:
    """None for slicing between iterations or shards, and for the sum of a value's gradients."""
    place = None if op.moves or op.name == "add_any" else op.place
    return None if place is None else _key(place, op.where.order)


def _arrays(values: Iterable[TapeValue]) -> tuple[Any, ...]:
    return tuple(as_array(value.data) for value in values)
