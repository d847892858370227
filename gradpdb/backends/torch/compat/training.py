"""Private names of modules, optimizers and `GradScaler`."""

import sys
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

import torch

from ....frames import Snapshot
from .lookup import exists, optional, or_else, say_lost

#: Those of an optimizer's `step`, as its hooks get them: the first is the optimizer.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
MODULE_CALL_CODES: tuple[CodeType] = (torch.nn.Module.__call__.__code__,)
BATCH_NORM_CODE: CodeType = torch.nn.BatchNorm2d.forward.__code__
HAS_PROFILER_START = exists("autograd.profiler.profile._start_trace")
PROFILER_START = (torch.autograd.profiler.profile, "_start_trace")
_group_tensors = optional("_C._group_tensors_by_device_and_dtype")
_optim = sys.modules[torch.optim.Optimizer.__module__]
_UPDATE_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")


def _flag_one_by_one(tensors: list[torch.Tensor], flag: torch.Tensor, one: torch.Tensor) -> None:
    for each in tensors:
        flag += ~each.isfinite().all()


#: `(tensors, flag, one)`: sets the flag if any is not finite. Versions stay as they are.
flag_nonfinite = or_else("_amp_foreach_non_finite_check_and_unscale_", _flag_one_by_one)


@cache
def _update_hooks() -> list[dict[Any, Any]]:
    tables = [optional(name, _optim) for name in _UPDATE_HOOKS]
    for name, table in zip(_UPDATE_HOOKS, tables, strict=True):
        if table is None:
            say_lost(f"optim.optimizer.{name}", "watch mode does not see an optimizer's update")
    return [{} if table is None else table for table in tables]


def hook_updates(key: object, before: Any, after: Any) -> None:
    """Not through `register_…`: each new key would make a compiled step compile again."""
    hooks_before, hooks_after = _update_hooks()
    hooks_before[key], hooks_after[key] = before, after


def unhook_updates(key: object) -> None:
    for table in _update_hooks():
        table.pop(key, None)


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    parameters: list[torch.Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Among the arguments of `step`, without the optimizer itself."""
    closure = kwargs.get("closure", args[0] if args else None)
    return closure if callable(closure) and not isinstance(closure, torch.nn.Module) else None


def with_closure(closure: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Arguments:
    """For a hook to return, so that the optimizer calls this closure in place of its own."""
    if "closure" in kwargs:
        return args, {**kwargs, "closure": closure}
    return (args[0], closure, *args[2:]), kwargs


def scale_of(scaler: Any) -> torch.Tensor | None:
    return scaler._scale  # type: ignore[no-any-return]


def by_device_and_dtype(tensors: list[torch.Tensor]) -> list[tuple[Any, list[torch.Tensor]]]:
    if _group_tensors is None:
        return [((each.device, each.dtype), [each]) for each in tensors]
    return [(key, lists[0]) for key, (lists, _) in _group_tensors([tensors], False).items()]


def module_tables(attributes: dict[str, Any]) -> tuple[Any, Any, Any]:
    """A module's own children, parameters and buffers, from its `vars`."""
    return attributes["_modules"], attributes["_parameters"], attributes["_buffers"]


def scaler_state(scaler: Any) -> tuple[list[torch.Tensor], dict[int, dict[str, Any]]]:
    """All that a `GradScaler` changes: its tensors, and how far it got with each optimizer."""
    return [scaler._scale, scaler._growth_tracker], scaler._per_optimizer_states


def has_checked(stage: dict[str, Any]) -> bool:
    """Whether a scaler has looked at any gradient of the optimizer that this stage is for."""
    return bool(stage["found_inf_per_device"])


def functionals_running(snapshot: Snapshot | None) -> list[str]:
    """The functions of `torch.nn.functional` on a stack."""
    codes = (each.info.code for each in snapshot or ())
    return [code.co_name for code in codes if code.co_filename == torch.nn.functional.__file__]
