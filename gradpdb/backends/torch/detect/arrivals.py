"""Did a non-finite value arrive?

It arrives in the value that backward is called on, in a leaf's gradient, or in a result of `grad`.
"""

import math
import operator
from functools import partial, reduce
from typing import Any

from torch import Tensor

from ....model.findings import values as v
from ..backward.passes import Pass
from ..compat import autodiff, c10d
from ..provenance import reading, taint
from ..record.links import Link
from ..record.recording import recording
from ..record.taints import BadTensor, Part
from ..tensors import INF, NAN, all_kinds_of, floats, floats_of
from . import scaler
from .symptoms import BadValues, PredicateFired


def check_roots(run: Pass) -> None:
    """Before the pass. Call it under `quiet`."""
    if run.is_nested:
        return  # what a nested pass starts from may yet be masked
    for root, seed in zip(run.roots, run.seeds, strict=False):
        if (tensor := floats(seed)) is None or not (edge := run.edge_of(root)):
            continue
        if recording.checks.waiting:  # it matters only if a gradient turns out bad
            run.flow.unread_seeds.append((edge, tensor))
        else:
            reading.when_read([tensor], partial(_seed, run, edge, tensor))
    roots = [(root, tensor) for root in run.roots if (tensor := floats(root)) is not None]
    reading.when_read([tensor for _, tensor in roots], partial(_roots, run, roots), signed=True)


def check_gradients(run: Pass, results: Any) -> None:
    """After the pass. A healthy one costs one fused norm. Call it under `quiet`."""
    owners, gradients = run.inputs, list(results or ())
    if run.accumulates:
        named = [each for each in run.inputs if isinstance(each, Tensor)]
        owners = named or [node.variable for node in run.leaves.values()]
        owners = [each for each in owners if each.is_leaf or each.retains_grad]
        gradients = [each.grad for each in owners]
    dense = list(zip(owners, floats_of(gradients), strict=True))
    if run.accumulates and type(None) in map(type, gradients):
        pairs = zip(owners, gradients, strict=True)
        dense += _shards_of([leaf for leaf, grad in pairs if grad is None])
    tensors = [tensor for _, tensor in dense if tensor is not None]
    reading.when_read(tensors, partial(_gradients, run, dense))


def symptom_of(run: Pass) -> BadValues | PredicateFired | None:
    """Once a pass has ended and its checks have been read. Call it under `quiet`."""
    if (fired := run.first_fired()) is not None:
        return PredicateFired(fired.graph(), fired.fired)

    def failing(found: list[BadTensor]) -> list[BadTensor]:
        fails = run.options.fails
        return [each for each in found if fails(each.kinds & NAN > 0, each.kinds & INF > 0)]

    roots, gradients = failing(run.bad_roots), failing(all_gradients(run))
    if not roots and not gradients:
        return None
    loss_kinds = reduce(operator.or_, (each.kinds for each in roots), 0)
    if scaler.is_excused(run.scale, loss_kinds, bool(gradients)):
        return None
    exhausted = run.scale is not None and float(run.scale) <= 1
    if run.bad_roots:
        return BadValues(run.graph(), "loss", roots or run.bad_roots, run.call, False, exhausted)
    return BadValues(run.graph(), "gradient", gradients, run.call, run.accumulates, exhausted)


def _bad(run: Pass, owner: Any, tensor: Tensor | None, kinds: int, parts: list[Part]) -> BadTensor:
    edge = run.edge_of(owner)
    return BadTensor(owner, edge[0] if edge else None, tensor, kinds, parts)


