"""Go once through the graph of a backward call, before it runs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..compat import autodiff
from ..record import node_stacks
from ..record.recording import recording
from . import deep_graphs


class Walk:
    """The nodes that some roots lead to, and those among them that need more than a hook."""

    def __init__(self, roots: Iterable[Any], finds_feeding: bool) -> None:
        self.nodes = nodes = list(dict.fromkeys(roots))
        #: If asked for: those that hand a gradient to a leaf, each with the slots of those.
        self.feeding_leaves: defaultdict[Any, list[int]] = defaultdict(list)
        seen, leaf_type = {None, *nodes}, autodiff.AccumulateGrad
        for node in nodes:  # it grows meanwhile
            for slot, (earlier, _) in enumerate(node.next_functions):
                if earlier not in seen:
                    seen.add(earlier)
                    nodes.append(earlier)
                if finds_feeding and type(earlier) is leaf_type:
                    self.feeding_leaves[node].append(slot)
        #: By the id of the tensor.
        self.leaves = {id(n.variable): n for n in filter(autodiff.is_accumulate_grad, nodes)}
        self.tokens = tokens = node_stacks.tokens_of(nodes)
        #: Those that were made before recording began.
        self.unrecorded: list[Any] = []
        if type(None) in map(type, tokens):
            self.unrecorded = [n for n, token in zip(nodes, tokens, strict=True) if token is None]
        #: Those of custom functions.
        self.python_nodes: list[Any] = []
        if any(issubclass(cls, autodiff.PythonNode) for cls in set(map(type, nodes))):
            self.python_nodes = [n for n in nodes if isinstance(n, autodiff.PythonNode)]
        deep_graphs.protect(nodes)

    def scale(self) -> Tensor | None:
        """That of the `GradScaler` which the loss went through."""
        tokens = reversed(self.tokens) if recording.nodes.scaled >= 0 else ()
        scales = (getattr(token, "scale", None) for token in tokens)
        return next((each for each in scales if each is not None), None)
