"""Decide how each value of a model is pickled: whole, trimmed, by its name, or not at all.

Tensors and what is left out become persistent ids, which the replay's loader fills in. No class's
own pickling code is run unless it is known to be harmless, since the job itself may never run it.
"""

from __future__ import annotations

import argparse
import importlib
import marshal
import re
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.nn import Module

from ... import torchapi
from ...frameworks.callsite import short_path
from ...frameworks.libraries import COMPUTING_HOOKS, NEVER_IMPORTED, PICKLE_HARMLESSLY, package_of
from ...frameworks.peek import class_attribute, defines, has_base, peek, state_of
from ...frameworks.wrappers import is_plumbing, own_class, own_forward, unwrap
from ...store.format import SCALARS
from ...torchapi import MODULE_STATE
from .masking import Masker
from .reach import functions_in, is_own_module, is_user_function, is_user_module, names_in

_MAX_ARRAY_BYTES = 1 << 20
_MAX_ITEMS = 10_000
_NEVER_MODEL_STATE = (
    "Dataset",
    "DatasetDict",
    "DataLoader",
    "DataFrame",
    "PreTrainedTokenizerBase",
    "_Environ",
    "IOBase",
)
_CODE_TYPES = (type, types.FunctionType, types.ModuleType, types.CodeType)
_TOKENIZER_NUMBERS = (
    "vocab_size",
    *(f"{role}_token_id" for role in ("pad", "eos", "bos", "unk", "sep", "cls", "mask")),
)
# Compilers and caches keep the plain function under one of these names.
_ORIGINALS = ("_torchdynamo_orig_callable", "_torchdynamo_inline", "__wrapped__")
_PICKLING_HOOKS = (
    "__reduce_ex__",
    "__reduce__",
    "__getstate__",
    "__getnewargs__",
    "__getnewargs_ex__",
)
_ACCESS_HOOKS = (
    "__getattr__",
    "__getattribute__",
    "__iter__",
    "items",
    "extend",
    "append",
    "__setitem__",
)
_CONTAINERS = (OrderedDict, defaultdict, dict, list, types.SimpleNamespace, object)
_HEAP_TYPE = 1 << 9

# An object's attributes, slots and items, read without running its class's code.
_RawState = tuple[dict[str, Any], dict[str, Any], list[Any]]


@dataclass(frozen=True)
class _Reference:
    """A value that the replay's loader fills in.

    A "left-out" one loads as a `LeftOut`, and a "provided" one as what the loader has by that name.
    """

    kind: Literal["left-out", "provided"]
    name: str

    def __call__(self) -> None:
        """A pickler takes only a callable for a reduction."""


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


