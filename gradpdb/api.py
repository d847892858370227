"""The functions that `gradpdb` exports. Front ends load only when one is used."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, cast, overload

from .model import Diagnosis, Failure, GradientError, Level, levels_of
from .runtime import ranks, session
from .runtime.faults import own_frames_hidden
from .runtime.options import DEFAULT_BUDGET, Check, Options, parse_ignore, parse_size

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Trainer = TypeVar("_Trainer", bound="_TransformersTrainer | _LightningTrainer")
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result", covariant=True)
_OnFailure = Literal["raise", "prompt", "skip"]
_Path = str | os.PathLike[str]


class _TransformersTrainer(Protocol):
    """What tells a Transformers `Trainer` from a model, without importing the library."""

    def add_callback(self, callback: Any) -> None: ...


class _LightningTrainer(Protocol):
    """The same for Lightning's."""

    @property
    def lightning_module(self) -> Any: ...


class _WatchedStep(Protocol[_Parameters, _Result]):
    """A training step that `watch` has decorated. It gives None for a batch that is skipped."""

    def __call__(self, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result | None: ...

    def retry(self, path: _Path, /, **arguments: Any) -> _Result:
        """Run a saved step again. Arguments given here replace the saved ones."""


class _StepDecorator(Protocol):
    """What `watch` gives for a model."""

    def __call__(
        self, step: Callable[_Parameters, _Result], /
    ) -> _WatchedStep[_Parameters, _Result]: ...


def _show(failure: Failure) -> None:
    from .entry import show

    show(failure)


def _show_in_turn(failure: Failure) -> None:
    from .entry import stop_at

    stop_at(failure, None)


def _options(
    check: Check,
    budget: int | str | None,
    keep_going: bool,
    ignore: str | Sequence[str],
    keep_donation: bool,
) -> Options:
    size = DEFAULT_BUDGET if budget is None else parse_size(budget)
    return Options(check, size, keep_going, _show, parse_ignore(ignore), keep_donation)


class _Recording:
    """A context manager and decorator that can be entered again, and from several threads."""

    def __init__(self, options: Options, prompt: bool) -> None:
        self._options = options
        self._prompt = prompt
        self._scopes: dict[int, list[tuple[session.Scope, ExitStack]]] = {}

    def __enter__(self) -> None:
        opened = session.Scope(self._options), ExitStack()
        self._scopes.setdefault(threading.get_ident(), []).append(opened)
        if self._prompt:
            ranks.listen(opened[1], _show_in_turn)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        scopes = self._scopes[threading.get_ident()]
        scope, undo = scopes.pop()
        if not scopes:
            del self._scopes[threading.get_ident()]
        try:
            if error is None:
                with own_frames_hidden:
                    session.finish()
        except GradientError as late:
            error = late
            raise
        finally:
            try:
                if error is not None and session.failure_of(error) is not None:
                    from .entry import failed_in_scope

                    failed_in_scope(error, self._prompt)
            finally:
                undo.close()
                scope.close(error)
                del error  # this frame may be in its traceback

    def __call__(self, function: _Function) -> _Function:
        if inspect.iscoroutinefunction(function):

            async def recorded(*args: Any, **kwargs: Any) -> Any:
                with own_frames_hidden, self:
                    return await function(*args, **kwargs)

        elif inspect.isgeneratorfunction(function):

            def recorded(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
                with own_frames_hidden, self:
                    return (yield from function(*args, **kwargs))

        else:

            def recorded(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
                with own_frames_hidden, self:
                    return function(*args, **kwargs)

        return cast(_Function, functools.wraps(function)(recorded))


def _recording(
    function: _Function | None, options: Options, prompt: bool
) -> _Function | _Recording:
    recording = _Recording(options, prompt)
    if function is None:
        return recording
    if callable(function):  # `@record`, without parentheses
        return recording(function)
    raise TypeError("give the settings by name: check=..., budget=..., keep_going=...")


@overload
def record(
    function: _Function,
    /,
    *,
    check: Check = ...,
    budget: int | str | None = ...,
    keep_going: bool = ...,
    ignore: str | Sequence[str] = ...,
    keep_donation: bool = ...,
) -> _Function: ...
@overload
def record(
    *,
    check: Check = ...,
    budget: int | str | None = ...,
    keep_going: bool = ...,
    ignore: str | Sequence[str] = ...,
    keep_donation: bool = ...,
) -> _Recording: ...
def record(
    function: _Function | None = None,
    /,
    *,
    check: Check = "nonfinite",
    budget: int | str | None = None,
    keep_going: bool = False,
    ignore: str | Sequence[str] = (),
    keep_donation: bool = False,
) -> _Function | _Recording:
    """Record inside a `with` block or a decorated function, and raise on a failure.

    `check` is "nonfinite", "nan", "inf", "output", "no-gradient", "wrong-gradient", "spike", "all",
    "none", a predicate `(node, grad_in, grad_out)`, or several of those in a list or with commas.
    `budget` is the memory for locals that autograd does not keep anyway, such as "512MB".
    `keep_going` reports a non-finite arrival, once per culprit line, in place of raising.
    `ignore` names modules whose code handles NaN and inf itself, as the known samplers do.
    `keep_donation` leaves JAX's donation on, at the price of no line for a call that donates.
    """
    return _recording(
        function, _options(check, budget, keep_going, ignore, keep_donation), prompt=False
    )


@overload
def debug(
    function: _Function,
    /,
    *,
    check: Check = ...,
    budget: int | str | None = ...,
    keep_going: bool = ...,
    ignore: str | Sequence[str] = ...,
    keep_donation: bool = ...,
) -> _Function: ...
@overload
def debug(
    *,
    check: Check = ...,
    budget: int | str | None = ...,
    keep_going: bool = ...,
    ignore: str | Sequence[str] = ...,
    keep_donation: bool = ...,
) -> _Recording: ...
def debug(
    function: _Function | None = None,
    /,
    *,
    check: Check = "nonfinite",
    budget: int | str | None = None,
    keep_going: bool = False,
    ignore: str | Sequence[str] = (),
    keep_donation: bool = False,
) -> _Function | _Recording:
    """Like `record`, and open the prompt on a failure. The exception goes on afterwards."""
    return _recording(
        function, _options(check, budget, keep_going, ignore, keep_donation), prompt=True
    )


def enable(
    *,
    check: Check = "nonfinite",
    budget: int | str | None = None,
    keep_going: bool = False,
    ignore: str | Sequence[str] = (),
    keep_donation: bool = False,
) -> None:
    """Like `record`, for the whole process, until the matching `disable()`."""
    session.enabled.append(
        session.Scope(_options(check, budget, keep_going, ignore, keep_donation))
    )


def disable() -> None:
    """Undo the latest `enable()`. With none to undo, do nothing."""
    if session.enabled:
        scope = session.enabled.pop()
        try:
            if sys.exception() is None:
                with own_frames_hidden:
                    session.finish()
        finally:
            scope.close(sys.exception())


@overload
def watch(  # type: ignore[overload-overlap]
    model: _Trainer,
    *,
    on_failure: _OnFailure = ...,
    save: _Path | None = ...,
    check: Check | None = ...,
) -> _Trainer: ...
@overload
def watch(
    model: object,
    optimizer: object = ...,
    on_failure: _OnFailure = ...,
    *,
    save: _Path | None = ...,
    check: Check | None = ...,
) -> _StepDecorator: ...
def watch(
    model: object,
    optimizer: object = None,
    on_failure: _OnFailure = "raise",
    *,
    save: _Path | None = None,
    check: Check | None = None,
) -> object:
    """Decorate a PyTorch training step: check it cheaply, and record it only if it fails.

    `model` and `optimizer` may be lists. `on_failure` is "raise", "prompt", or "skip", which
    reports the batch, undoes it and returns None. `save` names a file for the bad step, which
    the decorated step's `retry(path)` runs again. `check` is as for `record`.

    Given a Transformers or Lightning `Trainer` alone, this watches its steps and returns it.
    """
    from .integrations.watching import watch

    return watch(model, optimizer, on_failure, save, check)


def ignore() -> AbstractContextManager[None]:
    """A `with` block or decorated function in which non-finite values are no failure."""
    return session.ignored()


def diagnose(exc: BaseException) -> Diagnosis | None:
    """The diagnosis of an exception; None if it is no autodiff failure that gradpdb saw."""
    if not isinstance(exc, BaseException):
        raise TypeError(f"diagnose() takes an exception, not {type(exc).__name__}")
    failure = session.failure_of(exc)
    return failure.diagnosis if failure else None


def why(value: object) -> Diagnosis | None:
    """Where an array's NaN or inf came from; None if it is finite. It needs no graph."""
    failure = session.why(value)
    return failure.diagnosis if failure else None


def forward_stack() -> list[Level]:
    """Inside a backward pass: where the running node and its ancestors were made. Else empty."""
    running = session.running()
    return levels_of(*running) if running else []


def post_mortem(exc: BaseException | None = None) -> None:
    """Open the prompt on an exception; by default, on the one being handled."""
    from .entry import post_mortem

    post_mortem(exc)


def pm() -> None:
    """Open the prompt on the last exception."""
    from .entry import pm

    pm()


def set_trace(tensor: object = None, *, header: str | None = None) -> None:
    """The `breakpoint()` hook. Given a tensor or a node, open where that was made."""
    from .entry import set_trace

    set_trace(sys._getframe(1), tensor, header)
