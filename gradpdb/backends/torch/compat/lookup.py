"""Look up a private name of torch, and say which one is missing."""

import operator
from typing import Any

import torch
import torch.fx.traceback

from ....runtime.faults import UnsupportedError

SUPPORTED = "2.13 and 2.14"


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
