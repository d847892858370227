"""What a reader needs is on the page, and in view."""

import math
import re
from dataclasses import replace

import pytest
from support import failure_of, write

from gradpdb.model import Frame, Moment, Span
from gradpdb.report import picture, text

in_both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox"])

PHONE = {"width": 390, "height": 800}
IN_VIEW = """element => {
  const { x, y, width, height } = element.getClientRects()[0];
  const corners = [[x + 3, y + height / 2], [x + width - 3, y + height / 2]];
  return corners.every((corner) => element.contains(document.elementFromPoint(...corner)));
}"""


def in_view(locator):
    """On the screen, and neither scrolled out of its pane nor covered."""
    return locator.evaluate(IN_VIEW)


def local_names(page):
    return page.locator(".locals th").all_inner_texts()


def test_the_header_says_what_the_terminal_does_and_the_line_s_variables_come_first(
    visit, tmp_path
):
    pytest.importorskip("torch")
    settings = "".join(f"setting_{number} = {number}\n" for number in range(65))
    source = f"""import torch
{settings}
def root(x, api_key):
    return (x * len(api_key)).sqrt()

x = torch.ones(2, requires_grad=True)
total = 0
for t in range(20):
    total = total + root(x * (t != 17), "correct-horse").sum()
total.backward()
"""
    code = compile(source, str(write(tmp_path, source)), "exec")
    failure = failure_of(lambda: exec(code, {"__name__": "__main__"}))
    markup = picture.html(failure)
    assert "correct-horse" not in markup
    page = visit(markup)
    header = page.inner_text(".culprit-row")
    (called,) = re.findall("called from .*", text.render(failure))
    assert called.endswith("t = 17")
    assert called in header
    assert "x: float32[2]" in header
    page.locator(".frame", has_text="script.py").filter(has_text="<module>").click()
    names = local_names(page)
    assert names[:3] == ["t", "total", "x"]
    assert "root" in names
    assert "setting_64" not in names


@in_both_browsers
def test_the_marked_part_of_a_long_line_and_the_user_s_frames_are_in_view(visit, sketch):
    terms = " + ".join(f"term_{number}" for number in range(90))
    line = f"y = {terms} + sqrt(x) + {terms}\n"
    column = line.index("sqrt")
    inner = Frame("lib/ops.py", 1, "op", owner="library", source=[line])
    inner.span = Span(1, 1, column, column + 7)
    libraries = [Frame(f"lib/layer{n}.py", 1, "call", owner="library") for n in range(40)]
    stack = (
        Frame("main.py", 1, "main"),
        *libraries,
        Frame("mine.py", 3, "step"),
        *libraries,
        inner,
    )
    sketch.stack = lambda node: stack
    markup = picture.html(sketch.failure(sketch.add("Sqrt")))
    for size in (PHONE, {}):
        page = visit(markup, **size)
        marks = page.locator("mark").all()
        assert [(each.inner_text(), in_view(each)) for each in marks] == [("sqrt(x)", True)] * 2
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert [in_view(each) for each in page.locator(".frame.own").all()] == [True, True]
    page.get_by_role("button", name="23 frames of libraries").click()
    page.get_by_role("button", name="layer30.py").click()
    assert "not available" in page.inner_text("#details")


@in_both_browsers
def test_on_a_phone_a_tap_brings_the_details_into_view(visit, recurrent):
    page = visit(picture.html(recurrent()), **PHONE)
    title, box = page.locator("#details h2"), page.locator(".box.culprit")
    assert not in_view(title)
    box.click()
    assert (title.inner_text(), in_view(title)) == ("Sqrt", True)
    page.get_by_role("button", name="Back up").click()
    assert in_view(box)
    page.locator(".fold:visible").first.click()
    page.wait_for_function(f"() => ({IN_VIEW})(document.querySelector('#details h2'))")
    page.get_by_role("button", name="Open this fold").click()
    assert page.inner_text("#view-title") == "inside 4 ops ×17"
    assert in_view(page.locator(".box:focus"))


