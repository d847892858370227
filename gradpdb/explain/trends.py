"""What the history says: whether the gradient's norm jumped at once, or has been growing."""

import math
from statistics import median

from ..model import History

#: Less growth than this is noise.
_GROWN = 10
_FEWEST = 4


def trend_words(history: History) -> str | None:
    """None if the history is too short to tell."""
    known = [(each.number, norm) for each in history if (norm := each.gradient) is not None]
    earlier = [(number, norm) for number, norm in known[:-1] if 0 < norm < math.inf]
    if len(earlier) < _FEWEST:
        return None
    norms, now = [norm for _, norm in earlier], known[-1][1]
    start, lately = median(norms[: max(len(norms) // 3, 1)]), median(norms[-3:])
    if lately > _GROWN * start:
        since = next(number for number, norm in reversed(earlier) if norm <= 2 * start)
        return (
            f"A slow divergence: the gradient's norm has been growing since backward call {since}, "
            f"from about {start:.3g} to {norms[-1]:.3g} before the last one."
        )
    if not now < _GROWN * max(lately, norms[-1]):
        return (
            f"One bad step: the gradient's norm was about {lately:.3g} up to the last backward "
            f"call, which gave {now:.3g}."
        )
    return f"No sign of divergence: the gradient's norm is {now:.3g}, and was about {start:.3g}."
