"""Measure a custom function's derivative by running its forward on slightly changed inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....model.findings.doubts import CannotRerunError
from ....model.findings.training import Unfaulted
from ..tensors import floats, quiet
from .isolation import isolated
from .reach import Reach

#: Each input is changed along this many random directions.
_DIRECTIONS = 4
#: The precisions to try, each with its step as a share of the input's size. A forward that has
#: float32 constants or kernels cannot run in float64.
_STEPS = {torch.float64: 1e-5, torch.float32: 1e-2}
#: The second step is this many times smaller.
_FINER = 3
#: One for each direction. Seen from this far, a quantiser has the slope that it lacks up close.
_COARSE_STEPS = (0.1, 0.1, 0.5, 0.5)
#: A solver may be handed all of a model's weights, and read them from the model instead.
_MOST_FLAT = 2
#: The check holds about 25 copies of the inputs and the results.
_MOST_ELEMENTS = 2**24

#: One for each result of the function; None for one that is no tensor of floats.
Results = list[Tensor | None]


class Slope(NamedTuple):
    """How the results change as one input moves along one direction."""

    direction: Tensor
    change: Results
    #: The change at the larger step, less `change`: its error is about that large.
    error: Results
    #: Half of how far the slopes on the two sides differ.
    kink: Results


class Probe(NamedTuple):
    """All that was measured of one call."""

    results: Results
    #: By the position of the argument.
    slopes: dict[int, list[Slope]]
    #: The positions of those in which the forward is piecewise constant.
    flat: list[int]


class _UnmeasurableError(Exception):
    """At this precision the forward fails, gives other results, or is too noisy."""


def probe(forward: Callable[..., Any], args: Sequence[Any], reach: Reach) -> Probe | Unfaulted:
    """`reach` holds the state that `forward` may change. Call it while recording is paused."""
    moving = [n for n, each in enumerate(args) if is_float(each) and each.requires_grad]
    try:
        results = _run(forward, args, reach, None)
    except _UnmeasurableError:
        return Unfaulted.NOT_MEASURABLE
    tensors = [*(args[n] for n in moving), *(each for each in results if each is not None)]
    if sum(each.numel() for each in tensors) > _MOST_ELEMENTS:
        return Unfaulted.TOO_LARGE
    for dtype in _STEPS:
        try:
            meter = _Meter(forward, args, reach, dtype, results)
            slopes, flat = {}, []
            for position in moving:
                if not isinstance(found := meter.slopes_of(position), Unfaulted):
                    slopes[position] = found
                elif found is Unfaulted.STEPS:
                    flat.append(position)
                if len(flat) > _MOST_FLAT:
                    return Unfaulted.STEPS
            if not slopes:
                return Unfaulted.STEPS if flat else Unfaulted.IDENTITY
            return Probe(results, slopes, flat)
        except _UnmeasurableError:
            continue
    return Unfaulted.NOT_MEASURABLE


def results_in(returned: Any) -> Results:
    """Call it under `quiet`."""
    each_one = returned if isinstance(returned, tuple) else (returned,)
    return [each.detach() if is_float(each) else None for each in each_one]


def are_close(first: Results, second: Results) -> bool:
    """Up to the rounding of `first`. Call it under `quiet`."""
    if [each is None or each.shape for each in first] != [e is None or e.shape for e in second]:
        return False
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a is not None and b is not None]
    # TensorFloat-32 products are good to three digits only.
    shares = [max(8 * torch.finfo(a.dtype).eps, 1e-4 if a.is_cpu else 3e-3) for a, _ in pairs]
    return all(
        torch.equal(a.isfinite(), b.isfinite())
        and _size([_finite(a) - _finite(b)]) <= share * _size([_finite(a)])
        for (a, b), share in zip(pairs, shares, strict=True)
    )


class _Meter:
    """Runs the forward at one precision."""

    def __init__(
        self,
        forward: Callable[..., Any],
        args: Sequence[Any],
        reach: Reach,
        dtype: torch.dtype,
        expected: Results,
    ) -> None:
        self._forward, self._args, self._reach, self._dtype = forward, args, reach, dtype
        self._centre = _run(forward, args, reach, dtype)
        with quiet():
            if not are_close(expected, self._centre):
                raise _UnmeasurableError

    def slopes_of(self, position: int) -> list[Slope] | Unfaulted:
        """Or why the function's backward cannot be held to its forward."""
        with quiet():
            value = _cast(self._args[position], self._dtype)
            directions = [_direction(value, seed) for seed in range(_DIRECTIONS)]
            is_returned = [_is_same(each, value) for each in self._centre]
        slopes = []
        for direction, coarse in zip(directions, _COARSE_STEPS, strict=True):
            slopes.append(slope := self._slope(position, value, direction))
            with quiet():
                pairs = zip(is_returned, slope.change, strict=True)
                if any(is_input and _is_same(change, direction) for is_input, change in pairs):
                    return Unfaulted.IDENTITY
                if not (_size(slope.change) or _size(slope.error) or _size(slope.kink)):
                    return Unfaulted.STEPS
            if self._is_staircase(position, value, slope, coarse):
                return Unfaulted.STEPS
        with quiet():
            change, error = (_size([t for s in slopes for t in s[part]]) for part in (1, 2))
        if not error <= 0.2 * change:
            raise _UnmeasurableError
        return slopes if change else Unfaulted.STEPS

    def _slope(self, position: int, value: Tensor, direction: Tensor) -> Slope:
        step = _STEPS[self._dtype]
        wide, wide_bend = self._differences(position, value, direction, step)
        fine, bend = self._differences(position, value, direction, step / _FINER)
        with quiet():
            if not all(each is None or each.isfinite().all() for each in (*wide, *fine)):
                raise _UnmeasurableError
            # A curve's bend shrinks with the step, and a kink's stays: extrapolate to no step.
            kink = _each(lambda a, b: (_FINER * a - b).abs() / (_FINER - 1), bend, wide_bend)
            return Slope(direction, fine, _each(torch.sub, wide, fine), kink)

    def _is_staircase(self, position: int, value: Tensor, slope: Slope, step: float) -> bool:
        """A quantiser whose scale depends on its input is not quite flat between its steps."""
        try:
            coarse = self._differences(position, value, slope.direction, step)[0]
        except _UnmeasurableError:
            return False
        with quiet():
            far = _size(coarse)
            apart = _size(_each(torch.sub, coarse, slope.change))
            return apart > far / 2 and far > 1.2 * _size(slope.change)

    def _differences(
        self, position: int, value: Tensor, direction: Tensor, step: float
    ) -> tuple[Results, Results]:
        """The mean of the slopes on the two sides, and half of their difference."""
        sides = []
        for signed in (step, -step):
            args = list(self._args)
            with quiet():
                args[position] = (value + signed * direction).requires_grad_()
            moved = _run(self._forward, args, self._reach, self._dtype)
            with quiet():
                sides.append(_each(_change, moved, self._centre))
        with quiet():
            return (
                _each(lambda up, down: (up - down) / (2 * step), *sides),
                _each(lambda up, down: (up + down) / (2 * step), *sides),
            )


