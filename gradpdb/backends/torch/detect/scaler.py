"""The one rule for `GradScaler`, whose overflows are part of healthy training."""

from typing import SupportsFloat

from ..tensors import INF


def is_excused(scale: SupportsFloat | None, loss_kinds: int, has_bad_gradient: bool) -> bool:
    """Whether the scaler will skip this step and lower its scale, which may well be the cure.

    A NaN loss with finite gradients is not the scale's doing, and no step is skipped for it.
    """
    return scale is not None and (has_bad_gradient or bool(loss_kinds & INF)) and float(scale) > 1
