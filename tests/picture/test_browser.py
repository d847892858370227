"""The page in real browsers."""

import pickle
import sys

import pytest

from gradpdb.model import Failure, Span, Stop
from gradpdb.report import picture

MARKUP = "</script><!--<b id=bold>{{7*7}}&amp;\"'"

in_both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox"])


def local(page, name):
    cell = page.locator(".locals tr").filter(has=page.get_by_text(name, exact=True))
    return cell.locator("td").inner_text()


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel")


def background(page):
    return page.evaluate("getComputedStyle(document.body).backgroundColor")


@in_both_browsers
def test_it_opens_on_the_culprit_and_a_click_shows_another_place(visit, recurrent):
    page = visit(picture.html(recurrent(steps=40, bad=17)))
    details = page.locator("#details")
    assert page.inner_text("h1") == "it went wrong"
    assert "line_12 = 12" in details.locator(".now").inner_text()
    assert local(page, "t") == "17"
    assert "1 NaN and 2 inf of 32, first at [1, 2]" in details.inner_text()
    nan = details.locator("rect.cell-nan")
    assert (nan.get_attribute("y"), nan.get_attribute("x")) == ("1", "2")
    assert "Gradient norm" in page.inner_text(".plot")

    details.get_by_role("button", name="main.py:2").click()
    assert (local(page, "x"), details.locator(".now").inner_text()) == ("1", "2run()")
    page.get_by_role("button", name="Mm, model.py:10").last.click()
    assert local(page, "t") == "18"
    page.locator(".step").last.click()
    assert details.locator("h2").inner_text() == "Step 2: leaf weight"
    assert page.get_attribute(".box[aria-current]", "aria-label") == "weight, leaf, step 2"


@in_both_browsers
def test_the_keyboard_reaches_every_box_and_opens_a_fold(visit, recurrent):
    page = visit(picture.html(recurrent()))
    for _ in range(12):
        page.keyboard.press("Tab")
        if "culprit" in (focused(page) or ""):
            break
    seen = set()
    for key in ["ArrowDown"] * 12 + ["ArrowUp"] * 12:
        page.keyboard.press(key)
        seen.add(page.evaluate("document.activeElement.dataset.entry"))
    assert len(seen) == page.locator(".box:visible").count()
    page.keyboard.press("ArrowDown")
    fold = focused(page)
    assert fold.startswith("4 ops ×17")
    page.keyboard.press("Enter")
    assert page.inner_text("#view-title") == "inside 4 ops ×17"
    page.keyboard.press("ArrowDown")
    assert (focused(page), local(page, "t")) == ("Mm, 17 nodes, model.py:10", "16")
    page.keyboard.press("Escape")
    assert focused(page) == fold
    drawing = page.locator(".view:visible > svg")
    before = drawing.bounding_box()["width"]
    page.keyboard.press("+")
    assert drawing.bounding_box()["width"] == pytest.approx(before * 1.25, abs=1)


def test_it_follows_the_system_theme_and_can_be_switched(visit, recurrent):
    page = visit(picture.html(recurrent()))
    assert background(page) == "rgb(247, 247, 245)"
    page.emulate_media(color_scheme="dark")
    assert background(page) == "rgb(21, 23, 26)"
    page.keyboard.press("t")
    assert background(page) == "rgb(247, 247, 245)"


@in_both_browsers
def test_names_source_and_values_stay_text(visit, sketch):
    sketch.source[0] = f"é = f({MARKUP})\n"
    facts = {"locals": {"s": MARKUP}, "file": MARKUP, "span": Span(1, 1, 5, 7), "size": 1.0}
    node = sketch.leaf(MARKUP)
    for _ in range(3):
        node = sketch.add(MARKUP, node, module=MARKUP, **facts)
    failure = sketch.failure(node, summary=MARKUP + "\x1b\udc80", hint=MARKUP, remarks=[MARKUP])
    markup = picture.html(failure)
    assert markup.count("</script>") == 2
    assert "<b id" not in markup
    assert "<!--" not in markup
    page = visit(markup)
    assert page.inner_text("h1") == MARKUP + "\\x1b\\udc80"
    assert local(page, "s") == repr(MARKUP)
    assert page.inner_text(".now") == f"1é = f({MARKUP})"
    assert page.inner_text("mark") == "f("
    for box in page.locator(".box").all():
        box.click()
        assert MARKUP in page.inner_text("#details h2")
    assert page.locator("#bold").count() == 0


