"""Torch's own operator samples give the same bits and the same errors, recorded or not.

A seeded part runs by default. `make test-ops` runs them all.
"""

import itertools
import os
import random
import warnings

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map

import gradpdb

EVERYTHING = os.environ.get("GRADPDB_ALL_OPS") == "1"
SETTINGS = [
    *((dtype, torch.enable_grad) for dtype in (torch.float32, torch.bfloat16, torch.complex64)),
    *((torch.float32, mode) for mode in (torch.inference_mode, torch.no_grad)),
]
PARTS = 8 if EVERYTHING else 1
# A dispatch mode is known to change these unless it takes care.
DELICATE = {
    *("linalg.pinv", "pinverse", "prod", "masked.prod", "masked_fill", "cumprod"),
    *(
        "linalg.svdvals",
        "linalg.eigvalsh",
        "linalg.cond",
        "linalg.matrix_norm",
        "linalg.eigvals",
        "matmul",
    ),
    *("nn.functional.max_pool1d", "unsafe_split", "sparse.sampled_addmm"),
}
# Under any mode these fill a new result by another route, so that its version starts at 0, not 1.
OTHER_FIRST_VERSION = ("linalg.norm", "linalg.matrix_rank")
# Their results are uninitialised memory, or vary between two plain runs.
UNREPEATABLE = ("empty", "new_empty", "linalg.lstsq", "resize_", "resize_as_", "jiterator")


@pytest.fixture(scope="module")
def op_db():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return [op for op in op_db if not op.name.startswith(UNREPEATABLE)]


def bits(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    value = value.detach()
    dense = (value if value.layout == torch.strided else value.to_dense()).resolve_conj()
    data = dense.resolve_neg().clone(memory_format=torch.contiguous_format).flatten()
    return value.dtype, value.shape, data.view(torch.uint8).numpy().tobytes()


def copy(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_meta:
        return value.detach().clone().requires_grad_(value.requires_grad)
    storage = value.untyped_storage().clone()
    layout = (value.storage_offset(), value.shape, value.stride())
    same = torch.empty(0, dtype=value.dtype).set_(storage, *layout)
    return (same.conj() if value.is_conj() else same).requires_grad_(value.requires_grad)


def standing(result, given, with_version):
    """Which argument it is a view of, and its version."""
    if not isinstance(result, torch.Tensor):
        return None
    bases = [n for n, each in enumerate(given) if result._base is each]
    version = result._version if with_version and not result.is_inference() else None
    return result._is_view(), bases, version


def outcome(op, sample, mode):
    """All that a program could see: results, views, gradients, versions, errors, RNG state."""
    first, args, kwargs = tree_map(copy, (sample.input, sample.args, sample.kwargs))
    given = [t for t in tree_flatten((first, args, kwargs))[0] if isinstance(t, torch.Tensor)]
    seen, with_version = [], getattr(op, "name", None) not in OTHER_FIRST_VERSION
    torch.default_generator.manual_seed(0)
    try:
        with mode():
            results = tree_flatten(op(first, *args, **kwargs))[0]
            seen += [(bits(each), standing(each, given, with_version)) for each in results]
        roots = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
        leaves = [t for t in given if t.requires_grad]
        if roots and leaves:
            seeds = [torch.ones_like(root) for root in roots]
            seen += map(bits, torch.autograd.grad(roots, leaves, seeds, allow_unused=True))
    except Exception as error:
        seen.append((type(error), str(error)))
    return seen, [t._version for t in given], bits(torch.get_rng_state())


def samples_of(op, dtype):
    torch.default_generator.manual_seed(0)
    # Not through `op.sample_inputs`, which takes longer to inspect the stack than to make them.
    found = list(op.sample_inputs_func(op, "cpu", dtype, False))
    if op.supports_autograd:
        found += op.sample_inputs_func(op, "cpu", dtype, True)
    if dtype is torch.float32 and op.error_inputs_func is not None:
        found += [each.sample_input for each in op.error_inputs_func(op, "cpu")]
    return (
        found
        if EVERYTHING or op.name == "matmul"
        else random.Random(0).sample(found, min(len(found), 8))
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(("dtype", "mode"), SETTINGS, ids=lambda x: getattr(x, "__name__", str(x)))
def test_same_bits_and_errors(op_db, dtype, mode, part):
    ops = [op for op in op_db if op.supports_dtype(dtype, "cpu")][part::PARTS]
    if not EVERYTHING:
        chosen = set(map(id, random.Random(f"{dtype} {mode.__name__}").sample(ops, 40)))
        ops = [op for op in ops if id(op) in chosen or op.name in DELICATE]
    differing, compared = [], 0
    for op in ops:
        samples = samples_of(op, dtype)
        forms = [op] if mode is torch.enable_grad else filter(None, (op, op.inplace_variant))
        calls = list(itertools.product(forms, samples))
        plain = [outcome(form, sample, mode) for form, sample in calls]
        with gradpdb.record(check="none"):
            recorded = [outcome(form, sample, mode) for form, sample in calls]
        compared += len(samples)
        differing += [
            f"{op.name} {op.variant_test_name} sample {number}"
            for number, (a, b) in enumerate(zip(plain, recorded, strict=True))
            if a != b
        ][:1]
    print(f"{len(ops)} ops, {compared} samples")
    assert compared > 200
    assert not differing, "\n".join(differing)
