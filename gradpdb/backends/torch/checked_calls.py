"""Check the calls that give derivatives: detect a symptom, blame it, add context, and report."""

import functools
import sys
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from ... import frames
from ...model import Finding
from ...runtime import session
from ...runtime.collector import PutOff, pace
from ...runtime.escapes import stops
from ...runtime.faults import contained, own_frames_hidden, say_once
from ...runtime.patching import for_each_subclass
from . import compiled, escapes, origins
from .backward import engine
from .backward.passes import Pass
from .blame import blame
from .compat import autodiff, devices, dispatch, dynamo, messages, training
from .compiled import regions
from .detect import arrivals, errors, tangents
from .detect.symptoms import NodeRaised
from .distributed import collectives, ranks
from .forward.op_mode import recorder
from .provenance import reading
from .record import node_stacks
from .record.history import ATTACHED, TapeEntry
from .record.patches import patch_eager
from .record.pending import is_captured
from .record.recording import recording
from .tensors import floats, quiet
from .training import passes as training_passes


def install(undo: ExitStack) -> None:
    engine.attach(engine.Layer.RECORDING, _recorded)
    undo.callback(engine.detach, engine.Layer.RECORDING)
    _mark_scaled_losses(undo.enter_context(ExitStack()))
    for owner, name in (autodiff.UNPACK_DUAL, *[autodiff.JVP] * autodiff.HAS_JVP_HOOK):
        patch_eager(undo, owner, name, _checking_tangents(getattr(owner, name)))


def _recorded(call: autodiff.BackwardCall, proceed: Callable[[], Any]) -> Any:
    with PutOff() as collections:
        return _checked(call, proceed, collections)


def _checked(call: autodiff.BackwardCall, proceed: Callable[[], Any], collections: PutOff) -> Any:
    if dynamo.has_compiled_autograd():
        say_once("compiled autograd runs its backward passes unrecorded and unchecked.")
    run = None
    if session.recording() and not session.pauses and not dynamo.is_compiling():
        with contained("preparing a backward pass"):
            run = _prepare(call, collections)
    if run is None:
        return _unrecorded(proceed)
    try:
        results = proceed()
    except BaseException as error:
        _raised(run, error)
        del run  # this frame stays in the traceback, and must not keep the graph
        raise
    finding = None
    with contained("checking a backward pass"):
        finding = _finished(run, results)
    del run
    if finding is not None:
        session.arrived(finding)
    return results


def _unrecorded(proceed: Callable[[], Any]) -> Any:
    """At a prompt, or after a fault in gradpdb: the pass is still the one that torch would run."""
    try:
        with dispatch.without_mode(recorder):
            return proceed()
    except RuntimeError as error:
        if not recording.user_anomaly_mode.enabled:
            messages.undo_anomaly_wording(error)
        raise


def _prepare(call: autodiff.BackwardCall, collections: PutOff) -> Pass:
    collections.begin()
    run = Pass(call)
    if run.runs_python:  # that may make garbage of the program's own, and large garbage too
        collections.end()
    with quiet():
        roots = (each for each in map(floats, run.roots) if each is not None)
        run.follows = run.follows and not any(is_captured(devices.stream_of(r)) for r in roots)
        if run.follows:
            arrivals.check_roots(run)
            with contained("preparing to measure a backward pass"):
                training_passes.before(run)
    # A bad loss spoils every gradient, and is the failure: there is no need to follow those.
    if run.bad_roots:
        run.follows = False
    try:
        run.start(sys._getframe(1))
    except BaseException:
        run.stop()
        raise
    with contained("watching compiled code and collectives"):
        run.add_hooks(regions.watch(run.nodes))
        ranks.begin(run)
    return run


def _raised(run: Pass, error: BaseException) -> None:
    run.stop()
    if not recording.user_anomaly_mode.enabled:
        messages.undo_anomaly_wording(error)
    is_signal = isinstance(error, BdbQuit) or type(error) is autodiff.StopRecomputation
    if isinstance(error, Exception) and not is_signal and not run.interrupted:
        with contained("explaining an error"):
            run.catch_up()
            with quiet():
                explained = session.is_attached(error) or collectives.is_broken(error)
                symptom = None if explained else errors.symptom_of(run, error)
                finding = None if symptom is None else blame(symptom).finding
            if isinstance(symptom, NodeRaised):  # it may only have refused a bad value
                finding = _stop_in_backward(run, error) or finding
            if finding is not None:
                session.attach(error, ranks.raised(compiled.trace_error(run, finding)))
    with contained("ending a backward pass"):
        _age(run)


