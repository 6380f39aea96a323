"""Answer `torch.cuda` as the job's GPU would.

Streams and events order nothing here, as all runs in order.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch

from ...cuda.rules import rules_of_gpu
from ...store.records import Gpu

_IDLE = re.compile(
    r"synchronize|init|empty_cache|ipc_collect|_sleep|(manual_)?seed(_all)?|(re)?set_\w+"
)
_COUNTERS = re.compile(
    r"(max_)?memory_(allocated|reserved|cached|usage)|utilization|temperature|power_draw|clock_rate"
    r"|get_sync_debug_mode|initial_seed"
)
_STREAMS_AND_CONTEXTS = (
    "Stream",
    "current_stream",
    "default_stream",
    "stream",
    "device",
    "device_of",
)
_MEMORY = 80 << 30
_HostGenerator = torch.Generator
_HostStream: Any = torch.Stream


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class FakeEvent:
    """A CUDA event that has always happened."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: FakeEvent) -> float:
        return 1.0


class FakeStream(_HostStream):
    """A CUDA stream that is always idle. It is one of the CPU's, so that torch accepts it."""

    cuda_stream = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return _HostStream.__new__(cls, stream_id=0, device_index=0, device_type=0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __enter__ = __exit__ = wait_event = wait_stream = synchronize = _nothing

    def query(self) -> bool:
        return True

    def record_event(self, event: FakeEvent | None = None) -> FakeEvent:
        return event or FakeEvent()


class _Generator(torch.Generator):
    """`torch.Generator` for any device. Draws from a model's own generator are unknown anyway."""

    def __new__(cls, device: object = None) -> Any:
        return _HostGenerator()


class LegacyCudaType(type):
    """A type such as `torch.cuda.LongTensor`.

    What it makes lies on the GPU, and so do its draws.
    """

    host_type: Any

    def __call__(cls, *args: Any, device: object = None) -> Any:
        return cls.host_type(*(arg.cpu() if torch.is_tensor(arg) else arg for arg in args)).cuda()

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.host_type) and value.is_cuda


def _legacy_cuda_type(name: str) -> LegacyCudaType:
    host_type = getattr(torch, name)
    attributes = {"host_type": host_type, "dtype": host_type.dtype, "is_cuda": True}
    return LegacyCudaType(name, (), attributes)


_FLOAT_KINDS = ("Float", "Double", "Half", "BFloat16")
_WHOLE_KINDS = ("Long", "Int", "Short", "Char", "Byte", "Bool")
LEGACY_TYPES = {
    f"{kind}Tensor": _legacy_cuda_type(f"{kind}Tensor") for kind in _FLOAT_KINDS + _WHOLE_KINDS
}


@functools.cache
def _functions_named(pattern: re.Pattern[str]) -> list[str]:
    return [name for name in dir(torch.cuda) if pattern.fullmatch(name)]


def _is_available(depth: int = 1) -> bool:
    """Say yes only to the model's code. torch's own would go on to look for kernels."""
    asker = str(sys._getframe(depth).f_globals.get("__name__"))
    return not asker.startswith("torch.") or asker.startswith(("torch.amp", "torch.cuda.amp"))


@contextlib.contextmanager
def pretend_cuda(gpu: Gpu | None) -> Iterator[None]:
    """Patch `torch.cuda` for one pass. Without ``gpu``, only calls that need none are answered."""
    answers: dict[str, Any] = dict(LEGACY_TYPES)
    answers |= dict.fromkeys(_functions_named(_IDLE), _nothing)
    answers |= dict.fromkeys(_STREAMS_AND_CONTEXTS, FakeStream)
    answers |= {"Event": FakeEvent, "current_device": lambda: (gpu and gpu.index) or 0}
    with contextlib.ExitStack() as stack:
        if gpu:
            answers |= _about(gpu)
            stack.enter_context(rules_of_gpu(gpu.name, gpu.capability))
            stack.enter_context(patch.object(torch, "Generator", _Generator))
            marks: dict[str, Any] = dict.fromkeys(("range_push", "range_pop", "mark"), _nothing)
            stack.enter_context(patch.multiple(torch.cuda.nvtx, **marks))
            stack.enter_context(patch.multiple(torch.cuda.profiler, start=_nothing, stop=_nothing))
            fakes = patch.multiple(torch, Stream=FakeStream, Event=FakeEvent, create=True)
            stack.enter_context(fakes)
            if accelerator := sys.modules.get("torch.accelerator"):
                functions = _as_accelerator(vars(accelerator), answers)
                stack.enter_context(patch.multiple(accelerator, **functions))
        stack.enter_context(patch.multiple(torch.cuda, **answers))
        yield


def _as_accelerator(functions: dict[str, Any], answers: dict[str, Any]) -> dict[str, Any]:
    """`torch.accelerator` has the functions of `torch.cuda`, a few of them under other names."""
    real = functions["current_accelerator"]

    def current_accelerator(*args: Any, **kwargs: Any) -> Any:
        return torch.device("cuda") if _is_available(depth=2) else real(*args, **kwargs)

    renamed = {
        "current_accelerator": current_accelerator,
        "current_device_index": answers["current_device"],
        "device_index": FakeStream,
        "set_device_index": _nothing,
    }
    return {name: answer for name, answer in (answers | renamed).items() if name in functions}


def _about(gpu: Gpu) -> dict[str, Any]:
    """Return the functions of `torch.cuda` that describe the card, with plausible answers."""
    major, minor = (*(gpu.capability or ()), 8, 0)[:2]
    card = types.SimpleNamespace(
        name=gpu.name or "",
        major=major,
        minor=minor,
        total_memory=_MEMORY,
        multi_processor_count=108,
    )
    facts = {
        "device_count": (gpu.index or 0) + 1,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_capability": (major, minor),
        "get_device_name": card.name,
        "get_device_properties": card,
        "mem_get_info": (_MEMORY, _MEMORY),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(_functions_named(_COUNTERS), 0),
        "memory_stats": collections.defaultdict(int),
        "memory_summary": "",
    }
    answers = {name: lambda *args, fact=fact, **kwargs: fact for name, fact in facts.items()}
    return {**answers, "is_available": _is_available}
