"""Know the job's models: which one a called module belongs to, and whether its description still holds."""

from __future__ import annotations

import gc
import inspect
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module

from ...frameworks.peek import state_of
from ...frameworks.wrappers import class_forward, input_casts, named_modules, own_forward, unwrap
from ..budget import TimeBudget
from ..context import positional_names
from .fingerprint import Description, describe
from .watch import Watch
from .weights import Slot, parameter_slots

_PROBED_PARAMETERS = 3
# A job that builds a model at every step would otherwise spend its time being described.
_FREE_SECONDS, _SHARE_OF_RUN = 10.0, 0.01


@dataclass(eq=False)
class Model:
    root: weakref.ref[Module]
    input_classes: set[type] = field(default_factory=set)
    functions: list[Callable[[], Any]] = field(
        default_factory=list
    )  # compiled steps that run it, held weakly
    wrapper: weakref.ref[Module] | None = None  # the outermost one around it
    description: int | None = None  # the number of the one that holds
    watch: Watch | None = None
    probed: list[Slot] = field(default_factory=list)
    modules: dict[int, weakref.ref[Module]] = field(default_factory=dict)  # by their ids
    names: dict[int, str] = field(default_factory=dict)  # of its modules, by their ids

    def number_of(self, function: Any) -> int:
        """The number of a compiled step function. A new one outdates the description."""
        for number, known in enumerate(self.functions):
            if known() == function:
                return number
        self.functions.append(
            weakref.WeakMethod(function) if inspect.ismethod(function) else weakref.ref(function)
        )
        self.watch = None
        return len(self.functions) - 1

    def name_of(self, module: Module) -> str | None:
        """None for a module that is not one of its own."""
        root = self.root()
        inner = unwrap(module)
        name = self.names.get(id(inner))
        return (
            name
            if root is not None and name is not None and self.modules[id(inner)]() is inner
            else None
        )


@dataclass
class Member:
    """A module's place in a model."""

    module: weakref.ref[Module]
    model: Model
    name: str
    arguments: list[str] | None = None
    autocast: Any = None
    has_parameters: bool = False

    def learn_forward(self, module: Module) -> None:
        forward, self.autocast = own_forward(module)
        if forward is None and callable(class_forward(module)):
            forward = types.MethodType(class_forward(module), module)
        self.arguments = positional_names(forward)
        self.has_parameters = has_parameters(module)


def is_users_input(cls: type) -> bool:
    """Whether a replay needs the description to bring this class of an input."""
    return not cls.__module__.startswith("transformers.")


def has_parameters(module: Module) -> bool:
    for inner in named_modules(module).values():
        state = state_of(inner)
        if any(p is not None for p in inner._parameters.values()):
            return True
        if "weight" in state and state.get(
            "_is_fsdp_managed_module"
        ):  # its parameters are flattened elsewhere
            return True
    return False


class Models:
    def __init__(self, root: str) -> None:
        self._root = root
        self._members: dict[int, Member] = {}
        self._budget = TimeBudget(_SHARE_OF_RUN, _FREE_SECONDS)

    def known(self, module: Module) -> Member | None:
        member = self._members.get(id(module))
        return (
            member
            if member and member.module() is module and member.model.root() is not None
            else None
        )

    def _all(self) -> set[Model]:
        return {member.model for member in list(self._members.values())}

    def member(self, module: Module) -> Member | None:
        """None for a module without parameters that belongs to no known model, such as a criterion."""
        member = self._members.get(id(module))
        if (
            member
            and member.arguments is not None
            and member.module() is module
            and member.model.root() is not None
        ):
            return member
        member = self.known(module)
        if member is None and has_parameters(module):
            has_time = self._budget.has_time
            with self._budget:
                outermost = _outermost(module) if has_time else module
                self._enrol(Model(weakref.ref(unwrap(outermost)), wrapper=weakref.ref(outermost)))
                if not self.known(module):  # its parent does not register it
                    self._enrol(Model(weakref.ref(module)))
            member = self.known(module)
        if member and member.arguments is None:
            member.learn_forward(module)
        return member

    def name_of(self, module: Module) -> str | None:
        member = self.member(module)
        return member.name if member else None

    def _enrol(self, model: Model) -> dict[str, Module]:
        root = model.root()
        modules = named_modules(root) if root is not None else {}
        self._members = {
            k: m
            for k, m in self._members.items()
            if m.model is not model and m.module() is not None
        }
        for name, module in modules.items():
            self._members[id(module)] = Member(weakref.ref(module), model, name)
        model.modules = {id(module): weakref.ref(module) for module in modules.values()}
        model.names = {id(module): name for name, module in modules.items()}
        return modules

    def redescribe(self, model: Model) -> Description | None:
        model.description = model.watch = None
        if not self._budget.has_time:
            return None
        with self._budget:
            return self._describe(model)

    def _describe(self, model: Model) -> Description:
        modules = self._enrol(model)
        wrapper = model.wrapper() if model.wrapper else None
        casts = input_casts(modules[""] if wrapper is None else wrapper)
        functions = [function() for function in model.functions]
        description = describe(
            modules, set(filter(is_users_input, model.input_classes)), self._root, functions, casts
        )
        description.event.in_use = [
            other.description for other in self._all() if other.description is not None
        ]
        model.description, model.watch = description.event.number, description.watch
        slots = parameter_slots(modules)
        trained = [slot for slot in slots if getattr(slot.tensor, "requires_grad", False)] or slots
        spread = {
            (len(trained) - 1) * n // (_PROBED_PARAMETERS - 1)
            for n in range(_PROBED_PARAMETERS)
            if trained
        }
        model.probed = [trained[n] for n in sorted(spread)]
        return description


def _outermost(module: Module) -> Module:
    """Climb to the user's whole model. Modules do not know their parents, so the collector is asked."""
    seen = {id(module)}
    while True:
        holders = [d for d in gc.get_referrers(module) if _is_child_table(d)]
        states = (
            [s for s in gc.get_referrers(*holders) if issubclass(type(s), (dict, Module))]
            if holders
            else []
        )
        tables = [
            s
            for s in states
            if issubclass(type(s), dict) and any(dict.get(s, "_modules") is d for d in holders)
        ]
        owners = [*states, *(gc.get_referrers(*tables) if tables else ())]
        parents = [
            p
            for p in owners
            if issubclass(type(p), Module) and id(p) not in seen and _is_parent(p, module)
        ]
        if not parents:
            return module
        module = max(parents, key=lambda parent: len(named_modules(parent)))
        seen.add(id(module))


def _is_child_table(value: Any) -> bool:
    return issubclass(type(value), dict) and all(
        v is None or issubclass(type(v), Module) for v in list(dict.values(value))
    )


def _is_parent(parent: Module, child: Module) -> bool:
    return any(module is child for module in vars(parent).get("_modules", {}).values())
