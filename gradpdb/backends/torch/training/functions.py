"""The wrong-gradient check: hold each custom function's backward to its own forward.

When a call is due for a check, its forward is first run on slightly changed inputs, leaving no
trace. The program's own backward pass then supplies the gradients to compare.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .... import frames
from ....model import Finding, Gradients
from ....model.findings.doubts import CannotRerunError
from ....model.findings.training import Unfaulted
from ....runtime import session
from ....runtime.faults import contained, hide_own_frames, say_once
from ....runtime.patching import patch
from ..backward.graph import TorchGraph
from ..backward.passes import current_pass
from ..blame import wrong_gradient
from ..compat import autodiff, custom_functions, devices, dispatch, dynamo
from ..compat.custom_functions import by_position, function_of, unpatched_apply
from ..detect.wrong_gradient import Claim, Mistake, compare
from ..record.holding import evidence
from ..record.recording import recording
from ..replay import slopes
from ..replay.calls import Modes, keep, rebuilt
from ..replay.isolation import isolated
from ..replay.reach import Reach
from ..tensors import quiet
from .state import Disagreement, current

_CALL = "gradpdb_call"
#: A line's calls are checked at first, and then each time their count has grown by this factor.
_RARER = 1.5


class _Call(NamedTuple):
    """What a node keeps for `gradcheck`: its inputs as a snapshot would hold them."""

    function: Any
    arguments: Any
    modes: Modes


def install(undo: ExitStack) -> None:
    if custom_functions.APPLY_OWNER is not None:
        patch(undo, custom_functions.APPLY_OWNER, "apply", classmethod(_apply))


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    call = probed = None
    if torch.is_grad_enabled() and recording.active and not session.pauses:
        with contained("checking a custom function"):
            if _is_checkable(function) and (given := by_position(function, args, kwargs)):
                inputs, apply = given[0], unpatched_apply(function, given[1])
                with quiet():
                    call = _Call(function, keep(given, copy=False), Modes.now())
                probed = _probe_if_due(function, apply, inputs, sys._getframe().f_back)
    try:
        returned = unpatched_apply(function, kwargs)(*args)
    except BaseException as error:
        hide_own_frames(error)
        raise
    if call is not None:
        with contained("checking a custom function"), quiet():
            _note(call, inputs, returned, probed)
    return returned


_apply.__name__ = "apply"  # dynamo and pickle know a bound one by its name
dynamo.hide(_apply, and_callees=False)


def say_unseen(nodes: list[Any]) -> None:
    """Of a backward pass's custom functions, name those whose calls went round the patch."""
    if custom_functions.SEES_EVERY_APPLY:
        return
    for node in nodes:
        if _CALL not in node.metadata and _is_programs(function := function_of(node)):
            say_once(
                f"the backward of {function.__name__} is unchecked, since its call was not seen. "
                f"From torch 2.14 on, that happens if `{function.__name__}.apply` was bound to a "
                "name before recording began."
            )


def _is_checkable(function: Any) -> bool:
    if not _is_programs(function) or dispatch.in_transform() or dispatch.is_tracing():
        return False
    return not dynamo.is_compiling()


@cache
def _is_in_program(module: str) -> bool:
    return frames.owner_of(getattr(sys.modules.get(module), "__file__", None) or "") != "framework"


def _is_programs(function: Any) -> bool:
    return _is_in_program(function.__module__)


def _probe_if_due(
    function: Any, apply: Callable[..., Any], args: tuple[Any, ...], caller: FrameType | None
) -> tuple[slopes.Probe, int] | None:
    """With the number of this call."""
    if "wrong-gradient" not in session.options().checks or session.ignoring():
        return None
    with quiet():
        moving = [each for each in args if isinstance(each, Tensor) and each.requires_grad]
        if not moving or devices.is_capturing(devices.stream_of(moving[0])):
            return None
    while caller is not None and frames.owner_of(caller.f_code.co_filename) == "framework":
        caller = caller.f_back
    place = function.__qualname__, caller and (caller.f_code.co_filename, caller.f_lineno)
    training = current()
    training.calls_from[place] += 1
    if (count := training.calls_from[place]) < training.next_check.get(place, 1):
        return None
    training.next_check[place] = max(count + 1, int(count * _RARER))
    found: slopes.Probe | Unfaulted = Unfaulted.NOT_MEASURABLE
    with session.paused(), suppress(CannotRerunError):
        found = slopes.probe(apply, args, _reach_of(function, args))
    if found in (Unfaulted.TOO_LARGE, Unfaulted.NOT_MEASURABLE) and count == 1:
        say_once(f"the backward of {function.__name__} could not be checked at its first call.")
    return None if isinstance(found, Unfaulted) else (found, count)


