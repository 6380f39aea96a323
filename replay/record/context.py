"""Facts about the job's process: its rank, its libraries, its GPU and its random generators."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import socket
import struct
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch

from .. import torchapi
from ..frameworks.launchers import JOB_VARIABLES, RANK_VARIABLES, RESTART_VARIABLES, SIZE_VARIABLES
from ..frameworks.libraries import LIBRARIES
from ..store.records import Gpu, RankRecord
from .hostcopy import bytes_at

_TWISTER = struct.Struct("<625I")  # a Mersenne Twister's words, then its place among them


def _from_environment(names: tuple[str, ...], default: int) -> int:
    for name in names:
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return default


def group_rank() -> tuple[int, int] | None:
    """Return the rank and the world size, or None outside a process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def rank_and_size() -> tuple[int, int]:
    """Return the rank and the world size: the process group's, or else the launcher's."""
    if identity := group_rank():
        return identity
    return _from_environment(RANK_VARIABLES, 0), _from_environment(SIZE_VARIABLES, 1) or 1


def describe_process(rank: int, world_size: int, guard: bool) -> RankRecord:
    job = repr([os.environ.get(name) for name in JOB_VARIABLES]).encode()
    return RankRecord(
        rank=rank,
        world_size=world_size,
        restart=_from_environment(RESTART_VARIABLES, 0),
        job=f"{zlib.crc32(job):08x}",
        host=socket.gethostname(),
        python=sys.version.split()[0],
        guard=guard,
        tap=torchapi.CAN_TAP,
        audits=torchapi.CAN_TAP,
    )


def library_versions() -> dict[str, str]:
    loaded = (sys.modules[name] for name in sorted(LIBRARIES) if name in sys.modules)
    return {module.__name__: str(getattr(module, "__version__", "")) for module in loaded}


def describe_gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    uuid = getattr(properties, "uuid", None)
    driver = None
    with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as file:
        driver = file.read().strip()
    capability = properties.major, properties.minor
    return Gpu(index, properties.name, uuid and f"GPU-{uuid}", driver, capability)


@functools.cache
def has_gpu() -> bool:
    return torch.cuda.device_count() > 0  # `is_available` would forbid the process to fork


def current_device() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def random_states(gpu: int | None) -> dict[str, bytes]:
    """Return the states of the job's generators. All are on the host, CUDA's included."""
    state = torch.default_generator.get_state()
    states = {
        "rng.torch": bytes_at(state.data_ptr(), state.numel()),
        "rng.python": _TWISTER.pack(*random.getstate()[1]),
    }
    if gpu is not None:
        state = torch.cuda.default_generators[gpu].get_state()
        states["rng.cuda"] = bytes_at(state.data_ptr(), state.numel())
    numpy: Any = sys.modules.get("numpy.random")
    if hasattr(numpy, "get_bit_generator"):
        twister = _numpy_reader(numpy.get_bit_generator())()
    else:
        twister = _twister_bytes(numpy.get_state(legacy=False)) if numpy else None
    if twister:
        states["rng.numpy"] = twister
    return states


@functools.lru_cache(maxsize=1)  # which also keeps the generator, and so its address, alive
def _numpy_reader(generator: Any) -> Callable[[], bytes | None]:
    """Return a function that reads a NumPy bit generator's state.

    The state is read before every model call, and NumPy's public way takes longer than all the
    other generators together. So it is read from the address that the generator publishes, once
    that has been seen to give the same bytes.
    """
    if _twister_bytes(generator.state) is None:
        return lambda: None
    from_memory = functools.partial(bytes_at, generator.ctypes.state_address, _TWISTER.size)
    if from_memory() == _twister_bytes(generator.state):
        return from_memory
    return lambda: _twister_bytes(generator.state)


def _twister_bytes(state: Any) -> bytes | None:
    """Return a NumPy state in the layout of `_TWISTER`, or None for another kind of generator."""
    if state["bit_generator"] != "MT19937":
        return None
    return bytes(state["state"]["key"]) + int(state["state"]["pos"]).to_bytes(4, "little")
