"""Private names of torch: where one moves or changes its meaning, a test here says which."""

import ast
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from support import since_torch

from gradpdb.backends.torch.compat import autodiff, lookup, memory
from gradpdb.backends.torch.compat.saved import SavedValues
from gradpdb.backends.torch.forward import optimizers

#: An older torch lacks some names, and has stand-ins for them.
IS_NEW = torch.__version__ >= "2.13"
COMPAT = Path(lookup.__file__).parent


def needed_paths():
    trees = [ast.parse(file.read_text()) for file in COMPAT.glob("*.py")]
    calls = [node for tree in trees for node in ast.walk(tree) if type(node) is ast.Call]
    return sorted(
        call.args[0].value
        for call in calls
        if getattr(call.func, "id", "") in (("need", "exists") if IS_NEW else ("need",))
        and len(call.args) == 1
        and type(call.args[0]) is ast.Constant
    )


@pytest.mark.parametrize("path", needed_paths())
def test_torch_has(path):
    assert lookup.need(path) is not None


def test_no_other_module_uses_a_private_name_of_torch():
    found = [
        f"{file.name}:{node.lineno}"
        for file in COMPAT.parent.rglob("*.py")
        if file.parent != COMPAT
        for node in ast.walk(ast.parse(file.read_text()))
        if type(node) is ast.Attribute
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and ast.unparse(node).startswith("torch.")
    ]
    assert found == []


def test_anomaly_mode_asks_format_stack_once_for_each_node(monkeypatch):
    monkeypatch.setattr(*autodiff.FORMAT_STACK, lambda: ["ours"])
    with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
        x = torch.ones(1, requires_grad=True)
        y = x.sin()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
    assert y.grad_fn.metadata["traceback_"] == ["ours"]
    assert slope.grad_fn.metadata["parent_"] is y.grad_fn


@since_torch("2.10")
def test_saved_tensors_can_be_read_after_a_write_and_are_known_to_be_freed():
    x = torch.ones(2, requires_grad=True)
    written, freed = x.exp(), x.exp()
    written.detach().zero_()
    freed.sum().backward()
    result = SavedValues(written.grad_fn).tensors()["result"]
    assert (result.tolist(), memory.version(result)) == ([0, 0], 1)
    assert [SavedValues(each.grad_fn).is_freed() for each in (written, freed)] == [
        False,
        True,
    ]


@since_torch("2.8")
def test_a_storage_knows_whether_a_tensor_uses_it():
    tensor = torch.ones(2)
    storage = tensor.untyped_storage()
    assert memory.has_tensors(storage)
    del tensor
    assert not memory.has_tensors(storage)


def test_so_does_one_that_a_weak_reference_gave():
    tensor = torch.ones(2)
    assert memory.has_tensors(weakref.ref(tensor.untyped_storage())())


def test_registering_a_hook_is_counted():
    before = autodiff.hooks_registered()
    torch.ones(1, requires_grad=True).register_hook(print)
    assert autodiff.hooks_registered() == before + 1


@pytest.mark.parametrize("name", optimizers.NAMES)
def test_each_optimizer_updates_through_a_function_of_its_module(name, monkeypatch):
    (cls,) = [
        cls for key, cls in vars(torch.optim).items() if key.lower() == name and type(cls) is type
    ]
    calls, weight = [], torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    monkeypatch.setitem(cls.__init__.__globals__, name, lambda *args, **_: calls.append(args[:2]))
    cls([weight]).step()
    assert calls == [([weight], [weight.grad])]
