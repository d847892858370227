"""Locals are those of the moment, and holding them keeps nothing alive that should go."""

import asyncio
import collections
import dataclasses
import gc
import runpy
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from support import assert_blames, diagnosis_of, failure_of, since_torch
from torch import nn

import gradpdb
from gradpdb import frames
from gradpdb.model import blamed_frame
from gradpdb.runtime import session

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


@dataclasses.dataclass(slots=True)
class Slotted:
    content: object


def zero():
    return torch.zeros(2, requires_grad=True)


def culprit_frame(program, **settings):
    return blamed_frame(failure_of(program, **settings).culprit.stack)


def frame_of(tensor):
    graph, node = session.locate(tensor)
    return blamed_frame(graph.stack(node))


def test_containers_and_objects_are_as_they_were():
    def program():
        seen, table, array, total = [], {}, np.zeros(2), 0
        for t in range(60):
            seen.append(t)
            table["t"] = array[0] = t
            pair, box, slotted = Pair(t, torch.full((1,), t)), Box(t), Slotted(t)
            total = total + (zero() + abs(t - when)).sqrt().sum()
        total.backward()
        return pair, box, slotted

    for when in (7, 45):  # the list is copied at 7, and too long for that at 45
        shown = culprit_frame(program).locals
        assert shown["seen"] == list(range(when + 1))
        assert (shown["table"], shown["array"][0]) == ({"t": when}, when)
        assert (shown["pair"].left, shown["pair"].right.item()) == (when, when)
        assert (shown["box"], shown["slotted"]) == (Box(when), Slotted(when))


@pytest.mark.parametrize("write", [lambda t: t.add_(1), lambda t: t.data[:1].zero_()])
def test_a_tensor_written_to_since_is_marked(write):
    def program():
        changed, same, inside = torch.ones(2), torch.ones(2), [torch.ones(2)]
        loss = zero().sqrt().sum()
        write(changed), write(inside[0])
        loss.backward()
        return same

    assert set(culprit_frame(program).notes) == {"changed", "inside"}


def test_live_gives_an_ended_call_as_it_was_at_its_last_op():
    def forward():
        total = 0
        for t in range(5):
            total = total + (zero() + t).sqrt().sum()
        return total

    frame = culprit_frame(lambda: forward().backward())
    assert (frame.locals["t"], frame.live().locals["t"]) == (0, 4)


def test_module_level_variables_and_rebound_globals():
    source = """
def main():
    global step
    total = 0
    for step in range(4):
        total = total + root(abs(step - 2) + abs(epoch - 1))
    return total
def root(shift):
    return (zero() + shift).sqrt().sum()
losses = []
for epoch in range(3):
    losses.append(main())
sum(losses).backward()
"""
    stack = failure_of(lambda: exec(source, {"zero": zero})).culprit.stack
    module, _, root = stack[-3:]
    assert (module.locals["epoch"], module.locals["step"], len(module.locals["losses"])) == (
        1,
        2,
        1,
    )
    assert (root.globals["epoch"], root.globals["step"]) == (1, 2)


def test_each_node_has_the_frames_of_a_traceback_through_nested_modules():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Conv1d(1, 1, 1), torch.nn.Tanh())

        def forward(self, x):
            return self.layers(self.layers(x).sin())

    def stacks():
        node, found = model(torch.ones(1, 1)).grad_fn, []
        while node is not None:
            lines = list(node.metadata["traceback_"])
            start = next(n for n, line in enumerate(lines) if "in stacks" in line)
            found.append([line.splitlines()[0] for line in lines[start:] if "/fx/" not in line])
            node = node.next_functions[0][0]
        return found

    model = torch.nn.Sequential(Block(), torch.nn.Sequential(torch.nn.ReLU(), Block()))
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        expected = stacks()
    with gradpdb.record():
        assert stacks() == expected


def test_a_global_that_is_rebound_below_several_frames():
    source = """
def count():
    global calls
    calls += 1
class Root(torch.nn.Module):
    def forward(self, x):
        for _ in range(4):
            count()
            x = x + (zero() + abs(calls - 3)).sqrt()
        return x
calls = 0
torch.nn.Sequential(Root())(zero()).sum().backward()
"""
    stack = failure_of(lambda: exec(source, {"zero": zero, "torch": torch})).culprit.stack
    module = next(frame for frame in reversed(stack) if frame.function == "<module>")
    assert (module.locals["calls"], module.line, stack[-1].globals["calls"]) == (3, 12, 3)


