"""The JAX backend: healthy calls stay compiled, and one that fails is run again op by op."""

import os
from contextlib import ExitStack

import jax

from ... import frames
from ...model import Failure, Graph, Node, register_array
from . import arrays, earlier, examine, jitted, private, transforms

# JAX's own messages name the user's lines, and must not take ours for them.
private.hide_from_tracebacks(os.path.dirname(__file__))
private.hide_from_source_info(os.path.dirname(__file__))


def install(undo: ExitStack) -> None:
    frames.add_framework(private.DIRECTORY)
    frames.add_framework(os.path.dirname(private.jaxlib.__file__))
    frames.register_holder(private.ArrayImpl, earlier.hold_array)
    register_array(private.ArrayImpl, arrays.Reader())
    register_array(jax.Array, arrays.Reader())
    undo.callback(earlier.forget)
    undo.callback(examine.forget)
    jitted.install(undo)
    transforms.install(undo)


def explain(error: BaseException) -> Failure | None:
    return None  # JAX's own exceptions are raised while tracing, with the user's frames in them


def running() -> tuple[Graph, Node] | None:
    return None  # a healthy backward pass is compiled and has no nodes


def locate(value: object) -> tuple[Graph, Node] | None:
    return None
