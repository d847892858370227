"""The settings of one recording scope, checked when they are given."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..model import Failure

CHECKS = ("nonfinite", "nan", "inf", "none")
DEFAULT_BUDGET = 16 * 2**20
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}

Predicate = Callable[[Any, tuple[Any, ...], tuple[Any, ...]], object]


@dataclass(frozen=True)
class Options:
    """What to check for, how much memory to use, and what to do on a failure."""

    check: str | Predicate = "nonfinite"
    budget: int = DEFAULT_BUDGET
    keep_going: bool = False
    #: Under `keep_going`, gets each failure in place of the raise, once per culprit line.
    on_kept: Callable[[Failure], None] | None = None

    def __post_init__(self) -> None:
        if not callable(self.check) and self.check not in CHECKS:
            raise ValueError(
                f"check must be one of {', '.join(map(repr, CHECKS))} or a function "
                f"(node, grad_in, grad_out) -> bool, not {self.check!r}"
            )

    @property
    def predicate(self) -> Predicate | None:
        return self.check if callable(self.check) else None

    @property
    def checks_values(self) -> bool:
        return self.check in ("nonfinite", "nan", "inf")

    def fails(self, nan: bool, inf: bool) -> bool:
        """Whether a value that holds NaN, inf or both counts as a failure."""
        return self.checks_values and (
            (nan and self.check != "inf") or (inf and self.check != "nan")
        )


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as `512MB`. Units are powers of 1024."""
    if isinstance(size, (int, float)) and not isinstance(size, bool):
        if size < 0 or not math.isfinite(size):
            raise ValueError(f"a budget must be a finite size of 0 or more, not {size!r}")
        return int(size)
    if not isinstance(size, str):
        raise TypeError(f"a budget is a number of bytes or text such as '512MB', not {size!r}")
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?", size.strip().lower())
    if match is None:
        raise ValueError(f"cannot read {size!r} as a size; write it like 512MB, 2GB or 0")
    return int(float(match[1]) * _UNITS[match[2] or ""])
