"""The trail of a failure leads into compiled code: run that code eagerly, and follow it there."""

from .errors import add_eager_frames, trace_error
from .nonfinite import trace, trace_value

__all__ = ["add_eager_frames", "trace", "trace_error", "trace_value"]
