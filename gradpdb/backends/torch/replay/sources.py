"""Keep what a call takes from iterators, queues and executors, for when it runs again."""

import builtins
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ....runtime.faults import contained, hide_own_frames
from ....runtime.patching import patch
from ..compat import dynamo
from .changes import Change
from .holders import read_variable, write_variable
from .object_state import ObjectStates, position_of
from .random_state import RandomStates
from .reach import Limits, Named, Reach

#: What a replay may call on a stand-in, to no effect.
_OUTPUTS = ("write", "writelines", "flush", "put", "put_nowait", "task_done")
#: Methods that give an item, by module and class. What an executor gives is a future.
_TAKING = (
    ("queue", "Queue", "get"),
    ("multiprocessing.queues", "Queue", "get"),
    ("concurrent.futures.thread", "ThreadPoolExecutor", "submit"),
    ("concurrent.futures.process", "ProcessPoolExecutor", "submit"),
)
_next = next
_NOTHING = nullcontext()


class Unrepeatable(BaseException):
    """A replay was about to use up something of the program's. No handler of its own catches it."""


@dataclass
class Take:
    """One item that a source gave, or the exception with which it gave none."""

    source: int
    item: Any
    error: type[Exception] | None
    #: The item's contents, since the call may write to it.
    state: ObjectStates
    random_before: RandomStates
    random_after: RandomStates


class Intake:
    """What one run of a call takes, by `next` or such a method, from sources older than it."""

    def __init__(self, sources: Iterable[Named], random: RandomStates, limits: Limits) -> None:
        self._sources = {id(each): (name, each) for name, each in sources}
        self._random, self._limits = random, limits
        self.takes: list[Take] = []
        #: The takes of an earlier run, which are handed out first.
        self.again: deque[Take] = deque()
        #: Whether nothing else may be taken.
        self.is_strict = False
        self._files = [
            (file, at)
            for _, file in self._sources.values()
            if (at := position_of(file)) is not None
        ]

    def changes(self) -> Iterator[Change]:
        """To the items since they were taken, and to the positions of files."""
        for take in self.takes:
            yield from take.state.changes()
        for file, old in self._files:
            if (new := position_of(file)) not in (old, None):
                yield Change("source", file, old, new, file.seek)  # type: ignore[attr-defined]

    def can_rewind(self, source: object) -> bool:
        return any(source is file for file, _ in self._files)

    def has_drawn(self) -> bool:
        """Whether a source used random numbers that the call uses too."""
        return not all(each.random_before.equals(each.random_after) for each in self.takes)

    def listening(self, takes_from: "Intake | None" = None) -> AbstractContextManager[None]:
        if takes_from is not None:
            self.again = deque(takes_from.takes)
            self._sources |= takes_from._sources
        return self._tapping() if self._sources else _NOTHING

    @contextmanager
    def _tapping(self) -> Iterator[None]:
        with _taps.installed():
            outer, _taps.intake = _taps.intake, self
            try:
                yield
            finally:
                _taps.intake = outer

    def knows(self, source: object) -> bool:
        return id(source) in self._sources

    def take(self, source: object, fetch: Callable[[], Any]) -> Any:
        error: Exception | None = None
        item, before = None, self._random.now()
        earlier = _next((each for each in self.again if each.source == id(source)), None)
        if earlier is not None:
            self.again = deque(each for each in self.again if each is not earlier)
            item, error = earlier.item, None if earlier.error is None else earlier.error()
            earlier.random_after.restore()
        elif self.is_strict:
            raise Unrepeatable(self._sources[id(source)][0])
        else:
            outer, _taps.intake = _taps.intake, None  # what a source takes itself is its own affair
            try:
                item = fetch()
            except (StopIteration, queue.Empty) as ending:
                error = ending
            finally:
                _taps.intake = outer
        with contained("keeping a batch"):
            reach = Reach(self._limits)
            reach.add("batch", item)
            ended = None if error is None else type(error)
            state, after = ObjectStates(reach), self._random.now()
            self.takes.append(Take(id(source), item, ended, state, before, after))
        if error is not None:
            raise error
        return item


