"""Every private name of JAX that this backend uses, by the feature that needs it.

A name that is missing is None here, and costs its feature only. Where versions of JAX differ, the
difference is met here too, by what is found and never by the version's number.
"""

import dataclasses
import importlib
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

import jax
import jax.extend.core

from ...runtime.faults import say_once

SUPPORTED = "0.7 to 0.12"


def _lookup(name: str) -> Any:
    """`module:attribute.path` under `jax._src`. `function/inner` is the inner function's code."""
    module, _, path = name.partition(":")
    path, _, inner = path.partition("/")
    with suppress(ImportError, AttributeError):
        found: Any = importlib.import_module(f"jax._src.{module}")
        for part in filter(None, path.split(".")):
            found = getattr(found, part)
        if not inner:
            return found
        consts = inspect.unwrap(found).__code__.co_consts
        return next((each for each in consts if getattr(each, "co_name", "") == inner), None)
    return None


def _code_of(function: Any) -> Any:
    if function is None or type(function) is CodeType:
        return function
    return getattr(inspect.unwrap(function), "__code__", None)


def _has_variable(function: str, name: str) -> bool:
    code = _code_of(_lookup(function))
    return code is not None and name in code.co_varnames + code.co_cellvars


class Feature:
    """Something that gradpdb can do only if JAX has certain private names."""

    def __init__(self, loss: str) -> None:
        #: What the user does without, as the end of a sentence.
        self._loss = loss
        #: The first name that was not found.
        self.missing: str | None = None

    def find(self, *names: str) -> Any:
        """The first of these that exists. Later ones are what other versions of JAX call it."""
        found = next((each for each in map(_lookup, names) if each is not None), None)
        if found is None:
            self.lacks(names[0])
        return found

    def code(self, *names: str) -> Any:
        """The code of a function that is recognised on the stack."""
        code = _code_of(self.find(*names))
        if code is None:
            self.lacks(names[0])
        return code

    def variables(self, function: str, *names: str) -> None:
        """A primitive's rule takes its parameters by name, so it shows what they are called."""
        for name in names:
            if not _has_variable(function, name):
                self.lacks(f"{function}({name})")

    def lacks(self, name: str) -> None:
        self.missing = self.missing or f"jax._src.{name.replace(':', '.').replace('/', '.')}"

    def usable(self) -> bool:
        """To be asked when the feature is wanted: the first "no" tells the user why."""
        if self.missing:
            say_once(
                f"JAX {jax.__version__} has no {self.missing}, so {self._loss}. "
                f"gradpdb supports JAX {SUPPORTED}."
            )
        return not self.missing


DIRECTORY = os.path.join(os.path.dirname(jax.__file__), "")
#: Where the functions live that a program sees as single ops: `jnp.sqrt`, `jax.nn.softmax`.
OP_DIRECTORIES = tuple(
    os.path.join(DIRECTORY, "_src", name) for name in ("numpy", "nn", "scipy", "ops", "random")
)
SCIPY_DIRECTORY = OP_DIRECTORIES[2]
Primitive: Any = jax.extend.core.Primitive
Literal: Any = jax.extend.core.Literal
Tracer: Any = jax.core.Tracer
api, pjit, ad = _lookup("api"), _lookup("pjit"), _lookup("interpreters.ad")

# ---- Noticing a failure

EAGER_VALUES = Feature("a NaN of eager code is not followed, and arrays are not shown")
ArrayImpl: Any = EAGER_VALUES.find("array:ArrayImpl", "lib:_jax.ArrayImpl") or type("None", (), {})

OUTERMOST = Feature("a call on constants inside a traced function is checked as if it stood alone")
is_top_level: Callable[[], bool] = OUTERMOST.find("core:trace_state_clean") or (lambda: True)

CLEAN_TRACEBACKS = Feature("JAX's own messages may name lines of gradpdb")
hide_from_tracebacks = CLEAN_TRACEBACKS.find("traceback_util:register_exclusion")
hide_from_source_info = CLEAN_TRACEBACKS.find("source_info_util:register_exclusion")

JITTED_CALLS = Feature("jitted functions are checked only under grad and the like")
PjitFunction = JITTED_CALLS.find("lib:_jax.PjitFunction")
API_BOUNDARY = JITTED_CALLS.code("traceback_util:api_boundary/reraise_with_filtered_traceback")

FIRST_CALLS = Feature("the first call of a jitted function is not checked")
rebuild_jit = FIRST_CALLS.find("pjit:_cpp_pjit")
CACHE_MISS = FIRST_CALLS.code("pjit:_cpp_pjit/cache_miss")
FIRST_CALLS.variables("pjit:_cpp_pjit", "jit_info")
#: The function of `pjit` that makes a call which the C++ cache does not know.
SLOW_CALL = "_run_python_pjit"
if _lookup("pjit:_python_pjit_helper"):
    SLOW_CALL = "_python_pjit_helper"
