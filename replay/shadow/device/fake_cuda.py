"""Show the model a `cuda` device, while every tensor lies on the CPU.

Models branch on `x.is_cuda`, pass `device=x.device` around and draw on the GPU. None of that
reaches the dispatcher as it was written, so this function mode sits above it. It turns each request
for the GPU into one for the CPU, and notes in the `Placement` where the job's tensor lay. Only the
model's code is told so: torch's own is told the truth, or it would look for kernels that are not
here.

The mode also catches what the dispatcher would miss, such as `tolist()`, and the functions that
have a stand-in as a whole.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ... import torchapi
from ...frameworks.callsite import is_replay_frame, stack
from ..engine.dispatch import Engine
from ..engine.guesses import Guesses
from ..engine.placement import Placement
from ..engine.sparing import refuse_spared
from ..engine.unknown import Unknown
from ..errors import Unreplayable, passes_to_torch
from ..kernels import HIGHER_ORDER, CustomOp, attention, run_on_sparse
from ..trees import tensors_in
from . import gradients
from .cuda_calls import LegacyCudaType

_RAW_MEMORY = "it hands raw memory to a custom kernel"
_CPU = torch.device("cpu")
_ARRAY_READS = (Tensor.numpy, Tensor.__array__)
_HOST_READS = (Tensor.tolist, *_ARRAY_READS)  # they reach memory without any op
_NUMBER_READS = (Tensor.__index__, Tensor.__int__, Tensor.__float__, Tensor.__bool__)
_RANDOM_FACTORIES = (torch.rand, torch.randn, torch.randint, torch.randperm)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
# Each takes its data at this position, and reads the tensors in a list without any op.
_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1}
_TAKE_THE_DEVICE_OF_THEIR_FIRST = (
    Tensor.new_tensor,
    Tensor.new,
    torch.as_tensor,
    torch.tensor,
    torch.asarray,
)


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


_DATA: Any = Tensor.data
# Where memory lies, and which stream or process uses it, changes no value.
_DEVICE_ONLY: dict[Any, Callable[..., Any]] = {
    Tensor.pin_memory: lambda tensor, *args, **kwargs: tensor,
    Tensor.share_memory_: lambda tensor: tensor,
    Tensor.record_stream: lambda tensor, stream: None,
}
# What a tensor on the GPU answers, given that device.
_ON_GPU: dict[Any, Callable[[torch.device], object]] = {
    _getter("is_cuda"): lambda device: True,
    _getter("is_cpu"): lambda device: False,
    _getter("device"): lambda device: device,
    Tensor.get_device: lambda device: device.index,
}
_METADATA = {*map(_getter, ("shape", "dtype", "ndim")), Tensor.size, Tensor.dim, Tensor.numel}


def _is_asked_by_torch() -> bool:
    """Whether torch's own code made the call that the mode is handling."""
    frames = stack(sys._getframe(1))
    asker = next(frame for frame in frames if frame.f_code.co_name != "__torch_function__")
    return str(asker.f_globals.get("__name__")).startswith("torch.")


def _is_hidden_from_dispatch() -> bool:
    """Whether ops bypass the engine, as while `torch.LongTensor` reads the tensors in a list."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python))


def _default_device_for(function: Any) -> torch.device | None:
    """The job's `torch.set_default_device`, if ``function`` makes its result there."""
    devices = sys.modules.get("torch.utils._device")
    device = getattr(devices, "CURRENT_DEVICE", None)
    return device if devices and device and function in devices._device_constructors() else None


def _names_a_device(value: object) -> bool:
    return isinstance(value, (torch.device, str)) or type(value) is int


def _is_gpu(device: Any) -> bool:
    return type(device) is int or str(device).partition(":")[0] not in ("cpu", "meta")


def _cpu_for_gpu(device: Any) -> Any:
    return _CPU if _is_gpu(device) else device


class Address:
    """Where an unknown tensor lies. It can be compared, and is aligned to anything."""

    def __init__(self, tensor: Unknown, guesses: Guesses) -> None:
        self._tensor = tensor
        self._guesses = guesses

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Address) or other._tensor.contents is not self._tensor.contents:
            return False
        return other._tensor is self._tensor or self._guesses.branch(True)  # views keep no offset

    def __mod__(self, alignment: int) -> int:
        return 0

    def _refuse(self, *args: Any) -> Any:
        raise Unreplayable(_RAW_MEMORY)

    __index__ = __add__ = __sub__ = __lt__ = __gt__ = __hash__ = _refuse


