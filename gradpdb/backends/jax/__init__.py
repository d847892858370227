"""The backend for JAX: healthy calls stay compiled, and one that fails is run again op by op."""

from ...model import Backend, Framework

MARKER_MODULE = "jax._src"
FRAMEWORK = Framework("jax", array_module="jnp", numpy_names=True)


def load() -> Backend:
    from . import backend

    return backend
