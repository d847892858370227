"""What `model.Backend` asks for, for PyTorch."""

import atexit
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from ... import frames
from ...model import ArrayType, Finding, Graph, Holder, Membership, Node, TrainingRun, ValueHistory
from ...runtime.patching import patch
from . import FRAMEWORK as FRAMEWORK
from . import checked_calls, compiled, escapes
from .backward.graph import TorchGraph
from .backward.passes import current_pass
from .compat import autodiff, dispatch, node_hooks, saved
from .compat.training import MODULE_CALL_CODES
from .compiled import regions
from .distributed import ranks
from .forward import (
    checkpoints,
    compat_patches,
    composites,
    loaders,
    optimizers,
    parameters,
    scripted,
)
from .forward.op_mode import recorder
from .record import node_stacks
from .record.holding import hold_tensor
from .record.recording import recording
from .tensors import TensorReader
from .training import applies, starvation, updates
from .training.inquiry import Inquiry

DIRECTORIES = (os.path.dirname(torch.__file__),)
MODULE_CALLS = MODULE_CALL_CODES
ARRAYS: dict[type, ArrayType] = {torch.Tensor: TensorReader()}
HOLDERS: dict[type, Holder | None] = {
    torch.Tensor: hold_tensor,
    torch.Size: None,
    torch.nn.Module: frames.hold_weakly,
    torch.optim.Optimizer: frames.hold_weakly,
    torch.utils.data.DataLoader: frames.hold_weakly,
}


def install(undo: ExitStack) -> None:
    recording.checks.configure()
    undo.callback(recording.clear)
    for part in (
        node_stacks,
        saved,
        node_hooks,
        checked_calls,
        optimizers,
        composites,
        compat_patches,
        scripted,
        regions,
        parameters,
        checkpoints,
        loaders,
        escapes,
        applies,
    ):
        part.install(undo)
    recording.active = True
    undo.callback(setattr, recording, "active", False)
    _watch_new_threads(undo)
    enter_thread()
    configure()
    undo.callback(leave_thread)
    atexit.register(leave_thread)
    undo.callback(atexit.unregister, leave_thread)


def configure() -> None:
    updates.configure()


def enter_thread() -> None:
    dispatch.add_mode(recorder)


def leave_thread() -> None:
    dispatch.remove_mode(recorder)


def _watch_new_threads(undo: ExitStack) -> None:
    """A dispatch mode belongs to one thread."""
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def watched(thread: threading.Thread) -> None:
        enter_thread()
        try:
            bootstrap(thread)
        finally:
            leave_thread()

    patch(undo, threading.Thread, "_bootstrap_inner", watched)


def explain(error: BaseException) -> Finding | None:
    compiled.add_eager_frames(error)
    return ranks.explain(error) or starvation.of_ddp_error(error) or escapes.finding_of(error)


def history_of(value: object) -> ValueHistory | None:
    return escapes.history_of(value)


def running() -> tuple[Graph, Node] | None:
    real = autodiff.current_node()
    if real is None:
        return None
    run = current_pass()
    if run is not None:
        run.wake(leaves=True)  # whoever asks may go on to step from node to node
    graph = run.graph() if run is not None else TorchGraph([real])
    return graph, graph.node(real)


def locate(value: Any, near: Sequence[object]) -> tuple[Graph, Node] | None:
    real = value if hasattr(type(value), "next_functions") else _maker(value)
    if real is None and not issubclass(type(value), torch.Tensor):
        return None
    ends = [node for node in map(_maker, near) if node is not None]
    known = [each for each in near if type(each) is TorchGraph]
    if real is None:  # a leaf has a node only in a graph that uses it
        nodes = (node for each in (*known, TorchGraph(ends)) for node in each.everything())
        leaves = (node for node in nodes if type(node) is autodiff.AccumulateGrad)
        if (real := next((node for node in leaves if node.variable is value), None)) is None:
            return None
    graph = next((each for each in known if real in each.everything()), None) or TorchGraph([real])
    graph.reach(ends)
    return graph, graph.node(real)


def _maker(value: Any) -> Any:
    if not issubclass(type(value), torch.Tensor):
        return None
    with dispatch.no_torch_function():
        return value.grad_fn


def membership() -> Membership | None:
    return ranks.membership()


def training() -> TrainingRun | None:
    return Inquiry()
