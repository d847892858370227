"""Carry variables through JAX's transformations, from a trace to the run of its jaxpr.

A snapshot has a `Slot` in place of each tracer. The `note` primitive takes that tracer and has an
effect, so no transformation drops it, and the interpreter files its value under the slot's key.
"""

import itertools
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir

from ...model import Absent, describe
from . import private

_MOST_ITEMS = 4096
_DEPTH = 8
_ATOMS = (type(None), bool, int, float, str, type)

note_p = private.Primitive("gradpdb_note")
note_p.multiple_results = True
note_p.def_effectful_abstract_eval(lambda aval, **params: ([], {private.debug_effect}))
# A library's primitive may evaluate a jaxpr of the user's by itself.
note_p.def_impl(lambda value, **params: [])
mlir.register_lowering(note_p, lambda context, value, **params: [])
# Arguments of any mesh may meet here, as they do in a Python frame.
note_p.skip_canonicalization = True


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    return note_p.bind(*primals, **params), []


def _linearize(*settings_and_primal: Any, **params: Any) -> Any:
    residuals = ((), None) if private.HAS_STRUCTURED_RESIDUALS else ((),)
    return note_p.bind(settings_and_primal[-1], **params), [], *residuals, lambda *_: []


def _batch(axis_data: Any, values: Any, batched: Any, *, label: Any, axes: Any) -> Any:
    return note_p.bind(*values, label=label, axes=(*batched, *axes)), []


def _prune(*settings_and_eqn: Any) -> Any:
    """Flax prunes a jaxpr to learn what its results depend on: a note must not count there."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename.startswith(private.DIRECTORY):
        called, frame = frame.f_code.co_name, frame.f_back
    return ([False], None) if called.startswith("dce_jaxpr") else ([True], settings_and_eqn[-1])


if not private.VARIABLES.missing:
    private.pruning_rules[note_p] = _prune
    private.jvp_rules[note_p] = _jvp
    private.linearize_rules[note_p] = _linearize
    private.transpose_rules[note_p] = lambda cotangents, value, **params: None
    private.batching_rules[note_p] = _batch
    private.remat_rules[note_p] = partial(private.debug_remat_rule, primitive=note_p)


_keys: dict[int, tuple[Any, int]] = {}
_serials = itertools.count()


def key_of(tracer: Any) -> int:
    """A number that no other tracer ever has. Holding a tracer would hold its array too."""
    if (identity := id(tracer)) not in _keys:
        _keys[identity] = weakref.ref(tracer, partial(_keys.pop, identity)), next(_serials)
    return _keys[identity][1]


class Slot(NamedTuple):
    """Stands for a traced variable, whose value is known only once the jaxpr runs."""

    key: int
    label: str


class _Container(NamedTuple):
    """A list, tuple or dict that may have slots in it."""

    cls: type
    keys: list[Any] | None
    items: list[Any]


class _Tree(NamedTuple):
    """Any other pytree that has slots in it."""

    structure: Any
    leaves: list[Any]


def freeze(value: Any, tracers: list[Any], depth: int = 0) -> Any:
    """A copy of a variable with slots for its tracers, which are added to `tracers`."""
    cls = type(value)
    if cls in _ATOMS:
        return value
    if issubclass(cls, private.Tracer):
        aval = value.aval
        if not hasattr(aval, "weak_type") or hasattr(aval, "inner_aval"):
            return Absent(f"traced {aval}")
        tracers.append(value)
        return Slot(key_of(value), describe(str(aval.dtype), aval.shape))
    if cls in (list, tuple, dict):
        if depth >= _DEPTH or len(value) > _MOST_ITEMS:
            return value
        items = list(value.values() if cls is dict else value)
        frozen = [freeze(item, tracers, depth + 1) for item in items]
        return _Container(cls, list(value) if cls is dict else None, frozen)
    with suppress(Exception):  # flattening runs the class's own code, maybe on a half-built object
        if jax.tree_util.is_tree_node(cls):
            leaves, structure = jax.tree.flatten(value)
            if any(isinstance(leaf, private.Tracer) for leaf in leaves):
                return _Tree(structure, [freeze(leaf, tracers, _DEPTH) for leaf in leaves])
    return value


def thaw(frozen: Any, fill: Callable[[Slot], Any]) -> Any:
    cls = type(frozen)
    if cls is Slot:
        return fill(frozen)
    if cls is _Container:
        items = [thaw(item, fill) for item in frozen.items]
        return frozen.cls(items if frozen.keys is None else zip(frozen.keys, items, strict=True))
    if cls is _Tree:
        leaves = [thaw(leaf, fill) for leaf in frozen.leaves]
        with suppress(Exception):  # a class that checks its fields may refuse an `Absent`
            return frozen.structure.unflatten(leaves)
        return leaves
    return frozen
