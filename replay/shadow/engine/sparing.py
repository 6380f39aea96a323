"""Leave out large masks and tables of floats that lead to no check. A causal mask alone can cost more than a replay.

Such a result is made unknown, and marked as spared. If anything then asks for its values, the pass does not count.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .shapes import TensorMeta
from .unknown import Unknown

FEWEST_SPARED_ELEMENTS = 1 << 14


class ValuesNeeded(BaseException):
    """Ends a pass that spared too much. Not an Exception, so that the model's own handlers let it pass."""


def is_worth_sparing(results: list[TensorMeta], inputs: list[Tensor]) -> bool:
    """For an op that spreads its inputs out, as a broadcast or an outer product does."""
    if len(results) != 1 or not (
        results[0].dtype is torch.bool or results[0].dtype.is_floating_point
    ):
        return False
    size = math.prod(results[0].shape)
    return size >= FEWEST_SPARED_ELEMENTS and all(tensor.numel() < size for tensor in inputs)


def is_spared(tensor: object) -> bool:
    return isinstance(tensor, Unknown) and tensor.contents.spared


def refuse_spared(tensors: Iterable[object]) -> None:
    if any(map(is_spared, tensors)):
        raise ValuesNeeded


def mark_spared(outputs: list[Unknown], inputs: list[Tensor]) -> None:
    """Floats that mix with the weights' own would have been unknown anyway."""
    weighted = any(
        isinstance(t, Unknown)
        and t.is_floating_point()
        and not (t.contents.range or t.contents.spared)
        for t in inputs
    )
    for output in outputs:
        output.contents.spared = not (weighted and output.is_floating_point())
