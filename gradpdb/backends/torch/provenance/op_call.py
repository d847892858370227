"""One call of a forward op, held so that it can be looked into and run again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....frames import Snapshot
from ....model import Frame
from ..compat import memory
from ..record import node_stacks, ops
from ..record.sightings import Maker, Sighting
from ..tensors import FLOATS, PLAIN_TYPES, floats
from .reading import Operand


class OpCall:
    """One call of an op that is being looked into. Its tensors may be `Sighting`s."""

    def __init__(self, op: ops.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op = op
        self.snapshot: Snapshot | None = None
        self.serials = range(0)
        self.operands: list[Operand] = []
        self.results: list[Operand] = []
        self.numbers: list[float] = []
        self.has_empty = False
        #: By position, for the operands that gradpdb did not see being written.
        self.makers: dict[int, Maker] = {}
        named = [*zip(op.argument_names, args, strict=False), *kwargs.items()]
        is_training = not op.plain_result and dict(named).get("training")
        #: The operands that it writes to without declaring it.
        self.updated = ("running_mean", "running_var") if is_training else ()
        self.arguments = {name: self._take(name, value) for name, value in named}
        self._positional = len(args)

    def _take(self, name: str, value: Any) -> Any:
        if type(value) in (list, tuple):
            return [self._take(f"{name}[{i}]", each) for i, each in enumerate(value)]
        if isinstance(value, float):
            self.numbers.append(value)
        if isinstance(value, Tensor) and not memory.is_dense(value):
            value = floats(value)
        if not isinstance(value, Tensor | Sighting):
            return value if not isinstance(value, torch.UntypedStorage) else None
        operand = Operand(name, value)
        is_empty = not operand.geometry.shape.numel()
        self.has_empty |= is_empty
        overwritten = bool(name == "self" and self.op.writes and self.op.name in ops.OVERWRITES)
        unread = overwritten or name in self.op.outs or self.op.is_entry or is_empty
        if self.op.reads_values and not unread and value.dtype in FLOATS and operand.size:
            maker = value.content.maker if isinstance(value, Sighting) else maker_of(value)
            if maker is not None and not operand.record.checked:
                self.makers[len(self.operands)] = maker
            self.operands.append(operand)
        return operand

    def restore_old_values(self, old: list[tuple[Tensor, Tensor | None]]) -> None:
        """After a write on the CPU: each target with its copy, or None if it was finite."""
        for tensor, copy in old:
            for operand in self.operands:
                if operand.value is tensor:
                    operand.value, operand.finite = copy, copy is None

    def add_result(self, tensor: Tensor | Sighting) -> None:
        self.results.append(Operand("result", tensor))

    def place(self) -> Frame | None:
        return None if self.snapshot is None else self.snapshot.place()

    def rerun(self, replaced: dict[int, Tensor], number: int) -> Tensor:
        """Its result of this number, with the operands at some positions replaced."""
        stand_ins = {id(self.operands[position]): tensor for position, tensor in replaced.items()}
        # Copies, since some ops write to arguments without declaring it.
        outputs = self.run_with(stand_ins, copy=True)
        return [each for each in map(floats, outputs) if each is not None][number]

    def run_with(self, stand_ins: dict[int, Tensor], copy: bool) -> list[Any]:
        """`stand_ins` is by the id of each operand that it replaces."""

        def build(value: Any) -> Any:
            if type(value) is list:
                return [build(each) for each in value]
            if type(value) is not Operand:
                return value
            tensor = stand_ins.get(id(value), value.get())
            if tensor is None:
                raise LookupError(f"{value.name} was not kept")
            return tensor.clone() if copy else tensor

        values = {name: build(value) for name, value in self.arguments.items()}
        names = list(values)
        args = [values.pop(name) for name in names[: self._positional]]
        returned = self.op.call(*args, **values)
        return ops.results_of(self.op, args, values, returned)


def maker_of(tensor: Tensor) -> Maker | None:
    if not tensor.requires_grad or type(tensor) not in PLAIN_TYPES:
        return None
    if (node := memory.base_of(tensor).grad_fn) is None:
        return None
    earlier = (node_stacks.token_of(each) for each, _ in node.next_functions)
    return Maker(node.name(), node_stacks.token_of(node), [t.serial for t in earlier if t])
