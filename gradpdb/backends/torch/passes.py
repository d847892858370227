"""One backward call: its graph, the hooks on its nodes, and what they noticed."""

import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor

from ... import frames
from ...model import Gradients
from ...runtime import session
from ...runtime.faults import contained, report_fault
from . import checks, messages, private, tokens, unwinding, vigilance
from .forward import recorder
from .gradients import Edge, Flow
from .graph import TorchGraph
from .holding import evidence
from .taint import BadTensor
from .tensors import quiet
from .tokens import Token

_HIDE_WARNING: Any = ("ignore", messages.ANOMALY_WARNING, UserWarning, None, 0)


class Pass:
    def __init__(
        self,
        roots: Sequence[Any],
        seeds: Sequence[Any],
        keeps_graph: bool,
        makes_graph: bool,
        inputs: Sequence[Any],
        accumulates: bool,
    ) -> None:
        self.roots, self.seeds, self.inputs = roots, seeds, inputs
        self.keeps_graph, self.makes_graph, self.accumulates = keeps_graph, makes_graph, accumulates
        self.thread = threading.get_ident()
        self.outer: Pass | None = tokens.current_pass()
        self.is_nested = self.outer is not None
        self.options = self.outer.options if self.outer else session.options()
        self.call = tokens.capture(3)
        self.serial = tokens.serial
        #: The scale of the `GradScaler` that the loss went through.
        self.scale: Tensor | None = None
        self.nodes: list[Any] = []
        self.leaves: dict[int, Any] = {}
        self._unrecorded: list[Any] = []
        self._tokens: list[Any] = []
        self._python_nodes: list[Any] = []
        self._walk()
        self.flow = Flow(self.call, set(filter(None, map(self.edge_of, inputs))))
        self.follows = self.options.check != "none" or tokens.believed == (True, True)
        self._predicate = self.options.predicate
        #: The node that raised, or the first for which the predicate fired.
        self.failed: Any = None
        self.fired: Any = None
        #: The debugger raised from a hook, to quit: that is no failure of the program's.
        self.interrupted = False
        #: The finished passes that ran inside this one's nodes.
        self.nested: list[Pass] = []
        self.bad_roots: list[BadTensor] = []
        self.bad_gradients: list[BadTensor] = []
        self.evidence: list[frames.Snapshot] = []
        self._undo = ExitStack()
        self._handles: list[Any] = []
        self._sleeping: list[Any] = []
        self._sleeping_leaves: list[Any] = []
        self._hooks_before = -1
        self._bare = False
        self._graph: TorchGraph | None = None
        #: The nested passes that the graph does not know of yet. A healthy pass builds no graph.
        self._unjoined: list[Pass] = []

    def _walk(self) -> None:
        nodes = self.nodes
        nodes += dict.fromkeys(edge[0] for edge in map(self.edge_of, self.roots) if edge)
        seen = set(nodes)
        for node in nodes:
            token = node.metadata.get("traceback_")
            self._tokens.append(token)
            if token is None:
                self._unrecorded.append(node)
            elif type(token) is Token and token.scale is not None:
                self.scale = token.scale
            if type(node) is private.AccumulateGrad:
                self.leaves[id(node.variable)] = node
                continue
            if isinstance(node, private.PythonNode):
                self._python_nodes.append(node)
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    nodes.append(earlier)
        unwinding.protect(nodes)

    def edge_of(self, value: Any) -> Edge | None:
        """Of a tensor or a `GradientEdge`. None for a leaf that is not in this graph."""
        if not isinstance(value, Tensor):
            return (value.node, value.output_nr) if hasattr(value, "output_nr") else None
        with private.no_torch_function():
            node = value.grad_fn or self.leaves.get(id(value))
            return None if node is None else (node, value.output_nr)

    def graph(self) -> TorchGraph:
        if self._graph is None:
            roots = [edge[0] for edge in map(self.edge_of, self.roots) if edge]
            self._graph = TorchGraph(roots, self.call, self.flow)
        self._graph.nested += [each.graph() for each in self._unjoined]
        self._unjoined.clear()
        return self._graph

    def add_nested(self, inner: "Pass") -> None:
        self.nested.append(inner)
        self._unjoined.append(inner)

    def start(self) -> None:
        undo = self._undo
        tokens.passes.append(self)
        undo.callback(tokens.passes.remove, self)
        undo.enter_context(private.without_mode(recorder))
        undo.callback(self._unhook)
        # A node with no token would make torch warn that it has no forward trace.
        for node in self._unrecorded:
            node.metadata["traceback_"] = tokens.new_token(None, None, 0)
        # Gradients can be read directly unless something would see that, or record it.
        self._bare = not (
            self.makes_graph
            or private.mode_count()
            or private.has_function_mode()
            or private.in_transform()
        )
        self._hooks_before = private.hooks_registered()
        for node in self._python_nodes:
            self._handles.append(node.register_prehook(partial(self._before_python, node)))
        self._sleeping = list(self.nodes)
        if self._predicate or session.node_listener:
            self.wake(leaves=True)
        elif self.follows and self._may_rest():
            checked, self._sleeping = vigilance.split(self.nodes, self._tokens)
            self._handles += [node.register_hook(self._hook) for node in checked]
            self.flow.sees_all = False
        elif self.follows:
            self.wake()

    def _may_rest(self) -> bool:
        # Under a deferred check nothing is known of any gradient until the pass has ended.
        busy = self.is_nested or checks.waiting or self.flow.is_alert or self._unrecorded
        return not busy and vigilance.all_is_ordinary() and vigilance.are_recorded(self._tokens)

    def wake(self, leaves: bool = False) -> None:
        """Hook the nodes that were left alone while all gradients were ordinary."""
        sleeping, self._sleeping = self._sleeping, []
        if leaves:
            sleeping, self._sleeping_leaves = sleeping + self._sleeping_leaves, []
        for node in sleeping:
            if type(node) is not private.AccumulateGrad or leaves:
                self._handles.append(node.register_hook(self._hook))
            else:
                self._sleeping_leaves.append(node)

    def add_hooks(self, handles: list[Any]) -> None:
        """Those of other parts of gradpdb, to be removed with its own."""
        self._handles += handles

    def stop(self) -> None:
        self._undo.close()

    def _unhook(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._sleeping, self._sleeping_leaves = [], [], []
        if not self.is_nested:
            vigilance.pass_ended(self._hooks_before, self.keeps_graph)
        for node in self._unrecorded:
            node.metadata.pop("traceback_", None)

    def _before_python(self, node: Any, grad_out: tuple[Any, ...]) -> None:
        # If it raises, this is all that there will be of its gradients.
        with contained("keeping a gradient"):
            self.flow.grads[node] = Gradients((), tuple(map(frames.hold, grad_out)))
            if "Checkpoint" in node.name():
                # It runs forward ops again. The engine resets the modes after each node.
                private.add_mode(recorder)

    def _hook(self, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        node, flow = private.current_node(), self.flow
        if flow.grads:
            flow.grads.pop(node, None)
        if self.follows and grad_in:  # a leaf's gradient is looked at when the pass has ended
            try:
                if not (self._bare and not flow.is_alert and flow.is_calm(node, grad_in)):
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

    def _keep(self, node: Any, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        with quiet():
            held = Gradients(tuple(map(evidence, grad_in)), tuple(map(evidence, grad_out)))
            saved = {name: evidence(t) for name, t in private.Saved(node).tensors().items()}
        snapshot = tokens.own_snapshot(node)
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

    def engine_reads(self, token: Token) -> None:
        """The engine reads the token of the node that raised, then those of its ancestors."""
        if self.failed is not None:
            return
        self.failed = next((n for n in self.nodes if tokens.token_of(n) is token), None)
        if not tokens.believed[0]:  # the program did not ask for anomaly mode's warnings
            filters: Any = warnings.filters
            filters.insert(0, _HIDE_WARNING)
            self._undo.enter_context(suppress(ValueError))
            self._undo.callback(filters.remove, _HIDE_WARNING)

    def first_fired(self) -> "Pass | None":
        """This pass or a nested one, if the predicate fired in it."""
        return self if self.fired else next(filter(None, map(Pass.first_fired, self.nested)), None)

    def mark_freed(self) -> None:
        mark = (self.call, self.serial)
        for token in self._tokens:
            if type(token) is Token and token.freed is None:
                token.freed = mark


private.hide_from_dynamo(Pass._before_python)
private.hide_from_dynamo(Pass._hook)
