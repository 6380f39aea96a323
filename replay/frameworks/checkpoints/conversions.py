"""Turn a checkpoint's tensors into the model's: apply float8 scales, and transformers' rules.

transformers saves many models under their old names and layouts, and has rules that convert those.
`from_pretrained` would apply them too, but it loads every tensor at once.
"""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import re
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ..peek import is_a

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_LOADING = "transformers.core_model_loading"  # since transformers 5


def scale_name(name: str, stored: Container[str]) -> str | None:
    """Return the name of a weight's scales in transformers, compressed-tensors or ComfyUI."""
    module, dot, last = name.rpartition(".")
    candidates = (
        f"{name}_scale_inv",
        f"{name}_scale",
        f"{module}{dot}scale_{last}",
        f"{module}{dot}scale",
    )
    return next((candidate for candidate in candidates if candidate in stored), None)


def scaled(weight: Tensor, scales: Tensor) -> Tensor:
    """Return the weight in float32. It has one scale in all, one a row, or one a block."""
    scales = scales.float()
    while scales.dim() < weight.dim():
        scales = scales.unsqueeze(-1)
    for dim, size in enumerate(weight.shape):
        count = scales.shape[dim]
        if count not in (1, size):
            scales = scales.repeat_interleave(_block_size(size, count), dim).narrow(dim, 0, size)
    return weight.float().mul_(scales)


def _block_size(size: int, count: int) -> int:
    """Return the size of each of ``count`` blocks, of which the last may be short.

    That leaves a choice, so it is the one power of two that fits, if there is one.
    """
    smallest = -(-size // count)
    power_of_two = 1 << (smallest - 1).bit_length()
    return power_of_two if -(-size // power_of_two) == count else smallest


@dataclass
class Conversion:
    """Makes tensors of the model out of stored ones, by stacking, splitting or permuting them."""

    model: Any
    converter: Any
    first_target: str
    sources: list[tuple[str, str]]  # each a stored name, and the pattern that it matched

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Return the results by their names in the model. Given meta tensors, it reads nothing."""
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.first_target, name, pattern, functools.partial(read, name))
        results = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {
            name: value[0] if isinstance(value, list) else value for name, value in results.items()
        }


class Plan(NamedTuple):
    """How the stored tensors become those of a model."""

    renamed: dict[str, str]  # the stored name, by the model's name
    conversions: list[Conversion]


def is_pretrained_model(module: Module) -> bool:
    return is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def plan_loading(model: Module, wanted: Collection[str], stored: Iterable[str]) -> Plan:
    """Return how the ``stored`` names become the ``wanted`` names of a transformers model."""
    if importlib.util.find_spec(_LOADING) is None:
        return _plan_before_version_5(model, wanted, stored)
    return _plan(model, dict.fromkeys(wanted, True), stored)


def _plan(model: Any, wanted: Mapping[str, bool], stored: Iterable[str]) -> Plan:
    loading = importlib.import_module(_LOADING)
    mapping = importlib.import_module("transformers.conversion_mapping")
    rules = mapping.get_model_conversion_mapping(model)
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
            conversions.setdefault(target, Conversion(model, converter_of[pattern], target, []))
            conversions[target].sources.append((name, pattern))
    return Plan(renamed, list(conversions.values()))


def _plan_before_version_5(model: Any, wanted: Collection[str], stored: Iterable[str]) -> Plan:
    rules = [
        *getattr(model, "_checkpoint_conversion_mapping", {}).items(),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
    ]
    prefix = f"{model.base_model_prefix}."
    renamed = {}
    for name in stored:
        target = next((re.sub(old, new, name) for old, new in rules if re.search(old, name)), name)
        for candidate in (target, prefix + target, target.removeprefix(prefix), name):
            if candidate in wanted:
                renamed[candidate] = name
                break
    return Plan(renamed, [])


def never_saved(model: Module) -> dict[str, Callable[[], Tensor]]:
    """Return the model's function for each fixed table that `save_pretrained` leaves out."""
    modules = dict(model.named_modules())
    tables = {}
    for name in getattr(type(model), "_keys_to_ignore_on_save", None) or ():
        if create := getattr(modules.get(name.removesuffix(".weight")), "create_weight", None):
            tables[name] = create
    return tables
