"""The folded graph as Graphviz source."""

from ...model import Failure, Graph, Node
from .palette import LIGHT, shade
from .scene import direct

_MARKED = f'color="{LIGHT["cause"]}" penwidth=2'


def render_dot(graph: Graph | None, node: Node | None, failure: Failure | None) -> str:
    scene = direct(graph, node, failure).overview()
    lines = [
        f'node [shape=box style="rounded,filled" fontname=monospace color="{LIGHT["line"]}"]',
        f'edge [color="{LIGHT["line"]}"]',
    ]
    for number, box in enumerate(scene.boxes):
        label = "\\n".join(_quoted(line) for line in (box.tags, box.title, *box.lines) if line)
        looks = [f'label="{label}"', f'fillcolor="{LIGHT[shade(box.sample.order)]}"']
        looks += ["peripheries=2"] * box.is_fold + [_MARKED] * bool(box.on_path or box.roles)
        lines.append(f"n{number} [{' '.join(looks)}]")
    for arrow in scene.arrows:
        looks = (
            ["style=dotted"] * arrow.birth
            + ["style=dashed"] * arrow.returns
            + [_MARKED] * arrow.on_path
        )
        lines.append(f"n{arrow.source} -> n{arrow.target} [{' '.join(looks)}]".removesuffix(" []"))
    if scene.left_out:
        lines.append(f'label="{scene.left_out:,} arrows are left out"')
    return "digraph gradpdb {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _quoted(text: str) -> str:
    # Graphviz expands entities in plain labels too.
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
