"""The backend for JAX: healthy calls stay compiled, and one that fails is run again op by op."""

from ...model import Framework

MARKER_MODULE = "jax._src"
FRAMEWORK = Framework("jax", array_module="jnp", numpy_names=True)
