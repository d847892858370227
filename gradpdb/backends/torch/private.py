"""Every private name of torch that gradpdb uses. A test checks each one."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.fx.traceback

from ...runtime.faults import UnsupportedError

SUPPORTED = "2.13 and 2.14"


def need(path: str, owner: Any = torch) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        raise UnsupportedError(
            f"torch {torch.__version__} has no {path}, which recording needs, so this program "
            f"runs unrecorded. gradpdb supports torch {SUPPORTED}."
        ) from None


# Patched: (owner, attribute).
FORMAT_STACK = (need("fx.traceback"), "format_stack")
RUN_BACKWARD = (need("autograd"), "_engine_run_backward")
JIT_TRACE = (need("jit._trace"), "_trace_impl")
JVP = (need("_functorch.eager_transforms"), "_jvp_with_argnums")
UNPACK_DUAL = (need("autograd.forward_ad"), "unpack_dual")
for _owner, _name in (FORMAT_STACK, RUN_BACKWARD, JIT_TRACE, JVP, UNPACK_DUAL):
    need(_name, _owner)

ENGINE_CODE: CodeType = need("autograd.graph._engine_run_backward").__code__
GRAD_CODE: CodeType = need("autograd.grad").__code__
MODULE_CALL_CODE: CodeType = need("nn.Module._wrapped_call_impl").__code__
DispatchMode: Any = need("utils._python_dispatch.TorchDispatchMode")
OpOverload = need("_ops.OpOverload")
AccumulateGrad = need("_C._functions.AccumulateGrad")
PythonNode = need("_C._FunctionBase")
Key = need("_C.DispatchKey")

current_node = need("_C._current_autograd_node")
current_task = need("_C._current_graph_task_id")
forward_grad_enabled = need("_C._is_fwd_grad_enabled")
is_tracing = need("_C._is_tracing")
is_preserving_meta = need("fx.traceback.has_preserved_node_meta")
dispatch_keys = need("_C._dispatch_keys")
set_key_excluded = need("_C._dispatch_tls_set_dispatch_key_excluded")
exclude_keys = need("_C._ExcludeDispatchKeyGuard")
no_torch_function = need("_C.DisableTorchFunction")
has_function_mode = need("_C._is_torch_function_mode_enabled")
in_transform = need("_C._are_functorch_transforms_active")
mode_count = need("_C._len_torch_dispatch_stack")
foreach_norm = need("_foreach_norm")
is_wrapped = need("_C._functorch.is_functorch_wrapped_tensor")
unwrap_once = need("_C._functorch.get_unwrapped")
tree_leaves = need("utils._pytree.tree_leaves")
NO_DISPATCH = need("_C._disabled_torch_dispatch_impl")

_KeySet = need("_C.DispatchKeySet")
_mode_at = need("_C._get_dispatch_stack_at")
push_mode = need("_C._push_on_torch_dispatch_stack")
_pop_mode = need("_C._pop_torch_dispatch_stack")
_has_storage = need("_C._has_storage")
_is_key_included = need("_C._dispatch_tls_is_dispatch_key_included")
_is_legacy_batched = need("_C._functorch.is_legacy_batchedtensor")
_remove_batch_dim = need("_remove_batch_dim")
_use_count = need("_C._storage_Use_Count")
_eval_frame = need("_C._dynamo.eval_frame")
_Action = need("_FrameAction", _eval_frame)
_Strategy = need("_FrameExecStrategy", _eval_frame)
_set_strategy = need("set_code_exec_strategy", _eval_frame)


def _key(name: str) -> Any:
    return need("_C._dispatch_key_parse")(name)


def _keys(*names: str) -> Any:
    keys = _KeySet(_key(names[0]))
    for name in names[1:]:
        keys = keys | _KeySet(_key(name))
    return keys


#: With these excluded, an op makes no node, and no mode, transform or autocast sees it.
UNSEEN = _keys(
    *("Python", "PythonTLSSnapshot", "PythonDispatcher", "PreDispatch", "Tracer", "Functionalize"),
    *("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"),
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchVmapMode"),
    *("VmapMode", "AutocastCPU", "AutocastCUDA"),
)
#: Inside a dispatch handler these are off, and kernels that rely on them give wrong answers.
LAZY_KEYS = tuple(map(_key, ("Conjugate", "Negative", "ZeroTensor")))
VERSION_KEY = _key("ADInplaceOrView")
COMPOSITE_KEY = _key("CompositeImplicitAutograd")
#: A tensor with one of these has no memory of its own that plain ops can read.
_ODD = [
    _key(name)
    for name in (
        *("Python", "ZeroTensor", "Meta", "Functionalize", "Batched", "MkldnnCPU", "XLA", "Lazy"),
        *("FuncTorchBatched", "FuncTorchGradWrapper", "Sparse", "SparseCsr", "Quantized"),
        "NestedTensor",
    )
]
_is_dense: dict[int, bool] = {}


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether this is an ordinary strided tensor with real memory."""
    keys = dispatch_keys(tensor)
    found = _is_dense.get(keys.raw_repr())
    if found is None:
        found = _is_dense[keys.raw_repr()] = not any(map(keys.has, _ODD))
    return found


