"""An op on a few rows of a large table reads no more than those, and is still blamed rightly."""

import math
from collections import Counter

import pytest
import torch
from support import assert_blames, diagnosis_of

import gradpdb

pytestmark = pytest.mark.usefixtures("both_paths")
FORWARD = "forward-nonfinite"
ROWS = torch.tensor([3, 700])
WRITES = {
    "index": lambda table, rows: table.__setitem__(ROWS, rows),
    "index_copy": lambda table, rows: table.index_copy_(0, ROWS, rows),
    "index_add": lambda table, rows: table.index_add_(0, ROWS, rows),
    "scatter": lambda table, rows: table.scatter_(0, ROWS[:, None].expand(2, 64), rows),
    "sparse": lambda table, rows: table.add_(
        torch.sparse_coo_tensor(ROWS[None], rows, table.shape, check_invariants=True)
    ),
}
READS = {
    "index": lambda table: table[ROWS],
    "index_select": lambda table: table.index_select(0, ROWS),
    "embedding": lambda table: torch.nn.functional.embedding(ROWS, table),
}


def train_on(batch):
    (batch * torch.ones(64, requires_grad=True)).sum().backward()


def reads_of_a_whole_table(step):
    """Those that recording adds to a step."""

    def count():
        step()
        with torch.profiler.profile(record_shapes=True) as profile:
            step()
        reading = ("aten::sum", "aten::aminmax", "aten::clone", "aten::isfinite", "aten::linalg")
        events = (each for each in profile.events() if each.name.startswith(reading))
        return Counter(each.name for each in events if [1000, 64] in each.input_shapes)

    return list(gradpdb.record()(count)() - count())


@pytest.mark.parametrize("fill", [0.0, math.nan])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_reads_only_its_rows(name, fill):
    table = torch.full((1000, 64), fill).index_fill_(0, ROWS, 0.0)

    def step():
        WRITES[name](table, torch.ones(2, 64))
        train_on(table[ROWS])

    assert reads_of_a_whole_table(step) == []


@pytest.mark.parametrize("name", READS)
def test_a_batch_with_missing_values_reads_only_its_rows(name):
    table = torch.ones(1000, 64)
    table[:, ::3] = math.nan
    assert reads_of_a_whole_table(lambda: train_on(READS[name](table).nan_to_num())) == []


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam])
def test_a_sparse_update_reads_only_its_rows(optimizer):
    embedding = torch.nn.Embedding(1000, 64, sparse=True)
    update = optimizer(embedding.parameters(), lr=0.1)

    def step():
        update.zero_grad()
        embedding(ROWS).sum().backward()
        update.step()

    assert reads_of_a_whole_table(step) == []


@pytest.mark.parametrize("name", WRITES)
def test_a_bad_row_is_followed_through_the_table(name):
    def program():
        table = torch.zeros(1000, 64)
        rows = torch.full((2, 64), -1.0).sqrt()  # culprit
        WRITES[name](table, rows)
        train_on(table[ROWS])

    assert_blames(diagnosis_of(program), FORWARD)


@pytest.mark.parametrize("name", READS)
def test_each_row_keeps_its_own_history(name):
    def program():
        table = torch.zeros(1000, 64)
        table[5] = torch.full((64,), -1.0).log()
        table[700] = torch.full((64,), -1.0).sqrt()  # culprit
        train_on(READS[name](table))

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_sum_that_overflows_in_a_few_rows():
    def program():
        table = torch.full((1000, 64), 3e38)
        table.index_add_(0, ROWS, torch.full((2, 64), 3e38))  # culprit
        train_on(table[ROWS])

    assert_blames(diagnosis_of(program), FORWARD)