def _stop_in_backward(run: Pass, error: Exception) -> Finding | None:
    found = escapes.finding_of(error) or stops.finding_of(error, ops_were_seen=False)
    if found is None or found.culprit is None:
        return None
    raised = frames.stack_of_traceback(error.__traceback__)
    return replace(found, call=frames.thaw(run.call), raised=raised)


def _finished(run: Pass, results: Any) -> Finding | None:
    run.stop()
    if run.options.checks:
        with quiet():
            arrivals.check_gradients(run, results)
    if run.outer is not None:
        reading.when_read([], lambda _: escapes.note_inner_gradients(run))
        run.outer.nested.append(run)
        run.outer = None
        return None
    recording.checks.flush_at_end_of_pass()
    if (fired := run.first_fired()) is not None:
        run.catch_up()
    verdict = None
    try:
        with quiet():
            _log_results(run, results)
            bad = arrivals.all_gradients(run)
            collectives.disown([part.link for each in bad for part in each.parts])
            escapes.note_forgiven([*run.bad_roots, *bad])
            is_suspect = (bad or run.bad_roots or fired) and not session.ignoring()
            symptom = arrivals.symptom_of(run) if is_suspect else None
            verdict = None if symptom is None else blame(symptom)
            disagreement = None
            with contained("measuring a backward pass"):
                disagreement = training_passes.after(run)
        if verdict is None or (verdict := compiled.trace(run, verdict)) is None:
            return disagreement
        verdict = origins.trace(verdict)
        with quiet():
            return ranks.agree(verdict, run.options.keep_going)
    finally:
        _age(run)
        # After a failure, `why` at the prompt may ask about tensors that only snapshots hold.
        if verdict is None or run.options.keep_going:
            recording.storages.sweep()


def _log_results(run: Pass, results: Any) -> None:
    """Without `create_graph`, a gradient is cut from the graph that it was computed from."""
    if run.accumulates:
        results = [node.variable.grad for node in run.leaves.values()]
    inputs = tuple(id(root) | ATTACHED for root in run.roots)
    outputs = tuple([id(each) for each in results if each is not None])
    name = "backward" if run.accumulates else "grad"
    when = recording.nodes.count, frames.store.passes
    recording.history.tape.append(
        TapeEntry(
            name, inputs, outputs, *when, False, None if run.makes_graph else "gradient", run.call
        )
    )


def _age(run: Pass) -> None:
    if run.is_nested:
        return
    run.forget_unread()
    recording.checks.drafts.mark_cleared()
    recording.history.calls.append(run.serial)
    if not run.keeps_graph:
        run.mark_freed()
    # Passes that keep their graph are often one step's inner ones, so they age snapshots slowly.
    recording.history.kept_graphs = recording.history.kept_graphs + 1 if run.keeps_graph else 0
    if recording.history.kept_graphs % 256 == 0:
        recording.history.end_of_pass(recording.storages.has_tensors)
        pace.end_of_step()


def _mark_scaled_losses(undo: ExitStack) -> None:
    """For every class of scaler, now or later. `ShardedGradScaler.scale` does not call its base."""

    def watch(cls: Any) -> None:
        if "scale" in vars(cls):
            patch_eager(undo, cls, "scale", _marking(cls.scale))

    watch(torch.amp.GradScaler)
    for_each_subclass(undo, torch.amp.GradScaler, watch)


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
        elif (token := node_stacks.token_of(getattr(scaled, "grad_fn", None))) is not None:
            token.scale, recording.nodes.scaled = training.scale_of(scaler), token.serial
    return scaled


def _checking_tangents(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        with own_frames_hidden:
            results = function(*args, **kwargs)
        # torch unpacks duals all the time; only the program's own call takes a result out.
        internal = function.__name__ == "unpack_dual" and (
            frames.owner_of(sys._getframe(1).f_code.co_filename) == "framework"
        )
        if internal or session.pauses or session.ignoring() or dynamo.is_compiling():
            return results
        finding = None
        with contained("checking a tangent"):
            if (symptom := tangents.symptom_of(results[0], results[1])) is not None:
                with quiet():
                    finding = blame(symptom).finding
        if finding is not None:
            with own_frames_hidden:
                session.arrived(finding)
        return results

    return checked
