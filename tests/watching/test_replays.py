"""A replay has the batch that the step had, proves that, and leaves no trace."""

import itertools
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_blames
from torch import nn
from torch.utils.data import DataLoader
from watch_support import assert_same, batches, diagnosis_from, loss_of, network, state_of

import gradpdb
from gradpdb.runtime import session

(_, GOOD), (_, BAD) = batches(2, bad=[2])


def test_a_loader_that_is_started_again_in_the_step(capsys):
    model, loader = network(), DataLoader([GOOD, GOOD, BAD], batch_size=None, shuffle=True)
    items, seen = iter(loader), []

    @gradpdb.watch(model, on_failure="skip")
    def step():
        nonlocal items
        try:
            x = next(items)
        except StopIteration:
            items = iter(loader)
            x = next(items)
        seen.append(float(x.min()))
        loss_of(model, 0, x).backward()

    for _ in range(18):
        step()
    assert seen.count(0) == 6 and len(seen) == 18
    said = capsys.readouterr().err
    assert said.count("starting in the derivative of sqrt") == 6


def test_a_generator_that_draws_random_numbers_and_a_batch_that_is_written_to():
    def stream():
        for number in itertools.count(1):
            yield torch.rand(6, 4) + 1 if number != 3 else BAD + 1

    model, items = network(), stream()

    @gradpdb.watch(model)
    def step():
        loss_of(model, 0, next(items).sub_(1)).backward()

    step(), step()
    assert_blames(diagnosis_from(step), "backward-nonfinite")
    step()


@pytest.mark.parametrize("fetches_ahead", [False, True])
def test_a_batch_that_an_executor_fetches(fetches_ahead, capsys):
    model, data = network(), batches(12, bad=[5, 7])
    with ThreadPoolExecutor(1) as executor:
        ahead = executor.submit(next, data) if fetches_ahead else None

        @gradpdb.watch(model, on_failure="skip")
        def step():
            nonlocal ahead
            number, x = (ahead or executor.submit(next, data)).result()
            if fetches_ahead:
                ahead = executor.submit(next, data)
            loss_of(model, number, x).backward()
            return number

        assert [step() for _ in range(10)] == [None if n in (5, 7) else n for n in range(1, 11)]
    assert capsys.readouterr().err.count("starting in the derivative of sqrt") == 2


def test_points_from_a_sobol_engine(tmp_path, capsys):
    model, engine = network(), torch.quasirandom.SobolEngine(4)
    points = torch.quasirandom.SobolEngine(4).draw(36).view(6, 6, 4)

    def step():
        x = engine.draw(6)
        loss_of(model, 0, BAD if torch.equal(x, points[2]) else x + 1).backward()
        return x

    watched = gradpdb.watch(model, on_failure="skip", save=tmp_path / "step")(step)
    drawn = [watched() for _ in points]
    assert drawn.pop(2) is None
    assert torch.equal(torch.stack(drawn), points[[0, 1, 3, 4, 5]])
    assert "# culprit" in capsys.readouterr().err
    assert_blames(diagnosis_from(lambda: watched.retry(tmp_path / "step")), "backward-nonfinite")


def test_a_file_is_wound_back_and_a_log_is_written_once(tmp_path, capsys):
    (tmp_path / "data").write_bytes(b"".join(x.numpy().tobytes() for x in (GOOD, BAD, GOOD)))
    model = network()
    with open(tmp_path / "data", "rb") as data, open(tmp_path / "log", "w") as log:

        @gradpdb.watch(model, on_failure="skip")
        def step():
            x = torch.frombuffer(bytearray(data.read(96)), dtype=torch.float32).view(6, 4)
            print("step", file=log), print("step")
            return loss_of(model, 0, x).backward() or True

        assert [step(), step(), step()] == [True, None, True]
    out, err = capsys.readouterr()
    assert (tmp_path / "log").read_text() == out == "step\n" * 3 and "# culprit" in err


def test_a_batch_that_cannot_be_had_again_gets_no_line_and_recording_comes_on(capsys):
    model, data, recorded = network(), batches(30, bad=[2, 5]), []

    @gradpdb.watch(model, on_failure="skip")
    def step():
        recorded.append(session.recording())
        ((number, x),) = itertools.islice(data, 1)
        loss_of(model, number, x).backward()
        return number

    assert [step() for _ in range(30)] == [None if n in (2, 5) else n for n in range(1, 31)]
    assert recorded == [False] * 2 + [True] * 20 + [False] * 8
    first, second = capsys.readouterr().err.split("skipped step 2")
    assert "would take an item from data" in first and "# culprit" not in first
    assert "# culprit" in second


