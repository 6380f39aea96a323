"""Three numbers that tell one index operand from another.

The job and the replay both compute them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .limit import Limit, extremes_on_device


def _has_total(limit: Limit) -> bool:
    """Whether the operand is summed. The sum of a broadcast one could allocate all of it."""
    dims = zip(limit.operand.stride(), limit.operand.shape)
    is_broadcast = any(stride == 0 and size > 1 for stride, size in dims)
    return limit.kind == "index" and not is_broadcast


def total_of(limit: Limit) -> int | None:
    return int(limit.values().sum()) if _has_total(limit) else None


def summary_on_device(limit: Limit) -> tuple[Tensor, bool]:
    """Return the lowest value, the highest and the sum, and whether that third is a sum at all."""
    lowest, highest = extremes_on_device(limit)
    is_summed = _has_total(limit)
    total = limit.values().sum() if is_summed else highest
    return torch.stack([lowest, highest, total]), is_summed
