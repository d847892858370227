"""Planted faults under checkpointing, mixed precision, function transforms and TorchScript."""

import gc
import weakref

import pytest
import torch
from support import assert_blames, diagnosis_of
from torch import func, nn
from torch.utils.checkpoint import checkpoint

import gradpdb

pytestmark = pytest.mark.usefixtures("both_paths")
FORWARD, BACKWARD = "forward-nonfinite", "backward-nonfinite"


def root_of_zero(h, layer):
    return (h * h * abs(layer - 2)).sqrt() + 1  # culprit


def log_of_negative(h, layer):
    return (h * h * (abs(layer - 2) - 0.5)).log() + 3  # culprit


def masked_log(h, layer):
    logs = (h * h * (abs(layer - 2) - 0.5)).log()  # culprit
    squares = logs * logs
    return torch.where(squares.isnan(), 1.0, squares) + 1


def raising(h, layer):
    h = h + 1  # culprit
    if h.requires_grad and layer == 2:
        h.register_hook(lambda grad: 1 / 0)
    return h * 2


FAULTS = [
    (root_of_zero, BACKWARD),
    (log_of_negative, FORWARD),
    (masked_log, BACKWARD),
    (raising, "backward-error"),
]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(("block", "kind"), FAULTS)
@pytest.mark.parametrize(
    "reentrant", [(True,), (False,), (True, True), (False, False), (True, False)]
)
def test_checkpointing(block, kind, reentrant):
    def nest(h, layer, levels):
        if not levels:
            return block(h * scale, layer)
        return checkpoint(nest, h, layer, levels[1:], use_reentrant=levels[0])

    def program():
        h = torch.ones(3, requires_grad=True) * 2
        for layer in range(4):
            h = nest(h, layer, reentrant)
        h.sum().backward()

    scale = torch.ones(3, requires_grad=True)
    assert_blames(diagnosis_of(program), kind, layer=2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_fault_that_reaches_only_the_weights_inside_a_checkpoint(reentrant):
    def block(h, layer):
        return h + (weight * abs(layer - 1)).sqrt()  # culprit

    def program():
        h = torch.ones(2, requires_grad=True)
        for layer in range(3):
            h = checkpoint(block, h, layer, use_reentrant=reentrant)
        h.sum().backward()

    weight = torch.ones(2, requires_grad=True)
    assert_blames(diagnosis_of(program), BACKWARD, layer=1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_still_frees_its_activations(reentrant):
    def block(h):
        wide = h.repeat(64).tanh()
        activations.append(weakref.ref(wide.untyped_storage()))
        return (wide * wide).view(64, -1).mean(0)

    activations = []
    with gradpdb.record(budget="1MB"):
        h = torch.ones(1024, requires_grad=True)
        for _ in range(16):
            h = checkpoint(block, h, use_reentrant=reentrant)
        gc.collect()
        assert sum(each() is not None for each in activations) <= 4  # of 256 kB each
        h.sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("block", "kind"), FAULTS[:2])
def test_autocast(dtype, block, kind):
    def program():
        linear, h = nn.Linear(3, 3), torch.ones(2, 3)
        with torch.autocast("cpu", dtype=dtype):
            for layer in range(4):
                h = block(linear(h).abs() + 1, layer)
        h.float().sum().backward()

    assert_blames(diagnosis_of(program), kind, layer=2)


def test_a_gradient_that_overflows_when_it_is_cast_to_half():
    def program():
        half = torch.ones(2, requires_grad=True).half()
        mixed = half + torch.zeros(2)  # culprit
        (mixed * 1e5).sum().backward()

    for _ in range(2):
        assert_blames(diagnosis_of(program), BACKWARD)


@pytest.mark.parametrize(
    ("block", "kind", "last_step"), [(root_of_zero, BACKWARD, 3), (log_of_negative, FORWARD, 0)]
)
def test_grad_scaler_excuses_only_what_it_will_skip(block, kind, last_step):
    def program():
        linear = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(linear.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        for step in range(10):
            steps.append(step)
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = block(linear(torch.ones(2, 3)), 2).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    steps = []
    found = diagnosis_of(program)
    assert_blames(found, kind)
    assert steps[-1] == last_step  # scales of 8, 4 and 2 get their chance
    assert ("GradScaler" in found.remarks[0]) == (last_step == 3)


def stack(block):
    def f(h):
        for layer in range(4):
            h = block(h, layer)
        return h.sum()

    return f


TRANSFORMS = {
    "grad": lambda f, x: func.grad(f)(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](torch.tensor(1.0)),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "hessian": lambda f, x: func.hessian(f)(x),
    "vmap_of_grad": lambda f, x: func.vmap(func.grad(f))(x),
    "grad_of_vmap": lambda f, x: func.grad(lambda x: func.vmap(f)(x).sum())(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x,)),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "functional_jacobian": torch.autograd.functional.jacobian,
    "vectorized_jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "functional_hessian": torch.autograd.functional.hessian,
    "gradcheck": lambda f, x: torch.autograd.gradcheck(f, x.double().requires_grad_()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(("block", "kind"), FAULTS[:2])
def test_function_transforms(name, block, kind):
    found = diagnosis_of(lambda: TRANSFORMS[name](stack(block), torch.full((2, 3), 2.0)))
    assert_blames(found, kind, layer=2)
    assert found.culprit.locals["h"].startswith("float")


def test_dual_tensors():
    from torch.autograd import forward_ad

    def program():
        w = torch.full((3,), 2.0, requires_grad=True)
        with forward_ad.dual_level():
            out = stack(root_of_zero)(forward_ad.make_dual(w, torch.ones(3)))
            forward_ad.unpack_dual(out)

    assert_blames(diagnosis_of(program), BACKWARD, layer=2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("shift", "kind"), [(0.0, BACKWARD), (-1.0, FORWARD)])
@pytest.mark.parametrize("warm_ups", [0, 4])
def test_torchscript_blames_the_call(shift, kind, warm_ups):
    @torch.jit.script
    def root(x, shift: float):
        return (x * 0 + shift).sqrt() * 2

    def program():
        w = torch.ones(2, requires_grad=True)
        for call in range(warm_ups + 1):
            out = root(w, shift if call == warm_ups else 1.0)  # culprit
            out.sum().backward()

    assert_blames(diagnosis_of(program), kind, call=warm_ups)
