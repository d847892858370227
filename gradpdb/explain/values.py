"""The words for a NaN or an inf: its events, its arrival, and its cause in the summary."""

import cmath

from ..model import Stop
from ..model.findings import values as v
from ..model.findings.finding import Event, Finding
from .words import (
    at,
    bad,
    derivative_words,
    glimpse,
    listed,
    number,
    numbers,
    op_at,
    told_apart,
    where,
)

#: A gradient above this is worth mentioning as a part of the cause.
_HUGE = 1e15
_MOST_ARGUMENTS = 4
_WAYS_OUT = {
    "number": "become a Python number",
    "numpy": "be handed to numpy",
    "text": "be printed",
    "file": "be saved",
    "integer": "be cast to an integer",
}


def headline(arrival: v.Arrival, order: int) -> str:
    value = bad(arrival.value)
    match arrival.place:
        case "exception":
            return f"{_a(value)} made the program raise {arrival.detail}"
        case "exit":
            return f"{_a(value)} made the program exit with status {arrival.detail}"
        case "departure":
            return f"{_a(value)} was about to {_WAYS_OUT[arrival.detail]}"
        case "question":
            return f"that value holds {value}"
        case "gradient" | "inner gradient" if order > 1:
            return f"the {derivative_words(order)} became {value}"
        case "gradient":
            return f"a gradient became {value}"
        case "inner gradient":
            return f"an inner gradient became {value}"
    return f"{_place(arrival)} is {value}"


def _a(value: str) -> str:
    return f"an {value}" if value == "inf" else f"a {value}"


def cause(finding: Finding) -> str:
    """What follows the headline when there is a culprit."""
    culprit = finding.culprit
    assert culprit is not None
    birth = next(each for each in finding.events if isinstance(each, v.BadValue))
    match culprit:
        case _ if isinstance(birth, v.Entered | v.Found):
            words = "because of data that came in bad"
            if birth.name is not None:
                words += f": {birth.name} held {bad(birth.value)}{at(birth.index)}"
        case v.Uninitialised():
            words = "because uninitialised memory was used"
        case v.Seeded(name=name):
            words = f"because {name or 'the gradient handed to the backward call'} was not finite"
        case v.Summed():
            words = "when two finite gradients were added"
        case v.Hooked():
            words = f"starting in a hook on the result of {culprit.op}"
        case v.Made(numpy_said=str()):
            words = (
                f"starting in {culprit.op}, in code that {finding.framework.name} does not trace"
            )
        case v.Made(earlier=True):
            words = f"starting earlier in {culprit.op}"
        case _ if is_in_derivative(culprit):
            words = f"starting in {_which_derivative(culprit, finding)} of {culprit.op}"
        case _:
            words = f"starting in {culprit.op}"
    if isinstance(culprit, v.Made) and (outside := culprit.out_of_range):
        words += f", whose index {outside.index} is out of range for size {outside.size}"
    if finding.position:
        words += ", at " + ", ".join(f"{unit} {number}" for unit, number in finding.position)
    for event in finding.events:
        if isinstance(event, v.Fetched):
            words += (
                f", in sample{'s' * (len(event.samples) > 1)} {listed(map(str, event.samples))}"
            )
    if isinstance(arrival := finding.symptom, v.Arrival) and arrival.noticed_by == "optimizer":
        words += ", after the backward pass"
    return f", {words}"


def _which_derivative(culprit: Event, finding: Finding) -> str:
    order = culprit.order if isinstance(culprit, v.BadValue) else finding.order or 1
    place = finding.symptom.place if isinstance(finding.symptom, v.Arrival) else ""
    is_in_headline = order > 1 and order == finding.order and place.endswith("gradient")
    return "that" if is_in_headline else f"the {derivative_words(order)}"


def is_in_derivative(event: Event) -> bool:
    match event:
        case v.Derivative() | v.InRule() | v.Turned(in_derivative=True) | v.BadValue(formula=str()):
            return True
    return False


