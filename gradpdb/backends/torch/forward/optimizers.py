"""Treat the update of a built-in optimizer as one op.

It is hundreds of small ops, all on one line of the program. Watching each would cost more than
the rest of recording, and tell no more. The user's own optimizers are watched op by op.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ....model.findings import values as v
from ....runtime import session
from ....runtime.faults import contained, own_frames_hidden
from ..compat import dispatch
from ..provenance import reading, receipts, taint
from ..provenance.reading import Operand
from ..record import node_stacks, touched
from ..record.history import HUGE
from ..record.holding import evidence
from ..record.links import Link, either
from ..record.patches import patch_eager
from ..record.recording import recording
from ..record.sightings import Sighting
from ..record.taints import Part
from ..tensors import (
    SMALLEST_HALF,
    are_plain_floats,
    bad_mask,
    element,
    floats,
    floats_of,
    kinds_of,
    quiet,
)
from . import writes
from .op_mode import recorder

STEP = "optimizer.step"
#: Each of these modules of `torch.optim` has a function of its own name that does the update.
NAMES = (
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "asgd",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
)


def install(undo: ExitStack) -> None:
    for name in NAMES:
        module = sys.modules.get(f"torch.optim.{name}")
        if module is not None and hasattr(module, name):
            patch_eager(undo, module, name, _as_one_op(getattr(module, name)))


def _as_one_op(update: Callable[..., None]) -> Callable[..., None]:
    names = list(inspect.signature(update).parameters)[:2]

    @functools.wraps(update)
    def recorded_update(*args: Any, **settings: Any) -> None:
        if torch.compiler.is_compiling() or not recording.active or session.pauses:
            return update(*args, **settings)
        given = dict(zip(names, args, strict=False)) | settings
        params, grads = (given.get(name, ()) for name in names)
        noted = None
        with contained("recording an optimizer's step"), quiet():
            noted = _Update(list(params), list(grads), settings.get("eps"))
        with own_frames_hidden, dispatch.without_mode(recorder):
            update(*args, **settings)
        if noted is not None and noted.weights:
            with contained("checking an optimizer's step"), quiet():
                noted.check()
        return None

    return recorded_update


class _Update:
    """One call of an optimizer's function. It is made before the weights are written."""

    def __init__(self, params: list[Any], grads: list[Any], eps: Any) -> None:
        self.snapshot, self.eps = node_stacks.capture(2), eps
        dense = zip(floats_of(params), grads, strict=False)
        pairs = [(weight, grad) for weight, grad in dense if weight is not None]
        self.weights = [weight for weight, _ in pairs]
        self.grads: list[Any] = [grad for _, grad in pairs]
        self.is_sparse = True in [grad is not None and grad.is_sparse for grad in self.grads]
        if self.weights:
            recording.checks.before_write(self.weights)
            writes.log(STEP, self.weights, self.snapshot)
            if id(self.weights[0]) not in recording.history.weight_norms:
                reading.when_read(self._updated(), self._note_norms)

    def check(self) -> None:
        """After the update."""
        updated = self._updated()
        # A deferred check must not keep gradients that the program is about to drop.
        if recording.checks.waiting or recording.checks.is_deferred(self.weights[0]):
            held = None
            if are_plain_floats(self.grads):
                held = recording.checks.drafts.hold(self.grads, self._sight_gradients)
            if held is None:
                self._sight_gradients()
            else:
                self.grads = held
        reading.when_read(updated, self._settle)

    def _sight_gradients(self) -> None:
        seen = recording.checks.sightings.of
        self.grads = [None if each is None else seen(each) for each in floats_of(self.grads)]

    def _updated(self) -> list[Tensor]:
        """The elements that are checked. A sparse gradient updates only a few rows of a table."""
        if not self.is_sparse:
            return self.weights
        parts = zip(self.weights, map(touched.by_sparse, self.grads), strict=True)
        return [weight if part is None else part.read(weight) for weight, part in parts]

    def _note_norms(self, norms: list[float]) -> None:
        recording.history.note_weights(id(self.weights[0]), math.hypot(*norms))

    def _settle(self, norms: list[float]) -> None:
        self._note_norms(norms)
        if not self.is_sparse:
            recording.history.weights.update(zip(map(id, self.weights), norms, strict=True))
        if sum(norms) < HUGE**2:
            return
        recording.history.note_unusual()
        for weight, gradient, norm in zip(self.weights, self.grads, norms, strict=True):
            is_new = not math.isfinite(norm) and recording.storages.taint_of(weight) is None
            if is_new and kinds_of(weight):
                self._stain(weight, gradient)

    def _stain(self, param: Tensor, gradient: Tensor | Sighting | None) -> None:
        snapshot, eps = self.snapshot, self.eps
        given = gradient if isinstance(gradient, Sighting) else floats(gradient)
        bad, operand = bad_mask(param), None if given is None else Operand("gradient", given)
        grad = None if operand is None else operand.get()
        link = Link(v.Updated, STEP, snapshot and snapshot.lasting(), 0).locate(param, bad)
        link.kept.by_name = {"parameter": evidence(param), "gradient": evidence(grad)}
        if grad is not None and link.element.index is not None:
            link.element.incoming = element(grad, link.element.index, param.shape)
            if (earlier := recording.storages.taint_of(grad)) is not None and kinds_of(grad):
                link.what, link.previous = v.Stored, either(earlier.links)
            elif kinds_of(grad) and (received := receipts.link_for(grad.untyped_storage())):
                received.kinds = kinds_of(grad)
                link.what, link.previous = v.Stored, received
        elif operand is not None and (earlier := operand.record.taint) is not None:
            link.what, link.previous = v.Stored, either(earlier.links)
        if param.dtype is torch.float16 and isinstance(eps, float) and 0 < eps < SMALLEST_HALF:
            link.facts.add("tiny-epsilon")
        taint.stain_whole(param, [Part(link, bad)])
