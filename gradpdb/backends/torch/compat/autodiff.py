"""Private names of the backward engine, its nodes and forward mode."""

from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from .lookup import answer, exists, need, optional, or_else, patch_point

FORMAT_STACK = patch_point("fx.traceback", "format_stack")
RUN_BACKWARD = patch_point("autograd", "_engine_run_backward")
UNPACK_DUAL = patch_point("autograd.forward_ad", "unpack_dual")
#: Whether the results of `torch.func.jvp` and `jacfwd` can be checked.
HAS_JVP_HOOK = exists("_functorch.eager_transforms._jvp_with_argnums")
JVP = (optional("_functorch.eager_transforms"), "_jvp_with_argnums")

#: Before, a custom Function's node dies with its graph even while Python refers to it.
HAS_OWNING_PYTHON_NODES = torch.__version__ >= "2.13"
ENGINE_CODE: CodeType = need("autograd.graph._engine_run_backward").__code__
GRAD_CODE: CodeType = need("autograd.grad").__code__
MAKE_SEEDS_CODE: CodeType | None = optional("autograd._make_grads.__code__")
AccumulateGrad = need("_C._functions.AccumulateGrad")
is_accumulate_grad = partial(type.__instancecheck__, AccumulateGrad)
PythonNode = need("_C._FunctionBase")
#: Ends a checkpoint's second forward pass, once that has made all that is needed.
StopRecomputation = optional("utils.checkpoint._StopRecomputationError")
current_node = need("_C._current_autograd_node")
current_task = need("_C._current_graph_task_id")
forward_grad_enabled = or_else("_C._is_fwd_grad_enabled", answer(True))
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


def call_in_thread_of(device: torch.device, function: Callable[[], None]) -> None:
    """The engine has one thread for each device, which only a backward pass can reach."""
    with torch.enable_grad():
        leaf = torch.empty(0, device=device, requires_grad=True)
        view = leaf.view(0)
    view.register_hook(lambda _: function())
    BackwardCall([view], [leaf.detach()], False, False, [leaf], accumulates=False).run()


def backward_call(
    roots: Any,
    grad_tensors: Any,
    keep_graph: bool,
    create_graph: bool,
    inputs: Any = None,
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
    **others: object,
) -> BackwardCall:
    """It takes the arguments of `_engine_run_backward`."""
    fields = roots, grad_tensors, keep_graph, create_graph, inputs or (), accumulate_grad
    return tuple.__new__(BackwardCall, (*fields, allow_unreachable))


def hook_table(leaf: torch.Tensor) -> Any:
    return leaf._backward_hooks


def node_class(op: str) -> type | None:
    """That of the derivative of an op's first overload, as in `node_class("Add")`."""
    return optional(f"_C._functions.{op}Backward0")  # type: ignore[no-any-return]
