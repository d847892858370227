"""Evaluate jaxprs one op at a time on one device, stepping into every call and loop.

The methods are generators so that the shards of a `shard_map` can take turns: each runs until it
yields a collective, and so shards may branch differently between two collectives.
"""

import re
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ...model.findings.doubts import CannotRerunError, Obstacle
from . import private
from .earlier import origin_of
from .marks import Marks
from .notes import note_p
from .primitives import evaluator, local, moved
from .shards import COLLECTIVES, Shard, assemble, collective, shards_of
from .tape import Tape, TapeValue, Turn, Where

_CALLS = (
    *("jit", "remat2", "eval_jaxpr", "call", "closed_call", "xla_metadata_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
)
#: Our own call, which adds no turn to the path.
PASTED = "gradpdb_pasted"
STEPPED_INTO = frozenset(
    {*_CALLS, PASTED, "scan", "while", "cond", "shard_map", "custom_linear_solve"}
)
#: The program has seen their effects once already.
SKIPPED = frozenset({"debug_callback", "debug_print", "inspect_sharding"})
_UNCHANGING = frozenset(
    {"sharding_constraint", "layout_constraint", "reshard", "device_put", "pvary", "name", "stage"}
)
_STATEFUL = frozenset({"new_ref", "empty_ref", "get", "swap", "addupdate", "freeze"})
_ECHOING = re.compile(r"_?(nan|median|quantile|percentile)")


class _Meeting(NamedTuple):
    """A collective at which one shard waits for the others."""

    name: str
    params: dict[str, Any]
    operand: TapeValue
    where: Where


_Steps = Generator[_Meeting, Sequence[TapeValue], Sequence[TapeValue]]


def refuse_effects(name: str) -> None:
    if name in _STATEFUL:
        raise CannotRerunError(Obstacle.USES_REFS)
    if name == "io_callback":
        raise CannotRerunError(Obstacle.USES_IO_CALLBACK)


def inside(where: Where, name_stack: Any) -> Where:
    """Take in the transformations that a name stack lists."""
    for entry in name_stack.stack:
        if type(entry) is private.Transform:
            if entry.name in ("jvp", "transpose"):
                transposed = where.transposed or entry.name == "transpose"
                where = where._replace(differentiated=True, transposed=transposed)
        elif entry.name == "rematted_computation":
            where = where._replace(transposed=False)
    return where


def _turn(where: Where, kind: Any, number: int = 0) -> Where:
    return where._replace(path=(*where.path, Turn(where.mark, kind, number)))


class Interpreter:
    """Evaluates jaxprs, and writes each op on a tape."""

    def __init__(self, tape: Tape, marks: Marks) -> None:
        self.tape = tape
        self._marks = marks
        #: By identity, the arrays that the program has in hand.
        self._known: dict[int, tuple[Any, TapeValue]] = {}

    def value_of(self, array: Any, where: Where | None = None) -> TapeValue:
        if id(array) not in self._known:
            value = TapeValue(local(array))
            value.source = array
            value.literal = not value.shape and (
                not isinstance(array, jax.Array) or (value.bad is not None and not origin_of(array))
            )
            if value.literal and where and value.bad is not None:
                scipy = where.internal.startswith(private.SCIPY_DIRECTORY)
                scipy |= bool(where.mark and where.mark.in_scipy)
                value.verdict = scipy or bool(where.internal and np.isnan(value.numbers))
            self.remember(array, value)
        return self._known[id(array)][1]

    def remember(self, array: Any, value: TapeValue) -> None:
        self._known[id(array)] = array, value

    def run(
        self, primitive: Any, params: dict[str, Any], inputs: list[TapeValue], where: Where
    ) -> Sequence[TapeValue]:
        try:
            meeting = next(self._step_into(primitive.name, params, inputs, where, None))
        except StopIteration as done:
            return done.value
        raise CannotRerunError(Obstacle.COLLECTIVE_OUTSIDE_MAP, meeting.name)

    def _jaxpr(self, closed: Any, inputs: Sequence[TapeValue], where: Where, shard: Any) -> _Steps:
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = map(self.value_of, getattr(closed, "consts", ()))
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *inputs), strict=True))

        def read(atom: Any, where: Where) -> TapeValue:
            return self.value_of(atom.val, where) if type(atom) is private.Literal else values[atom]

        for eqn in jaxpr.eqns:
            primitive, params, name = eqn.primitive, eqn.params, eqn.primitive.name
            if primitive is note_p:
                self.tape.note(read(eqn.invars[0], where), where.path, **params)
                continue
            if name in SKIPPED or (name == "io_callback" and not eqn.outvars):
                continue
            mark = self._marks.of(eqn.source_info.traceback, where.internal)
            here = inside(where._replace(mark=mark), eqn.source_info.name_stack)
            operands = [read(atom, here) for atom in eqn.invars]
            results: Sequence[TapeValue]
            if name in STEPPED_INTO:
                results = yield from self._step_into(name, params, operands, here, shard)
            elif name in _UNCHANGING:
                results = operands
            elif name in COLLECTIVES and any(type(a) is not int for a in params.get("axes", "?")):
                results = yield _Meeting(name, params, operands[0], here)
            elif name == "axis_index" and shard is not None:
                results = [TapeValue(np.asarray(shard.rank(params["axis_name"]), np.int32))]
            else:
                refuse_effects(name)
                evaluate = evaluator(primitive, params)
                data = evaluate(*(operand.data for operand in operands))
                results = self.tape.add(name, operands, here, evaluate, data)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(atom, where) for atom in jaxpr.outvars]

    def _step_into(
        self, name: str, params: dict[str, Any], inputs: list[TapeValue], where: Where, shard: Any
    ) -> _Steps:
        if name == PASTED:
            return (yield from self._jaxpr(params["jaxpr"], inputs, where, shard))
        if name == "scan":
            return (yield from self._scan(params, inputs, where, shard))
        if name == "while":
            return (yield from self._while(params, inputs, where, shard))
        if name == "shard_map":
            return self._shard_map(params, inputs, where)
        if name == "cond":
            jaxpr, inputs = params["branches"][int(inputs[0].data)], inputs[1:]
        elif name == "custom_linear_solve":
            sizes = params["const_lengths"]
            start = sizes.matvec + sizes.vecmat
            jaxpr = params["jaxprs"].solve
            inputs = inputs[start : start + sizes.solve] + inputs[sum(sizes) :]
        else:
            jaxpr = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
        if name == "jit":
            file = jaxpr.jaxpr.debug_info.func_filename or ""
            where = where._replace(internal=file if file.startswith(private.OP_DIRECTORIES) else "")
            if where.internal and _ECHOING.match(params["name"]):
                nans = (v for v in inputs if v.bad is not None and np.isnan(v.numbers).any())
                where = where._replace(echoing=next(nans, where.echoing))
        return (yield from self._jaxpr(jaxpr, inputs, _turn(where, "call"), shard))

    def _move(self, name: str, move: Any, inputs: Sequence[TapeValue], where: Where) -> TapeValue:
        data = moved(move, *(value.data for value in inputs))
        return self.tape.add(name, inputs, where, move, data, moves=True)[0]

    def _scan(
        self, params: dict[str, Any], inputs: list[TapeValue], where: Where, shard: Any
    ) -> _Steps:
        jaxpr, (fixed, carried) = params["jaxpr"], private.scan_sizes(params)
        consts, carry, rows = inputs[:fixed], inputs[fixed:][:carried], inputs[fixed + carried :]
        steps = range(params["length"])
        collected = {}
        for step in reversed(steps) if params["reverse"] else steps:
            row = [self._move("scan", partial(_part, step), [each], where) for each in rows]
            turn = _turn(where, "loop", step)
            results = yield from self._jaxpr(jaxpr, [*consts, *carry, *row], turn, shard)
            carry, collected[step] = list(results[:carried]), results[carried:]
        if not steps:
            empty = [jax.numpy.empty((0, *a.shape), a.dtype) for a in jaxpr.out_avals[carried:]]
            return [*carry, *map(TapeValue, empty)]
        columns = zip(*(collected[step] for step in steps), strict=True)
        return [*carry, *(self._move("scan", _stack, column, where) for column in columns)]

    def _while(
        self, params: dict[str, Any], inputs: list[TapeValue], where: Where, shard: Any
    ) -> _Steps:
        first = params["cond_nconsts"]
        last = first + params["body_nconsts"]
        tested, consts, carry = inputs[:first], inputs[first:last], inputs[last:]
        step = 0
        while True:
            turn = _turn(where, "loop", step)
            test = yield from self._jaxpr(params["cond_jaxpr"], [*tested, *carry], turn, shard)
            going = np.asarray(test[0].data)
            if not going.any():
                return carry
            results = yield from self._jaxpr(params["body_jaxpr"], [*consts, *carry], turn, shard)
            if not going.all():  # under vmap, an element that has finished keeps its carry
                pairs = zip(carry, results, strict=True)
                results = [self._move("while", partial(_keep, going), p, where) for p in pairs]
            carry = list(results)
            step += 1

    def _shard_map(
        self, params: dict[str, Any], inputs: list[TapeValue], where: Where
    ) -> list[TapeValue]:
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

    def _in_lockstep(self, runs: list[_Steps], shards: list[Shard]) -> list[Sequence[TapeValue]]:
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
    return [whole[index]]


def _stack(*rows: np.ndarray) -> list[Any]:
    return [np.stack(rows)]


def _keep(going: np.ndarray, old: np.ndarray, new: np.ndarray) -> list[Any]:
    return [np.where(going.reshape(going.shape + (1,) * (new.ndim - going.ndim)), new, old)]
