"""What sort of thing each operator and each graph node is."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ..compat import autodiff, dispatch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: They fill their result with a number that the program gives.
FILLS = _names("""
    full full_like new_full fill scalar_tensor masked_fill index_fill constant_pad_nd scatter
    fill_diagonal clamp clamp_min clamp_max threshold nan_to_num pad_sequence where
""")
#: They only rearrange elements, dropping none.
RESHAPES = _names("""
    view unsafe_view reshape reshape_alias clone alias squeeze unsqueeze t transpose permute
    expand repeat flip roll lift_fresh contiguous
""")
#: They choose among elements, so they may drop a bad one.
SELECTS = _names("""
    where masked_fill masked_select masked_scatter index index_select index_put index_put_impl
    index_copy index_fill gather scatter take embedding select slice narrow split split_with_sizes
    unbind cat stack constant_pad_nd tril triu diagonal copy copy_slices as_strided nan_to_num
    nansum fill_diagonal slice_scatter select_scatter sort topk
""")
MOVES = RESHAPES | SELECTS
#: They leave the infinities of a mask as they are.
CARRY_MASKS = MOVES | _names("add sub mul div to_copy log_softmax maximum minimum")
#: Their derivatives copy or drop gradients, and cannot spoil one of ordinary size.
TAME = _names("""
    view unsafe_view reshape_alias clone alias squeeze unsqueeze t transpose permute expand select
    slice split split_with_sizes unbind cat stack neg relu add sub sum masked_fill where
""")
#: Their derivatives are sums of products of ordinary numbers.
BOUNDED_SLOPE = _names("""
    mm addmm bmm baddbmm mul mean convolution embedding tanh sigmoid gelu silu leaky_relu softmax
    log_softmax sin cos native_layer_norm native_batch_norm max_pool2d_with_indices avg_pool2d
""")
#: They never read the old content of the tensor that they write.
OVERWRITES = _names("""
    copy fill zero set normal uniform bernoulli random exponential cauchy geometric log_normal
""")
UNINITIALISED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
#: They take only the shape of their tensor argument.
SHAPE_ONLY = UNINITIALISED | _names("""
    zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
""")
BLANKS = _names("zeros ones")
LOGARITHMS = _names("log log2 log10 log1p log_softmax")
#: Data enters torch through these.
ENTRIES = _names("lift_fresh set")
_BOUNDED = _names("relu tanh sigmoid hardtanh abs neg")
_WORKHORSES = _names("""
    mm addmm bmm convolution native_layer_norm native_batch_norm softmax log_softmax sum mean
