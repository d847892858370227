"""One backward call: its graph, the hooks on its nodes, and what they noticed."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import filterfalse, repeat
from operator import itemgetter
from types import FrameType
from typing import Any

from torch import Tensor

from .... import frames
from ....model import Gradients
from ....runtime import device_threads, session
from ....runtime.faults import contained, report_fault
from ....runtime.options import Options
from ..compat import autodiff, dispatch, dynamo, messages
from ..compat.node_hooks import NodeHooks
from ..compat.saved import SavedValues
from ..forward.op_mode import recorder
from ..record import node_stacks
from ..record.holding import evidence
from ..record.recording import recording
from ..record.taints import BadTensor
from ..record.tokens import Freeing, Token
from ..tensors import quiet
from . import hook_sampling
from .gradients import Edge, GradientFlow
from .graph import TorchGraph, leads_to
from .late_nodes import IN_HISTORY, IN_NODE, Window
from .walk import Walk

_HIDE_WARNING: Any = ("ignore", messages.ANOMALY_WARNING, UserWarning, None, 0)


@contextmanager
def _anomaly_warning_hidden() -> Iterator[None]:
    filters: Any = warnings.filters
    filters.insert(0, _HIDE_WARNING)
    yield
    with suppress(ValueError):  # the program has reset them
        filters.remove(_HIDE_WARNING)


def current_pass() -> "Pass | None":
    running = node_stacks.current_pass()
    return running if isinstance(running, Pass) else None


class Scale:
    """That of a `GradScaler`, read from its device at most once."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._value: float | None = None

    def __float__(self) -> float:
        if self._value is None:
            self._value = self.tensor.item()
        return self._value

    def note(self, values: list[float]) -> None:
        """It has been read in a batch."""
        (self._value,) = values


