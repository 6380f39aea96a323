"""Which tensors the job had on its GPU, and what CUDA's autocast made of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ... import torchapi
from ...cuda.autocast import POLICIES
from ..trees import map_leaves, tensors_in
from .unknown import Unknown


class Placement:
    """Where each tensor lay in the job, although here they all lie on the CPU.

    It goes by storage, so views and aliases agree.
    """

    def __init__(self, gpu: int | None) -> None:
        self.device = None if gpu is None else torch.device("cuda", gpu)
        # Autocast's dtype. The function mode sets it, since the dispatcher hides it.
        self.lower_dtype: torch.dtype | None = None
        # A weak reference keeps a storage's id from being reused.
        self._on_device: dict[int, StorageWeakRef] = {}

    def is_on_device(self, tensor: Tensor) -> bool:
        if self.device is None:
            return False
        if isinstance(tensor, Unknown):
            return not tensor.contents.on_host
        return tensor.layout is not torch.strided or torchapi.storage_id(tensor) in self._on_device

    def put(self, tensors: Iterable[Tensor], on_device: bool) -> None:
        if self.device is None:
            return
        for tensor in tensors:
            if isinstance(tensor, Unknown):
                tensor.contents.on_host = not on_device
            elif tensor.layout is not torch.strided:
                continue
            elif on_device:
                reference = StorageWeakRef(tensor.untyped_storage())
                self._on_device[torchapi.storage_id(tensor)] = reference
            else:
                self._on_device.pop(torchapi.storage_id(tensor), None)

    def casts(self, name: str, kwargs: dict[str, Any]) -> bool:
        """Return whether CUDA's autocast now applies to the op called ``name``."""
        if self.lower_dtype is None or name not in POLICIES:
            return False
        return kwargs.get("out") is None and kwargs.get("dtype") is None

    def autocast(self, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the arguments of such an op as autocast casts them."""
        eligible = {id(t): t.dtype for t in tensors_in((args, kwargs)) if self._is_eligible(t)}
        policy = POLICIES[name]
        dtype = self.lower_dtype
        if policy == "float32" or (policy == "widest" and torch.float32 in eligible.values()):
            dtype = torch.float32
        return map_leaves(lambda t: t.to(dtype) if id(t) in eligible else t, (args, kwargs), Tensor)

    def _is_eligible(self, tensor: Tensor) -> bool:
        is_narrow_float = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return is_narrow_float and self.is_on_device(tensor)
