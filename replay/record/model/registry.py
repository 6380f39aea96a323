"""The job's models: which one a called module belongs to, and how each was last described."""

from __future__ import annotations

import gc
import inspect
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from ...frameworks.peek import state_of
from ...frameworks.wrappers import class_forward, input_casts, named_modules, own_forward, unwrap
from ..budget import TimeBudget
from .fingerprint import ModelDescription, describe
from .watch import ModelWatch
from .weights import TensorSlot, parameter_slots

_PROBED_PARAMETERS = 3
# A job that builds a model at every step would otherwise spend its time being described.
_FREE_SECONDS = 10.0
_SHARE_OF_RUN = 0.01


@dataclass(eq=False)
class Model:
    """One of the job's models, held weakly, and what is known of it."""

    root: weakref.ref[Module]
    input_classes: set[type] = field(default_factory=set)
    functions: list[Callable[[], Any]] = field(default_factory=list)  # compiled steps that run it
    wrapper: weakref.ref[Module] | None = None  # the outermost one around it
    description: int | None = None  # the number of the one that holds
    watch: ModelWatch | None = None
    probed: list[TensorSlot] = field(default_factory=list)
    modules: dict[int, weakref.ref[Module]] = field(default_factory=dict)  # by their ids
    names: dict[int, str] = field(default_factory=dict)  # of its modules, by their ids

    def number_of(self, function: Any) -> int:
        """The number of a compiled step function. A new one outdates the description."""
        for number, known in enumerate(self.functions):
            if known() == function:
                return number
        self.functions.append(weakly(function))
        self.watch = None
        return len(self.functions) - 1

    def name_of(self, module: Module) -> str | None:
        """Return a module's name, or None if it is not one of this model's."""
        inner = unwrap(module)
        known = self.modules.get(id(inner))
        if known is None or known() is not inner or self.root() is None:
            return None
        return self.names[id(inner)]


@dataclass
class ModelMember:
    """A module's place in a model."""

    module: weakref.ref[Module]
    model: Model
    name: str
    # These are learned at its first call.
    arguments: list[str] | None = None  # the names of the positional ones
    autocast: torch.dtype | None = None  # that of a wrapper around its `forward`
    has_parameters: bool = False

    def learn_forward(self, module: Module) -> None:
        forward, self.autocast = own_forward(module)
        if forward is None and callable(class_forward(module)):
            forward = types.MethodType(class_forward(module), module)
        self.arguments = positional_names(forward)
        self.has_parameters = _has_parameters(module)


def weakly(value: Any) -> Callable[[], Any]:
    """Return a weak reference to ``value``, or a dead one if it takes none.

    A collator or a step function may be a method of the model, which must be free to go.
    """
    try:
        return weakref.WeakMethod(value) if inspect.ismethod(value) else weakref.ref(value)
    except TypeError:
        return lambda: None


def positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [parameter.name for parameter in parameters.values() if parameter.kind in positional]


def is_users_input(cls: type) -> bool:
    """Whether a replay needs the description to bring this class of an input."""
    return not cls.__module__.startswith("transformers.")


def _has_parameters(module: Module) -> bool:
    for inner in named_modules(module).values():
        if any(p is not None for p in inner._parameters.values()):
            return True
        state = state_of(inner)
        if "weight" in state and state.get("_is_fsdp_managed_module"):  # flattened elsewhere
            return True
    return False


class ModelRegistry:
    """The models that the job has called, found by any of their modules."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._members: dict[int, ModelMember] = {}
        self._budget = TimeBudget(_SHARE_OF_RUN, _FREE_SECONDS)

    def _known(self, module: Module) -> ModelMember | None:
        member = self._members.get(id(module))
        if member and member.module() is module and member.model.root() is not None:
            return member
        return None

    def member(self, module: Module) -> ModelMember | None:
        """Return a module's place in its model, which is registered if it is new.

        None for a module without parameters that belongs to no known model, such as a criterion.
        """
        member = self._members.get(id(module))  # as `_known`, without its call at every step
        if member and (member.module() is not module or member.model.root() is None):
            member = None
        if member is None and _has_parameters(module):
            has_time = self._budget.has_time
            with self._budget:
                outermost = _outermost(module) if has_time else module
                root = weakref.ref(unwrap(outermost))
                self._register(Model(root, wrapper=weakref.ref(outermost)))
                if not self._known(module):  # its parent does not register it
                    self._register(Model(weakref.ref(module)))
            member = self._known(module)
        if member and member.arguments is None:
            member.learn_forward(module)
        return member

    def _register(self, model: Model) -> dict[str, Module]:
        root = model.root()
        modules = named_modules(root) if root is not None else {}
        self._members = {
            key: member
            for key, member in self._members.items()
            if member.model is not model and member.module() is not None
        }
        for name, module in modules.items():
            self._members[id(module)] = ModelMember(weakref.ref(module), model, name)
        model.modules = {id(module): weakref.ref(module) for module in modules.values()}
        model.names = {id(module): name for name, module in modules.items()}
        return modules

    def redescribe(self, model: Model) -> ModelDescription | None:
        """Describe a model anew. If there is no time for that, it is left without a description."""
        model.description = model.watch = None
        if not self._budget.has_time:
            return None
        with self._budget:
            return self._describe(model)

    def _describe(self, model: Model) -> ModelDescription:
        modules = self._register(model)
        wrapper = model.wrapper() if model.wrapper else None
        casts = input_casts(modules[""] if wrapper is None else wrapper)
        functions = [function() for function in model.functions]
        input_classes = set(filter(is_users_input, model.input_classes))
        description = describe(modules, input_classes, self._root, functions, casts)
        models = {member.model for member in list(self._members.values())}
        description.event.in_use = [
            other.description for other in models if other.description is not None
        ]
        model.description = description.event.number
        model.watch = description.watch
        slots = parameter_slots(modules)
        trained = [slot for slot in slots if getattr(slot.tensor, "requires_grad", False)] or slots
        last = len(trained) - 1
        probed = {last * n // (_PROBED_PARAMETERS - 1) for n in range(_PROBED_PARAMETERS)}
        model.probed = [slot for n, slot in enumerate(trained) if n in probed]
        return description


def _outermost(module: Module) -> Module:
    """Return the user's whole model, of which ``module`` is a part."""
    seen = {id(module)}
    while parents := [parent for parent in _parents_of(module) if id(parent) not in seen]:
        module = max(parents, key=lambda parent: len(named_modules(parent)))
        seen.add(id(module))
    return module


def _parents_of(module: Module) -> list[Module]:
    """Modules do not know their parents, so the garbage collector is asked.

    The way up is a parent's `_modules`, then its `__dict__`, which newer Pythons may not have made,
    and then the parent.
    """
    tables = list(filter(_is_child_table, gc.get_referrers(module)))
    if not tables:
        return []
    owners = [
        owner for owner in gc.get_referrers(*tables) if issubclass(type(owner), (dict, Module))
    ]
    states = [
        owner
        for owner in owners
        if issubclass(type(owner), dict) and id(dict.get(owner, "_modules")) in map(id, tables)
    ]
    if states:
        owners += gc.get_referrers(*states)
    return [owner for owner in owners if _is_parent(owner, module)]


def _is_child_table(value: Any) -> bool:
    if not issubclass(type(value), dict):
        return False
    return all(item is None or issubclass(type(item), Module) for item in list(dict.values(value)))


def _is_parent(parent: object, child: Module) -> bool:
    if not issubclass(type(parent), Module):
        return False
    return any(module is child for module in vars(parent).get("_modules", {}).values())
