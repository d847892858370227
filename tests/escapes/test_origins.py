"""Past "data that came in bad": loaders and their workers, numpy code, and saved files."""

import collections
import io
import random

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from support import assert_blames, diagnosis_of, line_at
from torch import nn
from torch.utils.data import DataLoader, Dataset

import gradpdb

pytestmark = [pytest.mark.filterwarnings("always::RuntimeWarning")]
FORWARD = "forward-nonfinite"


def fit(x):
    nn.Linear(x.shape[-1], 1)(x.float()).sum().backward()


class InTorch(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        row = torch.arange(3.0) * (index != 17)
        return {"label": index, "x": row / row.max()}  # culprit


class InNumpy(InTorch):
    def __getitem__(self, index):
        row = np.arange(3.0) * (index != 17)
        scaled = row / row.max()  # culprit
        return {"x": scaled}


class FromAFile(InTorch):
    def __getitem__(self, index):
        row = np.loadtxt(io.StringIO("1 nan 3" if index == 17 else "1 2 3"))
        return {"x": torch.from_numpy(row)}  # culprit


class Augmented(InTorch):
    def __getitem__(self, index):
        return {"x": torch.cat([super().__getitem__(index)["x"], torch.rand(1)])}


def train_on(dataset, **settings):
    for _ in range(2):
        for batch in DataLoader(dataset, 4, **settings):
            fit(batch["x"])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [InTorch, InNumpy, FromAFile])
def test_the_line_in_the_dataset_and_the_sample(dataset, workers):
    found = diagnosis_of(lambda: train_on(dataset(), shuffle=True, num_workers=workers))
    assert_blames(found, FORWARD, index=17)
    assert found.samples == [17] and "in sample 17" in found.summary


def test_a_sample_that_differs_when_fetched_again_names_no_line_of_the_dataset():
    found = diagnosis_of(lambda: train_on(Augmented(), num_workers=1))
    assert found.samples == [17] and "for batch in" in line_at(found.culprit)
    assert "num_workers=0" in found.remarks[0]


def test_persistent_workers_after_an_epoch_that_was_cut_short():
    def program():
        loader = DataLoader(InTorch(), 4, num_workers=2, persistent_workers=True)
        next(iter(loader))
        for batch in loader:
            fit(batch["x"])

    assert diagnosis_of(program).samples == [17]


def test_fetching_again_leaves_the_program_as_it_was():
    class Counting(InTorch):
        calls = 0

        def __getitem__(self, index):
            self.calls += 1
            random.random(), torch.rand(1)
            return super().__getitem__(index)

    def states():
        dataset = Counting()
        torch.manual_seed(0), random.seed(0)
        train_on(dataset, num_workers=1)
        return dataset.calls, torch.rand(1).item(), random.random()

    plain = states()
    with gradpdb.record(keep_going=True):
        assert states() == plain


def test_a_batch_that_no_loader_made_has_no_samples():
    assert diagnosis_of(lambda: fit(torch.tensor([-1.0]).log())).samples is None


def test_a_reward_in_a_ring_buffer():
    class Buffer:
        def __init__(self):
            self.rewards, self.size = np.zeros((32, 1), "float32"), 0

        def add(self, reward):
            self.rewards[self.size] = reward
            self.size += 1

    def reward_at(t):
        distance = np.float64(t - 5) ** 2
        return np.log(distance)  # culprit

    def program():
        buffer = Buffer()
        for t in range(12):
            reward = reward_at(t)
            fit(torch.tensor([1.0]))
            buffer.add(reward)
        fit(torch.as_tensor(buffer.rewards[np.array([7, 5, 1])]))

    assert_blames(diagnosis_of(program), FORWARD, t=5)


def test_an_observation_in_a_deque():
    def observe(t):
        velocity = np.array([t - 3.0, 0.0])
        return velocity / np.linalg.norm(velocity)  # culprit

    def program():
        memory = collections.deque(maxlen=99)
        for t in range(20):
            state = observe(t)
            torch.from_numpy(np.zeros(1))
            memory.append((state, t))
        states = np.stack([each[0] for each in list(memory)[2:6]])
        fit(torch.from_numpy(states))

    assert_blames(diagnosis_of(program), FORWARD, t=3)


@pytest.mark.parametrize("masked", [True, False])
def test_a_warning_about_another_value_is_not_blamed(masked):
    def program():
        shares = np.array([0.0, 1.0]) / np.array([0.0, 2.0])
        shares = np.nan_to_num(shares) if masked else shares
        rows = np.loadtxt(io.StringIO("1 nan 3"))
        fit(torch.from_numpy(rows))  # culprit

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert "data that came in bad" in found.summary


def by_torch(tensor, folder):
    torch.save({"w": tensor}, folder / "state.pt")
    return torch.load(folder / "state.pt")["w"]


def by_safetensors(tensor, folder):
    safetensors.torch.save_file({"w": tensor}, folder / "state.safetensors")
    return safetensors.torch.load_file(folder / "state.safetensors")["w"]


def by_numpy(tensor, folder):
    np.save(folder / "state.npy", tensor.numpy())
    return torch.from_numpy(np.load(folder / "state.npy"))


def by_list(tensor, folder):
    return torch.tensor(tensor.tolist())


@pytest.mark.parametrize("round_trip", [by_torch, by_safetensors, by_numpy, by_list])
def test_a_value_that_the_process_saved_and_loaded(round_trip, tmp_path):
    def program():
        packed = torch.tensor([3.0, 1e5]).half()  # culprit
        fit(round_trip(packed, tmp_path))

    assert_blames(diagnosis_of(program), FORWARD)


@pytest.mark.parametrize(
    "combine",
    [
        lambda number: torch.ones(()) * number,
        lambda number: torch.zeros(()) + number / 4,
        lambda number: torch.full((), -number),
    ],
)
def test_a_number_from_item_that_comes_back_as_a_scalar(combine):
    def program():
        error = (nn.Linear(2, 1)(torch.rand(2)) - 3).square()
        number = error.item()  # culprit
        combine(number).backward()

    assert_blames(diagnosis_of(program), "disconnected")


def test_an_index_says_which_row_of_the_batch_attention_has_folded():
    def program():
        x, padding = torch.rand(3, 5, 8), torch.zeros(3, 5, dtype=torch.bool)
        padding[2] = True
        attention = nn.MultiheadAttention(8, 4, batch_first=True)
        attention(x, x, x, key_padding_mask=padding)[0].sum().backward()

    assert "(shape [12, 5, 5]: row 2 of the batch, head 0)" in str(diagnosis_of(program))


def test_numpy_data_that_enters_jax():
    def program():
        counts = np.array([0.0, 3.0, 7.0])
        weights = counts / counts  # culprit
        jax.grad(lambda w: (w * jax.numpy.asarray(weights)).sum())(1.0)

    assert_blames(diagnosis_of(program), FORWARD)