class Pass:
    """A backward call that is being recorded, from before it starts until it has been judged."""

    def __init__(self, call: autodiff.BackwardCall) -> None:
        self.roots, self.seeds, self.inputs = call.roots, call.seeds, call.inputs
        self.keeps_graph, self.makes_graph = call.keeps_graph, call.makes_graph
        self.accumulates = call.accumulates
        self.thread = threading.get_ident()
        self.outer: Pass | None = current_pass()
        self.is_nested = self.outer is not None
        self.options: Options = self.outer.options if self.outer else session.options()
        self.call = node_stacks.capture(3)
        self.serial = recording.nodes.count
        #: The scale of the `GradScaler` that the loss went through.
        self.scale: Scale | None = self.outer.scale if self.outer else None
        self.leaves: dict[int, Any] = {}
        starts = (edge[0] for edge in map(self.edge_of, self.roots) if edge)
        self._walk = walk = Walk(starts, self.accumulates and bool(recording.checks.waiting))
        self.nodes, self.leaves, self._tokens = walk.nodes, walk.leaves, walk.tokens
        if (scale := walk.scale()) is not None:
            self.scale = Scale(scale)
        #: Whether the program has code that will run in it, other than hooks that it always has.
        self.runs_python = bool(self._walk.python_nodes) or not hook_sampling.has_no_new_hooks()
        self.flow = GradientFlow(self.call, set(filter(None, map(self.edge_of, call.inputs))))
        # Without `create_graph`, a node that is made is one of a forward pass run again.
        self.order: int = self._order() if self.makes_graph else 0
        self.follows = self.options.checks_anything or all(recording.user_anomaly_mode)
        self._predicate = self.options.predicate
        #: The node that raised, or the first for which the predicate fired.
        self.failed: Any = None
        self.fired: Any = None
        #: The debugger raised from a hook, to quit: that is no failure of the program's.
        self.interrupted = False
        #: The finished passes that ran inside this one's nodes.
        self.nested: list[Pass] = []
        #: Once they have been read: the loss, and the norms of the leaves' gradients by id.
        self.loss: float | None = None
        self.gradient_norms: dict[int, float] = {}
        self.bad_roots: list[BadTensor] = []
        self.bad_gradients: list[BadTensor] = []
        #: For a nested `grad` call: its bad results, which its caller may yet mask.
        self.bad_results: list[BadTensor] = []
        self.evidence: list[frames.Snapshot] = []
        #: An `ExitStack` would cost a small pass as much as its hooks do.
        self._undo: list[Callable[[], object]] = []
        self._handles: list[Any] = []
        self._sleeping: list[Any] = []
        #: The leaves and views that need a hook only for a prompt or a predicate.
        self._idle: list[Any] = []
        self._hooks_before = -1
        self._bare = self._is_unobserved = False
        self._graph: TorchGraph | None = None

    def _order(self) -> int:
        if self.outer is not None and self.outer.makes_graph:
            return self.outer.order  # it only helps to compute the outer call's result
        orders = map(getattr, self._tokens, repeat("order"), repeat(0))
        derived = filter(itemgetter(0), zip(orders, self.nodes, strict=True))
        # A call runs only what leads to its inputs: each step of an unrolled descent takes a plain
        # gradient, although the graph behind its input holds those of the earlier steps.
        ends = {node for node, _ in self.flow.targets}
        seen: set[Any] = set()
        for order, node in sorted(derived, key=itemgetter(0), reverse=True):
            if not ends or leads_to(node, ends, seen):
                return int(order) + 1
        return 1

    def edge_of(self, value: Any) -> Edge | None:
        """Of a tensor or a `GradientEdge`. None for a leaf that is not in this graph."""
        if not isinstance(value, Tensor):
            return (value.node, value.output_nr) if hasattr(value, "output_nr") else None
        with dispatch.no_torch_function():
            node = value.grad_fn or self.leaves.get(id(value))
            return None if node is None else (node, value.output_nr)

    def graph(self) -> TorchGraph:
        """It knows those of all the passes inside this one, however deep."""
        graph = self._own_graph()
        known = set(graph.nested)
        graph.nested += [g for each in self.all_nested() if (g := each._own_graph()) not in known]
        return graph

    def _own_graph(self) -> TorchGraph:
        if self._graph is None:
            roots = [edge[0] for edge in map(self.edge_of, self.roots) if edge]
            self._graph = TorchGraph(roots, self.call, self.flow)
        return self._graph

    def all_nested(self) -> list["Pass"]:
        """Each before those inside it. They may be thousands deep, so this does not recurse."""
        found, waiting = [], self.nested[::-1]
        while waiting:
            found.append(waiting.pop())
            waiting += found[-1].nested[::-1]
        return found

    def start(self, caller: FrameType) -> None:
        """`caller` is a frame of this thread that will be running until the pass has ended."""
        recording.passes.append(self)
        self._undo.append(partial(recording.passes.remove, self))
        self._enter(dispatch.without_mode(recorder))
        self._undo.append(self._unhook)
        if not self.is_nested:
            self._enter(device_threads.calling(caller, self._in_each_thread))
        # A node with no token would make torch warn that it has no forward trace.
        for node in self._walk.unrecorded:
            node.metadata["traceback_"] = node_stacks.new_token(None, None, 0)
        # Gradients can be read directly unless something would see that, or record it.
        self._is_unobserved = not (
            dispatch.mode_count() or dispatch.has_function_mode() or dispatch.in_transform()
        )
        self._bare = self._is_unobserved and not self.makes_graph
        self._hooks_before = autodiff.hooks_registered()
        for node in self._walk.python_nodes:
            self._handles.append(node.register_prehook(partial(self._before_python, node)))
            self._handles.append(node.register_hook(self._after_python))
        self._sleeping = list(self.nodes)
        if self.follows and (recording.checks.waiting or recording.checks.forced):
            self._open_window()
        if self._predicate or session.node_listener:
            self.wake(leaves=True)
        elif self.follows and self._may_rest():
            checked, self._sleeping = hook_sampling.split(self.nodes, self._tokens)
            if self.flow.slots is not None:
                needed = self.flow.slots.needs(self._sleeping)
                self._handles.append(NodeHooks(self._measuring_hook, needed))
            self._handles.append(NodeHooks(self._hook, checked))
            self.flow.sees_all = False
        elif self.follows:
            self.wake()

    def _open_window(self) -> None:
        """For a pass whose gradients cannot be read until it has ended."""
        flow = self.flow
        flow.window = (self.outer and self.outer.flow.window) or Window()
        flow.window.feeding_leaves.update(self._walk.feeding_leaves)
        if not (self.is_nested or self.runs_python) and flow.slots is None:
            flow.passed_over = hook_sampling.views_among(self.nodes)
            flow.passed_over.difference_update(map(itemgetter(0), flow.targets))
            if self.keeps_graph:
                flow.window.elsewhere = dict.fromkeys(self.nodes, IN_NODE)
                return
            told = hook_sampling.told_by_results(self.nodes, self._tokens)
            flow.window.elsewhere = dict.fromkeys(told, IN_HISTORY)
        with quiet():
            flow.window.read_ahead(self.nodes)

    def _in_each_thread(self, function: Callable[[], None]) -> None:
        with quiet():
            tensors = [*self.roots, *(node.variable for node in self.leaves.values())]
            used = {each.device for each in tensors if isinstance(each, Tensor) and not each.is_cpu}
        with session.paused():
            for device in used:
                autodiff.call_in_thread_of(device, function)

    def _may_rest(self) -> bool:
        # Under a deferred check nothing is known of any gradient until the pass has ended.
        busy = self.is_nested or self.flow.window or self.flow.is_alert or self._walk.unrecorded
        return (
            not (busy or (self.flow.slots and self.flow.slots.every_node))
            and hook_sampling.all_is_ordinary()
            and hook_sampling.are_recorded(self._tokens)
        )

    def wake(self, leaves: bool = False) -> None:
        """Hook the nodes that were left alone while all gradients were ordinary."""
        sleeping, self._sleeping = self._sleeping, []
        if leaves:
            sleeping, self._idle = sleeping + self._idle, []
        else:
            idle = self.flow.passed_over.union(self.leaves.values())
            self._idle += filter(idle.__contains__, sleeping)
            sleeping = list(filterfalse(idle.__contains__, sleeping))
        is_late = self.flow.window is not None and self._is_unobserved and not self._predicate
        self._handles.append(NodeHooks(self._late_hook if is_late else self._hook, sleeping))

    def add_hooks(self, handles: list[Any]) -> None:
        """Those of other parts of gradpdb, to be removed with its own."""
        self._handles += handles

    def _enter(self, block: AbstractContextManager[None]) -> None:
        block.__enter__()
        self._undo.append(partial(block.__exit__, None, None, None))

    def stop(self) -> None:
        if self._undo:
            try:
                self._undo.pop()()
            finally:
                self.stop()

    def _unhook(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._sleeping, self._idle = [], [], []
        if not self.is_nested:
            hook_sampling.pass_ended(self._hooks_before, self.keeps_graph)
        for node in self._walk.unrecorded:
            node.metadata.pop("traceback_", None)

    def _before_python(self, node: Any, grad_out: tuple[Any, ...]) -> None:
        # If it raises, this is all that there will be of its gradients.
        with contained("keeping a gradient"):
            self.flow.grads[node] = Gradients((), tuple(map(frames.hold, grad_out)))
            if "Checkpoint" in node.name():
                # It runs forward ops again. The engine resets the modes after each node.
                dispatch.add_mode(recorder)

    def _after_python(self, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        if self.makes_graph and not autodiff.HAS_OWNING_PYTHON_NODES:
            with contained("keeping a node's parent"), quiet():
                for node in filter(None, (each.grad_fn for each in grad_in if each is not None)):
                    if node_stacks.parent_of(node) is autodiff.current_node():
                        node.metadata["gradpdb_parents_graph"] = self.roots
        # A device's thread lives on, and would keep the last snapshots that were taken in it.
        if threading.get_ident() != self.thread:
            with contained("releasing frames"):
                frames.store.release(sys._getframe())

    def _hook(self, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        node, flow = autodiff.current_node(), self.flow
        if flow.grads:
            flow.grads.pop(node, None)
        if self.follows and grad_in:  # a leaf's gradient is looked at when the pass has ended
            try:
                if flow.window is not None:
                    with quiet():
                        flow.window.add(flow.unread, node, grad_in, grad_out)
                elif not (
                    self._bare and not flow.is_alert and flow.is_calm(node, grad_in, grad_out)
                ):
                    with quiet():
                        flow.observe(node, grad_in, grad_out)
                if flow.is_alert and self._sleeping:
                    self.wake()
            except Exception as error:
                report_fault("checking a gradient", error)
        if self._predicate and self._predicate(node, grad_in, grad_out) and self.fired is None:
            self.fired = node
            self._keep(node, grad_in, grad_out)
        if session.node_listener is not None and not session.pauses:
            self._tell(node, grad_in, grad_out)

    def _late_hook(self, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        """`_hook` for the usual node on an accelerator, where every node has one."""
        flow = self.flow
        if flow.grads or session.node_listener or not (grad_in and self.follows):
            self._hook(grad_in, grad_out)
            return
        try:
            flow.window.add(flow.unread, autodiff.current_node(), grad_in, grad_out)  # type: ignore[union-attr]
        except Exception as error:
            report_fault("checking a gradient", error)

    def _measuring_hook(self, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        """For a node that only the spike check looks at. Once all are awake, `_hook` has it."""
        if self._sleeping and not (self.flow.slots and self.flow.slots.put_aside(grad_in)):
            self._hook(grad_in, grad_out)

    def _keep(self, node: Any, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        with quiet():
            held = Gradients(tuple(map(evidence, grad_in)), tuple(map(evidence, grad_out)))
            saved = {name: evidence(t) for name, t in SavedValues(node).tensors().items()}
        snapshot = node_stacks.own_snapshot(node)
        self.flow.grads[node] = held
        large = frames.large_in([*held.grad_in, *held.grad_out, *saved.values()])
        self.graph().kept[node] = (saved, large, snapshot and snapshot.lasting(large=True))

    def _tell(self, node: Any, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        graph, listener = self.graph(), session.node_listener
        graph.at_hand = (node, Gradients(grad_in, grad_out))
        try:
            if listener is not None:
                listener(graph, graph.node(node))
        except BaseException:
            running: Pass | None = self
            while running is not None:
                running.interrupted, running = True, running.outer
            raise
        finally:
            graph.at_hand = None

    def catch_up(self) -> None:
        """Something has gone wrong: look at the gradients that are still on an accelerator."""
        recording.checks.flush()
        with quiet():
            for each in reversed([self, *self.all_nested()]):
                each.flow.catch_up()

    def forget_unread(self) -> None:
        for each in (self, *self.all_nested()):
            each.flow.unread.clear()
            each.flow.unread_seeds.clear()
            if each.flow.slots is not None:
                each.flow.slots.forget()
            if each.flow.window is not None:
                each.flow.window.close()

    def has_unseen_ops(self) -> bool:
        """Whether part of its forward pass was compiled, or ran before recording began."""
        tokens = zip(self.nodes, self._tokens, strict=True)
        return any(
            type(node) is not autodiff.AccumulateGrad
            and (token is None or token.region is not None)
            for node, token in tokens
            if token is None or isinstance(token, Token)
        )

    def has_node_of(self, token: Token) -> bool:
        return any(each is token for each in self._tokens)

    def engine_reads(self, token: Token) -> None:
        """The engine reads the token of the node that raised, then those of its ancestors."""
        if self.failed is not None:
            return
        self.failed = next((n for n in self.nodes if node_stacks.token_of(n) is token), None)
        # Next it would read the node's parents, and torch never lets go of those that it has read.
        is_asked_for = recording.user_anomaly_mode.enabled and token.is_asked_for
        if self.failed is not None and not is_asked_for:
            self._enter(node_stacks.parent_hidden(self.failed))
        if not recording.user_anomaly_mode.enabled:  # the program did not ask for the warnings
            self._enter(_anomaly_warning_hidden())

    def first_fired(self) -> "Pass | None":
        """This pass or a nested one, if the predicate fired in it."""
        if self._predicate is None:
            return None
        return next((each for each in (self, *self.all_nested()) if each.fired), None)

    def mark_freed(self) -> None:
        mark = Freeing(self.call, self.serial)
        for token in self._tokens:
            if isinstance(token, Token) and token.freed is None:
                token.freed = mark


dynamo.hide(Pass._before_python)
dynamo.hide(Pass._after_python)
dynamo.hide(Pass._hook)
dynamo.hide(Pass._late_hook)
dynamo.hide(Pass._measuring_hook)
