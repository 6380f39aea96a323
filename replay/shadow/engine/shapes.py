"""Predict an op's output shapes with meta kernels. A deep model repeats itself, so answers are cached."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ... import torchapi

F = TypeVar("F", bound=Callable[..., Any])
_MAX_CACHED = 20_000
_cache: dict[Any, Any] = {}


class Unreplayable(Exception):
    """The model needs something that a replay cannot give it."""


class MissingLibrary(Unreplayable):
    """The model uses a module that does not import here."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it uses the module {name}, which does not import here")
        self.name = name


HANDING_ON: set[CodeType] = set()


def hands_on(function: F) -> F:
    """Mark a function that passes the model's calls to torch, whose errors are then no bug of ours."""
    HANDING_ON.add(function.__code__)
    return function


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
    def dense(cls, shape: Any, dtype: torch.dtype) -> TensorMeta:
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= max(size, 1)
        return cls(tuple(shape), tuple(reversed(strides)), dtype)


def map_leaves(function: Callable[[Any], Any], value: Any, kind: type | tuple[type, ...]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, (list, tuple)):
        mapped = [map_leaves(function, item, kind) for item in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, dict):
        return {key: map_leaves(function, item, kind) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, (list, tuple, dict)):
                found += tensors_in(item)
    return found


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return TensorMeta.of(value)
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    return (
        (value, type(value)) if isinstance(value, (int, float)) else value
    )  # 1, 1.0 and True promote differently


def predict(op: torchapi.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op's result, with a ``TensorMeta`` in place of each tensor."""
    key = (op, _key(args), _key(tuple(kwargs.items())) if kwargs else ())
    try:
        return _cache[key]
    except KeyError:
        pass
    if len(_cache) > _MAX_CACHED:
        _cache.clear()
    _cache[key] = metas = _predictor(op)(op, args, kwargs)
    return metas


@functools.cache
def _predictor(op: torchapi.Op) -> Callable[..., Any]:
    return _SPECIAL.get(torchapi.op_name(op), _on_meta)


def _on_meta(op: torchapi.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    @hands_on
    def run(floats: torch.dtype | None) -> Any:
        def to_meta(tensor: Tensor) -> Tensor:
            shape, stride, dtype = TensorMeta.of(tensor)
            return torch.empty_strided(
                shape,
                stride,
                dtype=floats if floats and dtype.is_floating_point else dtype,
                device="meta",
            )

        named = map_leaves(to_meta, kwargs, Tensor)
        if "device" in torchapi.argument_names(op)[len(args) :]:
            named["device"] = "meta"
        return map_leaves(TensorMeta.of, op(*map_leaves(to_meta, args, Tensor), **named), Tensor)

    try:
        return run(None)
    except NotImplementedError:
        raise Unreplayable(
            f"{op.name()} has no shape function, and does not run on stand-in values"
        ) from None
    except (RuntimeError, AssertionError, TypeError) as error:
        # CUDA's autocast and mixed-precision kernels accept dtypes that the CPU's do not.
        floats = [tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()]
        if len(set(floats)) < 2:
            raise
        try:
            return run(floats[0])
        except Exception:
            raise error from None


def _grouped_mm(op: torchapi.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TensorMeta:
    """Its meta kernel takes only aligned bfloat16."""
    named = dict(zip(torchapi.argument_names(op), args), **kwargs)
    left, right = args[:2]
    groups = (
        [len(named["offs"])]
        if left.dim() == right.dim() == 2
        else left.shape[:1] * (left.dim() == right.dim())
    )
    return TensorMeta.dense(
        [*groups, left.shape[-2], right.shape[-1]], named.get("out_dtype") or left.dtype
    )


def _ctc_loss(
    op: torchapi.Op, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[TensorMeta, TensorMeta]:
    """It has no meta kernel, and its CPU kernel can crash on a bad target."""
    frames, batch = args[0].shape[:2]
    return TensorMeta.dense([batch], args[0].dtype), TensorMeta.dense(
        [batch, frames, 1], args[0].dtype
    )


def _histc(op: torchapi.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TensorMeta:
    return TensorMeta.dense([args[1] if len(args) > 1 else kwargs.get("bins", 100)], args[0].dtype)


_SPECIAL = {"_grouped_mm": _grouped_mm, "_ctc_loss": _ctc_loss, "histc": _histc}
