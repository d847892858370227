"""`gradpdb.watch`, once its arguments are known to be torch's."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ....runtime.faults import own_frames_hidden
from .step import TrainingStep
from .watcher import Watcher


def decorator(
    model: Any, optimizer: Any, make_watcher: Callable[[], Watcher]
) -> Callable[..., Any]:
    given, optimizers = _listed(model), _listed(optimizer)
    for each in given:
        if not isinstance(each, (nn.Module, Tensor)):
            raise TypeError(
                "watch() takes a torch module, a list of modules or tensors, or a Trainer, "
                f"not {type(each).__name__}"
            )
    for each in optimizers:
        if not hasattr(each, "param_groups") or not callable(getattr(each, "step", None)):
            raise TypeError(
                "the second argument of watch() is an optimizer, a list of optimizers or None, "
                f"not {type(each).__name__}"
            )
    if not given and not optimizers:
        raise ValueError("watch() was given no model and no optimizer, so it has nothing to watch")
    models = [each for each in given if isinstance(each, nn.Module)]
    tensors = [each for each in given if isinstance(each, Tensor)]

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise TypeError(f"watch() decorates a function, not {type(function).__name__}")
        tests = (
            inspect.isgeneratorfunction,
            inspect.iscoroutinefunction,
            inspect.isasyncgenfunction,
        )
        if any(test(function) for test in tests):
            raise TypeError("watch() cannot run a generator or a coroutine again: use a plain step")
        watcher = make_watcher()

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with own_frames_hidden:
                return watcher.call(
                    TrainingStep(function, args, kwargs, models, optimizers, tensors)
                )

        def retry(path: str | os.PathLike[str], /, **arguments: Any) -> Any:
            """Load a saved step's weights and random states, and run this step on its arguments."""
            return watcher.retry(
                TrainingStep(function, (), arguments, models, optimizers, tensors), path
            )

        vars(watched)["retry"] = retry
        return watched

    return decorate


def _listed(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, (list, tuple, set)) or inspect.isgenerator(value):
        return list(value)
    return [] if value is None else [value]
