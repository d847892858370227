"""A post-mortem debugger for automatic differentiation.

The names below are the public API. Every submodule is private.
"""

from .api import (
    debug,
    diagnose,
    disable,
    enable,
    forward_stack,
    ignore,
    pm,
    post_mortem,
    record,
    set_trace,
)
from .model import NonFiniteGradientError

__all__ = [
    "NonFiniteGradientError",
    "debug",
    "diagnose",
    "disable",
    "enable",
    "forward_stack",
    "ignore",
    "pm",
    "post_mortem",
    "record",
    "set_trace",
]
