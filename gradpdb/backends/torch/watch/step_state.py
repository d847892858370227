"""All that a step starts from: enough to run it again, or to undo it."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import starmap
from operator import attrgetter
from types import FunctionType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..compat import dispatch, memory
from ..compat.training import parameters_of
from ..replay.calls import Modes
from ..replay.changes import Change
from ..replay.holders import key_of, read_variable
from ..replay.object_state import ObjectStates, has_same_bits, written
from ..replay.random_state import RandomStates, global_generators
from ..replay.reach import Limits, Reach
from ..replay.sorts import is_copyable
from ..replay.sources import Intake
from ..tensors import quiet
from .habits import Habits, Survey
from .step import TrainingStep

_MODEL = Limits(nbytes=2**18, depth=1, items=16)
_INPUTS = Limits(nbytes=2**26, depth=5, items=256)
_AROUND = Limits(nbytes=2**18, depth=2, items=32)
_REMOTE = Limits(nbytes=2**18, depth=1, items=32)
_requires_grad = attrgetter("requires_grad")
#: A layout does not notice a new plain attribute, so it is made anew once in this many steps.
_RESCAN = 128
#: Where a step may be undone, trained weights up to this size in all are copied before each.
_MOST_WEIGHTS = 2**28

#: Where a change is: in trained weights, the rest of the models, the arguments, the variables that
#: the step names, or beyond.
Zone = Literal["weights", "model", "inputs", "around", "remote"]


class StepParts:
    """The models, the parameters and the near state of a step, as a short walk finds them."""

    def __init__(self, step: TrainingStep, habits: Habits) -> None:
        self._layouts = habits.layouts
        self.parameters: list[Tensor] = []
        self._devices: set[torch.device] = set()
        #: The outermost modules. The step's own models are first, and have no names.
        self.roots: list[tuple[str, nn.Module]] = []
        self._reaches = self._walk(step, habits)

    def _walk(self, step: TrainingStep, habits: Habits) -> dict[Zone, Reach]:
        model = Reach(_MODEL)
        reaches: dict[Zone, Reach] = {"model": model}
        for module in step.models:
            self._add_root(model, "", module)
        for loose in (step.tensors, *map(parameters_of, step.optimizers)):
            if not model.seen.issuperset(map(id, loose)):
                self._add_parameters(model, loose)
        for optimizer in step.optimizers:
            model.dicts += [each for each in optimizer.param_groups if isinstance(each, dict)]
        for number, value in enumerate(step.state):
            model.add(f"state {number}", value)
        if step.args or step.kwargs:
            inputs = reaches["inputs"] = Reach(_INPUTS, model)
            for number, value in enumerate(step.args, 1):
                inputs.add(f"argument {number}", value)
            for name, value in step.kwargs.items():
                inputs.add(name, value)
        around = reaches["around"] = Reach(_AROUND, model)
        values = starmap(around.add_variable, step.variables)
        around.add_callables([step.function, *[v for v in values if type(v) is FunctionType]])
        for variable in habits.variables.values():
            around.add_variable(*variable)
        for name, module in model.modules:
            self._add_root(model, name, module)
        if habits.active or habits.passive:
            remote = reaches["remote"] = Reach(_REMOTE, model)
            for each in habits.active.values():
                remote.add("state", each)
            for key, each in habits.passive.items():
                if key not in model.seen:
                    (remote.dicts if isinstance(each, dict) else remote.collections).append(each)
        return reaches

    def _add_parameters(self, reach: Reach, tensors: Sequence[Tensor]) -> None:
        for each in tensors:
            if id(each) not in reach.seen and each.is_leaf:
                reach.seen.add(id(each))
                self.parameters.append(each)
                self._devices.add(each.device)

    def _add_root(self, reach: Reach, name: str, root: nn.Module) -> None:
        seen = reach.seen
        if id(root) in seen:
            return
        layout = self._layouts.of(name, root)
        self.roots.append((name, root))
        if seen.isdisjoint(layout.ids):
            self.parameters += layout.parameters
        else:
            self.parameters += [each for each in layout.parameters if id(each) not in seen]
        seen |= layout.ids
        self._devices |= layout.devices
        reach.dicts += layout.dicts
        reach.tensors += layout.copyable
        for label, attributes, key in layout.attributes:
            reach.add(label, attributes.get(key))

    def named(self, buffers: bool = False) -> dict[str, Tensor]:
        """Every parameter by name, as in `state_dict` where there is one model."""
        found: dict[int, tuple[str, Tensor]] = {}
        models = [module for name, module in self.roots if not name]
        for number, (name, module) in enumerate(self.roots):
            prefix = name or (f"models[{number}]" if len(models) > 1 else "")
            members = [*module.named_parameters(prefix)]
            for path, tensor in members + ([*module.named_buffers(prefix)] if buffers else []):
                found.setdefault(id(tensor), (path, tensor))
        others = [each for each in self.parameters if id(each) not in found]
        return dict(found.values()) | {f"parameters[{i}]": each for i, each in enumerate(others)}


class StepState(StepParts):
    """The state that a step starts from. It is saved at every step, so the limits are tight."""

    def __init__(self, step: TrainingStep, habits: Habits) -> None:
        self._habits = habits
        self._survey = Survey(step, habits) if habits.is_survey_due() else None
        if self._survey is not None or habits.steps % _RESCAN == 0:
            habits.layouts.forget()
        habits.drop_garbage()
        super().__init__(step, habits)
        reaches, self._reaches = self._reaches, {}
        with dispatch.no_torch_function():
            self._trainable = list(map(_requires_grad, self.parameters))
            if self.parameters:  # the model may have moved since its layout was made
                self._devices.add(self.parameters[0].device)
        if self._survey is not None:
            self._survey.begin(*self._covered(step, reaches))
        habits.spares.begin_step()
        self._states = [(zone, self._saved(r)) for zone, r in reaches.items() if not r.is_empty]
        self._weights = self._copy_weights()
        self.default_device = torch.get_default_device() if dispatch.has_function_mode() else None
        self.modes = Modes.now()
        generators, self._sources = reaches["model"].generators, reaches["model"].sources
        if self._survey is not None:  # what it has found is walked only from the next step on
            self._states.append(("remote", self._survey.states))
            self._sources += self._survey.sources
            seen = reaches["model"].seen
            generators += [pair for pair in self._survey.generators if id(pair[1]) not in seen]
        self.random = RandomStates(generators + global_generators(self._devices))
        self.intake = self.new_intake()

    def new_intake(self) -> Intake:
        return Intake(self._sources, self.random, _INPUTS)

    def _covered(
        self, step: TrainingStep, reaches: dict[Zone, Reach]
    ) -> tuple[set[object], set[int]]:
        """What is saved without a survey's help, and what belongs to the arguments."""
        trained = [each for optimizer in step.optimizers for each in parameters_of(optimizer)]
        if not trained:
            trained = [
                p for p, is_on in zip(self.parameters, self._trainable, strict=True) if is_on
            ]
        covered: set[object] = set(map(id, trained))
        for zone, reach in reaches.items():
            arrays: list[Any] = [*reach.arrays, *(each for _, each in reach.tensors)]
            covered.update(id(each) for each in arrays if each.nbytes <= reach.limits.nbytes)
            if zone != "remote":
                covered.update(map(id, (*reach.dicts, *reach.collections)))
                covered.update(key_of(*each) for each in reach.variables)
            covered.update(
                id(dict.get(table, name)) for table in reach.dicts for name in self._habits.resized
            )
        named = (v for reach in reaches.values() for v in reach.variables)
        covered.update(id(read_variable(*v)) for v in named if v[1] in self._habits.resized)
        return covered, set(map(id, reaches["inputs"].objects if "inputs" in reaches else ()))

    def _saved(self, reach: Reach) -> ObjectStates:
        habits = self._habits
        reach.resized = habits.resized
        names = habits.written
        if reach.tensors and habits.spares:
            reach.tensors = [pair for pair in reach.tensors if pair[1] not in habits.spares]
        if reach.tensors and habits.undoes:
            names = names | {name for name, each in reach.tensors if each.grad_fn is None}
        return ObjectStates(reach, names)

    def _copy_weights(self) -> list[tuple[Tensor, int, Tensor | None]]:
        """Trained weights that the step may write to itself: each, its version and its copy."""
        habits, is_surveyed = self._habits, self._survey is not None
        if not (habits.undoes or is_surveyed or habits.written_weights):
            return []
        with quiet():
            weights = [p for p in self.parameters if p not in habits.spares and is_copyable(p)]
            fits = (habits.undoes or is_surveyed) and sum(
                p.nbytes for p in weights
            ) <= _MOST_WEIGHTS
            # To compare a copy on an accelerator, the host would have to wait for it.
            copied = [
                each
                for each in weights
                if id(each) in habits.written_weights or (fits and (habits.undoes or each.is_cpu))
            ]
            copies = (
                dict(zip(map(id, copied), memory.foreach_clone(copied), strict=True))
                if copied
                else {}
            )
            return [(each, memory.version(each), copies.get(id(each))) for each in weights]

    def before_first_update(self) -> None:
        """Learn which weights the step has written to by itself."""
        if self._survey is None:
            return
        known = self._habits.written_weights
        for index, (weight, version, copy) in enumerate(self._weights):
            differs = copy is not None and weight.is_cpu and not has_same_bits(weight, copy)
            if differs or memory.version(weight) != version:
                known.add(id(weight))
            elif not self._habits.undoes and id(weight) not in known:
                self._weights[index] = (weight, version, None)

    def went_well(self) -> None:
        """Learn from a step that has ended."""
        habits = self._habits
        for _, states in self._states:
            habits.written.update(states.lost())
        if habits.spares:
            habits.spares.end_step(compare=self._survey is not None)
        if self._survey is not None:
            self._survey.end()

    def lost(self) -> list[str]:
        """The names of tensors that have no copy, and have been written to."""
        near = [name for _, states in self._states for name in states.lost()]
        return near + self._habits.spares.lost()

    def changes(self, updated: Sequence[Tensor]) -> Iterator[tuple[Zone, Change]]:
        """All that is not as it was, but for the weights that an optimizer has `updated`."""
        for zone, states in self._states:
            yield from ((zone, change) for change in states.changes())
        yield from (("inputs", change) for change in self.intake.changes())
        yield from (("model", change) for change in self._habits.spares.changes(certain=True))
        left = set(map(id, updated))
        for weight, _, copy in self._weights:
            if copy is not None and id(weight) not in left and not has_same_bits(weight, copy):
                yield "weights", written(weight, copy)
        for weight, was in zip(self.parameters, self._trainable, strict=True):
            if weight.requires_grad != was and weight.is_leaf:
                put = partial(setattr, weight, "requires_grad")
                yield "model", Change("binding", weight, was, not was, put)

    def saves(self) -> set[object]:
        """The ids of the containers that are saved, and the keys of the variables."""
        found: set[object] = set()
        for _, states in self._states:
            found.update(map(id, (*states.dicts, *states.collections)))
            found.update(key_of(*each) for each in states.variables)
        return found
