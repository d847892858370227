"""NaN and inf: the line where the value that arrived was born."""

import copy
import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_blames, diagnosis_of, failure_of, line_at, on_device
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradpdb

pytestmark = pytest.mark.usefixtures("both_paths")
FORWARD, BACKWARD = "forward-nonfinite", "backward-nonfinite"


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


def test_the_right_iteration_and_the_story():
    def program():
        w = leaf(3.0, 5.0, 2.0)
        total = 0
        for t in range(6):
            gap = w - torch.tensor([0.5, 5.0 if t == 4 else 1.0, 0.5])
            total = total + (gap * gap).sqrt().sum()  # culprit
        total.backward()

    found = diagnosis_of(program)
    assert_blames(found, BACKWARD, t=4)
    assert "got 0.0 at [1]; its gradient there is inf" in found.trail[0].what
    assert "multiplied that inf by 0.0" in found.trail[1].what
    assert found.trail[2].what == "the NaN reached w.grad"
    assert [level.node for level in found.levels] == ["SqrtBackward0"]
    assert "--keep-going" in found.remarks[-1]


def test_the_division_and_not_the_log_that_met_its_nan():
    def program():
        w = leaf(0.0, 1.0)
        ratio = w / w  # culprit
        shifted = ratio.view(2, 1).t() + 1
        shifted.log().sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


@pytest.mark.parametrize("decoy_first", [True, False])
@pytest.mark.parametrize(
    "select", [lambda x: x[2:], lambda x: x[torch.tensor([2, 3])], lambda x: x.flip(0)[:2] * 2]
)
def test_a_nan_in_the_same_tensor_that_is_sliced_away_is_innocent(decoy_first, select):
    def program():
        w = leaf(1.0, 2.0)
        if decoy_first:
            decoy = (-w.detach()).log()
        real = (w - 3).sqrt()  # culprit
        if not decoy_first:
            decoy = (-w.detach()).log()
        select(torch.cat([decoy, real]).tanh()).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_rows_are_told_apart_through_a_matrix_product():
    def program():
        w = torch.ones(3, 2, requires_grad=True)
        x = torch.ones(4, 3)
        x[0] = x[0].neg().log()
        x[2] = x[2].neg().sqrt()  # culprit
        (x @ w).softmax(-1)[1:].sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_birth_beside_a_decoy_in_one_op():
    def program():
        w = leaf(-1.0, 0.5)
        decoy = w.log()
        real = decoy.sqrt()  # culprit
        real[1].backward()

    assert_blames(diagnosis_of(program), FORWARD)


@pytest.mark.parametrize("order", [1, -1])
def test_a_gradient_that_is_masked_on_its_way_is_innocent(order):
    def program():
        w = leaf(0.0, 0.0, 1.0)
        h = w.masked_fill(torch.tensor([True, False, False]), 0.0)
        terms = [
            lambda: h[0].sqrt(),
            lambda: h[1].pow(0.3),  # culprit
        ]
        sum(term() for term in terms[::order]).backward()

    assert_blames(diagnosis_of(program), BACKWARD)


def test_a_node_that_passes_one_nan_and_makes_another():
    def program():
        w = leaf(4.0, 0.0)
        h = torch.where(torch.tensor([True, False]), 4.0, w)
        root = h.sqrt()  # culprit
        (root[0] - 2).sqrt().add(root[1]).backward()

    assert_blames(diagnosis_of(program), BACKWARD)


def test_the_unselected_branch_blames_the_op_that_made_the_bad_operand():
    def program():
        w = leaf(-1.0, 2.0)
        logs = w.log()  # culprit
        squares = logs * logs
        torch.where(w > 0, squares, 0.0).sum().backward()

    assert_blames(diagnosis_of(program), BACKWARD)


def test_overflow_under_a_mask_is_not_the_masks_fault():
    def program():
        w = leaf(1.0, 200.0, 3.0)
        scores = w.masked_fill(torch.tensor([True, False, False]), -math.inf)
        weights = scores.exp()  # culprit
        (weights / weights.sum()).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


