"""Symptoms and events that only watch mode or a job of several ranks has."""

from dataclasses import dataclass

from .finding import Event, Symptom
from .values import Number


@dataclass(eq=False, kw_only=True)
class WeightsWereBad(Symptom):
    """A watched step failed because a weight already held NaN or inf."""

    name: str
    value: Number
    step: int
    #: Whether this very step made an update before it failed.
    updated: bool
    #: How many of the weight's elements are bad, of how many, and the first of them.
    count: int
    size: int
    index: tuple[int, ...]
    #: The other weights that are bad.
    others: tuple[str, ...] = ()
    #: For each optimizer whose state for this weight is bad too: its class, and the keys.
    states: tuple[tuple[str, tuple[str, ...]], ...] = ()


@dataclass(eq=False, kw_only=True)
class BadOnAnotherRank(Symptom):
    """The ranks check a watched step together, and the bad value is not on this one."""


@dataclass(eq=False, kw_only=True)
class StoppedByRank(Symptom):
    """This rank has seen nothing itself, but cannot go on without the one that failed."""

    #: That rank's own summary, to be quoted as it is.
    quote: str


@dataclass(eq=False, kw_only=True)
class OnAnotherRank(Event):
    """The cause, as the rank that saw it has told it."""

    rank: int
    quote: str


@dataclass(eq=False, kw_only=True)
class CameByCollective(Event):
    """A collective brought another rank's value here."""
