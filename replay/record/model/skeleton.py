"""Pickle a model's code and structure, without its weights, wrappers, datasets or secrets.

The live model is only read. Tensors and what is left out become persistent ids, which the loader fills in.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import marshal
import os
import re
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from ... import torchapi
from ...frameworks.callsite import short_path
from ...frameworks.libraries import COMPUTING_HOOKS, NEVER_IMPORTED, package_of
from ...frameworks.peek import defines, has_base, peek, state_of
from ...frameworks.wrappers import is_plumbing, own_class, own_forward, unwrap
from ...store.format import SCALARS
from ...torchapi import MODULE_STATE
from .instances import RawState, plain_base, raw_state, runs_unknown_code
from .masking import Masker
from .reach import (
    close_over,
    functions_in,
    is_own_module,
    is_user_function,
    is_user_module,
    models_in,
    names_in,
)

_MAX_BYTES = 12 << 20
_MAX_ARRAY_BYTES = 1 << 20
_MAX_ITEMS = 10_000
_ENTRY_POINTS = (
    "forward",
    "__call__",
    "__getattr__",
    "__getitem__",
    "__iter__",
    "__len__",
    "__setstate__",
)
_NEVER_MODEL_STATE = frozenset(
    (
        "Dataset",
        "DatasetDict",
        "DataLoader",
        "DataFrame",
        "PreTrainedTokenizerBase",
        "_Environ",
        "IOBase",
    )
)
_TOKENIZER_NUMBERS = (
    "vocab_size",
    *(f"{role}_token_id" for role in ("pad", "eos", "bos", "unk", "sep", "cls", "mask")),
)
# Compilers and caches keep the plain function under one of these names.
_ORIGINALS = ("_torchdynamo_orig_callable", "_torchdynamo_inline", "__wrapped__")


def _import_cloudpickle() -> Any:
    """The job's own copy, or else the one that was installed beside replay."""
    spare = os.environ.get("PYTHON_REPLAY_CLOUDPICKLE")
    if (
        "cloudpickle" not in sys.modules
        and importlib.util.find_spec("cloudpickle") is None
        and spare
    ):
        spec: Any = importlib.util.spec_from_file_location("cloudpickle", spare)
        sys.modules["cloudpickle"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["cloudpickle"])
    return importlib.import_module("cloudpickle")


@dataclass(frozen=True)
class Omitted:
    """Pickles as a reference, which loads as the replay's `LeftOut`."""

    what: str


@dataclass(frozen=True)
class Provided:
    """Pickles as a reference to something that the replay's loader has under this name."""

    name: str

    def __call__(self) -> None:
        """A pickler takes only a callable for a reduction."""


