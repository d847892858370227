"""Did a non-finite value arrive?

It arrives in the value that backward is called on, in a leaf's gradient, or in a result of `grad`.
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from . import checks, collectives, history, private, storages, taint
from .passes import Pass
from .taint import Geometry, Part
from .tensors import all_kinds_of, floats


class Arrival(NamedTuple):
    #: The root, the leaf, or the input of `grad`.
    target: Any
    tensor: Tensor
    kinds: int
    #: Empty when no history explains it.
    parts: list[Part]


def check_roots(run: Pass) -> None:
    """Before the pass. Call it under `quiet`."""
    if run.is_nested:
        return  # what a nested pass starts from may yet be masked
    for root, seed in zip(run.roots, run.seeds, strict=False):
        if (tensor := floats(seed)) is not None and (edge := run.edge_of(root)):
            checks.when_read([tensor], partial(_seed, run, edge, tensor))
    roots = [(root, tensor) for root in run.roots if (tensor := floats(root)) is not None]
    checks.when_read([tensor for _, tensor in roots], partial(_roots, run, roots))


def check_gradients(run: Pass, results: Any) -> None:
    """After the pass. A healthy one costs one fused norm. Call it under `quiet`."""
    if not run.accumulates:
        pairs = list(zip(run.inputs, results, strict=True))
    else:
        leaves = [node.variable for node in run.leaves.values()]
        leaves = [each for each in run.inputs if isinstance(each, Tensor)] or leaves
        pairs = [(leaf, leaf.grad) for leaf in leaves if leaf.is_leaf or leaf.retains_grad]
    dense = [(target, floats(grad)) for target, grad in pairs]
    if run.accumulates:
        dense += collectives.shards_of([leaf for leaf, grad in pairs if grad is None])
    tensors = [tensor for _, tensor in dense if tensor is not None]
    checks.when_read(tensors, partial(_gradients, run, dense))


def _seed(run: Pass, edge: Any, tensor: Tensor, norms: list[float]) -> None:
    run.flow.is_alert |= not norms[0] < 1e6
    if norms[0] - norms[0] and all_kinds_of(tensor):
        run.flow.seed(edge, tensor)


def _roots(run: Pass, roots: list[tuple[Any, Tensor]], norms: list[float]) -> None:
    if roots and roots[0][1].numel() == 1 and run.scale is None and not run.makes_graph:
        history.losses.append(norms[0])
    for (root, tensor), norm in zip(roots, norms, strict=True):
        if norm - norm and (kinds := all_kinds_of(tensor)):  # a norm can overflow by itself
            parts = taint.parts_of(tensor)
            if parts and all(_is_mask(run, tensor, part.link) for part in parts):
                continue
            run.bad_roots.append(Arrival(root, tensor, kinds, parts))
            for link in [link for part in parts for link in part.link.chain()]:
                if link.snapshot is not None:  # the pass is about to free what autograd holds
                    run.evidence.append(link.snapshot.lasting(large=True))


def is_masked(run: Pass, root: Arrival) -> bool:
    return bool(root.parts) and all(_is_mask(run, root.tensor, link) for link, _ in root.parts)


def _is_mask(run: Pass, root: Tensor, link: taint.Link) -> bool:
    """Masked logits are no bad loss, whole or when a Jacobian takes them one by one."""
    return link.innocent and (root.numel() > 1 or (link.what == "literal" and not run.accumulates))


def _gradients(run: Pass, pairs: list[tuple[Any, Tensor | None]], norms: list[float]) -> None:
    total = sum(norms)
    if not (total - total or run.flow.shares or storages.any_tainted()):
        return
    sizes = iter(norms)
    for target, tensor in pairs:
        edge = run.edge_of(target)
        shares = run.flow.shares.get(edge[0], {}).get(edge[1], []) if edge else []
        if tensor is None:
            _taken_away(run, target, shares)
            continue
        size, old = next(sizes), storages.taint_of(tensor)
        if not (size - size and (kinds := all_kinds_of(tensor))):
            if old is not None and tensor.nbytes >= tensor.untyped_storage().nbytes():
                storages.set_taint(storages.record_of(tensor.untyped_storage()), None)
            continue
        parts = run.flow.arriving(tensor, shares, added=run.accumulates)
        if not parts and old is not None and run.accumulates:
            continue  # it was bad before this pass, and was let through then
        storage = tensor.untyped_storage()
        parts = parts or taint.parts_of(tensor)
        record = storages.record_of(storage)
        of_loss = [Part(part.link) for root in run.bad_roots for part in root.parts][:1]
        stain = parts or of_loss or [Part(taint.Link("unknown", "backward", run.call, kinds))]
        taint.stain(record, Geometry.of(tensor), storage.nbytes(), stain)
        if run.accumulates or not run.is_nested:
            run.bad_gradients.append(Arrival(target, tensor, kinds, parts))


def _taken_away(run: Pass, leaf: Any, shares: list[Any]) -> None:
    """FSDP, or an optimizer that steps inside backward, has already taken this leaf's gradient."""
    if not run.accumulates or private.leaf_hooks(leaf, after=False):
        return
    for share in shares:
        if share.parts:
            tensor = share.held and share.held.tensor()
            link = share.parts[0].link
            run.bad_gradients.append(Arrival(leaf, tensor, link.kinds, share.parts))
            return


def all_gradients(run: Pass) -> list[Arrival]:
    """Those of a finished pass and of the passes nested in it."""
    found = list(run.bad_gradients)
    for inner in run.nested:
        # Reentrant checkpointing makes leaves of its inputs, and hands their gradients on.
        for arrival in all_gradients(inner):
            tensor = arrival.tensor
            handed_on = tensor is not None and id(tensor.untyped_storage()) in run.flow.handed_on
            if not handed_on and (tensor is None or all_kinds_of(tensor)):
                found.append(arrival)
    return found
