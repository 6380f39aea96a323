"""Private torch APIs under stable names, so that a new torch release breaks few files.

Those of autograd's graph are in `record/nan/autograd.py`. The private attributes of modules, such
as `_parameters`, are read where they are needed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import dataloader
from torch.utils.data._utils import worker

_C: Any = torch._C
_cuda: Any = torch.cuda
_compiler: Any = getattr(torch, "compiler", None)
_HAS_PLAIN_GUARDS = hasattr(_C._DisableTorchDispatch, "__enter__")
_HAS_FAKE_MODE = hasattr(_C, "_get_dispatch_mode")

Op = Any  # an OpOverload
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
StreamNumbers = tuple[int, int, int]  # a CUDA stream's id, and its device's index and type

MODULE_STATE = frozenset(vars(torch.nn.Module()))  # the attributes that every module has
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")  # where a module holds its members
LazyTensor: Any = vars(torch.nn.parameter)["UninitializedTensorMixin"]
LoaderIterator: Any = dataloader._BaseDataLoaderIter
# The module and name of the function that every backward pass goes through, from torch 2.3 on.
BACKWARD_ENTRY = (torch.autograd, "_engine_run_backward")
CAN_TAP = "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
OP_TYPES: tuple[type, ...] = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
without_function_modes: Any = _C.DisableTorchFunction
is_any_autocast_on: Callable[[], bool] = getattr(_C, "_is_any_autocast_enabled", lambda: True)
# Whether a fake mode is running an op's meta kernel. The mode itself is off meanwhile.
in_fake_kernel: Callable[[], bool] = _C._meta_in_tls_dispatch_include
is_deterministic: Callable[[], bool] = _C._get_deterministic_algorithms
disabled_torch_function: Any = _C._disabled_torch_function_impl

is_dynamo_tracing: Callable[[], bool] = getattr(_compiler, "is_dynamo_compiling", lambda: False)
# Its `_default_pg` is the process group that gives this process its rank.
groups: Any = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
worker_state: Any = worker  # its `_worker_info` is set in a DataLoader's worker

Context = Literal["plain", "backward", "tracing", "graph-capture", "transform"]


def context_of_call() -> Context:
    """What the code that is running now is run for. Every hook asks this first.

    In a backward pass, a checkpoint's recomputation looks like a new call. Under export, jit or fx
    tracing or a fake mode, tensors are not the job's data. Under `torch.func`, they are wrappers.
    """
    if _C._current_graph_task_id() != -1:
        return "backward"
    if (
        getattr(_compiler, "_is_compiling_flag", False)
        or _C._is_tracing()
        or getattr(sys.modules.get("torch.fx._symbolic_trace"), "_is_fx_tracing_flag", False)
        or (_HAS_FAKE_MODE and _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None)
    ):
        return "tracing"
    if _cuda._initialized and _cuda.is_current_stream_capturing():
        return "graph-capture"
    return "plain" if _C._functorch.peek_interpreter_stack() is None else "transform"


def in_compiled_autograd() -> bool:
    """Whether compiled autograd is on, which would trace any hook on a graph's nodes."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "compiled_autograd_enabled", False))


def trace_in_its_place(wrapper: Any, original: Callable[..., Any]) -> None:
    """Have torch.compile trace ``original`` wherever it meets ``wrapper``.

    The wrapper then need not test whether it is being traced.
    """
    wrapper._torchdynamo_inline = original


def only_picks_call_impl(call: Callable[..., Any]) -> bool:
    """Whether ``call`` is torch's `Module.__call__`, which picks the compiled or the plain call."""
    names = getattr(getattr(call, "__code__", None), "co_names", ())
    if names != ("_compiled_call_impl", "_call_impl"):
        return False
    return call.__globals__ is vars(torch.nn.modules.module)


def has_global_forward_hooks() -> bool:
    registry = torch.nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)


def active_modes() -> tuple[int, int]:
    """How many function modes and dispatch modes are on their stacks."""
    return _C._len_torch_function_stack(), _C._len_torch_dispatch_stack()


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def load_meta_kernels() -> None:
    """Import Dynamo, as meta kernels do on their first use.

    Dynamo indexes torch's functions, so this must come before any of them is patched.
    """
    importlib.import_module("torch._dynamo")


