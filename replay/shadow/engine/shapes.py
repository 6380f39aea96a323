"""The shapes of an op's results, as its meta kernel predicts them.

A deep model repeats itself, so predictions are cached.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torchapi
from ..errors import Unreplayable, passes_to_torch
from ..trees import map_leaves, tensors_in

_MAX_CACHED = 20_000
_cache: dict[Any, Any] = {}


class TensorMeta(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> TensorMeta:
        if tensor.layout is torch.strided:
            return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        return cls.dense(tensor.shape, tensor.dtype)

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype) -> TensorMeta:
        strides = []
        step = 1
        for size in reversed(shape):
            strides.append(step)
            step *= max(size, 1)
        return cls(tuple(shape), tuple(reversed(strides)), dtype)


def memory_of(tensor: Tensor) -> int:
    """Return an id that a real tensor shares with its views."""
    return torchapi.storage_id(tensor) if tensor.layout is torch.strided else id(tensor)


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return TensorMeta.of(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    if isinstance(value, (int, float)):
        return value, type(value)  # 1, 1.0 and True promote differently
    return value


def predict(op: torchapi.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the op's result, with a `TensorMeta` in place of each tensor."""
    key = (op, _key(args), _key(tuple(kwargs.items())) if kwargs else ())
    try:
        return _cache[key]
    except KeyError:
        pass
    if len(_cache) > _MAX_CACHED:
        _cache.clear()
    if by_hand := _BY_HAND.get(torchapi.op_name(op)):
        metas = by_hand(*args, **kwargs)
    else:
        metas = _on_meta(op, args, kwargs)
    _cache[key] = metas
    return metas


def _on_meta(op: torchapi.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    @passes_to_torch
    def run(floats: torch.dtype | None) -> Any:
        def to_meta(tensor: Tensor) -> Tensor:
            shape, stride, dtype = TensorMeta.of(tensor)
            if floats and dtype.is_floating_point:
                dtype = floats
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")

        named = map_leaves(to_meta, kwargs, Tensor)
        if "device" in torchapi.argument_names(op)[len(args) :]:
            named["device"] = "meta"
        return map_leaves(TensorMeta.of, op(*map_leaves(to_meta, args, Tensor), **named), Tensor)

    try:
        return run(None)
    except NotImplementedError:
        why = f"{op.name()} has no shape function, and does not run on stand-in values"
        raise Unreplayable(why) from None
    except (RuntimeError, AssertionError, TypeError) as error:
        # CUDA's autocast and mixed-precision kernels accept dtypes that the CPU's do not.
        floats = [tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()]
        if len(set(floats)) < 2:
            raise
        try:
            return run(floats[0])
        except Exception:
            raise error from None


def _grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
    *args: Any,
    **kwargs: Any,
) -> TensorMeta:
    groups = []
    if left.dim() == right.dim():
        groups = [len(offs) if left.dim() == 2 else left.shape[0]]
    return TensorMeta.dense([*groups, left.shape[-2], right.shape[-1]], out_dtype or left.dtype)


def _ctc_loss(scores: Tensor, *args: Any, **kwargs: Any) -> tuple[TensorMeta, ...]:
    frames, batch = scores.shape[:2]
    return tuple(TensorMeta.dense(shape, scores.dtype) for shape in ([batch], [batch, frames, 1]))


def _histc(values: Tensor, bins: int = 100, *args: Any, **kwargs: Any) -> TensorMeta:
    return TensorMeta.dense([bins], values.dtype)


_BY_HAND: dict[str, Callable[..., Any]] = {
    "_grouped_mm": _grouped_mm,  # its meta kernel takes only aligned bfloat16
    "_ctc_loss": _ctc_loss,  # it has no meta kernel, and its CPU kernel can crash on a bad target
    "histc": _histc,
}
