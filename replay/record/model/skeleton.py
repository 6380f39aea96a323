"""Pickle a model's code and structure, without its weights, wrappers, datasets or secrets.

A replay runs on another machine, perhaps without the user's files, so the user's classes and
functions are pickled by value. But pickling them whole would take along everything that they can
reach: the dataset in a global, an optimizer, a token. So only what the forward pass can mention by
name is kept:

    class Net(nn.Module):
        def forward(self, ids):
            return self.embed(ids + OFFSET)    # `embed` and `OFFSET` are kept
        def validate(self):
            return score(self, self.rows)      # this method, `score` and `rows` are left out

The names start from `forward` and its like. Each pass of the pickler finds more code, and so more
names, and the passes repeat until nothing that was left out is mentioned. `reducer` decides what
becomes of each value, and `masking` then takes the secrets out. The live model is only read.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from ...frameworks.wrappers import is_plumbing, own_class, unwrap
from .reach import close_over, functions_in, is_user_function, is_user_module, models_in
from .reducer import Reducer

_MAX_BYTES = 12 << 20
_ENTRY_POINTS = (
    "forward",
    "__call__",
    "__getattr__",
    "__getitem__",
    "__iter__",
    "__len__",
    "__setstate__",
)


@dataclass
class Skeleton:
    """A pickled model, and what was learned in pickling it."""

    code: bytes = b""
    names: set[str] = field(default_factory=set)  # what the forward pass can mention
    tensors: list[Any] = field(default_factory=list)  # in the order of their persistent ids
    functions: list[types.FunctionType] = field(default_factory=list)  # pickled by value
    secrets: set[str] = field(default_factory=set)  # masked in `code`


def dump_skeleton(
    modules: dict[str, Module],
    input_classes: Iterable[type],
    parameters_of: Callable[[Module], dict[str, Any]],
    root: str,
    steps: Sequence[Any] = (),
) -> Skeleton:
    """Pickle a model, the classes of its inputs, and the compiled ``steps`` that run it."""
    cloudpickle = _import_cloudpickle()
    inputs = sorted(input_classes, key=repr)
    classes = {*map(own_class, modules.values()), *inputs}
    run_by_steps = [unwrap(model) for step in steps for model in models_in(step)]
    others = [model for model in run_by_steps if model is not modules[""]]
    patched = [*patched_methods(classes), *_default_device()]
    names = {*_ENTRY_POINTS, *(cls.__name__ for cls in inputs)}
    siblings = {name: module for name, module in list(sys.modules.items()) if is_user_module(name)}
    with contextlib.ExitStack() as cleanup:
        for name, module in siblings.items():
            is_real = module is not None and module.__name__ == name
            if is_real and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        pickler_class = type("Pickler", (Reducer, cloudpickle.CloudPickler), {})
        close_over(names, classes)
        while True:  # each pass may find code that mentions something that the pass left out
            file = _CappedFile()
            pickler = pickler_class(file, protocol=4)
            pickler.prepare(names, parameters_of, root)
            imported = {
                name: module
                for name, module in siblings.items()
                if name in names and "main__" not in name
            }
            custom_ops = _named_custom_ops(names)
            bundle = {
                "model": modules[""],
                "classes": inputs,
                "imports": imported,
                "patched": [*patched, *custom_ops],
                "steps": list(steps),
                "others": others,
            }
            pickler.dump(bundle)
            pickler.dump(list(pickler.functions))
            classes |= pickler.classes
            names |= pickler.mentioned
            close_over(names, classes)
            not_imported = siblings.keys() - imported.keys() - {"__main__", "__mp_main__"}
            left_out = pickler.trimmed | not_imported
            if not left_out & names and len(custom_ops) == len(_named_custom_ops(names)):
                break
    for name in modules:
        pickler.masker.note_identifier(name)
    secrets = pickler.masker.secrets(names)
    code = pickler.masker.masked(file.getvalue(), secrets)
    return Skeleton(code, names, pickler.tensors, pickler.functions, secrets)


def _import_cloudpickle() -> Any:
    """The job's own copy, or else the one that was installed beside replay."""
    spare = os.environ.get("PYTHON_REPLAY_CLOUDPICKLE")
    is_missing = "cloudpickle" not in sys.modules and not importlib.util.find_spec("cloudpickle")
    if is_missing and spare:
        spec: Any = importlib.util.spec_from_file_location("cloudpickle", spare)
        sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["cloudpickle"])
    return importlib.import_module("cloudpickle")


class _CappedFile(io.BytesIO):
    """A buffer that refuses to grow much beyond `_MAX_BYTES`."""

    def write(self, data: Any) -> int:
        if self.tell() > _MAX_BYTES:
            raise ValueError(f"its code and attributes take more than {_MAX_BYTES >> 20} MiB")
        return super().write(data)


def patched_methods(classes: Iterable[type]) -> list[tuple[type, str, Any]]:
    """Methods that someone put on a library's class. Importing the class afresh would lose them."""
    return [
        (cls, name, method)
        for cls in sorted(classes, key=repr)
        if not is_user_module(cls.__module__)
        for name, method in vars(cls).items()
        if _is_patch(cls, name, method)
    ]


def _is_patch(cls: type, name: str, method: object) -> bool:
    """Whether a method is the user's, or a `forward` from another library than its class."""
    if not isinstance(method, types.FunctionType) or name.startswith("__"):
        return False
    if is_user_function(method):
        return True
    homes = {str(f.__globals__.get("__name__")).partition(".")[0] for f in functions_in(method)}
    is_foreign = homes.isdisjoint({cls.__module__.partition(".")[0], "torch"})
    return name == "forward" and is_foreign and not is_plumbing(method)


def _default_device() -> list[tuple[Any, str, Any]]:
    """Return the setting of `torch.set_default_device`, which decides where a draw is made."""
    devices = sys.modules.get("torch.utils._device")
    device = getattr(devices, "CURRENT_DEVICE", None)
    return [(devices, "CURRENT_DEVICE", device)] if device and device.type == "cuda" else []


def _named_custom_ops(names: set[str]) -> list[tuple[Any, str, Any]]:
    """Return the user's ops that the code may call through `torch.ops`, with namespace and name."""
    found = []
    for op in list(getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}).values()):
        if {"ops", op._namespace, op._name} <= names and is_user_function(op._init_fn):
            found.append((getattr(torch.ops, op._namespace), op._name, op))
    return found