""")
_PLAIN_ARGUMENT = re.compile(r"(Optional\[)?(List\[)?(int|bool|str|Device)\]*")
_LAYOUT_ONLY = _names("resize resize_as record_stream")


class Op:
    """One overload. The dispatch mode looks this up for every call, so it is all precomputed."""

    def __init__(self, func: Any) -> None:
        self.func = func
        self.call = dispatch.kernel(func)
        self.known = isinstance(func, dispatch.OpOverload)
        schema = dispatch.schema(func) if self.known else None
        namespace, _, label = schema.name.partition("::") if schema else ("", "", func.name())
        #: As shown to the user, such as `add_`.
        self.label: str = label.lstrip("_")
        self.name: str = self.label.rstrip("_")
        tags = func.tags if self.known else ()
        arguments = schema.arguments if schema else ()
        self.argument_names = [argument.name for argument in arguments]
        self.tensor_positions = [
            n for n, each in enumerate(arguments) if str(each.type) == "Tensor"
        ]
        #: For each argument, whether it may be or hold a tensor or a float. Sizes and flags are
        #: most of those of a convolution.
        self.may_be_value: Iterable[bool] = (
            [not _PLAIN_ARGUMENT.fullmatch(str(each.type)) for each in arguments]
            if schema
            else repeat(True)
        )
        self.writes = [
            (position, argument.name)
            for position, argument in enumerate(arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
        self.writes_self = self.writes == [(0, "self")] and len(schema.returns) == 1  # type: ignore[union-attr]
        self.outs = {argument.name for argument in arguments if argument.is_out}
        #: Batch norm updates its running statistics without declaring it.
        self.plain_result = not {"running_mean", "training"} <= set(self.argument_names)
        #: Where it then has the running mean, the running variance and that flag.
        self.statistics_at = [
            self.argument_names.index(name)
            for name in ("running_mean", "running_var", "training")
            if not self.plain_result
        ]
        #: `may_be_value` without those.
        self.may_be_sighted: Iterable[bool] = (
            [
                is_value and n not in self.statistics_at
                for n, is_value in enumerate(self.may_be_value)
            ]
            if self.statistics_at
            else self.may_be_value
        )
        self.is_foreach = self.name.startswith("foreach_")
        self.is_pointwise = torch.Tag.pointwise in tags or self.name in ("to_copy", "dropout")
        self.has_indices = [r.name for r in getattr(schema, "returns", ())] == ["values", "indices"]
        self.is_entry = self.name in ENTRIES
        self.is_detach = self.name == "detach"
        self.is_item = self.name == "local_scalar_dense"
        #: It gives a Python number or truth value.
        self.answers = self.is_item or self.name in ("equal", "allclose")
        self.ranks = self.has_indices or self.name in ("argmax", "argmin", "argsort")
        self.takes_share = self.name in ("to_copy", "mean", "sum")
        self.is_uninitialised = self.name in UNINITIALISED
        #: It makes a tensor for something else to fill.
        self.is_blank = self.name in SHAPE_ONLY | BLANKS
        self.carries_masks = self.name in CARRY_MASKS | FILLS
        self.selects = self.name in SELECTS - {"where", "masked_fill", "cat", "stack", "copy"}
        self.is_cast = self.name == "to_copy"
        self.may_write_part = self.writes_self and self.name.startswith(
            ("index", "scatter", "add", "sub")
        )
        self.may_download = self.name in ("to_copy", "copy")
        self.reads_values = self.name not in SHAPE_ONLY
        is_view = self.known and (func.is_view or self.name == "unsafe_view")
        changes_layout = torch.Tag.inplace_view in tags or self.name in _LAYOUT_ONLY
        #: Collectives finish later, in another thread: their results cannot be read yet.
        self.is_collective = is_collective = "c10d" in namespace
        self.is_checked = self.is_entry or not (is_view or changes_layout or is_collective)
        #: Whether what it writes depends on what was there.
        self.updates = self.is_checked and self.name not in OVERWRITES and not self.outs
        #: Its other results are statistics, which are bad only if the first is.
        self.checks_first_only = self.name.endswith(("layer_norm", "batch_norm", "group_norm"))
        self.keeps_finite = self.name in _BOUNDED
        #: It gives one new tensor or view, and nothing more need be noted of it.
        self.is_usual = self.plain_result and not (
            self.writes or self.is_entry or self.is_detach or self.is_item or is_collective
        )
        #: A check on an accelerator needs nothing of it that cannot wait.
        self.may_be_drafted = not (self.writes or self.is_entry or self.is_uninitialised)
        leaves_tracking = self.known and dispatch.leaves_tracking(func)
        #: With no mode, the ops that its kernel calls would count versions and track views.
        self.tracks_inside = self.is_foreach or (leaves_tracking and dispatch.is_custom(func))
        self.tracks_inside_in_inference = leaves_tracking and namespace == "aten"
        # Such an op reaches the mode only under `inference_mode`, which skips autograd's kernels.
        is_composite = self.tracks_inside_in_inference and dispatch.is_composite(func)
        self.is_simple = (is_view or self.is_pointwise) and not is_composite
        #: On real numbers its kernel has no use for lazy conjugation.
        self.is_simple_if_real = self.name in _WORKHORSES and not is_composite
        #: Torch marks each optimizer's step for the profiler, with ops that touch no tensor.
        self.is_mark = namespace == "profiler"
        self.may_be_idle = self.is_mark or self.is_detach or self.label in ("add_", "ones_like")
        self.can_rerun = namespace == "aten" and torch.Tag.nondeterministic_seeded not in tags


#: By `id`: an overload's own hash is slow. Each entry keeps its overload alive.
table: dict[int, Op] = {}


def describe(func: Any) -> Op:
    op = table[id(func)] = Op(func)
    return op


def written_by(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if op.writes_self and isinstance(args[0], Tensor):
        return [args[0]]
    written: list[Any] = []
    for position, name in op.writes:
        value: Any = args[position] if position < len(args) else kwargs.get(name)
        written += value if type(value) in (list, tuple) else [value]
    return [each for each in written if isinstance(each, Tensor)]


def results_of(op: Op, args: Any, kwargs: dict[str, Any], returned: Any) -> list[Any]:
    """What an op returned and what it wrote to, each once."""
    if op.writes_self and returned is args[0]:
        return [returned]
    results = list(returned) if type(returned) in (list, tuple) else [returned]
    if op.writes:
        results += [t for t in written_by(op, args, kwargs) if all(t is not r for r in results)]
    elif not op.plain_result:
        mean, variance, is_training = op.statistics_at
        if is_training < len(args) and args[is_training]:
            results += args[mean], args[variance]
    return results


def worth_checking(op: Op, results: list[Tensor]) -> list[Tensor]:
    """Of a normalisation's. A running variance, which is last, can overflow all by itself."""
    return results[:1] if op.plain_result or len(results) == 1 else [results[0], results[-1]]


@cache
def forward_name(node_name: str) -> str:
    """`linalg_eigh` for `LinalgEighBackward0`."""
    stem = re.sub(r"Backward\d*$", "", node_name.rpartition("::")[2])
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", stem).lower()


def built_in_name(node: Any) -> str | None:
    """The op whose derivative this is. None for a node whose class many kinds of node share."""
    name = node.name()
    if isinstance(node, autodiff.PythonNode) or type(node).__name__ != name.rpartition(":")[2]:
        return None
    return forward_name(name).removesuffix("_backward")


@cache
def is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return name in ("to_copy", "masked_fill") or any(
        torch.Tag.pointwise in overload.tags for overload in overloads
    )
