"""Quantisers store a float8 weight beside the scales that it must be multiplied by."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def scale_name(name: str, stored: Container[str]) -> str | None:
    """The name of a weight's scales, as transformers, compressed-tensors or ComfyUI write it. None without any."""
    module, dot, last = name.rpartition(".")
    candidates = (
        f"{name}_scale_inv",
        f"{name}_scale",
        f"{module}{dot}scale_{last}",
        f"{module}{dot}scale",
    )
    return next((candidate for candidate in candidates if candidate in stored), None)


def scaled(weight: Tensor, scales: Tensor) -> Tensor:
    """The weight in float32. There is one scale for all of it, for each row, or for each block."""
    scales = scales.float()
    while scales.dim() < weight.dim():
        scales = scales.unsqueeze(-1)
    for dim, size in enumerate(weight.shape):
        count = scales.shape[dim]
        if count not in (1, size):
            scales = scales.repeat_interleave(_block_size(size, count), dim).narrow(dim, 0, size)
    return weight.float().mul_(scales)


def _block_size(size: int, count: int) -> int:
    """The last block may be short, so this is the one power of two that gives ``count`` blocks, if there is one."""
    smallest = -(-size // count)
    power_of_two = 1 << (smallest - 1).bit_length()
    return power_of_two if -(-size // power_of_two) == count else smallest