def is_dense_on_cpu(tensor: torch.Tensor) -> bool:
    """A quicker test than `is_dense`, for a tensor that is no subclass. Empty ones fail it."""
    try:
        return (
            tensor.is_cpu
            and _has_storage(tensor)
            and not tensor.is_nested
            and tensor.data_ptr() > 0
        )
    except RuntimeError:  # a transform's wrapper
        return False


def hooks_registered() -> int:
    """How many hooks of any sort this process has registered."""
    return torch.utils.hooks.RemovableHandle.next_id


def version(tensor: torch.Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def made_by(value: object, node: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and value.grad_fn is node  # type: ignore[attr-defined]


def whole_batch(tensor: torch.Tensor) -> torch.Tensor | None:
    """Of a gradient under `is_grads_batched`, which uses an older vmap than `torch.func`."""
    if not _is_legacy_batched(tensor):
        return None
    whole = _remove_batch_dim(tensor, 1, 1, 0)
    return None if _is_legacy_batched(whole) else whole


def sequence_number(node: Any) -> int:
    """It falls along every edge of a graph that one thread made."""
    return int(node._sequence_nr())


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """The data of a DTensor, a jagged tensor or another wrapper around one real tensor."""
    names = ("_local_tensor", "_values", "elem")
    inner = (vars(tensor).get(name, getattr(tensor, name, None)) for name in names)
    return next((each for each in inner if isinstance(each, torch.Tensor)), None)


def leaf_hooks(tensor: torch.Tensor, after: bool = True) -> list[Callable[..., Any]]:
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks if after else None)
    return [hook for table in tables if table for hook in table.values()]


def has_tensors(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor uses this memory. The Python object itself counts as one user."""
    return bool(_use_count(storage._cdata) > 1)


def schema(op: Any) -> Any:
    return op._schema


def kernel(op: Any) -> Callable[..., Any]:
    """What calling the overload calls, without its Python frame."""
    return op._op if type(op) is OpOverload else op  # type: ignore[no-any-return]


def call_composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """What the dispatcher runs for an op that is made of other ops."""
    with no_torch_function():
        if _is_key_included(Key.PythonDispatcher):  # tracing prefers torch's Python versions
            return op.decompose(*args, **kwargs)
        return op._op_dk(COMPOSITE_KEY, *args, **kwargs)


def destroy(library: torch.library.Library, ops: list[Any]) -> None:
    library._destroy()
    for op in ops:  # tracing remembers that they had kernels, and would then lose their gradients
        op._dispatch_cache.clear()


def hide_from_dynamo(function: Callable[..., Any], and_callees: bool = True) -> None:
    """`torch.compiler.disable` without its import of dynamo, and with no cost per call."""
    callees = _Action.SKIP if and_callees else _Action.DEFAULT
    _set_strategy(function.__code__, _Strategy(_Action.SKIP, callees))


def backward_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `_engine_run_backward` after the roots, under the names that `Pass` gives them."""
    names = ("grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable")
    given = dict(zip((*names, "accumulate_grad"), args, strict=False)) | kwargs
    return {
        "seeds": given["grad_tensors"],
        "keeps_graph": bool(given["keep_graph"]),
        "makes_graph": bool(given["create_graph"]),
        "inputs": given.get("inputs") or (),
        "accumulates": bool(given.get("accumulate_grad")),
    }


def is_compiling() -> bool:
    """Whether torch is tracing with tensors that have no values, or compiling the backward."""
    if len(_user_modes()) < mode_count():
        return True
    return has_compiled_autograd()


def scale_of(scaler: Any) -> torch.Tensor | None:
    return scaler._scale  # type: ignore[no-any-return]


def _user_modes() -> list[Any]:
    modes = map(_mode_at, range(mode_count()))
    return [mode for mode in modes if not hasattr(mode, "_mode_key")]


def _restack(modes: list[Any]) -> None:
    for _ in _user_modes():
        _pop_mode(None)
    for mode in modes:
        push_mode(mode)


def pop_if_alone(mode: Any) -> bool:
    if mode_count() != 1 or _mode_at(0) is not mode:
        return False
    _pop_mode(None)
    return True


def add_mode(mode: Any) -> bool:
    """Put a mode below the user's, so that theirs leave the stack in their own order."""
    modes = _user_modes()
    if any(each is mode for each in modes):
        return False
    _restack([mode, *modes])
    return True


def remove_mode(mode: Any) -> bool:
    modes = _user_modes()
    others = [each for each in modes if each is not mode]
    if len(others) == len(modes):
        return False
    _restack(others)
    return True


@contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    removed = remove_mode(mode)
    try:
        yield
    finally:
        if removed:
            add_mode(mode)


class Saved:
    """Reads what a node saved, with no version check and without running unpack hooks."""

    _names: dict[type, tuple[list[str], list[str]]] = {}  # noqa: RUF012

    def __init__(self, node: Any) -> None:
        self.node = node
        names = self._names.get(type(node))
        if names is None:
            listed = dir(type(node))
            tensors = [n[11:] for n in listed if n.startswith("_raw_saved_")]
            others = [n[7:] for n in listed if n.startswith("_saved_") and n[7:] not in tensors]
            names = self._names[type(node)] = (tensors, others)
        self._tensor_names, self._other_names = names

    def _raw(self) -> Iterator[tuple[str, Any]]:
        for name in self._tensor_names:
            try:
                raw = getattr(self.node, f"_raw_saved_{name}")
            except RuntimeError:  # a list of tensors, already freed
                yield name, None
                continue
            if isinstance(raw, (tuple, list)):
                yield from ((f"{name}[{i}]", each) for i, each in enumerate(raw))
            else:
                yield name, raw

    def is_packed(self) -> bool:
        """Whether checkpointing or the user's own hooks hold its tensors."""
        return any(raw is not None and raw.unpack_hook is not None for _, raw in self._raw())

    def is_freed(self) -> bool:
        for name, raw in self._raw():
            if raw is None:
                return True
            if raw.unpack_hook is None and raw.data is None and "[" not in name:
                try:
                    getattr(self.node, f"_saved_{name}")
                except RuntimeError:
                    return True
        return False

    def tensors(self) -> dict[str, torch.Tensor | None]:
        """By name; None for one that is freed, packed away or was never needed."""
        found = {}
        for name, raw in self._raw():
            data = None if raw is None else raw.data
            found[name] = data if isinstance(data, torch.Tensor) else None
        return found

    def others(self) -> dict[str, Any]:
        return {name: getattr(self.node, f"_saved_{name}") for name in self._other_names}

    def numbers(self) -> dict[str, Any]:
        """The saved scalar operands, such as an exponent."""
        wanted = [name for name in self._other_names if name in ("other", "exponent", "self")]
        return {name: getattr(self.node, f"_saved_{name}") for name in wanted}


# Watch mode.
_group_tensors = need("_C._group_tensors_by_device_and_dtype")
foreach_clone = need("_foreach_clone")
#: `(tensors, flag, one)`: sets the flag if any is not finite. Versions stay as they are.
flag_nonfinite = need("_amp_foreach_non_finite_check_and_unscale_")
_optim = sys.modules[torch.optim.Optimizer.__module__]
#: Not through `register_…`: each new key would make a compiled step compile again.
BEFORE_UPDATE: dict[Any, Any] = need("_global_optimizer_pre_hooks", _optim)
AFTER_UPDATE: dict[Any, Any] = need("_global_optimizer_post_hooks", _optim)


def by_device_and_dtype(tensors: list[torch.Tensor]) -> list[tuple[Any, list[torch.Tensor]]]:
    return [(key, lists[0]) for key, (lists, _) in _group_tensors([tensors], False).items()]


def module_tables(attributes: dict[str, Any]) -> tuple[Any, Any, Any]:
    """A module's own children, parameters and buffers, from its `vars`."""
    return attributes["_modules"], attributes["_parameters"], attributes["_buffers"]


def scaler_state(scaler: Any) -> tuple[list[torch.Tensor], dict[int, dict[str, Any]]]:
    """All that a `GradScaler` changes: its tensors, and how far it got with each optimizer."""
    return [scaler._scale, scaler._growth_tracker], scaler._per_optimizer_states


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def has_checked(stage: dict[str, Any]) -> bool:
    """Whether a scaler has looked at any gradient of the optimizer that this stage is for."""
    return bool(stage["found_inf_per_device"])


# torch.compile

DYNAMO = "torch._dynamo.eval_frame"
#: A compiled function calls the first on entry, and the second to switch dynamo on and then off.
REGION_HOOKS = ("_is_skip_guard_eval_unsafe_stance", "_maybe_set_eval_frame")
run_backward = need("autograd.graph._engine_run_backward")
#: Sets what compiles new frames in this thread, and returns what did before.
set_compiler = need("set_eval_frame", _eval_frame)
_set_versions = need("_C._autograd._unsafe_set_version_counter")
_GENERATED = ("<eval_with_key>", "torchinductor_", "/torch/_inductor/", "/torch/_functorch/_aot")


class CompiledCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    by_inductor: bool


def is_compiled_call(code: CodeType | None) -> bool:
    return (
        code is not None
        and code.co_qualname == "_TorchDynamoContext.__call__.<locals>.compile_wrapper"
    )


def compiled_call(frame: FrameType) -> CompiledCall | None:
    """None unless this frame is the program calling a function that will run compiled."""
    if not is_compiled_call(frame.f_code) or frame.f_globals["_stance"].stance == "force_eager":
        return None
    names = frame.f_locals
    function, context = names["fn"], names["self"]
    if context.export:
        return None
    while (
        getattr(getattr(function, "__code__", None), "co_qualname", "")
        == "wrap_inline.<locals>.inner"
    ):
        function = function.__wrapped__
    return CompiledCall(function, names["args"], names["kwargs"], bool(context.compiler_config))


def compiled_result(frame: FrameType) -> tuple[bool, Any]:
    """Whether the call in this frame has returned, and what."""
    names = frame.f_locals
    return "result" in names, names.get("result")


def under(compiler: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with dynamo compiling the Python code that it reaches."""

    def call(*args: Any, **kwargs: Any) -> Any:
        before = set_compiler(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(before)

    return call


def is_from_compiler(error: BaseException, files: list[str]) -> bool:
    """Whether dynamo raised this while tracing an op, or generated code did."""
    traced = sys.modules["torch._dynamo.exc"].TorchRuntimeError
    return isinstance(error, traced) or any(mark in file for file in files for mark in _GENERATED)


def draws_like_eager() -> bool:
    return bool(getattr(sys.modules.get("torch._inductor.config"), "fallback_random", False))


def has_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def set_version(tensor: torch.Tensor, number: int) -> None:
    _set_versions((tensor,), (number,))


def hook_table(leaf: torch.Tensor) -> Any:
    return leaf._backward_hooks


# torch.distributed


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def rank_in(boxed_group: Any) -> int:
    return int(torch.distributed.ProcessGroup.unbox(boxed_group).rank())


def collectives_so_far() -> int:
    total = 0
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    for group in list(groups):
        with suppress(RuntimeError):  # a backend that does not count
            total += group._get_sequence_number_for_group()
    return total


def sharded_parameters() -> dict[int, Any]:
    """FSDP2's sharded parameters, by the id of the whole one that the graph uses."""
    module = sys.modules.get("torch.distributed._composable_state")
    states = {each() for each in module._module_state_mapping.values()} if module else ()
    groups = [group for state in states for group in getattr(state, "_fsdp_param_groups", ())]
    return {
        id(each._unsharded_param): each.sharded_param
        for group in groups
        for each in group.fsdp_params
        if hasattr(each, "_unsharded_param")
    }


def is_sharded(value: object) -> bool:
    names = {cls.__name__ for cls in type(value).__mro__}
    return not names.isdisjoint(("DTensor", "FSDPModule", "FullyShardedDataParallel"))
