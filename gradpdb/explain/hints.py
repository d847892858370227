"""Advice drawn from what a backend saw at the culprit. No matching rule, no hint.

`Finding.facts` may hold the following, of which those that its events show are added here:

- `masked`: the bad element's gradient was 0, because a `where` or a mask left it out
- `masked-row`: softmax got a row that is -inf throughout
- `zero-result`: the op's result holds a zero
- `empty`: an operand has no elements
- `one-sample`: a spread was taken of a single sample
- `repeated-values`: two eigenvalues or singular values are equal
- `tiny-epsilon`: a constant near the op is too small for its dtype
- `exploding`: the gradient was already huge when it reached the op
- `after-std`, and so on for other ops: that op made one of the operands
- `in-kl_div`, and so on: the op ran inside that function of `torch.nn.functional`
- `weights-jumped`: the last updates made the weights many times larger
- `no-targets`: every target of a loss is the one to ignore
- `smoothed-mask`: label smoothing gave weight to a class whose logit is -inf
- `higher-order`: a derivative of the op's derivative failed
- `data`, `uninitialised`, `sum`: how the value was born
- `weight`, `between-backwards`, `carried-state`, `reused`, `shared`: how a graph was used again
- `detach`, `item`, `rewrap`, `integer`, `no-grad`, `gradient`: how a graph was cut
- `parameter`, `sample`, `checkpoint`: making a parameter, `sample` or a checkpoint cut it
- `grad`: the call that freed a graph was `grad`
- `no-derivative`, `once-differentiable`: why a derivative is missing
- `replaced`, `cleared`, `zeroed-flat` and so on, as `Zeroed.how`: why a parameter has no gradient
- `wrong-order` and so on, as `Disagreed.how`; `grew-value` and so on, as `Grew.what`
- `underflow`: numpy was set to raise when a number rounds to zero, and did
"""

from ..model.findings import doubts, graphs, values
from ..model.findings.context import WeightsWereBad
from ..model.findings.finding import Event, Finding
from .hint_rules import RULES, Clue
from .training_hints import TRAINING_RULES
from .values import is_in_derivative

_FACT_OF: dict[type[Event], str] = {
    values.Uninitialised: "uninitialised",
    values.Summed: "sum",
    values.Masked: "masked",
}


def advise(finding: Finding) -> str | None:
    if finding.culprit is None:
        return _without_culprit(finding)
    clue, framework = _clue(finding, finding.culprit), finding.framework
    for rule in (*RULES, *TRAINING_RULES):
        if finding.kind in rule.kinds and rule.matches(clue):
            text = rule.with_numpy_names if framework.numpy_names else ""
            names = {"xp": framework.array_module, "op": clue.op, "name": clue.name or "state"}
            return (text or rule.advice).format(**names)
    return None


def _clue(finding: Finding, culprit: Event) -> Clue:
    facts = {*finding.facts, *(_FACT_OF.get(type(each), "") for each in finding.events)} - {""}
    birth = next((each for each in finding.events if isinstance(each, values.BadValue)), None)
    if isinstance(birth, values.Entered | values.Found):
        facts.add("data")
    if isinstance(culprit, values.InRule):  # the advice is about the op inside the rule
        culprit = next(each for each in finding.events if isinstance(each, values.BadValue))
    op = culprit.op.rstrip("_")
    op = "a" + op.removeprefix("arc") if op.startswith("arc") else op
    clue = Clue(op, is_in_derivative(culprit), losses=finding.losses)
    match culprit:
        case values.BadValue():
            known = [_real(each) for each in culprit.operands if each is not None]
            # A higher derivative's operands are those of a formula, not of the user's line.
            are_own = len(known) == len(culprit.operands) and "higher-order" not in facts
            operands = tuple(known) if are_own else ()
            clue = clue._replace(
                operands=operands, result=_real(culprit.value), dtype=culprit.dtype
            )
            if isinstance(culprit, values.Made) and culprit.from_nothing:
                facts.add("empty")
            if isinstance(culprit, values.Summed) and culprit.dtype != "float16":
                facts.add("exploding")
            if isinstance(culprit, values.Turned) and culprit.masked_row:
                facts.add("masked-row")
        case graphs.Reused():
            clue = clue._replace(name=culprit.variable or "")
            facts.add(culprit.freed.function)
        case graphs.Freed():
            facts |= {"shared", culprit.function}
        case graphs.Cut():
            facts.add(culprit.how)
    return clue._replace(facts=frozenset(facts))


def _real(number: values.Number) -> float:
    return float(abs(number) if isinstance(number, complex) else number)


def _without_culprit(finding: Finding) -> str | None:
    match finding.symptom, finding.doubt:
        case WeightsWereBad(step=1, updated=False), _:
            return "check the checkpoint or the initialisation that the weights came from."
        case WeightsWereBad(), _:
            return (
                "check the learning rate, the optimizer's eps in half precision, and code that "
                "writes to the weights. gradpdb.record() around these steps names the line."
            )
        case _, doubts.EagerRunHealthy(other_random_numbers=True):
            return (
                "This code draws random numbers, and inductor draws other ones than eager does. "
                "With torch._inductor.config.fallback_random = True, both draw the same."
            )
        case _, doubts.OnlyWhenOptimised():
            return (
                "the compiler fuses and reorders ops, which changes rounding: clamp what must not "
                "cross zero before a sqrt, log or division."
            )
        case _, doubts.Impure():
            return "make the function pure: pass random keys and changing state as arguments."
    return None