@dataclass
class Skeleton:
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
    cloudpickle = _import_cloudpickle()
    inputs = sorted(input_classes, key=repr)
    classes = {*map(own_class, modules.values()), *inputs}
    others = [
        model
        for step in steps
        for model in map(unwrap, models_in(step))
        if model is not modules[""]
    ]
    patched = [*patched_methods(classes), *_default_device()]
    names = {*_ENTRY_POINTS, *(cls.__name__ for cls in inputs)}
    siblings = {name: module for name, module in list(sys.modules.items()) if is_user_module(name)}
    with contextlib.ExitStack() as cleanup:
        for name, module in siblings.items():
            if (
                module is not None
                and module.__name__ == name
                and name not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(module)
                cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
        pickler_class = type("Pickler", (_Reducer, cloudpickle.CloudPickler), {})
        while True:  # each pass may find code that mentions something that the pass left out
            close_over(names, classes)
            file = _CappedFile()
            pickler = pickler_class(file, protocol=4)
            pickler.prepare(names, parameters_of, root)
            imported = {
                name: module
                for name, module in siblings.items()
                if name in names and "main__" not in name
            }
            bundle = {"model": modules[""], "classes": inputs, "imports": imported}
            custom_ops = _named_custom_ops(names)
            pickler.dump(
                bundle
                | {"patched": [*patched, *custom_ops], "steps": list(steps), "others": others}
            )
            pickler.dump(list(pickler.skeleton.functions))
            classes |= pickler.classes
            names |= pickler.mentioned
            close_over(names, classes)
            left_out = pickler.trimmed | siblings.keys() - imported.keys() - {
                "__main__",
                "__mp_main__",
            }
            if not left_out & names and len(custom_ops) == len(_named_custom_ops(names)):
                break
    skeleton, masker = pickler.skeleton, pickler.masker
    for name in modules:
        masker.note_identifier(name)
    skeleton.names = names
    skeleton.secrets = masker.secrets(names)
    skeleton.code = masker.masked(file.getvalue(), skeleton.secrets)
    return skeleton


def patched_methods(classes: Iterable[type]) -> list[tuple[type, str, Any]]:
    """Methods that someone put on a library's class. Importing the class afresh would lose them."""
    found = []
    for cls in sorted(classes, key=repr):
        if not is_user_module(cls.__module__):
            for name, method in vars(cls).items():
                if isinstance(method, types.FunctionType) and not name.startswith("__"):
                    homes = {
                        str(f.__globals__.get("__name__")).partition(".")[0]
                        for f in functions_in(method)
                    }
                    foreign = name == "forward" and cls.__module__.partition(".")[0] not in homes
                    if is_user_function(method) or (
                        foreign and "torch" not in homes and not is_plumbing(method)
                    ):
                        found.append((cls, name, method))
    return found


def own_hooks(hooks: dict[int, Any]) -> OrderedDict[int, Any]:
    """Hooks that change what the model computes, as opposed to a framework's bookkeeping."""

    def computes(hook: Any) -> bool:
        home = _home(peek(hook, "func", hook))
        return is_user_function(hook) or is_user_module(home) or home.startswith(COMPUTING_HOOKS)

    return OrderedDict(
        (key, hook) for key, hook in hooks.items() if computes(hook) and not is_plumbing(hook)
    )


def _home(value: object) -> str:
    value = peek(value, "__func__", value)
    return str(value.__module__ if type(value) is types.FunctionType else type(value).__module__)


class _CappedFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() > _MAX_BYTES:
            raise ValueError(f"its code and attributes take more than {_MAX_BYTES >> 20} MiB")
        return super().write(data)


class _Reducer:
    """Decides how each value of a model is pickled. It is mixed in above cloudpickle's pickler."""

    def prepare(
        self, names: set[str], parameters_of: Callable[[Module], dict[str, Any]], root: str
    ) -> None:
        self.skeleton = Skeleton()
        self.classes: set[type] = set()
        self.mentioned: set[str] = set()
        self.trimmed: set[str] = set()
        self._names, self._parameters_of, self._root = frozenset(names), parameters_of, root
        self._tensor_ids: dict[int, int] = {}
        self.masker = Masker()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS or kind is bytes:
            return None
        if kind is str:
            self.masker.note_text(value)
            return None
        if kind is Omitted:
            return "left-out", value.what
        if kind is Provided:
            return "provided", value.name
        if issubclass(kind, torch.Tensor):
            if id(value) not in self._tensor_ids:
                self._tensor_ids[id(value)] = len(self.skeleton.tensors)
                self.skeleton.tensors.append(value)
            return "tensor", self._tensor_ids[id(value)]
        if issubclass(kind, (list, tuple, dict, set, frozenset)):
            length = next(base for base in kind.__mro__ if base.__module__ == "builtins").__len__(
                value
            )  # type: ignore[attr-defined]
            if length > _MAX_ITEMS:
                return "left-out", f"a {kind.__name__} of {length} items"
            if issubclass(kind, dict):
                self.masker.note_mapping(value)
            return None
        if "_ctypes" in (kind.__module__, type(kind).__module__):
            return "left-out", "a C type or value"
        if issubclass(
            kind,
            (type, types.FunctionType, types.ModuleType, types.CodeType, types.CellType, Module),
        ):
            return None
        if stand_in := _stand_in_name(value):
            return "provided", stand_in
        if has_base(value, *_NEVER_MODEL_STATE) or (
            has_base(value, "ndarray") and value.nbytes > _MAX_ARRAY_BYTES
        ):
            return "left-out", f"a {kind.__name__}", self._numbers_of(value)
        return None

    def _numbers_of(self, value: Any) -> dict[str, Any]:
        """What a forward pass commonly reads of a tokenizer or dataset, as in ``ids != tokenizer.pad_token_id``."""
        numbers = {name: item for name, item in state_of(value).items() if type(item) in SCALARS}
        if has_base(value, "PreTrainedTokenizerBase"):
            numbers |= {name: getattr(value, name, None) for name in _TOKENIZER_NUMBERS} | {
                "__len__": len(value)
            }
        return numbers

    def reducer_override(self, value: Any) -> Any:
        if not issubclass(
            type(value), (type, types.FunctionType, types.CodeType, types.ModuleType, Module)
        ):
            if type(value).__name__ == "CustomOpDef":
                return _custom_op(value)
            original = _plain_function(value)
            return self._instance(value) if original is None else _identity(original)
        if isinstance(value, types.CodeType):
            return marshal.loads, (
                marshal.dumps(self._relocated(value), 2),
            )  # cloudpickle would blank the filename
        if isinstance(value, Module):
            return self._module(value)
        if (original := _plain_function(value)) is not None:
            return _identity(original)
        if type(value) is type(torch.ops.aten):  # which passes for a module, and cannot be imported
            return getattr, (torch.ops, value.name)
        if isinstance(value, types.ModuleType):
            self.masker.note_identifier(value.__name__)
            if not is_user_module(value.__name__):
                is_allowed = package_of(value.__name__) not in NEVER_IMPORTED
                importable = is_allowed and sys.modules.get(value.__name__) is value
                return (
                    (importlib.import_module, (value.__name__,))
                    if importable
                    else self._left_out(value.__name__)
                )
            return (
                types.ModuleType,
                (value.__name__,),
                self._trim(vars(value), lambda _, item: False),
            )
        if isinstance(value, (type, types.FunctionType)):
            home = str(value.__module__)
            self.masker.note_identifier(f"{home}.{value.__qualname__}")
            is_unloadable = package_of(home) in NEVER_IMPORTED or is_own_module(home)
            if is_unloadable and not is_user_function(value):
                return self._left_out(value.__name__)
            reduced = super().reducer_override(value)  # type: ignore[misc]
            if reduced is NotImplemented or len(reduced) < 3:
                return reduced
            return (
                self._class(value, reduced)
                if isinstance(value, type)
                else self._function(value, reduced)
            )
        return NotImplemented

    def _left_out(self, what: str) -> Any:
        return _identity(Omitted(what))

    def _relocated(self, code: types.CodeType) -> types.CodeType:
        self.masker.note_code(code)
        constants = tuple(
            self._relocated(c) if isinstance(c, types.CodeType) else c for c in code.co_consts
        )
        return code.replace(
            co_filename=short_path(code.co_filename, self._root), co_consts=constants
        )

    def _trim(self, state: Any, keep: Callable[[str, Any], bool]) -> dict[str, Any]:
        kept = {}
        for name, item in list(state.items()):
            if name in self._names or type(item) in SCALARS or keep(name, item):
                kept[name] = item
            elif not name.startswith("__"):
                self.trimmed.add(name)
                kept[name] = Omitted(name)
        return {
            name: item for name, item in kept.items() if name not in ("__builtins__", "__file__")
        }

    def _function(self, function: types.FunctionType, reduced: Any) -> Any:
        self.mentioned |= names_in(function.__code__)
        self.skeleton.functions.append(function)
        reduced[2][1]["_cloudpickle_submodules"] = [  # imported only for their side effects
            module
            for module in reduced[2][1].get("_cloudpickle_submodules", ())
            if not is_user_module(module.__name__)
        ]
        for argument in reduced[1]:
            if isinstance(argument, dict):  # the globals that the function starts with
                argument.pop("__file__", None)
                argument.pop("__path__", None)
        return reduced

    def _class(self, cls: type, reduced: Any) -> Any:
        self.classes.add(cls)
        # Without its tracking id, a loaded class can never overwrite the live one, and equal models pickle equally.
        arguments = tuple(
            None if type(a) is str and re.fullmatch("[0-9a-f]{32}", a) else a for a in reduced[1]
        )
        members, slots = reduced[2]
        plain = all(base is object or is_user_module(base.__module__) for base in cls.__mro__)
        if is_user_module(cls.__module__) and (plain or issubclass(cls, Module)):
            members = self._trim(members, lambda name, item: name.startswith(("__", "_abc_")))
            if "__init__" in members and not any(
                c.__name__ in self._names for c in (cls, *type.__subclasses__(cls))
            ):
                self.trimmed.add(cls.__name__)
                del members["__init__"]
        return (reduced[0], arguments, (members, slots), *reduced[3:])

    def _module(self, module: Module) -> Any:
        if unwrap(module) is not module:
            return _identity(unwrap(module))
        cls = own_class(module)
        if issubclass(cls, torch.jit.ScriptModule):
            return self._scripted(module)
        if cls.__reduce__ is not object.__reduce__ and not runs_unknown_code(
            cls, lookups_too=False
        ):
            return self._instance(module)
        self.classes.add(cls)
        state: dict[str, Any] = {}
        for name, item in vars(module).items():
            if name in ("_forward_hooks", "_forward_pre_hooks"):
                state[name] = own_hooks(item)
            elif name in MODULE_STATE and "hooks" in name and "forward" not in name:
                state[name] = OrderedDict()
            elif name in ("_compiled_call_impl", "_trainer", "_fabric"):
                state[name] = None
            elif name not in ("forward", "_flat_weight_refs") and not _is_framework_state(item):
                state[name] = item
        state["_parameters"] = self._parameters_of(module)
        if (forward := own_forward(module)[0]) is not None:
            state["forward"] = forward
        if is_user_module(cls.__module__):
            state = self._trim(state, lambda name, item: name in MODULE_STATE or name == "config")
        return _raw(cls, object, RawState(state, {}, []))

    def _scripted(self, module: Module) -> Any:
        """As the Python class that it was compiled from. A traced or loaded one has none, and cannot run."""
        cls, attributes = torchapi.scripted_origin(module)
        state = vars(Module()) | attributes | {"training": module.training}
        for table in ("_parameters", "_buffers", "_modules"):
            state[table] = dict(getattr(module, table).items())
        if cls is not None:
            self.classes.add(cls)
        return _raw(cls or Provided("kernel module"), object, RawState(state, {}, []))

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        if kind in getattr(self, "dispatch_table", ()):
            return NotImplemented
        if _is_framework_state(value) or kind.__name__.endswith("Trainer"):
            return self._left_out(f"a {kind.__name__}")
        if runs_unknown_code(kind):
            return self._without_its_code(value)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return self._left_out(f"a {kind.__name__}, which cannot be pickled")
        if isinstance(reduced, str):
            return NotImplemented
        settings = isinstance(value, (argparse.Namespace, types.SimpleNamespace))
        plain = all(base is object or is_user_module(base.__module__) for base in kind.__mro__)
        if (
            (settings or plain)
            and len(reduced) > 2
            and type(reduced[2]) is dict
            and not hasattr(kind, "__setstate__")
        ):
            self.classes.add(kind)
            return (*reduced[:2], self._trim(reduced[2], lambda name, item: False), *reduced[3:])
        return reduced

    def _without_its_code(self, value: Any) -> Any:
        kind, base = type(value), plain_base(type(value))
        if base is None and issubclass(kind, tuple):
            return tuple.__new__, (kind, tuple(tuple.__iter__(value)))
        if base is None:
            return self._left_out(
                f"a {kind.__name__}, which cannot be copied without running its code"
            )
        self.classes.add(kind)
        state = raw_state(value, base)
        if is_user_module(kind.__module__) and not defines(value, "__getattr__"):
            state = state._replace(
                attributes=self._trim(state.attributes, lambda name, item: False)
            )
        return _raw(kind, base, state)


def _raw(cls: Any, base: type, state: RawState) -> Any:
    """A reduction that runs none of the class's own code, here or when it loads."""
    return Provided("new"), (cls, base), tuple(state), None, None, Provided("set state")


def _default_device() -> list[tuple[Any, str, Any]]:
    """Where torch keeps what `set_default_device` was given. It decides where a draw is made."""
    devices = sys.modules.get("torch.utils._device")
    device = getattr(devices, "CURRENT_DEVICE", None)
    return [(devices, "CURRENT_DEVICE", device)] if device and device.type == "cuda" else []


def _named_custom_ops(names: set[str]) -> list[tuple[Any, str, Any]]:
    """The user's own ops that the code may call through `torch.ops`, each with its namespace and name."""
    found = []
    for op in list(getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}).values()):
        if {"ops", op._namespace, op._name} <= names and is_user_function(op._init_fn):
            found.append((getattr(torch.ops, op._namespace), op._name, op))
    return found


