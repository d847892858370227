"""From the evidence of a failed backward pass to a `Failure`: one module for each kind."""

from ....model import Failure
from ..passes import Pass
from . import cut, errors, freed, inplace, nonfinite
from .errors import fired
from .nonfinite import bad_forward_mode, bad_gradients, bad_loss

__all__ = ["bad_forward_mode", "bad_gradients", "bad_loss", "fired", "raised"]


def raised(run: Pass, error: Exception) -> Failure | None:
    """None for an error in the call's own arguments, which has no forward line."""
    message = error.args[0] if error.args and type(error.args[0]) is str else ""
    if run.failed is None:
        if "does not require grad" in message:
            return cut.unattached(run, message)
        if "not have been used in the graph" in message:
            return cut.unused(run, message)
        return None
    if "modified by an inplace operation" in message:
        return inplace.explain(run, message)
    if "backward through the graph a second time" in message:
        return freed.explain(run)
    if "returned nan values in its" in message and run.flow.latest is not None:
        return nonfinite.anomaly(run, run.flow.latest)
    return errors.explain(run, error)
