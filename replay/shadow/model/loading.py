"""Unpickle a model's skeleton: fill in its tensors, and stand in for what is not here."""

from __future__ import annotations

import collections
import contextlib
import io
import pickle
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...frameworks.flash_attention import stand_in_for
from ...frameworks.libraries import KERNEL_LIBRARIES, package_of
from ..device.cuda_calls import LEGACY_TYPES, FakeEvent, FakeStream
from ..engine.unknown import LeftOut, MissingModule
from ..errors import Unreplayable
from ..kernels import CustomOp


class KernelModule(Module):
    """A module whose code is not here."""

    why = "it runs a TorchScript module that has no Python source"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise Unreplayable(self.why)


class _Idle(LeftOut):
    """An optimizer, a scheduler or a loss scaler, as a step function uses it."""

    def __init__(self) -> None:
        super().__init__("an optimizer's or a scaler's state")

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass

    zero_grad = update = unscale_ = step

    def scale(self, loss: Any) -> Any:
        return loss


def _new(cls: Any, base: Any) -> Any:
    return base.__new__(cls)


def _set_state(instance: Any, state: tuple[dict[str, Any], dict[str, Any], list[Any]]) -> None:
    """The counterpart of the recorder's `raw_state`. Of the class's own code, only torch's runs."""
    attributes, slots, items = state
    if isinstance(instance, Module):
        torchs = (base for base in type(instance).__mro__ if base.__module__.startswith("torch."))
        cls: Any = next(base for base in torchs if "__setstate__" in vars(base))
        cls.__setstate__(instance, attributes)
        return
    if attributes:
        object.__getattribute__(instance, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)
    if isinstance(instance, list):
        list.extend(instance, items)
    elif items:
        is_ordered = isinstance(instance, collections.OrderedDict)
        base: Any = collections.OrderedDict if is_ordered else dict
        for key, value in items:
            base.__setitem__(instance, key, value)


_PROVIDED = {
    "new": _new,
    "set state": _set_state,
    "kernel module": KernelModule,
    "custom op": CustomOp,
}
_MADE_ANEW = {"idle": _Idle, "generator": torch.Generator, "stream": FakeStream, "event": FakeEvent}


class SkeletonLoader(pickle.Unpickler):
    """The unpickler of a model's code. ``tensors`` are what its references to tensors load as."""

    def __init__(self, code: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(code))
        self._tensors = tensors
        self.is_loading = True

    def persistent_load(self, reference: Any) -> Any:
        kind, what, *numbers = reference
        if kind == "tensor":
            return self._tensors[what]
        if kind == "provided":
            return _PROVIDED[what] if what in _PROVIDED else _MADE_ANEW[what]()
        return LeftOut(what, *numbers)

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch.cuda" and name in LEGACY_TYPES:  # old programs keep one in a global
            return LEGACY_TYPES[name]
        if kernel := stand_in_for(module, name):
            return kernel
        if (module, name) == ("importlib", "import_module"):
            return self._import
        if package_of(module) not in KERNEL_LIBRARIES:
            return super().find_class(module, name)
        with contextlib.suppress(Exception):  # without a GPU, such a library may fail in any way
            return super().find_class(module, name)
        return self._missing(module, name)

    def _import(self, name: str) -> Any:
        """Return a module, or a stand-in if it does not import.

        A function names every module among its globals, also those of branches that it never takes.
        """
        try:
            return super().find_class("importlib", "import_module")(name)
        except Exception:
            return MissingModule(name)

    def _missing(self, module: str, name: str) -> type:
        """One stand-in for a class or a function: it can be unpickled, and cannot be used."""
        why = f"it uses {module}.{name}, which does not import here"

        def __init__(instance: Module, *args: Any, **kwargs: Any) -> None:
            if not self.is_loading:
                raise Unreplayable(why)
            Module.__init__(instance)

        return type(name, (KernelModule,), {"__module__": module, "__init__": __init__, "why": why})
