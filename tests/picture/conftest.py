"""Graphs built by hand, and a real browser."""

import functools
import os
import shutil

import numpy as np
import pytest

from gradpdb.model import Failure, Frame, Gradients, Node, Site, Stop


class Sketch:
    """A `Graph` that is built node by node, and counts what it is asked."""

    def __init__(self):
        self.nodes, self.operands, self.users, self.facts = [], [], [], []
        self.questions = self.stacks_read = 0
        self.source = [f"line_{number} = {number}\n" for number in range(1, 100)]

    def add(self, name, *inputs, line=1, module=None, leaf=None, **facts):
        order = facts["parent"].order + 1 if "parent" in facts else 0
        node = Node(len(self.nodes), name, module, leaf, facts.pop("order", order))
        self.nodes.append(node)
        self.operands.append(list(inputs))
        self.users.append([])
        self.facts.append({"line": None if leaf else line, **facts})
        for operand in inputs:
            self.users[operand.id].append(node)
        return node

    def leaf(self, name):
        return self.add("AccumulateGrad", leaf=name)

    def site(self, node):
        return Site(self.stack(node), node)

    def failure(self, *story, kind="backward-nonfinite", summary="it went wrong", **more):
        """The first node of the story is the culprit."""
        trail = [Stop(node.name, f"about {node.name}", self.site(node)) for node in story]
        places = {"culprit": self.site(story[0]), "node": story[0]} if story else {}
        return Failure.build("sketch", kind, summary, trail=trail, graph=self, **places, **more)

    def _fact(self, node, name, default=None):
        self.questions += 1
        return self.facts[node.id].get(name, default)

    def roots(self):
        return self.nodes[-1:]

    def inputs(self, node):
        self.questions += 1
        return self.operands[node.id]

    def outputs(self, node):
        self.questions += 1
        return self.users[node.id]

    def parent(self, node):
        return self._fact(node, "parent")

    def stack(self, node):
        self.stacks_read += 1
        if (origin := self.origin(node)) is None:
            return ()
        outer = Frame("main.py", 2, "<module>", source=["x = 1\n", "run()\n"], locals={"x": 1})
        inner = Frame(*origin, "run", source=self.source, locals=self._fact(node, "locals", {}))
        inner.span = self._fact(node, "span")
        return outer, inner

    def origin(self, node):
        line = self._fact(node, "line")
        return line and (self._fact(node, "file", "model.py"), line)

    def grads(self, node):
        return self._fact(node, "grads")

    def gradient_size(self, node):
        return self._fact(node, "size")

    def saved(self, node):
        return self._fact(node, "saved", {})

    def real(self, node):
        return None


@pytest.fixture
def sketch():
    return Sketch()


@pytest.fixture(scope="session")
def recurrent():
    """Makes the failure of a loop of four ops whose gradient grows, and is NaN from `bad` back."""

    def build(steps=40, bad=17):
        graph = Sketch()
        graph.source[8:13] = [
            "for t in range(steps):\n",
            *(f"    {line}" for line in graph.source[9:13]),
        ]
        weight, state, roots = graph.leaf("weight"), graph.leaf("h0"), []
        for t in range(steps):
            size = float("nan") if t <= bad else 10 ** (8 * (steps - t) / steps)
            facts = {"size": size, "locals": {"t": t}}
            state = graph.add("Mm", state, weight, line=10, **facts)
            state = graph.add("Tanh", state, line=11, **facts)
            roots.append(state := graph.add("Sqrt", state, line=12, **facts))
            state = graph.add("Add", state, line=13, **facts)
        graph.add("Sum", state, line=20, size=1.0)
        gradient = np.ones((4, 8), np.float32)
        gradient[1, 2], gradient[3, 6:] = np.nan, (np.inf, -np.inf)
        graph.facts[roots[bad].id]["grads"] = Gradients((gradient,), (np.ones((4, 8)),))
        return graph.failure(roots[bad], weight, hint="add an epsilon")

    return build


#: On top of Playwright's own, which switch off updates, reports and safe browsing.
QUIET_FIREFOX = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
}
PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}


@pytest.fixture(scope="module")
def launched():
    """Gives a browser by name, started once. Playwright drives the stock Firefox over BiDi."""
    api = pytest.importorskip("playwright.sync_api")

    @functools.cache
    def launch(name):
        program = next(filter(None, map(shutil.which, PROGRAMS[name])), None)
        if program is None:
            pytest.skip(f"needs a browser: there is no {name} on PATH")
        if name == "chromium":
            return playwright.chromium.launch(executable_path=program)
        return playwright.firefox.launch(
            channel="moz-firefox",
            executable_path=program,
            firefox_user_prefs=QUIET_FIREFOX,
            # Without this, a release build ignores the setting of its settings server.
            env={**os.environ, "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"},
        )

    with api.sync_playwright() as playwright:
        yield launch


@pytest.fixture
def browser():
    """The name of the one that `visit` uses. A test that is to run in both overrides it."""
    return "chromium"


@pytest.fixture
def visit(launched, browser, tmp_path):
    """Opens markup from a file. The page must log no error and ask for nothing else."""
    context = launched(browser).new_context(offline=browser == "chromium")
    path, page = tmp_path / "page.html", context.new_page()
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda asked: asked.url == path.as_uri() or trouble.append(asked.url))

    def open_page(markup, width=1280, height=900):
        path.write_text(markup, encoding="utf-8")
        page.set_viewport_size({"width": width, "height": height})
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert not trouble
