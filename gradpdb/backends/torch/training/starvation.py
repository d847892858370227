"""The no-gradient check: follow an optimizer's first updates, and say why parameters starve."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .... import frames
from ....frames import Snapshot
from ....model import Finding
from ....model.findings.training import Starved
from ..backward.names import Names
from ..blame.no_gradient import Cause, finding_of, outside_the_graph
from ..blame.places import spoken
from ..compat import messages
from ..detect import no_gradient
from ..forward.replacements import Replacements
from ..record import node_stacks
from ..record.recording import recording
from ..tensors import floats, quiet
from .state import Hunger, Training, current


def at_update(training: Training, hunger: Hunger, parameters: list[Tensor]) -> Finding | None:
    """Call it under `quiet`."""
    if not hunger.is_open():
        return None
    hunger.updates += 1
    starving = no_gradient.starving(parameters, hunger.starving)
    hunger.starving = set(map(id, starving))
    hunger.causes = {key: each for key, each in hunger.causes.items() if key in hunger.starving}
    hunger.place = place = node_stacks.capture() if starving else None
    is_last = hunger.updates == no_gradient.UPDATES
    # The tape is short, and a run may end at any time: so causes are looked for early, too.
    if starving and (is_last or hunger.updates.bit_count() == 1):
        for key, cause in causes_of(training, starving).items():
            old = hunger.causes.get(key)
            is_kept = old is not None and old.rank() < cause.rank() and old.snapshot is None
            is_kept |= old is not None and old.is_proven() and cause.snapshot is None
            hunger.causes[key] = old if old is not None and is_kept else cause
            # A bias drops out of a derivative, as of a force from its energy.
            if cause.is_harmless or (cause.how == "unreached" and key in training.differentiated):
                hunger.starving.remove(key)
                del hunger.causes[key]
        starving = [each for each in starving if id(each) in hunger.starving]
        hunger.names = names_of(training, starving, place)
        if any(map(Cause.is_proven, hunger.causes.values())) and hunger not in training.unfinished:
            training.unfinished.append(hunger)
    return _finding(training, hunger, hunger.causes) if is_last and starving else None


def at_end() -> Finding | None:
    """For an optimizer that has not made all its first updates, only a proven cause fails."""
    training = current()
    while training.unfinished:
        hunger = training.unfinished.popleft()
        proven = {
            key: cause
            for key, cause in hunger.causes.items()
            if cause.is_proven() and not training.ledger.was_fed(key)
        }
        if hunger.is_open() and proven:
            return _finding(training, hunger, proven)
    return None


def _finding(training: Training, hunger: Hunger, causes: dict[int, Cause]) -> Finding:
    symptom = Starved(
        names=(), noticed_by="optimizer", optimizer=hunger.optimizer, updates=hunger.updates
    )
    by_name = {hunger.names[key]: causes[key] for key in hunger.names if key in causes}
    optimised = {key for course in training.courses.values() for key in course.parameters}
    last, names = training.ledger.last(), Names().weights(training.stacks)
    fed = [key for key, norm in last.gradients.items() if norm] if last and optimised else []
    loose = (names.get(key) for key in fed if key not in optimised)
    hunger.starving, hunger.causes = set(), {}
    return finding_of(by_name, symptom, hunger.place, tuple(filter(None, loose)))


def causes_of(training: Training, parameters: list[Tensor]) -> dict[int, Cause]:
    """By id, for parameters that have no gradient. Call it under `quiet`."""
    causes, outside = {}, []
    ledger, replacements = training.ledger, recording.feature(Replacements)
    for each in parameters:
        row = ledger.last_reached(id(each))
        if row is not None and row.number <= ledger.calls - training.calls_in_step:
            row = None
        if row is not None and row.gradients[id(each)]:
            causes[id(each)] = _erasure(each, replacements)
        elif id(each) in training.zeroed and (row is not None or each.grad is None):
            causes[id(each)] = training.zeroed[id(each)] or Cause("unseen")
        elif (replaced := replacements.of(each)) is not None:
            facts = frozenset({"replaced"})
            causes[id(each)] = Cause("replaced", replaced.attribute, replaced.snapshot, facts)
        elif row is not None:
            causes[id(each)] = Cause("unseen")
        else:
            outside.append(each)
    if not ledger.calls:
        return causes | dict.fromkeys(map(id, outside), Cause("no-backward"))
    if outside:
        tape = list(recording.history.tape)
        causes |= outside_the_graph(outside, tape, training.calls_in_step)
        is_whole = len(tape) < (recording.history.tape.maxlen or 0) and not training.has_unseen_ops
        for each in outside:
            # A master copy of half-precision weights is given its gradient by hand.
            if causes[id(each)].snapshot is None and not (is_whole and each.grad is None):
                causes[id(each)] = Cause("unseen")
    return causes


def _erasure(parameter: Tensor, replacements: Replacements) -> Cause:
    """The backward call did give it a gradient."""
    facts = frozenset({"cleared"})
    if (snapshot := replacements.clearing_of(parameter)) is not None:
        return Cause("cleared", "zero_grad", snapshot.lasting(), facts)
    if (gradient := floats(parameter.grad)) is not None:
        writes = recording.history.writes_to(id(gradient.untyped_storage()))
        since = [each for each in writes if each.passes == frames.store.passes and each.snapshot]
        if len({each.snapshot.origin() for each in since if each.snapshot}) == 1:
            op, snapshot = since[0].op, since[0].snapshot
            return Cause("cleared", spoken(op, snapshot), snapshot and snapshot.lasting())
    return Cause("removed")


def names_of(
    training: Training, parameters: Iterable[Tensor], place: Snapshot | None
) -> dict[int, str]:
    """By id. No two are the same."""
    names, stacks = Names(), [place, *training.stacks]
    found: dict[int, str] = {}
    replacements = recording.feature(Replacements)
    for number, each in enumerate(parameters):
        name = training.names.get(id(each)) or names.find(each, stacks)
        if (replaced := replacements.of(each)) is not None:
            owner = replaced.owner()
            path = None if owner is None else names.find(owner, stacks)
            name = f"{path}.{replaced.path}" if path else replaced.path
        name = name or f"<unnamed {list(each.shape)}>"
        found[id(each)] = f"{name} #{number}" if name in found.values() else name
    return found


def of_question(value: object) -> Finding | None:
    """For `why` at the prompt. None unless it is a trainable leaf that got no gradient."""
    training = current()
    with quiet():
        if not (isinstance(value, Tensor) and value.is_leaf and value.requires_grad):
            return None
        if not (recording.active and no_gradient.starving([value], None)):
            return None
        cause = causes_of(training, [value])[id(value)]
        if cause.how in ("cleared", "removed") and not _starves(training, value):
            return None  # the next step has begun
        (name,) = names_of(training, [value], None).values()
    return finding_of({name: cause}, Starved(names=(), noticed_by="question"), None)


def _starves(training: Training, parameter: Tensor) -> bool:
    return any(id(parameter) in (c.hunger.names or ()) for c in training.courses.values())


def of_ddp_error(error: BaseException) -> Finding | None:
    """DDP notices at the next forward pass, and gives only the parameters' indices."""
    training = current()
    if messages.UNFINISHED_REDUCTION not in messages.text_of(error):
        return None
    entries = frames.entries_of(error.__traceback__)
    owners: Any = (entry.tb_frame.f_locals.get("self") for entry in reversed(entries))
    ddp = next(
        (o for o in owners if isinstance(o, torch.nn.parallel.DistributedDataParallel)), None
    )
    if ddp is None or (last := training.ledger.last()) is None:
        return None
    with quiet():
        missing = {
            name: each
            for name, each in ddp.module.named_parameters()
            if each.requires_grad
            and id(each) not in last.gradients
            and name not in ddp.parameters_to_ignore
        }
        causes = causes_of(training, list(missing.values()))
    if not missing:
        return None
    by_name = {name: causes[id(each)] for name, each in missing.items()}
    found = finding_of(by_name, Starved(names=(), noticed_by="ddp"), None)
    stack = frames.stack_of_traceback(error.__traceback__)
    return replace(found, call=stack, facts=found.facts | {"ddp"})
