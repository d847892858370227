"""The states of random number generators: the global ones, and any that a step can reach."""

import ctypes
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
#: The key and the position of a Mersenne Twister.
_TWISTER_BYTES = 625 * 4
_last_numpy: tuple[bytes, Any] | None = None


def global_generators(devices: Iterable[torch.device]) -> dict[str, Any]:
    """A device stands for its default generator."""
    found = {"torch": torch.default_generator, "random": random, "numpy": np.random}
    return found | {str(each): each for each in devices if each.type not in ("cpu", "meta")}


def state_of(generator: Any) -> Any:
    """None for one that has no state to read."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, torch.device):
        read = getattr(getattr(torch, generator.type, None), "get_rng_state", None)
        return read and read(generator)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random:
        return _numpy_state()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return None if isinstance(generator, random.SystemRandom) else generator.getstate()


def _numpy_state() -> Any:
    """Reading it is slow, and most steps draw nothing: see first whether its memory has changed."""
    global _last_numpy
    source = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(source) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    memory = ctypes.string_at(source.ctypes.state_address, _TWISTER_BYTES)
    last = _last_numpy
    # Drawing a spare normal number changes the state, and not that memory.
    if last is None or last[0] != memory or last[1]["has_gauss"]:
        last = _last_numpy = (memory, np.random.get_state(legacy=False))
    return last[1]


def set_state(generator: Any, state: Any) -> None:
    global _last_numpy
    if state is None:
        return
    _last_numpy = None
    if isinstance(generator, torch.device):
        getattr(torch, generator.type).set_rng_state(state, generator)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
