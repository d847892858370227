"""Advice drawn from what a backend saw at the culprit."""

from ..model import Clue, Kind


def advise(framework: str, kind: Kind, clue: Clue) -> str | None:
    return None