def _shards_of(leaves: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """FSDP moves a leaf's gradient to a sharded twin: each leaf, with this rank's part of it."""
    twins = c10d.sharded_parameters() if leaves else {}
    pairs = [(leaf, floats(twins[id(leaf)].grad)) for leaf in leaves if id(leaf) in twins]
    return [(leaf, shard) for leaf, shard in pairs if shard is not None]


def _seed(run: Pass, edge: Any, tensor: Tensor, norms: list[float]) -> None:
    run.flow.is_alert |= not norms[0] < 1e6
    if not math.isfinite(norms[0]):
        run.flow.seed(edge, tensor)


def _roots(run: Pass, roots: list[tuple[Any, Tensor]], norms: list[float]) -> None:
    if roots and all(tensor.numel() == 1 for _, tensor in roots):
        run.loss = norms[0]
    if roots and roots[0][1].numel() == 1 and run.scale is None and not run.makes_graph:
        recording.history.note_loss(norms[0], min(run.leaves, default=None))
    for (root, tensor), norm in zip(roots, norms, strict=True):
        # A norm can overflow by itself, so the elements have the last word.
        if not math.isfinite(norm) and (kinds := all_kinds_of(tensor)):
            parts = taint.parts_of(tensor)
            if parts and all(_is_mask(run, tensor, part.link) for part in parts):
                continue
            run.bad_roots.append(_bad(run, root, tensor, kinds, parts))
            for link in [link for part in parts for link in part.link.chain()]:
                if link.snapshot is not None:  # the pass is about to free what autograd holds
                    run.evidence.append(link.snapshot.lasting(large=True))


def is_masked(run: Pass, root: BadTensor) -> bool:
    tensor = root.tensor
    if tensor is None or not root.parts:
        return False
    return all(_is_mask(run, tensor, link) for link, _ in root.parts)


def _is_mask(run: Pass, root: Tensor, link: Link) -> bool:
    """Masked logits are no bad loss, whole or when a Jacobian takes them one by one."""
    return link.innocent and (root.numel() > 1 or (link.what is v.Written and not run.accumulates))


def _gradients(run: Pass, pairs: list[tuple[Any, Tensor | None]], norms: list[float]) -> None:
    if run.accumulates:
        measured = [id(target) for target, tensor in pairs if tensor is not None]
        run.gradient_norms = dict(zip(measured, norms, strict=True))
    if run.flow.window is not None:
        is_finite = math.isfinite(sum(norms))
        if not is_finite and scaler.is_excused(run.scale, 0, True):
            _skipped(run, pairs, norms)
            return
        is_taken = len(norms) < len(pairs) and run.accumulates
        # Only this pass's nodes can tell whether those were handed on to it, and then masked.
        is_bad_inside = any(inner.bad_gradients for inner in run.all_nested())
        is_bad_inside = is_bad_inside and not scaler.is_excused(run.scale, 0, True)
        if (is_taken or is_bad_inside or not is_finite) and not run.bad_roots:
            run.flow.catch_up()
    if math.isfinite(sum(norms)) and not (run.flow.shares or recording.storages.any_tainted()):
        return
    sizes = iter(norms)
    for target, tensor in pairs:
        edge = run.edge_of(target)
        shares = run.flow.shares.get(edge[0], {}).get(edge[1], []) if edge else []
        if tensor is None:
            _taken_away(run, target, shares)
            continue
        size, old = next(sizes), recording.storages.taint_of(tensor)
        if math.isfinite(size) or not (kinds := all_kinds_of(tensor)):
            if old is not None and tensor.nbytes >= tensor.untyped_storage().nbytes():
                recording.storages.set_taint(
                    recording.storages.record_of(tensor.untyped_storage()), None
                )
            continue
        parts = run.flow.arriving(tensor, shares, added=run.accumulates)
        if not parts and old is not None and run.accumulates:
            continue  # it was bad before this pass, and was let through then
        parts = parts or taint.parts_of(tensor)
        of_loss = [Part(part.link) for root in run.bad_roots for part in root.parts][:1]
        stain = parts or of_loss or [Part(Link(v.Unexplained, "backward", run.call, kinds))]
        taint.stain_whole(tensor, stain)
        has_arrived = run.accumulates or not run.is_nested
        found = run.bad_gradients if has_arrived else run.bad_results
        found.append(_bad(run, target, tensor, kinds, parts))


def _skipped(run: Pass, pairs: list[tuple[Any, Tensor | None]], norms: list[float]) -> None:
    """A scaler will skip this step. Following its gradients would take hundreds of host reads."""
    link = Link(v.Unexplained, "backward", run.call, INF, is_scaler_overflow=True)
    given = [(target, tensor) for target, tensor in pairs if tensor is not None]
    for (target, tensor), norm in zip(given, norms, strict=True):
        if not math.isfinite(norm):
            taint.stain_whole(tensor, [Part(link)])
            kinds = NAN if math.isnan(norm) else INF
            run.bad_gradients.append(_bad(run, target, None, kinds, [Part(link)]))


def _taken_away(run: Pass, leaf: Any, shares: list[Any]) -> None:
    """FSDP, or an optimizer that steps inside backward, has already taken this leaf's gradient."""
    if not run.accumulates or autodiff.leaf_hooks(leaf, after=False):
        return
    for share in shares:
        if share.parts:
            tensor = share.held and share.held.tensor()
            link = share.parts[0].link
            run.bad_gradients.append(_bad(run, leaf, tensor, link.kinds, share.parts))
            return


def all_gradients(run: Pass) -> list[BadTensor]:
    """Those of a finished pass and of the passes nested in it."""
    if not run.nested:
        return run.bad_gradients
    found, nested = list(run.bad_gradients), run.all_nested()
    # Reentrant checkpointing makes leaves of its inputs, and hands their gradients on.
    handed_on = run.flow.handed_on.union(*(inner.flow.handed_on for inner in nested))
    for arrival in (each for inner in nested for each in inner.bad_gradients):
        tensor = arrival.tensor
        if tensor is None or (
            id(tensor.untyped_storage()) not in handed_on and all_kinds_of(tensor)
        ):
            found.append(arrival)
    return found
