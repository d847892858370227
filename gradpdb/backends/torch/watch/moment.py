"""All that a step starts from, apart from the weights: enough to run it again."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from .... import frames
from .. import private
from . import randomness
from .layout import Layouts
from .memento import Limits, Memento, Reach

_MODEL = Limits(nbytes=2**18, depth=1, items=16)
_INPUTS = Limits(nbytes=2**26, depth=5, items=256)
_AROUND = Limits(nbytes=2**18, depth=2, items=32)
#: A layout does not notice a new plain attribute, so it is made anew once in this many steps.
_RESCAN = 128


@dataclass
class Step:
    """One call of a training step."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    models: Sequence[nn.Module]
    optimizers: Sequence[Any]
    #: Tensors that are trained with no module around them.
    tensors: Sequence[Tensor] = ()
    #: More objects whose attributes the step changes.
    state: Sequence[Any] = ()
    #: More variables that the step uses: each one's namespace and name.
    variables: Sequence[tuple[dict[str, Any], str]] = ()

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


@dataclass
class Habits:
    """What earlier steps have shown."""

    steps: int = 0
    written: set[str] = field(default_factory=set)
    layouts: Layouts = field(default_factory=Layouts)


class Moment:
    def __init__(self, step: Step, habits: Habits) -> None:
        self._habits = habits
        self._reach = reach = Reach(habits.written)
        if habits.steps <= 2 or habits.steps % _RESCAN == 0:
            habits.layouts.forget()
        self.model = Memento(reach, _MODEL)
        self.inputs = Memento(reach, _INPUTS)
        self.around = Memento(reach, _AROUND)
        self.parameters: list[Tensor] = []
        self._devices: set[Any] = set()
        #: The outermost modules. The step's own models are first, and have no names.
        self.roots: list[tuple[str, nn.Module]] = []
        for model in step.models:
            self._add_root("", model)
        for loose in (step.tensors, *map(parameters_of, step.optimizers)):
            if not reach.seen.issuperset(map(id, loose)):
                self._add_parameters(loose)
        for number, value in enumerate(step.state):
            self.model.add(f"state {number}", value)
        for number, value in enumerate(step.args, 1):
            self.inputs.add(f"argument {number}", value)
        for name, value in step.kwargs.items():
            self.inputs.add(name, value)
        values = [self.around.add_variable(*each) for each in step.variables]
        self._add_surroundings([step.function, *(v for v in values if type(v) is FunctionType)])
        for name, module in reach.modules:
            self._add_root(name, module)
        with private.no_torch_function():
            self._trainable = [each.requires_grad for each in self.parameters]
            devices = self._devices | {each.device for each in self.parameters[:1]}
        for memento in (self.model, self.inputs, self.around):
            memento.seal()
        self.iterators = reach.iterators
        self.generators = reach.generators | randomness.global_generators(devices)
        self.states = {name: randomness.state_of(each) for name, each in self.generators.items()}

    def _add_parameters(self, tensors: Sequence[Tensor]) -> None:
        for each in tensors:
            if id(each) not in self._reach.seen and each.is_leaf:
                self._reach.seen.add(id(each))
                self.parameters.append(each)
                self._devices.add(each.device)

    def _add_root(self, name: str, root: nn.Module) -> None:
        seen, model = self._reach.seen, self.model
        if id(root) in seen:
            return
        layout = self._habits.layouts.of(name, root)
        self.roots.append((name, root))
        if seen.isdisjoint(layout.ids):
            self.parameters += layout.parameters
        else:
            self.parameters += [each for each in layout.parameters if id(each) not in seen]
        seen |= layout.ids
        self._devices |= layout.devices
        model.add_dicts(layout.dicts)
        model.add_tensors(layout.copyable)
        for label, attributes, key in layout.attributes:
            model.add(label, attributes.get(key))

    def _add_surroundings(self, waiting: list[Any]) -> None:
        """The closure and the globals of the step, and of the user's functions that it names."""
        done = set()
        for each in waiting:
            if isinstance(each, functools.partial):
                self.around.add("partial", (*each.args, *each.keywords.values()))
                waiting.append(each.func)
            elif inspect.ismethod(each):
                self.around.add("self", each.__self__)
                waiting.append(each.__func__)
            elif type(each) is not FunctionType:
                self.around.add("self", each)
            elif each not in done:
                done.add(each)
                waiting += self._add_variables(each)

    def _add_variables(self, function: FunctionType) -> list[Any]:
        names = _globals_named(function.__code__)
        if names is None:  # a library's decorator, perhaps
            wrapped = getattr(function, "__wrapped__", None)
            return [] if wrapped is None else [wrapped]
        namespace, values = function.__globals__, []
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            values.append(self.around.add_variable(cell, name))
        for name in names:
            if name in namespace:
                values.append(self.around.add_variable(namespace, name))
        return [each for each in values if type(each) is FunctionType]

    def lost(self) -> list[str]:
        return [*self.model.lost(), *self.inputs.lost(), *self.around.lost()]

    def restore(self) -> None:
        """Exactly as it was."""
        for memento in (self.model, self.inputs, self.around):
            memento.restore()
        self._restore_trainable()
        self._restore_generators()

    def roll_back(self, inputs: bool, generators: bool) -> None:
        """Undo what a failed step did to training. The program's counters and logs go on."""
        self.model.restore(progress=False)
        self.around.restore(progress=False, lists=False)
        if inputs:
            self.inputs.restore(progress=False)
        self._restore_trainable()
        if generators:
            self._restore_generators()

    def _restore_trainable(self) -> None:
        for parameter, trainable in zip(self.parameters, self._trainable, strict=True):
            if parameter.requires_grad != trainable and parameter.is_leaf:
                parameter.requires_grad = trainable

    def _restore_generators(self) -> None:
        for name, generator in self.generators.items():
            randomness.set_state(generator, self.states[name])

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


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


@functools.lru_cache(maxsize=256)
def _globals_named(code: CodeType) -> tuple[str, ...] | None:
    """None for code that is not the user's."""
    return tuple(names_in(code)) if frames.owner_of(code.co_filename) == "user" else None


def names_in(code: CodeType) -> list[str]:
    """The names that some code, or code nested in it, may look up outside a function's frame."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_in(constant)
    return list(dict.fromkeys(names))
