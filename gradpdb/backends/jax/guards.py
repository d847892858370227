"""Tell when the program has dealt with a bad value itself, so that it is no failure."""

import os
import sys
from collections.abc import Container, Iterator, Sequence
from itertools import islice

from . import libraries
from .places import callers
from .tape import Equation, Tape
from .walk import Element, first, trace

_MAGNITUDES = frozenset(
    {"reduce_sum", "reduce_max", "dot_general", "abs", "square", "integer_pow", "sqrt"}
)
_COLLECTING = frozenset(
    """broadcast_in_dim concatenate convert_element_type dynamic_update_slice reshape scatter
    select_n squeeze stack""".split()  # noqa: SIM905
)
_MOST_TESTS = 8
#: It is ignored for its search for a starting point, but every fit runs its model through it too.
_ALSO_ELSEWHERE = ("numpyro.infer.util",)


def is_logged_only(tape: Tape, way: Sequence[Element]) -> bool:
    """Whether a result is just a figure for the log, of a step that has tested its bad gradient.

    The gradient's size may be that after any such test. A value of the forward pass, such as the
    loss, only under `optax.apply_if_finite`: a test alone does not show that the step is skipped.
    Had the gradient got into the weights as well, they would be a failure in their own right.
    """
    cotangents = [at for at, each in enumerate(way) if each.is_cotangent]
    if cotangents:
        is_size = is_figure(way[cotangents[-1] + 1 :], _MAGNITUDES)
        return is_size and any(True for _ in _tests_of_gradients(tape))
    is_skipped = any(map(_is_under_guard, _tests_of_gradients(tape)))
    return is_skipped and is_figure(way) and not passed_a_guard(way)


def is_figure(way: Sequence[Element], made_by: Container[str] | None = None) -> bool:
    """Whether the way ends in one number, or in a collection of such, as of several steps."""
    found = False
    for each in way:
        op = each.value.op
        if op is None or op.moves:
            found |= made_by is None and not each.value.shape
            continue
        if len(each.value.shape) <= op.where.maps:
            found |= made_by is None or op.name in made_by
        elif op.name not in _COLLECTING:
            found = False
    return found


def passed_a_guard(way: Sequence[Element]) -> bool:
    return any(each.value.op and _is_under_guard(each.value.op) for each in way)


def _is_under_guard(op: Equation) -> bool:
    return any(libraries.is_in_guard(place.mark) for place in callers(op.place))


def _is_finiteness_test(op: Equation) -> bool:
    is_test = op.name == "is_finite" or (op.name == "ne" and op.inputs[0] is op.inputs[1])
    return is_test and op.inputs[0].has_bad


def _tests_of_gradients(tape: Tape) -> Iterator[Equation]:
    """The last few tests for being finite that a gradient has failed."""
    tests = (op for op in tape.ops[::-1] if _is_finiteness_test(op) and not op.where.transposed)
    for op in islice(tests, _MOST_TESTS):
        element = first(op.inputs[0], op.inputs[0].bad)
        if element and any(each.is_cotangent for each in trace(element)):
            yield op


def is_born_under(modules: Sequence[str], way: Sequence[Element]) -> bool:
    """Whether code of one of these modules was on the stack of the first op that had the value."""
    modules = [name for name in modules if name not in _ALSO_ELSEWHERE]
    files = filter(None, (getattr(sys.modules.get(name), "__file__", None) for name in modules))
    prefixes = tuple(file.removesuffix("__init__.py") for file in map(os.fspath, files))
    op = next((each.value.op for each in way if each.value.op and not each.value.op.moves), None)
    places = callers(op.place) if op and prefixes else []
    return any(shot.code.co_filename.startswith(prefixes) for p in places for shot in p.mark.shots)
