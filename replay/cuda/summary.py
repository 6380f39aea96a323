"""Three numbers that tell one index operand from another. The job and the replay both compute them."""

from __future__ import annotations

import torch
from torch import Tensor

from .limit import Limit, extremes_on_device


def has_total(limit: Limit) -> bool:
    """Not for a broadcast operand, whose sum could allocate all of it."""
    operand = limit.operand
    broadcast = any(
        stride == 0 and size > 1 for stride, size in zip(operand.stride(), operand.shape)
    )
    return limit.kind == "index" and not broadcast


def total_of(limit: Limit) -> int | None:
    return int(limit.values().sum()) if has_total(limit) else None


def summary_on_device(limit: Limit) -> tuple[Tensor, bool]:
    """The lowest value, the highest and the sum, where the operand lies. Then whether that sum is one."""
    lowest, highest = extremes_on_device(limit)
    summed = has_total(limit)
    return torch.stack([lowest, highest, limit.values().sum() if summed else highest]), summed
