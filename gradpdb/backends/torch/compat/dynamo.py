"""Private names of `torch.compile`."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .dispatch import mode_count, user_modes
from .lookup import answer, optional, or_else

_Action = optional("_C._dynamo.eval_frame._FrameAction")
_Strategy = optional("_C._dynamo.eval_frame._FrameExecStrategy")
_set_strategy = optional("_C._dynamo.eval_frame.set_code_exec_strategy")
#: What torch 2.6 has in place of those three.
_skip_code = or_else("_C._dynamo.eval_frame.skip_code", answer(None))
#: Whether `hide` can keep dynamo out of what a function calls, and not only out of its own code.
CAN_HIDE_CALLEES = None not in (_Action, _Strategy, _set_strategy)
MODULE = "torch._dynamo.eval_frame"
#: A compiled function calls the first on entry, and the second to switch dynamo on and then off.
REGION_HOOKS = ("_is_skip_guard_eval_unsafe_stance", "_maybe_set_eval_frame")
#: Sets what compiles new frames in this thread, and returns what did before.
set_compiler = or_else("_C._dynamo.eval_frame.set_eval_frame", answer(None))
_WRAPPERS = [f"_TorchDynamoContext.__call__.<locals>.{name}" for name in ("compile_wrapper", "_fn")]
_GENERATED = ("<eval_with_key>", "torchinductor_", "/torch/_inductor/", "/torch/_functorch/_aot")


def hide(function: Callable[..., Any], and_callees: bool = True) -> None:
    """`torch.compiler.disable` without its import of dynamo, and with no cost per call."""
    if not CAN_HIDE_CALLEES:
        _skip_code(function.__code__)
        return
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
    return code is not None and code.co_qualname in _WRAPPERS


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


def when_ended(frame: FrameType, then: Callable[[bool, Any], None]) -> None:
    """For a wrapper that is switching dynamo off: tell whether its call returned, and what."""
    if "result" in frame.f_code.co_varnames or sys.getprofile() is not None:
        names = frame.f_locals
        then("result" in names, names.get("result"))
        return
    # Up to torch 2.10 the result is in no variable, and shows only as the wrapper returns it.
    error = sys.exception()
    traceback = None if error is None else error.__traceback__
    if traceback is not None and traceback.tb_frame is frame:
        then(False, None)
        return

    def on_event(running: FrameType, event: str, value: Any) -> None:
        if running is frame and event == "return":
            sys.setprofile(None)
            then(True, value)

    sys.setprofile(on_event)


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
