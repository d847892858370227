"""Check the results of the program's outermost calls."""

import threading
from collections.abc import Callable
from typing import Any

import jax

from ...model import Finding
from ...runtime import session
from ...runtime.faults import contained, own_frames_hidden
from . import earlier, indexing, postponed, private, refusals
from .arrays import all_finite, is_inexact, on_host
from .calls import CheckedCall
from .examine import filtered
from .graph import plain_name


class _State(threading.local):
    """Where each thread is, among the calls that are checked."""

    #: Whether a call that will be checked is running, or gradpdb itself is.
    busy = False
    #: How many derivatives and jitted calls were made inside other calls.
    nested = 0


state = _State()


def is_outermost() -> bool:
    """Whether a call made now has concrete results that reach the program and are to be checked."""
    return _is_eager() and not session.ignoring()


def is_forgiven() -> bool:
    """Whether it would be, but for an ignored module. That may yet raise over an op's NaN."""
    return _is_eager() and session.ignored_module() is not None


def _is_eager() -> bool:
    return (
        not state.busy
        and private.is_top_level()
        and not session.pauses
        and session.options().checks_anything
    )


def run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    was_busy, state.busy = state.busy, True
    try:
        return function(*args, **kwargs)
    finally:
        state.busy = was_busy


def run_outermost(
    describe: Callable[[], CheckedCall], function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Make a call that is to be checked. If a library stops it, that may be for a NaN."""
    refusals.forget()
    try:
        return run(function, args, kwargs)
    except Exception as error:
        run(refusals.note, (error, describe), {})
        raise


def check(describe: Callable[[], CheckedCall], output: Any, checked: Any) -> None:
    """Raise or report if `checked`, the part of the output that counts, shows a failure."""
    options = session.options()
    finding = None
    state.busy = True
    try:
        if options.predicate is not None:  # what it raises is the user's own error
            finding = filtered(describe(), options)
        if finding is None and postponed.waiting:
            with contained("following a gradient to its guard"):
                finding = postponed.after_call(describe(), output)
        if (
            finding is None
            and (options.checks or not options.predicate)
            and not _is_finite(checked, describe)
        ):
            with contained("diagnosing a JAX call"):
                finding = postponed.examine_or_postpone(describe(), output, options)
    finally:
        state.busy = False
    if finding:
        try:
            with own_frames_hidden:
                session.arrived(finding)
        finally:
            del finding


def _is_finite(tree: Any, describe: Callable[[], CheckedCall]) -> bool:
    with contained("checking a JAX result"):
        try:
            return all_finite(jax.tree.leaves(tree))
        except jax.errors.JaxRuntimeError as error:  # the program meets it when it reads the result
            refusals.note(error, describe)
    return True


def follow_op(function: Any, args: Any, kwargs: Any, output: Any) -> None:
    """An eager op is never a failure, but what it makes may be passed to a call that fails."""
    results = output if type(output) in (list, tuple) else (output,)
    finding = None
    state.busy = True
    try:
        if postponed.waiting:
            with contained("following a gradient to its guard"):
                finding = postponed.after_op(jax.tree.leaves((args, kwargs)), results)
        for result in results:
            if type(result) is private.ArrayImpl and not is_inexact(result.dtype):
                if (tested := earlier.derived(args)) is not None:
                    earlier.remember(result, tested)
                continue
            # Reading a result on an accelerator would make every op wait for it.
            if type(result) is private.ArrayImpl and on_host(result) and not all_finite((result,)):
                with contained("following a non-finite value"):
                    name = plain_name(getattr(function, "__name__", "an op"))
                    inputs = jax.tree.leaves((args, kwargs))
                    origin = earlier.inherited(result, inputs, name)
                    if origin is None:
                        outside = indexing.in_call(name, args, kwargs)
                        origin = earlier.made_by(name, inputs, result, outside)
                    # A forgiven call that is not followed may have made what looks given.
                    if origin.how != "given" or not session.ignoring():
                        earlier.remember(result, origin)
    finally:
        state.busy = False
    if finding:
        try:
            with own_frames_hidden:
                session.arrived(finding)
        finally:
            del finding


def at_the_end() -> Finding | None:
    return run(postponed.at_the_end, (), {})  # type: ignore[no-any-return]
