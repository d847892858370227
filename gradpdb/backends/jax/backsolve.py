"""Find the forward step for an op that Diffrax's `BacksolveAdjoint` ran.

That solves an equation of its own, backwards and with other steps. What the two solves share is the
time, so the step to name is the forward one that covers the op's time.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import libraries
from .places import Batch, ForwardStep, callers, frame_of
from .tape import Execution, Path, Shot, Tape


def forward_step(tape: Tape, place: Execution | None, batch: Batch) -> ForwardStep | None:
    """None if the op is not in such a solve, or if the variables that tell are not known."""
    chain = callers(place)
    rules = [at for at, each in enumerate(chain) if libraries.solves_backwards(each.mark)]
    if not rules or rules[-1] + 1 == len(chain):
        return None
    shots = [(shot, path) for mark, path in reversed(chain[: rules[-1] + 1]) for shot in mark.shots]
    with suppress(StopIteration, KeyError, TypeError, ValueError):
        shot, path = next(each for each in shots if libraries.orients_time(each[0].code))
        time = float(frame_of(tape, shot, path, batch).locals["t"])
        solve = chain[rules[-1] + 1]
        state_at = _forward_states(tape, solve, batch)
        if (number := _last(lambda step: _has_begun(state_at(step), time))) is not None:
            return ForwardStep(number, solve.mark.nesting)
    return None


def _forward_states(tape: Tape, solve: Execution, batch: Batch) -> Callable[[int], Any]:
    """Gives the solver's state before any step of the forward pass of that call."""
    shot, path = next(filter(None, (_stepping(op.place, solve) for op in tape.ops)))
    at = max(at for at, turn in enumerate(path) if turn.kind == "loop")

    def state_at(step: int) -> Any:
        there = (*path[:at], path[at]._replace(number=step), *path[at + 1 :])
        return frame_of(tape, shot, there, batch).locals["state"]

    return state_at


def _stepping(place: Execution | None, solve: Execution) -> tuple[Shot, Path] | None:
    if place is None or not libraries.takes_a_step(place.mark.shots[-1].code):
        return None
    chain = callers(place)
    if solve not in chain or any(libraries.solves_backwards(each.mark) for each in chain):
        return None
    return place.mark.shots[-1], place.path


def _has_begun(state: Any, time: float) -> bool:
    """Whether the step was taken, and from that time or before. Under `vmap` it may be idle."""
    try:
        start, end = float(state.tprev), float(state.tnext)
    except (AttributeError, TypeError):  # the loop had ended
        return False
    return start < end and start <= time + 1e-3 * (end - start)


def _last(holds: Callable[[int], bool]) -> int | None:
    """Of the numbers from 0 on for which it holds. A rejected step starts where the next does."""
    if not holds(0):
        return None
    low, high = 0, 1
    while holds(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