class Reducer:
    """The rules for pickling each value of a model, mixed in above cloudpickle's pickler."""

    def prepare(
        self, names: set[str], parameters_of: Callable[[Module], dict[str, Any]], root: str
    ) -> None:
        """Take the place of `__init__`. ``names`` are those that the forward pass can mention."""
        self.tensors: list[torch.Tensor] = []  # in the order of their persistent ids
        self.functions: list[types.FunctionType] = []  # pickled by value
        self.classes: set[type] = set()  # whose methods may mention more names
        self.mentioned: set[str] = set()  # by those functions
        self.trimmed: set[str] = set()  # the names of what was left out
        self._names = frozenset(names)
        self._parameters_of = parameters_of
        self._root = root
        self._tensor_ids: dict[int, int] = {}
        self.masker = Masker()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS or kind is bytes:
            return None
        if kind is str:
            self.masker.note_text(value)
            return None
        if kind is _Reference:
            return value.kind, value.name
        if issubclass(kind, torch.Tensor):
            if id(value) not in self._tensor_ids:
                self._tensor_ids[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return "tensor", self._tensor_ids[id(value)]
        if issubclass(kind, (list, tuple, dict, set, frozenset)):
            base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
            length = base.__len__(value)
            if length > _MAX_ITEMS:
                return "left-out", f"a {kind.__name__} of {length} items"
            if issubclass(kind, dict):
                self.masker.note_mapping(value)
            return None
        if "_ctypes" in (kind.__module__, type(kind).__module__):
            return "left-out", "a C type or value"
        if issubclass(kind, (*_CODE_TYPES, types.CellType, Module)):
            return None
        if stand_in := _stand_in_name(value):
            return "provided", stand_in
        is_large_array = has_base(value, "ndarray") and value.nbytes > _MAX_ARRAY_BYTES
        if is_large_array or has_base(value, *_NEVER_MODEL_STATE):
            return "left-out", f"a {kind.__name__}", self._numbers_of(value)
        return None

    def _numbers_of(self, value: Any) -> dict[str, Any]:
        """Return what a forward pass may read of a tokenizer or dataset, such as `pad_token_id`."""
        numbers = {name: item for name, item in state_of(value).items() if type(item) in SCALARS}
        if has_base(value, "PreTrainedTokenizerBase"):
            numbers |= {name: getattr(value, name, None) for name in _TOKENIZER_NUMBERS}
            numbers["__len__"] = len(value)
        return numbers

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Module):
            return self._module(value)
        if kind is types.CodeType:  # cloudpickle would blank its filename
            return marshal.loads, (marshal.dumps(self._relocated(value), 2),)
        if kind.__name__ == "CustomOpDef":
            return _custom_op(value)
        if (original := _plain_function(value)) is not None:
            return _identity(original)
        if kind is type(torch.ops.aten):  # which passes for a module, and cannot be imported
            return getattr, (torch.ops, value.name)
        if issubclass(kind, types.ModuleType):
            return self._python_module(value)
        if issubclass(kind, (type, types.FunctionType)):
            return self._class_or_function(value)
        return self._instance(value)

    def _python_module(self, module: types.ModuleType) -> Any:
        """The user's modules are pickled by value, and any other by its name."""
        name = module.__name__
        self.masker.note_identifier(name)
        if is_user_module(name):
            return types.ModuleType, (name,), self._trim(vars(module))
        if package_of(name) in NEVER_IMPORTED or sys.modules.get(name) is not module:
            return _left_out(name)
        return importlib.import_module, (name,)

    def _class_or_function(self, value: Any) -> Any:
        home = str(value.__module__)
        self.masker.note_identifier(f"{home}.{value.__qualname__}")
        is_unloadable = package_of(home) in NEVER_IMPORTED or is_own_module(home)
        if is_unloadable and not is_user_function(value):
            return _left_out(value.__name__)
        reduced = super().reducer_override(value)  # type: ignore[misc]
        if reduced is NotImplemented or len(reduced) < 3:  # by its name
            return reduced
        if isinstance(value, type):
            return self._class(value, reduced)
        return self._function(value, reduced)

    def _relocated(self, code: types.CodeType) -> types.CodeType:
        """Return the code with its file's short path, as reports show it."""
        self.masker.note_code(code)
        constants = tuple(
            self._relocated(constant) if isinstance(constant, types.CodeType) else constant
            for constant in code.co_consts
        )
        filename = short_path(code.co_filename, self._root)
        return code.replace(co_filename=filename, co_consts=constants)

    def _trim(self, state: Any, keep: Callable[[str], bool] = lambda name: False) -> dict[str, Any]:
        """Return a namespace without the values that the forward pass cannot mention."""
        kept = {}
        for name, item in list(state.items()):
            if name in ("__builtins__", "__file__"):
                continue
            if name in self._names or type(item) in SCALARS or keep(name):
                kept[name] = item
            elif not name.startswith("__"):
                self.trimmed.add(name)
                kept[name] = _Reference("left-out", name)
        return kept

    def _function(self, function: types.FunctionType, reduced: Any) -> Any:
        self.mentioned |= names_in(function.__code__)
        self.functions.append(function)
        _, slots = reduced[2]
        submodules = slots.get("_cloudpickle_submodules", ())  # imported for their side effects
        slots["_cloudpickle_submodules"] = [
            module for module in submodules if not is_user_module(module.__name__)
        ]
        for argument in reduced[1]:
            if isinstance(argument, dict):  # the globals that the function starts with
                argument.pop("__file__", None)
                argument.pop("__path__", None)
        return reduced

    def _class(self, cls: type, reduced: Any) -> Any:
        self.classes.add(cls)
        # Without its tracking id, a loaded class can never overwrite the live one, and equal
        # models pickle equally.
        arguments = tuple(
            None if type(a) is str and re.fullmatch("[0-9a-f]{32}", a) else a for a in reduced[1]
        )
        members, slots = reduced[2]
        if is_user_module(cls.__module__) and (_is_all_users(cls) or issubclass(cls, Module)):
            members = self._trim(members, lambda name: name.startswith(("__", "_abc_")))
            may_be_built = any(c.__name__ in self._names for c in (cls, *type.__subclasses__(cls)))
            if "__init__" in members and not may_be_built:
                self.trimmed.add(cls.__name__)
                del members["__init__"]
        return (reduced[0], arguments, (members, slots), *reduced[3:])

    def _module(self, module: Module) -> Any:
        if unwrap(module) is not module:
            return _identity(unwrap(module))
        cls = own_class(module)
        if issubclass(cls, torch.jit.ScriptModule):
            return self._scripted(module)
        has_own_reduction = cls.__reduce__ is not object.__reduce__
        if has_own_reduction and not _runs_unknown_code(cls, _PICKLING_HOOKS):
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
            state = self._trim(state, lambda name: name in MODULE_STATE or name == "config")
        return _raw(cls, object, (state, {}, []))

    def _scripted(self, module: Module) -> Any:
        """Reduce a ScriptModule as the Python class that it was compiled from.

        A traced or loaded one has no such class, and cannot run in a replay.
        """
        cls, attributes = torchapi.scripted_origin(module)
        state = vars(Module()) | attributes | {"training": module.training}
        for table in torchapi.MEMBER_TABLES:
            state[table] = dict(getattr(module, table).items())
        if cls is not None:
            self.classes.add(cls)
        return _raw(cls or _Reference("provided", "kernel module"), object, (state, {}, []))

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        if kind in getattr(self, "dispatch_table", ()):
            return NotImplemented
        if _is_framework_state(value) or kind.__name__.endswith("Trainer"):
            return _left_out(f"a {kind.__name__}")
        if _runs_unknown_code(kind, _PICKLING_HOOKS + _ACCESS_HOOKS):
            return self._without_its_code(value)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return _left_out(f"a {kind.__name__}, which cannot be pickled")
        if isinstance(reduced, str):
            return NotImplemented
        is_namespace = isinstance(value, (argparse.Namespace, types.SimpleNamespace))
        has_plain_state = len(reduced) > 2 and type(reduced[2]) is dict
        may_be_trimmed = is_namespace or _is_all_users(kind)
        if may_be_trimmed and has_plain_state and not hasattr(kind, "__setstate__"):
            self.classes.add(kind)
            return (*reduced[:2], self._trim(reduced[2]), *reduced[3:])
        return reduced

    def _without_its_code(self, value: Any) -> Any:
        kind = type(value)
        base = _plain_base(kind)
        if base is None and issubclass(kind, tuple):
            return tuple.__new__, (kind, tuple(tuple.__iter__(value)))
        if base is None:
            return _left_out(f"a {kind.__name__}, which cannot be copied without running its code")
        self.classes.add(kind)
        attributes, slots, items = _raw_state(value, base)
        if is_user_module(kind.__module__) and not defines(value, "__getattr__"):
            attributes = self._trim(attributes)
        return _raw(kind, base, (attributes, slots, items))


