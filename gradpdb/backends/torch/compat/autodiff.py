"""Private names of the backward engine, its nodes and forward mode."""

import operator
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from .lookup import exists, need, patch_point

FORMAT_STACK = patch_point("fx.traceback", "format_stack")
RUN_BACKWARD = patch_point("autograd", "_engine_run_backward")
UNPACK_DUAL = patch_point("autograd.forward_ad", "unpack_dual")
#: Whether the results of `torch.func.jvp` and `jacfwd` can be checked.
HAS_JVP_HOOK = exists("_functorch.eager_transforms._jvp_with_argnums")
JVP = (need("_functorch.eager_transforms"), "_jvp_with_argnums")

ENGINE_CODE: CodeType = need("autograd.graph._engine_run_backward").__code__
GRAD_CODE: CodeType = need("autograd.grad").__code__
AccumulateGrad = need("_C._functions.AccumulateGrad")
PythonNode = need("_C._FunctionBase")
current_node = need("_C._current_autograd_node")
current_task = need("_C._current_graph_task_id")
forward_grad_enabled = need("_C._is_fwd_grad_enabled")
_run_engine = need("autograd.graph._engine_run_backward")


def hooks_registered() -> int:
    """How many hooks of any sort this process has registered."""
    return torch.utils.hooks.RemovableHandle.next_id


def made_by(value: object, node: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.grad_fn is node  # type: ignore[attr-defined]


def sequence_number(node: Any) -> int:
    """It falls along every edge of a graph that one thread made."""
    return int(node._sequence_nr())


def leaf_hooks(tensor: torch.Tensor, after: bool = True) -> list[Callable[..., Any]]:
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks if after else None)
    return [hook for table in tables if table for hook in table.values()]


class BackwardCall(NamedTuple):
    """The arguments of one call of the engine, by `backward` or by `grad`."""

    roots: Sequence[Any]
    seeds: Sequence[Any]
    keeps_graph: bool
    makes_graph: bool
    inputs: Sequence[Any]
    #: Whether gradients go into `.grad`, and are not returned.
    accumulates: bool
    allows_unused: bool = True

    def run(self) -> Any:
        """Call the engine itself, past every wrapper."""
        given = tuple(self.roots), tuple(self.seeds), self.keeps_graph, self.makes_graph
        return _run_engine(
            *given, tuple(self.inputs), self.allows_unused, accumulate_grad=self.accumulates
        )


def backward_call(roots: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BackwardCall:
    """From the arguments of `_engine_run_backward`."""
    names = ("grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable")
    given = dict(zip((*names, "accumulate_grad"), args, strict=False)) | kwargs
    return BackwardCall(
        roots,
        given["grad_tensors"],
        bool(given["keep_graph"]),
        bool(given["create_graph"]),
        given.get("inputs") or (),
        bool(given.get("accumulate_grad")),
        bool(given.get("allow_unreachable")),
    )


class SavedValues:
    """Reads what a node saved, with no version check and without running unpack hooks."""

    _names: dict[type, tuple[list[str], list[str]]] = {}  # noqa: RUF012

    def __init__(self, node: Any) -> None:
        self.node = node
        names = self._names.get(type(node))
        if names is None:
            listed = dir(type(node))
            tensors = [n[11:] for n in listed if n.startswith("_raw_saved_")]
            others = [n[7:] for n in listed if n.startswith("_saved_") and n[7:] not in tensors]
            names = self._names[type(node)] = (tensors, others)
        self._tensor_names, self._other_names = names

    def _raw(self) -> Iterator[tuple[str, Any]]:
        for name in self._tensor_names:
            try:
                raw = getattr(self.node, f"_raw_saved_{name}")
            except RuntimeError:  # a list of tensors, already freed
                yield name, None
                continue
            if isinstance(raw, (tuple, list)):
                yield from ((f"{name}[{i}]", each) for i, each in enumerate(raw))
            else:
                yield name, raw

    def is_packed(self) -> bool:
        """Whether checkpointing or the user's own hooks hold its tensors."""
        return any(raw is not None and raw.unpack_hook is not None for _, raw in self._raw())

    def is_freed(self) -> bool:
        for name, raw in self._raw():
            if raw is None:
                return True
            if raw.unpack_hook is None and raw.data is None and "[" not in name:
                try:
                    getattr(self.node, f"_saved_{name}")
                except RuntimeError:
                    return True
        return False

    def tensors(self) -> dict[str, torch.Tensor | None]:
        """By name; None for one that is freed, packed away or was never needed."""
        found = {}
        for name, raw in self._raw():
            data = None if raw is None else raw.data
            found[name] = data if isinstance(data, torch.Tensor) else None
        return found

    def others(self) -> dict[str, Any]:
        return {name: getattr(self.node, f"_saved_{name}") for name in self._other_names}

    def numbers(self) -> dict[str, Any]:
        """The saved scalar operands, such as an exponent."""
        wanted = [name for name in self._other_names if name in ("other", "exponent", "self")]
        return {name: getattr(self.node, f"_saved_{name}") for name in wanted}


def saved_reader(node: Any) -> Callable[[Any], dict[str, Any]]:
    """A quick way to read the saved tensors of any node of this one's class, by name.

    For one that a saved-tensor hook has packed, it gives what the hook made of it.
    """

    def read_any(node: Any) -> dict[str, Any]:
        return {name: raw and raw.data for name, raw in SavedValues(node)._raw()}

    names = SavedValues(node)._tensor_names
    if isinstance(node, PythonNode) or not names or list(read_any(node)) != names:
        return read_any  # it has saved a list
    read_all = operator.attrgetter(*(f"_raw_saved_{name}.data" for name in names))
    if len(names) == 1:
        return lambda node: {names[0]: read_all(node)}
    return lambda node: dict(zip(names, read_all(node), strict=False))


def hook_table(leaf: torch.Tensor) -> Any:
    return leaf._backward_hooks
