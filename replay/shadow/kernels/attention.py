"""Stand in for `scaled_dot_product_attention`.

It holds no assert, and its CPU kernel would convert the whole mask in every layer.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import torchapi
from ..engine.dispatch import Engine
from ..engine.shapes import hands_on
from ..engine.sparing import refuse_spared
from ..engine.unknown import Unknown, unknown


@hands_on
def attention(
    engine: Engine, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """The real result if all that goes into it is known, and otherwise its shape."""
    operands = (query, key, value)
    if not any(isinstance(t, Unknown) and not t.contents.spared for t in operands):
        refuse_spared(operands)
    drops = bool(kwargs.get("dropout_p") or args[1:2] > (0,))
    with torchapi.unobserved():
        is_exact = all(engine.contents(tensor) is None for tensor in operands)
    runs_as_in_the_job = engine.on_host or (torch.backends.cuda.math_sdp_enabled() and not drops)
    if is_exact and runs_as_in_the_job:
        return F.scaled_dot_product_attention(*operands, *args, **kwargs)
    if engine.on_host and drops:
        engine.generator_in_step = False
    return unknown(
        _attention_shape(query, key, value, kwargs.get("enable_gqa", False)), query.dtype
    )


def _attention_shape(query: Tensor, key: Tensor, value: Tensor, shares_heads: bool) -> list[int]:
    """The batch dimensions broadcast. With ``shares_heads``, the heads are the query's."""
    kept = 3 if shares_heads else 2
    batch = query.shape[:-kept]
    if not batch == key.shape[:-kept] == value.shape[:-kept]:
        batch = torch.broadcast_shapes(batch, key.shape[:-kept], value.shape[:-kept])
    return [*batch, *query.shape[-kept:-1], value.shape[-1]]
