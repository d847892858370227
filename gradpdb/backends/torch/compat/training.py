"""Private names of modules, optimizers and `GradScaler`."""

import sys
from types import CodeType
from typing import Any

import torch

from ....frames import Snapshot
from .lookup import exists, need

MODULE_CALL_CODES: tuple[CodeType] = (torch.nn.Module.__call__.__code__,)
BATCH_NORM_CODE: CodeType = torch.nn.BatchNorm2d.forward.__code__
HAS_PROFILER_START = exists("autograd.profiler.profile._start_trace")
PROFILER_START = (torch.autograd.profiler.profile, "_start_trace")
_group_tensors = need("_C._group_tensors_by_device_and_dtype")
#: `(tensors, flag, one)`: sets the flag if any is not finite. Versions stay as they are.
flag_nonfinite = need("_amp_foreach_non_finite_check_and_unscale_")
_optim = sys.modules[torch.optim.Optimizer.__module__]
#: Not through `register_…`: each new key would make a compiled step compile again.
BEFORE_UPDATE: dict[Any, Any] = need("_global_optimizer_pre_hooks", _optim)
AFTER_UPDATE: dict[Any, Any] = need("_global_optimizer_post_hooks", _optim)


def scale_of(scaler: Any) -> torch.Tensor | None:
    return scaler._scale  # type: ignore[no-any-return]


def by_device_and_dtype(tensors: list[torch.Tensor]) -> list[tuple[Any, list[torch.Tensor]]]:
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