def _run(
    forward: Callable[..., Any], args: Sequence[Any], reach: Reach, dtype: torch.dtype | None
) -> Results:
    """On copies, which the forward may write to."""
    try:
        with quiet():
            copies = [
                _cast(each, dtype).requires_grad_(each.requires_grad) if is_float(each) else each
                for each in args
            ]
        with isolated(reach), torch.no_grad():
            returned = forward(*copies)
            with quiet():  # before a buffer that it has returned is put back
                return [None if each is None else each.clone() for each in results_in(returned)]
    except CannotRerunError:
        raise
    except Exception:
        raise _UnmeasurableError from None


def is_float(value: object) -> bool:
    return value is not None and floats(value) is value


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None and tensor.is_complex():
        dtype = dtype.to_complex()
    return tensor.detach().to(dtype or tensor.dtype, copy=True)


def _direction(value: Tensor, seed: int) -> Tensor:
    """About as large as the value, and with its zeros and symmetry, which a forward may need."""
    generator = torch.Generator("cpu").manual_seed(seed)
    noise = torch.randn(value.shape, dtype=value.dtype, device="cpu", generator=generator)
    noise, finite = noise.to(value.device), _finite(value)
    is_square = value.ndim > 1 and value.shape[-1] == value.shape[-2]
    if is_square and _size([finite - finite.conj_physical().mT]) <= 1e-3 * _size([finite]):
        noise = (noise + noise.conj_physical().mT) / 2
    # Masks are often the dtype's least number, and say nothing about the size of the rest.
    moves = (finite != 0) & (finite.abs() < 1e8)
    if not moves.any():
        return noise
    return noise * moves * (_size([finite * moves]) / int(moves.sum()) ** 0.5)


def _change(moved: Tensor, centre: Tensor) -> Tensor:
    """A mask of infinities among the results has not changed."""
    if moved.shape != centre.shape:
        raise _UnmeasurableError
    return torch.where(centre.isfinite(), _wide(moved) - _wide(centre), 0)


def _is_same(result: Tensor | None, given: Tensor) -> bool:
    """Apart from its shape, and from a cast to fewer bits."""
    if result is None or result.numel() != given.numel():
        return False
    apart = _finite(result).flatten().to(given.device) - _finite(given).flatten()
    return _size([apart]) <= 1e-2 * _size([_finite(given)])


def _each(function: Callable[[Tensor, Tensor], Tensor], left: Results, right: Results) -> Results:
    pairs = zip(left, right, strict=True)
    return [None if a is None or b is None else function(a, b) for a, b in pairs]


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


def _finite(tensor: Tensor) -> Tensor:
    return torch.where(_wide(tensor).isfinite(), _wide(tensor), 0)


def _size(tensors: Results) -> float:
    return sum(float(each.abs().square().sum()) for each in tensors if each is not None) ** 0.5  # type: ignore[no-any-return]