@pytest.mark.parametrize(
    "mask",
    [
        lambda: torch.full((2, 2), -math.inf).triu(),
        lambda: torch.ones(2, 2).triu().masked_fill(torch.ones(2, 2).triu() > 0, -math.inf),
        lambda: torch.tensor([[-math.inf, -math.inf], [0.0, -math.inf]]),
        lambda: on_device(torch.from_numpy(np.triu(np.full((2, 2), -np.inf, np.float32)))),
        lambda: (torch.ones(2, 2) * -math.inf).triu(),
        lambda: torch.where(torch.ones(2, 2).triu() > 0, -math.inf, 0.0),
    ],
)
def test_a_mask_is_innocent_however_it_is_made(mask):
    def program():
        scores = torch.ones(2, 2, requires_grad=True) + mask()
        weights = (scores / 2).softmax(-1)  # culprit
        weights.sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_masked_class_as_the_target():
    def program():
        logits = torch.ones(2, 3, requires_grad=True).masked_fill(torch.eye(2, 3) > 0, -math.inf)
        loss = F.cross_entropy(logits, torch.tensor([1, 1]))  # culprit
        (loss * 2).backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_nan_padding_that_is_not_masked_blames_its_first_use():
    def program():
        targets = F.pad(torch.ones(2), (0, 1), value=math.nan)
        errors = leaf(1.0, 2.0, 3.0) - targets  # culprit
        errors.square().mean().backward()

    assert_blames(diagnosis_of(program), FORWARD)


@pytest.mark.parametrize("size", [4, 5000])
def test_a_write_in_place_under_no_grad_many_steps_earlier(size):
    def program():
        w, scale = leaf(1.0), torch.ones(size)
        for step in range(20):
            (w * (scale.mean() if step == 19 else 1)).sum().backward()
            with torch.no_grad():
                counts = torch.full((size - 2,), float(abs(step - 2)))
                scale[1:-1].mul_(counts).div_(counts)  # culprit

    failure = failure_of(program)
    assert_blames(failure.diagnosis, FORWARD, step=2)
    if size == 4:  # evidence does not age
        *_, frame = (each for each in failure.culprit.stack if each.owner == "user")
        assert frame.locals["counts"].tolist() == [0, 0]


def test_a_buffer_that_was_repaired_is_not_blamed_later():
    def program():
        w, buffer = leaf(1.0, 1.0), torch.zeros(2)
        buffer.log_()
        buffer.fill_(-1.0)
        buffer[1:].sqrt_()  # culprit
        (w * buffer).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_batch_norm_statistics_carry_a_nan_to_a_later_step():
    def program():
        norm = nn.BatchNorm1d(2)
        for step in range(3):
            with torch.no_grad():
                norm(torch.randn(4, 2) * (step - 1) / (step - 1))  # culprit
        norm.eval()(torch.randn(4, 2)).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD, step=1)


@pytest.mark.parametrize("settings", [{}, {"foreach": True}])
def test_the_optimizers_step(settings):
    def program():
        model = nn.Linear(2, 1).half()
        optimizer = torch.optim.Adam(model.parameters(), **settings)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.tensor([[1.0, 0.0]]).half()).sum().backward()
            optimizer.step()  # culprit

    assert_blames(diagnosis_of(program), FORWARD, step=0)


def test_a_gradient_that_was_let_through_is_followed_through_the_optimizer():
    def program():
        w = leaf(0.0)
        optimizer = torch.optim.SGD([w], lr=0.1)
        with gradpdb.ignore():
            w.sqrt().sum().backward()  # culprit
        optimizer.step()
        (w * 2).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_nan_that_travels_as_a_python_number():
    def program():
        w = leaf(1.0, 2.0)
        spread = (torch.zeros(()) / 0).item()  # culprit
        (w / spread).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_nan_that_an_op_writes_as_a_constant_is_that_ops():
    def program():
        swap = torch.tensor([[0.0, 1.0], [1.0, 0.0]], requires_grad=True)
        volume = torch.logdet(swap)  # culprit
        (1 - volume).backward()

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert found.culprit.op == "logdet"


def test_a_deep_copy_keeps_its_history():
    def program():
        prices = torch.tensor([1.0, 9e4]).half()  # culprit
        copied = copy.deepcopy({"prices": prices})
        (leaf(1.0) * copied["prices"]).sum().backward()

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert found.culprit.op == "half"


def test_uninitialised_memory():
    def program():
        torch.use_deterministic_algorithms(True)  # fills `empty` with NaN
        try:
            table = torch.empty(3)  # culprit
        finally:
            torch.use_deterministic_algorithms(False)
        table[:2] = 1.0
        (leaf(1.0) * table).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def bad_rows():
    rows = np.ones((6, 2), np.float32)
    rows[4, 1] = np.nan
    return rows


