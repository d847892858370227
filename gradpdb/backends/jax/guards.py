"""Tell when the program has dealt with a bad value itself, so that it is no failure."""

import os
import sys
from collections.abc import Sequence
from itertools import islice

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
    """Whether a result is just the size of a gradient, which the step has tested for being finite.

    That is a step under `optax.apply_if_finite`. Had the gradient got into the weights as well,
    they would be a failure in their own right.
    """
    return _is_size_of_gradient(way) and _gradient_was_tested(tape)


def _is_size_of_gradient(way: Sequence[Element]) -> bool:
    last = max((at for at, each in enumerate(way) if each.is_cotangent), default=len(way))
    is_size = False
    for each in way[last + 1 :]:
        if (op := each.value.op) is None or op.moves:
            continue
        maps = op.place.mark.nesting.count("map") if op.place else 0
        is_scalar = len(each.value.shape) <= maps
        if is_scalar and op.name in _MAGNITUDES:
            is_size = True
        elif not is_scalar and op.name not in _COLLECTING:
            is_size = False
    return is_size


def _is_finiteness_test(op: Equation) -> bool:
    is_test = op.name == "is_finite" or (op.name == "ne" and op.inputs[0] is op.inputs[1])
    return is_test and op.inputs[0].has_bad


def _gradient_was_tested(tape: Tape) -> bool:
    tests = (op for op in tape.ops[::-1] if _is_finiteness_test(op) and not op.where.transposed)
    tested = (first(op.inputs[0], op.inputs[0].bad) for op in islice(tests, _MOST_TESTS))
    return any(each.is_cotangent for element in tested if element for each in trace(element))


def is_born_under(modules: Sequence[str], way: Sequence[Element]) -> bool:
    """Whether code of one of these modules was on the stack of the first op that had the value."""
    modules = [name for name in modules if name not in _ALSO_ELSEWHERE]
    files = filter(None, (getattr(sys.modules.get(name), "__file__", None) for name in modules))
    prefixes = tuple(file.removesuffix("__init__.py") for file in map(os.fspath, files))
    op = next((each.value.op for each in way if each.value.op and not each.value.op.moves), None)
    places = callers(op.place) if op and prefixes else []
    return any(shot.code.co_filename.startswith(prefixes) for p in places for shot in p.mark.shots)
