"""The model's view of a torch graph."""

from typing import Any

from .... import frames
from ....frames import Snapshot
from ....model import Absent, Gradients, Node, Site, Stack, failed_order
from ..compat import autodiff, c10d
from ..compat.saved import SavedValues
from ..record import node_stacks
from ..record.links import Link
from ..tensors import quiet
from . import deep_graphs
from .gradients import GradientFlow
from .names import Names


class TorchGraph:
    """A `model.Graph` over real nodes, with what a backward pass noted of them if there was one."""

    def __init__(
        self, roots: list[Any], call: Snapshot | None = None, flow: GradientFlow | None = None
    ) -> None:
        self._roots = roots
        #: The stack of the backward call.
        self.call = call
        #: The graphs of the passes that ran inside this one's nodes.
        self.nested: list[TorchGraph] = []
        self._flow = flow or GradientFlow(None, set())
        self._real: list[Any] = []
        self._nodes: dict[Any, Node] = {}
        self._users: dict[Any, list[Any]] = {}
        self._names = Names()
        #: The node that has just run, with its real gradients.
        self.at_hand: tuple[Any, Gradients] | None = None
        #: Saved tensors copied before backward freed them, with what keeps the large ones whole.
        self.kept: dict[Any, tuple[Any, ...]] = {}

    def node(self, real: Any) -> Node:
        node = self._nodes.get(real)
        if node is None:
            snapshot = node_stacks.own_snapshot(real)
            leaf = module = None
            if type(real) is autodiff.AccumulateGrad:
                leaf = self.name_of(real.variable, real)
            elif snapshot is not None:
                module = self.module_at(snapshot)
            order = 0 if leaf else node_stacks.order_of(real)
            node = self._nodes[real] = Node(len(self._real), real.name(), module, leaf, order)
            self._real.append(real)
        return node

    def module_at(self, snapshot: Snapshot) -> str | None:
        """The path of the innermost module that was being called."""
        modules = snapshot.modules()
        return self._names.find(modules[-1], [snapshot]) if modules else None

    def name_of(self, tensor: Any, node: Any = None) -> str:
        """A leaf's name, or a description of it."""
        users = [] if node is None else self.users(node)[:3]
        tensor = c10d.sharded_parameters().get(id(tensor), tensor)
        name = self._names.find(tensor, [self.call, *map(node_stacks.own_snapshot, users)])
        with quiet():
            return name or f"<unnamed {list(tensor.shape) if not tensor.is_nested else 'nested'}>"

    def everything(self) -> list[Any]:
        """The real nodes that can be reached from the roots."""
        if not self._users:
            self._spread(self._roots)
        return list(self._users)

    def users(self, real: Any) -> list[Any]:
        if real not in self._users:  # not yet walked, or a node of an earlier level's graph
            self._spread([*self._roots, real])
        return self._users[real]

    def reach(self, ends: list[Any]) -> None:
        """Know the users of all that lies behind these real nodes too."""
        if ends:
            self._spread([*self._roots, *ends])

    def failed_order(self, real: Any) -> int:
        """Which derivative failed, given that this node did in this graph's pass."""
        if (token := node_stacks.token_of(real)) and token.call and token.call is self.call:
            return max(token.order, 1)  # a backward function made it, and then ran it
        if not any(map(node_stacks.order_of, self.everything())):
            return 1  # without the cost of naming every node
        return failed_order(self, self.node(real))

    def has_seen(self, real: Any) -> bool:
        """Whether it was in this graph's pass that the node gave a bad gradient."""
        return real in self._flow.events

    def _spread(self, starts: list[Any]) -> None:
        users = self._users
        queue = [node for node in dict.fromkeys(starts) if node not in users]
        users.update((node, []) for node in queue)
        for node in queue:
            for earlier in inputs_of(node):
                if earlier not in users:
                    users[earlier] = []
                    queue.append(earlier)
                users[earlier].append(node)
        deep_graphs.protect(queue)

    def _adopt(self, nested: "TorchGraph") -> None:
        """Take in the evidence of a pass that ran inside this one."""
        self._flow.grads.update(nested._flow.grads)
        self._flow.sizes.update(nested._flow.sizes)
        self._flow.events.update(nested._flow.events)
        self._spread([*self._roots, *nested._roots])

    def site(self, real: Any) -> Site:
        """Where to stand for a node: at the nearest line of the program that led to it."""
        written = node_stacks.written_node(real)
        return Site(frames.thaw(node_stacks.own_snapshot(real)), self.node(written))

    def find(self, link: Link) -> Any:
        """The node at which a link happened, if it is part of this graph or of a nested one."""
        if (node := self._find_own(link)) is not None:
            return node
        for inner in self.nested:
            if (node := inner._find_own(link)) is not None:
                self._adopt(inner)
                return node
        return None

    def _find_own(self, link: Link) -> Any:
        if link.anchor.token is None and not link.anchor.serials:
            return None
        if link.anchor.token is not None:
            known = [*self._flow.events, *self.everything()]
            return next(
                (node for node in known if node_stacks.token_of(node) is link.anchor.token), None
            )
        return self.made_among(link.anchor.serials, link.snapshot)

    def made_among(self, serials: range, snapshot: Snapshot | None) -> Any:
        """The node of a forward op, given the serial numbers that it may have, and its line."""
        place = snapshot and snapshot.origin()
        made = [
            (token.serial, node)
            for node in self.everything()
            if (token := node_stacks.token_of(node)) is not None
            and token.serial in serials
            and type(node) is not autodiff.AccumulateGrad
            and token.snapshot is not None
            and token.snapshot.origin() == place
        ]
        return max(made, key=lambda pair: pair[0])[1] if made else None

    def roots(self) -> list[Node]:
        return [self.node(real) for real in self._roots]

    def inputs(self, node: Node) -> list[Node]:
        return [self.node(real) for real in inputs_of(self.real(node))]

    def outputs(self, node: Node) -> list[Node]:
        return [self.node(real) for real in self.users(self.real(node))]

    def parent(self, node: Node) -> Node | None:
        parent = node_stacks.parent_of(self.real(node))
        return None if parent is None else self.node(parent)

    def stack(self, node: Node) -> Stack:
        token = node_stacks.token_of(self.real(node))
        if token is None or token.snapshot is None:
            return ()
        stack = frames.thaw(token.snapshot)
        if token.call is not None and not _includes_call(token.snapshot, token.call):
            return frames.thaw(token.call) + stack  # made in an accelerator's thread
        return stack

    def origin(self, node: Node) -> tuple[str, int] | None:
        token = node_stacks.token_of(self.real(node))
        if token is None or token.snapshot is None:
            return None
        return token.snapshot.origin() or (token.call.origin() if token.call else None)

    def grads(self, node: Node) -> Gradients | None:
        real = self.real(node)
        if self.at_hand is not None and self.at_hand[0] is real:
            return self.at_hand[1]
        if type(real) is autodiff.AccumulateGrad and real not in self._flow.grads:
            with quiet():
                grad = real.variable.grad
            return None if grad is None else Gradients((), (grad,))
        held = self._flow.grads.get(real)
        if held is None:
            return None
        link = self._flow.events.get(real)
        copies = link.kept.by_name if link else {}
        return Gradients(
            *(
                tuple(frames.thawed(copies.get(f"{side}[{i}]", v)) for i, v in enumerate(values))
                for side, values in zip(held._fields, held, strict=True)
            )
        )

    def gradient_size(self, node: Node) -> float | None:
        return self._flow.sizes.get(self.real(node))

    def saved(self, node: Node) -> dict[str, Any]:
        real = self.real(node)
        if type(real) is autodiff.AccumulateGrad:
            return {"variable": real.variable}
        link = self._flow.events.get(real)
        copies = self.kept[real][0] if real in self.kept else link.kept.by_name if link else {}
        found = {n: frames.thawed(v) for n, v in copies.items() if not n.startswith("grad_")}
        with quiet():
            reader = SavedValues(real)
            gone = (
                Absent("held by checkpointing or a saved-tensor hook")
                if reader.is_packed()
                else Absent("freed by the backward pass")
                if reader.is_freed()
                else None
            )
            for name, tensor in reader.tensors().items():
                if found.get(name) is None and not any(n.startswith(f"{name}[") for n in found):
                    found[name] = gone if tensor is None else tensor
            return {n: v for n, v in (found | reader.others()).items() if v is not None}

    def real(self, node: Node) -> Any:
        return self._real[node.id]


def inputs_of(real: Any) -> list[Any]:
    return list(dict.fromkeys(node for node, _ in real.next_functions if node is not None))


def leads_to(real: Any, ends: set[Any], seen: set[Any]) -> bool:
    """Whether one of `ends` lies behind a node. `seen` saves walking a dead end twice."""
    waiting = [real]
    while waiting:
        for earlier, _ in waiting.pop().next_functions:
            if earlier in ends:
                return True
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return False


def _includes_call(snapshot: Snapshot, call: Snapshot) -> bool:
    *_, outermost = snapshot
    *_, outermost_of_call = call
    return outermost.info.code is outermost_of_call.info.code
