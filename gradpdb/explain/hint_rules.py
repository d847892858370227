"""The table of hints, most specific first. To add one, add a row and a test that applies it."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from ..model import Kind

_VALUES: tuple[Kind, ...] = ("forward-nonfinite", "backward-nonfinite")
_REUSE: tuple[Kind, ...] = ("freed-graph", "inplace")
_CUT: tuple[Kind, ...] = ("disconnected", "no-gradient")
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm", "hypot", "cdist", "dist", "euclidean_dist")
_POWERS = ("pow", "power", "integer_pow")
_LOGS = ("log", "log2", "log10")
_DIVISIONS = ("div", "divide", "true_divide")


class Clue(NamedTuple):
    """What the rules need to know of a finding's culprit."""

    #: The forward op's plain name, such as `sqrt` or `linalg_eigh`.
    op: str = ""
    #: Whether the op's derivative went wrong, not its value.
    derivative: bool = False
    #: The op's operands at the bad element, in order, where they are known.
    operands: tuple[float, ...] = ()
    #: The value that came out there.
    result: float | None = None
    #: The dtype of that value.
    dtype: str = ""
    #: The losses of the last backward passes, oldest first.
    losses: tuple[float, ...] = ()
    #: The variable concerned, where one is known.
    name: str = ""
    #: Observations that are not numbers; `hints.py` lists them.
    facts: frozenset[str] = frozenset()


class Rule(NamedTuple):
    """When to give one piece of advice."""

    name: str
    kinds: tuple[Kind, ...]
    matches: Callable[[Clue], object]
    #: `{xp}` is the framework's array module, `{op}` the op, `{name}` the variable.
    advice: str
    #: For the frameworks with numpy's names, where the wording differs.
    with_numpy_names: str = ""


def _first(clue: Clue) -> float:
    """The first operand; NaN, which passes no comparison, where it is unknown."""
    return clue.operands[0] if clue.operands else math.nan


def _at_edge(clue: Clue, reached: bool) -> bool:
    """Where the operands were not kept: these derivatives have one place to be infinite."""
    return reached if clue.operands else clue.derivative and "exploding" not in clue.facts


def _has(*facts: str) -> Callable[[Clue], bool]:
    return lambda clue: clue.facts.issuperset(facts)


def _overflowed(clue: Clue) -> bool:
    """Finite, nonzero operands gave inf."""
    infinite = clue.result is not None and math.isinf(clue.result)
    return infinite and all(x != 0 and math.isfinite(x) for x in clue.operands)


def _diverged(clue: Clue) -> bool:
    losses = [loss for loss in clue.losses if math.isfinite(loss)][-3:]
    rising = len(losses) >= 2 and all(b > 1.5 * a > 0 for a, b in pairwise(losses))
    return rising and (len(losses) == 3 or losses[1] > 1e3 * losses[0]) and losses[-1] > 1e3