def test_closures_generators_and_coroutines():
    def closure():
        count = 0

        def inner():
            nonlocal count
            total = 0
            for _ in range(4):
                count += 1
                total = total + (zero() + abs(count - 3)).sqrt().sum()
            return total

        inner().backward()

    assert failure_of(closure).culprit.stack[-2].locals["count"] == 3

    def terms():
        for n in range(4):
            yield (zero() + abs(n - 2)).sqrt().sum()  # culprit

    assert_blames(diagnosis_of(lambda: sum(terms()).backward()), "backward-nonfinite", n=2)

    async def term(n):
        await asyncio.sleep(0)
        return (zero() + abs(n - 1)).sqrt().sum()  # culprit

    async def gathered():
        sum(await asyncio.gather(*map(term, range(3)))).backward()

    assert_blames(diagnosis_of(lambda: asyncio.run(gathered())), "backward-nonfinite", n=1)


def test_a_comprehension_sees_its_functions_variables():
    def program():
        shift = 2
        sum([(zero() + abs(n - shift)).sqrt().sum() for n in range(4)]).backward()  # culprit

    assert_blames(diagnosis_of(program), "backward-nonfinite", n=2, shift=2)


@pytest.mark.parametrize(
    ("op", "kind"), [("sqrt", "backward-nonfinite"), ("log", "forward-nonfinite")]
)
def test_nodes_made_in_other_threads(op, kind):
    def work(n, into):
        into.append(getattr(zero() + abs(n - 2), op)().sum())  # culprit

    def program():
        terms = []
        threads = [threading.Thread(target=work, args=(n, terms)) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        sum(terms).backward()

    assert_blames(diagnosis_of(program), kind, n=2)


def test_each_of_many_threads_gets_its_own_failure():
    def work(n):
        barrier.wait()
        try:
            for step in range(20):
                (zero() + abs(step - n) + n % 2).sqrt().sum().backward()  # culprit
        except gradpdb.NonFiniteGradientError as error:
            found[n] = gradpdb.diagnose(error)

    found, barrier = {}, threading.Barrier(8)
    with gradpdb.record():
        threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(found) == [0, 2, 4, 6]
    for n, diagnosis in found.items():
        assert_blames(diagnosis, "backward-nonfinite", n=n, step=n)


def test_deep_recursion():
    def descend(depth, h):
        h = (h * abs(depth - 300)).sqrt()  # culprit
        return descend(depth - 1, h + 1) if depth else h

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(5000)
    try:
        found = diagnosis_of(lambda: descend(2500, zero() + 1).sum().backward())
    finally:
        sys.setrecursionlimit(limit)
    assert_blames(found, "backward-nonfinite", depth=300)


def test_recording_and_diagnosing_run_none_of_the_locals_code():
    class Touchy(list):
        def __getattribute__(self, name):
            touched.append(name)

        def __repr__(self):
            touched.append("repr")

        def __iter__(self):
            touched.append("iter")

        def __len__(self):
            touched.append("len")

    class Lazy:
        def __getattr__(self, name):
            touched.append(name)

        @property
        def __dict__(self):
            touched.append("dict")

        def __eq__(self, other):
            touched.append("eq")

    def program():
        touchy, lazy, generator, huge = Touchy([1]), Lazy(), (n for n in range(3)), [0] * 10**7
        zero().sqrt().sum().backward()
        return touchy, lazy, generator, huge

    touched = []
    shown = diagnosis_of(program).culprit.locals
    assert touched == []
    assert shown["huge"] == "<list of 10000000>"


@pytest.mark.parametrize("edited_before_first_use", [True, False])
def test_an_edited_file_never_shows_another_line(edited_before_first_use, tmp_path):
    path = tmp_path / "layers.py"
    path.write_text("def root(x):\n    return x.sqrt()\n")
    root = runpy.run_path(str(path))["root"]

    def program():
        if not edited_before_first_use:
            root(zero())
        path.write_text("import os\nimport sys\n" + path.read_text())
        root(zero()).sum().backward()

    frame = culprit_frame(program)
    assert (frame.line, frame.text) == (2, "" if edited_before_first_use else "return x.sqrt()")


def test_names_of_leaves_and_modules():
    class Root(nn.Module):
        def forward(self, x):
            return (x * 0).sqrt()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(2, 2, bias=False), Root())

        def forward(self, x):
            return self.encoder(x)

    def program():
        net = Net()
        net(torch.ones(1, 2)).sum().backward()

    failure = failure_of(program)
    assert failure.node.module == failure.diagnosis.culprit.module == "net.encoder.1"
    assert failure.diagnosis.trail[-1].what.endswith("reached net.encoder.0.weight.grad")