def compiled_graphs() -> int:
    """How many graphs torch.compile has made in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(getattr(utils, "counters", {}).get("stats", {}).get("unique_graphs", 0))


def runs_compiled_code(frame: FrameType | None, outermost: CodeType) -> bool:
    """Whether torch.compile made any call on the stack from ``frame`` up to ``outermost``."""
    while frame is not None and frame.f_code is not outermost:
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            return compiled_graphs() > 0
        frame = frame.f_back
    return False


def hide_from_dynamo(function: Callable[..., Any], callees_too: bool) -> None:
    """Stop torch.compile from starting a graph in ``function``.

    Such graphs would use up the job's recompile limit.
    """
    frames = getattr(getattr(_C, "_dynamo", None), "eval_frame", None)
    if frames is None:
        return
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        inner = action.SKIP if callees_too else action.DEFAULT
        strategy = frames._FrameExecStrategy(action.SKIP, inner)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)


def run_unobserved(action: Callable[..., Any], *args: Any) -> Any:
    """Return ``action(*args)`` as if within `unobserved`, at half the cost."""
    if not _HAS_PLAIN_GUARDS or _C._functorch.peek_interpreter_stack() is not None:
        with unobserved():
            return action(*args)
    grad = torch.is_grad_enabled()
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        _C._set_grad_enabled(False)
        try:
            return action(*args)
        finally:
            _C._set_grad_enabled(grad)


class unobserved:
    """A block whose ops are invisible to the job's modes, tensor subclasses and autograd."""

    def __enter__(self) -> None:
        self._guards = [_C.DisableTorchFunction(), _C._DisableTorchDispatch()]
        if _C._functorch.peek_interpreter_stack() is not None:
            self._guards.append(_C._DisableFuncTorch())
        for guard in self._guards:
            if hasattr(guard, "__enter__"):  # older guards act from construction to deletion
                guard.__enter__()
        self._grad = torch.is_grad_enabled()
        _C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        _C._set_grad_enabled(self._grad)
        while self._guards:
            if hasattr(self._guards[-1], "__exit__"):
                self._guards[-1].__exit__(*error)
            self._guards.pop()


def has_plain_data(tensor: torch.Tensor) -> bool:
    """Whether its bytes can simply be read: it is not fake, sparse, distributed or the like."""
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    if tensor.layout is not torch.strided:
        return False
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    if _C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    return not _C._functorch.is_functionaltensor(tensor)


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


@contextlib.contextmanager
def may_sync() -> Iterator[None]:
    """Allow syncs in a block, even if the job forbids them to find its own."""
    mode = _C._cuda_get_sync_debug_mode() if _cuda._initialized else 0
    if mode:
        _C._cuda_set_sync_debug_mode(0)  # the public setter warns
    try:
        yield
    finally:
        if mode:
            _C._cuda_set_sync_debug_mode(mode)


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a blocking copy from a GPU. Only a job that forbids syncs pays for `may_sync`."""
    if not (_cuda._initialized and _C._cuda_get_sync_debug_mode()):
        return tensor.cpu()
    with may_sync():
        return tensor.cpu()


def current_stream_of(device: torch.device) -> StreamNumbers:
    """As `torch.cuda.current_stream`, which builds a Stream, at a tenth of the cost."""
    return _C._cuda_getCurrentStream(device.index)


def stream_from(numbers: StreamNumbers) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=numbers[0], device_index=numbers[1], device_type=numbers[2])


def is_in_place(name: str) -> bool:
    """Whether a function of this name writes to its first argument, as `add_` does."""
    return name.endswith("_") and not name.endswith("__")


def item_size(dtype: torch.dtype) -> int:
    """Return the bytes of one element. `dtype.itemsize` needs torch 2.1."""
    return torch.empty(0, dtype=dtype, device="cpu").element_size()


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def may_be_exposed(tensor: torch.Tensor) -> bool:
    """Whether NumPy may share its memory.

    Sharing fixes a storage's size, which an old torch does not show.
    """
    storage = tensor.untyped_storage()
    return not (hasattr(storage, "resizable") and storage.resizable())


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def fsdp2_policy(module: Any) -> Any:
    return module._get_fsdp_state()._mp_policy


def scripted_origin(module: Any) -> tuple[type | None, dict[str, Any]]:
    """Return a ScriptModule's Python class, if that is known, and its plain attributes."""
    concrete = vars(module).get("_concrete_type")
    cls = getattr(concrete, "py_class", None)
    if not isinstance(cls, type) or issubclass(cls, torch.jit.ScriptModule):
        return None, {}
    if cls.__name__ == "QualnameWrapper":  # as a traced module has
        return None, {}
    tensors = {*module._parameters.keys(), *module._buffers.keys()}
    names = [
        name
        for name in concrete.get_attributes()
        if name not in tensors and not name.startswith("_is_full")
    ]
    return cls, {name: module._c.getattr(name) for name in names} | dict(concrete.get_constants())


