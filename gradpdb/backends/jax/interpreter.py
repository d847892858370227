"""Evaluate jaxprs one op at a time on one device, stepping into every call and every short loop.

The methods are generators so that the shards of a `shard_map` can take turns: each runs until it
yields a collective, and so shards may branch differently between two collectives.
"""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ...model.findings.doubts import CannotRerunError, Obstacle
from . import compiled, jaxprs, libraries, private
from .arrays import is_inexact
from .earlier import origin_of
from .isolation import one_device, unobserved
from .loops import CompiledScan, CompiledWhile, NotCompiledError, Values, stretches_for
from .marks import Marks
from .notes import note_p
from .primitives import evaluator, is_foreign, local, moved, opened
from .shards import COLLECTIVES, Shard, assemble, collective, shards_of
from .tape import Tape, TapeValue, Turn, Where

#: Once the iterations of one loop's body come to this much, compiling it is the cheaper way.
LONG_LOOP_OPS, LONG_LOOP_BYTES = 8000, 128 * 2**20
#: The name scope that `checkpoint` gives to a forward pass that it repeats in the backward one.
RECOMPUTED = "rematted_computation"
_ECHOING = re.compile(r"_?(nan|median|quantile|percentile)")


class CallbackRaisedError(Exception):
    """A `pure_callback` raised, which is how a library stops a compiled call."""

    def __init__(self, where: Where, operands: Values) -> None:
        super().__init__("a callback raised")
        self.where, self.operands = where, operands


class _Meeting(NamedTuple):
    """A collective at which one shard waits for the others."""

    name: str
    params: dict[str, Any]
    operand: TapeValue
    where: Where


_Steps = Generator[_Meeting, Values, Values]


def refuse_effects(name: str) -> None:
    if name in jaxprs.STATEFUL:
        raise CannotRerunError(Obstacle.USES_REFS)
    if name == "io_callback":
        raise CannotRerunError(Obstacle.USES_IO_CALLBACK)
    if name == "xla_pmap":  # the one that is not built on `jit`
        raise CannotRerunError(Obstacle.PRIVATE_NAME, private.PMAP.missing or "")


def inside(where: Where, name_stack: Any) -> Where:
    """Take in the transformations that a name stack lists."""
    for entry in name_stack.stack:
        if type(entry) is private.Transform:
            if entry.name in ("jvp", "transpose"):
                transposed = where.transposed or entry.name == "transpose"
                depth = where.depth + (transposed and entry.name == "jvp")
                where = where._replace(differentiated=True, transposed=transposed, depth=depth)
                if not (transposed or depth):
                    where = where._replace(around=where.around + 1)
            elif entry.name == "vmap":
                where = where._replace(maps=where.maps + 1)
        elif entry.name == RECOMPUTED:
            where = where._replace(transposed=False)
    return where


def _is_cotangent(value: TapeValue) -> bool:
    op = value.op
    return op is not None and not op.moves and op.where.transposed and op.where.order > 0


def _with_nan(values: Values) -> TapeValue | None:
    return next((each for each in values if each.has_bad and np.isnan(each.numbers).any()), None)


def _turn(where: Where, kind: Any, number: int = 0) -> Where:
    return where._replace(path=(*where.path, Turn(where.mark, kind, number)))


def _finished(steps: _Steps) -> Values:
    try:
        meeting = next(steps)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise CannotRerunError(Obstacle.COLLECTIVE_OUTSIDE_MAP, meeting.name)


