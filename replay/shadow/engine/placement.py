"""Which tensors the job had on its GPU, and what CUDA's autocast made of them. Here they all lie on the CPU."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ... import torchapi
from ...cuda.autocast import POLICIES
from .shapes import map_leaves, tensors_in
from .unknown import Unknown


class Placement:
    """Where each tensor lay in the job. It goes by storage, so views and aliases agree."""

    def __init__(self, gpu: int | None) -> None:
        self.device = None if gpu is None else torch.device("cuda", gpu)
        # Autocast's dtype for the arriving ops. The function mode sets it, as the dispatcher hides it.
        self.lower_dtype: torch.dtype | None = None
        self._on_device: dict[
            int, StorageWeakRef
        ] = {}  # a weak reference keeps a storage's id from being reused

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
                self._on_device[torchapi.storage_id(tensor)] = StorageWeakRef(
                    tensor.untyped_storage()
                )
            else:
                self._on_device.pop(torchapi.storage_id(tensor), None)

    def autocast(
        self, name: str, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]] | None:
        """The arguments of the op called ``name`` as CUDA's autocast casts them. None where it does not apply."""
        lower = self.lower_dtype
        if (
            lower is None
            or name not in POLICIES
            or kwargs.get("out") is not None
            or kwargs.get("dtype") is not None
        ):
            return None
        floats = [tensor for tensor in tensors_in((args, kwargs)) if self._is_eligible(tensor)]
        policy, dtype = POLICIES[name], lower
        if policy == "float32" or (
            policy == "widest" and any(tensor.dtype is torch.float32 for tensor in floats)
        ):
            dtype = torch.float32
        eligible = set(map(id, floats))
        return map_leaves(lambda t: t.to(dtype) if id(t) in eligible else t, (args, kwargs), Tensor)

    def _is_eligible(self, tensor: Tensor) -> bool:
        return (
            tensor.is_floating_point()
            and tensor.dtype is not torch.float64
            and self.is_on_device(tensor)
        )
