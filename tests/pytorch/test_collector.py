"""Recording neither sets the garbage collector off nor keeps it from the program's garbage."""

import gc
import weakref

import pytest
import torch

import gradpdb


def collections():
    return sum(generation["collections"] for generation in gc.get_stats())


def long_step(between=lambda: None):
    state = weight = torch.ones(2, requires_grad=True)
    for _ in range(500):
        state = (state * weight).sin()
        between()
    state.sum().backward()


@pytest.fixture(autouse=True)
def usual_threshold():
    before = gc.get_threshold()
    gc.set_threshold(700)
    gc.collect()
    yield
    gc.set_threshold(*before)


class Knots:
    """Makes cyclic garbage, and knows the most that was alive at once."""

    class Knot:
        pass

    def __init__(self):
        self.alive, self.most = weakref.WeakSet(), 0

    def make(self):
        knot = self.Knot()
        knot.cycle = knot
        self.alive.add(knot)
        self.most = max(self.most, len(self.alive))


def test_steps_that_make_no_garbage_are_seldom_interrupted():
    with gradpdb.record():
        for _ in range(12):
            long_step()
        before = collections()
        for _ in range(5):
            long_step()
        assert collections() - before <= 2  # their 40,000 objects would make over 50


def test_garbage_made_during_steps_is_collected_as_soon_as_ever():
    knots = Knots()
    with gradpdb.record():
        for _ in range(4):
            long_step(knots.make)
    assert knots.most < 700


def test_garbage_that_begins_later_waits_for_a_few_steps_at_most():
    knots = Knots()
    with gradpdb.record():
        for _ in range(12):
            long_step()
        for _ in range(8):
            long_step(knots.make)
    assert knots.most <= 3 * 500


def test_garbage_made_between_steps_is_collected_as_soon_as_ever():
    knots, x = Knots(), torch.ones(2)
    with gradpdb.record():
        for _ in range(3):
            long_step()
        for _ in range(5000):
            x.sin()
            knots.make()
    assert knots.most < 1400


@pytest.mark.parametrize("threshold", [0, 900])
def test_the_program_sees_and_keeps_its_own_threshold(threshold):
    seen, real = set(), gc.get_threshold
    with gradpdb.record():
        long_step()
        gc.set_threshold(threshold)
        for _ in range(2):
            long_step(lambda: seen.add(gc.get_threshold()[0]))
    assert seen == {threshold}
    assert (gc.get_threshold, real()[0]) == (real, threshold)
