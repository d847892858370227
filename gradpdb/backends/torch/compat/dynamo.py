"""Private names of `torch.compile`."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .dispatch import mode_count, user_modes
from .lookup import need

_eval_frame = need("_C._dynamo.eval_frame")
_Action = need("_FrameAction", _eval_frame)
_Strategy = need("_FrameExecStrategy", _eval_frame)
_set_strategy = need("set_code_exec_strategy", _eval_frame)
MODULE = "torch._dynamo.eval_frame"
#: A compiled function calls the first on entry, and the second to switch dynamo on and then off.
REGION_HOOKS = ("_is_skip_guard_eval_unsafe_stance", "_maybe_set_eval_frame")
#: Sets what compiles new frames in this thread, and returns what did before.
set_compiler = need("set_eval_frame", _eval_frame)
_GENERATED = ("<eval_with_key>", "torchinductor_", "/torch/_inductor/", "/torch/_functorch/_aot")


def hide(function: Callable[..., Any], and_callees: bool = True) -> None:
    """`torch.compiler.disable` without its import of dynamo, and with no cost per call."""
    callees = _Action.SKIP if and_callees else _Action.DEFAULT
    _set_strategy(function.__code__, _Strategy(_Action.SKIP, callees))


def is_compiling() -> bool:
    """Whether torch is tracing with tensors that have no values, or compiling the backward."""
    if len(user_modes()) < mode_count():
        return True
    return has_compiled_autograd()


def is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


class CompiledCall(NamedTuple):
    """What the frame of a compiled function's wrapper says of the call."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    by_inductor: bool


def is_compiled_call(code: CodeType | None) -> bool:
    return (
        code is not None
        and code.co_qualname == "_TorchDynamoContext.__call__.<locals>.compile_wrapper"
    )


def compiled_call(frame: FrameType) -> CompiledCall | None:
    """None unless this frame is the program calling a function that will run compiled."""
    if not is_compiled_call(frame.f_code) or frame.f_globals["_stance"].stance == "force_eager":
        return None
    names = frame.f_locals
    function, context = names["fn"], names["self"]
    if context.export:
        return None
    while (
        getattr(getattr(function, "__code__", None), "co_qualname", "")
        == "wrap_inline.<locals>.inner"
    ):
        function = function.__wrapped__
    return CompiledCall(function, names["args"], names["kwargs"], bool(context.compiler_config))


def compiled_result(frame: FrameType) -> tuple[bool, Any]:
    """Whether the call in this frame has returned, and what."""
    names = frame.f_locals
    return "result" in names, names.get("result")


def under(compiler: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with dynamo compiling the Python code that it reaches."""

    def call(*args: Any, **kwargs: Any) -> Any:
        before = set_compiler(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(before)

    return call


def is_from_compiler(error: BaseException, files: list[str]) -> bool:
    """Whether dynamo raised this while tracing an op, or generated code did."""
    traced = sys.modules["torch._dynamo.exc"].TorchRuntimeError
    return isinstance(error, traced) or any(mark in file for file in files for mark in _GENERATED)


def draws_like_eager() -> bool:
    return bool(getattr(sys.modules.get("torch._inductor.config"), "fallback_random", False))


def has_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))
