"""A tensor whose shape is known and whose values are not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import torchapi
from .shapes import MissingLibrary, TensorMeta, Unreplayable, map_leaves, predict

Range = tuple[float, float]  # inclusive, and never NaN


@dataclass
class Contents:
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

    contents: Contents
    stand_in: Tensor | None = (
        None  # plausible integers, for where a shape depends on them. Never evidence.
    )
    column_ranges: list[Range] | None = (
        None  # of a nonzero() result, whose columns have different bounds
    )
    implications: list[Any] = []  # of a mask: see conditions.py
    sparse: tuple[Tensor, ...] = ()  # if the job's is sparse: its stand-ins, for fallback.py
    weight_names: tuple[str, ...] = ()  # under which a checkpoint may hold it

    __torch_function__ = torchapi.disabled_torch_function

    @staticmethod
    def __new__(cls: type, meta: TensorMeta, contents: Contents | None = None) -> Unknown:
        tensor: Unknown = torchapi.dataless_tensor(cls, *meta)
        tensor.contents = contents or Contents(torch.Size(meta.shape).numel())
        return tensor

    def __init__(self, meta: TensorMeta, contents: Contents | None = None) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only outside a replay: while a model is unpickled, or in the debugger."""
        return map_leaves(Unknown, predict(op, args, kwargs or {}), TensorMeta)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        known = (
            f", within {self.contents.range[0]}..{self.contents.range[1]}"
            if self.contents.range
            else ""
        )
        return f"Unknown(shape={list(self.shape)}, dtype={self.dtype}{known})"

    def __format__(self, spec: str) -> str:
        return "unknown"


def unknown(shape: Any, dtype: str | torch.dtype) -> Unknown:
    resolved = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    return Unknown(
        TensorMeta.dense(shape, resolved if isinstance(resolved, torch.dtype) else torch.float32)
    )


def unknown_parameter(shape: Any, dtype: str | torch.dtype) -> Unknown:
    tensor = unknown(shape, dtype)
    tensor._is_param = True  # how a tensor subclass counts as a Parameter
    return tensor


class LeftOut:
    """Stands for something that the capture does not hold. Any use of it ends the replay as undecided."""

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