@in_both_browsers
def test_labels_fit_their_boxes_and_levels_differ(visit, sketch):
    old = sketch.add("NativeLayerNormBackward0" * 3, sketch.leaf("x"), module="a.long.path" * 9)
    page = visit(picture.html(sketch.failure(sketch.add("Div", old, parent=old))))
    fills = set()
    for box in page.locator(".box").all():
        outline = box.locator("rect")
        fills.add(outline.evaluate("rect => getComputedStyle(rect).fill"))
        room = outline.bounding_box()["width"]
        assert all(text.bounding_box()["width"] < room for text in box.locator("text").all())
    assert len(fills) == 2
    assert "1st derivative" in page.text_content(".box.culprit")


def test_a_hundred_thousand_nodes_make_a_small_page(visit, recurrent):
    markup = picture.html(recurrent(steps=25_000, bad=12_345))
    assert len(markup) < 200_000
    page = visit(markup)
    assert page.inner_text("#view-title") == "100,003 nodes"
    assert page.locator(".box:visible").count() <= 12
    assert local(page, "t") == "12345"


@in_both_browsers
def test_the_notebook_form_works_and_leaves_its_host_alone(visit, recurrent):
    output = picture.inline_html(recurrent())
    page = visit(f"<!doctype html><meta charset=utf-8><h1>notebook</h1>{output}{output}")
    first, second = (page.frame_locator("iframe").nth(at) for at in (0, 1))
    first.locator(".step").last.click()
    assert first.locator("#details h2").inner_text() == "Step 2: leaf weight"
    assert second.locator("#details h2").inner_text() == "Culprit: Sqrt"
    assert background(page) == "rgba(0, 0, 0, 0)"


def test_failures_that_know_little(visit, sketch, recurrent):
    page = visit(picture.html(Failure.build("sketch", "disconnected", "cut")))
    assert "Not known" in page.inner_text(".story")
    assert "no graph" in page.inner_text("#graph")

    page = visit(picture.html(Failure.build("sketch", "inplace", "x", trail=[Stop("add_", "it")])))
    assert "No stack" in page.inner_text("#details")

    page = visit(picture.html(pickle.loads(pickle.dumps(recurrent()))))
    assert local(page, "t") == "17"

    last = sketch.add("Sum", sketch.leaf("x"))
    page = visit(picture.html(sketch.failure(call=sketch.stack(last))))
    assert (page.locator(".box").count(), page.locator(".culprit").count()) == (2, 0)
    page.get_by_role("button", name="backward call").click()
    assert page.inner_text("#details h2") == "Backward call"


def test_a_breakpoint_has_a_page_with_no_diagnosis(visit, recurrent, tmp_path):
    graph = recurrent().graph
    picture.write(tmp_path / "here.html", graph, graph.nodes[2 + 4 * 30])
    page = visit((tmp_path / "here.html").read_text(encoding="utf-8"))
    assert page.inner_text("h1") == "the graph around Mm"
    assert local(page, "t") == "30"
    assert page.locator(".story, .path").count() == 0


def test_without_the_layout_library_the_boxes_are_listed(visit, recurrent, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    page = visit(picture.html(recurrent()))
    assert "pygraphviz cannot be imported" in page.inner_text("#graph")
    page.locator(".box:visible", has_text="Sum").click()
    assert "line_20" in page.inner_text(".now")
