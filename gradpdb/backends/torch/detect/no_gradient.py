"""Which of an optimizer's parameters have had no gradient at any of its first updates?"""

import math
from collections.abc import Collection

from torch import Tensor

from ..compat import memory
from ..record.gauges import read
from ..tensors import PLAIN_TYPES, floats, widened

#: Zero-initialised layers wake one another within a few updates, and idle experts get their turn.
UPDATES = 20


def starving(parameters: list[Tensor], so_far: Collection[int] | None) -> list[Tensor]:
    """At an update. `so_far` has the ids of those that starved at all earlier ones, if any.

    Call it under `quiet`.
    """
    suspects = [
        each
        for each in parameters
        if each.requires_grad and each.numel() and (so_far is None or id(each) in so_far)
    ]
    # One rank's shard of a gradient may be zero while the whole is not.
    readable = {
        id(each): widened(gradient)
        for each in suspects
        if type(each.grad) in PLAIN_TYPES and (gradient := floats(each.grad)) is not None
    }
    # The largest magnitude, since the square of a tiny gradient rounds to zero.
    peaks = read(memory.foreach_norm(list(readable.values()), math.inf)) if readable else []
    zero = {key for key, peak in zip(readable, peaks, strict=True) if peak == 0}
    return [each for each in suspects if each.grad is None or id(each) in zero]
