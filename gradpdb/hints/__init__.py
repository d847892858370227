"""Advice drawn from what a backend saw at the culprit. No matching rule, no hint.

`Clue.facts` may hold:

- `masked`: the bad element's gradient was 0, because a `where` or a mask left it out
- `masked-row`: softmax got a row that is -inf throughout
- `zero-result`: the op's result holds a zero
- `empty`: an operand has no elements
- `one-sample`: a spread was taken of a single sample
- `repeated-values`: two eigenvalues or singular values are equal
- `tiny-epsilon`: a constant near the op is too small for its dtype
- `exploding`: the gradient was already huge when it reached the op
- `after-std`, and so on for other ops: that op made one of the operands
- `higher-order`: a derivative of the op's derivative failed
- `data`, `found`, `literal`, `uninitialised`, `sum`, `optimizer`: how the value was born
- `weight`, `between-backwards`, `carried-state`, `reused`, `shared`: how a graph was used again
- `detach`, `item`, `rewrap`, `integer`, `no-grad`, `gradient`: how a graph was cut
- `parameter`, `sample`: it was cut by making a parameter, or by a distribution's `sample`
- `grad`: the call that freed a graph was `grad`
- `no-derivative`, `once-differentiable`: why a derivative is missing
"""

from ..model import Clue, Kind
from .rules import RULES

_MODULES = {"torch": "torch", "jax": "jnp", "autograd": "np"}


def advise(framework: str, kind: Kind, clue: Clue) -> str | None:
    """The advice of the first rule that matches."""
    for rule in RULES:
        if kind in rule.kinds and rule.matches(clue):
            text = rule.advice if framework == "torch" else rule.elsewhere or rule.advice
            return text.format(xp=_MODULES[framework], op=clue.op, name=clue.name or "state")
    return None
