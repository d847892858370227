"""A bad step on disk: its arguments, the weights and the random states. No pickle.

The file is safetensors. Its metadata has one entry, "gradpdb.step": JSON that names the tensors.
"""

import base64
import dataclasses
import inspect
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ....runtime.files import atomic
from ..compat import memory
from .step import TrainingStep
from .step_state import StepParts, StepState

FORMAT = 1
#: As format 1, but a large numpy array is a tensor of bytes: the JSON may have 100 MB at most.
FORMAT_WITH_ARRAYS = 2
_LARGEST_IN_JSON = 2**16
_KEY = "gradpdb.step"


class _Unsaveable(Exception):
    """An argument is of a sort that the file cannot hold."""


def save(
    pattern: str, step: TrainingStep, state: StepState, number: int, scale: float | None
) -> str:
    """Write the step as things stand now. Returns the file's path."""
    path = pattern.replace("{step}", str(number))
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        stem, suffix = os.path.splitext(path)
        path = f"{stem}.rank{distributed.get_rank()}{suffix}"
    tensors: dict[str, Tensor] = {}

    def argument(value: Any) -> Any:
        try:
            return _encode(value, tensors)
        except (_Unsaveable, RecursionError):
            return {"missing": type(value).__name__}

    weights = {k: v for k, v in state.named(buffers=True).items() if memory.is_dense(v)}
    header = {
        "format": FORMAT,
        "step": number,
        "scale": scale,
        "args": list(map(argument, step.args)),
        "kwargs": {name: argument(value) for name, value in step.kwargs.items()},
        "weights": {
            name: _encode(each, tensors, f"weights/{name}") for name, each in weights.items()
        },
        "evaluating": [name for name, each in _modules(state).items() if not each.training],
        "generators": {
            name: _encode(each, tensors) for name, each in state.random.by_name().items()
        },
    }
    if any(key.startswith("arrays/") for key in tensors):
        header["format"] = FORMAT_WITH_ARRAYS
    with atomic(path) as file:
        file.write(safetensors.torch.save(tensors, {_KEY: json.dumps(header)}))
    return path


