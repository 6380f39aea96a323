"""transformers saves many models under their old names and layouts. Its own rules turn those into the model's.

`from_pretrained` would do this too, but it loads every tensor at once.
"""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_LOADING = "transformers.core_model_loading"  # since transformers 5


@dataclass
class Conversion:
    """Makes tensors of the model out of stored ones, by stacking, splitting or permuting them."""

    model: Any
    converter: Any
    first_target: str
    sources: list[tuple[str, str]] = field(
        default_factory=list
    )  # a stored name, and the pattern that it matched

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The results by their names in the model. Given meta tensors, it reads nothing."""
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.first_target, name, pattern, functools.partial(read, name))
        results = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {
            name: value[0] if isinstance(value, list) else value for name, value in results.items()
        }


@dataclass
class Plan:
    renamed: dict[str, str] = field(default_factory=dict)  # the stored name, by the model's name
    conversions: list[Conversion] = field(default_factory=list)


def is_pretrained_model(module: Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(module, base)


def plan_loading(model: Module, wanted: Collection[str], stored: Iterable[str]) -> Plan:
    """How the ``stored`` names become the ``wanted`` names of a transformers model."""
    if importlib.util.find_spec(_LOADING) is None:
        return _plan_before_version_5(model, wanted, stored)
    return _plan(model, dict.fromkeys(wanted, True), stored)


def _plan(model: Any, wanted: Mapping[str, bool], stored: Iterable[str]) -> Plan:
    loading = importlib.import_module(_LOADING)
    rules = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(
        model
    )
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {
        pattern: converter for converter in converters for pattern in converter.source_patterns
    }
    renamed: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for name in sorted(stored, key=loading.dot_natural_key):  # experts are stacked in this order
        target, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, wanted
        )
        if target not in wanted and name in wanted:
            renamed[name] = name
        elif target in wanted and pattern is None:
            renamed[target] = name
        elif target in wanted:
            conversion = conversions.setdefault(
                target, Conversion(model, converter_of[pattern], target)
            )
            conversion.sources.append((name, pattern))
    return Plan(renamed, list(conversions.values()))


def _plan_before_version_5(model: Any, wanted: Collection[str], stored: Iterable[str]) -> Plan:
    rules = [
        *getattr(model, "_checkpoint_conversion_mapping", {}).items(),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
    ]
    prefix = f"{model.base_model_prefix}."
    plan = Plan()
    for name in stored:
        target = next((re.sub(old, new, name) for old, new in rules if re.search(old, name)), name)
        for candidate in (target, prefix + target, target.removeprefix(prefix), name):
            if candidate in wanted:
                plan.renamed[candidate] = name
                break
    return plan


def never_saved(model: Module) -> dict[str, Callable[[], Tensor]]:
    """The fixed tables that `save_pretrained` leaves out, each with the model's own function that computes it."""
    modules = dict(model.named_modules())
    tables = {}
    for name in getattr(type(model), "_keys_to_ignore_on_save", None) or ():
        if create := getattr(modules.get(name.removesuffix(".weight")), "create_weight", None):
            tables[name] = create
    return tables
