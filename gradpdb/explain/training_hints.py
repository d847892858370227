"""The hints for a gradient that is missing, wrong or far too large."""

from collections.abc import Callable

from .hint_rules import Clue, Rule


def _at(fact: str, *ops: str) -> Callable[[Clue], bool]:
    return lambda clue: fact in clue.facts and (not ops or clue.op in ops)


TRAINING_RULES = (
    Rule(
        "detached",
        ("no-gradient",),
        _at("detach"),
        "leave that tensor attached. If those weights are meant to be frozen, call "
        "requires_grad_(False) on them.",
    ),
    Rule(
        "step-function",
        ("no-gradient",),
        _at("zeroed-flat", "round", "floor", "ceil", "trunc", "sign", "sgn"),
        "let the gradient pass straight through: x + ({xp}.{op}(x) - x).detach().",
    ),
    Rule(
        "flat-softmax",
        ("no-gradient",),
        _at("zeroed-flat", "softmax", "log_softmax"),
        "check its dim and the size of its input: a softmax is constant over a single element, "
        "and where one element is far above the rest.",
    ),
    Rule(
        "saturated-clamp",
        ("no-gradient",),
        _at("zeroed-flat", "clamp", "clamp_min", "clamp_max", "hardtanh"),
        "every element is beyond the bounds. Start inside them, or bound the value smoothly, with "
        "sigmoid or softplus.",
    ),
    Rule(
        "dead-units",
        ("no-gradient",),
        _at("zeroed-flat", "relu"),
        "no unit is active. Check the initialisation and the scale of the input, or use "
        "leaky_relu.",
    ),
    Rule(
        "replaced-parameter",
        ("no-gradient",),
        _at("replaced"),
        "build the optimizer after this line, or write the new values into the old parameter with "
        "copy_ under no_grad.",
    ),
    Rule(
        "cleared-too-early",
        ("no-gradient",),
        _at("cleared", "zero_grad"),
        "call zero_grad before backward, or after step.",
    ),
    Rule(
        "gradients-out-of-order",
        ("wrong-gradient",),
        _at("wrong-order"),
        "return one gradient for each argument of forward, in the order of those arguments.",
    ),
    Rule(
        "near-a-pole",
        ("spike",),
        _at("grew-derivative", "log", "log2", "log10", "sqrt", "rsqrt", "reciprocal"),
        "its operand came close to zero. Keep it away, with a larger epsilon or clamp_min.",
    ),
)
