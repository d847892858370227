"""Watch mode: check each training step cheaply, and record only a step that failed, run again.

Importing this switches nothing on.
"""

from .decorator import decorator
from .step import TrainingStep
from .watcher import Reactions, Watcher

__all__ = ["Reactions", "TrainingStep", "Watcher", "decorator"]
