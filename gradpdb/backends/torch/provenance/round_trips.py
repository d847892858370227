"""Recognise a bad tensor that had left torch, for a file or for numpy, when it comes back."""

import hashlib

from torch import Tensor

from ..record.links import Link, either
from ..record.recording import recording
from ..tensors import NAN

_MOST_REMEMBERED = 64


class _Departed(dict[bytes, list[Link]]):
    """The histories of bad tensors, by a digest of their elements."""


def remember(tensor: Tensor, links: list[Link]) -> None:
    """Call these under `quiet`."""
    departed = recording.feature(_Departed)
    departed[_digest(tensor)] = links
    if len(departed) > _MOST_REMEMBERED:
        del departed[next(iter(departed))]


def link_for(tensor: Tensor, kinds: int) -> Link | None:
    departed = recording.feature(_Departed)
    links = departed.get(_digest(tensor), []) if departed else []
    alike = [link for link in links if link.kinds & NAN == kinds & NAN]
    return either(alike) if alike else None


def _digest(tensor: Tensor) -> bytes:
    """The same in any shape, and in any dtype that holds the elements."""
    real = tensor.abs() if tensor.is_complex() else tensor
    elements = real.detach().float().cpu().nan_to_num(1.25e38, 1.5e38, -1.5e38).contiguous()
    return hashlib.blake2b(elements.numpy().tobytes()).digest()
