"""Sparing: a pass leaves out large masks and tables of floats that lead to no check.

A causal mask alone can cost more than the rest of a replay. So its result is made unknown, and
marked as spared. If anything then asks for its values, the pass ends, and runs again without
sparing.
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
    """The signal that ends a pass which spared too much.

    It is not an Exception, so that the model's own handlers let it pass.
    """


def is_worth_sparing(results: list[TensorMeta], inputs: list[Tensor]) -> bool:
    """Return whether an op spreads its inputs out, as a broadcast or an outer product does."""
    if len(results) != 1:
        return False
    shape, _, dtype = results[0]
    if dtype is not torch.bool and not dtype.is_floating_point:
        return False
    size = math.prod(shape)
    return size >= FEWEST_SPARED_ELEMENTS and all(tensor.numel() < size for tensor in inputs)


def is_spared(tensor: object) -> bool:
    return isinstance(tensor, Unknown) and tensor.contents.spared


def refuse_spared(tensors: Iterable[object]) -> None:
    if any(map(is_spared, tensors)):
        raise ValuesNeeded


def mark_spared(outputs: list[Unknown], inputs: list[Tensor]) -> None:
    """Mark an op's outputs, but for floats that mix with weights and would be unknown anyway."""
    floats = [t.contents for t in inputs if isinstance(t, Unknown) and t.is_floating_point()]
    has_weights = any(not contents.range and not contents.spared for contents in floats)
    for output in outputs:
        output.contents.spared = not (has_weights and output.is_floating_point())
