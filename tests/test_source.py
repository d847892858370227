"""What `source` reads from real frames, stopped inside the call in question."""

import linecache
import sys
import textwrap

import pytest

from gradpdb import frames, source


class Probe:
    """Notes the frame of whatever calls it, calls a method of it, or stores an item in it."""

    def __init__(self):
        self.frames = []

    def __call__(self, *args, **kwargs):
        self.frames.append(frames.stack_of_frame(sys._getframe(1))[-1])
        return self

    __setitem__ = __iadd__ = __call__

    def __getattr__(self, name):
        return self


@pytest.fixture
def frame_of(tmp_path):
    def run(text):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(text))
        linecache.checkcache(str(path))
        probe = Probe()
        exec(compile(path.read_text(), str(path), "exec"), {"probe": probe})
        return probe.frames[-1]

    return run


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("probe.logdet(abs(2))", "logdet"),
        ("x = abs(1), probe(3)", "probe"),
        ("(probe\n  .sum(1,\n 2))", "sum"),
        ("é = 'ü'; probe.sqrt(é)  # probe.log(é)", "sqrt"),
        ("probe[0] = abs(1)", None),
    ],
)
def test_the_name_of_what_is_called(frame_of, text, name):
    assert source.called_name(frame_of(text)) == name


def test_keywords_are_those_of_the_running_call(frame_of):
    assert source.keywords(frame_of("fill = 1; probe(dict(mode=1), fill, axis=0)")) == {"axis"}


@pytest.mark.parametrize(
    ("text", "written_out"),
    [
        ("probe(float('nan'))", True),
        ("probe([1, -float('Infinity')])", True),
        ("import math\nprobe(-math.inf)", True),
        ("from math import inf as far\nprobe(far)", True),
        ("LOW = float('-inf')\ndef f(): probe(LOW)\nf()", True),
        ("probe[0] = float('nan')", True),
        ("probe(1)  # nan", False),
        ("probe('nan')", False),
        ("nan = 3\nprobe(nan)", False),
        ("cfg = probe\nprobe(cfg.inf)", False),
        ("probe(1), float('nan')", False),
        ("rows = [float('nan')]\nprobe(rows)", False),
        ("low = float('inf')\ndef f(low): probe(low)\nf(1)", False),
    ],
)
def test_whether_a_bad_value_is_written_out(frame_of, text, written_out):
    assert source.writes_out_nonfinite(frame_of(text)) is written_out


@pytest.mark.parametrize(
    ("text", "through"),
    [
        ("probe.data.add_(1)", True),
        ("probe.data[0] = 1", True),
        ("probe.data += 1", True),
        ("probe.init.zeros_(probe.data)", True),
        ("probe.add_(probe.data)", False),
        ("probe.add_(1)  # not probe.data", False),
        ("probe.database.add_(1)", False),
    ],
)
def test_whether_a_write_goes_through_an_attribute(frame_of, text, through):
    assert source.writes_through(frame_of(text), "data") is through


@pytest.mark.parametrize(
    ("text", "name"),
    [("h = probe(1)", "h"), ("probe.h[0] = 1", "probe.h"), ("probe(h=1)", None)],
)
def test_the_name_that_is_assigned(frame_of, text, name):
    assert source.assigned_name(frame_of(text)) == name


def test_the_variables_of_a_line_and_of_the_loops_around_it(frame_of):
    frame = frame_of("""
        for early in [0]:
            pass
        for epoch in [0]:
            for step, (x, y) in [(0, (1, 2))]:
                z = probe(y, "early", x)  # for early in epoch
    """)
    assert source.loop_variables(frame) == ["epoch", "step", "x", "y"]
    assert source.names_on_line(frame, 4) == ["z", "probe", "y", "x"]


def test_the_flow_into_an_argument(frame_of):
    frame = frame_of("""\
        a, other = 1, 2
        idle = other
        parts = []
        parts.append(a + len([other]))
        probe(parts)
    """)
    flow = source.flow_into(frame)
    assert (flow.lines, flow.names) == ({1, 3, 4}, {"parts", "a"})
    assert source.flow_into(frame, stop_at={"a"}).lines == {3, 4}


def test_without_source_nothing_is_claimed(frame_of):
    frame = frame_of("probe(float('nan'))")
    frame.source = ()
    assert not source.is_readable(frame)
    assert source.called_name(frame) is None
    assert not source.writes_out_nonfinite(frame)
