"""The words for "don't know": what follows the headline when no line is blamed."""

from ..model.findings import doubts as d
from ..model.findings.doubts import Gap, Mismatch, Obstacle
from ..model.findings.finding import Finding
from ..model.findings.graphs import Disconnected
from .words import exception, line

_GAPS = {
    Gap.NO_OP_MADE_IT: "; no recorded op made it, so where it came from is not known",
    Gap.NOT_KEPT: "; the evidence that was kept does not show which line is to blame",
    Gap.BEGAN_BEFORE_RECORDING: (
        ", but its forward pass began before recording did, so the line is not known"
    ),
    Gap.WRITE_NOT_SEEN: (
        "; the write was not seen (it ran in a backward pass, in compiled or native code, or too "
        "long ago)"
    ),
    Gap.NOT_RECORDING: "; recording is off, so where it came from is not known",
    Gap.FREEING_NOT_SEEN: ", by a call that was not recorded",
}
_NO_CUT = {
    "output": "no cut was seen: perhaps nothing that it is computed from has requires_grad=True",
    "input": "call requires_grad_() on it before computing with it",
    "unused": "no cut was seen: the output may never have been computed from that tensor",
}
_OBSTACLES = {
    Obstacle.UNKNOWN: "gradpdb met an internal error",
    Obstacle.RAISED: "this time it raised {}",
    Obstacle.SPECIAL_ARGUMENT: "it was given a sparse, sharded or otherwise special tensor",
    Obstacle.ARGUMENT_OVERWRITTEN: "one of its arguments has been written to since",
    Obstacle.ARGUMENT_OVER_BUDGET: "one of its arguments was not kept (a larger budget keeps it)",
    Obstacle.ARGUMENT_NOT_KEPT: "one of its arguments was not kept",
    Obstacle.CALL_NOT_KEPT: "that call is too long ago, and was not kept",
    Obstacle.COMMUNICATES: "it communicates with other ranks",
    Obstacle.SHARDED: "its parameters are sharded over the ranks",
    Obstacle.REENTRANT_CHECKPOINT: "it uses reentrant checkpointing",
    Obstacle.OTHER_PATH: "it took another path the second time",
    Obstacle.GRADIENT_BYPASSED_RESULT: "its gradient did not come through what it returned",
    Obstacle.READS_WHAT_IT_OVERWROTE: "it reads a value that it has itself overwritten since",
    Obstacle.NO_VISIBLE_OP: "no op that gradpdb can see made the value",
    Obstacle.DID_NOT_STEP: "this time it did not step the optimizer",
    Obstacle.DONATED: "it was jitted before recording began, and its donated arguments are gone",
    Obstacle.DONATION_KEPT: "its donated arguments are gone (without --keep-donation they stay)",
    Obstacle.PRIVATE_NAME: "this version of JAX has no {}",
    Obstacle.USES_REFS: "it uses refs, which a second run would write to again",
    Obstacle.USES_IO_CALLBACK: "it takes values from io_callback, which would be called again",
    Obstacle.COLLECTIVE_OUTSIDE_MAP: "it uses {} outside a shard_map",
    Obstacle.OUTER_AXIS: "it uses the axis {} of an enclosing shard_map",
    Obstacle.SHARDS_DIVERGE: "its shards reach different collectives",
    Obstacle.UNREDUCED: "it has unreduced shardings",
    Obstacle.TOO_MANY_OPS: "it has more than {} ops",
    Obstacle.TOO_MANY_GIGABYTES: "its values take more than {} GB of temporary files",
    Obstacle.NO_TEMPORARY_FILE: "its values could not be written to a temporary file ({})",
    Obstacle.ITERATION_DIFFERS: "iteration {} of a loop goes bad only when it is compiled",
}
_MISMATCHES = {
    Mismatch.LOSS: "it had another loss",
    Mismatch.GRADIENTS: "other gradients were bad",
    Mismatch.INPUT: "{} had other values",
    Mismatch.STATE: "{} moved on, so it may have had another batch",
}


def obstacle_words(obstacle: Obstacle, detail: str) -> str:
    return _OBSTACLES[obstacle].format(detail)


def reason(finding: Finding) -> str:
    """It begins with the punctuation that joins it to the headline."""
    match doubt := finding.doubt:
        case None:
            return ""
        case d.MissingEvidence(Gap.CUT_NOT_SEEN):
            assert isinstance(finding.symptom, Disconnected)
            return f"; {_NO_CUT[finding.symptom.which]}"
        case d.MissingEvidence(gap):
            return _GAPS[gap]
        case d.SeveralDeparted(lines):
            places = ", ".join(map(line, lines))
            return f"; it is a plain number, which may have come from any of {places}"
        case d.LeafHasHooks(hook):
            first = f" (the first is at {line(hook)})" if hook else ""
            return f" after the graph had computed it finite; that leaf has hooks{first}"
        case d.BornOnAnotherRank(in_earlier_call=True):
            birth = f"such a value was born on rank {finding.born_on} in an earlier backward call"
            return f" through a collective: {birth}"
        case d.BornOnAnotherRank():
            return f" through a collective: the value was born on rank {finding.born_on}"
        case d.InCompiledCode():
            place = f"compiled {doubt.function}, called at {line(doubt.called_at)}"
            return f"; the trail ends in {place}; {_of_compiled(doubt)}"
        case d.CannotInterpret(function, obstacle, detail):
            why = obstacle_words(obstacle, detail)
            return f", but {function} could not be run again op by op: {why}"
        case d.OnlyWhenOptimised():
            return ", but the unoptimised run is finite, so no line is to blame"
        case d.Impure():
            return ", but running it again gave another result, so no line can be named"
    return f", but {_of_replay(doubt)}; the line is not known"


def _of_compiled(doubt: d.InCompiledCode) -> str:
    match doubt:
        case d.EagerRunImpossible():
            why = obstacle_words(doubt.obstacle, doubt.detail)
            return f"it could not be run again eagerly: {why}"
        case d.EagerRunHealthy(ones_for_gradient=True):
            return "run again eagerly with ones for a gradient not kept, that code is healthy"
        case d.EagerRunHealthy(newer_parameters=True):
            return "run again eagerly with the parameters as they are now, that code is healthy"
        case d.EagerRunHealthy():
            return "run again eagerly, that code is healthy"
        case d.HigherDerivativeOfCompiled():
            return "a higher derivative of it is not run again"
        case d.CompiledGraphFreed():
            return "the freed graph cannot be made again"
        case d.CompiledMayHaveWritten():
            return "it may have written the value into a tensor it keeps"
    raise TypeError(f"no sentence for {type(doubt).__name__}")


def _of_replay(doubt: object) -> str:
    match doubt:
        case d.ReplayFailed():
            return "the step could not be run again"
        case d.ReplayWouldConsume(iterators):
            return (
                f"the step was not run again, which would take an item from {', '.join(iterators)}"
            )
        case d.ReplayNeedsOtherRanks():
            return "the step was not run again, since the other ranks would not take part"
        case d.ReplayDiffered(error_type, message):
            raised = f", which raised {exception(error_type, message)}" if error_type else ""
            return f"it did not come back when the step was run again{raised}"
        case d.ReplayWasAnotherStep(what, name):
            return f"when the step was run again, {_MISMATCHES[what].format(name)}"
        case d.SpoiledOutsideStep():
            return "that came after backward, in code that --watch cannot run again"
        case d.UnforeseenBackward():
            return (
                "--watch had not seen this backward call before, and could not run its step again"
            )
    raise TypeError(f"no sentence for {type(doubt).__name__}")
