"""Tell where tensors are not finite, from a few numbers for each.

A sum is finite only if all of its terms are. So a tensor's row sums tell which samples hold a NaN,
and a scan of each weight's largest magnitude tells whether a NaN has reached the model.
"""

from __future__ import annotations

import array
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ... import torchapi
from ...cuda.limit import without_repeats
from ...frameworks.wrappers import join
from ...store.records import Spread
from ..model.weights import FLOATS, TensorSlot, may_be_mapped, readable_part
from .autograd import largest_magnitudes

_MOST_CELLS = 1 << 16
_FEW_ELEMENTS = 4096
_STATISTICS = ("running_mean", "running_var")
Kind = Literal["weight", "gradient", "statistic"]


def is_readable(value: object) -> bool:
    """Whether it is a tensor of floats whose values are in memory."""
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        return False
    if not torchapi.has_plain_data(value) or not value.numel():
        return False
    return value.untyped_storage().nbytes() > 0  # FSDP frees storage under live tensors


def row_sums(tensor: Tensor) -> Tensor:
    """Return the sum of each row, or of everything if the rows are too many.

    A sequence-first model has its batch on the second axis of three, so that axis is kept too.
    """
    shape = tensor.shape
    if not shape or shape[0] > _MOST_CELLS:
        kept_axes = 0
    elif len(shape) == 3 and shape[0] * shape[1] <= _MOST_CELLS:
        kept_axes = 2
    else:
        kept_axes = 1
    summed = tuple(range(kept_axes, len(shape)))
    return tensor.sum(summed, dtype=torch.float32) if summed else tensor


class RowSums:
    """A tensor's row sums on the host.

    Reading them waits for the device, so this is for a step that is known to be unhealthy.
    """

    def __init__(self, sums: Tensor, shape: Sequence[int]) -> None:
        """``sums`` are the `row_sums` of a tensor of this shape."""
        self._shape = list(shape)
        self._axes = sums.dim()
        self._values: list[float] = sums.reshape(-1).tolist()
        self.is_finite = all(map(math.isfinite, self._values))
        self.has_nan = any(map(math.isnan, self._values))
        self.is_spoiled = self.has_nan or math.inf in self._values  # masks are made of -inf

    def spread(self) -> Spread:
        """Return the rows with a NaN or +inf or, if there are none, those with -inf."""
        if self.is_spoiled:
            bad = [n for n, value in enumerate(self._values) if not value < math.inf]
        else:
            bad = [n for n, value in enumerate(self._values) if value == -math.inf]
        if self._axes < 2:
            return Spread(self._shape, bad if self._axes else None)
        width = self._shape[1]
        rows = sorted({n // width for n in bad})
        columns = sorted({n % width for n in bad})
        return Spread(self._shape, rows, columns)


def read_row_sums(tensor: Tensor) -> RowSums:
    return RowSums(row_sums(tensor), tensor.shape)


class ScanEntry(NamedTuple):
    """One tensor of a scan."""

    kind: Kind
    name: str


def statistic_slots(modules: Mapping[str, Module]) -> list[TensorSlot]:
    return [
        TensorSlot(join(prefix, key), weakref.ref(module), key)
        for prefix, module in modules.items()
        for key in _STATISTICS
        if key in module._buffers
    ]


class WeightScan:
    """The largest magnitude in each weight, gradient and running statistic.

    It is computed on the device. The caller reads `tensors`, and gives their bytes to `complete`.
    """

    def __init__(self, slots: Iterable[TensorSlot], gradients: bool) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[tuple[ScanEntry, Tensor]]] = {}
        for slot in slots:
            for kind, tensor in _values(slot, gradients):
                group = groups.setdefault((tensor.device, tensor.dtype), [])
                group.append((ScanEntry(kind, slot.name), tensor))
        self._entries = [entry for group in groups.values() for entry, _ in group]
        self.tensors = [
            _magnitudes([tensor for _, tensor in group]).float() for group in groups.values()
        ]
        self.largest: dict[ScanEntry, float] = {}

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
    """Return the largest magnitude of each. They must share a device and a dtype."""
    if tensors[0].is_cpu and any(tensor.numel() > _FEW_ELEMENTS for tensor in tensors):
        # The host's norm is not vectorised, and would take twenty times as long.
        extremes = [torch.stack(without_repeats(tensor).aminmax()) for tensor in tensors]
        return torch.stack(extremes).abs().amax(1)
    return torch.stack(largest_magnitudes(tensors))


def _values(slot: TensorSlot, gradients: bool) -> Iterator[tuple[Kind, Tensor]]:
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
