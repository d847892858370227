"""Fill the templates: the HTML page, and the SVG file."""

import base64
import hashlib
import json
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from ...model import Diagnosis, Failure, Graph, Node, Site, blamed_frame, short_path
from ...runtime.faults import contained
from ..secrets import Cleaner
from . import layout, palette, plot, words
from .details import Details
from .scene import Director, NoGraphError, Scene, direct

# Each inside of a fold costs a layout and a stack for each of its boxes.
_MOST_BOXES_IN_FOLDS = 420


@dataclass
class _View:
    """One drawing on the page: the whole graph, or the inside of a fold."""

    title: str
    scene: Scene
    drawing: layout.Drawing | None
    #: For each box, the index of its details.
    entries: list[int]


@dataclass
class _Picture:
    """The graph's part of the page. Whatever is missing, the diagnosis is still shown."""

    views: list[_View] = field(default_factory=list)
    curve: plot.Plot | None = None
    nodes: int = 0
    problem: str = "the graph is not drawn, because of an internal error"


def render_svg(graph: Graph | None, node: Node | None, failure: Failure | None) -> str:
    scene = direct(graph, node, failure).overview()
    return _render("file.svg", drawing=layout.lay_out(scene), left_out=scene.left_out)


def render_page(graph: Graph | None, node: Node | None, failure: Failure | None) -> str:
    cleaner = Cleaner()
    details = Details(graph, cleaner)
    diagnosis = cleaner.diagnosis(failure.diagnosis) if failure else None
    places = _places(failure, diagnosis, details) if failure and diagnosis else {}
    picture = _Picture()
    with contained("drawing the graph"):
        try:
            _draw(direct(graph, node, failure), details, picture)
        except NoGraphError:
            picture.problem = "there is no graph to draw for this failure"
    first = _link(picture, details, places)
    start = places.get("here", places.get("culprit", first))
    data = {"entries": details.entries, "shared": details.shared, "start": start}
    script = _read("page.js")
    centre = node.label if node else "its root"
    blamed = blamed_frame(failure.culprit.stack) if failure and failure.culprit else None
    return _render(
        "page.html",
        diagnosis=diagnosis,
        heading=diagnosis.summary if diagnosis else f"the graph around {centre}",
        line=words.clip(details.sources.line(blamed), 100) if blamed else "",
        places=places,
        picture=picture,
        data=Markup(_escaped_json(data)),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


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


def _draw(director: Director, details: Details, picture: _Picture) -> None:
    survey = director.survey

    def add(title: str, scene: Scene) -> _View:
        try:
            drawing = layout.lay_out(scene)
        except layout.LayoutError as error:
            drawing, picture.problem = None, str(error)
        entries = [details.of_box(box, survey) for box in scene.boxes]
        picture.views.append(_View(title, scene, drawing, entries))
        return picture.views[-1]

    picture.nodes = len(survey.nodes)
    overview = add("", director.overview())
    picture.curve = plot.plot(survey)
    pairs = zip(overview.scene.boxes, overview.entries, strict=True)
    room = _MOST_BOXES_IN_FOLDS
    for box, entry in sorted(pairs, key=lambda pair: -len(pair[0].members)):
        if box.is_fold and 1 < len((inside := director.inside(box)).boxes) <= room:
            room -= len(inside.boxes)
            details.entries[entry]["opens"] = len(picture.views)
            add(box.title, inside)


def _link(picture: _Picture, details: Details, places: dict[str, int]) -> int:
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
    text = json.dumps(data, separators=(",", ":"))
    return text.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")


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
        level_name=words.level_name,
        short_path=short_path,
        line_height=layout.LINE_HEIGHT,
        plot_size=(plot.WIDTH, plot.HEIGHT),
    )
    return environment
