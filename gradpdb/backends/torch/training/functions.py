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
from ....runtime.faults import contained, say_once
from ..backward.graph import TorchGraph
from ..backward.passes import current_pass
from ..blame import wrong_gradient
from ..compat import autodiff, devices, dispatch, dynamo
from ..compat.custom_functions import unpatched_apply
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


class SeenCall:
    """One call of a custom function. Make it before the forward runs, and `end` it afterwards."""

    def __init__(
        self,
        function: Any,
        given: tuple[tuple[Any, ...], dict[str, Any]],
        modes: Modes,
        caller: FrameType | None,
    ) -> None:
        self._args, apply = given[0], unpatched_apply(function, given[1])
        with quiet():
            self._kept = _Call(function, keep(given, copy=False), modes)
        self._probed = _probe_if_due(function, apply, self._args, caller)

    def end(self, returned: Any, node: Any = None) -> None:
        """Give the node if the results do not have it yet."""
        with quiet():
            if (node := node or _node_of(returned)) is None:
                return
            node.metadata[_CALL] = self._kept
            if self._probed is None:
                return
            probe, count = self._probed
            # A forward that has state beyond reach has measured some other function.
            if slopes.are_close(slopes.results_in(returned), probe.results):
                node.register_hook(_Comparison(self._kept.function, self._args, probe, count))


def is_checkable(function: Any) -> bool:
    if not _is_in_program(function.__module__) or dispatch.in_transform() or dispatch.is_tracing():
        return False
    return not dynamo.is_compiling()


@cache
def _is_in_program(module: str) -> bool:
    return frames.owner_of(getattr(sys.modules.get(module), "__file__", None) or "") != "framework"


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


def _tensors_in(returned: Any) -> list[Tensor]:
    results = returned if isinstance(returned, tuple) else (returned,)
    return [each for each in results if isinstance(each, Tensor)]


def _node_of(returned: Any) -> Any:
    nodes = (each.grad_fn for each in _tensors_in(returned))
    return next((each for each in nodes if isinstance(each, autodiff.PythonNode)), None)


class _Comparison:
    """A node's hook. It must not refer to its node, which would then live for ever."""

    def __init__(
        self, function: Any, args: tuple[Any, ...], probe: slopes.Probe, count: int | None
    ) -> None:
        self._function, self._count = function, count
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
            returned = dict(zip(self._positions, grad_in, strict=True))
            if not all(each is None or slopes.is_float(each) for each in (*grad_out, *grad_in)):
                return  # sparse, or one of a batch of gradients
            # `grad` does not ask for the gradients that lead to none of its inputs.
            asked = {
                position: slope
                for position, slope in probe.slopes.items()
                if returned[position] is not None or not (run and run.inputs)
            }
            claim = Claim(list(grad_out), returned, self._weights)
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
        again = _node_of(returned)
        with quiet():
            if again is None or not slopes.are_close(slopes.results_in(returned), probe.results):
                return Unfaulted.NOT_REPEATABLE
        again.register_hook(comparison := _Comparison(call.function, args, probe, None))
        roots = {each.output_nr: each for each in _tensors_in(returned) if each.grad_fn is again}
        known = graph.grads(graph.node(node))
        seeds = [_seed_for(each, known.grad_out[n] if known else None) for n, each in roots.items()]
        torch.autograd.backward(list(roots.values()), seeds)
    if isinstance(comparison.outcome, Unfaulted):
        return comparison.outcome
    return wrong_gradient.finding_of(graph, node, call.function, comparison.outcome, None)
