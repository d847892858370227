"""All that a step starts from, apart from the weights: enough to run it again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..compat import dispatch
from ..replay.object_state import ObjectStates
from ..replay.random_state import RandomStates, global_generators
from ..replay.reach import Limits, Reach
from .layout import Layouts

_MODEL = Limits(nbytes=2**18, depth=1, items=16)
_INPUTS = Limits(nbytes=2**26, depth=5, items=256)
_AROUND = Limits(nbytes=2**18, depth=2, items=32)
#: A layout does not notice a new plain attribute, so it is made anew once in this many steps.
_RESCAN = 128


@dataclass
class TrainingStep:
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
    #: The names of large tensors that steps write to: these are copied despite their size.
    written: set[str] = field(default_factory=set)
    layouts: Layouts = field(default_factory=Layouts)


class StepState:
    """The state that a step starts from. It is saved at every step, so the limits are tight."""

    def __init__(self, step: TrainingStep, habits: Habits) -> None:
        if habits.steps <= 2 or habits.steps % _RESCAN == 0:
            habits.layouts.forget()
        self._layouts = habits.layouts
        self.parameters: list[Tensor] = []
        self._devices: set[torch.device] = set()
        #: The outermost modules. The step's own models are first, and have no names.
        self.roots: list[tuple[str, nn.Module]] = []
        model, inputs, around = self._walk(step)
        with dispatch.no_torch_function():
            self._trainable = [each.requires_grad for each in self.parameters]
            devices = self._devices | {each.device for each in self.parameters[:1]}
        self._model = ObjectStates(model, habits.written)
        self._inputs = ObjectStates(inputs, habits.written)
        self._around = ObjectStates(around, habits.written)
        self.default_device = torch.get_default_device() if dispatch.has_function_mode() else None
        self.iterators = model.iterators
        self.random = RandomStates(model.generators + global_generators(devices))

    def _walk(self, step: TrainingStep) -> tuple[Reach, Reach, Reach]:
        """The models' state, the arguments, and the rest: a skip treats each in its own way."""
        model = Reach(_MODEL)
        inputs, around = Reach(_INPUTS, model), Reach(_AROUND, model)
        for module in step.models:
            self._add_root(model, "", module)
        for loose in (step.tensors, *map(parameters_of, step.optimizers)):
            if not model.seen.issuperset(map(id, loose)):
                self._add_parameters(model, loose)
        for number, value in enumerate(step.state):
            model.add(f"state {number}", value)
        for number, value in enumerate(step.args, 1):
            inputs.add(f"argument {number}", value)
        for name, value in step.kwargs.items():
            inputs.add(name, value)
        values = [around.add_variable(*each) for each in step.variables]
        around.add_callables([step.function, *(v for v in values if type(v) is FunctionType)])
        for name, module in model.modules:
            self._add_root(model, name, module)
        return model, inputs, around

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

    def lost(self) -> list[str]:
        """The names of tensors that were too large to copy, and have been written to."""
        return [*self._model.lost(), *self._inputs.lost(), *self._around.lost()]

    def restore(self) -> None:
        """Put everything back exactly as it was."""
        for states in (self._model, self._inputs, self._around):
            states.restore()
        self._restore_trainable()
        self.random.restore()

    def roll_back(self, inputs: bool, generators: bool) -> None:
        """Undo what a failed step did to training. The program's counters and logs go on."""
        self._model.restore(counters=False)
        self._around.restore(counters=False, collections=False)
        if inputs:
            self._inputs.restore(counters=False)
        self._restore_trainable()
        if generators:
            self.random.restore()

    def _restore_trainable(self) -> None:
        for parameter, trainable in zip(self.parameters, self._trainable, strict=True):
            if parameter.requires_grad != trainable and parameter.is_leaf:
                parameter.requires_grad = trainable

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
