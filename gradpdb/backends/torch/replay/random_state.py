"""Save and restore random number generators: the global ones, and any that a call can reach."""

import ctypes
import random
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..compat import devices
from ..tensors import quiet

GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    SobolEngine,
)
#: A device stands for its default generator, and `random` or `np.random` for its global one.
Generator = (
    torch.Generator
    | random.Random
    | np.random.Generator
    | np.random.RandomState
    | SobolEngine
    | torch.device
    | ModuleType
)
NamedGenerators = list[tuple[str, Generator]]

_WITHOUT_OWN = {torch.device("cpu"), torch.device("meta")}
#: The size of a Mersenne Twister's key and position.
_TWISTER_BYTES = 625 * 4
#: Those bytes of numpy's global generator when its state was last read, and that state.
_last_numpy: tuple[bytes, Mapping[str, Any]] | None = None


def _memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))


#: The generator behind the functions of `random`, and its native part without the object's header.
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHON_MEMORY = _memory_at(id(_PYTHON), random.Random.__mro__[1].__basicsize__)[
    object.__basicsize__ :
]
_last_python: tuple[object, object] = None, None


def global_generators(in_use: Iterable[torch.device] = (), numpy: bool = True) -> NamedGenerators:
    """Those of torch, Python, numpy, the accelerator and these devices. Saved steps hold the names.

    A device that is capturing a graph is left out: its generator cannot be read.
    """
    found: NamedGenerators = [("torch", torch.default_generator), ("random", random)]
    if numpy:
        found.append(("numpy", np.random))
    for device in {*in_use, *devices.current()} - _WITHOUT_OWN:
        if device.type != "cpu" and not devices.is_capturing(devices.stream_on(device)):
            found.append((str(device), device))
    return found


class RandomStates:
    """The states that some generators had when this was made."""

    __slots__ = ("_saved",)

    def __init__(self, generators: NamedGenerators) -> None:
        self._saved = [(name, each, _state_of(each)) for name, each in generators]

    def restore(self) -> None:
        for _, generator, state in self._saved:
            _set_state(generator, state)

    def now(self) -> "RandomStates":
        """The present states of the same generators."""
        return RandomStates([(name, each) for name, each, _ in self._saved])

    def equals(self, other: "RandomStates") -> bool:
        with quiet():
            return _are_equal(self.by_name(), other.by_name())

    def by_name(self) -> dict[str, object]:
        return {name: state for name, _, state in self._saved}

    def load(self, states: Mapping[str, object]) -> None:
        """Set the generators from `by_name` of another run. One that it lacks is left alone."""
        for name, generator in {name: each for name, each, _ in self._saved}.items():
            _set_state(generator, states.get(name))

    def has_torch_drawn(self) -> bool:
        """Whether any of torch's generators among them has moved on since."""
        with quiet():
            return any(
                isinstance(state, Tensor) and not torch.equal(state, _state_of(generator))
                for _, generator, state in self._saved
            )


def _are_equal(left: Any, right: Any) -> bool:
    if isinstance(left, dict):
        return all(_are_equal(value, right[key]) for key, value in left.items())
    if isinstance(left, Tensor):
        return torch.equal(left, right)
    return np.array_equal(left, right) if isinstance(left, np.ndarray) else bool(left == right)


def _state_of(generator: Generator) -> Any:
    """In the form that its library gives. None for one that has no state to read."""
    if generator is random:
        return _python_state()
    if generator is np.random:
        return _numpy_state()
    if generator is torch.default_generator or isinstance(generator, torch.Generator):
        return generator.get_state()  # it runs no op
    if isinstance(generator, torch.device):
        read = getattr(getattr(torch, generator.type, None), "get_rng_state", None)
        with quiet():
            return read and read(generator)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, SobolEngine):
        with quiet():
            return {"point": generator.quasi.clone(), "count": generator.num_generated}
    return None if isinstance(generator, random.SystemRandom) else generator.getstate()


def _python_state() -> object:
    """Reading it is slow, and most steps draw nothing: see first whether its memory has changed."""
    global _last_python
    mark = _PYTHON_MEMORY.tobytes(), _PYTHON.gauss_next
    if _last_python[0] != mark:
        _last_python = mark, _PYTHON.getstate()
    return _last_python[1]


def _numpy_state() -> Mapping[str, Any]:
    """In the same way as Python's."""
    global _last_numpy
    source = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(source) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    memory = _memory_of(source).tobytes()
    last = _last_numpy
    # Normal numbers are made in pairs. Handing out the second changes the state, not that memory.
    if last is None or last[0] != memory or last[1]["has_gauss"]:
        last = _last_numpy = (memory, np.random.get_state(legacy=False))
    return last[1]


@lru_cache(maxsize=1)
def _memory_of(twister: np.random.MT19937) -> memoryview:
    """The cache keeps the twister, and so this memory, alive."""
    return _memory_at(twister.ctypes.state_address, _TWISTER_BYTES)


def _set_state(generator: Generator, state: Any) -> None:
    global _last_numpy
    if state is None:
        return
    _last_numpy = None
    with quiet():
        if isinstance(generator, torch.device):
            getattr(torch, generator.type).set_rng_state(state, generator)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, SobolEngine):
            generator.quasi.copy_(state["point"])
            generator.num_generated = state["count"]
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        elif generator is random:
            random.setstate(state)
        else:
            generator.set_state(state)