def _custom_op(op: Any) -> Any:
    """A library's op loads by its name, and the user's as its functions."""
    body = op._init_fn
    home = sys.modules.get(body.__module__)
    if not is_user_function(body) and state_of(home).get(body.__name__) is op:
        return getattr, (home, body.__name__)
    has_own_gpu_kernel = "cuda" in op._backend_fns and len(op._backend_fns) > 1
    written = tuple(torchapi.written_arguments(op._opoverload))
    return Provided("custom op"), (
        op._qualname,
        None if has_own_gpu_kernel else body,
        op._abstract_fn,
        written,
    )


def _stand_in_name(value: object) -> str | None:
    """The name of what stands for this object in a replay, where it has no bearing on any index."""
    if has_base(value, "Optimizer", "LRScheduler", "GradScaler"):
        return "idle"
    if type(value) is torch.Generator:
        return "generator"
    if type(value).__name__ in ("Stream", "Event", "ExternalStream") and has_base(
        value, "Stream", "Event"
    ):
        return (
            type(value).__name__.removeprefix("External").lower()
            if _is_cuda_object(value)
            else None
        )
    return None


def _is_cuda_object(value: object) -> bool:
    return any(base.__module__.startswith("torch") for base in type(value).__mro__)


def _plain_function(value: Any) -> Any:
    """The function behind torch.compile, or the user's behind torch.jit.script or functools.cache."""
    is_function = type(value) is types.FunctionType
    if is_function and type(compiled := vars(value).get(_ORIGINALS[0])) is types.FunctionType:
        return compiled
    is_wrapper = is_function and (is_plumbing(value) or _ORIGINALS[0] in vars(value))
    if is_wrapper or type(value).__name__ in ("ScriptFunction", "_lru_cache_wrapper"):
        return next(
            (found for name in _ORIGINALS if is_user_function(found := vars(value).get(name))), None
        )
    return None


def _identity(value: Any) -> Any:
    """A reduction that loads as ``value``, using only the standard library."""
    return list.pop, ([value],)


def _is_framework_state(value: Any) -> bool:
    if issubclass(type(value), (dict, torch.Tensor, Module, *SCALARS)) or not is_plumbing(value):
        return False
    # A function under torch.compile or autocast is still the model's own.
    wrapper = next(functions_in(value), None)
    if wrapper is None or package_of(wrapper.__globals__.get("__name__")) != "torch":
        return True
    wrapped = vars(wrapper).get("__wrapped__")
    return wrapped is None or is_plumbing(wrapped)
