"""Put a shadow model into the state that it had at one call, and back afterwards."""

from __future__ import annotations

import array
import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from ... import torchapi
from ...store.records import CallRecord
from ...store.writer import Blob
from ..engine.unknown import Unknown
from .inputs import Decoder, to_tensor
from .rebuild import Shadow
from .snapshot import Snapshot, Watched

_MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


class Baseline:
    """A forward pass may change its model, and one batch's replay must not affect the next."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._constants = [(tensor, tensor.clone()) for tensor in shadow.constants]
        self._training: bool | str | None = None
        states: list[Any] = [vars(owner) for owner in (*shadow.modules.values(), *shadow.configs)]
        states += {
            id(function.__globals__): function.__globals__ for function in shadow.functions
        }.values()
        tables, data = [], []
        for state in states:
            for name, value in state.items():
                if name in _MODULE_TABLES:
                    tables.append(value)
                elif type(value) in (list, dict) and name != "__builtins__":
                    data.append(value)
        self._watched, self._holders = Watched([*states, *tables], data), [*states, *tables, *data]

    def _set_training(self, flags: bool | str) -> None:
        for number, module in enumerate(self._shadow.modules.values()):
            vars(module)["training"] = flags if isinstance(flags, bool) else flags[number] == "1"
        self._training, self._snapshot = flags, Snapshot(self._watched)
        self._saved = [holder.copy() for holder in self._holders]

    @contextlib.contextmanager
    def restored(self, training: bool | str) -> Iterator[None]:
        """``training`` has the modules' flags, which stay as they are until a call has others."""
        if training != self._training:
            self._set_training(training)
        try:
            yield
        finally:
            if not self._snapshot.is_current():
                self._restore_containers()
            for tensor, before in self._constants:
                if not _has_same_values(tensor, before):
                    tensor.data = before.clone()

    def _restore_containers(self) -> None:
        for holder, before in zip(self._holders, self._saved):
            if not holder and not before:
                continue
            holder.clear()
            if isinstance(holder, list):
                holder.extend(before)
            else:
                holder.update(before)


def share_idle_hooks(shadow: Shadow) -> None:
    """Each module has ten empty tables that a replay never fills. One set for all keeps a `Snapshot` in the cache."""
    shared: dict[str, Any] = {}
    for module in shadow.modules.values():
        state = vars(module)
        for name in state.keys() & torchapi.MODULE_STATE:
            if (
                name not in _MODULE_TABLES
                and isinstance(state[name], (dict, set))
                and not state[name]
            ):
                state[name] = shared.setdefault(name, state[name])


def _has_same_values(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return (
        tensor.dtype == other.dtype
        and not torchapi.may_be_exposed(tensor)
        and torch.equal(tensor, other)
    )


def apply_state(shadow: Shadow, call: CallRecord, decoder: Decoder) -> None:
    for kind, owner, key, node in call.state:
        if kind == "global":
            holder = shadow.functions[int(owner)].__globals__ if shadow.functions else {}
        else:
            module = shadow.modules[str(owner)]
            holder = vars(module.config if kind == "config" else module)
            if kind == "buffer":
                holder = module._buffers
        if key in holder and not (
            kind == "config" and isinstance(node, (str, dict))
        ):  # a name could fetch a kernel
            holder[key] = value = decoder.decode(node)
            if kind == "buffer" and isinstance(
                value, Unknown
            ):  # it has changed, but a checkpoint may hold it
                value.weight_names = (f"{owner}.{key}" if owner else key,)


@contextlib.contextmanager
def surroundings(shadow: Shadow, call: CallRecord, blobs: dict[str, Blob]) -> Iterator[None]:
    """The call's autocast, determinism, random state and patched libraries."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(had_gradients(call)))
        dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(call.autocast or "")
        if dtype:
            on_cpu = call.on_host or call.autocast_on_cpu
            stack.enter_context(
                torch.autocast("cpu" if on_cpu else "cuda", dtype, cache_enabled=False)
            )
        before = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.callback(torchapi.set_deterministic, *before)
        torchapi.set_deterministic(call.deterministic, True)
        for cls, name, method in shadow.patched:
            stack.enter_context(patch.object(cls, name, method, create=True))
        for name, module in shadow.imports.items():
            if name not in sys.modules:
                sys.modules[name] = module
                stack.callback(sys.modules.pop, name, None)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        _set_random_state(blobs)
        yield


def had_gradients(call: CallRecord) -> bool:
    """An older capture does not say, and then training is taken to mean so."""
    if call.grad is None:
        return call.training is not False and call.phase != "generate"
    return call.grad


def _set_random_state(blobs: dict[str, Blob]) -> None:
    if "rng.torch" in blobs:
        torch.set_rng_state(to_tensor(blobs["rng.torch"]))
    if "rng.python" in blobs:
        random.setstate((3, tuple(array.array("I", bytes(blobs["rng.python"].data))), None))
    if "rng.numpy" in blobs:
        words = np.frombuffer(blobs["rng.numpy"].data, np.uint32)
        np.random.set_state(("MT19937", words[:-1], int(words[-1]), 0, 0.0))


def host_random_state() -> tuple[Any, ...]:
    """Equal before and after a replay if the model drew nothing from Python or NumPy."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]
