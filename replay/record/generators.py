"""The states of the job's random generators. All are on the host, CUDA's seed and offset included.

They are read before every call. NumPy's public way takes longer than all the rest, so its Mersenne
Twister is read through the address that it publishes, once that has been seen to give the same bytes.
"""

from __future__ import annotations

import functools
import random
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch

from .hostcopy import bytes_at

_TWISTER = struct.Struct("<625I")  # the words, then the place among them
_WORD = 4


def random_states(gpu: int | None) -> dict[str, bytes]:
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
    if _twister_bytes(generator.state) is None:
        return lambda: None
    from_memory = functools.partial(bytes_at, generator.ctypes.state_address, _TWISTER.size)
    if from_memory() == _twister_bytes(generator.state):
        return from_memory
    return lambda: _twister_bytes(generator.state)


def _twister_bytes(state: Any) -> bytes | None:
    """None unless the generator is the default kind."""
    if state["bit_generator"] != "MT19937":
        return None
    return bytes(state["state"]["key"]) + int(state["state"]["pos"]).to_bytes(_WORD, "little")
