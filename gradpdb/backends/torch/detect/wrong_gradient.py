"""Does what a custom backward returned agree with the slopes of its forward?

A gradient times a direction of its input must equal the incoming gradient times the change of the
results along that direction.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ....model.findings.training import Unfaulted
from ..replay.slopes import Probe, Results, Slope

#: Fast approximations, and activations that were saved with fewer bits, are off by less.
_TOLERANCE, _TOLERANCE_IN_HALF = 0.05, 0.15
#: A backward that hands its gradient on unchanged, as past added noise, may be off by this much.
_NEARLY_IDENTITY = 0.3


class Mistake(NamedTuple):
    """The fields are those of `Disagreed` and `Returned`, with positions for names."""

    position: int
    how: Literal["sign", "factor", "order", "transposed", "missing", "other"]
    amount: float
    claimed: float
    measured: float
    other_position: int | None = None


class Claim(NamedTuple):
    """One run of the backward."""

    #: One for each result of the forward.
    incoming: Results
    #: By the position of each argument that is a tensor.
    returned: Mapping[int, Tensor | None]
    #: The positions at which a None cannot be meant as a `detach`.
    needed: frozenset[int]


def compare(probe: Probe, claim: Claim) -> Mistake | Unfaulted:
    """Call it under `quiet`."""
    surrogates = (claim.returned.get(position) for position in probe.flat)
    if any(each is not None and each.any() for each in surrogates):
        return Unfaulted.STEPS  # a surrogate reaches the other inputs too, as a learned step size
    if any(_passes_through(probe, claim, position) for position in probe.slopes):
        return Unfaulted.IDENTITY
    gives_none = all(claim.returned.get(position) is None for position in probe.slopes)
    for position, slopes in probe.slopes.items():
        if claim.returned.get(position) is None and not (gives_none or position in claim.needed):
            continue
        if (mistake := _Truth(position, slopes, claim).mistake()) is not None:
            return mistake
    return Unfaulted.AGREES


class _Truth:
    """For one input: what its gradient must give along each direction, and how exactly."""

    def __init__(self, position: int, slopes: list[Slope], claim: Claim) -> None:
        self._position, self._slopes, self._claim = position, slopes, claim
        incoming, given = claim.incoming, claim.returned.get(position)
        self._measured = [_dot(incoming, each.change) for each in slopes]
        limits = [torch.finfo(each.dtype) for each in (*incoming, given) if each is not None]
        eps = max((each.eps for each in limits), default=0.0)
        tiny = max((each.tiny for each in limits), default=0.0)
        self._share = _TOLERANCE_IN_HALF if eps > 1e-4 else _TOLERANCE
        sizes = [None if each is None else each.abs() for each in incoming]
        self._noise = math.hypot(
            *(
                3 * abs(_dot(incoming, each.error))
                + _dot(sizes, each.kink)
                + max(8 * eps, 1e-5) * _spread(incoming, each.change)  # the backward's rounding
                + tiny * float(each.direction.norm())  # and its underflow
                for each in slopes
            )
        )

    def mistake(self) -> Mistake | None:
        given, measured = self._claim.returned.get(self._position), self._measured
        claimed = self._along(given)
        if not math.isfinite(sum(claimed) + sum(measured) + self._noise) or self._fits(claimed):
            return None
        worst = max(zip(claimed, measured, strict=True), key=lambda pair: abs(pair[0] - pair[1]))
        size = max(math.hypot(*claimed), math.hypot(*measured))
        found = Mistake(self._position, "other", math.dist(claimed, measured) / size, *worst)
        shape = self._slopes[0].direction.shape
        for position, other in self._claim.returned.items():
            if other is not None and other.shape == shape and self._is_clearly(other):
                return found._replace(how="order", other_position=position)
        if given is None or not any(claimed):
            return found._replace(how="missing")
        if self._fits([-each for each in claimed]):
            return found._replace(how="sign")
        if given.ndim > 1 and shape[-1] == shape[-2] and self._is_clearly(given.mT):
            return found._replace(how="transposed")
        if math.hypot(*measured) > 10 * self._noise:
            factor = sum(a * b for a, b in zip(claimed, measured, strict=True))
            factor /= math.hypot(*measured) ** 2
            if factor and self._fits([each / factor for each in claimed], share=self._share / 5):
                return found._replace(how="factor", amount=factor)
        is_passed_on = any(map(given.equal, self._alike(given)))
        return None if is_passed_on and found.amount < _NEARLY_IDENTITY else found

    def _alike(self, given: Tensor) -> list[Tensor]:
        incoming = self._claim.incoming
        return [
            each.to(given) for each in incoming if each is not None and each.shape == given.shape
        ]

    def _along(self, gradient: Tensor | None) -> list[float]:
        return [_dot([gradient], [each.direction]) for each in self._slopes]

    def _fits(self, claimed: list[float], share: float | None = None) -> bool:
        size = max(math.hypot(*claimed), math.hypot(*self._measured))
        return math.dist(claimed, self._measured) <= (share or self._share) * size + self._noise

    def _is_clearly(self, gradient: Tensor) -> bool:
        return math.hypot(*self._measured) > 10 * self._noise and self._fits(self._along(gradient))


def _passes_through(probe: Probe, claim: Claim, position: int) -> bool:
    """A clamp or a mask that lets the gradient through where it holds the value back.

    That is the identity in part, and straight-through on purpose. A plain ReLU is no such thing.
    """
    given, slope = claim.returned.get(position), probe.slopes[position][0]
    for result, change, incoming in zip(probe.results, slope.change, claim.incoming, strict=True):
        if given is None or result is None or change is None or incoming is None:
            continue
        if change.shape != given.shape or given.is_complex():
            continue
        is_flat = change == 0
        follows = torch.isclose(change, slope.direction.to(change), rtol=0.01, atol=0)
        is_partly_identity = (is_flat | follows).float().mean() > 0.95
        passed = given == incoming.to(given)
        is_relu = not result[is_flat].any() and (result >= 0).all()
        if is_partly_identity and (passed | (is_flat & (given == 0))).all() and not is_relu:
            return bool((passed & is_flat & (slope.direction != 0) & (given != 0)).any())
    return False


def _products(left: Sequence[Tensor | None], right: Results) -> list[Tensor]:
    pairs = [(a, b) for a, b in zip(left, right, strict=True) if a is not None and b is not None]
    return [
        (a.to(b.device, torch.promote_types(a.dtype, b.dtype)).conj() * b).real for a, b in pairs
    ]


def _dot(left: Sequence[Tensor | None], right: Results) -> float:
    return sum(float(each.sum()) for each in _products(left, right))


def _spread(left: Sequence[Tensor | None], right: Results) -> float:
    return math.hypot(*(float(each.norm()) for each in _products(left, right)))
