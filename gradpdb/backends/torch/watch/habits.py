"""What earlier steps have shown about the state that a step uses.

The walk before each step is short. Now and then a survey goes through everything that the step
can reach, and what it finds is saved before each step too.
"""

import sys
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..replay.changes import holds_arrays
from ..replay.holders import Holder, key_of, read_variable
from ..replay.object_state import ObjectStates
from ..replay.random_state import GENERATORS
from ..replay.reach import Limits, Reach
from ..replay.sorts import is_source
from ..tensors import quiet
from .layout import Layouts
from .silent_checks import SilentChecks
from .spares import Spares
from .step import TrainingStep

#: Optimizers and scalers have their own ways of being put back.
_SURVEY = Limits(-1, sys.maxsize, 1024, 4096, thorough=True, without=(Optimizer, GradScaler))
#: Steps 1, 2, 4, 8 and so on are surveyed, and then one in this many.
_SURVEY_EVERY = 1024
_MOST_PLACES = 256


class Habits:
    """Those of one watched step."""

    def __init__(self, undoes: bool = False, silent: SilentChecks | None = None) -> None:
        #: Whether a failed step may be undone, which is worth more copies.
        self.undoes = undoes
        #: If other checks than the default were asked for.
        self.silent = silent
        self.steps = 0
        self.layouts, self.spares = Layouts(), Spares()
        #: The names of large tensors, new at each step, that steps write to.
        self.written: set[str] = set()
        #: The ids of trained weights that steps write to before their update.
        self.written_weights: set[int] = set()
        #: The ids of optimizers whose update has been followed by more backward calls.
        self.midway: set[int] = set()
        #: The variables and attributes on which the code calls `resize`.
        self.resized: set[str] = set()
        #: Containers and variables that a step has changed, or that hold a source or a generator.
        self.active: dict[int, Any] = {}
        self.variables: dict[tuple[int, str], tuple[Holder, str]] = {}
        #: Containers that hold tensors, and so may yet be changed.
        self.passive: dict[int, Any] = {}
        self._watched = 0

    def is_survey_due(self) -> bool:
        """Asked once for each step."""
        self._watched += 1
        return self._watched.bit_count() == 1 or self._watched % _SURVEY_EVERY == 0

    def survey_again(self) -> None:
        """The code has changed, or a step has used state that was not saved."""
        self._watched = 0

    def drop_garbage(self) -> None:
        """Let go of the containers that the program has dropped."""
        for table in filter(None, (self.active, self.passive)):
            for key in [key for key in table if sys.getrefcount(table[key]) <= 2]:
                del table[key]


class Survey:
    """All the state that one step can reach, from before the step until it has ended."""

    def __init__(self, step: TrainingStep, habits: Habits) -> None:
        self._habits = habits
        self._reach: Reach | None = step.reach(_SURVEY, (*step.machinery, *step.optimizers))
        habits.resized |= self._reach.resized
        self._reach.resized = habits.resized
        self.sources, self.generators = self._reach.sources, self._reach.generators

    def begin(self, covered: Collection[object], batch: Collection[int]) -> None:
        """`covered`: the ids of what the short walk saves. `batch`: those of the arguments."""
        reach, habits, self._reach = self._reach, self._habits, None
        assert reach is not None
        reach.dicts = [each for each in reach.dicts if id(each) not in covered]
        reach.collections = [each for each in reach.collections if id(each) not in covered]
        reach.variables = [each for each in reach.variables if key_of(*each) not in covered]
        resizable = {
            id(read_variable(holder, name))
            for holder, name in (*reach.variables, *((t, n) for t in reach.dicts for n in t))
            if name in habits.resized
        }
        with quiet():
            found: list[tuple[str, Any]] = [t for t in reach.tensors if t[1].grad_fn is None]
        habits.spares.keep(
            (name, each)
            for name, each in (*found, *(("an array", each) for each in reach.arrays))
            if not any(id(each) in ids for ids in (covered, batch, resizable))
        )
        habits.passive = {}
        for each in (*reach.dicts, *reach.collections):
            members = list(dict.values(each) if isinstance(each, dict) else each)[: _SURVEY.items]
            if id(each) in batch or id(each) in habits.active:
                continue
            if any(map(_is_stream, members)):
                habits.active[id(each)] = each
            elif len(habits.passive) < _MOST_PLACES and any(map(_is_state, members)):
                habits.passive[id(each)] = each
        for holder, name in reach.variables:
            if _is_stream(value := read_variable(holder, name)) or _is_state(value):
                habits.variables[key_of(holder, name)] = holder, name
        reach.leaves, reach.tensors, reach.arrays = [], [], []
        self.states = ObjectStates(reach)

    def end(self) -> None:
        habits = self._habits
        containers = {id(each) for each in (*self.states.dicts, *self.states.collections)}
        for change in self.states.changes():
            if id(change.owner) not in containers:
                habits.variables[key_of(change.owner, change.name)] = change.owner, change.name
            elif len(habits.active) < _MOST_PLACES:
                habits.active[id(change.owner)] = change.owner
                habits.passive.pop(id(change.owner), None)


def _is_stream(value: object) -> bool:
    return is_source(value) or issubclass(type(value), GENERATORS)


def _is_state(value: object) -> bool:
    is_weight = issubclass(type(value), Tensor) and type(value) is not Tensor
    return not is_weight and holds_arrays(value, depth=0)
