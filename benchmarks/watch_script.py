"""The time of a step under `--watch`, once its first steps are over, as a ratio to plain.

One thread, CPU time. Plain and watched blocks take turns; the table has the median ratio. Each
watched block starts afresh, but is timed as a long run is: with no survey among its steps.
"""

import itertools
import statistics
import sys
import time
from contextlib import ExitStack

import torch
from workloads import WORKLOADS

from gradpdb.backends.torch.watch import script
from gradpdb.backends.torch.watch.habits import Habits
from gradpdb.cli.watching import watch
from gradpdb.runtime import session
from gradpdb.runtime.options import Options

ROWS = [{"id": number, "tags": [number] * 4} for number in range(1024)]


def load():
    torch.utils.data.default_collate([{"id": torch.tensor(row["id"])} for row in ROWS])
    for row in ROWS * 8:
        sorted(row["tags"], key=lambda tag: -tag)


def loads():
    while True:
        torch.utils.data.default_collate([{"id": torch.tensor(row["id"])} for row in ROWS])
        for row in ROWS * 8:
            sorted(row["tags"], key=lambda tag: -tag)
        yield torch.randn(8, 3, 32, 32), torch.randint(10, (8,))


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return loads()


def calling(step, before=lambda: None):
    """The step is a function, and something else has the loop."""

    def train(count):
        for _ in range(count):
            before()
            step()

    return train


def looping(batches):
    """The step is the body of the loop that takes the batches."""
    model, optimizer, _ = WORKLOADS["resnet"][1]()

    def train(count):
        for images, labels in itertools.islice(batches(), count):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()

    return train


def data_loader():
    return torch.utils.data.DataLoader(Rows(), batch_size=None)


TRAINERS = {
    **{
        name: (title, lambda build=build: calling(build()[2]))
        for name, (title, build) in WORKLOADS.items()
        if name != "checkpointed"
    },
    "loader": (
        "ResNet, with a loader in Python",
        lambda: calling(WORKLOADS["resnet"][1]()[2], load),
    ),
    "dataloader": ("the same in a loop's body, from a `DataLoader`", lambda: looping(data_loader)),
    "generator": ("the same in a loop's body, from a bare generator", lambda: looping(loads)),
}


def seconds_per_step(train, count, watched):
    with ExitStack() as undo:
        if watched:
            watch(undo, Options())
        train(script.RECORDED_CALLS + 4)
        assert not session.recording()
        start = time.process_time()
        train(count)
        return (time.process_time() - start) / count


def main():
    torch.set_num_threads(1)
    script.RECORDED_CALLS = 1
    Habits.is_survey_due = lambda habits: habits.steps <= 3
    print("| workload | plain | `--watch` |\n|---|---|---|")
    for name in sys.argv[1:] or TRAINERS:
        title, build = TRAINERS[name]
        train = build()
        count = max(2, round(0.3 / seconds_per_step(train, 1, False)))
        pairs = [[seconds_per_step(train, count, on) for on in (False, True)] for _ in range(11)]
        plain = statistics.median(off for off, _ in pairs)
        ratio = statistics.median(on / off for off, on in pairs)
        print(f"| {title} | {plain * 1e3:.1f} ms | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
