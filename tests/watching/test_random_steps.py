"""Random steps that have state. A skip undoes the batch, and nothing counts a replay."""

import collections
import copy
import queue
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from watch_support import assert_same, batches, loss_of, network, state_of

import gradpdb

#: Too large to be copied as a matter of course.
LARGE = 70_000


def far_away(**attributes):
    """An object that holds these five levels down, and a function that finds them."""
    top = SimpleNamespace(a=SimpleNamespace(b={"c": [SimpleNamespace(**attributes)]}))
    return lambda: top.a.b["c"][0]


# Each part gives what it adds to a step, and a function that reads its tensors.


def teacher(job, choose):
    frozen, route = copy.deepcopy(job.model), choose(["data", "lerp", "foreach", "rebind"])
    frozen.requires_grad_(choose([False, True])).eval()

    def move(number, x):
        pairs = list(zip(frozen.parameters(), job.model.parameters(), strict=True))
        with torch.no_grad():
            for old, new in pairs:
                if route == "data":
                    old.data.mul_(0.9).add_(new, alpha=0.1)
                elif route == "lerp":
                    old.lerp_(new, 0.1)
                elif route == "rebind":
                    old.data = 0.9 * old.data + 0.1 * new.data
            if route == "foreach":
                torch._foreach_lerp_(*map(list, zip(*pairs, strict=True)), 0.1)
            return frozen(x).mean()

    return move, frozen.state_dict


def buffer(job, choose):
    name, every = f"table{len(job.model._buffers)}", choose([1, 3, 5])
    job.model.register_buffer(name, torch.zeros(choose([4, LARGE])))
    route = choose([lambda t: t, lambda t: t.data, lambda t: torch.from_numpy(t.numpy())])

    def write(number, x):
        table = getattr(job.model, name)
        if number % every == 0:
            route(table)[:4] += x.mean(0)
        return table[0].clone()

    return write, lambda: None


def distant_average(job, choose):
    size, in_place = choose([4, LARGE]), choose([False, True])
    find = far_away(mean=choose([torch.zeros, np.zeros])(size))

    def average(number, x):
        if in_place:
            find().mean[:2] += float(x.mean())
        else:
            find().mean = find().mean * 0.5 + float(x.mean())
        return float(find().mean[0])

    return average, lambda: find().mean


def bank(job, choose):
    kept = choose([list, collections.deque, lambda: collections.deque(maxlen=2)])()
    find = choose([lambda: SimpleNamespace(kept=kept), far_away(kept=kept)])

    def remember(number, x):
        find().kept.append(x.mean(0))
        return torch.stack(list(find().kept)).mean()

    return remember, lambda: list(kept)


def ring(job, choose):
    slots, place = torch.zeros(choose([3, LARGE])), torch.zeros((), dtype=torch.int64)

    def enqueue(number, x):
        slots[place] = x.sum()
        place.add_(1).remainder_(3)
        return slots[:3].mean()

    return enqueue, lambda: [slots, place]


def schedule(job, choose):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.9)
    find = choose([lambda: SimpleNamespace(it=scheduler), far_away(it=scheduler)])
    return lambda number, x: find().it.step() or 0, scheduler.state_dict


def clamp(job, choose):
    def shrink(number, x):
        job.model[4].weight.data.mul_(0.99)
        return 0

    return shrink, lambda: None


class Meter:
    __slots__ = ("count",)
    calls = 0


def counters(job, choose):
    near, long, recent = {"seen": 0}, [0.0] * 5000, collections.deque(maxlen=100)
    meter, find, start = Meter(), far_away(count=0), Meter.calls
    meter.count = 0

    def count(number, x):
        near["seen"] += 1
        meter.count += 1
        Meter.calls += 1
        find().count += 1
        long.append(float(number))
        recent.append(x.mean())
        return 0

    def read():
        counts = near["seen"], meter.count, Meter.calls - start, find().count
        return {*counts, len(long) - 5000, len(recent)}

    job.counts = read
    return count, lambda: None


class Cursor:
    def __init__(self, items):
        self.items, self.place = items, 0

    def __next__(self):
        self.place += 1
        return self.items[self.place - 1]


def source(data, choose):
    """A function that gives the next batch, and that leaves the random states alone."""
    items, line = choose([iter, lambda data: (each for each in data), Cursor])(data), queue.Queue()
    padded = collections.deque(data + data[:1] * choose([0, 3000]))
    find = far_away(items=items)
    for each in data:
        line.put(each)
    table = dict(reversed(data))
    ways = [lambda: padded.popleft(), lambda: line.get(timeout=5), lambda: table.popitem()]
    return choose([*ways, lambda: next(items), lambda: next(find().items)])


PARTS = [teacher, buffer, distant_average, bank, ring, schedule, clamp]


def trained(seed, data, watch):
    chance = random.Random(seed)
    model = network()
    sort = chance.choice([torch.optim.Adam, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)])
    job = SimpleNamespace(model=model, optimizer=sort(model.parameters()))
    parts = [each(job, chance.choice) for each in (*chance.sample(PARTS, 3), counters)]
    fetch, is_fed = source(data, chance.choice), chance.random() < 0.5

    @watch(model, job.optimizer)
    def step(*batch):
        number, x = batch or fetch()
        job.optimizer.zero_grad()
        shift = sum(part(number, x) for part, _ in parts)
        loss_of(lambda z: model(z) + shift, number, x).backward()
        job.optimizer.step()

    for batch in data:
        step(*batch) if is_fed else step()
    assert job.counts() == {len(data)}
    return [state_of(model, job.optimizer), [read() for _, read in parts]]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("seed", range(30))
def test_a_skipped_batch_leaves_no_trace_in_any_tensor(seed, capsys):
    bad = random.Random(-seed).choice([[1], [2], [5], [6], [3, 4], [5, 9]])
    data = list(batches(10, bad))
    skipped = trained(seed, data, lambda *given: gradpdb.watch(*given, on_failure="skip"))
    without = [each for each in data if each[0] not in bad]
    assert_same(skipped, trained(seed, without, lambda *given: lambda step: step))
    said = capsys.readouterr().err
    assert said.count("# culprit") == 1 and "not known" not in said, said
