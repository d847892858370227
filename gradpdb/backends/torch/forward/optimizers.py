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
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from ....frames import Snapshot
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
from ..tensors import SMALLEST_HALF, bad_mask, element, floats, kinds_of, quiet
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
        snapshot, pairs = None, []
        with contained("recording an optimizer's step"), quiet():
            snapshot = node_stacks.capture()
            dense = zip(map(floats, params), grads, strict=False)
            pairs = [(param, grad) for param, grad in dense if param is not None]
            weights = [param for param, _ in pairs]
            if weights:
                recording.checks.before_write(weights)
                writes.log(STEP, weights, snapshot)
            if weights and id(weights[0]) not in recording.history.weight_norms:
                reading.when_read(
                    list(starmap(_updated, pairs)), partial(_note_norms, id(weights[0]))
                )
        with own_frames_hidden, dispatch.without_mode(recorder):
            update(*args, **settings)
        with contained("checking an optimizer's step"), quiet():
            if pairs:
                # A deferred check must not keep gradients that the program is about to drop.
                is_late = bool(recording.checks.waiting) or recording.checks.is_deferred(
                    pairs[0][0]
                )
                operands = [(param, _seen(grad) if is_late else grad) for param, grad in pairs]
                then = partial(_settle, operands, settings.get("eps"), snapshot)
                reading.when_read(list(starmap(_updated, pairs)), then)
        return None

    return recorded_update


def _updated(param: Tensor, grad: Tensor | None) -> Tensor:
    """The elements that are checked. A sparse gradient updates only a few rows of a table."""
    part = touched.by_sparse(grad)
    return param if part is None else part.read(param)


def _seen(grad: Tensor | None) -> Sighting | None:
    tensor = floats(grad)
    return None if tensor is None else recording.checks.sightings.of(tensor)


def _note_norms(key: int, norms: list[float]) -> None:
    recording.history.note_weights(key, math.hypot(*norms))


def _settle(
    pairs: list[tuple[Tensor, Tensor | Sighting | None]],
    eps: Any,
    snapshot: Snapshot | None,
    norms: list[float],
) -> None:
    _note_norms(id(pairs[0][0]), norms)
    if not any(getattr(gradient, "is_sparse", False) for _, gradient in pairs):
        recording.history.weights.update(zip((id(each) for each, _ in pairs), norms, strict=True))
    for (param, gradient), norm in zip(pairs, norms, strict=True):
        if not norm < HUGE**2:
            recording.history.note_unusual()
        if (
            math.isfinite(norm)
            or recording.storages.taint_of(param) is not None
            or not kinds_of(param)
        ):
            continue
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
