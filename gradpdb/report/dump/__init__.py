"""Save a failure in one file, and open it again anywhere. docs/dumps.md defines the format."""

from .container import DumpError
from .read import load
from .write import save

__all__ = ["DumpError", "load", "save"]
