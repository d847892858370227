"""Healthy programs raise no alarm, and are not changed."""

import copy
import math
import pickle
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import gradpdb

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def weights(*shape, **options):
    return torch.randn(*shape, requires_grad=True, **options)


def grad_of(loss, *leaves):
    loss.backward()
    return [loss, *(leaf.grad for leaf in leaves)]


@program
def causal_mask():
    w = weights(4, 4)
    scores = (w @ w.T).masked_fill(torch.ones(4, 4).triu(1) > 0, -math.inf)
    return grad_of((scores.softmax(-1) @ w).sum(), w)


@program
def masked_logits_and_their_jacobian():
    def logits(x):
        return x.masked_fill(torch.tensor([True, False]), -math.inf)

    return torch.autograd.functional.jacobian(logits, torch.ones(2))


@program
def nan_to_num():
    w = weights(3)
    return grad_of((torch.nan_to_num(torch.zeros(3) / 0) + w).sum(), w)


@program
def nanmean():
    w = weights(3)
    return grad_of((w - torch.tensor([1.0, math.nan, 2.0])).nanmean(), w)


@program
def padded_targets_indexed_away():
    w, targets = weights(3), torch.tensor([1.0, math.nan, 2.0])
    return grad_of((w - targets)[~targets.isnan()].square().sum(), w)


@program
def empty_then_filled():
    w = weights(3)
    torch.use_deterministic_algorithms(True)  # fills `empty` with NaN
    try:
        table = torch.empty(4, 3)
    finally:
        torch.use_deterministic_algorithms(False)
    for row in range(3):
        table[row] = w * row
    return grad_of(table[:3].sum(), w)


@program
def hooks_that_clean():
    def clean_in_place(leaf):
        leaf.grad.nan_to_num_(0, 0)

    leaves = [torch.zeros(2, requires_grad=True) for _ in range(3)]
    leaves[0].register_hook(torch.zeros_like)
    leaves[1].register_post_accumulate_grad_hook(clean_in_place)
    inner = leaves[2] * 2
    inner.register_hook(lambda grad: grad.nan_to_num(0, 0))
    return grad_of((leaves[0].sqrt() + leaves[1].sqrt() + inner.sqrt()).sum(), *leaves)


@program
def an_error_that_is_caught():
    w = weights(2)
    loss = w.exp().sum()
    loss.backward()
    with pytest.raises(RuntimeError) as caught:
        loss.backward()
    return str(caught.value), grad_of(w.sum(), w)