def last_step(arrival: v.Arrival) -> Stop:
    value, targets = bad(arrival.value), listed(map(_target, arrival.targets))
    if arrival.noticed_by == "optimizer":
        what = f"the {value} was in {targets} when the gradients were to be used"
        return Stop("optimizer.step", what, arrival.site)
    if arrival.noticed_by == "detect_anomaly":
        what = f"detect_anomaly stopped the pass at {arrival.node_name}"
    elif arrival.place == "exception":
        what = f"the {value} reached {where(arrival.site)}, where {arrival.detail} was raised"
    elif arrival.place == "exit":
        what = f"the {value} reached the check that led to the exit at {where(arrival.site)}"
    elif arrival.place == "departure":
        what = f"at {where(arrival.site)}, the {value} was about to {_WAYS_OUT[arrival.detail]}"
    elif arrival.place == "question":
        what = f"the {value} is in the value that you asked about"
    elif arrival.place in ("value", "tangent"):
        what = f"the {value} reached {_place(arrival)} that forward mode gave at "
        what += where(arrival.site)
    elif arrival.place == "loss" and targets:
        what = f"the {value} reached the loss, and from there {targets}"
    else:
        what = f"the {value} reached {targets or _place(arrival)}"
    is_backward = arrival.place not in ("exception", "exit", "departure", "question")
    return Stop("backward" if is_backward else arrival.place, what, arrival.site)


def _place(arrival: v.Arrival) -> str:
    match arrival.place:
        case "output" | "inner gradient":
            return "the value that was differentiated"
        case "result":
            return f"the result of {arrival.function}"
        case "gradient":
            return "a gradient"
    return f"the {arrival.place}"


def _target(target: v.Target) -> str:
    if target.name is None:
        return "the gradient of an input"
    forms = {"attribute": "{}.grad", "gradient": "the gradient of {}", "itself": "{}"}
    return forms[target.part].format(target.name)


def sentence(event: Event, finding: Finding) -> str | None:
    """None for an event of another family."""
    match event:
        case v.BadValue():
            chain = [each for each in finding.events if isinstance(each, v.BadValue)]
            words = _of_element(event, event is chain[0], finding.framework.name)
            return words + _shape(event)
        case v.Masked():
            return (
                f"{op_at(event)} left that element out of the loss, but not out of the gradient: "
                "0 times inf or NaN is NaN"
            )
        case v.InRule():
            return f"that is in the derivative rule of {op_at(event)}"
        case v.Iteration():
            shown = [f"{name} = {glimpse(value)}" for name, value in event.arguments.items()]
            given = f" with {', '.join(shown[:_MOST_ARGUMENTS])}" if shown else ""
            loop = f"the {event.op} at {where(event.loop)}"
            return f"iteration {event.number} of {loop} began{given}"
    return None


def _shape(event: v.BadValue) -> str:
    """What the sentence's index is an index into."""
    says_index = not isinstance(event, v.MaybeMade | v.Stored | v.Uninitialised | v.Unexplained)
    match event:
        case v.Written(name=None) | v.Used(name=None) | v.Made(out_of_domain=True) | v.Fetched():
            says_index = False
        case v.Made(from_nothing=True):
            says_index = False
    if not (says_index and event.index and len(event.index) == len(event.shape)):
        return ""
    words = f"shape {list(event.shape)}"
    if event.heads:
        row, head = divmod(event.index[0], event.heads)
        words += f": row {row} of the batch, head {head}"
    return f" ({words})"