def overloads(name: str) -> Iterator[Op]:
    """The dispatcher's overloads of an aten op that reach a backend whole."""
    packet = getattr(torch.ops.aten, name, None)
    for overload in packet.overloads() if packet is not None else ():
        op = getattr(packet, overload)
        # TorchScript's own overloads have no kernel.
        if _C._dispatch_has_kernel(op.name()) and not is_composite(op):
            yield op


def is_composite(op: Op) -> bool:
    """Whether the op only calls other ops."""
    has = _C._dispatch_has_kernel_for_dispatch_key
    return bool(
        _C._dispatch_has_kernel(op.name())
        and has(op.name(), "CompositeImplicitAutograd")
        and not has(op.name(), "CPU")
    )


def returns_argument(op: Op) -> bool:
    return any(r.alias_info is not None and r.alias_info.is_write for r in op._schema.returns)


def op_name(op: Op) -> str:
    return str(op._schema.name).partition("::")[2]


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_arguments(op: Op) -> list[str]:
    return [
        a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write
    ]


def returns_view(op: Op) -> bool:
    return any(r.alias_info is not None and not r.alias_info.is_write for r in op._schema.returns)


def register_taps(taps: dict[Op, Callable[..., Any]]) -> Callable[[], None]:
    """Run ``tap(keys, *args)`` just above each op's backend kernel.

    Returns the function that undoes it.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op, tap in taps.items():
            if not _C._dispatch_has_kernel_for_dispatch_key(op.name(), "BackendSelect"):
                library.impl(op, tap, "BackendSelect", with_keyset=True)
    return library._destroy


def redispatcher(op: Op) -> tuple[Callable[..., Any], Any]:
    """The op's next kernel, and the keys that lie below a tap."""
    call = op._handle.redispatch_boxed if hasattr(op._handle, "redispatch_boxed") else op.redispatch
    return call, _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)


def is_keyset(value: object) -> bool:
    return isinstance(value, _C.DispatchKeySet)


def dataless_tensor(
    cls: type, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype
) -> Any:
    """A tensor of class ``cls`` that claims the CPU and owns no memory."""
    make: Any = torch.Tensor._make_wrapper_subclass
    return make(cls, shape, strides=stride, dtype=dtype, device="cpu")


def restride(tensor: torch.Tensor, shape: tuple[int, ...], stride: tuple[int, ...]) -> None:
    """Change the shape of a dataless tensor in place."""
    before = _C._meta_in_tls_dispatch_include()
    _C._set_meta_in_tls_dispatch_include(True)
    try:
        with unobserved():
            tensor.as_strided_(shape, stride)
    finally:
        _C._set_meta_in_tls_dispatch_include(before)


def set_deterministic(enabled: bool, warn_only: bool) -> None:
    # The public setter imports Inductor.
    _C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def autocast_dtype(device: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def fresh_iterator(loader: Any) -> Any:
    """A new iterator, even where the loader keeps one for its persistent workers."""
    return loader._get_iterator()


def replace_collate(iterator: Any, collate: Callable[[Any], Any]) -> None:
    """Change one iterator's collate function.

    Workers that have started keep theirs, and so does the loader.
    """
    iterator._collate_fn = collate
    if hasattr(iterator, "_dataset_fetcher"):
        iterator._dataset_fetcher.collate_fn = collate


class IteratorSettings(NamedTuple):
    """What an iterator took from its loader, which may be any object with those attributes."""

    dataset: object
    batched: bool
    collate: Any
    workers: int


def settings_of(iterator: Any) -> IteratorSettings:
    return IteratorSettings(
        iterator._dataset, iterator._auto_collation, iterator._collate_fn, iterator._num_workers
    )


def next_task(iterator: Any) -> int:
    """The number under which the iterator files its next request.

    Without workers there is only one.
    """
    return int(getattr(iterator, "_send_idx", 0))


def open_tasks(iterator: Any) -> Any:
    """The numbers of the requests that the iterator's workers have yet to hand on."""
    return getattr(iterator, "_task_info", ())


@functools.cache  # the recorder asks for each tensor of each call
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
