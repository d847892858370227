"""What is folded, what is not, and which path is marked."""

import math
import random
import re

import pytest

from gradpdb.model import Failure, Stop
from gradpdb.report import picture
from gradpdb.report.picture.layout import lay_out
from gradpdb.report.picture.plot import plot
from gradpdb.report.picture.scene import Director


def director_of(failure):
    return Director(failure.graph, None, failure)


def titles(scene):
    return [box.title for box in scene.boxes]


def marked(scene):
    names = titles(scene)
    return {(names[a.source], names[a.target]) for a in scene.arrows if a.on_path}


def test_a_loop_is_one_box_before_the_culprit_and_one_after(recurrent):
    scene = director_of(recurrent(steps=100, bad=30)).overview()
    assert [box.title for box in scene.boxes if box.is_fold] == ["4 ops ×30", "4 ops ×69"]
    (culprit,) = (box for box in scene.boxes if "culprit" in box.roles)
    assert (culprit.title, culprit.lines, culprit.is_fold) == ("Sqrt", ["model.py:12"], False)
    assert marked(scene) == {("weight", "Mm"), ("Mm", "Tanh"), ("Tanh", "Sqrt")}


def test_the_inside_of_a_loop_is_its_body_with_an_arrow_back(recurrent):
    director = director_of(recurrent(steps=100, bad=30))
    inside = director.inside(next(box for box in director.overview().boxes if box.is_fold))
    assert titles(inside) == ["h0", "Mm", "Tanh", "Sqrt", "Add"]
    assert [box.lines[0] for box in inside.boxes[1:]] == ["30 nodes"] * 3 + ["29 nodes"]
    assert sum(placed.arrow.returns for placed in lay_out(inside).arrows) == 1


def test_modules_are_closed_except_on_the_way_to_the_culprit(sketch):
    state, made = sketch.leaf("x"), {}
    for layer in range(12):
        for part, line in (("attn", 10), ("mlp", 30)):
            module = f"net.h.{layer}.{part}"
            state = sketch.add("Mm", state, sketch.leaf(f"{module}.w"), line=line, module=module)
            for op in range(1, 10):
                state = made[module, op] = sketch.add("Op", state, line=line + op, module=module)
    scene = director_of(sketch.failure(made["net.h.5.attn", 5])).overview()
    folds = [box.title for box in scene.boxes if box.is_fold]
    assert folds == ["net.h.0–4", "net.h.5.mlp", "net.h.6–11"]


def test_the_path_follows_the_bad_gradient_and_not_a_healthy_shortcut(sketch):
    weight = sketch.leaf("w")
    healthy = sketch.add("Healthy", weight, size=1.0)
    far = sketch.add("Near", sketch.add("Far", weight, size=math.nan), size=math.nan)
    culprit = sketch.add("Div", healthy, far, size=math.nan)
    scene = director_of(sketch.failure(culprit, weight)).overview()
    assert marked(scene) == {("w", "Far"), ("Far", "Near"), ("Near", "Div")}


def test_the_path_goes_on_to_the_leaf_that_the_value_reached(sketch):
    weight = sketch.leaf("net.w")
    culprit = sketch.add("Sqrt", sketch.add("Mul", sketch.leaf("x"), weight))
    trail = [Stop("sqrt", "got 0", sketch.site(culprit)), Stop("", "it did", sketch.site(weight))]
    failure = Failure.build(
        "sketch", "backward-nonfinite", "", culprit=trail[0].site, trail=trail, graph=sketch
    )
    scene = director_of(failure).overview()
    assert marked(scene) == {("net.w", "Mul"), ("Mul", "Sqrt")}
    assert scene.boxes[titles(scene).index("net.w")].roles == ["step 2"]


def test_the_path_of_a_bad_loss_runs_forward_to_it(sketch):
    culprit = sketch.add("Log", sketch.leaf("x"))
    sketch.add("Sum", sketch.add("Mul", culprit))
    scene = director_of(sketch.failure(culprit, kind="forward-nonfinite")).overview()
    assert marked(scene) == {("Log", "Mul"), ("Mul", "Sum")}


