"""What sorts of equation a jaxpr has, and what can be told of it without running it."""

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from . import private
from .notes import note_p
from .shards import COLLECTIVES

_T = TypeVar("_T")

#: Our own call, which adds no turn to the path.
PASTED = "gradpdb_pasted"
#: Those that run one jaxpr once.
CALLS = frozenset(
    {
        *("jit", "remat2", "eval_jaxpr", "call", "closed_call", "xla_metadata_call", PASTED),
        *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_linear_solve"),
    }
)
STEPPED_INTO = CALLS | {"scan", "while", "cond", "shard_map"}
#: The program has seen their effects once already.
SKIPPED = frozenset({"debug_callback", "debug_print", "inspect_sharding"})
UNCHANGING = frozenset(
    {"sharding_constraint", "layout_constraint", "reshard", "device_put", "pvary", "name", "stage"}
)
STATEFUL = frozenset({"new_ref", "empty_ref", "get", "swap", "addupdate", "freeze"})
_NOT_ON_ONE_DEVICE = COLLECTIVES | {"shard_map", "axis_index"}


def callee(name: str, params: dict[str, Any], operands: Sequence[_T]) -> tuple[Any, list[_T]]:
    """The jaxpr that one of `CALLS` runs, and those of its operands that it passes on."""
    if name == "custom_linear_solve":
        sizes = params["const_lengths"]
        start = sizes.matvec + sizes.vecmat
        passed = [*operands[start : start + sizes.solve], *operands[sum(sizes) :]]
        return params["jaxprs"].solve, passed
    jaxpr = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
    return jaxpr, list(operands)


def tested(params: dict[str, Any], carry: Sequence[_T]) -> list[_T]:
    """Those parts of the carry of a `while` that its condition reads."""
    jaxpr = params["cond_jaxpr"].jaxpr
    read = {id(atom) for eqn in jaxpr.eqns if not is_passed_over(eqn) for atom in eqn.invars}
    pairs = zip(jaxpr.invars[params["cond_nconsts"] :], carry, strict=True)
    return [value for variable, value in pairs if id(variable) in read]


def op_file(jitted: Any) -> str:
    """For the jaxpr of a function of JAX's that a program sees as one op, that function's file."""
    file = jitted.jaxpr.debug_info.func_filename or ""
    return file if file.startswith(private.OP_DIRECTORIES) else ""


def is_passed_over(eqn: Any) -> bool:
    name = eqn.primitive.name
    return eqn.primitive is note_p or name in SKIPPED or (name == "io_callback" and not eqn.outvars)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Those of the jaxpr and of all that lie in it. One that is used twice gives its own once."""
    waiting = [getattr(jaxpr, "jaxpr", jaxpr)]
    seen: set[int] = set()
    while waiting:
        for eqn in waiting.pop().eqns:
            yield eqn
            inner = [each for each in private.inner_jaxprs(eqn.params) if id(each) not in seen]
            seen.update(map(id, inner))
            waiting += inner


_calling_back: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def calls_back(closed: Any) -> bool:
    jaxpr = getattr(closed, "jaxpr", closed)
    if jaxpr not in _calling_back:
        names = (eqn.primitive.name for eqn in equations(jaxpr))
        _calling_back[jaxpr] = "pure_callback" in names
    return _calling_back[jaxpr]


class Size(NamedTuple):
    """What one run of a jaxpr would put on a tape, if each `while` in it ran once."""

    ops: int
    bytes: int
    #: Whether it can be compiled by itself, and run again with no effect.
    stands_alone: bool


_sizes: "weakref.WeakKeyDictionary[Any, Size]" = weakref.WeakKeyDictionary()


def size_of(closed: Any) -> Size:
    jaxpr = getattr(closed, "jaxpr", closed)
    if jaxpr not in _sizes:
        _sizes[jaxpr] = _total([_size(eqn) for eqn in jaxpr.eqns if not is_passed_over(eqn)])
    return _sizes[jaxpr]


def _total(sizes: Sequence[Size], times: int = 1) -> Size:
    ops, nbytes = sum(each.ops for each in sizes), sum(each.bytes for each in sizes)
    return Size(times * ops, times * nbytes, all(each.stands_alone for each in sizes))


def _size(eqn: Any) -> Size:
    name = eqn.primitive.name
    alone = name not in _NOT_ON_ONE_DEVICE and name not in STATEFUL and name != "io_callback"
    if name not in STEPPED_INTO:
        return Size(1, sum(bytes_of(each.aval) for each in eqn.outvars), alone)
    inner = [size_of(each) for each in private.inner_jaxprs(eqn.params)]
    return _total([*inner, Size(0, 0, alone)], eqn.params["length"] if name == "scan" else 1)


def bytes_of(array: Any) -> int:
    """Of an array or its type. Nothing for a token."""
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "dtype") else 0