def test_data_from_numpy():
    def program():
        model, rows = nn.Linear(2, 1), bad_rows()
        for start in range(0, 6, 2):
            batch = torch.from_numpy(rows[start : start + 2])  # culprit
            model(on_device(batch) * 2).sum().backward()

    found = diagnosis_of(program)
    assert_blames(found, FORWARD, start=4)
    assert "data that came in bad" in found.summary


def test_data_from_torch_load():
    file = io.BytesIO()
    torch.save({"weight": torch.from_numpy(bad_rows()), "bias": torch.zeros(6)}, file)

    def program():
        model = nn.Linear(2, 6)
        state = torch.load(io.BytesIO(file.getvalue()))  # culprit
        model.load_state_dict(state)
        model(torch.ones(1, 2)).sum().backward()

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert "data that came in bad" in found.summary


@pytest.mark.parametrize("workers", [0, 1])
def test_data_from_a_loader(workers):
    dataset = TensorDataset(torch.from_numpy(bad_rows()))

    def program():
        model = nn.Linear(2, 1)
        for (batch,) in DataLoader(dataset, batch_size=2, num_workers=workers):  # culprit
            model(on_device(batch)).sum().backward()

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert "data that came in bad" in found.summary


@pytest.mark.cpu_only("numpy shares the memory")
def test_data_spoiled_behind_torchs_back_is_reported_where_it_is_first_used():
    def program():
        rows = np.ones(5000, np.float32)
        batch = torch.from_numpy(rows)
        rows[7] = np.inf
        batch.div_(255)  # culprit
        (leaf(1.0) * batch).sum().backward()

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert "data that came in bad" in found.summary


@pytest.mark.parametrize("through_leaf", [True, False])
def test_the_share_that_makes_a_sum_of_finite_gradients_overflow(through_leaf):
    def program():
        w = torch.zeros(2, requires_grad=True)
        h = w if through_leaf else w.view(2) + 0
        total = 0
        # Backward meets them last to first: 1e38 + 2e38 is finite, and the next share is too much.
        for use, gain in enumerate([1.0, 1e38, 2e38, 1e38]):
            total = total + (h * gain).sum()  # culprit
        total.backward()

    found = diagnosis_of(program)
    assert_blames(found, BACKWARD, use=1)
    assert "two finite gradients" in found.summary


@pytest.mark.parametrize("fault", ["growth", "hook", "huge operand", "masked NaN"])
def test_a_fault_in_a_node_that_healthy_steps_left_unhooked(fault):
    def program():
        w = torch.eye(2, requires_grad=True)
        for step in range(5):
            now, h = step == 4 and fault, torch.zeros(2, 2)
            for t in range(100):
                h = (h @ w).tanh() * (3 if now == "growth" else 1)  # growth
            x = torch.full((2, 2), 3e38 if now == "huge operand" else 1.0)
            x = x / torch.tensor([[1.0], [0.0 if now == "masked NaN" else 1.0]])  # masked NaN
            out = (x @ (w * 1e-30)).view(4)  # hook, huge operand
            if now == "hook":
                out.register_hook(lambda grad: grad / 0)
            (h.sum() + 2 * out[:2].sum()).backward()

    found = diagnosis_of(program)
    assert (found.kind, found.culprit.locals["step"]) == (BACKWARD, "4")
    assert fault in line_at(found.culprit).partition("#")[2]


def test_a_sum_with_the_gradient_of_an_earlier_pass():
    def program():
        w = torch.zeros(2, requires_grad=True)
        for micro in range(4):
            (w * 1.5e38).sum().backward()  # culprit

    assert_blames(diagnosis_of(program), BACKWARD, micro=2)


class Careless(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, divisor):
        ctx.divisor = divisor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.divisor, None


def test_a_custom_backward_that_makes_an_inf():
    def program():
        h = leaf(1.0)
        for divisor in (2, 0, 1):
            h = Careless.apply(h, divisor)  # culprit
        h.sum().backward()

    assert_blames(diagnosis_of(program), BACKWARD, divisor=0)


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.zeros_like(x)
        result.numpy()[:] = np.nan
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.cpu_only("numpy shares the memory")
def test_a_kernel_that_cannot_be_seen_into(both_paths):
    def program():
        h = ThroughNumpy.apply(leaf(1.0, 2.0))  # culprit
        (h * 2).sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_hook_that_spoils_a_gradient():
    def program():
        h = leaf(1.0) * 2  # culprit
        h.register_hook(lambda grad: grad / 0)
        (h + 1).sum().backward()

    found = diagnosis_of(program)
    assert_blames(found, BACKWARD)
    assert "hook" in found.trail[0].what