@pytest.mark.parametrize("loss_is_nan", [False, True])
def test_another_batch_that_fails_elsewhere_is_not_blamed(tmp_path, loss_is_nan):
    model = nn.Linear(2, 1)
    wrong = -1.0 if loss_is_nan else 0.0
    rows = torch.tensor([[wrong, 2.0], [3.0, wrong]])

    @gradpdb.watch(model)
    def step():
        x = rows[len(os.listdir(tmp_path))]
        (tmp_path / "taken").touch()
        size = model(x).abs()
        left = (size * x[0]).sqrt()
        right = (size * x[1]).sqrt()
        (left + right).backward()

    diagnosis = diagnosis_from(step)
    assert diagnosis.culprit is None
    assert ("x had other values" if loss_is_nan else "another loss") in diagnosis.summary


def test_a_kernel_that_is_not_deterministic_still_gets_its_line(tmp_path):
    model = network()

    @gradpdb.watch(model)
    def step(x):
        rounding = 1 + 1e-6 * len(os.listdir(tmp_path))
        (tmp_path / "ran").touch()
        (loss_of(model, 0, x) * rounding).backward()

    assert_blames(diagnosis_from(step, BAD), "backward-nonfinite")


@pytest.mark.parametrize("on_failure", ["raise", "skip"])
def test_a_large_buffer_that_the_step_spoils_was_not_bad_before(on_failure, capsys):
    model = nn.Linear(2, 2)
    model.register_buffer("codes", torch.ones(2**17, 2))

    @gradpdb.watch(model, on_failure=on_failure)
    def step(x):
        z = model(x.log())  # culprit
        model.codes.data[:1].lerp_(z.detach(), 0.1)
        (z - model.codes[0]).sum().backward()

    for _ in range(5):
        step(torch.ones(2))
    before = state_of(model)
    if on_failure == "raise":
        assert_blames(diagnosis_from(step, -torch.ones(2)), "forward-nonfinite")
    else:
        step(-torch.ones(2))
        assert "# culprit" in capsys.readouterr().err
    assert_same(state_of(model), before)


def test_a_skip_keeps_what_the_caller_wrote_to_a_large_array(capsys):
    model, store = network(), np.ones(2**17)

    @gradpdb.watch(model, on_failure="skip")
    def step(x):
        loss_of(model, 0, x * store[0]).backward()

    for _ in range(4):
        step(GOOD)
    store[0] = 2
    step(BAD)
    assert store[0] == 2 and "# culprit" in capsys.readouterr().err


def test_a_skip_keeps_the_draws_that_made_the_batch_and_no_others(capsys):
    def trained(watch, leaves_out):
        model, drawn = network(), []
        optimizer = torch.optim.Adam(model.parameters())

        @watch(model, optimizer)
        def step():
            x = torch.rand(6, 4) + 0.5
            drawn.append(0)
            x[2, 1] *= len(drawn) != 3
            if x.min() > 0 or not leaves_out:
                optimizer.zero_grad()
                ((model(x).abs() + 0.1) * x).sqrt().mean().backward()
                optimizer.step()

        for _ in range(6):
            step()
        return state_of(model, optimizer)

    skipped = trained(lambda *given: gradpdb.watch(*given, on_failure="skip"), False)
    assert capsys.readouterr().err.count("skipped step") == 1
    assert_same(skipped, trained(lambda *given: lambda step: step, True))


def test_a_batch_that_comes_back_after_a_skip_is_not_tried_a_third_time(capsys):
    model, place = network(), torch.zeros((), dtype=torch.int64)
    rows = torch.stack([x for _, x in batches(6, [2])])

    @gradpdb.watch(model, on_failure="skip")
    def step():
        x = rows[place]
        place.add_(1)
        ((model(x).abs() + 0.1) * x).sqrt().mean().backward()

    for _ in range(6):
        step()
    assert capsys.readouterr().err.count("skipped step") == 2 and place == 5


def test_a_scaler_can_be_pickled_after_a_skip():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=1.0)
    optimizer = torch.optim.SGD(model.parameters())
    step = gradpdb.watch(model, optimizer, "skip")(
        lambda x: scaler.scale(loss_of(model, 0, x)).backward()
    )
    step(BAD)
    assert pickle.loads(pickle.dumps(scaler)).get_scale() == 1
    scaler.step(optimizer), scaler.update()


def test_a_watched_step_can_resize_arrays_and_swap_tensors():
    class Store:
        def __init__(self):
            self.small, self.large = np.zeros(2), np.zeros(2**17)

    model, store = nn.Linear(2, 2), Store()
    model.register_buffer("table", torch.zeros(2**17))

    @gradpdb.watch(model, on_failure="skip")
    def step(number):
        store.small.resize(number + 3)
        store.large.resize(2**17 + number)
        torch.utils.swap_tensors(model.table, torch.ones(2**17))
        model(torch.ones(2)).sum().backward()

    for number in range(5):
        step(number)
        torch.utils.swap_tensors(model.bias, nn.Parameter(torch.ones(2)))
    assert len(store.small) == 7


def script_diagnosis(run, *args, **kwargs):
    with pytest.raises(gradpdb.NonFiniteGradientError) as caught:
        run(*args, **kwargs)
    return gradpdb.diagnose(caught.value)


