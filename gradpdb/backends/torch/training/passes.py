"""Around each recorded backward call: log its norms, and measure it when a check needs that."""

import math
from collections.abc import Mapping
from functools import partial
from statistics import median
from typing import Any

import torch

from ....model import Finding
from ..backward.passes import Pass
from ..backward.slot_sizes import SlotSizes, shares_into
from ..blame import spike, wrong_gradient
from ..blame.growth import Gradients, Values, expression_of
from ..blame.zeroed import Zeros
from ..detect import no_gradient
from ..detect.loss_terms import terms_of
from ..detect.spike import FIRST_UPDATES
from ..forward.replacements import Replacements
from ..provenance import reading
from ..record import node_stacks
from ..record.gauges import read
from ..record.history import TapeEntry
from ..record.recording import recording
from ..record.sizes import FAR, Sized
from ..tensors import extremes, floats
from .state import Training, current

#: Weights that no built-in optimizer reports are measured at one backward call in this many.
_WEIGH_EVERY = 8
#: Of the backward calls from one line, these show what is usual; and then one in `_SAMPLE_EVERY`.
SAMPLED_CALLS, _SAMPLE_EVERY = (10, 14, 18), 32


def _counts(run: Pass) -> bool:
    return run.accumulates and not run.is_nested and bool(run.options.checks)


def before(run: Pass) -> None:
    """Call it under `quiet`."""
    if not _counts(run):
        return
    training, checks = current(), run.options.checks
    if training.has_updated:
        training.calls_in_step, training.has_updated = 0, False
    training.calls_in_step += 1
    if "spike" in checks:
        training.terms = terms_of(run.roots)
    # On a device that takes host reads, which a healthy step makes only if a check asks for it.
    is_affordable = "no-gradient" in checks or not (
        recording.checks.waiting or recording.checks.forced
    )
    seeks_zeros = is_affordable and _seeks_zeros(training)
    if seeks_zeros or "spike" in checks:
        run.flow.slots = SlotSizes(seeks_zeros, training.usual.notable_gradients)
    if run.scale is not None:
        reading.when_read([run.scale.tensor], run.scale.note, signed=True)


def _seeks_zeros(training: Training) -> bool:
    """At first, when a zero is new, before a verdict, and otherwise ever more rarely."""
    calls = training.ledger.calls
    if calls == 0 or training.has_new_zeros or (training.zeroed and calls.bit_count() == 1):
        return True
    hungers = (each.hunger for each in training.courses.values())
    return any(each.is_open() and each.updates == no_gradient.UPDATES - 1 for each in hungers)


def _weights_of(run: Pass) -> list[torch.Tensor]:
    leaves = (node.variable for node in run.leaves.values())
    return [each for each in leaves if type(each) is torch.nn.Parameter]


def _dense_weights_of(run: Pass) -> list[torch.Tensor]:
    """Not a table with a sparse gradient, of which the step touches only a few rows."""
    weights = (each for each in _weights_of(run) if floats(each) is each)
    return [each for each in weights if each.grad is not None and not each.grad.is_sparse]


def _note_weights(identities: list[int], norms: list[float]) -> None:
    recording.history.weights.update(zip(identities, norms, strict=True))


def after(run: Pass) -> Finding | None:
    """Once the pass's checks have been read. Call it under `quiet`."""
    training = current()
    disagreement, training.disagreement = training.disagreement, None
    if _counts(run):
        norms = _log(training, run)
        _explain_zeros(training, run)
        if "spike" in run.options.checks and math.isfinite(sum(norms.values())):
            _look_for_growth(training, run, norms)
        recording.sizes.end_of_pass()
    elif run.makes_graph and "no-gradient" in run.options.checks:
        training.differentiated.update(id(each) for each in _weights_of(run) if each.ndim == 1)
    if disagreement is None:
        return None
    node, function, mistake, call, gradients = disagreement
    run.flow.grads[node] = gradients
    return wrong_gradient.finding_of(run.graph(), node, function, mistake, call)


