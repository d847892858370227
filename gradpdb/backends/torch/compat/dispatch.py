"""Private names of the dispatcher: its keys, its stack of modes, and op overloads."""

from collections.abc import Callable
from typing import Any

import torch

from .lookup import answer, need, optional, or_else

DispatchMode: Any = need("utils._python_dispatch.TorchDispatchMode")
OpOverload = need("_ops.OpOverload")
Key = need("_C.DispatchKey")
is_tracing = or_else("_C._is_tracing", torch.jit.is_tracing)
is_preserving_meta = or_else("fx.traceback.has_preserved_node_meta", answer(False))
set_key_excluded = need("_C._dispatch_tls_set_dispatch_key_excluded")
exclude_keys = need("_C._ExcludeDispatchKeyGuard")
no_torch_function = need("_C.DisableTorchFunction")
has_function_mode = or_else("_C._is_torch_function_mode_enabled", answer(True))
in_transform = or_else("_C._are_functorch_transforms_active", answer(True))
mode_count = need("_C._len_torch_dispatch_stack")
NO_DISPATCH = need("_C._disabled_torch_dispatch_impl")
_KeySet = need("_C.DispatchKeySet")
_mode_at = need("_C._get_dispatch_stack_at")
push_mode = need("_C._push_on_torch_dispatch_stack")
_pop_mode = need("_C._pop_torch_dispatch_stack")
_is_registered = or_else("_C._dispatch_has_kernel", answer(False))
_is_key_included = or_else("_C._dispatch_tls_is_dispatch_key_included", answer(False))


def key_named(name: str) -> Any:
    return need("_C._dispatch_key_parse")(name)


def _keys(*names: str) -> Any:
    keys = _KeySet(key_named(names[0]))
    for name in names[1:]:
        keys = keys | _KeySet(key_named(name))
    return keys


#: With these excluded, an op makes no node, and no mode, transform or autocast sees it.
UNSEEN = _keys(
    *("Python", "PythonTLSSnapshot", "PythonDispatcher", "PreDispatch", "Tracer", "Functionalize"),
    *("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"),
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchVmapMode"),
    *("VmapMode", "AutocastCPU", "AutocastCUDA"),
)
#: Inside a dispatch handler these are off, and kernels that rely on them give wrong answers.
LAZY_KEYS = tuple(map(key_named, ("Conjugate", "Negative", "ZeroTensor")))
VERSION_KEY = key_named("ADInplaceOrView")
COMPOSITE_KEY = key_named("CompositeImplicitAutograd")
_FUNCTIONS = """
    convolution mm addmm bmm native_layer_norm embedding add.Tensor sub.Tensor mul.Tensor relu relu_
    tanh sigmoid t transpose.int permute select.int unsqueeze detach
"""
_METHODS = "add_.Tensor mul_.Tensor view"
#: Common overloads, each with torch's own function that takes the same arguments and runs just it.
#: That is quicker than an overload's call, which boxes every argument and then unboxes it.
_BINDINGS = {
    f"aten::{name}": optional(f"_C.{owner}.{name.partition('.')[0]}")
    for owner, names in (("_VariableFunctions", _FUNCTIONS), ("TensorBase", _METHODS))
    for name in names.split()
}


def schema(op: Any) -> Any:
    return op._schema


def leaves_tracking(op: Any) -> bool:
    """Whether it leaves the tracking of views and writes to the ops that its kernel calls."""
    is_registered = _is_registered(op.name())  # `sym_size` is not: only TorchScript has it
    return bool(is_registered and not op.has_kernel_for_dispatch_key(VERSION_KEY))


def is_composite(op: Any) -> bool:
    """Of an op that `leaves_tracking`: whether it is made of other ops."""
    return bool(op.has_kernel_for_dispatch_key(COMPOSITE_KEY))


def is_custom(op: Any) -> bool:
    """Whether `torch.library.custom_op` made it. Autograd's kernel then leaves tracking on."""
    return op.name() in (optional("_library.custom_ops.OPDEFS") or ())


def kernel(op: Any) -> Callable[..., Any]:
    """What calling the overload calls, without its Python frame."""
    if type(op) is OpOverload and (binding := _BINDINGS.get(op.name())) is not None:
        return binding  # type: ignore[no-any-return]
    is_direct = type(op) is OpOverload or (
        isinstance(op, OpOverload) and op.namespace == "profiler"
    )
    return op._op if is_direct else op  # type: ignore[no-any-return]


def call_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """What the dispatcher runs for an op that is made of other ops."""
    with no_torch_function():
        if _is_key_included(Key.PythonDispatcher):  # tracing prefers torch's Python versions
            return op.decompose(*args, **kwargs)
        return op._op_dk(COMPOSITE_KEY, *args, **kwargs)


def destroy(library: torch.library.Library, ops: list[Any]) -> None:
    library._destroy()
    for op in ops:  # tracing remembers that they had kernels, and would then lose their gradients
        op._dispatch_cache.clear()


def user_modes() -> list[Any]:
    modes = map(_mode_at, range(mode_count()))
    return [mode for mode in modes if not hasattr(mode, "_mode_key")]


def _restack(modes: list[Any]) -> None:
    for _ in user_modes():
        _pop_mode(None)
    for mode in modes:
        push_mode(mode)


def is_alone(mode: Any) -> bool:
    return bool(mode_count() == 1 and _mode_at(0) is mode)


def pop_if_alone(mode: Any) -> bool:
    if mode_count() != 1 or _mode_at(0) is not mode:
        return False
    _pop_mode(None)
    return True


def add_mode(mode: Any) -> bool:
    """Put a mode below the user's, so that theirs leave the stack in their own order."""
    modes = user_modes()
    if any(each is mode for each in modes):
        return False
    _restack([mode, *modes])
    return True


def remove_mode(mode: Any) -> bool:
    modes = user_modes()
    others = [each for each in modes if each is not mode]
    if len(others) == len(modes):
        return False
    _restack(others)
    return True


class without_mode:
    """A block in which a mode is off this thread's stack."""

    __slots__ = ("_mode", "_was_on")

    def __init__(self, mode: Any) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        self._was_on = pop_if_alone(self._mode) or remove_mode(self._mode)

    def __exit__(self, *details: object) -> None:
        if self._was_on and mode_count():
            add_mode(self._mode)
        elif self._was_on:
            push_mode(self._mode)