def _compares_on_its_line(frame: FrameType) -> bool:
    """Whether a comparison follows on the line that ``frame`` is running."""
    code = frame.f_code
    spans = [range(start, end) for start, end, line in code.co_lines() if line == frame.f_lineno]
    for instruction in dis.get_instructions(code):
        follows = instruction.offset > frame.f_lasti and instruction.opname == "COMPARE_OP"
        if follows and any(instruction.offset in span for span in spans):
            return True
    return False


class FakeCudaMode(TorchFunctionMode):
    """The function mode of one pass. It is entered together with its engine."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._placement = engine.placement
        self.skipped_dropout = False
        self._special: dict[Any, Callable[..., Any]] = {
            Tensor.to: self._to,
            Tensor.cuda: lambda tensor, *args, **kwargs: self._moved(tensor, tensor, True),
            Tensor.cpu: lambda tensor, *args, **kwargs: self._moved(tensor, tensor, False),
            Tensor.type: self._type,
            Tensor.type_as: lambda tensor, other: self._to(tensor, other),
            **_DEVICE_ONLY,
            _DATA.__set__: self._set_data,
            **gradients.BackwardPasses(engine.ledger).stand_ins(),
            Tensor.data_ptr: self._data_ptr,
            Tensor.tensor_split: self._tensor_split,
            torch.tensor_split: self._tensor_split,
            **gradients.STAND_INS,
            F.one_hot: self._one_hot,
            F.scaled_dot_product_attention: functools.partial(attention, engine),
        }

    @passes_to_torch
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        placement = self._placement
        if function in _METADATA:
            return function(*args, **kwargs)
        if function in _ON_GPU:
            if placement.device and not _is_asked_by_torch() and placement.is_on_device(args[0]):
                return _ON_GPU[function](placement.device)
            return function(*args)
        if function == gradients.GETTER:
            return function(*args) or (gradients.needs_grad(args[0]) and not _is_asked_by_torch())
        result = self._run(function, args, kwargs)
        if function not in gradients.STAND_INS:
            gradients.pass_on(function, args, kwargs, result)
        return result

    @passes_to_torch
    def _run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        placement = self._placement
        if function in _HOST_READS:
            return self._read(function, args, kwargs)
        if function in _DROPOUTS and self._engine.load_weight and not self._engine.on_host:
            self.skipped_dropout |= bool(kwargs.get("training", True) and kwargs.get("p", 0.5))
            # A GPU's mask cannot be drawn again, and an unknown one would waste the weights.
            return args[0]
        if function in _FROM_DATA:
            args = _with_tensors_stacked(args, _FROM_DATA[function], placement)
        if function in _NUMBER_READS and _is_hidden_from_dispatch():
            return self._read(function, args, kwargs)
        if kwargs.get("device") is None and (default := _default_device_for(function)):
            kwargs = {**kwargs, "device": default}
        names_a_place = kwargs.get("device") is not None or "pin_memory" in kwargs
        if names_a_place and function not in self._special:
            return self._made_on_a_device(function, args, kwargs)
        if function in _RANDOM_FACTORIES:
            return self._drawn_on_host(function, args, kwargs)
        if function in _TAKE_THE_DEVICE_OF_THEIR_FIRST and args and isinstance(args[0], Tensor):
            return self._moved(args[0], function(*args, **kwargs), placement.is_on_device(args[0]))
        is_higher_order = getattr(function, "namespace", None) == "higher_order"
        if is_higher_order and function.name() in HIGHER_ORDER:
            with self:  # its functions are the model's own code
                return HIGHER_ORDER[function.name()](self._engine, *args, **kwargs)
        if isinstance(function, CustomOp):
            with self:
                return function.run(self._engine, args, kwargs)
        run = self._special.get(function, function)
        may_be_sparse = self._engine.has_sparse and run is function
        if may_be_sparse and (found := run_on_sparse(self._engine, function, args, kwargs)):
            return found[0]
        name = getattr(function, "__name__", "")
        placement.lower_dtype = torchapi.autocast_dtype("cuda") if placement.device else None
        try:
            if placement.casts(name, kwargs):
                args, kwargs = placement.autocast(name, args, kwargs)
                placement.lower_dtype = None  # the ops inside it are not cast again
            return run(*args, **kwargs)
        finally:
            placement.lower_dtype = None

    @passes_to_torch
    def _made_on_a_device(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
        device = kwargs.get("device")
        if device is not None:
            kwargs["device"] = _cpu_for_gpu(device)
        on_gpu = device is not None and _is_gpu(device)
        if function in _RANDOM_FACTORIES and not on_gpu:
            return self._drawn_on_host(function, args, kwargs)
        result = function(*args, **kwargs)
        if device is None or not isinstance(result, Tensor):
            return result
        return self._moved(args[0] if args else None, result, on_gpu)

    @passes_to_torch
    def _drawn_on_host(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with patch.object(self._engine, "drawing_on_host", True):
            return function(*args, **kwargs)

    def _moved(self, source: object, result: Tensor, on_gpu: bool) -> Tensor:
        """``result`` on the GPU or the host. A move between them makes a copy."""
        placement = self._placement
        if placement.device is None or placement.is_on_device(result) == on_gpu:
            return result
        if result is source:
            result = result.clone()
        placement.put([result], on_gpu)
        return result

    @passes_to_torch
    def _to(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        target = args[0] if args else kwargs.get("device")
        on_gpu = self._placement.is_on_device(tensor)
        if isinstance(target, Tensor):
            on_gpu = self._placement.is_on_device(target)
        elif _names_a_device(target):
            on_gpu = _is_gpu(target)
            if args:
                args = (_cpu_for_gpu(target), *args[1:])
            else:
                kwargs["device"] = _cpu_for_gpu(target)
        return self._moved(tensor, tensor.to(*args, **kwargs), on_gpu)

    @passes_to_torch
    def _type(self, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            prefix = "torch.cuda." if self._placement.is_on_device(tensor) else "torch."
            return tensor.type().replace("torch.", prefix)
        if isinstance(dtype, LegacyCudaType):
            dtype = f"torch.cuda.{dtype.__name__}"
        if not isinstance(dtype, str):
            return tensor.type(dtype, *args, **kwargs)
        result = tensor.type(dtype.replace(".cuda", ""), *args, **kwargs)
        return self._moved(tensor, result, ".cuda" in dtype)

    @passes_to_torch
    def _read(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Read a tensor's memory into Python. For an unknown one, that is a guess."""
        engine = self._engine
        tensor = args[0]
        if isinstance(tensor, Unknown) and engine.load_weight:
            tensor = tensor.clone()
        with torchapi.unobserved():
            if engine.is_exact(tensor):
                engine.tape.add_guard(tensor, Tensor.tolist)
                if function in _ARRAY_READS:  # an array can be written through
                    engine.tape.reusable = False
            else:
                refuse_spared([tensor])
                engine.guesses.note_number()
            return function(engine.stand_in(tensor), *args[1:], **kwargs)

    @passes_to_torch
    def _tensor_split(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor):
            args = (self._read(Tensor.tolist, args[:1], {}), *args[1:])
        return tensor.tensor_split(*args, **kwargs)

    @passes_to_torch
    def _set_data(self, tensor: Tensor, source: Tensor) -> None:
        if isinstance(tensor, Unknown) or isinstance(source, Unknown):
            self._engine.rebind(tensor, source)
            return
        tape = self._engine.tape
        tape.reusable &= not (tape.is_live(tensor) or tape.is_live(source))  # no op shows it this
        tensor.data = source

    def _data_ptr(self, tensor: Tensor) -> object:
        """Answer where the code only compares the address, as it does to find tied weights."""
        if isinstance(tensor, Unknown):
            caller = next(frame for frame in stack(sys._getframe()) if not is_replay_frame(frame))
            if _compares_on_its_line(caller):
                return Address(tensor, self._engine.guesses)
            raise Unreplayable(_RAW_MEMORY)
        self._engine.tape.reusable = False
        return tensor.data_ptr()

    def _one_hot(self, tensor: Tensor, num_classes: int = -1) -> Tensor:
        """As on CUDA, which has no check of its own and leaves that to scatter."""
        if tensor.dtype != torch.long or not tensor.numel():
            return F.one_hot(tensor, num_classes)
        classes = int(tensor.max()) + 1 if num_classes == -1 else int(num_classes)
        with patch.object(self._engine.ledger, "renamed", "one_hot"):
            return tensor.new_zeros(*tensor.shape, classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def _with_tensors_stacked(args: Any, at: int, placement: Placement) -> Any:
    """``args``, with a tensor on the host in place of a list that holds tensors."""
    if len(args) <= at or not isinstance(args[at], (list, tuple)) or not tensors_in(args[at]):
        return args
    data = _stacked(args[at])
    placement.put([data], on_device=False)
    return (*args[:at], data, *args[at + 1 :])


@passes_to_torch
def _stacked(data: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data.detach().reshape(())
    if isinstance(data, (list, tuple)) and data:
        return torch.stack([_stacked(item) for item in data])
    return torch.tensor(data)
