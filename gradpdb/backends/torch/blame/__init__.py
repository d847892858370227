"""From a symptom and the recorded evidence to a `Finding`: one module for each kind. No English."""

from ..detect import symptoms
from . import cut, errors, freed, inplace, nonfinite
from .places import Verdict

__all__ = ["Verdict", "blame"]


def blame(symptom: symptoms.TorchSymptom) -> Verdict:
    """Call it under `quiet`."""
    match symptom:
        case symptoms.BadValues():
            return nonfinite.of_values(symptom)
        case symptoms.AnomalyRaised():
            return nonfinite.of_anomaly(symptom)
        case symptoms.VersionMismatch():
            return Verdict(inplace.finding_of(symptom))
        case symptoms.GraphFreed():
            return Verdict(freed.finding_of(symptom))
        case symptoms.Unjoined():
            return Verdict(cut.finding_of(symptom))
        case symptoms.NodeRaised():
            return Verdict(errors.of_exception(symptom))
        case symptoms.PredicateFired():
            return Verdict(errors.of_predicate(symptom))
    raise TypeError(f"no rule of blame for {type(symptom).__name__}")