def _is_all_users(cls: type) -> bool:
    """Whether a class and all its bases are the user's, so that no library reads its state."""
    return all(base is object or is_user_module(base.__module__) for base in cls.__mro__)


def _left_out(what: str) -> Any:
    return _identity(_Reference("left-out", what))


def _raw(cls: Any, base: type, state: _RawState) -> Any:
    """Return a reduction that runs none of the class's own code, here or when it loads."""
    new = _Reference("provided", "new")
    return new, (cls, base), state, None, None, _Reference("provided", "set state")


def _custom_op(op: Any) -> Any:
    """Reduce a library's op to its name, and the user's to its functions."""
    body = op._init_fn
    home = sys.modules.get(body.__module__)
    if not is_user_function(body) and state_of(home).get(body.__name__) is op:
        return getattr, (home, body.__name__)
    has_own_gpu_kernel = "cuda" in op._backend_fns and len(op._backend_fns) > 1
    written = tuple(torchapi.written_arguments(op._opoverload))
    cpu_kernel = None if has_own_gpu_kernel else body
    return _Reference("provided", "custom op"), (op._qualname, cpu_kernel, op._abstract_fn, written)


def _stand_in_name(value: object) -> str | None:
    """The name of what stands for this object in a replay, where it has no bearing on any index."""
    if has_base(value, "Optimizer", "LRScheduler", "GradScaler"):
        return "idle"
    if type(value) is torch.Generator:
        return "generator"
    name = type(value).__name__
    if name in ("Stream", "Event", "ExternalStream") and has_base(value, "Stream", "Event"):
        is_torchs = any(base.__module__.startswith("torch") for base in type(value).__mro__)
        return name.removeprefix("External").lower() if is_torchs else None
    return None