class _Taps(threading.local):
    """`next` and the methods of `_TAKING` are replaced while any thread has an intake."""

    intake: Intake | None = None
    lock, undo, users = threading.Lock(), ExitStack(), []  # type: ignore[var-annotated]

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self.lock:
            if not self.users:
                patch(self.undo, builtins, "next", _tapped_next)
                for module, owner, name in _TAKING:
                    if (cls := getattr(sys.modules.get(module), owner, None)) is not None:
                        patch(self.undo, cls, name, _tapped_method(getattr(cls, name)))
            self.users.append(None)
        try:
            yield
        finally:
            with self.lock:
                self.users.pop()
                if not self.users:
                    self.undo.close()


_taps = _Taps()


def _tapped_next(source: Any, /, *default: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _next(source, *default)
    try:
        if (intake := _taps.intake) is None or not intake.knows(source):
            return _next(source, *default)
        return intake.take(source, partial(_next, source))
    except BaseException as error:
        if default and isinstance(error, StopIteration):
            return default[0]
        hide_own_frames(error)
        raise


dynamo.hide(_tapped_next, and_callees=False)


def _tapped_method(get: Callable[..., Any]) -> Callable[..., Any]:
    def tapped(source: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if (intake := _taps.intake) is None or not intake.knows(source):
                return get(source, *args, **kwargs)
            return intake.take(source, partial(get, source, *args, **kwargs))
        except BaseException as error:
            hide_own_frames(error)
            raise

    return tapped


class _StandIn:
    """Takes a source's place in a replay. It gives what the first run took, and refuses all else.

    To the program's other threads it is the source itself.
    """

    def __init__(self, name: str, source: Any, intake: Intake | None) -> None:
        vars(self).update(_name=name, _source=source, _intake=intake, _thread=threading.get_ident())

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._source)

    def __iter__(self) -> "_StandIn":
        return self

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_output = getattr(self._source, "__name__", "") in _OUTPUTS
        if is_output and threading.get_ident() == self._thread:
            return None
        return self.__getattr__("__call__")(*args, **kwargs)

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return bool(self._source)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._source, name, value)

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._source, name)
        if threading.get_ident() != self._thread or not callable(real):
            return real
        if name in _OUTPUTS:
            return lambda *args, **kwargs: None
        if name in ("__next__", "get", "get_nowait", "submit") and self._intake is not None:
            return lambda *args, **kwargs: self._intake.take(self._source, real)
        if name in ("qsize", "empty", "isatty", "tell", "result", "done"):
            return real
        raise Unrepeatable(self._name)


def stand_in_for(name: str, source: object) -> object:
    """One that gives nothing."""
    return _StandIn(name, source, None)


@contextmanager
def guarded(reach: Reach, intake: Intake, first: Intake) -> Iterator[None]:
    """Inside, a stand-in is in each source's place."""
    stand_ins = {
        id(each): _StandIn(name, each, intake)
        for name, each in reach.sources
        if not first.can_rewind(each)
    }
    _exchange(reach, stand_ins)
    try:
        yield
    finally:
        _exchange(reach, {id(each): each._source for each in stand_ins.values()})


def _exchange(reach: Reach, by_id: dict[int, Any]) -> None:
    if not by_id:
        return
    places = [*reach.variables]
    for table in reach.dicts:
        places += [(table, key) for key, value in list(dict.items(table)) if id(value) in by_id]
    for holder, name in places:
        if (key := id(read_variable(holder, name))) in by_id:
            write_variable(holder, name, by_id[key])
    for items in reach.collections:
        if type(items) is list and not by_id.keys().isdisjoint(map(id, items)):
            items[:] = [by_id.get(id(each), each) for each in items]
