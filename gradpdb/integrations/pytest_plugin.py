"""`pytest --gradpdb`: record each test, and add the diagnosis to the report of one that fails."""

import inspect
import os
import threading
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import pluggy
import pytest

from .. import frames
from ..model import Failure, GradientError
from ..report import tracebacks
from ..runtime import session
from ..runtime.faults import contained
from ..runtime.options import CHECKS, Options
from ..runtime.patching import patch


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("gradpdb")
    group.addoption(
        "--gradpdb",
        action="store_true",
        help="record each test; fail it if a gradient is NaN or inf, and say which line is to "
        "blame. With --pdb, open the forward frame",
    )
    group.addoption(
        "--gradpdb-check",
        metavar="A,B",
        help=f"like --gradpdb, with these checks: any of {', '.join(CHECKS)}",
    )


def pytest_configure(config: "pytest.Config") -> None:
    check = config.getoption("gradpdb_check")
    if config.getoption("gradpdb") or check is not None:
        try:
            options = Options() if check is None else Options(check)
        except ValueError as error:
            raise pytest.UsageError(f"--gradpdb-check: {error}") from None
        for machinery in (pytest.CallInfo, pluggy.PluginManager):
            frames.add_framework(os.path.dirname(inspect.getfile(machinery)))
        frames.mark_root(pytest.CallInfo.from_call.__code__)
        config.pluginmanager.register(_Recorder(options), "gradpdb-recorder")


def _failure_of(call: "pytest.CallInfo[Any]") -> Failure | None:
    return tracebacks.failure_behind(call.excinfo.value) if call.excinfo else None


# The old style of wrapper throughout: this module loads in every pytest, however old.
class _Recorder:
    """The hooks that are registered when `--gradpdb` is given."""

    def __init__(self, options: Options) -> None:
        self._options = options

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, None]:
        """One scope covers a test's fixtures, its body, and the prompt after it."""
        with ExitStack() as undo:
            with contained("starting to record"):
                undo.callback(session.Scope(self._options).close)
            yield

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        """pytest only warns of an exception in another thread; a failure there fails the test."""
        uncaught: list[BaseException] = []
        previous = threading.excepthook

        def on_thread(args: threading.ExceptHookArgs) -> None:
            if args.exc_value is not None and tracebacks.failure_behind(args.exc_value):
                uncaught.append(args.exc_value)
            else:
                previous(args)

        with ExitStack() as undo:
            patch(undo, threading, "excepthook", on_thread)
            outcome = yield
        if uncaught:  # it is also the likely reason for whatever else the test raised
            outcome.force_exception(uncaught[0])
        elif outcome.excinfo is None:
            try:
                session.finish()
            except GradientError as error:
                outcome.force_exception(error)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: "pytest.Item", call: "pytest.CallInfo[Any]"
    ) -> Generator[None, Any, None]:
        outcome = yield
        if outcome.excinfo or not call.excinfo or not (report := outcome.get_result()).failed:
            return
        if (failure := _failure_of(call)) is None:
            return
        error = call.excinfo.value
        with contained("adding the diagnosis to a report"):
            from ..report.text import render

            diagnosis = render(failure, width=100).rstrip("\n")
            with tracebacks.as_raised(error):
                info = pytest.ExceptionInfo.from_exception(error)
                shown: Any = item.repr_failure(info)
            if hasattr(shown, "addsection"):
                # Unlike a report's own sections, this one reaches JUnit files too.
                shown.addsection("gradpdb", diagnosis)
                report.longrepr = shown
            else:
                report.sections.append(("gradpdb", diagnosis))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_exception_interact(
        self, node: "pytest.Item | pytest.Collector", call: "pytest.CallInfo[Any]"
    ) -> Generator[None, Any, None]:
        with ExitStack() as undo:
            if node.config.getoption("usepdb", False) and (failure := _failure_of(call)):
                with contained("preparing the prompt"):
                    # pytest prints the report and frees the terminal; we swap its last step.
                    from _pytest import debugging

                    error = call.excinfo.value if call.excinfo else None
                    patch(undo, debugging, "post_mortem", lambda _: _prompt(node, failure, error))
            yield


def _prompt(
    node: "pytest.Item | pytest.Collector", failure: Failure, error: BaseException | None
) -> None:
    from ..prompt.bases import new_prompt
    from ..prompt.places import Tour

    if capture := node.config.pluginmanager.getplugin("capturemanager"):
        capture.suspend(in_=True)  # that of fixtures such as capsys, too
    with contained("running the prompt"):
        prompt = new_prompt("auto")
        prompt.post_mortem(Tour.of_failure(failure), error)
        if not getattr(prompt, "_user_requested_quit", False):  # pdb's own mark
            return
    pytest.exit("Quitting debugger")
