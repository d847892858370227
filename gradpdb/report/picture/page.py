"""Fill the templates: the HTML page, and the SVG file."""

import base64
import hashlib
import json
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import chain, repeat
from typing import Any

import jinja2
from markupsafe import Markup

from ...explain import order_words
from ...model import (
    Diagnosis,
    Failure,
    Frame,
    Graph,
    Node,
    Site,
    Stack,
    ancestry,
    blamed_frame,
    short_path,
)
from ...runtime.faults import contained
from .. import text
from ..secrets import Cleaner, is_secret_name
from . import layout, palette, words
from .details import Details
from .history_plot import plot_history
from .scene import NoGraphError, direct
from .views import Picture


def render_svg(graph: Graph | None, node: Node | None, failure: Failure | None) -> str:
    scene = direct(graph, node, failure).overview()
    return _render("file.svg", drawing=layout.lay_out(scene), left_out=scene.left_out)


def render_page(graph: Graph | None, node: Node | None, failure: Failure | None) -> str:
    cleaner = Cleaner()
    details = Details(graph, failure.node if failure else None, cleaner)
    diagnosis = cleaner.diagnosis(failure.diagnosis) if failure else None
    places = _places(failure, diagnosis, details) if failure and diagnosis else {}
    picture = Picture(details)
    with contained("drawing the graph"):
        try:
            picture.draw(direct(graph, node, failure))
        except NoGraphError:
            picture.problem = "there is no graph to draw for this failure"
    history = None
    with contained("plotting the history"):
        history = plot_history(failure.history if failure else ())
    first = _link(picture, details, places)
    start = places.get("here", places.get("culprit", first))
    data = {"entries": details.entries, "shared": details.shared, "start": start}
    script = _read("page.js")
    centre = node.label if node else "its root"
    stack = failure.culprit.stack if failure and failure.culprit else ()
    blamed = blamed_frame(stack)
    return _render(
        "page.html",
        diagnosis=diagnosis,
        heading=diagnosis.summary if diagnosis else f"the graph around {centre}",
        quote=details.sources.quote(blamed) if blamed else None,
        moment=_moment(stack, cleaner),
        levels=_levels(failure, diagnosis) if failure and diagnosis else [],
        places=places,
        picture=picture,
        history=history,
        data=Markup(_escaped_json(data)),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _moment(stack: Stack, cleaner: Cleaner) -> list[str]:
    """What the terminal says beside and below the culprit's line, without secrets."""

    def cleaned(frame: Frame) -> Frame:
        values = {n: cleaner.value(each, is_secret_name(n)) for n, each in frame.locals.items()}
        return replace(frame, locals=values)

    with contained("reading the variables for the picture's header"):
        variables, callers = text.moment(tuple(map(cleaned, stack)))
        return [line.replace("\xa0", " ") for line in (variables, *callers)]
    return []


def _levels(failure: Failure, diagnosis: Diagnosis) -> list[str]:
    """From the node that failed to the forward pass. Empty if that is one and the same."""
    graph, node = failure.graph, failure.node
    orders = [each.order for each in ancestry(graph, node)] if graph and node else []
    lines = [
        ", ".join(filter(None, (str(level), words.part_of(order))))
        for level, order in zip(diagnosis.levels, chain(orders, repeat(0)), strict=False)
    ]
    return lines if len(lines) > 1 else []


def _sites(failure: Failure) -> dict[str, Site | None]:
    sites = {"culprit": failure.culprit} if failure.culprit else {}
    steps = range(len(failure.diagnosis.trail))
    return sites | {f"step {i + 1}": (failure.sites[i:] or [None])[0] for i in steps}


def _places(failure: Failure, diagnosis: Diagnosis, details: Details) -> dict[str, int]:
    """The details of what the diagnosis names. These come first, and so are read first."""
    about = {f"step {number}": step.what for number, step in enumerate(diagnosis.trail, 1)}
    places = {}
    for name, site in _sites(failure).items():
        label = f": {site.node.label}" if site and site.node else ""
        places[name] = details.of_site(name.capitalize() + label, about.get(name, ""), site)
    if diagnosis.culprit and not failure.culprit:  # only the diagnosis crossed to this process
        places["culprit"] = details.of_culprit(diagnosis.culprit)
    for name, stack in (("where it was raised", failure.raised), ("backward call", failure.call)):
        if stack:
            places[name] = details.of_site(name.capitalize(), "", Site(stack))
    return places


def _link(picture: Picture, details: Details, places: dict[str, int]) -> int:
    """Tie each step to its box. Returns the details of the first box that has a role."""
    if not picture.views:
        return 0
    overview = picture.views[0]
    named = [
        pair for pair in zip(overview.scene.boxes, overview.entries, strict=True) if pair[0].roles
    ]
    for box, entry in named:
        for role in box.roles:
            details.entries[places.setdefault(role, entry)]["box"] = entry
    return named[0][1] if named else overview.entries[-1]


def _escaped_json(data: object) -> str:
    """ASCII that cannot end its script element or open a comment in it."""
    plain = json.dumps(data, separators=(",", ":"))
    return plain.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")


def _read(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _render(name: str, **context: Any) -> str:
    return _environment().get_template(name).render(context)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        palette=palette,
        count=words.count,
        order_words=order_words,
        short_path=short_path,
        line_height=layout.LINE_HEIGHT,
    )
    return environment
