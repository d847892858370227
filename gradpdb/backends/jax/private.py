"""Every private name of JAX that this backend uses. Importing this module checks them."""

import importlib
import inspect
import os
from types import CodeType
from typing import Any

import jax

from ...runtime.faults import UnsupportedError

SUPPORTED = "0.10.2"


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"JAX {jax.__version__} has no {what}, so this program runs unrecorded. "
        f"gradpdb supports JAX {SUPPORTED}."
    )


def _find(module: str, path: str = "") -> Any:
    try:
        found: Any = importlib.import_module(f"jax._src.{module}")
        for name in filter(None, path.split(".")):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        raise _unsupported(f"jax._src.{module}.{path}".rstrip(".")) from None
    return found


def _owner(module: str, *names: str) -> Any:
    """A module whose attributes are replaced while recording."""
    for name in names:
        _find(module, name)
    return _find(module)


def _code(module: str, path: str, inner: str = "") -> CodeType:
    """The code of a function that is recognised on the stack, or of one defined inside it."""
    code = getattr(inspect.unwrap(_find(module, path)), "__code__", None)
    if code is not None and inner:
        code = next((c for c in code.co_consts if getattr(c, "co_name", "") == inner), None)
    if code is None:
        raise _unsupported(f"function {inner or path} in jax._src.{module}")
    return code


def _expect_parameters(module: str, path: str, *names: str) -> None:
    """A primitive's rule takes its parameters by name, so it shows what they are called."""
    code = _code(module, path)
    for name in names:
        if name not in code.co_varnames + code.co_cellvars:
            raise _unsupported(f"parameter {name} in jax._src.{module}.{path}")


DIRECTORY = os.path.join(os.path.dirname(jax.__file__), "")
#: Where the functions live that a program sees as single ops: `jnp.sqrt`, `jax.nn.softmax`.
OP_DIRECTORIES = tuple(
    os.path.join(DIRECTORY, "_src", name) for name in ("numpy", "nn", "scipy", "ops", "random")
)
SCIPY_DIRECTORY = OP_DIRECTORIES[2]

# Noticing a failure.
api = _owner("api", "vjp", "VJP.fun")
pjit = _owner("pjit", "make_jit", "_run_python_pjit")
post_hook = _find("api", "_post_hook_state")
UNSET = _find("config", "config_ext.unset")
#: The settings that overwrite `post_hook`, and the attributes that hold the functions which do so.
DEBUG_SETTINGS = _find("config", "debug_nans"), _find("config", "debug_infs")
SETTING_HOOKS = "_update_global_hook", "_update_thread_local_hook"
_owner("config", *(f"debug_nans.{name}" for name in SETTING_HOOKS))
rebuild_jit = _find("pjit", "_cpp_pjit")
is_top_level = _find("core", "trace_state_clean")
jaxlib = _find("lib", "jaxlib")
ArrayImpl = _find("array", "ArrayImpl")
PjitFunction = _find("lib", "_jax.PjitFunction")
hide_from_tracebacks = _find("traceback_util", "register_exclusion")
hide_from_source_info = _find("source_info_util", "register_exclusion")
CACHE_MISS = _code("pjit", "_cpp_pjit", "cache_miss")
API_BOUNDARY = _code("traceback_util", "api_boundary", "reraise_with_filtered_traceback")
_expect_parameters("pjit", "_run_python_pjit", "p", "args_flat", "fun", "args", "kwargs")
_expect_parameters("pjit", "_cpp_pjit", "jit_info")

# Running again.
ad = _owner("interpreters.ad", "linearize", "jvp")
Primitive = _find("core", "Primitive")
Tracer = _find("core", "Tracer")
Literal = _find("core", "Literal")
EvalTrace = _find("core", "EvalTrace")
trace_context = _find("core", "trace_ctx")
set_current_trace = _find("core", "set_current_trace")
subjaxprs = _find("core", "subjaxprs")
convert = _find("lax.lax", "_convert_element_type")
#: Part of every cache key and read by nothing else: a new value forces a new trace.
cache_key = _find("config", "mesh_context_manager")
concrete_mesh = _find("mesh", "get_concrete_mesh")
use_concrete_mesh = _find("sharding_impls", "_internal_use_concrete_mesh")
use_abstract_mesh = _find("mesh", "use_abstract_mesh")
NO_CONCRETE_MESH = _find("mesh", "empty_concrete_mesh")
NO_ABSTRACT_MESH = _find("mesh", "empty_abstract_mesh")
_expect_parameters("lax.control_flow.loops", "_scan_impl", "num_consts", "num_carry", "reverse")
_expect_parameters("lax.control_flow.loops", "_while_lowering", "cond_nconsts", "body_jaxpr")
_expect_parameters("lax.control_flow.solves", "_custom_linear_solve_impl", "const_lengths")
_expect_parameters("shard_map", "_shard_map_typecheck", "in_specs", "newly_manual_axes")

# Carrying lines and locals through the transformations.
Traceback = _find("source_info_util", "Traceback")
Transform = _find("source_info_util", "Transform")
source_context = _find("source_info_util", "_source_info_context")
current_source = _find("source_info_util", "current")
user_context = _find("source_info_util", "user_context")
debug_effect = _find("debugging", "debug_effect")
jvp_rules = _find("interpreters.ad", "primitive_jvps")
linearize_rules = _find("interpreters.ad", "primitive_linearizations")
transpose_rules = _find("interpreters.ad", "fancy_transposes")
batching_rules = _find("interpreters.batching", "fancy_primitive_batchers")
remat_rules = _find("interpreters.partial_eval", "partial_eval_jaxpr_custom_rules")
debug_remat_rule = _find("debugging", "_debug_partial_eval_custom")
JaxprTracer = _find("interpreters.partial_eval", "JaxprTracer")

_TRACING = ("trace_to_jaxpr", "trace_to_jaxpr_dynamic", "trace_to_jaxpr_nounits")
_TRACING_FILE = _owner("interpreters.partial_eval", *_TRACING).__file__


def is_tracing(code: CodeType) -> bool:
    """Whether a frame of this code traces a function to a jaxpr."""
    return code.co_name in _TRACING and code.co_filename == _TRACING_FILE


#: Frames that bind ops on behalf of an earlier one.
REPLAYING = frozenset(
    {
        _code("core", "Primitive.bind"),
        _code("core", "eval_jaxpr"),
        _code("interpreters.ad", "backward_pass3"),
    }
)
#: Frames that call the user's own derivative rules.
RULES = ("_flatten_jvp", "_flatten_fwd", "_flatten_bwd")
_owner("custom_derivatives", *RULES)
JIT_TRACING = _code("pjit", "_trace_for_jit")
#: Frames that each add a number to a position.
NESTING = {
    _code("api", "vmap", "vmap_f"): "map",
    _code("lax.control_flow.loops", "scan"): "loop",
    _code("lax.control_flow.loops", "while_loop"): "loop",
    _code("shard_map", "_shard_map", "wrapped"): "loop",
}
