"""What `model.Backend` asks for, for JAX."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

import jax
import jaxlib

from ...model import ArrayType, Finding, Graph, Holder, Membership, Node, TrainingRun, ValueHistory
from ...runtime import session
from . import FRAMEWORK as FRAMEWORK
from . import (
    arrays,
    checking,
    earlier,
    escapes,
    examine,
    jitted,
    postponed,
    private,
    refusals,
    starting_points,
    transforms,
)

# JAX's own messages name the user's lines, and must not take ours for them.
if private.CLEAN_TRACEBACKS.usable():
    private.hide_from_tracebacks(os.path.dirname(__file__))
    private.hide_from_source_info(os.path.dirname(__file__))


DIRECTORIES = (private.DIRECTORY, os.path.dirname(jaxlib.__file__))
MODULE_CALLS = ()
ARRAYS: dict[type, ArrayType] = {
    private.ArrayImpl: arrays.ArrayReader(),
    jax.Array: arrays.ArrayReader(),
}
HOLDERS: dict[type, Holder | None] = {private.ArrayImpl: earlier.hold_array}


def install(undo: ExitStack) -> None:
    undo.callback(earlier.forget)
    undo.callback(examine.forget)
    undo.callback(refusals.forget)
    undo.callback(postponed.forget)
    session.last_checks.append(checking.at_the_end)
    undo.callback(session.last_checks.remove, checking.at_the_end)
    private.OUTERMOST.usable()
    transforms.install(undo)
    if private.JITTED_CALLS.usable():
        jitted.install(undo)
    if private.EAGER_VALUES.usable():
        escapes.install(undo)


def explain(error: BaseException) -> Finding | None:
    # JAX's own exceptions are raised while tracing, with the user's frames in them.
    found = (checking.run(each.explain, (error,), {}) for each in (refusals, starting_points))
    return next(filter(None, found), None)


def history_of(value: object) -> ValueHistory | None:
    return escapes.history_of(value)


def running() -> tuple[Graph, Node] | None:
    return None  # a healthy backward pass is compiled and has no nodes


def locate(value: object, near: Sequence[object]) -> tuple[Graph, Node] | None:
    return None


def configure() -> None:
    """Each check reads the options when it runs."""


def enter_thread() -> None:
    """Recording is the same in every thread."""


def leave_thread() -> None:
    """Recording is the same in every thread."""


def membership() -> Membership | None:
    return None  # each process of a JAX job reports for itself


def training() -> TrainingRun | None:
    return None  # it has no optimizers or modules of its own