@dataclass
class SavedStep:
    """A step as it was read from its file."""

    path: str
    step: int
    scale: float | None
    args: list[Any]
    kwargs: dict[str, Any]
    weights: dict[str, Tensor]
    evaluating: list[str]
    generators: dict[str, Any]

    def arguments(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The saved arguments, with those given in their places."""
        signature = inspect.signature(function)
        try:
            bound = signature.bind_partial(*self.args, **self.kwargs)
            bound.arguments.update(signature.bind_partial(*args, **kwargs).arguments)
            signature.bind(*bound.args, **bound.kwargs)
        except TypeError as error:
            raise TypeError(f"the arguments in {self.path} do not fit this step: {error}") from None
        for name, value in bound.arguments.items():
            if isinstance(value, _Unsaveable):
                raise TypeError(
                    f"{self.path} does not hold the argument {name!r}, because a {value} "
                    f"cannot be saved: give it, as in retry(path, {name}=...)"
                )
        return bound.args, bound.kwargs

    def restore(self, state: StepState) -> None:
        """A fix may add weights, which keep their values. All the saved ones must fit."""
        weights = state.named(buffers=True)
        for name, value in self.weights.items():
            if name not in weights:
                raise ValueError(f"{self.path} has the weight {name}, which this model lacks")
            if weights[name].shape != value.shape:
                raise ValueError(
                    f"{name} has the shape {list(value.shape)} in {self.path}, "
                    f"and {list(weights[name].shape)} in this model"
                )
        with torch.no_grad():
            for name, value in self.weights.items():
                weights[name].copy_(value)
        for parameter in state.parameters:
            parameter.grad = None
        for name, module in _modules(state).items():
            module.training = name not in self.evaluating
        state.random.load(self.generators)


def load(path: str | os.PathLike[str]) -> SavedStep:
    path = os.fspath(path)
    open(path, "rb").close()  # for the usual error, with the name in it
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            version = header["format"]
            if version in (FORMAT, FORMAT_WITH_ARRAYS):
                return SavedStep(
                    path,
                    int(header["step"]),
                    header["scale"] and float(header["scale"]),
                    [_decode(each, file) for each in header["args"]],
                    {name: _decode(each, file) for name, each in header["kwargs"].items()},
                    {
                        name: file.get_tensor(each["tensor"])
                        for name, each in header["weights"].items()
                    },
                    list(header["evaluating"]),
                    {name: _decode(each, file) for name, each in header["generators"].items()},
                )
    except (
        safetensors.SafetensorError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
    ) as error:
        raise ValueError(f"{path} is damaged, or is no step that gradpdb.watch saved") from error
    raise ValueError(f"{path} has format {version}; this gradpdb reads formats 1 and 2")


def _modules(state: StepParts) -> dict[str, torch.nn.Module]:
    return {
        path: module
        for number, (name, root) in enumerate(state.roots)
        for path, module in root.named_modules(prefix=name or str(number))
    }


def _encode(value: Any, tensors: dict[str, Tensor], key: str | None = None) -> Any:
    def members(pairs: Any) -> list[Any]:
        return [[_encode(name, tensors), _encode(item, tensors)] for name, item in pairs]

    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        if not memory.is_dense(value) or value.dtype is torch.complex128:
            raise _Unsaveable
        key = key or f"values/{len(tensors)}"
        tensors[key] = value.detach().resolve_conj().to("cpu", copy=True).contiguous()
        return {"tensor": key, "device": str(value.device), "grad": value.requires_grad}
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcSU":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        if value.nbytes > _LARGEST_IN_JSON:
            key = f"arrays/{len(tensors)}"
            tensors[key] = torch.from_numpy(np.asarray(value).flatten().view(np.uint8))
            return {"bytes": key, "dtype": value.dtype.str, "shape": shape}
        data = base64.b64encode(value.tobytes()).decode()
        return {"array": data, "dtype": value.dtype.str, "shape": shape}
    if cls in (list, tuple):
        return {cls.__name__: [_encode(each, tensors) for each in value]}
    name = [cls.__module__, cls.__qualname__]
    if isinstance(value, Mapping):
        return {"dict": members(value.items()), "class": None if cls is dict else name}
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return {"fields": members(zip(cls._fields, value, strict=True)), "class": name}
    if cls is SimpleNamespace:
        return {"fields": members(vars(value).items()), "class": None}
    if dataclasses.is_dataclass(cls):
        names = [each.name for each in dataclasses.fields(cls)]
        return {"fields": members((each, getattr(value, each)) for each in names), "class": name}
    raise _Unsaveable


class _OtherMapping(dict[Any, Any]):
    """Stands for a mapping of another class, such as a tokenizer's batch."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def to(self, *args: Any, **kwargs: Any) -> "_OtherMapping":
        self.update({k: v.to(*args, **kwargs) for k, v in self.items() if isinstance(v, Tensor)})
        return self


def _decode(item: Any, file: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if "missing" in item:
        return _Unsaveable(item["missing"])
    if "tensor" in item:
        tensor, device = file.get_tensor(item["tensor"]).clone(), torch.device(item["device"])
        here = torch.accelerator.current_accelerator(check_available=True)
        if here is not None and here.type == device.type:
            tensor = tensor.to(
                device if (device.index or 0) < torch.accelerator.device_count() else here
            )
        return tensor.requires_grad_(bool(item["grad"]))
    if "array" in item or "bytes" in item:
        is_inline = "array" in item
        data = (
            base64.b64decode(item["array"]) if is_inline else file.get_tensor(item["bytes"]).numpy()
        )
        flat = np.frombuffer(data, np.dtype(item["dtype"])).copy()
        return flat[0] if item["shape"] is None else flat.reshape(item["shape"])
    for cls in (list, tuple):
        if cls.__name__ in item:
            return cls(_decode(each, file) for each in item[cls.__name__])
    members = {
        _decode(k, file): _decode(v, file) for k, v in item["dict" if "dict" in item else "fields"]
    }
    if "dict" in item:
        return _OtherMapping(members) if item["class"] else members
    return _record(item["class"], members)


def _record(name: list[str] | None, members: dict[str, Any]) -> Any:
    """A named tuple or a dataclass. Nothing is imported for it, and no constructor runs."""
    cls: Any = getattr(sys.modules.get(name[0]), "__dict__", {}).get(name[1]) if name else None
    if isinstance(cls, type):
        if issubclass(cls, tuple) and getattr(cls, "_fields", None) == tuple(members):
            return tuple.__new__(cls, members.values())
        if dataclasses.is_dataclass(cls) and [f.name for f in dataclasses.fields(cls)] == [
            *members
        ]:
            record: object = object.__new__(cls)
            for field, value in members.items():
                object.__setattr__(record, field, value)
            return record
    return SimpleNamespace(**members)
