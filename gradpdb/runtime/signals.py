"""Keep a signal from arriving in the middle of something that must be done whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

#: Those whose handlers programs use to raise: Ctrl-C, timeouts, and a scheduler's notice.
_NAMES = ("SIGINT", "SIGALRM", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGVTALRM", "SIGPROF")
_RAISING = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def _handlers(numbers: list[signal.Signals]) -> dict[int, Any]:
    """None outside the main thread, which alone runs handlers and may set them."""
    is_main = threading.current_thread() is threading.main_thread()
    return {number: signal.getsignal(number) for number in numbers} if is_main else {}


@contextmanager
def held_back() -> Iterator[None]:
    """The program's handlers run when the block has ended."""
    handlers = {number: each for number, each in _handlers(_RAISING).items() if callable(each)}
    arrived: list[tuple[int, FrameType | None]] = []
    is_over = False

    def hold(number: int, frame: FrameType | None) -> None:
        if is_over:  # another handler raised before this one had been put back
            signal.signal(number, handlers[number])
            handlers[number](number, frame)
        else:
            arrived.append((number, frame))

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        is_over = True
        try:
            for number, handler in handlers.items():
                if signal.getsignal(number) is hold:
                    signal.signal(number, handler)
        finally:
            for number, frame in arrived:
                handlers[number](number, frame)


@contextmanager
def before_ending(tidy: Callable[[], None]) -> Iterator[None]:
    """If a signal ends the process during the block, call `tidy` first."""
    numbers = [number for number, each in _handlers(_ENDING).items() if each is signal.SIG_DFL]

    def end(number: int, frame: FrameType | None) -> None:
        tidy()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    try:
        for number in numbers:
            signal.signal(number, end)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
