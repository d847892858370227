"""Stand around every backward call: hook the graph before, judge what happened after."""

import functools
import sys
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ... import frames
from ...model import Finding
from ...runtime import session
from ...runtime.faults import contained, say_once
from ...runtime.patching import patch
from . import (
    checks,
    collectives,
    compiled,
    history,
    messages,
    private,
    ranks,
    regions,
    storages,
    tokens,
)
from .blame import blame
from .detect import arrivals, errors, tangents
from .forward import recorder
from .passes import Pass
from .tensors import quiet


def install(undo: ExitStack) -> None:
    patch(undo, *private.RUN_BACKWARD, _recorded(getattr(*private.RUN_BACKWARD)))
    scaler = torch.amp.GradScaler
    regions.patch_outside(undo, scaler, "scale", _marking(scaler.scale))
    for owner, name in (private.JVP, private.UNPACK_DUAL):
        regions.patch_outside(undo, owner, name, _checking_tangents(getattr(owner, name)))


def _recorded(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def recorded_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if (compiler := private.set_compiler(None)) is not None:  # dynamo must not trace gradpdb
            try:
                return _recorded(private.under(compiler, run_backward))(roots, *args, **kwargs)
            finally:
                private.set_compiler(compiler)
        if private.has_compiled_autograd():
            say_once("compiled autograd runs its backward passes unrecorded and unchecked.")
        run = None
        if session.recording() and not session.pauses and not private.is_compiling():
            with contained("preparing a backward pass"):
                run = _prepare(roots, args, kwargs)
        if run is None:
            return _unrecorded(run_backward, roots, *args, **kwargs)
        try:
            results = run_backward(roots, *args, **kwargs)
        except BaseException as error:
            _raised(run, error)
            del run
            raise
        finding = None
        with contained("checking a backward pass"):
            finding = _finished(run, results)
        del run
        if finding is not None:
            session.arrived(finding)
        return results

    private.hide_from_dynamo(recorded_backward, and_callees=False)
    return recorded_backward


def _unrecorded(run_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """At a prompt, or after a fault in gradpdb: the pass is still the one that torch would run."""
    try:
        with private.without_mode(recorder):
            return run_backward(*args, **kwargs)
    except RuntimeError as error:
        if not tokens.believed[0]:
            messages.undo_anomaly_wording(error)
        raise


def _prepare(roots: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pass:
    run = Pass(roots, **private.backward_arguments(args, kwargs))
    if run.follows:
        with quiet():
            arrivals.check_roots(run)
        # A bad loss spoils every gradient, and is the finding: there is no need to follow those.
        if run.bad_roots:
            run.follows = False
    try:
        run.start()
    except BaseException:
        run.stop()
        raise
    with contained("watching compiled code and collectives"):
        run.add_hooks(regions.watch(run.nodes))
        ranks.begin(run)
    return run


def _raised(run: Pass, error: BaseException) -> None:
    run.stop()
    if not tokens.believed[0]:
        messages.undo_anomaly_wording(error)
    if isinstance(error, Exception) and not isinstance(error, BdbQuit) and not run.interrupted:
        with contained("explaining an error"):
            checks.flush()
            with quiet():
                explained = session.is_attached(error) or collectives.is_broken(error)
                symptom = None if explained else errors.symptom_of(run, error)
                finding = None if symptom is None else blame(symptom).finding
            if finding is not None:
                session.attach(error, ranks.raised(compiled.trace_error(run, finding)))
    with contained("ending a backward pass"):
        _age(run)


def _finished(run: Pass, results: Any) -> Finding | None:
    run.stop()
    if run.options.checks_values:
        with quiet():
            arrivals.check_gradients(run, results)
    if run.outer is not None:
        run.outer.add_nested(run)
        run.outer = None
        return None
    checks.flush()
    try:
        with quiet():
            _log_results(run, results)
            collectives.disown([p.link for a in arrivals.all_gradients(run) for p in a.parts])
            symptom = None if session.ignoring() else arrivals.symptom_of(run)
            verdict = None if symptom is None else blame(symptom)
        if verdict is None or (verdict := compiled.trace(run, verdict)) is None:
            return None
        with quiet():
            return ranks.agree(verdict, run.options.keep_going)
    finally:
        _age(run)


def _log_results(run: Pass, results: Any) -> None:
    """Without `create_graph`, a gradient is cut from the graph that it was computed from."""
    if run.accumulates:
        results = [node.variable.grad for node in run.leaves.values()]
    inputs = [id(root) | history.ATTACHED for root in run.roots]
    outputs = [id(each) for each in results if each is not None]
    how = None if run.makes_graph else "gradient"
    name = "backward" if run.accumulates else "grad"
    history.tape.append(
        (name, inputs, outputs, tokens.serial, frames.store.passes, False, how, run.call)
    )


def _age(run: Pass) -> None:
    if run.is_nested:
        return
    history.calls.append(run.serial)
    if not run.keeps_graph:
        run.mark_freed()
    # Passes that keep their graph are often one step's inner ones, so they age snapshots slowly.
    history.kept_graphs = history.kept_graphs + 1 if run.keeps_graph else 0
    if history.kept_graphs % 256 == 0:
        history.end_of_pass()
    storages.sweep()


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def scale_and_mark(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if not self.is_enabled() or torch.compiler.is_compiling():
            return scaled
        if not isinstance(scaled, (torch.Tensor, list, tuple)):
            return (_mark(each, self) for each in scaled)
        return _mark(scaled, self)

    return scale_and_mark


def _mark(scaled: Any, scaler: Any) -> Any:
    with contained("noting a scaled loss"):
        if isinstance(scaled, (list, tuple)):
            for each in scaled:
                _mark(each, scaler)
        elif (token := tokens.token_of(getattr(scaled, "grad_fn", None))) is not None:
            token.scale = private.scale_of(scaler)
    return scaled


def _checking_tangents(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        # torch unpacks duals all the time; only the program's own call takes a result out.
        internal = function.__name__ == "unpack_dual" and (
            frames.owner_of(sys._getframe(1).f_code.co_filename) == "framework"
        )
        if internal or session.pauses or session.ignoring() or private.is_compiling():
            return results
        finding = None
        with contained("checking a tangent"):
            if (symptom := tangents.symptom_of(results[0], results[1])) is not None:
                with quiet():
                    finding = blame(symptom).finding
        if finding is not None:
            session.arrived(finding)
        return results

    return checked
