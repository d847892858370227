"""How the loss and each module's norms have moved over the last backward calls."""

from dataclasses import dataclass
from math import hypot


@dataclass(frozen=True)
class Moment:
    """What one backward call left. Any number may be NaN or inf, and a module may be missing."""

    #: Counted from 1. Recent calls are all there; of older ones, ever fewer.
    number: int
    loss: float | None
    #: Euclidean norms by the module's path, in the model's order. A scaler's scale is taken out.
    weights: dict[str, float]
    gradients: dict[str, float]

    @property
    def gradient(self) -> float | None:
        """The norm over all modules."""
        return hypot(*self.gradients.values()) if self.gradients else None

    @property
    def weight(self) -> float | None:
        return hypot(*self.weights.values()) if self.weights else None


#: Oldest first.
History = tuple[Moment, ...]
