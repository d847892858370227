"""A failure or a graph as a picture: an HTML page, SVG, Graphviz source, or text."""

import os
from html import escape
from pathlib import Path

from ...model import Failure, Graph, Node
from ...runtime.files import atomic
from .dot import render_dot
from .neighbourhood import text
from .page import render_page, render_svg

__all__ = ["html", "inline_html", "text", "write"]

_FORMATS = {".html": render_page, ".svg": render_svg, ".dot": render_dot}


def html(failure: Failure) -> str:
    """One page that needs no other file and no network."""
    return render_page(failure.graph, None, failure)


def inline_html(failure: Failure) -> str:
    """The page in a sandboxed frame, so that it and the notebook cannot affect each other."""
    return (
        '<div><iframe title="gradpdb" sandbox="allow-scripts" '
        'style="width:100%;height:860px;border:1px solid #8884;border-radius:8px" '
        f'srcdoc="{escape(html(failure))}"></iframe></div>'
    )


def write(
    path: str | os.PathLike[str],
    graph: Graph | None,
    node: Node | None,
    failure: Failure | None = None,
) -> None:
    """Draw the graph around a node, or around the failure, in the format of the path's suffix."""
    render = _FORMATS.get(Path(path).suffix.lower())
    if render is None:
        raise ValueError(f"cannot draw {os.fspath(path)!r}: end the name in .html, .svg or .dot")
    if graph is None and failure is not None:
        graph = failure.graph
    if failure is not None and failure.graph is not graph:
        failure = None  # its node ids mean nothing in this graph
    content = render(graph, node, failure).encode()
    with atomic(path) as file:
        file.write(content)
