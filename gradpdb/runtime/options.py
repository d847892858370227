"""The settings of one recording scope, checked when they are given."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..model import Failure

#: The failures that raise nothing and make no NaN.
SILENT = ("no-gradient", "wrong-gradient", "spike")
CHECKS = ("nonfinite", "nan", "inf", "output", *SILENT, "all", "none")
#: Samplers that reject a proposal whose density or gradient is not finite, and go on.
KNOWN_SAMPLERS = (
    *("pyro.infer.mcmc", "hamiltorch", "blackjax"),
    *("numpyro.infer.mcmc", "numpyro.infer.hmc", "numpyro.infer.util"),
)
DEFAULT_BUDGET = 16 * 2**20
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}

Predicate = Callable[[Any, tuple[Any, ...], tuple[Any, ...]], object]
#: Names with commas between them, a predicate, or a list of either.
Check = str | Predicate | Sequence[str | Predicate]


@dataclass(frozen=True)
class Options:
    """What to check for, how much memory to use, and what to do on a failure."""

    check: Check = "nonfinite"
    budget: int = DEFAULT_BUDGET
    keep_going: bool = False
    #: Under `keep_going`, gets each failure in place of the raise, once per culprit line.
    on_kept: Callable[[Failure], None] | None = None
    #: While code of one of these modules is on the stack, NaN and inf are no failure.
    ignore: tuple[str, ...] = KNOWN_SAMPLERS
    #: Whether JAX's jitted functions still donate, so that such a call cannot be run again.
    keep_donation: bool = False
    #: `check`, taken apart.
    checks: frozenset[str] = field(init=False)
    predicate: Predicate | None = field(init=False)

    def __post_init__(self) -> None:
        checks, predicate = parse_check(self.check)
        object.__setattr__(self, "checks", checks)
        object.__setattr__(self, "predicate", predicate)

    @property
    def checks_anything(self) -> bool:
        return bool(self.checks or self.predicate)

    @property
    def checks_values(self) -> bool:
        return "nan" in self.checks or "inf" in self.checks

    def fails(self, nan: bool, inf: bool) -> bool:
        """Whether a loss or a gradient that holds NaN, inf or both counts as a failure."""
        return (nan and "nan" in self.checks) or (inf and "inf" in self.checks)


def parse_check(check: Check) -> tuple[frozenset[str], Predicate | None]:
    """The single checks that are meant, and the predicate if there is one."""
    parts = list(check) if isinstance(check, list | tuple) else [check]
    predicates = [each for each in parts if callable(each)]
    names = [
        name.strip() if isinstance(name, str) else name
        for part in parts
        if not callable(part)
        for name in (part.split(",") if isinstance(part, str) else [part])
    ]
    if unknown := [name for name in names if name not in CHECKS] or ([check] if not parts else []):
        raise ValueError(
            f"check must be one of {', '.join(map(repr, CHECKS))} or a function "
            f"(node, grad_in, grad_out) -> bool, or several of those, not {unknown[0]!r}"
        )
    if "none" in names and len(names) + len(predicates) > 1:
        raise ValueError("the check 'none' cannot go with others")
    if len(predicates) > 1:
        raise ValueError("check takes one function at most: join yours with `or`")
    groups = {"nonfinite": ("nan", "inf"), "all": ("nan", "inf", "output", *SILENT), "none": ()}
    checks = frozenset(each for name in names for each in groups.get(str(name), (str(name),)))
    return checks, predicates[0] if predicates else None


def parse_ignore(modules: str | Sequence[str]) -> tuple[str, ...]:
    """The modules that are named, and the known samplers."""
    names = list(modules) if isinstance(modules, list | tuple | set) else [modules]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"ignore takes the names of modules, not {name!r}")
        if not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{name!r} is not the name of a module, such as pyro.infer")
    return (*KNOWN_SAMPLERS, *map(str, names))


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