def _of_element(event: v.BadValue, is_birth: bool, framework: str) -> str:
    op, place = _title(event), where(event.site)
    value, there = bad(event.value), at(event.index)
    match event:
        case v.Made():
            return _made(event)
        case v.MaybeMade():
            return f"{op} gave {value}; its operands were not kept, and may have been bad already"
        case v.Written(name=str()):
            return f"{event.name} holds {value}{there}, which was written on purpose"
        case v.Written():
            return f"{value} was written on purpose at {place}"
        case v.Entered(name=str()):
            return (
                f"{event.name} already held {value}{there} when it entered {framework} at {place}"
            )
        case v.Entered():
            return f"the data that entered {framework} at {place} already held {value}{there}"
        case v.Found():
            data = "data that" if event.name is None else f"{event.name}, which"
            return f"{op} was the first to use {data} came in with {value}{there}"
        case v.Uninitialised():
            return f"{op} gave uninitialised memory, which held {value}"
        case v.Updated():
            given = (
                ""
                if event.gradient is None
                else f", where its gradient was {number(event.gradient)}"
            )
            return f"{op} wrote {value} into a parameter{there}{given}"
        case v.Opaque():
            return f"{op} gave {value}{there}, in code that gradpdb cannot see into"
        case v.Received() if is_birth:
            return f"{op} communicated with other ranks, and gave {value}{there}"
        case v.Received():
            return f"{op} passed that {value} on to every rank"
        case v.BadWeight():
            return f"{event.name} held {value} before the step"
        case v.Derivative():
            return _derivative(event, is_birth)
        case v.Summed():
            terms = f" ({numbers(event.operands, ' + ')})" if event.operands else ""
            return f"{op} gave a finite gradient, whose sum with others{there} overflowed{terms}"
        case v.Hooked():
            return f"a hook on the result of {op} turned a finite gradient into {value}{there}"
        case v.Seeded():
            what = (
                f"{event.name} given" if event.name else "the gradient handed to the backward call"
            )
            return f"{what} at {place} held {value}{there}"
        case v.Unexplained(at_node=True):
            return f"the gradient that reached {op} was {value} already"
        case v.Unexplained():
            return f"the backward call at {place} left {value} in a gradient"
        case v.Turned():
            return _turned(event)
        case v.Used(name=str()):
            return f"{op} used that {value}, which was in {event.name}{there}"
        case v.Used():
            return f"{op} used that {value}"
        case v.Fetched():
            samples = f"sample{'s' * (len(event.samples) > 1)} {listed(map(str, event.samples))}"
            return f"the loader at {place} gave that {value} in {samples} of its dataset"
        case v.Returned():
            return f"that {value} had left {framework}, and came back at {place}{there}"
        case v.Stored():
            return f"{op} wrote that {value} into another tensor"
    raise TypeError(f"no sentence for {type(event).__name__}")


def _title(event: v.BadValue) -> str:
    if event.formula:
        return f"{event.formula} in the {derivative_words(event.order)} of {op_at(event)}"
    return f"{event.part} inside {op_at(event)}" if event.part else op_at(event)


def _made(event: v.Made) -> str:
    op, value, there = _title(event), bad(event.value), at(event.index)
    gave = f"gave {value}" + (f" in {event.dtype}" if event.dtype else "")
    if event.numpy_said:
        return f"{op} made it; numpy said: {event.numpy_said}"
    if outside := event.out_of_range:
        index = f"index {outside.index}, which is out of range for an axis of size {outside.size}"
        return f"{op} got {index}, and filled in {value}{there}"
    if event.out_of_domain:
        return f"{op} gave {value}, its answer to operands outside its domain"
    if event.from_nothing:
        return f"{op} was given no elements, and gave {value}"
    if got := numbers(event.operands):
        return f"{op} got {got}{there} and {gave}"
    operands = "finite operands"
    if event.between is not None:
        low, high = told_apart(event.between)
        operands += f", all {low}" if low == high else f" between {low} and {high}"
    return f"{op} gave {value}{there}{f' in {event.dtype}' * bool(event.dtype)}, from {operands}"


def _derivative(event: v.Derivative, is_birth: bool) -> str:
    op, value, there = _title(event), bad(event.value), at(event.index)
    got = numbers(event.operands)
    # After a bad forward value, finite operands would only distract from it.
    telling = is_birth or not all(each is None or cmath.isfinite(each) for each in event.operands)
    slope = "gradient" if event.order == 1 else derivative_words(event.order)
    if event.higher:
        node = f"{event.higher}, which had {got}" if got else event.higher
        words = f"the {slope} of {op} gave {value}{there}, in {node}"
    elif telling and got:
        words = f"{op} got {got}{there}; its {slope} there is {value}"
    else:
        words = f"the {slope} of {op}{there} is {value}"
    if event.incoming == 0:
        return f"{words}, though the gradient that it was given is 0"
    if event.incoming is not None and abs(event.incoming) > _HUGE:
        return f"{words}, from an incoming {number(event.incoming)}"
    return words


def _turned(event: v.Turned) -> str:
    op, there = _title(event), at(event.index)
    if event.in_derivative:
        how = "multiplied that inf by 0.0" if event.times_zero else "met that inf"
        return f"the derivative of {op} {how}{there}, which gave NaN"
    if event.masked_row:
        return f"{op} got a row that is -inf throughout{there}, and gave NaN"
    return f"{op} got {numbers(event.operands) or 'that inf'}{there} and gave NaN"