RULES = (
    Rule(
        "every-target-ignored",
        _VALUES,
        _has("no-targets"),
        "every target in this batch is ignore_index (-100), so the mean is 0 / 0. Skip such a "
        "batch, or find out why nothing is left: truncation may have cut off every answer.",
    ),
    Rule(
        "ctc-input-too-short",
        _VALUES,
        lambda clue: clue.op.endswith("ctc_loss") and clue.result == math.inf,
        "an input is too short for its target, which needs a frame for each label and one more "
        "between equal neighbours. Drop that sample, or pass zero_infinity=True.",
    ),
    Rule(
        "smoothing-over-masked-logits",
        _VALUES,
        _has("smoothed-mask"),
        "label smoothing gives every class some weight, even one whose logit is -inf. Mask with "
        "a finite number such as -1e4, or set label_smoothing=0.",
    ),
    Rule(
        "kl-div-target-in-log-space",
        _VALUES,
        lambda clue: "in-kl_div" in clue.facts and clue.op in ("xlogy", "log") and _first(clue) < 0,
        "kl_div takes its input as log-probabilities and its target as probabilities, and this "
        "target is negative. Pass log_target=True, or the softmax of the target.",
    ),
    Rule(
        "poisson-rate-in-the-wrong-space",
        _VALUES,
        lambda clue: "in-poisson_nll_loss" in clue.facts and clue.op in ("exp", "log"),
        "poisson_nll_loss takes the log of the rate by default, and the rate itself with "
        "log_input=False. Set log_input to match what the model gives.",
    ),
    Rule(
        "masked-row",
        _VALUES,
        _has("masked-row"),
        "leave one position of each row unmasked, or mask with {xp}.finfo(x.dtype).min in place "
        "of -inf.",
    ),
    Rule(
        "unselected-branch",
        _VALUES,
        _has("masked"),
        "mask the input too: 0 times inf or NaN is NaN, even in the branch that is "
        "not selected. Use safe = {xp}.where(mask, x, 1.0), and compute from safe.",
    ),
    Rule(
        "bad-data",
        _VALUES,
        _has("data"),
        "clean or drop the bad rows where they are loaded; {xp}.nan_to_num(x) fills them with 0.",
    ),
    Rule(
        "uninitialised",
        _VALUES,
        _has("uninitialised"),
        "use {xp}.zeros in place of empty, or write every element before it is read.",
    ),
    Rule(
        "diverging",
        _VALUES,
        _diverged,
        "lower the learning rate, or clip the gradients: the loss had been growing at every step.",
    ),
    Rule(
        "large-update",
        _VALUES,
        lambda clue: "weights-jumped" in clue.facts and _overflowed(clue),
        "lower the learning rate, or clip the gradients: the last updates made the weights many "
        "times larger, and {op} overflowed on what they now give.",
    ),
    Rule(
        "tiny-epsilon",
        _VALUES,
        _has("tiny-epsilon"),
        "use an epsilon of 1e-4 or more, or compute this in float32: in float16 anything under "
        "6e-8 rounds to zero.",
    ),
    Rule(
        "mean-of-nothing",
        _VALUES,
        _has("empty"),
        "skip this term when the selection is empty, or use x.sum() / max(x.numel(), 1).",
        "skip this term when the selection is empty, or use x.sum() / max(x.size, 1).",
    ),
    Rule(
        "repeated-values",
        _VALUES,
        _has("repeated-values"),
        "the vectors' gradient divides by the gaps between eigenvalues or singular values, and two "
        "are equal. Add a small diagonal of distinct numbers to the matrix, or use only the "
        "values.",
    ),
    Rule(
        "sqrt-of-zero",
        _VALUES,
        lambda clue: clue.op in ("sqrt", "rsqrt") and _at_edge(clue, _first(clue) == 0),
        "add an epsilon under the root, as in (x + 1e-12).sqrt(); for a length, "
        "torch.linalg.vector_norm has a gradient of 0 at zero.",
        "add an epsilon under the root, as in {xp}.sqrt(x + 1e-12).",
    ),
    Rule(
        "sqrt-of-negative",
        _VALUES,
        lambda clue: clue.op in ("sqrt", "rsqrt") and _first(clue) < 0,
        "keep the argument positive, as in {xp}.sqrt({xp}.clip(x, 1e-12, None)).",
    ),
    Rule(
        "norm-at-zero",
        _VALUES,
        lambda clue: (
            clue.op in _NORMS
            and clue.derivative
            and (clue.facts & {"zero-result", "higher-order"} or _first(clue) == 0)
        ),
        "a norm has no slope at zero: use {xp}.sqrt((x * x).sum(-1) + 1e-12).",
    ),
    Rule(
        "norm-of-zero",
        _VALUES,
        lambda clue: 0 in clue.operands and any(f"after-{op}" in clue.facts for op in _NORMS),
        "that norm is zero: bound it from below, as in x / x.norm().clamp_min(1e-12).",
    ),
    Rule(
        "std-at-zero",
        _VALUES,
        lambda clue: (
            (clue.op == "std" and clue.derivative)
            or ("after-std" in clue.facts and 0 in clue.operands)
        ),
        "the spread is zero there: use {xp}.sqrt(x.var() + 1e-12).",
    ),
    Rule(
        "spread-of-one",
        _VALUES,
        lambda clue: clue.op in ("std", "var") and "one-sample" in clue.facts,
        "the unbiased {op} of one sample is 0 / 0: pass correction=0, or skip such batches.",
    ),
    Rule(
        "pow-at-zero",
        _VALUES,
        lambda clue: clue.op in _POWERS and _at_edge(clue, _first(clue) == 0),
        "keep the base away from zero, as in (x + 1e-12) ** p.",
    ),
    Rule(
        "pow-of-negative",
        _VALUES,
        lambda clue: clue.op in _POWERS and _first(clue) < 0 and not _overflowed(clue),
        "a negative base has no fractional power: use {xp}.sign(x) * abs(x) ** p.",
    ),
    Rule(
        "log-of-zero",
        _VALUES,
        lambda clue: clue.op in _LOGS and _first(clue) == 0,
        "stay in log space (log_softmax, logsumexp), or use {xp}.log({xp}.clip(x, 1e-12, None)).",
    ),
    Rule(
        "log-of-negative",
        _VALUES,
        lambda clue: clue.op in _LOGS and _first(clue) < 0,
        "the argument should not be negative: find out why it is, or bound it with "
        "{xp}.clip(x, 1e-12, None).",
    ),
    Rule(
        "arc-at-one",
        _VALUES,
        lambda clue: (
            clue.op in ("acos", "asin", "arccos", "arcsin", "atanh", "arctanh")
            and _at_edge(clue, abs(_first(clue)) >= 1)
        ),
        "{op} has no finite slope at -1 or 1, and no value beyond: use "
        "{xp}.clip(x, -1 + 1e-6, 1 - 1e-6).",
    ),
    Rule(
        "atan2-at-origin",
        _VALUES,
        lambda clue: (
            clue.op in ("atan2", "arctan2")
            and clue.operands
            and max(map(abs, clue.operands)) < 1e-18
        ),
        "the angle has no slope at the origin: move x off it, as in {op}(y, x + 1e-6).",
    ),
    Rule(
        "exp-overflow",
        _VALUES,
        lambda clue: (
            clue.op in ("exp", "expm1", "exp2") and not clue.derivative and _first(clue) > 0
        ),
        "subtract the maximum before exp, or use the stable form: logsumexp, softmax, softplus or "
        "sigmoid.",
    ),
    Rule(
        "division-by-zero",
        _VALUES,
        lambda clue: clue.op in _DIVISIONS and len(clue.operands) == 2 and clue.operands[1] == 0,
        "the denominator is zero there: add an epsilon to it, as in a / (b + 1e-8).",
    ),
    Rule(
        "zero-times-mask",
        _VALUES,
        lambda clue: (
            clue.op in ("mul", "multiply")
            and 0 in clue.operands
            and any(map(math.isinf, clue.operands))
        ),
        "0 times inf is NaN: replace the infinite entries first, with {xp}.where(mask, x, 0.0), or "
        "mask with a large finite number.",
    ),
    Rule(
        "exploding-gradient",
        ("backward-nonfinite",),
        _has("exploding"),
        "the gradient grew on its way back until it overflowed: make the weights smaller, "
        "normalise each step's state, or detach the state every few steps.",
    ),
    Rule(
        "half-overflow",
        _VALUES,
        lambda clue: clue.dtype == "float16" and ("sum" in clue.facts or _overflowed(clue)),
        "float16 ends at 65504: compute this in float32 or bfloat16, or scale it down.",
    ),
    Rule(
        "carried-state",
        _REUSE,
        _has("carried-state"),
        "detach the state that is carried from step to step, after each backward call: "
        "{name} = {name}.detach(). If it is a running total, start it afresh.",
    ),
    Rule(
        "step-between-backwards",
        ("inplace",),
        _has("weight", "between-backwards"),
        "call optimizer.step() only after the last backward call through this graph, or run the "
        "forward pass again after the step.",
    ),
    Rule(
        "written-weight",
        ("inplace",),
        _has("weight"),
        "change the weight before the forward pass that uses it, or after its backward call.",
    ),
    Rule(
        "written-tensor",
        ("inplace",),
        lambda clue: clue.op,
        "make a new tensor in place of writing (x = x + y, inplace=False, torch.stack), or give "
        "the op that saves it a .clone().",
    ),
    Rule(
        "freed-by-grad",
        ("freed-graph",),
        _has("grad"),
        "pass retain_graph=True to that grad call, or create_graph=True if its result is part of "
        "the loss.",
    ),
    Rule(
        "reused-graph",
        ("freed-graph",),
        _has("reused"),
        "compute that tensor again for each backward call, or .detach() it in the use that "
        "needs no gradient, which may be the earlier one.",
    ),
    Rule(
        "shared-graph",
        ("freed-graph",),
        _has("shared"),
        "add the losses and call backward once, or pass retain_graph=True to the earlier call.",
    ),
    Rule(
        "rewrapped",
        _CUT,
        lambda clue: clue.facts & {"rewrap", "item"},
        "keep the values as tensors: combine them with torch.stack or arithmetic, not through "
        "Python numbers.",
    ),
    Rule(
        "no-create-graph",
        _CUT,
        _has("gradient"),
        "pass create_graph=True to that call, so that its gradients can be differentiated.",
    ),
    Rule(
        "sampled",
        _CUT,
        _has("sample"),
        "use rsample(), which keeps the graph; for a discrete distribution, weight log_prob.",
    ),
    Rule(
        "made-a-parameter",
        _CUT,
        _has("parameter"),
        "pass the computed weights to the functional form, such as F.linear(x, w), or to "
        "torch.func.functional_call.",
    ),
    Rule(
        "no-grad",
        _CUT,
        _has("no-grad"),
        "run it with gradients on; to freeze weights, use requires_grad_(False) on them.",
    ),
    Rule(
        "reentrant-checkpoint",
        _CUT,
        _has("checkpoint"),
        "pass use_reentrant=False to checkpoint: the reentrant one gives no gradient to the "
        "weights inside it unless one of its inputs requires grad.",
    ),
    Rule(
        "integer-result",
        _CUT,
        _has("integer"),
        "use a smooth stand-in: softmax for argmax, sigmoid for a comparison, interpolation "
        "for an index.",
    ),
    Rule(
        "vanished-gradient",
        ("backward-error",),
        _has("underflow"),
        "shorten the chain of steps that the gradient passes through, or let it round to zero with "
        'np.seterr(under="ignore").',
    ),
    Rule(
        "once-differentiable",
        ("backward-error",),
        _has("once-differentiable"),
        "write that backward with differentiable ops, and remove @once_differentiable.",
    ),
)
