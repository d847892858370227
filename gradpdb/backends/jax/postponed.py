"""Let a bad gradient wait for `optax.apply_if_finite`, where that runs in a later call.

It waits only while the program has such a guard. It is dropped once the guard has skipped that
very gradient, and is a failure in every other case.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from ...model import Finding, blamed_frame
from ...runtime import session
from ...runtime.faults import say
from ...runtime.options import Options
from . import earlier, guards, jaxprs, libraries
from .blame import bad_elements
from .calls import CheckedCall, badness, program_stack
from .examine import as_birth, differentiates, examine, memory_of
from .isolation import one_device
from .marks import read_traceback
from .rerun import rerun
from .walk import find_made, trace

#: A gradient waits through this many checked calls, and for this many other bad gradients.
MOST_CALLS, _MOST_WAITING = 1000, 8


class _Gradient:
    """The bad result of one call, with the arrays that have been computed from it."""

    def __init__(self, call: CheckedCall, diagnose: Callable[[], Finding | None]) -> None:
        self.diagnose, self.calls = diagnose, 0
        self.origins = [earlier.Origin("made", self._birth)]
        #: Whether an eager guard has tested it. That may still give up, a few ops later.
        self.is_tested = False
        frame = blamed_frame(call.stack)
        where = f" at {frame.where}" if frame else ""
        text = f"gradpdb: {call.name} gave a NaN or inf{where}, and no apply_if_finite skipped it"
        #: For a program that ends otherwise than well.
        self.notice = weakref.finalize(self, say, text)

    def _birth(self) -> earlier.EarlierBirth | None:
        finding = self.diagnose()
        return as_birth(finding) if finding else None

    def is_among(self, arrays: Iterable[Any]) -> bool:
        births = [origin.birth for origin in map(earlier.origin_of, arrays) if origin]
        return any(origin.birth in births for origin in self.origins)

    def drop(self) -> None:
        """Its arrays may live on in a log, and must not keep the call's arguments alive."""
        waiting.remove(self)
        self.notice.detach()
        self.diagnose = lambda: None


waiting: list[_Gradient] = []
_guarded: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()


def forget() -> None:
    _drop_tested()
    for each in list(waiting):
        each.notice()
        each.drop()


def examine_or_postpone(call: CheckedCall, output: Any, options: Options) -> Finding | None:
    """For a call with a bad result."""
    if not _may_reach_a_guard(call):
        return examine(call, output, options)
    diagnose, memory = cache(partial(examine, call, output, options)), memory_of(call.function)
    inputs = [array for _, array in call.inputs()]
    if spoiling := next((each for each in waiting if each.is_among(inputs)), None):
        return diagnose() and (_fail(spoiling) or diagnose())  # it has got into the weights
    # What a function reads besides its arguments may change, so its first gradient gets the second
    # run at once. Later ones are likely to be skipped too, and get it only if they fail.
    if memory.has_waited and not options.keep_donation:
        call.take_names_from(program_stack())
    elif not (diagnose() and libraries.has_guard()):
        return diagnose()
    memory.has_waited = True
    waiting.append(gradient := _Gradient(call, diagnose))
    for leaf in call.results(output):
        if any(badness(leaf.array)):
            earlier.remember(leaf.array, gradient.origins[0])
    return _fail(waiting[0]) if len(waiting) > _MOST_WAITING else None


def after_call(call: CheckedCall, output: Any) -> Finding | None:
    """For each checked call while a gradient waits."""
    _drop_tested()
    inputs = [array for _, array in call.inputs()]
    given = [each for each in waiting if each.is_among(inputs)]
    if given and _holds_guard(call):
        if not _was_skipped(call, output):
            return _fail(given[0])
        for each in given:
            each.is_tested = True
        _drop_tested()
    else:
        _join(given)
    for each in waiting:
        each.calls += 1
    return _fail(waiting[0]) if waiting and waiting[0].calls > MOST_CALLS else None


def after_op(inputs: list[Any], results: Iterable[Any]) -> Finding | None:
    """For each eager op while a gradient waits."""
    if not (given := [each for each in waiting if each.is_among(inputs)]):
        return None
    if not libraries.is_guard_running():
        _join([each for each in given if not each.is_tested])
    elif any(any(badness(result)) for result in results):
        return _fail(given[0])  # the guard has given up
    else:
        for each in given:
            each.is_tested = True
    return None


def at_the_end() -> Finding | None:
    _drop_tested()
    finding = None
    while waiting and finding is None:
        finding = _fail(waiting[0])
    return finding


def _fail(gradient: _Gradient) -> Finding | None:
    finding = gradient.diagnose()
    # One failure speaks for those that came after it.
    for each in list(waiting) if finding and not session.options().keep_going else [gradient]:
        each.drop()
    gradient.diagnose = lambda: finding  # for a program that goes on with its NaN
    return finding


def _drop_tested() -> None:
    for each in [each for each in waiting if each.is_tested]:
        each.drop()


def _join(gradients: list[_Gradient]) -> None:
    """Gradients that are accumulated share one fate."""
    for each in gradients[1:]:
        gradients[0].origins += each.origins
        each.drop()


def _may_reach_a_guard(call: CheckedCall) -> bool:
    if not libraries.may_have_guard():
        return False
    if call.jaxpr is None:
        return call.split is not None
    return differentiates(call.jaxpr()) and not _holds_guard(call)


def _holds_guard(call: CheckedCall) -> bool:
    if call.jaxpr is None:
        return False
    if (jaxpr := call.jaxpr()) not in _guarded:
        tests = (eqn for eqn in jaxprs.equations(jaxpr) if eqn.primitive.name == "is_finite")
        tracebacks = filter(None, (eqn.source_info.traceback for eqn in tests))
        _guarded[jaxpr] = any(map(libraries.is_in_guard, map(read_traceback, tracebacks)))
    return _guarded[jaxpr]


def _was_skipped(call: CheckedCall, output: Any) -> bool:
    """Whether the gradient has left a jitted update as nothing but figures for a log."""
    if not any(any(badness(leaf.array)) for leaf in call.results(output)):
        return True
    with suppress(Exception):  # then nothing speaks for it
        run = rerun(call.again, "cached")
        with one_device():
            find_made(run.tape)
            values = (run.value_of(leaf.array) for leaf in call.results(run.output))
            ways = [trace(element) for value in values for element in bad_elements(value)]
            return all(guards.is_figure(way) and not guards.passed_a_guard(way) for way in ways)
    return False
