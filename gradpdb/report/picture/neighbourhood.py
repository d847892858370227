"""The graph around one node as ASCII text. Only the nodes that are shown are read."""

from collections.abc import Callable, Iterator

from ...model import Failure, Graph, Node
from ..terminal import cell_len, set_cell_size
from . import words

_DEPTH = 4
_BRANCHES = 4
_ROWS_A_SIDE = 10

#: The branches in front of a row, and its node or a remark.
_Row = tuple[str, Node | str]


def text(graph: Graph, node: Node, failure: Failure | None = None, width: int = 80) -> str:
    """A tree of the inputs above the node, and one of its users below. No final newline."""
    roles = words.roles(failure if failure and failure.graph is graph else None)
    above = [(lead.replace("`", "."), what) for lead, what in _tree(node, graph.inputs)]
    rows: list[_Row] = [*reversed(above), ("", node), *_tree(node, graph.outputs)]
    table = [
        (("> " if at == len(above) else "  ") + lead, *_cells(graph, what, roles))
        for at, (lead, what) in enumerate(rows)
    ]
    names = max(len(lead) + cell_len(name) for lead, name, _ in table)
    notes = max(cell_len(note) for _, _, note in table)
    column = min(names, max(width - notes - 2, width * 3 // 5))
    lines = []
    for lead, name, note in table:
        left = set_cell_size(lead + words.clip(name, max(column - len(lead), 0)), column)
        lines.append(f"{left}  {words.clip(note, max(width - column - 2, 0))}".rstrip())
    if parent := graph.parent(node):
        where = words.place(graph.origin(parent))
        made = f"  made by the backward of {parent.label}" + (f" at {where}" if where else "")
        lines.append(words.clip(made, width))
    return "\n".join(lines)


def _cells(graph: Graph, what: Node | str, roles: dict[int, list[str]]) -> tuple[str, str]:
    if isinstance(what, str):
        return what, ""
    tags = ", ".join(roles.get(what.id) or filter(None, [words.part_of(what.order)]))
    note = ["" if what.leaf else words.place(graph.origin(what)), tags and f"[{tags}]"]
    return words.one_line(what.label), words.one_line("  ".join(filter(None, note)))


def _tree(node: Node, links: Callable[[Node], list[Node]]) -> list[_Row]:
    """The deepest tree that fits."""
    trees = (list(_branches(node, links, "", depth, set())) for depth in range(_DEPTH, 0, -1))
    return next(tree for tree in trees if len(tree) <= _ROWS_A_SIDE)


def _branches(
    node: Node, links: Callable[[Node], list[Node]], lead: str, depth: int, seen: set[int]
) -> Iterator[_Row]:
    linked = list({each.id: each for each in links(node)}.values())
    if linked and (depth == 0 or node.id in seen):
        yield lead + "`- ", "..."
        return
    seen.add(node.id)
    more = len(linked) - _BRANCHES
    for at, each in enumerate(linked[:_BRANCHES], 1):
        last = at == len(linked)
        yield lead + ("`- " if last else "|- "), each
        yield from _branches(each, links, lead + ("   " if last else "|  "), depth - 1, seen)
    if more > 0:
        yield lead + "`- ", f"{more:,} more"
