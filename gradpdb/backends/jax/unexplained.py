"""The finding for a bad result whose second run named no line."""

import math
import traceback
from typing import Any

import numpy as np

from ...explain import obstacle_words
from ...model import Finding, Site
from ...model.findings import doubts
from ...model.findings.doubts import CannotRerunError, Obstacle
from ...model.findings.finding import Doubt
from ...model.findings.values import Arrival, Target
from ...runtime.faults import say_once
from ...runtime.options import Options
from . import FRAMEWORK, earlier, jaxprs, private
from .arrays import floats
from .calls import CheckedCall, Leaf, badness
from .marks import is_users, read_traceback


def without_culprit(
    call: CheckedCall, leaves: list[Leaf], options: Options, doubt: Doubt
) -> Finding:
    failing = [leaf for leaf in leaves if options.fails(*badness(leaf.array))]
    leaf = max(failing, key=lambda leaf: badness(leaf.array)[0])
    is_gradient = leaf.role == "gradient"
    arrival = Arrival(
        place="gradient" if is_gradient else "result",
        value=math.nan if badness(leaf.array)[0] else math.inf,
        site=Site(call.stack),
        targets=(Target(leaf.label, "itself"),),
        function=call.name,
    )
    return Finding(
        framework=FRAMEWORK,
        kind="backward-nonfinite" if is_gradient else "forward-nonfinite",
        symptom=arrival,
        doubt=doubt,
        call=call.stack if is_gradient else (),
    )


def obstacle_of(error: Exception) -> CannotRerunError:
    if isinstance(error, CannotRerunError):
        return error
    return CannotRerunError(
        Obstacle.RAISED, traceback.format_exception_only(error)[0].splitlines()[0]
    )


def not_rerun(
    call: CheckedCall, leaves: list[Leaf], options: Options, why: CannotRerunError
) -> Finding | None:
    """A bad gradient or a NaN is a failure, unless there is a sign that the NaN is meant."""
    failing = [leaf for leaf in leaves if _is_failure(leaf, call, options)]
    if failing:
        doubt = doubts.CannotInterpret(call.name, why.obstacle, why.detail)
        return without_culprit(call, failing, options, doubt)
    say_once(
        f"{call.name} returned NaN or inf, maybe on purpose; {call.name} could not be run again "
        f"op by op: {obstacle_words(why.obstacle, why.detail)}"
    )
    return None


def _is_failure(leaf: Leaf, call: CheckedCall, options: Options) -> bool:
    nan, inf = badness(leaf.array)
    if leaf.role == "gradient":
        return options.fails(nan, inf)
    if not options.fails(nan, False):
        return False
    is_passed_on = any(_is_placeholder(each, leaf.array) for _, each in call.inputs())
    return not is_passed_on and not (call.jaxpr and _writes_nan(call.jaxpr()))


def _is_placeholder(argument: Any, result: Any) -> bool:
    """Whether an argument had NaN wherever the result has, as a buffer being filled does."""
    if getattr(argument, "shape", None) != getattr(result, "shape", ()):
        return False
    if (origin := earlier.origin_of(argument)) is not None and origin.how == "made":
        return False
    before, after = floats(argument), floats(result)
    if before is None or after is None:  # it was donated, and only its origin is left
        return origin is not None
    return bool(np.all(np.isnan(before) | ~np.isnan(after)))


def _writes_nan(jaxpr: Any) -> bool:
    """Whether a line of the user's own hands a literal NaN to an op."""
    for eqn in jaxprs.equations(jaxpr):
        literals = (floats(each.val) for each in eqn.invars if type(each) is private.Literal)
        if eqn.source_info.traceback and any(x is not None and np.isnan(x).any() for x in literals):
            mark = read_traceback(eqn.source_info.traceback)
            if mark.shots and is_users(mark.shots[-1]):
                return True
    return False
