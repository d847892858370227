"""Run one call of a compiled function again without the compiler, recorded op by op."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....frames import Snapshot
from ....model.findings.doubts import CannotRerunError, Obstacle
from ....runtime.patching import patch
from ..backward import engine
from ..backward.graph import TorchGraph
from ..backward.passes import Pass
from ..compat import autodiff, c10d, dispatch, messages
from ..compat.autodiff import BackwardCall
from ..detect import arrivals
from ..forward.op_mode import recorder
from ..record.recording import recording
from ..replay.calls import rebuilt, tensors_in
from ..replay.isolation import isolated
from ..replay.reach import Reach
from ..tensors import quiet
from . import regions
from .regions import Region


class StopRerun(BaseException):
    """Unwinds an eager run that has come as far as it needs to."""


class Rerun:
    """An eager run of a region, on the arguments and in the modes that it had."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._function = region.function()
        if self._function is None or region.arguments is None:
            raise CannotRerunError(Obstacle.CALL_NOT_KEPT)
        self._args, self._kwargs = rebuilt(region.arguments)
        self.reach = Reach.thorough(self._function, self._args, self._kwargs)
        if any(map(c10d.is_sharded, self.reach.objects)):
            raise CannotRerunError(Obstacle.SHARDED)
        #: Whether it drew random numbers.
        self.is_random = False
        self._calls = 0
        self._stop_at = 0
        self._at_stop: Callable[..., None] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Whatever is done in here leaves no trace in the program."""
        was = self.region.surroundings
        assert was is not None
        with ExitStack() as undo:
            undo.enter_context(regions.outside())
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(isolated(self.reach))
            undo.enter_context(frames.store.beneath(self.region.call))
            was.enter(undo)
            engine.attach(engine.Layer.EAGER_RERUN, partial(self._backward, threading.get_ident()))
            undo.callback(engine.detach, engine.Layer.EAGER_RERUN)
            # DDP's forward would make it wait for the gradients of a pass that is not coming.
            parallel = torch.nn.parallel.DistributedDataParallel
            self._divert(undo, parallel, "forward", _without_reducer)
            try:
                yield
            finally:
                self.is_random = was.random.has_torch_drawn()
                recording.checks.flush()

    def _divert(self, undo: ExitStack, owner: object, name: str, own: Callable[..., Any]) -> None:
        """Replace a function for this thread only."""
        usual, thread = getattr(owner, name), threading.get_ident()

        def diverted(*args: Any, **kwargs: Any) -> Any:
            return (own if threading.get_ident() == thread else usual)(*args, **kwargs)

        patch(undo, owner, name, diverted)

    def call(self) -> list[Tensor]:
        """The tensors that it returns."""
        return list(tensors_in(_call(self._function, self._args, self._kwargs)))

    def call_until(self, backward: int, then: Callable[..., None]) -> None:
        """Stop at its nth backward call, and hand that call's roots and arguments to `then`."""
        self._stop_at, self._at_stop = backward, then
        try:
            self.call()
        except StopRerun:
            return
        raise CannotRerunError(Obstacle.OTHER_PATH)

    def _backward(self, thread: int, call: BackwardCall, proceed: Callable[[], Any]) -> Any:
        if threading.get_ident() != thread:
            return proceed()
        self._calls += 1
        if self._calls == self._stop_at and self._at_stop is not None:
            self._at_stop(call.roots, call.seeds, call.inputs)
            raise StopRerun
        if call.accumulates:
            return ()  # with no gradients, optimizers leave the parameters as they are now
        with dispatch.without_mode(recorder):
            return call.run()


def _call(
    function: Callable[..., Any], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    return function(*args, **kwargs)


def _without_reducer(
    parallel: torch.nn.parallel.DistributedDataParallel, /, *args: Any, **kwargs: Any
) -> Any:
    return parallel.module(*args, **kwargs)


def graph_of(outputs: Sequence[Tensor], call: Snapshot | None = None) -> TorchGraph:
    return TorchGraph([each.grad_fn for each in outputs if each.grad_fn is not None], call)


def _leaves_of(roots: Sequence[Tensor]) -> list[Tensor]:
    nodes = graph_of(roots).everything()
    return [node.variable for node in nodes if type(node) is autodiff.AccumulateGrad]


def differentiate(
    roots: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any] = ()
) -> tuple[Pass, Exception | None]:
    """A recorded pass that accumulates nothing, so that DDP's hooks do not run."""
    inputs = inputs or _leaves_of(roots)
    call = BackwardCall(roots, seeds, True, makes_graph=False, inputs=inputs, accumulates=False)
    run = Pass(call)
    run.start(sys._getframe())
    try:
        results = call.run()
    except CannotRerunError:
        raise
    except Exception as error:
        if messages.REENTRANT_CHECKPOINT in messages.text_of(error):
            raise CannotRerunError(Obstacle.REENTRANT_CHECKPOINT) from None
        return run, error
    finally:
        run.stop()
    with quiet():
        arrivals.check_gradients(run, results)
    recording.checks.flush()
    return run, None


frames.mark_root(_call.__code__)