def _reach_of(function: Any, args: tuple[Any, ...]) -> Reach:
    others = [each for each in args if not isinstance(each, Tensor)]
    return Reach.thorough(function, function.forward, function.backward, others)


def _node_of(returned: Any) -> tuple[Any, list[int | None]]:
    """The call's node, and for each result the place of its gradient among those it is given."""
    results = returned if isinstance(returned, tuple) else (returned,)
    nodes = [each.grad_fn if isinstance(each, Tensor) else None for each in results]
    node = next((each for each in nodes if isinstance(each, autodiff.PythonNode)), None)
    pairs = zip(results, nodes, strict=True)
    return node, [result.output_nr if node and own is node else None for result, own in pairs]


def _note(
    call: _Call, args: tuple[Any, ...], returned: Any, probed: tuple[slopes.Probe, int] | None
) -> None:
    node, places = _node_of(returned)
    if node is None:
        return
    node.metadata[_CALL] = call
    # A forward that has state beyond reach has measured some other function.
    if probed is not None and slopes.are_close(slopes.results_in(returned), probed[0].results):
        node.register_hook(_Comparison(call.function, args, places, *probed))


class _Comparison:
    """A node's hook. It must not refer to its node, which would then live for ever."""

    def __init__(
        self,
        function: Any,
        args: tuple[Any, ...],
        places: list[int | None],
        probe: slopes.Probe,
        count: int | None,
    ) -> None:
        self._function, self._places, self._count = function, places, count
        self._probe: slopes.Probe | None = probe
        self._positions = [n for n, each in enumerate(args) if isinstance(each, Tensor)]
        self._weights = frozenset(n for n in self._positions if type(args[n]) is torch.nn.Parameter)
        self.outcome: Mistake | Unfaulted = Unfaulted.NOT_MEASURABLE

    def __call__(self, grad_in: tuple[Any, ...], grad_out: tuple[Any, ...]) -> None:
        probe, self._probe = self._probe, None
        if probe is None or (self._count is not None and not recording.active):
            return
        with contained("checking a custom backward"), quiet():
            node, run = autodiff.current_node(), current_pass()
            incoming = [None if place is None else grad_out[place] for place in self._places]
            returned = dict(zip(self._positions, grad_in, strict=True))
            if not all(each is None or slopes.is_float(each) for each in (*incoming, *grad_in)):
                return  # sparse, or one of a batch of gradients
            # `grad` does not ask for the gradients that lead to none of its inputs.
            asked = {
                position: slope
                for position, slope in probe.slopes.items()
                if returned[position] is not None or not (run and run.inputs)
            }
            claim = Claim(incoming, returned, self._weights)
            self.outcome = compare(probe._replace(slopes=asked), claim)
            training = current()
            if isinstance(self.outcome, Mistake) and self._count and not training.disagreement:
                held = Gradients(tuple(map(evidence, grad_in)), tuple(map(evidence, grad_out)))
                training.disagreement = Disagreement(
                    node, self._function, self.outcome, self._count, held
                )


dynamo.hide(_Comparison.__call__)


def _seed_for(result: Tensor, known: object) -> Tensor:
    """The gradient that the node really got, if that was kept and says something."""
    if isinstance(known, Tensor) and known.isfinite().all() and known.any():
        return known
    return torch.randn_like(result)


def check_node(graph: TorchGraph, node: Any) -> Finding | Unfaulted:
    """For `gradcheck` at the prompt. It raises `CannotRerunError` if the inputs are gone."""
    if (call := node.metadata.get(_CALL)) is None:
        return Unfaulted.NOT_CUSTOM
    args, kwargs = rebuilt(call.arguments)
    apply, reach = unpatched_apply(call.function, kwargs), _reach_of(call.function, args)
    with session.paused(), ExitStack() as undo:
        call.modes.enter(undo, caches_casts=False)
        if isinstance(probe := slopes.probe(apply, args, reach), Unfaulted):
            return probe
        undo.enter_context(isolated(reach))
        args = tuple(each.clone() if slopes.is_float(each) else each for each in args)
        returned = apply(*args)
        again, places = _node_of(returned)
        with quiet():
            if again is None or not slopes.are_close(slopes.results_in(returned), probe.results):
                return Unfaulted.NOT_REPEATABLE
        again.register_hook(comparison := _Comparison(call.function, args, places, probe, None))
        results = returned if isinstance(returned, tuple) else (returned,)
        roots = {n: each for each, n in zip(results, places, strict=True) if n is not None}
        known = graph.grads(graph.node(node))
        seeds = [_seed_for(each, known.grad_out[n] if known else None) for n, each in roots.items()]
        torch.autograd.backward(list(roots.values()), seeds)
    if isinstance(comparison.outcome, Unfaulted):
        return comparison.outcome
    return wrong_gradient.finding_of(graph, node, call.function, comparison.outcome, None)
