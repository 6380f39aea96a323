"""Follow CUDA graphs. A replay runs no Python, so what the capture ran is recorded again on its static inputs."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import torchapi


class StaticTensor:
    """A tensor that a graph reads, held weakly."""

    def __init__(self, tensor: Tensor, is_older: bool) -> None:
        """``is_older`` if its memory was the job's before the graph's capture began."""
        base = torchapi.base_of(tensor)
        self._base, self._writes = weakref.ref(base), torchapi.write_count(base)
        self._view = tensor.shape, tensor.stride(), tensor.storage_offset()
        self._dtype = tensor.dtype
        # An inference tensor counts no writes. One that the graph did not make is taken to be an input.
        self._is_input = tensor.is_inference() and is_older
        if self._is_input:  # nor does a view of one know its base, which outlives it
            self._storage = weakref.ref(tensor.untyped_storage())

    def now(self) -> Tensor:
        """Its values if the host has refilled it. Otherwise the graph may compute it, and only its shape is known."""
        if self._is_input and (storage := self._storage()) is not None:
            shape, stride, offset = self._view
            return torch.empty(0, dtype=self._dtype, device=storage.device).set_(
                storage, offset, shape, stride
            )
        base = self._base()
        if base is None or base.dtype != self._dtype or torchapi.write_count(base) == self._writes:
            return torch.empty(self._view[0], dtype=self._dtype, device="meta")
        return base.as_strided(*self._view)


@dataclass
class Graphs:
    """Each graph's actions: what the recorder does before a replay."""

    capturing: list[Callable[..., Any]] = field(default_factory=list)
    _actions: weakref.WeakKeyDictionary[Any, list[Callable[..., Any]]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    _older: set[int] = field(
        default_factory=set
    )  # the storages of inference tensors, as a capture began

    def begin(self) -> None:
        tensors = (found for found in gc.get_referrers(Tensor) if type(found) is Tensor)
        inference = (
            tensor
            for tensor in tensors
            if tensor.is_inference() and torchapi.has_plain_data(tensor)
        )
        self._older = set(map(torchapi.storage_id, inference))

    def held_weakly(self, value: Any) -> Callable[[], Any]:
        """``value``, to be asked for at each replay."""
        if isinstance(value, Tensor):
            is_older = torchapi.has_plain_data(value) and torchapi.storage_id(value) in self._older
            return StaticTensor(value, is_older).now
        if type(value) in (list, tuple):
            items = [self.held_weakly(item) for item in value]
            kind = type(value)
            return lambda: kind(item() for item in items)
        if type(value) is dict:
            entries = {key: self.held_weakly(item) for key, item in value.items()}
            return lambda: {key: item() for key, item in entries.items()}
        plain = value if isinstance(value, (type(None), bool, int, float, str)) else object()
        return lambda: plain

    def captured(self, graph: object) -> None:
        self._older = set()
        self._actions[graph], self.capturing = self.capturing, []

    def actions_of(self, graph: object) -> list[Callable[..., Any]]:
        return self._actions.get(graph, [])
