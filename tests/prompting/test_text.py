"""The diagnosis as text."""

import dataclasses
import io
import re

import numpy as np
import pytest
from rich.cells import cell_len

from gradpdb.model import Absent, Failure, Frame, Level, Site, Span, Stop
from gradpdb.report import text

SOURCE = """\
def distance(d):
    return (d * d).sum(-1).sqrt() + bias

for t, batch in enumerate(data):
    if t:
        distance(batch)
""".splitlines(keepends=True)


def failure_at(frame, *callers, steps=2, summary="a gradient became NaN"):
    site = Site((*callers, frame))
    trail = [Stop("sqrt", f"step {number} happened", site) for number in range(1, steps + 1)]
    return Failure.build(
        "torch", "backward-nonfinite", summary, culprit=site, trail=trail, hint="eps"
    )


def one_line(line, span=None, **variables):
    return Frame("train.py", 1, "f", source=[line], span=span, locals=variables)


@pytest.fixture
def failure():
    variables = {
        "d": np.zeros((8, 32), "float32"),
        "bias": Absent.of_freed("float32[9]", "raise it"),
    }
    inner = Frame(
        "train.py", 2, "distance", span=Span(2, 2, 11, 33), source=SOURCE, locals=variables
    )
    outer = Frame("train.py", 6, "<module>", source=SOURCE, locals={"t": 17, "batch": np.ones(2)})
    return failure_at(inner, outer)


class Tty(io.StringIO):
    def isatty(self):
        return True


MOMENTS = """\
def fit(data, epochs):
    while epoch < epochs:
        library.run(training_step, data)
        epoch += 1
def training_step(batch, number, verbose):
    data[number]
def __getitem__(self, key):
    return scale(self.rows[key], 3)
def scale(row, axis, repeats=1):
    return row / 0
""".splitlines(keepends=True)


def test_the_headline_has_the_variables_that_identify_the_moment():
    def frame(line, function, **variables):
        return Frame("train.py", line, function, source=MOMENTS, locals=variables)

    fit = frame(3, "fit", epochs=9, epoch=4)
    library = Frame("library.py", 1, "run", owner="library")
    step = frame(6, "training_step", batch=np.ones(2), number=np.int64(70), verbose=True)
    item = frame(8, "__getitem__", self=object(), key="cat.png")
    scale = frame(10, "scale", row=np.ones(2), axis=3, repeats=1)
    said = text.render(failure_at(scale, fit, library, step, item))
    assert "in scale   axis = 3, row: float64[2]\n" in said
    assert "in __getitem__   key = 'cat.png'\n" in said
    assert "in training_step   number = 70\n" in said
    assert "in fit   epoch = 4\n" in text.render(failure_at(scale, fit))
    assert "in __getitem__   key = 'cat.png'\n" in text.render(failure_at(item))


def test_what_where_why_and_what_to_try(failure):
    assert text.render(failure).splitlines() == [
        "gradpdb: a gradient became NaN",
        "",
        "  train.py:2 in distance   d: float32[8, 32], bias: <freed float32[9]>",
        "  2 >  return (d * d).sum(-1).sqrt() + bias",
        "              ^^^^^^^^^^^^^^^^^^^^^^",
        "  called from train.py:6 in <module>   t = 17",
        "",
        "  1. step 1 happened",
        "  2. step 2 happened",
        "  Try: eps",
    ]


def test_colour_only_on_a_terminal_that_wants_it(failure, monkeypatch):
    def shown(stream):
        text.show(failure, stream)
        return stream.getvalue()

    plain = shown(io.StringIO())
    assert "\x1b" not in plain
    assert "\x1b[" in shown(Tty()) and re.sub(r"\x1b\[[\d;]*m", "", shown(Tty())) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert shown(Tty()) == plain


@pytest.mark.parametrize("width", [1, 24, 40])
def test_a_narrow_terminal(failure, width):
    lines = text.render(failure, width=width).splitlines()
    assert max(map(len, lines)) <= max(width, 20)
    marked = next(index for index, line in enumerate(lines) if "^" in line)
    assert lines[marked - 1][lines[marked].index("^") :].startswith("(d")


def test_it_fits_one_screen():
    line = "x = " + "a + " * 5000 + "sqrt(b)" + " + a" * 5000
    start = line.index("sqrt")
    frame = one_line(line, Span(1, 1, start, start + 7), a="s" * 10**6, b=list(range(10**5)))
    failure = failure_at(frame, steps=300, summary="long " * 10**4)
    failure.diagnosis = dataclasses.replace(
        failure.diagnosis, levels=[Level("Div", "a.py", 1)] * 99
    )
    lines = text.render(failure, width=100).splitlines()
    assert len(lines) <= 26 and max(map(len, lines)) <= 100
    marked = next(index for index, line in enumerate(lines) if "^" in line)
    assert lines[marked - 1][lines[marked].index("^") :].startswith("sqrt(b)")
    assert "  300. step 300 happened" in lines and any("293 more steps" in each for each in lines)


def test_carets_count_cells_not_bytes():
    line = "\t距離 = größe + sqrt(x)"
    start = len(line[: line.index("sqrt")].encode())
    source, carets = text.render(failure_at(one_line(line, Span(1, 1, start, start + 7)))).split(
        "\n"
    )[3:5]
    assert carets == " " * cell_len(source.partition("sqrt")[0]) + "^" * 7


def test_an_expression_of_several_lines_is_shown_whole():
    source = ["if d:\n", "    y = sqrt(\n", "        d,\n", "    )\n", "    other()\n"]
    frame = Frame("a.py", 2, "f", span=Span(2, 4, 8, 5), source=source, locals={"d": 0.0})
    lines = text.render(failure_at(frame)).splitlines()
    assert lines[2:7] == [
        "  a.py:2 in f   d = 0.0",
        "  2 >  y = sqrt(",
        "           ^^^^^",
        "  3        d,",
        "  4    )",
    ]


def test_escapes_are_spelled_out():
    evil = "\x1b]0;title\x07\x9b2J\r\u202e\udc80"
    frame = Frame(f"{evil}.py", 1, evil, source=[f"x = 1  # {evil}"], locals={"x": evil})
    frame.notes = {"x": evil}
    shown = text.render(failure_at(frame, summary=evil))
    assert all(character.isprintable() or character == "\n" for character in shown)
    assert r"\x1b]0;title\x07" in shown


def test_missing_source_and_no_culprit():
    assert "source is not available" in text.render(failure_at(Frame("<string>", 3, "f")))
    unknown = Failure.build("torch", "disconnected", "the graph was cut", remarks=["So it goes."])
    assert text.render(unknown) == "gradpdb: the graph was cut\n\n  So it goes."


def test_any_stream_will_do(failure, monkeypatch):
    ascii_only = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    text.show(failure_at(one_line("größe = 1")), ascii_only)
    assert rb"gr\xf6\xdfe" in ascii_only.buffer.getvalue()
    ascii_only.close()
    text.show(failure, ascii_only)
    monkeypatch.setattr("sys.stderr", None)
    text.show(failure)


def test_a_fault_leaves_the_plain_diagnosis(failure, monkeypatch, capsys):
    monkeypatch.setattr(text, "_place", lambda *_: 1 / 0)
    text.show(failure)
    assert "culprit: train.py:2 in distance" in capsys.readouterr().err
