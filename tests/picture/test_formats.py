"""Text, Graphviz source, SVG, and the page's data."""

import sys
from xml.etree import ElementTree

import numpy as np
import pygraphviz
import pytest
from rich.cells import cell_len

from gradpdb.model import Failure
from gradpdb.report import picture
from gradpdb.report.picture.values import Reader, bad_map

AWKWARD = 'a"\\N<b>&lt;\x1b\udc80'
AWKWARD_SHOWN = 'a"\\N<b>&lt;\\x1b\\udc80'


def svg_texts(markup):
    return [each.text for each in ElementTree.fromstring(markup).findall(".//{*}text")]


def test_the_text_has_inputs_above_and_users_below(sketch):
    x = sketch.leaf("x")
    square = sketch.add("Mul", x, x, line=3)
    root = sketch.add("Div", square, sketch.leaf("y"), line=4, module="norm", parent=square)
    sketch.add("Sum", root, line=5)
    assert picture.text(sketch, root, sketch.failure(root, x)).splitlines() == [
        "  .- leaf y",
        "  |  .- leaf x  [step 2]",
        "  |- Mul        model.py:3",
        "> Div in norm   model.py:4  [culprit, step 1]",
        "  `- Sum        model.py:5",
        "  made by the backward of Mul at model.py:3",
    ]


def test_the_text_gives_a_node_s_order_and_not_the_length_of_its_chain(sketch):
    old = sketch.add("Div", sketch.leaf("x"))
    new = sketch.add("Neg", old, parent=old, order=3)
    assert "[part of the 3rd derivative]" in picture.text(sketch, new)


def test_the_text_reads_little_of_a_large_graph(recurrent):
    graph = recurrent(steps=2000).graph
    graph.questions = 0
    lines = picture.text(graph, graph.nodes[0]).splitlines()
    assert lines[-1] == "  `- 1,996 more"
    assert len(lines) <= 21
    assert graph.questions < 200


@pytest.mark.parametrize("width", [20, 40, 80])
def test_the_text_fits_the_width_and_holds_no_escape(sketch, width):
    node = sketch.leaf("x")
    for _ in range(9):
        node = sketch.add("名前\x1b[2J\n" * 9, node, file="long/" * 30 + "model.py")
    lines = picture.text(sketch, sketch.nodes[5], width=width).splitlines()
    assert len(lines) == 10
    assert all(cell_len(line) <= width and line.isprintable() for line in lines)


def test_graphviz_reads_the_dot_file_and_shows_names_as_they_are(sketch, tmp_path):
    node = sketch.add(AWKWARD, sketch.leaf("x"))
    picture.write(tmp_path / "graph.dot", sketch, node)
    graph = pygraphviz.AGraph(string=(tmp_path / "graph.dot").read_text(encoding="utf-8"))
    assert (len(graph.nodes()), len(graph.edges())) == (2, 1)
    assert AWKWARD_SHOWN in svg_texts(graph.draw(format="svg", prog="dot"))


def test_the_svg_is_well_formed_and_drawn_in_silence(sketch, tmp_path, capfd):
    node = sketch.add(AWKWARD, sketch.leaf("x"))
    picture.write(tmp_path / "graph.SVG", sketch, node)
    texts = svg_texts((tmp_path / "graph.SVG").read_bytes())
    assert texts == ["x", "leaf", "here", AWKWARD_SHOWN, "model.py:1"]
    assert capfd.readouterr() == ("", "")


def test_what_cannot_be_drawn_is_refused_and_leaves_no_file(sketch, tmp_path):
    with pytest.raises(ValueError, match=r"\.html, \.svg or \.dot"):
        picture.write(tmp_path / "graph.png", sketch, sketch.leaf("x"))
    with pytest.raises(ValueError, match="no graph"):
        picture.write(tmp_path / "graph.svg", None, None, Failure.build("sketch", "inplace", "no"))
    assert not list(tmp_path.iterdir())


def test_without_the_layout_library_svg_says_so_and_dot_works(recurrent, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    failure = recurrent()
    with pytest.raises(ValueError, match="pip install 'pygraphviz"):
        picture.write(tmp_path / "graph.svg", failure.graph, None, failure)
    picture.write(tmp_path / "graph.dot", failure.graph, None, failure)
    assert [path.name for path in tmp_path.iterdir()] == ["graph.dot"]


def test_a_fault_in_the_graph_leaves_the_diagnosis(recurrent, monkeypatch):
    failure = recurrent()
    monkeypatch.setenv("GRADPDB_STRICT", "0")
    failure.graph.inputs = lambda node: 1 / 0
    page = picture.html(failure)
    assert "add an epsilon" in page
    assert "because of an internal error" in page


def test_secrets_are_left_out(sketch):
    sketch.source[0] = 'api_key = "correct-horse-battery"\n'
    sketch.source[1:3] = ["password = (\n", '    "correct-horse-staple")\n']
    values = {"copy": "correct-horse-shoe", "api_key": "correct-horse-shoe", "t": 123456}
    node = sketch.add("Mul", locals=values)
    page = picture.html(sketch.failure(node))
    assert "123456" in page
    assert "correct-horse" not in page


def test_showing_values_runs_no_user_code(sketch):
    calls = []

    class Nosy:
        def __getattribute__(self, name):
            calls.append(name)

        def __repr__(self):
            calls.append("repr")

        def __bool__(self):
            calls.append("bool")

    values = {"nosy": Nosy(), "many": [Nosy()] * 10**6, "lazy": (calls.append(i) for i in "ab")}
    page = picture.html(sketch.failure(sketch.add("Mul", locals=values, saved=values)))
    assert "list of 1000000" in page
    assert not calls


def test_the_map_shows_each_kind_of_bad_element_in_its_place():
    data = np.zeros((2, 1, 2, 3))
    data[0, 0, 1, 2], data[1, 0, 0, 0], data[1, 0, 1, 1] = np.nan, np.inf, -np.inf
    assert bad_map(data) == {
        "rows": ["...", "..n", "+..", ".-."],
        "caption": "down: axes 0, 2; across: axis 3",
    }


def test_the_map_of_a_large_array_keeps_a_single_nan():
    data = np.zeros((1001, 1003), np.complex64)
    data[-1, -1] = np.nan
    rows = bad_map(data)["rows"]
    assert "".join(rows).lstrip(".") == "n"
    assert len(rows) <= 24
    assert len(rows[0]) <= 64


def test_a_huge_local_is_not_read_and_says_so():
    huge = np.broadcast_to(np.float32("nan"), (10**6, 10**6))
    assert Reader().describe(huge)["facts"] == "elements not read"
