"""The rules of blame for a NaN or an inf, the same for every framework."""

from collections.abc import Sequence

from ..model.findings import values as v
from ..model.findings.finding import Event

#: Births that only say where the evidence ends.
_NO_CAUSE = (v.MaybeMade, v.Received, v.BadWeight, v.Unexplained)


def culprit_position(chain: Sequence[type[Event]], loss_is_finite: bool) -> int | None:
    """Which event in the life of one element is to blame. The chain begins with its birth."""

    def first(*wanted: type[Event]) -> int:
        return next((n for n, each in enumerate(chain) if each in wanted), 0)

    birth = chain[0]
    if birth is v.Written:  # a mask is innocent of what later ops make of it
        return first(v.Turned, v.Derivative) or first(v.Used)
    if birth is v.Entered and loss_is_finite:  # the loss left it out, so the use is what is wrong
        return first(v.Used) or first(v.Turned, v.Derivative)
    return None if birth in _NO_CAUSE else 0


def culprit(events: Sequence[Event], loss_is_finite: bool) -> v.BadValue | None:
    """The same for a whole trail, which may have other events between those of the element."""
    chain = [each for each in events if isinstance(each, v.BadValue)]
    position = culprit_position([type(each) for each in chain], loss_is_finite)
    return None if position is None else chain[position]


def overflowing_share(shares: Sequence[float], largest_finite: float) -> int:
    """Of finite gradients in the order they were added, the one at which the sum overflowed.

    If these numbers do not show an overflow, as when some were not kept, it is the largest.
    """
    total = 0.0
    for position, share in enumerate(shares):
        total += share
        if abs(total) > largest_finite:
            return position
    return max(reversed(range(len(shares))), key=lambda position: abs(shares[position]))