@program
def grad_scaler_overflow():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(torch.randn(8, 4)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**20
    return list(model.parameters()), scaler.get_scale()


@program
def large_but_finite():
    w = weights(3)
    return grad_of((w.sigmoid() * 1e37).sum(), w)


@program
def the_gradient_of_prod_keeps_its_formula():
    w = weights(7, dtype=torch.bfloat16)
    return grad_of(w.prod(), w)


@program
def sparse():
    table, w = nn.Embedding(5, 3, sparse=True), weights(3, 3)
    matrix = torch.eye(3).to_sparse().requires_grad_()
    rows = (
        torch.sparse.mm(matrix, table(torch.tensor([0, 2, 2]))) + torch.eye(3).to_sparse_csr() @ w
    )
    return [each.to_dense() for each in grad_of(rows.sum(), table.weight, matrix, w)]


@program
def complex_numbers():
    w = weights(3, 3, dtype=torch.complex64)
    conjugate = w.conj()
    return grad_of((torch.linalg.pinv(w) @ conjugate).abs().sum() + conjugate.imag.sum(), w)


@program
def nested():
    found = []
    for layout in (torch.strided, torch.jagged):
        rows = [weights(2, 3), weights(4, 3)]
        batch = torch.nested.as_nested_tensor(rows, layout=layout)
        hidden = F.linear(batch, torch.ones(2, 3)).relu()
        found += grad_of(sum(row.sum() for row in hidden.unbind()), *rows)
    return found


@program
def meta_and_empty():
    w, nothing = weights(3, device="meta"), weights(0, 3)
    hidden = (w * 2).add_(1)
    hidden.sum().backward()
    return w.grad.shape, grad_of(nothing.exp().sum(), nothing)


@program
def narrow_and_quantized_dtypes():
    w = weights(4)
    tiny = w.to(torch.float8_e4m3fn)
    levels = torch.quantize_per_tensor(w.detach(), 0.1, 0, torch.qint8)
    return grad_of((tiny.float() * levels.dequantize()).sum(), w)


class Counted(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        Counted.calls += 1
        return super().__torch_function__(func, types, args, kwargs)


@program
def a_function_subclass_sees_no_more_calls():
    Counted.calls = 0
    w = weights(3)
    hidden = w.as_subclass(Counted) * 2
    hidden.add_(1)
    masked = hidden.masked_fill(hidden > 1, -math.inf)
    masked.exp().sum().backward()
    return w.grad, Counted.calls


@program
def a_wrapper_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.randn(3), torch.randn(3)).requires_grad_()
    hidden = pair.exp()
    (hidden * pair).mul_(2).sum().backward()
    return pair.grad.a, pair.grad.b


@program
def the_users_dispatch_mode_sees_no_more_ops():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    seen, w = [], weights(3)
    with Log():
        hidden = w.exp().masked_fill(w > 0, -math.inf).exp()
        (hidden + w).sum().backward()
    return w.grad, seen


@program
def the_users_function_mode_sees_no_more_calls():
    class Log(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(getattr(func, "__name__", ""))
            return func(*args, **(kwargs or {}))

    seen, w = [], weights(3)
    with Log():
        hidden = w.exp().masked_fill(w > 0, -math.inf).exp()
        (hidden + w).sum().backward()
    return w.grad, seen


def train(make_optimizer, model=None):
    model = model or nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)
    )
    optimizer = make_optimizer(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = model(torch.randn(6, 4)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return model.state_dict(), [p._version for p in model.parameters()]


@program
def optimizers():
    optim = torch.optim
    return [
        train(lambda p: optim.SGD(p, lr=0.1, momentum=0.9, foreach=True)),
        train(lambda p: optim.AdamW(p, foreach=True)),
        train(lambda p: optim.Adam(p, fused=True)),
        train(lambda p: optim.Adafactor(p, foreach=True)),
        train(lambda p: optim.RMSprop(p)),
        train(lambda p: optim.LBFGS(p, max_iter=2)),
    ]


@program
def transformer_in_training_and_eval():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    trained = grad_of(model(x, src_key_padding_mask=padding).square().sum(), *model.parameters())
    with torch.inference_mode():
        return trained, model.eval()(x, src_key_padding_mask=padding)


@program
def recurrent_layers():
    lstm = nn.LSTM(3, 4, 2, dropout=0.5)
    return grad_of(lstm(torch.randn(5, 2, 3))[0].sum(), *lstm.parameters())


@program
def checkpoints_that_mask_a_nan():
    found = []
    for reentrant in (True, False):
        w = torch.tensor([0.0, 4.0], requires_grad=True)
        kept = w.masked_fill(w == 0, 0.0)
        root = checkpoint(torch.sqrt, kept, use_reentrant=reentrant)
        loss = root + checkpoint(lambda x: F.dropout(x.sqrt(), 0.1), kept, use_reentrant=reentrant)
        found += grad_of(loss.sum(), w)
    return found


@program
def function_transforms():
    def f(x):
        return x.sin().mul(x).sum()

    x, func = torch.randn(2, 3, dtype=torch.double), torch.func
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        tangent = torch.autograd.forward_ad.unpack_dual(f(dual)).tangent
    return [
        *(func.grad(f)(x), func.vmap(func.grad(f))(x), func.jacrev(f)(x), func.hessian(f)(x)),
        *(func.jvp(f, (x,), (x,)), func.vjp(f, x)[1](torch.tensor(1.0).double()), tangent),
        func.linearize(f, x)[1](x),
        torch.autograd.functional.hessian(f, x, vectorize=True),
        torch.autograd.gradcheck(f, x.clone().requires_grad_(), check_batched_grad=True),
        torch.autograd.gradgradcheck(f, x.clone().requires_grad_()),
    ]


@program
def torchscript():
    def f(x):
        return (x + 1).tanh() * x

    w = weights(3)
    compiled = [torch.jit.script(f), torch.jit.trace(f, w)]
    return [grad_of(each(w).sum(), w)[0] for each in compiled for _ in range(3)], w.grad


@program
def export_and_tracing():
    from torch.fx.experimental.proxy_tensor import make_fx

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).eval()
    x = torch.ones(3, 4)
    return torch.export.export(model, (x,)).graph_module.code, make_fx(model)(x).code


@program
def cond_and_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    w, q = weights(3), torch.randn(1, 1, 4, 16)
    chosen = torch.cond(w.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (w,))
    return grad_of(chosen.sum(), w), flex_attention(q, q, q, lambda s, b, h, i, j: s + i - j)


@program
def copying_pickling_and_swapping():
    model = nn.Linear(2, 2)
    weight = model.weight
    model(torch.ones(2)).sum().backward()
    torch.utils.swap_tensors(weight, nn.Parameter(torch.ones(2, 2)))
    return pickle.loads(pickle.dumps(copy.deepcopy(model).state_dict())), vars(weight)


@program
def warnings_name_the_programs_line():
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.ones(1).std()
        torch.add(torch.ones(2), 1, out=torch.ones(3))
    return [(str(each.message), each.filename, each.lineno) for each in caught]


@program
def many_threads_each_calling_backward():
    def work(number):
        for _ in range(10):
            w = torch.full((3,), number + 1.0, requires_grad=True)
            found[number] = grad_of((w.log() * shared).sum(), w)

    found, shared = [None] * 6, torch.ones(3, requires_grad=True)
    threads = [threading.Thread(target=work, args=(n,)) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert None not in found
    return found


def observed(function):
    torch.manual_seed(1)
    results = tree_leaves([function(), torch.get_rng_state()])
    tensors = [each.detach() if isinstance(each, torch.Tensor) else each for each in results]
    return [
        each.flatten().contiguous().view(torch.uint8).tolist()
        if isinstance(each, torch.Tensor)
        else each
        for each in tensors
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_silent_and_unchanged(function, both_paths, capfd):
    with gradpdb.record():
        recorded = observed(function)
    assert "gradpdb:" not in capfd.readouterr().err
    assert recorded == observed(function)


def test_a_scaler_of_another_class_is_excused_its_overflows():
    with gradpdb.record():

        class Own(torch.amp.GradScaler):
            def scale(self, loss):
                if self._scale is None:
                    self._lazy_init_scale_growth_tracker(loss.device)
                return loss * self._scale

        w = torch.ones(2, requires_grad=True)
        Own("cpu", init_scale=2.0**30).scale(w.half().float().sum()).backward()
    assert w.grad.isinf().all()
    assert "__init_subclass__" not in vars(torch.amp.GradScaler)


@pytest.mark.parametrize(
    "write", [lambda x: x.clip_(0, 1), lambda x: x.flatten().mul_(5), lambda x: x.T.square_()]
)
def test_a_write_under_inference_mode_is_still_counted(write):
    w, scale = torch.ones(2, 2, requires_grad=True), torch.full((2, 2), 2.0)
    with gradpdb.record():
        loss = (w * scale).sum()
        with torch.inference_mode():
            write(scale)
        assert scale._version == 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_the_same_bits_under_inference_mode():
    linear, gru, x = torch.nn.Linear(32, 64), torch.nn.GRU(32, 16), torch.randn(5, 7, 32)

    @torch.inference_mode()
    def outputs():
        return [each.tolist() for each in (linear(x.transpose(0, 1)), gru(x[:, ::2])[0])]

    plain = outputs()
    with gradpdb.record():
        assert outputs() == plain


def test_an_optimizers_function_keeps_the_names_of_its_parameters():
    w, settings = torch.ones(1), {"weight_decay": 0, "momentum": 0, "dampening": 0, "lr": 0.5}
    with gradpdb.record():
        from torch.optim.sgd import sgd

        given = {"params": [w], "d_p_list": [torch.ones(1)], "momentum_buffer_list": [None]}
        sgd(**given, **settings, nesterov=False, maximize=False)
    assert w.item() == 0.5
