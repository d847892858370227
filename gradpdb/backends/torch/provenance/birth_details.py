"""What the trail and the hints say of a bad value's birth: the element, its operands, the facts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....model.findings import values as v
from ..compat import training
from ..record.links import Link
from ..record.recording import recording
from ..tensors import SMALLEST_HALF, dtype_name, element
from .op_call import OpCall
from .reading import Operand


def detailed(call: OpCall, link: Link, result: Operand, mask: Tensor | None) -> Link:
    """Fills the link in, and returns it. `mask` has the elements of the result that it is for."""
    link.locate(result.get(), mask)
    link.element.dtype = dtype_name(result.geometry.dtype)
    if link.what is v.Written:
        return link
    link.kept.by_name = {each.name: each.kept() for each in (*call.operands[:6], result)}
    tensors = [each.get() for each in call.operands]
    if call.op.is_pointwise and link.element.index is not None:
        link.element.operands = tuple(_operands_at(call, link.element.index, result.geometry.shape))
    elif "softmax" in call.op.name and link.element.index and tensors and tensors[0] is not None:
        row: list[Any] = list(link.element.index)
        row[call.arguments.get("dim", -1)] = slice(None)
        if tensors[0].shape == result.geometry.shape and tensors[0][*row].isneginf().all():
            link.facts.add("masked-row")
    sizes = [each.geometry.shape.numel() for each in (*call.operands[:1], result)]
    if call.op.name in ("std", "var") and sizes[0] == sizes[-1]:
        link.facts.add("one-sample")
    if link.what is v.Turned and call.op.name == "mul":
        pairs = zip(call.arguments.values(), link.element.operands, strict=False)
        if any(number == 0 and not getattr(each, "attached", False) for each, number in pairs):
            link.facts.add("times-mask")
    link.facts |= {
        f"after-{op}" for op in recording.history.makers(call.serials.stop - 1, call.op.label)
    }
    link.facts |= {f"in-{name}" for name in training.functionals_running(call.snapshot)}
    if call.has_empty:
        link.facts.add("empty")
    if link.element.dtype == "float16" and recording.history.has_small_constant(
        call.serials.stop - 1, SMALLEST_HALF
    ):
        link.facts.add("tiny-epsilon")
    return link


def _operands_at(call: OpCall, index: tuple[int, ...], shape: torch.Size) -> Iterator[Any]:
    for name, value in call.arguments.items():
        if type(value) is Operand and name not in call.op.outs:
            tensor = value.get()
            yield None if tensor is None else element(tensor, index, shape)
        elif type(value) in (int, float) and name != "alpha":
            yield value
