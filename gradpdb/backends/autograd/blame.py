"""Follow one non-finite element back to where it began. The result is a list of stages."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...explain import rules
from ...model.findings import values as v
from . import elements, values
from .nodes import Recorded, ReversePass

#: Ops through which an infinite constant is a mask, written on purpose, and not data.
_TAKE_MASKS = {"where", "add", "subtract", "maximum", "minimum", "clip", "logaddexp"} | {
    "array",
    "concatenate",
    "pad",
}


@dataclass(eq=False)
class Stage:
    """One stage in the life of a bad element, in terms of recorded nodes."""

    #: The event of the model that it will become.
    what: type[v.BadValue]
    node: Recorded
    #: The element of the node's result. For a sum, of its operand.
    element: int
    number: Any
    #: The operand through which the value came, and its element.
    source: elements.OperandElement | None = None
    #: For a stage of a backward pass, that pass.
    run: ReversePass | None = None
    #: For a sum that overflowed: the total so far, and this node's share.
    terms: tuple[float, ...] = ()


def follow_value(node: Recorded, element: int) -> list[Stage]:
    """How an element of a node's result came to be non-finite, cause first."""
    while True:
        number = values.number_at(node.result(), element)
        if node.gradient_of is not None:
            return follow_result(node.gradient_of, element)
        if not node.parents:
            return [Stage(v.Entered, node, element, number)]
        sources = elements.bad_sources(node, element)
        if not sources:
            return [Stage(v.Made, node, element, number)]
        if np.isnan(number) and not np.isnan(sources[0].number):
            turned = Stage(v.Turned, node, element, number, sources[0])
            return [*_follow_sources(node, element, sources), turned]
        maker = node.maker_of(sources[0].argnum)
        if maker is None:
            return _follow_sources(node, element, sources)
        node, element = maker, sources[0].element


def _follow_sources(
    node: Recorded, element: int, sources: list[elements.OperandElement]
) -> list[Stage]:
    """Of several bad operands, prefer one that was not written on purpose."""
    first: list[Stage] = []
    for source in sources:
        if (maker := node.maker_of(source.argnum)) is not None:
            stages = follow_value(maker, source.element)
        else:
            what = v.Written if _is_literal(node, source) else v.Found
            stages = [Stage(what, node, element, source.number, source)]
        if stages[0].what is not v.Written:
            return stages
        first = first or stages
    return first


def _is_literal(node: Recorded, source: elements.OperandElement) -> bool:
    if type(node.operands()[source.argnum]) is float:
        return True
    return bool(np.isinf(source.number)) and node.name() in _TAKE_MASKS


def bad_output(run: ReversePass, seed: Any, bad: Any) -> int | None:
    """A bad element of the differentiated value, among those that the seed gives any weight."""
    output, weights = values.flat(run.end.result()), values.flat(values.plain(seed))
    found = bad(output) & (weights != 0 if weights.size == output.size else True)
    return first_of(output, np.flatnonzero(found)) if run.end.bad else None


def first_of(numbers: np.ndarray, candidates: np.ndarray) -> int | None:
    """The first candidate that is NaN, or else the first that is infinite."""
    for sort in (np.isnan, np.isinf):
        if (found := candidates[sort(numbers[candidates])]).size:
            return int(found[0])
    return None


def follow_result(run: ReversePass, element: int) -> list[Stage]:
    """How an element of a pass's result came to be non-finite, cause first."""
    shares: dict[Recorded, list[tuple[Recorded, int]]] = {}
    for user in run.norms:
        for slot, maker in enumerate(user.parents[: len(run.norms[user]) - 1], 1):
            shares.setdefault(maker, []).append((user, slot))
    node = run.node
    later: list[Stage] = []
    while node is not run.end:
        share = _bad_share(run, shares[node], element)
        if share is None:
            return [_overflow(run, node, shares[node], element), *later]
        user, slot, number = share
        source = elements.OperandElement(user.argnums[slot - 1], element, number)
        given = _gradient(run, user, 0)
        fed = _fed(user, source, given)
        upstream = first_of(given, fed)
        if upstream is None:
            return [*_born_in(run, user, source, fed), *later]
        if np.isnan(number) and not np.isnan(given[upstream]):
            later = [Stage(v.Turned, user, upstream, number, source, run)]
        node, element = user, upstream
    return [
        Stage(v.Seeded, node, element, _gradient(run, node, 0)[element].item(), run=run),
        *later,
    ]


def _gradient(run: ReversePass, node: Recorded, slot: int) -> np.ndarray:
    return values.flat(values.plain(run.gradients[node][slot]))


def _fed(user: Recorded, source: elements.OperandElement, given: np.ndarray) -> np.ndarray:
    """A rule may return a gradient of the wrong shape; then no element can be told apart."""
    operand, result = values.flat(user.operands()[source.argnum]), values.flat(user.result())
    if source.element >= operand.size or given.size != result.size:
        return np.arange(given.size)
    return elements.fed_by(user, source.argnum, source.element)


def _bad_share(
    run: ReversePass, shares: list[tuple[Recorded, int]], element: int
) -> tuple[Recorded, int, Any] | None:
    """The first gradient, in the order of the pass, that is non-finite at this element."""
    for user, slot in shares:
        if not np.isfinite(run.norms[user][slot]):
            gradient = _gradient(run, user, slot)
            if gradient.size and not np.isfinite(number := gradient[element % gradient.size]):
                return user, slot, number.item()
    return None


def _overflow(
    run: ReversePass, node: Recorded, shares: list[tuple[Recorded, int]], element: int
) -> Stage:
    def amount(share: tuple[Recorded, int]) -> float:
        gradient = _gradient(run, *share)
        if element >= gradient.size:  # it was large, and only its norm was kept
            return run.norms[share[0]][share[1]]
        return float(gradient[element].real)

    total, amounts = _gradient(run, node, 0), [amount(share) for share in shares]
    position = rules.overflowing_share(amounts, float(np.finfo(total.dtype).max))
    user, slot = shares[position]
    source = elements.OperandElement(user.argnums[slot - 1], element, amounts[position])
    terms = (sum(amounts[:position]), amounts[position]) if position else ()
    return Stage(v.Summed, user, element, total[element].item(), source, run, terms)


def _born_in(
    run: ReversePass, node: Recorded, source: elements.OperandElement, fed: np.ndarray
) -> list[Stage]:
    """This node was given a finite gradient and computed a bad one. Were its operands sound?"""
    for inner in run.inner.get(node, ()):
        result = _gradient(inner, inner.node, 0)
        order = np.roll(np.arange(result.size), -source.element)
        if (found := order[~np.isfinite(result[order])]).size:
            return follow_result(inner, int(found[0]))
    result = values.flat(node.result())
    fed = fed[fed < result.size]
    bad = first_of(result, fed) if node.bad else None
    element = 0 if bad is None else bad
    if bad is None and fed.size:
        given = _gradient(run, node, 0)
        element = int(fed[np.argmax(np.abs(given[fed]))] if given.size == result.size else fed[0])
    here = Stage(v.Derivative, node, element, source.number, source, run)
    if bad is not None:
        return [*follow_value(node, element), here]
    sources = elements.bad_sources(node, element) if result.size else []
    return [*_follow_sources(node, element, sources), here] if sources else [here]
