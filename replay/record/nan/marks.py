"""A mark is a tensor's sum for each row, which tells where it is not finite."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ... import torchapi
from ...store.nan import Spread
from ..model.weights import FLOATS

_MOST_CELLS = 1 << 16


def is_readable(value: object) -> bool:
    if not (
        isinstance(value, Tensor)
        and value.dtype in FLOATS
        and torchapi.has_plain_data(value)
        and value.numel()
    ):
        return False
    return value.untyped_storage().nbytes() > 0  # FSDP frees storage under live tensors


def row_sums(tensor: Tensor) -> Tensor:
    """Sequence-first models keep the batch on the second axis of three, so that one is kept too."""
    shape = tensor.shape
    axes = 2 if len(shape) == 3 and shape[0] * shape[1] <= _MOST_CELLS else int(len(shape) > 0)
    if shape and shape[0] > _MOST_CELLS:
        axes = 0
    summed = tuple(range(axes, len(shape)))
    return tensor.sum(summed, dtype=torch.float32) if summed else tensor


class Mark:
    """It waits for the device, so it is for a step that is known to be unhealthy."""

    def __init__(self, sums: Tensor, shape: Sequence[int]) -> None:
        """``sums`` are the `row_sums` of a tensor of this shape."""
        self._shape = list(shape)
        self._axes = sums.dim()
        self._values: list[float] = sums.reshape(-1).tolist()
        self.is_finite = all(map(math.isfinite, self._values))
        self.has_nan = any(map(math.isnan, self._values))
        self.is_spoiled = self.has_nan or math.inf in self._values  # masks are made of -inf

    def spread(self) -> Spread:
        bad = [
            n
            for n, value in enumerate(self._values)
            if not (value < math.inf if self.is_spoiled else value > -math.inf)
        ]
        if self._axes < 2:
            return Spread(self._shape, bad if self._axes else None)
        width = self._shape[1]
        return Spread(
            self._shape, sorted({n // width for n in bad}), sorted({n % width for n in bad})
        )


def mark_of(tensor: Tensor) -> Mark:
    return Mark(row_sums(tensor), tensor.shape)