class Interpreter:
    """Evaluates jaxprs, and writes each op on a tape."""

    def __init__(self, tape: Tape, marks: Marks, every_iteration: bool) -> None:
        self.tape = tape
        self._marks, self._every_iteration = marks, every_iteration
        #: By identity, the arrays that the program has in hand.
        self._known: dict[int, tuple[Any, TapeValue]] = {}
        #: By a loop's body: the iterations that were interpreted, and the compiled code.
        self._iterations: Counter[Any] = Counter()
        self._stretches: dict[Any, Callable[..., Any] | None] = {}
        #: By the identity of its equation, what a foreign primitive computes.
        self._opened: dict[int, tuple[Any, Any]] = {}

    def value_of(self, array: Any, where: Where | None = None) -> TapeValue:
        if id(array) not in self._known:
            value = TapeValue(local(array))
            value.source = array
            value.literal = not value.shape and (
                not isinstance(array, jax.Array) or (value.has_bad and not origin_of(array))
            )
            if value.literal and where and value.has_bad:
                scipy = where.internal.startswith(private.SCIPY_DIRECTORY)
                scipy |= bool(where.mark and where.mark.in_scipy)
                value.verdict = scipy or bool(where.internal and np.isnan(value.numbers))
            self.remember(array, value)
        return self._known[id(array)][1]

    def remember(self, array: Any, value: TapeValue) -> None:
        """For as long as the program holds the array."""
        known, key = self._known, id(array)
        with suppress(TypeError):
            array = weakref.ref(array, lambda _: known.pop(key, None))
        known[key] = array, value

    def run(self, primitive: Any, params: dict[str, Any], inputs: Values, where: Where) -> Values:
        return _finished(self._step_into(primitive.name, params, list(inputs), where, None))

    def _jaxpr(
        self, closed: Any, inputs: Values, where: Where, shard: Any, wraps_scan: bool = False
    ) -> _Steps:
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = map(self.value_of, getattr(closed, "consts", ()))
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *inputs), strict=True))

        def read(atom: Any, where: Where) -> TapeValue:
            return self.value_of(atom.val, where) if type(atom) is private.Literal else values[atom]

        for eqn in jaxpr.eqns:
            primitive, params, name = eqn.primitive, eqn.params, eqn.primitive.name
            if primitive is note_p:
                self.tape.note(read(eqn.invars[0], where), where.path, **params)
            if jaxprs.is_passed_over(eqn):
                continue
            mark, order = self._marks.of(eqn.source_info.traceback, where.internal)
            mark = where.mark if wraps_scan and name == "scan" else mark
            here = where._replace(mark=mark, order=where.order + order)
            here = inside(here, eqn.source_info.name_stack)
            operands = [read(atom, here) for atom in eqn.invars]
            if here.depth and order and any(map(_is_cotangent, operands)):
                # The derivative of what `checkpoint` repeats is named as a repetition too.
                here = here._replace(transposed=True)
            results: Values
            if name in jaxprs.STEPPED_INTO:
                results = yield from self._step_into(name, params, operands, here, shard)
                if name == "while" and libraries.is_odeint_loop(params):
                    # It ends at a step size of NaN, and what follows divides by a step of zero.
                    where = where._replace(echoing=_with_nan(jaxprs.tested(params, results)))
            elif name in jaxprs.UNCHANGING:
                results = operands
            elif name in COLLECTIVES and any(type(a) is not int for a in params.get("axes", "?")):
                results = yield _Meeting(name, params, operands[0], here)
            elif name == "axis_index" and shard is not None:
                results = [TapeValue(np.asarray(shard.rank(params["axis_name"]), np.int32))]
            elif is_foreign(primitive) and (inner := self._open(eqn, operands)) is not None:
                results = yield from self._jaxpr(inner, operands, _turn(here, "call"), shard)
            else:
                results = self._evaluate(primitive, params, operands, here)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom, where) for atom in jaxpr.outvars]

    def _evaluate(
        self, primitive: Any, params: dict[str, Any], operands: Values, where: Where
    ) -> Values:
        refuse_effects(primitive.name)
        evaluate = evaluator(primitive, params)
        arrays = [operand.data for operand in operands]
        if primitive.name != "pure_callback":
            return self.tape.add(primitive.name, operands, where, evaluate, evaluate(*arrays))
        try:
            results = jax.block_until_ready(evaluate(*arrays))
        except Exception as error:
            raise CallbackRaisedError(where, operands) from error
        return self.tape.add(primitive.name, operands, where, evaluate, results)

    def _open(self, eqn: Any, operands: Values) -> Any:
        if id(eqn) not in self._opened:
            arrays = [each.data for each in operands]
            self._opened[id(eqn)] = eqn, opened(eqn.primitive, eqn.params, arrays)
        return self._opened[id(eqn)][1]

    def _step_into(
        self, name: str, params: dict[str, Any], inputs: list[TapeValue], where: Where, shard: Any
    ) -> _Steps:
        if name == "scan":
            return (yield from self._scan(params, inputs, where, shard))
        if name == "while":
            return (yield from self._while(params, inputs, where, shard))
        if name == "cond":
            return (yield from self._cond(params, inputs, where, shard))
        if name == "shard_map":
            return self._shard_map(params, inputs, where)
        jaxpr, inputs = jaxprs.callee(name, params, inputs)
        if name == "jit":
            where = where._replace(internal=jaxprs.op_file(jaxpr))
            if where.internal and _ECHOING.match(params["name"]):
                where = where._replace(echoing=_with_nan(inputs) or where.echoing)
        # `checkpoint` makes of a scan a call that has its mark, around a scan that has none.
        wraps_scan = where.mark is not None and where.mark.primitive == "scan"
        where = where if name == jaxprs.PASTED or wraps_scan else _turn(where, "call")
        return (yield from self._jaxpr(jaxpr, inputs, where, shard, wraps_scan))

    def _move(self, name: str, move: Any, inputs: Values, where: Where) -> TapeValue:
        data = moved(move, *(value.data for value in inputs))
        return self.tape.add(name, inputs, where, move, data, moves=True)[0]

    def _cond(self, params: dict[str, Any], inputs: Values, where: Where, shard: Any) -> _Steps:
        branch, where = params["branches"][int(inputs[0].data)], where._replace(chosen_by=inputs[0])
        # A library's loop pulls back in a branch what it has computed outside it.
        turn = where if libraries.is_loop_machinery(where.mark) else _turn(where, "call")
        results = yield from self._jaxpr(branch, inputs[1:], turn, shard)
        # A constant flag has no op, and yet the choice of branch is behind it.
        is_flag = [each.literal and not is_inexact(each.dtype) for each in results]
        return [
            self._move("cond", partial(_part, ...), [each], where) if flag else each
            for each, flag in zip(results, is_flag, strict=True)
        ]

    def _is_long(self, body: Any, more: int) -> bool:
        """Whether a loop is to run compiled, given how many iterations at least are to come."""
        size, count = jaxprs.size_of(body), self._iterations[body] + more
        is_large = count * (size.ops + 1) > LONG_LOOP_OPS or count * size.bytes > LONG_LOOP_BYTES
        may = size.stands_alone and not self._every_iteration and self._stretches.get(body, True)
        return bool(may) and is_large and count > 2

    def _later(self, iteration: Callable[[int, Values], _Steps]) -> Callable[[int, Values], Values]:
        """An iteration of a compiled loop is interpreted when the second run may long be over."""

        def interpret(number: int, carry: Values) -> Values:
            with unobserved(), one_device():
                return _finished(iteration(number, carry))

        return interpret

    def _scan(self, params: dict[str, Any], inputs: Values, where: Where, shard: Any) -> _Steps:
        jaxpr, (fixed, carried) = params["jaxpr"], private.scan_sizes(params)
        consts, carry, rows = inputs[:fixed], inputs[fixed:][:carried], inputs[fixed + carried :]
        steps = range(params["length"])

        def iteration(step: int, carry: Values) -> _Steps:
            row = [self._move("scan", partial(_part, step), [each], where) for each in rows]
            turn = _turn(where, "loop", step)
            return (yield from self._jaxpr(jaxpr, [*consts, *carry, *row], turn, shard))

        if len(steps) > 1 and self._is_long(jaxpr, len(steps)):
            size = -(-len(steps) // stretches_for(carry))
            make = partial(compiled.scan_stretch, params, bool(where.internal), size)
            stretch = self._stretch((jaxpr, fixed, carried, size), make)
            loop = CompiledScan(self.tape, where, inputs, carry, self._later(iteration))
            try:
                return loop.run(params, stretch, size)
            except NotCompiledError:
                self._stretches[jaxpr] = None
        self._iterations[jaxpr] += len(steps)
        collected = {}
        for step in reversed(steps) if params["reverse"] else steps:
            results = yield from iteration(step, carry)
            carry, collected[step] = results[:carried], results[carried:]
        if not steps:
            empty = [jax.numpy.empty((0, *a.shape), a.dtype) for a in jaxpr.out_avals[carried:]]
            return [*carry, *map(TapeValue, empty)]
        columns = zip(*(collected[step] for step in steps), strict=True)
        return [*carry, *(self._move("scan", _stack, column, where) for column in columns)]

    def _stretch(self, key: Any, make: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
        stretch = self._stretches[key] = self._stretches.get(key) or make()
        return stretch

    def _while(self, params: dict[str, Any], inputs: Values, where: Where, shard: Any) -> _Steps:
        first, body, test = params["cond_nconsts"], params["body_jaxpr"], params["cond_jaxpr"]
        last = first + params["body_nconsts"]
        tested, consts, carry = inputs[:first], inputs[first:last], inputs[last:]

        def iteration(step: int, carry: Values) -> _Steps:
            """Gives back the very same carry when the loop is over."""
            turn = _turn(where, "loop", step)
            going = np.asarray(
                (yield from self._jaxpr(test, [*tested, *carry], turn, shard))[0].data
            )
            if not going.any():
                return carry
            results = yield from self._jaxpr(body, [*consts, *carry], turn, shard)
            if going.all():
                return results
            # Under vmap, an element that has finished keeps its carry.
            pairs = zip(carry, results, strict=True)
            return [self._move("while", partial(_keep, going), pair, where) for pair in pairs]

        step = 0
        while True:
            if self._is_long(body, 0) and jaxprs.size_of(test).stands_alone:
                make = partial(compiled.while_stretch, params, bool(where.internal))
                everything = [*tested, *consts, *carry]
                loop = CompiledWhile(self.tape, where, everything, carry, self._later(iteration))
                try:
                    return loop.run(self._stretch((body, test), make), step)
                except NotCompiledError:
                    self._stretches[body] = None
            if (results := (yield from iteration(step, carry))) is carry:
                return carry
            self._iterations[body] += 1
            carry, step = results, step + 1

    def _shard_map(self, params: dict[str, Any], inputs: Values, where: Where) -> Values:
        jaxpr, shards = params["jaxpr"], shards_of(params)
        runs = []
        for number, shard in enumerate(shards):
            parts = [
                self._move("shard_map", partial(_part, shard.block(spec, v.shape)), [v], where)
                for spec, v in zip(params["in_specs"], inputs, strict=True)
            ]
            runs.append(self._jaxpr(jaxpr, parts, _turn(where, "shard", number), shard))
        outputs = []
        columns = zip(*self._in_lockstep(runs, shards), strict=True)
        for spec, column in zip(params["out_specs"], columns, strict=True):
            shape = shards[0].whole(spec, column[0].shape)
            join = partial(assemble, shards, spec, shape)
            outputs.append(self._move("shard_map", join, column, where))
        return outputs

    def _in_lockstep(self, runs: list[_Steps], shards: list[Shard]) -> list[Values]:
        replies: list[Any] = [None] * len(runs)
        while True:
            meetings, finished = [], []
            for run, reply in zip(runs, replies, strict=True):
                try:
                    meetings.append(run.send(reply))
                except StopIteration as done:
                    finished.append(done.value)
            if not meetings:
                return finished
            if finished or any(each.params is not meetings[0].params for each in meetings):
                raise CannotRerunError(Obstacle.SHARDS_DIVERGE)
            replies = []
            for shard, (name, params, _, where) in zip(shards, meetings, strict=True):
                group, evaluate = collective(name, params, shard, shards)
                operands = [meetings[member].operand for member in group]
                data = evaluate(*(operand.data for operand in operands))
                replies.append(self.tape.add(name, operands, where, evaluate, data))


def _part(index: Any, whole: np.ndarray) -> list[Any]:
    return [np.array(whole[index])]  # a view would keep the whole in memory


def _stack(*rows: np.ndarray) -> list[Any]:
    return [np.stack(rows)]


def _keep(going: np.ndarray, old: np.ndarray, new: np.ndarray) -> list[Any]:
    return [np.where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)]