FIRST_CALLS.variables(f"pjit:{SLOW_CALL}", "fun", "args", "kwargs")


def parts_of_slow_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """From the arguments of `SLOW_CALL`: the function that was jitted, and its own arguments."""
    return args[2:5] if SLOW_CALL == "_run_python_pjit" else (args[0], args[2:], kwargs)


def jaxpr_of_slow_call(result: tuple[Any, ...]) -> Any:
    return result[4]


def without_fast_path(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """The result of `SLOW_CALL`, without the executable that the C++ cache would keep."""
    return (*result[:5], None, *result[6:])


class _HookInJitState:
    """Where `_post_hook_state` does not exist yet. A thread with no hook uses the global one."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def get_global(self) -> Any:
        return self._state.post_hook

    def set_global(self, hook: Any) -> None:
        self._state.post_hook = hook

    def get_local(self) -> Any:
        return UNSET


LATER_CALLS = Feature("only the first call of a jitted function is checked")
_jit_state = _lookup("lib:jax_jit.global_state")
if _jit_state and hasattr(_jit_state(), "post_hook"):
    post_hook: Any = _HookInJitState(_jit_state())
else:
    post_hook = LATER_CALLS.find("api:_post_hook_state")
UNSET = LATER_CALLS.find("config:config_ext.unset")
#: The settings that overwrite `post_hook`, and the attributes that hold the functions which do so.
DEBUG_SETTINGS = LATER_CALLS.find("config:debug_nans"), LATER_CALLS.find("config:debug_infs")
SETTING_HOOKS = "_update_global_hook", "_update_thread_local_hook"
for _name in SETTING_HOOKS:
    LATER_CALLS.find(f"config:debug_nans.{_name}")

UNDONATING = Feature("a jitted function that donates its arguments cannot be run again")
UNDONATING.variables("pjit:make_jit", "donate_argnums", "donate_argnames")

PMAP = Feature("pmap is checked only under jit or grad")
if not getattr(_lookup("config:pmap_shmap_merge"), "value", True):
    PMAP.lacks("pmap:pmap that is built on jit")

PULLBACKS = Feature("the pullback that vjp returns is not checked")
#: The class of pullbacks. Before there was one, a pullback was a `jax.tree_util.Partial`.
VJP = _lookup("api:VJP")
_fields = [each.name for each in dataclasses.fields(VJP)] if dataclasses.is_dataclass(VJP) else []
if "fun" not in _fields:
    PULLBACKS.find("api:VJP.fun", "api:_vjp_pullback_wrapper")


def is_plain_pullback(args: Sequence[Any]) -> bool:
    """From the arguments of `VJP.fun`, its other fields: that it was given no refs and no log."""
    return len(args) < len(_fields) and not dict(zip(_fields[1:], args, strict=False)).get(
        "want_logs"
    )


CALLBACK_LOGGER = "jax._src.callback"


def is_callback_error(error: BaseException) -> bool:
    """Whether it is how JAX passes on what a callback raised. A repeated call gives ValueError."""
    is_jaxs = isinstance(error, jax.errors.JaxRuntimeError) or type(error) is ValueError
    return is_jaxs and "error calling callback" in str(error)


# ---- Running again

SECOND_RUN = Feature("a call that fails cannot be run again, and no line is named")
EvalTrace: Any = SECOND_RUN.find("core:EvalTrace") or object
eval_trace = SECOND_RUN.find("core:eval_trace")
trace_context = SECOND_RUN.find("core:trace_ctx")
set_current_trace = SECOND_RUN.find("core:set_current_trace")
convert = SECOND_RUN.find("lax.lax:_convert_element_type")
#: Part of every cache key and read by nothing else: a new value forces a new trace.
cache_key = SECOND_RUN.find("config:mesh_context_manager")
concrete_mesh = SECOND_RUN.find("mesh:get_concrete_mesh")
use_concrete_mesh = SECOND_RUN.find("sharding_impls:_internal_use_concrete_mesh")
use_abstract_mesh = SECOND_RUN.find("mesh:use_abstract_mesh")
NO_CONCRETE_MESH = SECOND_RUN.find("mesh:empty_concrete_mesh")
NO_ABSTRACT_MESH = SECOND_RUN.find("mesh:empty_abstract_mesh")
Transform = SECOND_RUN.find("source_info_util:Transform")
current_source = SECOND_RUN.find("source_info_util:current")
#: Frames that differentiate a function.
DIFFERENTIATING = SECOND_RUN.code("interpreters.ad:linearize"), SECOND_RUN.code("api:_jvp")
_SCAN = "lax.control_flow.loops:_scan_impl"
if not _has_variable(_SCAN, "ft_in"):
    SECOND_RUN.variables(_SCAN, "num_consts", "num_carry")
SECOND_RUN.variables("lax.control_flow.loops:_while_lowering", "cond_nconsts", "body_jaxpr")
SECOND_RUN.variables("lax.control_flow.solves:_custom_linear_solve_impl", "const_lengths")
#: Whether `bind` takes a primitive's Python functions among the parameters, or else as operands.
HAS_SUBFUNS = _has_variable("core:Primitive.bind_with_trace", "avals")


def scan_sizes(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in params:
        consts, carry, _ = params["ft_in"].unpack()
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def manual_axes(params: dict[str, Any]) -> Any:
    """The axes of the mesh that a `shard_map` maps over."""
    return params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]


def inner_jaxprs(params: dict[str, Any]) -> list[Any]:
    """The jaxprs among a primitive's parameters, without their constants."""
    values = (each for v in params.values() for each in (v if isinstance(v, tuple) else (v,)))
    return [getattr(each, "jaxpr", each) for each in values if hasattr(each, "eqns")]


def is_differentiating(frame: Any) -> bool:
    """Whether a caller of `ad.linearize` works for `jax.vjp` or `jax.linearize`."""
    return frame.f_globals is vars(api) or frame.f_code is _code_of(getattr(ad, "vjp", None))


# ---- Carrying lines and locals through the transformations

VARIABLES = Feature("the line that is named comes without its variables")
Traceback = VARIABLES.find("source_info_util:Traceback")
source_context = VARIABLES.find("source_info_util:_source_info_context")
user_context = VARIABLES.find("source_info_util:user_context")
debug_effect = VARIABLES.find("debugging:debug_effect")
jvp_rules = VARIABLES.find("interpreters.ad:primitive_jvps")
linearize_rules = VARIABLES.find("interpreters.ad:primitive_linearizations")
transpose_rules = VARIABLES.find("interpreters.ad:fancy_transposes")
batching_rules = VARIABLES.find("interpreters.batching:fancy_primitive_batchers")
remat_rules = VARIABLES.find("interpreters.partial_eval:partial_eval_jaxpr_custom_rules")
pruning_rules = VARIABLES.find("interpreters.partial_eval:dce_rules")
debug_remat_rule = VARIABLES.find("debugging:_debug_partial_eval_custom")
JaxprTracer = VARIABLES.find("interpreters.partial_eval:JaxprTracer")
#: Whether a rule of `linearize_rules` returns a second sort of residuals.
HAS_STRUCTURED_RESIDUALS = _has_variable(
    "interpreters.ad:LinearizeTrace.process_primitive", "structured_res"
)
#: The `inline` parameter of a jitted call that stays a call.
NOT_INLINED = _lookup("api:Inline.AUTO") or False

_TRACING_FILE = os.path.join(DIRECTORY, "_src", "interpreters", "partial_eval.py")


def is_tracing(code: CodeType) -> bool:
    """Whether a frame of this code traces a function to a jaxpr."""
    return code.co_name.startswith("trace_to_jaxpr") and code.co_filename == _TRACING_FILE


#: The method of `Primitive` that every op goes through.
BIND = "_true_bind" if hasattr(Primitive, "_true_bind") else "bind"
#: Frames that bind ops on behalf of an earlier one.
REPLAYING = frozenset(
    {
        VARIABLES.code(f"core:Primitive.{BIND}"),
        VARIABLES.code("core:eval_jaxpr"),
        VARIABLES.code("interpreters.ad:backward_pass3"),
        _code_of(_lookup("interpreters.ad:backward_pass")),
    }
) - {None}


def replayed_traceback(frame: Any) -> Any:
    """That of the op which is being bound, or which a frame of `REPLAYING` has come to."""
    current = source_context.context.traceback
    if current is None and (eqn := frame.f_locals.get("eqn")) is not None:
        return eqn.source_info.traceback
    return current


#: Frames that call the user's own derivative rules.
RULES = JVP_RULE, _, BACKWARD_RULE = "_flatten_jvp", "_flatten_fwd", "_flatten_bwd"
for _name in RULES:
    VARIABLES.find(f"custom_derivatives:{_name}")
JIT_TRACING = VARIABLES.code("pjit:_trace_for_jit", "pjit:_create_pjit_jaxpr")

ORDERS = Feature("a derivative of any order is taken for the first")
#: Frames that call the derivative rule of one op.
DERIVING = [
    ORDERS.code(f"interpreters.ad:{trace}.process_{op}")
    for trace in ("JVPTrace", "LinearizeTrace")
    for op in ("primitive", "custom_jvp_call", "custom_vjp_call")
]

NESTED_POSITIONS = Feature("the numbers of a position in nested loops and maps may be out of order")
#: Frames that each add a number to a position.
NESTING = {
    NESTED_POSITIONS.code("api:vmap/vmap_f", "api:_vmap/vmap_f"): "map",
    NESTED_POSITIONS.code("lax.control_flow.loops:scan"): "loop",
    NESTED_POSITIONS.code("lax.control_flow.loops:while_loop"): "loop",
    NESTED_POSITIONS.code("shard_map:_shard_map/wrapped"): "loop",
}
