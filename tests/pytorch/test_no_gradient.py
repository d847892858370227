"""`--check no-gradient`: the parameters that starve, and the line that starves them."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_blames, diagnosis_of, line_at
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradpdb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.encoder, self.head, self.between = nn.Linear(3, 4), nn.Linear(4, 1), between

    def forward(self, x):
        return self.head(self.between(self, x) + x.sum(1, keepdim=True))


def train(model, steps=20, before=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    if before is not None:
        before(model)
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(6, 3)).square().mean().backward()
        optimizer.step()


def found_in(program):
    return diagnosis_of(program, check="no-gradient")


def is_healthy(program):
    with gradpdb.record(check="all"):
        program()
    return True


class Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return None


def without_grad(net, x):
    with torch.no_grad():
        return net.encoder(x)  # culprit


def through_a_number(net, x):
    h = net.encoder(x).mean()
    size = h.item()  # culprit
    return net.head.weight + 0.3 * size


def through_numpy(net, x):
    array = net.encoder(x).detach().cpu().numpy()  # culprit
    return torch.from_numpy(array).to(x)


def centred_alone(net, x):
    h = net.encoder(x)[:, :, None]
    return (h - h.mean(-1, keepdim=True))[:, :, 0]  # culprit


CUTS = {
    "detach": lambda net, x: net.encoder(x).detach(),  # culprit
    "data": lambda net, x: net.encoder(x).data,  # culprit
    "no_grad": without_grad,
    "item": through_a_number,
    "numpy": through_numpy,
    "tensor": lambda net, x: torch.tensor(net.encoder(x)),  # culprit
    "sample": lambda net, x: torch.distributions.Normal(net.encoder(x), 1).sample(),  # culprit
    "argmax": lambda net, x: F.one_hot(net.encoder(x).argmax(1), 4).float(),  # culprit
    "comparison": lambda net, x: (net.encoder(x) > 0).float(),  # culprit
    "checkpoint": lambda net, x: checkpoint(net.encoder, x, use_reentrant=True),  # culprit
}
ZEROS = {
    "round": lambda net, x: net.encoder(x).round(),  # culprit
    "sign": lambda net, x: net.encoder(x).sign().tanh(),  # culprit
    "clamp": lambda net, x: (net.encoder(x) + 50).clamp(-1, 1),  # culprit
    "softmax": lambda net, x: net.encoder(x)[:, :, None].softmax(-1)[:, :, 0],  # culprit
    "relu": lambda net, x: (net.encoder(x) - 50).relu(),  # culprit
    "sigmoid": lambda net, x: (net.encoder(x) + 500).sigmoid(),  # culprit
    "product": lambda net, x: net.encoder(x) * torch.zeros(4),  # culprit
    "mask": lambda net, x: net.encoder(x).masked_fill(torch.ones(4) > 0, 1.0),  # culprit
    "cancelled": centred_alone,
    "none": lambda net, x: Blocked.apply(net.encoder(x)),  # culprit
}


@pytest.mark.parametrize("name", [*CUTS, *ZEROS])
def test_the_line_that_cut_or_zeroed_it(name, both_paths):
    def program():
        model = Net((CUTS | ZEROS)[name])
        train(model)

    found = found_in(program)
    assert_blames(found, "no-gradient")
    assert found.parameters == ["model.encoder.weight", "model.encoder.bias"]
    assert "SGD's first 20 updates" in found.summary


def test_it_raises_before_the_twentieth_update_and_is_no_nan():
    model, updates = Net(ZEROS["round"]), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.register_step_post_hook(lambda *_: updates.append(1))
    with pytest.raises(gradpdb.GradientError) as caught, gradpdb.record(check="all"):
        train(model, 50, optimizer=optimizer)
    assert len(updates) == 19
    assert not isinstance(caught.value, gradpdb.NonFiniteGradientError)


def test_only_the_checks_that_are_named_run():
    with gradpdb.record():
        train(model := Net(CUTS["detach"]))
    assert model.encoder.weight.grad is None


def test_dead_units_are_blamed_for_the_layer_after_them_too():
    def program():
        frozen, head = nn.Linear(3, 4), nn.Linear(4, 1, bias=False)
        optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
        for step in range(20):
            h = (frozen(torch.randn(5, 3)) - 50).relu()  # culprit
            (head(h) - 1).square().sum().backward()
            optimizer.step()

    assert_blames(found_in(program), "no-gradient", step=19)


def new_parameter(model):
    model.encoder.weight = nn.Parameter(torch.randn(4, 3))  # culprit


def new_module(model):
    model.encoder = nn.Linear(3, 4)  # culprit


def assigned_state(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)  # culprit


@pytest.mark.parametrize("replace", [new_parameter, new_module, assigned_state])
@pytest.mark.parametrize("steps", [2, 20])
def test_the_line_that_replaced_it(replace, steps):
    found = found_in(lambda: train(Net(lambda net, x: net.encoder(x)), steps, replace))
    assert_blames(found, "no-gradient")
    assert "model.encoder.weight" in found.parameters


def test_a_wrapper_that_keeps_the_old_module_replaces_nothing():
    def wrap(model):
        model.encoder = nn.Sequential(model.encoder, nn.Tanh())

    assert is_healthy(lambda: train(Net(lambda net, x: net.encoder(x)), 21, wrap))


@pytest.mark.parametrize("to_none", [True, False])
def test_zero_grad_between_backward_and_the_update(to_none):
    def program():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(20):
            model(torch.randn(2)).backward()
            optimizer.zero_grad(to_none)  # culprit
            optimizer.step()

    assert_blames(found_in(program), "no-gradient")


def dropped(net, x):
    net.encoder(x).sum().item()  # only logged
    return net.head.weight


@pytest.mark.parametrize(
    ("between", "words"),
    [(lambda net, x: net.head.weight, "never used them"), (dropped, "is part of the loss")],
)
def test_no_line_is_blamed_for_what_the_loss_never_depended_on(between, words):
    found = found_in(lambda: train(Net(between)))
    assert (found.kind, found.culprit) == ("no-gradient", None)
    assert words in found.summary
    assert found.parameters == ["model.encoder.weight", "model.encoder.bias"]


@pytest.mark.parametrize("is_copied", [False, True])
def test_an_optimizer_of_another_model_is_told_from_the_one_that_runs(is_copied):
    def program():
        old = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(old.parameters(), lr=0.1)
        model = copy.deepcopy(old) if is_copied else nn.Linear(3, 1)  # culprit
        train(model, optimizer=optimizer)

    found = found_in(program)
    if is_copied:
        assert_blames(found, "no-gradient")
    else:
        assert found.culprit is None
    assert "no optimizer updates them: model." in found.remarks[0]


def test_updates_with_no_backward_call():
    def program():
        model = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            model(torch.ones(3))
            optimizer.step()

    assert "no backward call came before" in found_in(program).summary


def test_several_causes_are_all_told():
    def both(net, x):
        return net.encoder(x).detach() + net.gain.round()  # culprit

    def program():
        model = Net(both)
        model.gain, model.spare = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(1))
        train(model)

    found = found_in(program)
    assert "cut by detach" in found.summary
    assert found.parameters[2:] == ["model.gain", "model.spare"]
    assert ["because of" in each for each in found.remarks] == [True, False]


@pytest.mark.parametrize("steps", [1, 3, 19])
def test_a_short_run_fails_at_its_end_for_a_proven_cut_only(steps):
    assert_blames(found_in(lambda: train(Net(CUTS["detach"]), steps)), "no-gradient")
    assert is_healthy(lambda: train(Net(ZEROS["round"]), steps))
    assert is_healthy(lambda: train(Net(dropped), steps))


def test_a_cut_that_is_lifted_in_time_is_a_warm_up():
    def program(steps):
        counter = iter(range(99))
        train(
            Net(lambda net, x: net.encoder(x) if next(counter) > 4 else CUTS["detach"](net, x)),
            steps,
        )

    assert is_healthy(lambda: program(7))
    assert is_healthy(lambda: program(25))


def test_a_first_phase_under_another_optimizer_is_healthy():
    def program():
        train(model := Net(CUTS["detach"]), 3)
        model.between = lambda net, x: net.encoder(x)
        train(model, 3)

    assert is_healthy(program)


def test_frozen_layers_and_zero_initialised_gates_are_healthy(both_paths):
    def program():
        model = Net(lambda net, x: net.gate * net.encoder(x) + net.frozen(x))
        model.gate, model.frozen = nn.Parameter(torch.zeros(4)), nn.Linear(3, 4)
        model.frozen.requires_grad_(False)
        nn.init.zeros_(model.head.weight)
        train(model, 25)

    assert is_healthy(program)


def gan(is_cut):
    maker, judge = nn.Linear(2, 2), nn.Linear(2, 1)
    makers, judges = (torch.optim.Adam(each.parameters()) for each in (maker, judge))
    for step in range(22):
        fake = maker(torch.randn(8, 2))
        judges.zero_grad()
        (F.softplus(judge(fake.detach())) + F.softplus(-judge(torch.ones(2)))).mean().backward()
        judges.step()
        makers.zero_grad()
        if is_cut:
            fake = fake.data  # culprit
        F.softplus(-judge(fake)).mean().backward()
        makers.step()


def test_a_gan_is_healthy_and_its_deliberate_detach_is_never_blamed(both_paths):
    assert is_healthy(lambda: gan(False))
    assert_blames(found_in(lambda: gan(True)), "no-gradient")


DIFFERENCES = {
    "two calls": lambda score, good, bad: score(bad).mean() - score(good).mean(),
    "one call": lambda score, good, bad: (
        score(torch.cat([good, bad])).view(2, -1).diff(dim=0).sum()
    ),
    "a ranking": lambda score, good, bad: -F.logsigmoid(score(good) - score(bad)).mean(),
    "sequences": lambda score, good, bad: (score(bad[None]) - score(good[None])).mean(),
}


@pytest.mark.parametrize("name", DIFFERENCES)
@pytest.mark.parametrize("critic_first", [True, False])
def test_the_last_bias_of_a_critic_is_healthy(name, critic_first, both_paths):
    maker, critic = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    losses = {
        critic: lambda fake: DIFFERENCES[name](critic, torch.randn(8, 3) + 1, fake.detach()),
        maker: lambda fake: -critic(fake).mean(),
    }
    order = [critic, maker] if critic_first else [maker, critic]
    optimizers = {each: torch.optim.SGD(each.parameters(), lr=0.01) for each in order}

    def program():
        for _ in range(22):
            for model, optimizer in optimizers.items():
                optimizer.zero_grad()
                losses[model](maker(torch.randn(8, 3))).backward()
                optimizer.step()

    bias = critic[2].bias.clone()
    assert is_healthy(program)
    assert torch.equal(critic[2].bias, bias)


@pytest.mark.parametrize("makes_graph", [True, False])
def test_the_last_bias_of_an_energy_is_healthy_and_a_cut_force_is_not(makes_graph):
    energy = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(energy.parameters(), lr=0.01)

    def program():
        for _ in range(20):
            x = torch.randn(8, 3, requires_grad=True)
            (force,) = torch.autograd.grad(energy(x).sum(), x, create_graph=makes_graph)  # culprit
            (force - x).square().mean().backward()
            optimizer.step()

    if makes_graph:
        assert is_healthy(program)
        assert energy[2].bias.grad is None
    else:
        assert_blames(found_in(program), "no-gradient")


def test_a_score_less_itself_starves_the_weight():
    layer = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)

    def program():
        for _ in range(20):
            x = torch.randn(8, 3)
            (layer(x) - layer(x)).sum().backward()  # culprit
            optimizer.step()

    found = found_in(program)
    assert_blames(found, "no-gradient")
    assert list(found.parameters) == ["layer.weight"]


def test_an_optimizer_that_takes_a_closure():
    def program(between):
        model = Net(between)
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)

        def closure():
            optimizer.zero_grad()
            (loss := model(torch.randn(9, 3)).square().mean()).backward()
            return loss

        for _ in range(20):
            optimizer.step(closure)

    assert_blames(found_in(lambda: program(ZEROS["round"])), "no-gradient")
    with gradpdb.record(check="no-gradient"):
        program(lambda net, x: net.encoder(x))


@pytest.mark.cpu_only("sparse tensors")
def test_a_tiny_or_sparse_gradient_is_one():
    def program():
        table, weight = nn.Embedding(9, 2, sparse=True), nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([*table.parameters(), weight], lr=0.1)
        for _ in range(21):
            optimizer.zero_grad()
            (table(torch.tensor([1])).sum() + (weight * 1e-30).sum()).backward()
            optimizer.step()

    assert is_healthy(program)


def test_keep_going_reports_and_trains_on(capsys):
    with gradpdb.record(check="no-gradient", keep_going=True):
        train(Net(CUTS["detach"]), 45)
    assert capsys.readouterr().err.count("had no gradient at any") == 2  # the summary and the trail


@pytest.mark.cpu_only("on a device, the check of the last update waits with the weights")
def test_nothing_is_left_behind():
    from torch.nn.modules import module
    from torch.optim import optimizer

    def hooks():
        tables = (optimizer._global_optimizer_pre_hooks, module._global_module_registration_hooks)
        return [*map(len, tables), torch.optim.Optimizer.zero_grad, torch.nn.Module.zero_grad]

    before, model = hooks(), Net(lambda net, x: net.encoder(x))
    with gradpdb.record(check="all"):
        train(model, 3)
        assert hooks() != before
        gone = weakref.ref(model.encoder.weight)
        del model
        gc.collect()
        assert gone() is None
    assert hooks() == before


HINTS = {
    "detached": (CUTS["detach"], "leave that tensor attached"),
    "step-function": (ZEROS["round"], "x + (torch.round(x) - x).detach()"),
    "flat-softmax": (ZEROS["softmax"], "check its dim"),
    "saturated-clamp": (ZEROS["clamp"], "beyond the bounds"),
    "dead-units": (ZEROS["relu"], "no unit is active"),
    "sampled": (CUTS["sample"], "rsample()"),
}


@pytest.mark.parametrize("name", HINTS)
def test_the_hint_fits(name):
    between, words = HINTS[name]
    found = found_in(lambda: train(Net(between)))
    assert words in found.hint
    assert "culprit" in line_at(found.trail[0])