def test_an_older_level_is_drawn_though_the_root_does_not_lead_to_it(sketch):
    x = sketch.leaf("x")
    power = sketch.add("Pow", x)
    sketch.add("Energy", power)
    first = sketch.add("Mul", x, parent=power)
    second = sketch.add("Div", x, parent=first)
    scene = director_of(sketch.failure(second)).overview()
    levels = {box.title: box.sample.order for box in scene.boxes}
    assert levels == {"x": 0, "Pow": 0, "Energy": 0, "Mul": 1, "Div": 2}
    births = {(titles(scene)[a.source], titles(scene)[a.target]) for a in scene.arrows if a.birth}
    assert births == {("Pow", "Mul"), ("Mul", "Div")}


def test_the_path_crosses_into_the_derivative_that_failed(sketch):
    x = sketch.leaf("x")
    power = sketch.add("Pow", x)
    failure = sketch.failure(power, x)
    failure.node = sketch.add("Div", x, parent=power)
    assert marked(director_of(failure).overview()) == {("Pow", "Div"), ("x", "Div")}


@pytest.mark.parametrize("seed", range(12))
def test_any_graph_becomes_a_few_boxes_that_hold_each_node_once(sketch, seed):
    chance = random.Random(seed)
    kinds, reach = chance.choice([2, 20, 2000]), chance.choice([2, 10, 1000])
    for _ in range(chance.choice([20, 200, 2000])):
        recent = sketch.nodes[-reach:]
        inputs = recent[-1:] + chance.sample(recent, min(len(recent), chance.randrange(3)))
        module = chance.choice([None, f"m.{chance.randrange(9)}.{chance.choice('ab')}"])
        sketch.add(
            f"Op{chance.randrange(kinds)}", *inputs, line=chance.randint(1, 90), module=module
        )
    story = chance.sample(sketch.nodes, 3)
    scene = director_of(sketch.failure(*story)).overview()
    assert sorted(key for box in scene.boxes for key in box.members) == list(
        range(len(sketch.nodes))
    )
    assert len(scene.boxes) <= 60
    assert all(any(box.members == [node.id] for box in scene.boxes) for node in story)
    boxes = lay_out(scene).boxes
    for at, a in enumerate(boxes):
        for b in boxes[:at]:
            beside = a.x >= b.x + b.width or b.x >= a.x + a.width
            assert beside or a.y >= b.y + b.height or b.y >= a.y + a.height


def test_the_work_is_linear_and_only_drawn_nodes_have_their_stack_read(recurrent):
    small, large = recurrent(steps=250, bad=100), recurrent(steps=2500, bad=1000)
    pages = [picture.html(failure) for failure in (small, large)]
    assert large.graph.questions <= 10.1 * small.graph.questions
    assert max(large.graph.stacks_read, small.graph.stacks_read) < 1000
    assert len(pages[1]) < 1.1 * len(pages[0])


def chain_of(sketch, sizes):
    """The sizes are in the order of the backward pass."""
    node = sketch.leaf("x")
    for size in reversed(sizes):
        node = sketch.add("Mul", node, size=size)
    director = Director(sketch, node, None)
    return plot(director.survey, director.iterations)


def corners(curve):
    """The heights of the line."""
    return [float(y) for y in re.findall(r",([\d.]+)", curve.chart.line)]


def test_the_plot_of_an_exploding_gradient(sketch):
    curve = chain_of(sketch, [1.0, 1e10, 1e20, 1e40, math.inf, math.nan])
    assert curve.steep
    assert curve.caption == "From 1 to 1e+40 over 6 nodes; not finite at 2"
    assert [label for _, label in curve.chart.ticks] == ["1", "1e10", "1e20", "1e30", "1e40"]
    assert corners(curve) == [curve.chart.ticks[at][0] for at in (0, 1, 2, 4)]
    assert [c.not_finite for c in curve.chart.columns] == [False] * 4 + [True] * 2


def test_the_plot_of_a_vanishing_gradient(sketch):
    curve = chain_of(sketch, [1.0, 1e-100, 5e-324, 0.0])
    assert curve.steep
    assert [c.zero for c in curve.chart.columns] == [False, False, False, True]


def test_a_long_plot_keeps_a_single_spike(sketch):
    curve = chain_of(sketch, [1.0] * 3001 + [1e8] + [1.0] * 3000)
    assert len(curve.chart.columns) <= 120
    assert corners(curve).count(0) == 1


def test_there_is_no_plot_of_sizes_that_were_not_measured(sketch):
    assert chain_of(sketch, [None, 1.0, None, None]) is None
