"""Stand-ins for values that a replay does not have.

`Unknown` is a tensor without values, a filler takes the place of unwritten memory, and `LeftOut`
stands for an object that the capture does not hold.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import torchapi
from ..errors import MissingLibrary, Unreplayable
from ..trees import map_leaves
from .shapes import TensorMeta, predict

# Memory that these hand out holds anything on a GPU. Here it holds a filler that no rule allows.
EMPTY_OPS = frozenset(
    ("empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided")
)
_WRITE_EVERY_CELL = ("copy", "fill", "zero", "random", "bernoulli", "geometric")
_FILLERS = {torch.int64: 0x2AAA_AAAA_AAAA_AAAA, torch.int32: 0x2AAA_AAAA, torch.int16: 0x7AAA}


Range = tuple[float, float]  # inclusive, and never NaN


@dataclass
class StorageValues:
    """What is known of a storage's values. Views share it."""

    size: int
    range: Range | None = None
    writes: int = 0
    on_host: bool = False
    unwritten: int = 0  # cells that may still hold what `torch.empty` found there
    is_permutation: bool = False  # as the positions of a sort are
    spared: bool = False  # its values could have been computed: see sparing.py


class Unknown(Tensor):
    """A tensor without values. It claims the CPU, so that ``labels.to(h.device)`` stays exact."""

    contents: StorageValues
    # Plausible integers, for where a shape depends on them. They are never evidence.
    stand_in: Tensor | None = None
    column_ranges: list[Range] | None = None  # of a `nonzero` result: one for each column
    implications: list[Any] = []  # of a mask: see arithmetic.py
    sparse: tuple[Tensor, ...] = ()  # if the job's is sparse: its stand-ins, for stand_ins.py
    weight_names: tuple[str, ...] = ()  # under which a checkpoint may hold it

    __torch_function__ = torchapi.disabled_torch_function

    @staticmethod
    def __new__(cls: type, meta: TensorMeta, contents: StorageValues | None = None) -> Unknown:
        tensor: Unknown = torchapi.dataless_tensor(cls, *meta)
        tensor.contents = contents or StorageValues(torch.Size(meta.shape).numel())
        return tensor

    def __init__(self, meta: TensorMeta, contents: StorageValues | None = None) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only outside a replay: while a model is unpickled, or in the debugger."""
        return map_leaves(Unknown, predict(op, args, kwargs or {}), TensorMeta)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        known = ", within {}..{}".format(*self.contents.range) if self.contents.range else ""
        return f"Unknown(shape={list(self.shape)}, dtype={self.dtype}{known})"

    def __format__(self, spec: str) -> str:
        return "unknown"


def unknown(shape: Sequence[int], dtype: str | torch.dtype) -> Unknown:
    """Return a dense unknown tensor. A dtype that this torch lacks becomes float32."""
    resolved = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(resolved, torch.dtype):
        resolved = torch.float32
    return Unknown(TensorMeta.dense(shape, resolved))


def unknown_parameter(shape: Sequence[int], dtype: str | torch.dtype) -> Unknown:
    tensor = unknown(shape, dtype)
    tensor._is_param = True  # how a tensor subclass counts as a Parameter
    return tensor


def filler_of(dtype: torch.dtype) -> int:
    """Return what unwritten memory holds here. It is 0 for a dtype that does not hold indices."""
    return _FILLERS.get(dtype, 0)


def cells_surely_written(name: str, named: dict[str, Any], target: Tensor) -> int:
    """Return how many cells of ``target`` an op writes, at least, without reading them."""
    if name in _WRITE_EVERY_CELL or "out" in named:
        return target.numel()
    indices = [index for index in named.get("indices") or [named.get("index")] if index is not None]
    if len(indices) != 1 or named.get("accumulate") or named.get("reduce"):
        return 0
    index = indices[0]
    if not isinstance(index, Unknown):
        if index.dtype is torch.bool:
            return int(index.count_nonzero())
        return len(index.unique()) if target.dim() == 1 else 0
    is_whole_permutation = index.contents.is_permutation and index.numel() == index.contents.size
    if is_whole_permutation and name in ("index_put", "_index_put_impl", "index_copy", "scatter"):
        return target.numel() if index.shape == target.shape[: index.dim()] else 0
    return 0


class LeftOut:
    """Stands for something that the capture does not hold.

    Any use of it ends the replay as undecided.
    """

    def __init__(self, what: str, numbers: dict[str, Any] | None = None) -> None:
        vars(self).update(numbers or {}, _what=what)

    def __len__(self) -> int:
        return vars(self)["__len__"] if "__len__" in vars(self) else self._refuse()

    def _refusal(self) -> Unreplayable:
        return Unreplayable(f"it uses {self._what}, which the capture does not hold")

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise self._refusal()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_what":
            raise AttributeError(name)
        return self._refuse()

    def __repr__(self) -> str:
        return f"<left out: {self._what}>"

    __call__ = __getitem__ = __iter__ = __bool__ = __contains__ = __index__ = __add__ = _refuse
    __eq__ = __ne__ = __lt__ = __gt__ = __enter__ = __exit__ = _refuse
    __hash__ = object.__hash__


class MissingModule(LeftOut):
    """Stands for a module that does not import here. ``what`` is its name."""

    def _refusal(self) -> Unreplayable:
        return MissingLibrary(self._what)
