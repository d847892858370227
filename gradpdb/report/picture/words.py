"""The wording that every form of the picture shares."""

import os

from ...explain import order_words
from ...model import Failure, Node
from ..terminal import cell_len, set_cell_size


def printable(text: str) -> str:
    """Control characters, direction marks and lone surrogates become visible escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def clip(text: str, width: int) -> str:
    """One line of at most `width` cells. The middle goes: both ends of a path tell more."""
    text = one_line(text)
    if cell_len(text) <= width:
        return text
    head = max(width - 3, 0) // 3
    tail = max(width - 3 - head, 0)
    return set_cell_size(text, head) + "..."[:width] + set_cell_size(text[::-1], tail)[::-1]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def place(origin: tuple[str, int] | None) -> str:
    """Without the folder: a label has little room, and the details give the whole path."""
    return f"{os.path.basename(origin[0])}:{origin[1]}" if origin else ""


def part_of(order: int) -> str:
    """Empty for a forward node. The derivative that a node fails in is a later one."""
    return f"part of the {order_words(order)}" if order else ""


def roles(failure: Failure | None) -> dict[int, list[str]]:
    """What each node is in the diagnosis, by node id."""
    found: dict[int, list[str]] = {}

    def mark(node: Node | None, role: str) -> None:
        if node is not None:
            found.setdefault(node.id, []).append(role)

    if failure is not None:
        mark(failure.culprit.node if failure.culprit else None, "culprit")
        for number, site in enumerate(failure.sites, 1):
            mark(site.node if site else None, f"step {number}")
        if failure.node is not None and failure.node.id not in found:
            order = failure.diagnosis.order or 1
            mark(failure.node, f"the {order_words(order)} failed here" if order > 1 else "failed")
    return found