@in_both_browsers
def test_a_fold_inside_a_fold_opens(visit, recurrent):
    page = visit(picture.html(recurrent(steps=40, bad=17)))
    for name in ("4 ops ×17", "Tanh"):
        page.locator(".fold:visible", has_text=name).click()
        page.get_by_role("button", name="Open this fold").click()
    page.locator(".box:visible", has_text="t = 5,").click()
    assert page.locator(".locals tr").first.inner_text().split() == ["t", "5"]
    page.keyboard.press("Escape")
    assert page.inner_text("#view-title") == "inside 4 ops ×17"
    page.keyboard.press("Escape")
    assert page.inner_text("#view-title") == "163 nodes"


def test_a_red_fold_opens_at_its_red_path(visit, sketch):
    """The bad gradient leaves a long module near its end."""
    state, weight = sketch.leaf("x"), sketch.leaf("net.block.w")
    for line in range(1, 91):
        inputs = [state, weight] if line == 80 else [state]
        state = sketch.add("Op", *inputs, line=line, module="net.block")
    for line in range(91, 99):
        state = sketch.add("Op", state, line=line, module="net.head")
    page = visit(picture.html(sketch.failure(state, weight)))
    page.locator(".fold.path:visible").dblclick()
    chosen = page.locator(".box.path[aria-current]")
    assert "model.py:80" in chosen.get_attribute("aria-label")
    assert in_view(chosen)


@in_both_browsers
def test_the_plot_names_iterations_and_its_points_can_be_chosen(visit, recurrent):
    page = visit(picture.html(recurrent(steps=25, bad=3)), height=680)
    assert in_view(page.locator(".box.culprit"))
    marks = page.locator("#sizes .marks span").all_inner_texts()
    assert marks[0] == "t = 24"
    assert len(set(marks)) > 4
    page.get_by_role("button", name="t = 10: 6.31e+04 at Tanh").click()
    assert page.inner_text("#details h2") == "Tanh"
    assert page.locator(".locals tr").first.inner_text().split() == ["t", "10"]
    assert page.get_attribute(".box[aria-current]", "aria-label").startswith("4 ops ×21")
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#sizes .reading") == "t = 10: 6.31e+04 at Mm model.py:10"


def history_of(losses):
    return tuple(
        Moment(number, loss, {"body": 3.0, "head": 4.0}, {"body": 1.0, "head": 2 * loss})
        for number, loss in enumerate(losses, 1)
    )


def test_the_history_tells_a_slow_divergence_from_one_bad_batch(visit, recurrent):
    def heights(losses):
        failure = replace(recurrent(steps=8, bad=3), history=history_of([*losses, math.nan]))
        page = visit(picture.html(failure), height=680)
        assert in_view(page.locator(".box.culprit"))
        line = page.get_attribute("#history [data-name=loss] .curve", "d")
        return page, [float(y) for y in re.findall(r",([\d.]+)", line)]

    _, slow = heights([1.2**number for number in range(40)])
    assert slow == sorted(set(slow), reverse=True)
    page, sudden = heights([1.0] * 39 + [1e6])
    assert sudden == [sudden[0]] * 39 + [0]
    assert page.locator("#history .lane-name").all_inner_texts() == [
        "loss",
        "gradient norm",
        "weight norm",
    ]
    assert page.locator("#history [data-name=loss] .point.bad").count() == 1
    page.locator("#history .point").nth(39).click()
    assert page.inner_text("#history .reading") == (
        "Call 40: loss 1e+06, gradient norm 2e+06 (largest in head), "
        "weight norm 5 (largest in head)"
    )


def test_a_history_with_little_in_it(recurrent):
    def page(*moments):
        return picture.html(replace(recurrent(steps=2, bad=1), history=moments))

    assert "Training history" not in page(*history_of([1.0]))
    assert "Training history" not in page(Moment(1, None, {}, {}), Moment(2, math.nan, {}, {}))
    signed = page(Moment(1, -2.0, {}, {}), Moment(64, 0.0, {}, {}), Moment(65, None, {"": 1.0}, {}))
    assert all(each in signed for each in ("|loss|", "Call 1: loss -2", "thinned out"))
