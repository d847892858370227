"""Look up a private name of torch, and say which one is missing."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.fx.traceback

from ....runtime.faults import UnsupportedError, say_once

SUPPORTED = "2.6 to 2.14"


def need(path: str, owner: Any = torch) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        raise UnsupportedError(
            f"torch {torch.__version__} has no {path}, which recording needs, so this program "
            f"runs unrecorded. gradpdb supports torch {SUPPORTED}."
        ) from None


def patch_point(owner_path: str, name: str) -> tuple[Any, str]:
    """An attribute that recording replaces: its owner, and its name."""
    need(f"{owner_path}.{name}")
    return need(owner_path), name


def optional(path: str, owner: Any = torch) -> Any:
    """For a name whose absence costs one feature, and not the whole backend. None if absent."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        return None


def exists(path: str) -> bool:
    return optional(path) is not None


def say_lost(path: str, consequence: str) -> None:
    say_once(f"torch {torch.__version__} has no {path}, so {consequence}.")


def or_else(path: str, stand_in: Callable[..., Any], consequence: str | None = None) -> Any:
    """That function; or else a stand-in, which says what is lost, if anything, when first used."""
    if (found := optional(path)) is not None or consequence is None:
        return found or stand_in

    def lesser(*args: Any, **kwargs: Any) -> Any:
        say_lost(path, consequence)
        return stand_in(*args, **kwargs)

    return lesser


def answer(value: object) -> Callable[..., Any]:
    """A stand-in that always gives this."""
    return lambda *args, **kwargs: value
