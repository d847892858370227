"""Is the norm over an optimizer's gradients far above its recent median?"""

import math
from collections import deque
from itertools import islice, pairwise, zip_longest
from operator import itemgetter

from .loss_terms import Terms

FIRST_UPDATES, FACTOR = 20, 100
_RECENT, _FEWEST = 50, 10
#: Recent norms are scattered if the third largest is this many times their median.
_SCATTERED = 3
#: A spike is also this many times the second largest of the run's first norms.
_OVER_FIRST, _OVER_FIRST_IF_SCATTERED = 2, 10
_RAMP = 8
_norm = itemgetter(0)


class Norms:
    """The recent gradient norms of one optimizer."""

    def __init__(self) -> None:
        self.updates = 0
        self._recent: deque[tuple[float, Terms]] = deque(maxlen=_RECENT)
        self._first: list[float] = []
        #: No norm up to this one can be a spike, so that most updates need no median.
        self._safe = 0.0

    def usual(self) -> float | None:
        return self._median()[0] if len(self._recent) >= _FEWEST else None

    def _median(self) -> tuple[float, Terms]:
        return sorted(self._recent, key=_norm)[len(self._recent) // 2]

    def judge(self, norm: float, terms: Terms) -> float | None:
        """Note an update. Returns the median if this norm is a spike beside it."""
        self.updates += 1
        if 0 < norm <= self._safe <= FACTOR * norm and len(self._first) == FIRST_UPDATES:
            self._recent.append((norm, terms))  # the usual update
            return None
        if not 0 < norm < math.inf:
            return None
        spiked_over = None
        is_due = self.updates > FIRST_UPDATES and len(self._recent) >= _FEWEST
        if is_due and norm > self._safe:
            usual, usual_terms = self._median()
            self._safe = FACTOR * min(map(_norm, self._recent))
            is_far = norm > FACTOR * usual  # only then are weights read, perhaps from a device
            if is_far and norm > FACTOR * usual * self._reweighting(terms, usual_terms):
                spiked_over = None if self._is_as_at_first(norm, usual) else usual
            elif is_far:  # another loss than before: its norms start afresh
                self._recent.clear()
                self._first.clear()
        if len(self._first) < FIRST_UPDATES:
            self._first.append(norm)
        self._safe = min(self._safe, FACTOR * norm)
        self._recent.append((norm, terms))
        return spiked_over

    def _is_as_at_first(self, norm: float, usual: float) -> bool:
        """A model that has converged has next to no gradient, so anything new is far above that.

        It may be a new target, or a sample that a classifier gets wrong while it is sure of most.
        """
        # Only the newer half, so that norms which fall fast do not count as scattered.
        newer = list(self._recent)[len(self._recent) // 2 :]
        is_scattered = sorted(map(_norm, newer))[-3] > _SCATTERED * usual
        factor = _OVER_FIRST_IF_SCATTERED if is_scattered else _OVER_FIRST
        return norm <= factor * sorted(self._first)[-2]

    def _reweighting(self, terms: Terms, usual: Terms) -> float:
        """By how much the program has turned one term up, beside the others.

        A weight that goes up and down from step to step is data, and excuses nothing.
        """
        lately = [each for _, each in islice(reversed(self._recent), _RAMP)][::-1]
        growths = []
        for weights in zip_longest(usual, *lately, terms, fillvalue=0.0):
            before, *course = map(float, weights)
            if course[-1]:
                is_steady = all(a <= b for a, b in pairwise(course))
                growths.append((course[-1] / before if before else math.inf, is_steady))
        least = min((growth for growth, _ in growths), default=math.inf)
        raised = [growth / least for growth, is_steady in growths if is_steady and least < math.inf]
        return max(raised, default=1.0)