@pytest.mark.parametrize(("budget", "kept"), [(0, False), ("1MB", False), ("8MB", True)])
def test_large_locals_are_kept_within_the_budget(budget, kept):
    def forward():
        unsaved, saved, small = torch.ones(2**19), torch.ones(2**19), torch.ones(4)
        total = (zero()[0] * saved).sqrt().sum()
        del unsaved
        return total, small

    shown = culprit_frame(lambda: forward()[0].backward(), budget=budget).locals
    assert (shown["saved"].sum(), shown["small"].sum()) == (2**19, 4)
    if kept:
        assert shown["unsaved"].sum() == 2**19
    else:
        assert repr(shown["unsaved"]).startswith("<freed float32[524288]; raise --budget")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda t: t,
        lambda t: [t],
        lambda t: {"deep": [[[[t]]]]},
        lambda t: [t] * 100,
        Box,
        Slotted,
        lambda t: Box(Box(Box(t))),
        lambda t: lambda: t,
        lambda t: iter([t]),
    ],
)
def test_a_graph_that_the_program_drops_is_freed(wrap):
    class Marker:
        pass

    def forward():
        h = zero().exp()
        h.grad_fn.metadata["marker"] = marker = Marker()
        holder = wrap(h)
        holder = wrap(h * 2), holder
        h.sum()
        return weakref.ref(marker)

    with gradpdb.record():
        marker = forward()
        gc.collect()
        assert marker() is None


@since_torch("2.8")
@pytest.mark.parametrize("activate", [torch.tanh, torch.relu_], ids=["saves its result", "writes"])
def test_a_steps_activations_do_not_outlive_the_next(activate, both_paths):
    layer, memories = nn.Linear(64, 64), []

    def forward():
        hidden = layer(torch.ones(64, 64))
        memories.append(weakref.ref(hidden.untyped_storage()))
        return activate(hidden).sum()

    with gradpdb.record():
        for _ in range(2):
            forward().backward()
        is_gone = memories[0]() is None
    assert is_gone


def test_the_work_on_nested_containers_is_bounded():
    def held(value):
        items = frames.held_items(frames.hold(value))
        return len(items)

    assert held([[[0.0] * 30 for _ in range(30)] for _ in range(30)]) == 30
    assert held([[[0.0] * 4 for _ in range(8)] for _ in range(32)]) == 1024


@pytest.mark.parametrize("item", [lambda: 0.0, lambda: zero().exp()])
def test_large_containers_that_contain_themselves_or_form_a_chain(item):
    ring = [item() for _ in range(100)]
    ring += [ring] * 100
    chain = {}
    for _ in range(3000):
        chain = {0: item(), **dict.fromkeys(range(1, 40)), "next": chain}
    assert len(frames.thawed(frames.hold(ring))) == 200
    assert len(frames.thawed(frames.hold(chain))) == 41


def test_del_frees_at_once():
    with gradpdb.record(budget=0):
        large = torch.ones(10**5)
        memory = weakref.ref(large.untyped_storage())
        zero().exp()
        del large
        assert memory() is None


def test_old_nodes_keep_their_line_and_numbers_but_no_tensors():
    def step(number):
        small = torch.ones(2)
        loss = (zero() * small).sum()
        loss.backward()
        return loss

    with gradpdb.record():
        losses = [step(number) for number in range(8)]
        old, recent = frame_of(losses[0]), frame_of(losses[-2])
        graph, newest = session.locate(losses[-1])
    assert recent.locals["small"].tolist() == [1, 1]
    assert (old.line, old.locals["number"]) == (recent.line, 0)
    assert "not kept" in repr(old.locals["small"])
    assert "not kept" in repr(blamed_frame(graph.stack(newest)).locals["small"])


def growth(step, settle, count):
    """Bytes of Python objects, and live tensors, that `count` more steps leave."""

    def tensors():
        sys._clear_type_cache()  # it keeps a few thousand attribute names
        gc.collect()
        return sum(type(each) in (torch.Tensor, torch.UntypedStorage) for each in gc.get_objects())

    tracemalloc.start()
    try:
        sizes = []
        for steps in (settle, count):
            for _ in range(steps):
                step()
            sizes.append((tensors(), tracemalloc.get_traced_memory()[0]))
    finally:
        tracemalloc.stop()
    return sizes[1][0] - sizes[0][0], sizes[1][1] - sizes[0][1]


def test_training_does_not_grow(both_paths):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    metric = torch.zeros(())

    def step():
        scores = model(torch.ones(4, 4))
        scores.masked_fill_(torch.eye(4) > 0, -torch.inf)
        degrees = torch.zeros(4).add_(0)
        degrees.pow_(-0.5).nan_to_num_(posinf=0)
        metric.add_(torch.zeros(()) / 0)
        history = [scores, Box(scores)]
        scores.softmax(-1).square().sum().backward()
        optimizer.step()
        return history

    with gradpdb.record():
        tensors, size = growth(step, 300, 300)  # numbers above 256 take memory
    assert tensors <= 0
    assert size < 15_000  # the history of norms swings by a third of that


def test_a_run_that_never_calls_backward_is_bounded():
    model = nn.Linear(4, 4)

    def step():
        hidden = model(torch.ones(4)).exp().detach()
        with torch.no_grad():
            for _ in range(32):
                hidden.add_(model.bias)

    def snapshots_after(steps):
        for _ in range(steps):
            step()
        return sum(type(each) is frames.Snapshot for each in gc.get_objects())

    with gradpdb.record():
        full = snapshots_after(1100)
        assert snapshots_after(200) <= full + 20
