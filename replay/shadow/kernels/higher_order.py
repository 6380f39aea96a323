"""Stand in for the ops that take functions: `torch.cond`, `torch.while_loop` and FlexAttention."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine.dispatch import Engine
from ..engine.unknown import unknown


def _cond(engine: Engine, condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return if_true(*operands) if condition else if_false(*operands)


def _while_loop(engine: Engine, goes_on: Any, body: Any, carried: Any, constants: Any) -> Any:
    while goes_on(*carried, *constants):
        carried = body(*carried, *constants)
    return tuple(carried)


def _flex_attention(
    engine: Engine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: tuple[Any, ...],
    *options: Any,
) -> tuple[Tensor, ...]:
    """The kernel asserts only where the user's two functions index a tensor."""
    batch, heads, rows, _ = query.shape
    positions = [_position_below(size) for size in (batch, heads, rows, key.shape[2])]
    mask_mod = block_mask[-1]
    before = len(engine.ledger.trail)
    score_mod(unknown([1], torch.float32), *positions)
    mask_mod(*positions)
    del engine.ledger.trail[before:]  # the job fused these ops, and has no record of them
    engine.ledger.stepped_over(None, may_assert=False)
    output = unknown([batch, heads, rows, value.shape[-1]], query.dtype)
    has_maxima = hasattr(sys.modules["torch.nn.attention.flex_attention"], "AuxRequest")
    statistics = 2 if has_maxima else 1
    return output, *(unknown([batch, heads, rows], torch.float32) for _ in range(statistics))


def _position_below(size: int) -> Tensor:
    """Any position. The kernel skips masked blocks, so none is sure to be reached."""
    position = unknown([1], torch.int64)
    position.contents.range = (0, max(size - 1, 0))
    return position


STAND_INS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "flex_attention": _flex_attention,
}