FETCHES = {
    "a helper": "def fetch(): return next(data)",
    "a for loop": "def fetch():\n    for batch in data: return batch",
    "a bound method": "fetch = data.__next__",
    "a long list": "rows = list(data)[::-1] * 500\ndef fetch(): return rows.pop()",
    "a pipe": (
        "import queue\nline = queue.SimpleQueue()\nfor each in data: line.put(each)\n"
        "def fetch(): return line.get_nowait()"
    ),
}
LOOP = """
def main():
    for _ in range(10):
        number, x = fetch()
        x = x * 2
        loss = loss_of(model, number, x)
        LOG.append(number)
        loss.backward()
main()
"""


@pytest.mark.parametrize("fetch", FETCHES)
def test_a_script_is_replayed_on_its_own_batch(run, fetch):
    kept = []
    run(FETCHES[fetch] + LOOP, [8], keep_going=True, on_kept=kept.append)
    assert_blames(kept[0].diagnosis, "backward-nonfinite", number=8)
    assert run.log == list(range(1, 11))


def test_a_nan_born_in_the_helper_that_fetches(run):
    source = """
        def fetch():
            return (next(data)[1] - 0.25).log()  # culprit

        for step in range(10):
            x = fetch()
            model(x).sum().backward()
    """
    assert_blames(script_diagnosis(run, source, [8]), "forward-nonfinite")


SPOILING = """
    def update():
        for each in model.parameters():
            each.grad.data /= each.grad.norm()  # culprit
        optimizer.step()

    def gradients(number, x):
        optimizer.zero_grad()
        (model(x).square().mean() * (number != 8)).backward()

    for number, x in data:
"""


def test_a_script_that_spoils_its_gradients_after_backward(run):
    body = (
        "        loss = model(x).square().mean() * (number != 8)\n        optimizer.zero_grad()\n"
    )
    diagnosis = script_diagnosis(
        run, SPOILING + body + "        loss.backward()\n        update()\n"
    )
    assert_blames(diagnosis, "backward-nonfinite")
    diagnosis = script_diagnosis(run, SPOILING + "        gradients(number, x)\n        update()\n")
    assert diagnosis.culprit is None and "came after backward" in diagnosis.summary


@pytest.mark.parametrize("workers", [0, 1])
def test_a_script_keeps_the_index_of_the_bad_sample(run, workers):
    source = f"""
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 40

            def __getitem__(self, index):
                return torch.full((4,), abs(index - 33.0)).log() * 0  # culprit

        for x in torch.utils.data.DataLoader(Rows(), 4, num_workers={workers}):
            model(x).sum().backward()
    """
    diagnosis = script_diagnosis(run, source)
    assert diagnosis.samples == [33]
    assert_blames(diagnosis, "forward-nonfinite", index=33)


def test_a_script_keeps_the_nearest_line_of_the_users_code(run, tmp_path, monkeypatch):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "fitting.py").write_text(
        "def fit(model, data):\n"
        "    for _, x in data:\n"
        "        loss = (model(x).abs() * x).sqrt().sum()  # culprit\n"
        "        loss.backward()\n"
    )
    monkeypatch.syspath_prepend(library)
    try:
        diagnosis = script_diagnosis(run, "import fitting\nfitting.fit(model, data)\n", [8])
    finally:
        del sys.modules["fitting"]
    assert_blames(diagnosis, "backward-nonfinite")
    assert "nearest line of your own code is script.py:10" in diagnosis.summary


def test_a_script_can_resize_arrays_and_swap_tensors(run):
    source = """
        import numpy as np

        def main():
            seen, scale = np.zeros(1), torch.ones(1, requires_grad=True)
            for number, x in data:
                loss = (model(x) * scale).sum()
                seen.resize(number)
                loss.backward()
                del loss
                torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(8)))
                torch.utils.swap_tensors(scale, torch.ones(1, requires_grad=True))
            LOG.append(len(seen))

        main()
    """
    run(source)
    assert run.log == [10]


def test_a_scripts_loader_is_not_traced(run):
    source = """
        import sys

        def load():
            LOG.append(sys.gettrace())

        def step(number, x):
            loss_of(model, number, x).backward()

        code = step.__code__
        for number, x in data:
            LOG.append(sys.gettrace())
            step(number, x)
        for number, x in batches(10):
            load()
            loss_of(model, number, x).backward()
        assert not recording() and step.__code__ is code
    """
    run(source)
    assert run.log[5:10] == run.log[15:] == [None] * 5


def test_a_generator_is_not_traced_unless_its_batches_are_kept(run):
    source = """
        import sys

        def load(bad):
            for number, x in batches(12, bad):
                LOG.append(sys.gettrace() is not None)
                yield {"x": x}

        kept = []
        for bad in ([], BAD):
            for number, batch in enumerate(load(bad), 1):
                loss_of(model, number, batch["x"]).backward()
                if bad and number == 3:
                    kept.append(batch["x"])
    """
    assert_blames(script_diagnosis(run, source, [4]), "backward-nonfinite", number=4)
    assert run.log[8:] == [False] * 4 + [True, False, False, True]
