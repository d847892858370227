"""Join what the source says fed a new tensor to the tensors that the frame held."""

from dataclasses import dataclass, field

from .... import source
from ....frames import Snapshot, held_items
from ..record.holding import HeldTensor


@dataclass
class Feeding:
    """What the source says went into a tensor that was made from plain numbers."""

    snapshot: Snapshot
    lines: set[int] = field(default_factory=set)
    #: Ids of the tensors of a graph whose numbers were copied with no op to show for it.
    copied: list[int] = field(default_factory=list)
    #: Ids of the tensors outside any graph whose numbers were used.
    loose: list[int] = field(default_factory=list)
    #: If a parameter went into it: what went into the caller's arguments.
    outer: "Feeding | None" = None

    def includes(self, other: Snapshot) -> bool:
        """Whether that moment was in the same call, in the expression or on one of the lines."""
        if self.outer is not None and self.outer.includes(other):
            return True
        own = self.snapshot.info.span(self.snapshot.lasti)
        for each in other:
            if each.call is self.snapshot.call and (span := each.info.span(each.lasti)) and own:
                start, end = (span.line, span.column), (span.end_line, span.end_column)
                inside = (own.line, own.column) <= start and end <= (own.end_line, own.end_column)
                return inside or span.line in self.lines
        return False


def trace(snapshot: Snapshot, every_operand: bool) -> Feeding:
    blamed = snapshot.blamed()
    if blamed is None:
        return Feeding(snapshot)
    variables = dict(zip(blamed.names, blamed.values, strict=True))
    # The flow into a tensor is on the tape: only other values are followed through the source.
    tensors = {name for name, value in variables.items() if type(value) is HeldTensor}
    flow = source.flow_into(blamed.place(), tensors, every_operand)
    held = [each for name in flow.copied for each in held_items(variables.get(name))]
    used = [variables[name] for name in flow.names & tensors]
    code, caller = blamed.info.code, blamed.caller
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    is_given = caller is not None and not (flow.names - tensors).isdisjoint(parameters)
    return Feeding(
        blamed,
        flow.lines,
        copied=[each.identity for each in held if type(each) is HeldTensor and each.attached],
        loose=[each.identity for each in used if not each.attached],
        outer=trace(caller, True) if caller is not None and is_given and every_operand else None,
    )