def _log(training: Training, run: Pass) -> Mapping[int, float]:
    """Gives the gradients' norms by the id of each leaf."""
    norms, loss = run.gradient_norms, run.loss
    for inner in run.all_nested():
        norms.update(inner.gradient_norms)
    if run.scale is not None and (scale := float(run.scale)):
        norms = {key: norm / scale for key, norm in norms.items()}
        loss = None if loss is None else loss / scale
    if not recording.history.weights and training.ledger.calls % _WEIGH_EVERY == 0:
        dense = _dense_weights_of(run)
        reading.when_read(dense, partial(_note_weights, list(map(id, dense))))
    weights, recording.history.weights = recording.history.weights, {}
    training.ledger.add(loss, norms, weights)
    middle = run.nodes[len(run.nodes) // 2 :][:1]
    training.stacks = [run.call, *map(node_stacks.own_snapshot, middle)]
    if "no-gradient" in run.options.checks:
        recording.feature(Replacements).clearings.clear()
    if training.ledger.calls.bit_count() == 1 or training.is_undecided():
        training.has_unseen_ops |= run.has_unseen_ops()
    return norms


def _explain_zeros(training: Training, run: Pass) -> None:
    norms, zeroed = run.gradient_norms, training.zeroed
    if not zeroed and len(norms) >= len(run.leaves) and all(norms.values()):
        training.has_new_zeros = False
        return
    for key in [key for key in zeroed if norms.get(key)]:
        del zeroed[key]
    # An input's gradient is nobody's worry, and its id is new at each step.
    weights = {
        *map(id, _weights_of(run)),
        *(k for c in training.courses.values() for k in c.parameters),
    }
    zero = [key for key in run.leaves if not norms.get(key) and key in weights]
    slots = run.flow.slots
    if zero and slots is not None and slots.every_node and not run.bad_roots:
        run.catch_up()
        zeros = Zeros(slots, shares_into(run.nodes))
        zeroed.update({key: zeros.cause_of(run.leaves[key]) for key in zero})
    training.has_new_zeros = not zeroed.keys() >= set(zero)


def _look_for_growth(training: Training, run: Pass, norms: Mapping[int, float]) -> None:
    """The graph and its sizes will be gone by the update, so any spike is explained now."""
    line = expression_of(run.call)
    training.calls_from[line] += 1
    count = training.calls_from[line]
    is_sample = count in SAMPLED_CALLS or count % _SAMPLE_EVERY == 0
    is_sample |= training.is_sampled and training.ledger.calls >= min(SAMPLED_CALLS)
    for course in training.courses.values():
        own = {key: norms[key] for key in course.parameters if key in norms}
        if not (norm := math.hypot(*own.values())):
            continue
        usual = median(course.unclipped) if course.unclipped else course.norms.usual()
        course.unclipped.append(norm)
        is_far = usual is not None and norm > FAR * usual and course.norms.updates >= FIRST_UPDATES
        if not (is_far or course.has_spiked):
            course.suspect = None
            continue
        is_sample = False
        leaf = run.leaves.get(max(own, key=own.__getitem__))
        # Gradients add up, so the calls after a spike have large ones too.
        if leaf is not None and (course.suspect is None or norm > 2 * course.suspect[0]):
            course.suspect = norm, spike.finding_of(_evidence(training, run), leaf)
    if is_sample:
        training.usual.learn(*_sizes_of(run))
    recording.sizes.notable = training.usual.notable_values


def _evidence(training: Training, run: Pass) -> spike.Evidence:
    values, gradients = _sizes_of(run)
    return spike.Evidence(run.graph(), shares_into(run.nodes), gradients, values, training.usual)


def _sizes_of(run: Pass) -> tuple[Values, Gradients]:
    slots, sizes = run.flow.slots, recording.sizes
    assert slots is not None
    run.catch_up()
    slots.catch_up()
    gradients = Gradients(slots, 1.0 if run.scale is None else float(run.scale))
    return Values(sizes.earlier, sizes.ops, _weight_sizes(run)), gradients


def _weight_sizes(run: Pass) -> list[Sized]:
    weights = _dense_weights_of(run)
    ends = read([end for each in weights for end in extremes(each)])
    peaks = map(max, (-low for low in ends[::2]), ends[1::2])
    entries: Any = (TapeEntry(spike.WEIGHT, (), (id(w),), 0, 0, value=w) for w in weights)
    return [Sized(entry, peak, None, None) for entry, peak in zip(entries, peaks, strict=True)]
