"""Read all the trained weights, their gradients and the norms' statistics, to see whether a NaN has lasted."""

from __future__ import annotations

import array
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ...cuda.limit import without_repeats
from ...frameworks.wrappers import join
from ..model.weights import Slot, may_be_mapped, readable_part
from .autograd import largest_magnitudes
from .marks import is_readable

_FEW_ELEMENTS = 4096
_STATISTICS = ("running_mean", "running_var")

Kind = Literal["weight", "gradient", "statistic"]


class Entry(NamedTuple):
    kind: Kind
    name: str


def statistic_slots(modules: Mapping[str, Module]) -> list[Slot]:
    return [
        Slot(join(prefix, key), weakref.ref(module), key)
        for prefix, module in modules.items()
        for key in _STATISTICS
        if key in module._buffers
    ]


class Scan:
    """The largest magnitude in each tensor. `tensors` are to be read, and their bytes given to `complete`."""

    def __init__(self, slots: Iterable[Slot], gradients: bool) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[tuple[Entry, Tensor]]] = {}
        for slot in slots:
            for kind, tensor in _values(slot, gradients):
                groups.setdefault((tensor.device, tensor.dtype), []).append(
                    (Entry(kind, slot.name), tensor)
                )
        self._entries = [entry for group in groups.values() for entry, _ in group]
        self.tensors = [
            _magnitudes([tensor for _, tensor in group]).float() for group in groups.values()
        ]
        self.largest: dict[Entry, float] = {}

    def complete(self, data: list[bytes]) -> None:
        self.largest = dict(zip(self._entries, array.array("f", b"".join(data))))
        self.tensors = []

    def non_finite(self, kind: Kind) -> list[str]:
        return [
            entry.name
            for entry, value in self.largest.items()
            if not value < math.inf and entry.kind == kind
        ]

    def with_nan(self) -> list[str]:
        return [
            entry.name
            for entry, value in self.largest.items()
            if math.isnan(value) and entry.kind == "weight"
        ]


def _magnitudes(tensors: list[Tensor]) -> Tensor:
    """The largest of each. They share a device and a dtype."""
    if tensors[0].is_cpu and any(tensor.numel() > _FEW_ELEMENTS for tensor in tensors):
        # The host's norm is not vectorised: over offloaded weights it would take twenty times as long.
        return (
            torch.stack([torch.stack(without_repeats(tensor).aminmax()) for tensor in tensors])
            .abs()
            .amax(1)
        )
    return torch.stack(largest_magnitudes(tensors))


def _values(slot: Slot, gradients: bool) -> Iterator[tuple[Kind, Tensor]]:
    tensor = slot.tensor
    if tensor is None or isinstance(tensor, torchapi.LazyTensor):
        return
    readable = readable_part(tensor)
    is_read_whole = tensor.requires_grad and not vars(slot.module()).get("sparse")
    if readable and not may_be_mapped(readable[0], is_read_whole):
        yield ("statistic" if slot.key in _STATISTICS else "weight"), readable[0]
    if gradients and tensor.is_leaf and tensor.grad is not None:
        gradient = torchapi.local_shard(tensor.grad)
        if is_readable(gradient):
            yield "gradient", gradient
