"""A post-mortem debugger for automatic differentiation.

The names below are the public API. Every submodule is private.

PYTEST_DONT_REWRITE: or pytest warns whenever gradpdb, one of its plugins, was imported first.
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
    watch,
    why,
)
from .model import GradientError, NonFiniteGradientError

__all__ = [
    "GradientError",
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
    "watch",
    "why",
]


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext gradpdb` calls."""
    from .integrations.ipython import load

    load(shell)


def unload_ipython_extension(shell: object) -> None:
    """What `%unload_ext gradpdb` calls."""
    from .integrations.ipython import unload

    unload(shell)