def test_a_leafs_hook_gets_no_innocent_line_blamed():
    def program():
        w = leaf(1.0)
        w.register_hook(lambda grad: grad / 0)
        (w * 2).sum().backward()

    found = diagnosis_of(program)
    assert found.culprit is None
    assert "hooks" in found.summary


def test_a_bad_gradient_handed_to_backward():
    def program():
        h = leaf(1.0, 2.0) * 2
        seed = torch.tensor([1.0, -1.0]).sqrt()  # culprit
        h.backward(seed)

    assert_blames(diagnosis_of(program), BACKWARD)


def test_a_graph_made_before_recording_gets_an_honest_answer():
    loss = leaf(0.0).sqrt().sum()
    found = diagnosis_of(loss.backward)
    assert (found.kind, found.culprit) == (BACKWARD, None)
    assert "traceback_" not in loss.grad_fn.metadata


def test_four_nested_derivatives():
    def program():
        x, y = leaf(1.0), leaf(1e-8)
        z = (x + y) / (x * y)  # culprit
        for order in range(4):
            (z,) = torch.autograd.grad(z, y, create_graph=True)

    found = diagnosis_of(program)
    assert_blames(found, BACKWARD)
    assert "order" not in found.culprit.locals
    assert len(found.levels) >= 2
    assert all("create_graph" in line_at(level) for level in found.levels[:-1])
    assert found.levels[-1].line == found.culprit.line


@pytest.mark.parametrize(
    ("check", "inf_fails", "nan_fails"),
    [("nonfinite", True, True), ("nan", False, True), ("inf", True, False), ("none", False, False)],
)
def test_check_chooses_what_counts(check, inf_fails, nan_fails):
    def fails(factor):
        try:
            with gradpdb.record(check=check):
                (leaf(0.0).sqrt() * factor).sum().backward()
        except gradpdb.NonFiniteGradientError:
            return True
        return False

    assert (fails(1.0), fails(0.0)) == (inf_fails, nan_fails)


def test_in_another_library_the_summary_names_the_users_line(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "their_layers.py").write_text("def root(x):\n    return x.sqrt()  # culprit\n")
    monkeypatch.syspath_prepend(folder)
    import their_layers

    found = diagnosis_of(lambda: their_layers.root(leaf(0.0)).sum().backward())
    assert_blames(found, BACKWARD)
    assert "your own code is tests/pytorch/test_nonfinite.py" in found.summary


def test_a_comment_about_nan_does_not_make_bad_data_deliberate():
    def program():
        rows = np.array([1.0, np.nan], "float32")
        x = torch.from_numpy(rows)  # culprit: is there a nan or an inf in "nan"?
        (leaf(1.0, 1.0) * on_device(x)).sum().backward()

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert "data that came in bad" in found.summary


def test_an_ops_own_nan_is_not_deliberate_because_its_line_makes_a_tensor():
    def program():
        matrix = torch.tensor([[0.0, 3.0], [3.0, 0.0]], requires_grad=True)
        torch.logdet(matrix + torch.tensor(1.0)).backward()  # culprit

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert "on purpose" not in str(found) and found.culprit.op == "logdet"


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fnuz])
def test_a_cast_to_float8_overflows(dtype):
    def program():
        scaled = leaf(1.0, 1e6) * 2
        narrow = scaled.to(dtype)  # culprit
        narrow.float().sum().backward()

    assert_blames(diagnosis_of(program), FORWARD)


def test_a_healthy_round_trip_through_float8_is_no_alarm_and_no_cut():
    w = leaf(1.0, 2.0)
    with gradpdb.record():
        w.to(torch.float8_e4m3fn).float().sum().backward()
    assert w.grad.tolist() == [1, 1]


def test_a_loss_that_falls_ever_faster_is_not_called_growing():
    def program():
        w = leaf(1.0)
        for step in range(6):
            (-(30.0**step) * w.sum() + (w * (5 - step)).sqrt().sum()).backward()  # culprit

    found = diagnosis_of(program)
    assert_blames(found, BACKWARD, step=5)
    assert "learning rate" not in found.hint


def test_a_write_beside_a_nan_is_not_said_to_have_stored_it():
    def program():
        w = leaf(4.0, 0.0, -1.0)
        scale = w.detach().rsqrt()  # culprit
        scale.masked_fill_(scale.isinf(), 0)
        (scale * w).sum().backward()

    found = diagnosis_of(program)
    assert_blames(found, FORWARD)
    assert "masked_fill" not in str(found)