def _plain_function(value: Any) -> Any:
    """Return the function behind a compiler or a cache, or None if ``value`` is no such wrapper.

    Behind torch.jit.script and functools.cache, only a function of the user's counts.
    """
    is_function = type(value) is types.FunctionType
    if is_function and type(compiled := vars(value).get(_ORIGINALS[0])) is types.FunctionType:
        return compiled
    is_wrapper = is_function and (is_plumbing(value) or _ORIGINALS[0] in vars(value))
    if is_wrapper or type(value).__name__ in ("ScriptFunction", "_lru_cache_wrapper"):
        return next(filter(is_user_function, map(vars(value).get, _ORIGINALS)), None)
    return None


def _identity(value: Any) -> Any:
    """A reduction that loads as ``value``, using only the standard library."""
    return list.pop, ([value],)


def _is_framework_state(value: Any) -> bool:
    """Whether a value is a framework's bookkeeping, which a replay does not need."""
    if issubclass(type(value), (dict, torch.Tensor, Module, *SCALARS)) or not is_plumbing(value):
        return False
    # A function under torch.compile or autocast is still the model's own.
    wrapper = next(functions_in(value), None)
    if wrapper is None or package_of(wrapper.__globals__.get("__name__")) != "torch":
        return True
    wrapped = vars(wrapper).get("__wrapped__")
    return wrapped is None or is_plumbing(wrapped)


def _runs_unknown_code(cls: type, methods: tuple[str, ...]) -> bool:
    """Whether any of these methods, which pickling calls, is not known to be harmless.

    A class's own `__getstate__` or `__reduce__` may have effects, and the job may never call it.
    """
    for name in methods:
        method = class_attribute(cls, name)
        if isinstance(method, types.FunctionType):
            home = f"{method.__globals__.get('__name__')}."
            is_standard = package_of(home) in sys.stdlib_module_names
            if not (is_standard or home.startswith(("namedtuple_", *PICKLE_HARMLESSLY))):
                return True
    return False


def _plain_base(cls: type) -> type | None:
    """The built-in class that holds an instance's data, if `_raw_state` can read that."""
    for base in cls.__mro__:
        if base in _CONTAINERS:
            return base
        has_native_constructor = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if has_native_constructor or not base.__flags__ & _HEAP_TYPE:
            break
    return None


def _raw_state(value: Any, base: Any) -> _RawState:
    absent = object()
    slots = {}
    for cls in type(value).__mro__:
        for name, member in vars(cls).items():
            is_slot = isinstance(member, types.MemberDescriptorType) and not name.startswith("__")
            if is_slot and (item := peek(value, name, absent)) is not absent:
                slots[name] = item
    items = []
    if issubclass(base, dict):
        items = list(base.items(value))
    elif base is list:
        items = list.copy(value)
    attributes = state_of(value)
    return ({} if attributes is value else dict(attributes)), slots, items
